"""The keys that `treadle login` stores."""

import msgspec

from treadle.base.config.folders import Folders, write_private
from treadle.kernel.errors import ConfigError

VERSION = 1
MAX_KEY_CHARS = 8192


def is_key(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text and 0 < len(text) <= MAX_KEY_CHARS


class _Stored(msgspec.Struct):
    version: int
    keys: dict[str, str] = {}


class Keys:
    """The stored keys, in a file that only the user can read."""

    def __init__(self, folders: Folders) -> None:
        self.file = folders.config / "keys.json"
        self.sent: set[tuple[str, str]] = set()
        """Every credential that has been sent, with its header's name, so that threads can redact it."""
        self.given: dict[str, str] = {}
        """One thread's own keys, by provider. They come before any other credential."""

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
        if not is_key(key := key.strip()):
            raise ConfigError(f"That is not a key: a key is one word of at most {MAX_KEY_CHARS:,} ASCII characters.")
        self._write(self.stored() | {provider: key})

    def remove(self, provider: str) -> None:
        keys = self.stored()
        if not keys.pop(provider, None):
            raise ConfigError(f"No key is stored for {provider}.")
        self._write(keys)

    def _write(self, keys: dict[str, str]) -> None:
        write_private(self.file, msgspec.json.encode(_Stored(VERSION, keys)))
