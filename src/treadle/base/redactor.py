"""Replaces known secret values with placeholders, in whole texts and in streams."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from treadle.base.config.settings import Settings
from treadle.base.secrets import dotenv_secrets, is_dotenv, secret_values
from treadle.base.stamps import Stamp, stamp_of

PLACEHOLDER = r"\[redacted:([\w.-]+)\]"
# Defaults that every tutorial uses. They protect nothing, and stand in too much other text.
_COMMON = frozenset((
    "admin", "changeme", "change-me", "change_me", "default", "development", "example", "false", "guest", "localhost",
    "minioadmin", "mongo", "mysql", "none", "null", "pass", "password", "placeholder", "postgres", "postgresql",
    "production", "redis", "root", "secret", "test", "testing", "true", "user",
))  # fmt: skip


class Redactor:
    """A fixed set of secrets to replace: a distinctive value anywhere, an ordinary word only where it is being set."""

    def __init__(self, secrets: Iterable[tuple[str, str]] = ()) -> None:
        self.names: set[str] = set()
        self._replacements: dict[str, str] = {}
        for name, value in secrets:
            self.names.add(label := re.sub(r"[^\w.-]", "_", name))
            for before, secret, after in _forms(name, value.strip()):
                self._replacements.setdefault(before + secret + after, f"{before}[redacted:{label}]{after}")
        self.longest = max(map(len, self._replacements), default=0)

    def redact(self, text: str) -> str:
        pattern = self._pattern(text)
        return pattern.sub(lambda found: self._replacements[found[0]], text) if pattern else text

    def split(self, text: str) -> tuple[str, str]:
        """Redact what is safe to show of an unfinished text, and return that and the end that may begin a secret."""
        cut = min((_unfinished(text, secret) for secret in self._replacements), default=len(text))
        if cut < len(text) and (pattern := self._pattern(text)):
            cut = next((found.start() for found in pattern.finditer(text) if found.start() < cut < found.end()), cut)
        return self.redact(text[:cut]), text[cut:]

    def _pattern(self, text: str) -> re.Pattern[str] | None:
        # A search for each is many times faster than one alternation, and nearly always finds nothing.
        present = sorted((secret for secret in self._replacements if secret in text), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, present))) if present else None


class RedactedStream:
    """Redacts text that arrives in pieces, wherever they are cut."""

    def __init__(self, redactor: Redactor) -> None:
        self.redactor = redactor
        self._held = ""

    def feed(self, text: str) -> str:
        safe, self._held = self.redactor.split(self._held + text)
        return safe

    def end(self) -> str:
        held, self._held = self._held, ""
        return self.redactor.redact(held)


class KnownSecrets:
    """The secrets that a thread has learnt of. They only grow: one that was deleted may still be in some output."""

    def __init__(self, configured: Callable[[], Iterable[tuple[str, str]]], folders: Iterable[Path]) -> None:
        self._configured, self._folders = configured, set(folders)
        self._secrets: dict[tuple[str, str], None] = {}
        self._redactor = Redactor()
        self._dotenvs: dict[Path, Stamp] = {}
        self._scanned = False

    @property
    def redactor(self) -> Redactor:
        if not self._scanned:
            self.refresh()
        return self._redactor

    def redact(self, text: str) -> str:
        """`text` with a placeholder for each known secret value."""
        return self.redactor.redact(text)

    def add(self, secrets: Iterable[tuple[str, str]]) -> None:
        """Take in more secrets, each with its name."""
        if len(known := self._secrets | dict.fromkeys(secrets)) > len(self._secrets):
            self._secrets, self._redactor = known, Redactor(known)

    def add_files(self, dotenvs: Iterable[Path]) -> None:
        """Take in the secrets of these `.env` files, if they are new or have changed."""
        for file in dotenvs:
            if self._dotenvs.get(file) != (stamp := stamp_of(file)):
                with suppress(OSError):
                    self.add(dotenv_secrets(file))
                    self._dotenvs[file] = stamp

    def refresh(self) -> None:
        """Read the settings, the environment and the folders' own `.env` files again."""
        self.add(self._configured())
        for folder in self._folders:
            with suppress(OSError):
                self.add_files(folder / name for name in os.listdir(folder) if is_dotenv(name))
        self._scanned = True


def secrets_in(settings: Settings) -> Iterator[tuple[str, str]]:
    """Each secret of the environment and the settings, with its name."""
    yield from secret_values(os.environ)
    providers, servers = settings.providers.values(), settings.mcp_servers.values()
    for section in (*providers, settings.web_search):
        if section and section.api_key_env:
            yield section.api_key_env, os.environ.get(section.api_key_env, "")
    for server in servers:
        yield from secret_values(server.env)
    for headers in (*(provider.headers for provider in providers), *(server.headers for server in servers)):
        yield from ((name, value.rpartition(" ")[2]) for name, value in secret_values(headers))


def _forms(name: str, value: str) -> Iterator[tuple[str, str, str]]:
    """Each way in which the value is recognised: the text before it, itself, and the text after."""
    if len(value) < 4 or value.lower() in _COMMON:
        return
    if len(value) >= 12 or (len(value) >= 8 and not (value.isalpha() or value.isdigit())):
        # A key of many lines is also met a line at a time, as in numbered output.
        lines = (line for line in map(str.strip, value.splitlines()) if len(line) >= 20 and " " not in line)
        yield from (("", secret, "") for secret in (value, *lines))
    else:
        yield from ((f"{name}={quote}", value, quote) for quote in ("", '"', "'"))
        yield ":", value, "@"


def _unfinished(text: str, secret: str) -> int:
    """Where the end of `text` starts to spell `secret` without finishing it, or else the length of `text`."""
    at = max(0, len(text) - len(secret) + 1)
    while (at := text.find(secret[0], at)) >= 0:
        if secret.startswith(text[at:]):
            return at
        at += 1
    return len(text)
