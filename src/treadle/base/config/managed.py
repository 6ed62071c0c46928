"""An organisation's settings for the whole machine. Users, projects and flags can tighten them, and nothing more."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from treadle.base.config.layers import Layer, file_layer, layered, merged
from treadle.base.config.settings import CAPS, RULES, SANDBOXES, Settings

FILE = Path("/Library/Application Support" if sys.platform == "darwin" else "/etc", "treadle/config.toml")
"""No variable or flag moves it, since a user sets those."""


class ManagedSettings:
    """What the machine's file sets. It is the first layer, and `enforced` takes back what later ones loosen."""

    def __init__(self) -> None:
        self.layer: Layer = file_layer(FILE)
        if self.layer.get("sandbox", "off") != "off":  # or one answer at a prompt would leave it
            self.layer = merged(self.layer, {"deny": ["unsandboxed(*)"]})
        self._settings = layered(Settings(), self.layer)

    def permits(self, table: str, name: str) -> bool:
        """Whether a provider or an MCP server may be used: any may, unless the file has a table of them."""
        return table not in self.layer or name in self.layer[table]

    def refusal(self, table: str, name: str) -> str:
        return f"{FILE} does not allow `{name}`. Its `{table}` are: {', '.join(self.layer[table]) or 'none'}."

    def enforced(self, settings: Settings, warn: Callable[[str], object] = lambda _: None) -> Settings:
        fixed = {key: getattr(self._settings, key) for key in self.layer}
        loosened = {key: value for key, value in fixed.items() if not _as_strict(key, getattr(settings, key), value)}
        for key in loosened:
            warn(f"{FILE} sets `{key}` for this machine, so your own value is not used.")
        return msgspec.structs.replace(settings, **loosened)


def _as_strict(key: str, value: Any, managed: Any) -> bool:
    if key in CAPS:
        return value is not None and value <= managed
    if key == "sandbox":
        return SANDBOXES.index(value) >= SANDBOXES.index(managed)
    return key in (*RULES, "hooks") or value == managed  # those only add up
