"""How a provider is reached: its preset under the user's settings, and its stored key."""

import os
import re

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from treadle.base.config.folders import Folders, write_private
from treadle.base.config.settings import ProviderSettings
from treadle.kernel.errors import ConfigError
from treadle.models.presets import ALIASES, PRESETS, UNKNOWN_WINDOW, Preset, url_override

_ROUTES = ("/chat/completions", "/responses", "/messages")
VERSION = 1
MAX_KEY_CHARS = 8192


class Endpoint(Struct, frozen=True):
    name: str
    preset: Preset
    """The preset, with the user's `api`, URL and key variable in place."""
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
    """The URL without a protocol's route. A vendor's example often gives the whole address of a request."""
    url = url.rstrip("/")
    return next((url.removesuffix(route) for route in _ROUTES if url.endswith(route)), url)


def _preset_url(name: str) -> str:
    preset = PRESETS[name]
    url = os.environ.get(url_override(name)) or os.environ.get(preset.url_variable) or preset.url
    return _ollama_url(url) if name == "ollama" and "://" not in url else url


def _ollama_url(address: str) -> str:
    """The URL for `OLLAMA_HOST`, which is `host:port/path`, and may leave out any of the three."""
    place, slash, path = address.partition("/")
    host, port = place.rsplit(":", 1) if re.search(r":\d+$", place) else (place, "11434")
    return f"http://{host or '127.0.0.1'}:{port}{slash}{path}"


class _Stored(msgspec.Struct):
    version: int
    keys: dict[str, str] = {}


class Keys:
    """The keys that `treadle login` stores, in a file that only the user can read."""

    def __init__(self, folders: Folders) -> None:
        self.file = folders.config / "keys.json"

    def stored(self) -> dict[str, str]:
        """The keys by provider. They are read afresh, so that a login in another terminal mends a running thread."""
        try:
            stored = msgspec.json.decode(self.file.read_text("utf-8-sig"), type=_Stored)
        except FileNotFoundError:
            return {}
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise ConfigError(f"{self.file} is damaged. Delete it, and run `treadle login` again.") from None
        if stored.version > VERSION:
            raise ConfigError(f"{self.file} is from a newer Treadle. Upgrade to use it.")
        return stored.keys

    def store(self, provider: str, key: str) -> None:
        key = key.strip()
        if not (key and key.isascii() and key.isprintable() and " " not in key and len(key) <= MAX_KEY_CHARS):
            raise ConfigError(f"That is not a key: a key is one word of at most {MAX_KEY_CHARS:,} ASCII characters.")
        self._write(self.stored() | {provider: key})

    def remove(self, provider: str) -> None:
        keys = self.stored()
        if not keys.pop(provider, None):
            raise ConfigError(f"No key is stored for {provider}.")
        self._write(keys)

    def _write(self, keys: dict[str, str]) -> None:
        write_private(self.file, msgspec.json.encode(_Stored(VERSION, keys)))
