"""Which values and files are secret, and how known values are replaced with placeholders, in texts and in streams."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath

from treadle.base import secret_files
from treadle.base.config.folders import Stamp, stamp_of
from treadle.base.config.settings import Settings
from treadle.base.config.variables import VARIABLE
from treadle.base.secret_files import PublicValues, has_secret_name, password_in

CREDENTIALS = (
    ".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker/config.json", ".netrc", ".git-credentials",
    ".pypirc", ".pgpass", ".my.cnf", ".vault-token", ".password-store", ".terraform.d/credentials.tfrc.json",
    ".cargo/credentials", ".cargo/credentials.toml", ".gem/credentials", ".cache/huggingface/token",
    ".cache/huggingface/stored_tokens", ".local/share/uv/credentials", ".bash_history", ".zsh_history", ".claude.json",
    ".config/gcloud", ".config/gh", ".config/glab-cli", ".config/op", ".config/git/credentials", ".config/rclone",
    ".codex/auth.json", ".claude/.credentials.json", ".gemini/oauth_creds.json", ".local/share/keyrings",
    ".mozilla", ".config/google-chrome", ".config/chromium", "Library/Keychains", "Library/Cookies",
)  # fmt: skip
"""Files and folders under the home folder that stay hidden even where the folder around them is open."""

MAX_REDACTED_CHARS = 20_000
PLACEHOLDER = r"\[redacted:([\w.-]+)\]"


def is_secret_variable(name: str, value: str = "") -> bool:
    """Whether an environment variable looks secret: by its name, or because its value is a URL with a password."""
    return has_secret_name(name) or bool(password_in(value))


def secret_values(variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each secret among the variables, with its name. Of a URL, that is its password."""
    for name, value in variables.items():
        if password := password_in(value):
            yield name, password
        elif value and has_secret_name(name) and not (value.startswith("/") and os.path.exists(value)):
            yield name, value


def is_dotenv(name: str) -> bool:
    """Whether a file of this name holds an app's real variables, as `.env.local` does and `.env.example` does not."""
    return bool(re.fullmatch(rf"(?is)(?!.*\.({secret_files.TEMPLATE_WORDS})$)\.env(\..*)?", name))


def is_secret_path(path: str | os.PathLike[str]) -> bool:
    """Whether diffs and exports must leave a file's contents out. It goes by the name alone."""
    file = PurePath(path)
    named = re.fullmatch(secret_files.SECRET_FILE, file.name) and not re.fullmatch(secret_files.TEMPLATE, file.name)
    return bool(named) or any(f"/{name}/" in f"/{file}/" for name in CREDENTIALS)


class Redactor:
    """A fixed set of secrets to replace: a distinctive value anywhere, an ordinary word only where it is being set."""

    def __init__(
        self, secrets: Iterable[tuple[str, str]] = (), public: Callable[[str], bool] = lambda _: False
    ) -> None:
        """`public` may be slow, so it is asked only about a value that turns up in a text."""
        self.names: set[str] = set()
        self._public, self._values = public, dict[str, str]()
        self._replacements: dict[str, str] = {}
        for name, value in secrets:
            self.names.add(label := re.sub(r"[^\w.-]", "_", name))
            for before, secret, after in _forms(name, value.strip()):
                self._replacements.setdefault(before + secret + after, f"{before}[redacted:{label}]{after}")
                self._values.setdefault(before + secret + after, value)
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
        found = (secret for secret, value in self._values.items() if secret in text and not self._public(value))
        present = sorted(found, key=len, reverse=True)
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

    def __init__(
        self, configured: Callable[[], Iterable[tuple[str, str]]], folders: Iterable[Path], public: PublicValues
    ) -> None:
        self._configured, self._folders, self.public = configured, set(folders), public
        self._keys: set[str] = set()
        """The user's own keys, which stay secret even if someone has committed them."""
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

    def add(self, secrets: Iterable[tuple[str, str]], *, of_files: bool = False) -> None:
        """Take in more secrets, each with its name."""
        new = dict.fromkeys(secret for secret in secrets if len(secret[1]) <= MAX_REDACTED_CHARS)
        self._keys.update(value for _, value in new if not of_files and secret_files.looks_random(value))
        if len(known := self._secrets | new) > len(self._secrets):
            self._secrets, self._redactor = known, Redactor(known, self._is_public)

    def refresh(self) -> None:
        """Read the settings, the environment and the folders' own `.env` files again."""
        self.add(self._configured())
        for folder in self._folders:
            with suppress(OSError):
                for file in (folder / name for name in os.listdir(folder) if is_dotenv(name)):
                    if self._dotenvs.get(file) != (stamp := stamp_of(file)):
                        self.add((each[1:] for each in secret_files.read_secrets(str(file))[1]), of_files=True)
                        self._dotenvs[file] = stamp
        self._scanned = True

    def _is_public(self, value: str) -> bool:
        return value not in self._keys and self.public.holds(value)


def key_variables(settings: Settings) -> set[str]:
    """The variables that the settings say hold a key, whatever their names."""
    providers = settings.providers.values()
    names = {section.api_key_env for section in (*providers, settings.web_search) if section and section.api_key_env}
    headers = " ".join(value for provider in providers for _, value in secret_values(provider.headers))
    return {"ANTHROPIC_CUSTOM_HEADERS", *names, *(name for name, _ in re.findall(VARIABLE, headers))}


def secrets_in(settings: Settings) -> Iterator[tuple[str, str]]:
    """Each secret of the environment and the settings, with its name."""
    yield from (*secret_values(os.environ), *secret_values(settings.env))
    providers, servers = settings.providers.values(), settings.mcp_servers.values()
    yield from ((name, os.environ.get(name, "")) for name in key_variables(settings))
    for server in servers:
        yield from secret_values(server.env)
    for headers in (*(provider.headers for provider in providers), *(server.headers for server in servers)):
        yield from ((name, value.rpartition(" ")[2]) for name, value in secret_values(headers))


def _forms(name: str, value: str) -> Iterator[tuple[str, str, str]]:
    """Each way in which the value is recognised: the text before it, itself, and the text after."""
    if secret_files.is_trivial(value):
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
