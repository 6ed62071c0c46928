"""Where a provider is and what it speaks: its preset, under the user's settings."""

import os
import re

from msgspec import Struct
from msgspec.structs import replace

from treadle.base.config.settings import ProviderSettings
from treadle.kernel.errors import ConfigError
from treadle.models.presets import ALIASES, PRESETS, UNKNOWN_WINDOW, Preset, url_override

_ROUTES = ("/chat/completions", "/responses", "/messages")


class Endpoint(Struct, frozen=True):
    name: str
    preset: Preset
    """With the user's `api`, URL and key variable in place."""
    headers: dict[str, str] = {}
    needs_key: bool = False

    @classmethod
    def named(cls, name: str, section: ProviderSettings) -> "Endpoint":
        kind = (section.preset or name).lower()
        kind = ALIASES.get(kind, kind)
        ollama = section.api == "ollama"
        if section.preset and kind not in PRESETS:
            raise ConfigError(f"providers.{name}: there is no preset `{kind}`. Choose from: {', '.join(PRESETS)}.")
        preset = PRESETS.get(kind) or Preset("chat", "", window=PRESETS["ollama"].window if ollama else UNKNOWN_WINDOW)
        url = section.base_url or (kind in PRESETS and _preset_url(kind))
        if not url or not url.lower().startswith(("http://", "https://")):
            raise ConfigError(f'providers.{name} needs a base_url, such as "http://127.0.0.1:8080/v1".')
        # A server that only borrows a vendor's dialect must not be handed that vendor's key.
        borrowed = kind != name and bool(section.base_url)
        keys = (section.api_key_env,) if section.api_key_env else () if borrowed else preset.keys
        preset = replace(preset, api=section.api or preset.api, url=_without_route(url), keys=keys)
        return cls(name, preset, section.headers, not (section.base_url or preset.local))

    @property
    def on_this_machine(self) -> bool:
        host = self.preset.url.partition("://")[2].partition("/")[0]
        return bool(re.fullmatch(r"(localhost|127[\d.]+|\[::1\]|0\.0\.0\.0)(:\d+)?", host))

    @property
    def key_advice(self) -> str:
        variable = f"set {self.preset.keys[0]}, or " if self.preset.keys else ""
        return f"To give one, {variable}run `treadle login {self.name}`."

    def under(self, version: str) -> str:
        """The URL with `version` as its last part, whether or not the user wrote one."""
        return self.preset.url.removesuffix("/v1").removesuffix(version) + version


def _without_route(url: str) -> str:
    """A vendor's example often gives the whole address of a request."""
    url = url.rstrip("/")
    return next((url.removesuffix(route) for route in _ROUTES if url.endswith(route)), url)


def _preset_url(name: str) -> str:
    preset = PRESETS[name]
    url = os.environ.get(url_override(name)) or os.environ.get(preset.url_variable) or preset.url
    return _ollama_url(url) if name == "ollama" and "://" not in url else url


def _ollama_url(address: str) -> str:
    """`OLLAMA_HOST` is `host:port/path`, and may leave out any of the three."""
    place, slash, path = address.partition("/")
    host, port = place.rsplit(":", 1) if re.search(r":\d+$", place) else (place, "11434")
    return f"http://{host or '127.0.0.1'}:{port}{slash}{path}"
