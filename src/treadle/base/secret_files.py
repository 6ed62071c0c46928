"""Which files hold secrets, where in a file they are, and which of them the repository has made public."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

PLACEHOLDER = "hidden-by-treadle"
MAX_FILE_BYTES, MAX_SECRETS = 1 << 20, 1000
"""Beyond either, a file is one secret."""
LOOK_UP_SECONDS = 10

TEMPLATE_WORDS = "example|sample|template|dist|defaults|tpl"
TEMPLATE = rf".*[._-]({TEMPLATE_WORDS})(\..*)?"
_DOTENV = r"\.(env|envrc|flaskenv|dev\.vars)([._~-].*)?|.*\.env(\.(local|bak|old|prod\w*|dev\w*|staging))?~?"
_MIXED = (
    r"\.(npmrc|yarnrc(\.yml)?|pypirc|s3cfg|sentryclirc)|(key|keystore|gradle|local)\.properties"
    r"|(auth|local\.settings)\.json|kubeconfig|.*\.(pem|tfvars(\.json)?)"
)
_WHOLE = (
    r"id_(rsa|dsa|ecdsa|ed25519)[^.]*|.*\.(key|p8|p12|pfx|ppk|jks|(?<!^debug\.)keystore|kdbx)|[._]netrc"
    r"|\.(pgpass|htpasswd|git-credentials|token|vault[_-](pass.*|token))|\.?(secrets|credentials)|token\.json"
    r"|(.*[._-])?(secrets?|credentials?|service[_-]?account|adminsdk)([._-].*)?\.(json|ya?ml|toml|ini|properties|txt)"
)
SECRET_FILE = f"(?is){_DOTENV}|{_MIXED}|{_WHOLE}"
"""The names of the files that are searched for secrets."""

_ENDINGS = ("KEY", "KEYS", "TOKEN", "SECRET", "SECRETS", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIALS")
_WORDS = frozenset((
    "AUTH", "AUTHORIZATION", "COOKIE", "CREDENTIAL", "DSN", "MNEMONIC", "PASS", "PAT", "PW", "SALT", "WEBHOOK",
))  # fmt: skip
_ABOUT_A_SECRET = frozenset((
    "ALGORITHM", "AUDIENCE", "BACKEND", "DAYS", "DIR", "DOMAIN", "EMAIL", "ENABLED", "ENDPOINT", "EXPIRY", "FILE",
    "HOST", "ISSUER", "LENGTH", "LIMIT", "METHOD", "MINUTES", "MODE", "MODEL", "NAME", "PATH", "PORT", "PREFIX",
    "PROVIDER", "REGION", "SECONDS", "SIZE", "TIMEOUT", "TTL", "TYPE", "URI", "URL", "USER", "USERNAME",
))  # fmt: skip
# Defaults that every tutorial uses. They protect nothing, and stand in too much other text.
_COMMON = frozenset((
    "admin", "changeme", "change-me", "change_me", "default", "development", "example", "false", "guest", "localhost",
    "minioadmin", "mongo", "mysql", "none", "null", "pass", "password", "placeholder", "postgres", "postgresql",
    "production", "redis", "root", "secret", "test", "testing", "true", "user", PLACEHOLDER,
))  # fmt: skip

_PEM = r"(?s)-----BEGIN([A-Z\d ]*)(?:-----)?.*?(?:-----END[A-Z\d ]*-*|\Z)"
_NAME = r"""(?<![\w.@[-])([\w.-]++)["']?(?:[ \t]*[=:](?!//)[ \t]*| +(?="))"""
_LINE_START = r"""\ufeff?[ \t#;"'-]*+(?:export[ \t]+)?"""
_QUOTED = r"""(?:"((?:[^"\\]|\\[\s\S])*+)"|'([^']*+)')(?![^\s,;}\]])"""
_ASSIGNMENTS = {
    rf"(?m)^{_LINE_START}{_NAME}": rf"{_QUOTED}|(\S*+(?:[ \t]++[^\s#]\S*+)*+)",
    r"<([\w.-]+)>": r"([^<]*+)</",
    _NAME: rf"""{_QUOTED}|([^\r\n;&"']{{0,200}}+(?=;)|(?i:bearer |basic )?[^\s;&"']*)""",
}
"""The forms of a name and of its value: as a whole line, as an XML element, and inside a line, as in a URL's query."""
_LOGIN = r"://(?:[^/@:\s]*:([^/\s]+)|([^/@:\s]{20,}))@"
_HOST_OR_NAME = r"(?:://|@)[\w-]+\.[\w.-]+|^[A-Z\d]+_\w*="
_WORD = r"[\w+/-][\w+/.-]*+(?:\r?\n(?![A-Z\d]+=)[A-Za-z\d+/]+(?==*\r?$))*(?:=+(?![^\s\"']))?"
"""It takes in the further lines of base64 that is wrapped."""
_IN_GIT = "(?i)token|pass|secret|authorization"
_REFERENCE = r"\$\{[\w.]+\}.*|\$\{\w+:?-\}|\$[A-Z_]+|\$\(.*\)"


class Secret(NamedTuple):
    """A value in a text, the name that it is given there, and where it starts."""

    start: int
    name: str
    value: str


def has_secret_name(name: str) -> bool:
    words = re.split("[_.-]", name.upper())
    if (words[-1] in _ABOUT_A_SECRET and words[-2:] != ["WEBHOOK", "URL"]) or words[:3] == ["GIT", "CONFIG", "KEY"]:
        return False
    return any(word in _WORDS or word.endswith(_ENDINGS) for word in words) or words[1:][-1:] == ["PWD"]


def is_trivial(value: str) -> bool:
    return len(value) < 4 or value.lower() in _COMMON


def looks_random(value: str) -> bool:
    """Whether it has a run of letters and digits that changes between their kinds too often for a name."""
    for run in re.findall(r"[A-Za-z\d]{8,}", value):
        pieces, humps = len(re.findall(r"\d+|\D+", run)), len(re.findall("[a-z][A-Z]", run))
        if pieces > (3 if len(run) < 16 else 1) or humps > 4 or len(run) >= 32:
            return True
    return bool(re.search(r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-", value))  # a UUID


def password_in(value: str) -> str:
    """The password of a URL, or the token that is its whole login."""
    found = "@" in value and re.search(_LOGIN, value)
    return found[1] or found[2] if found else ""


def is_git_config(file: str) -> bool:
    return bool(re.search(r"gitconfig[^/]*$|git/(modules/.*/)?config[^/]*$", file))


def read_secrets(file: str) -> tuple[bytes, list[Secret]]:
    """The start of a file, and its secrets in order. What is not a regular file, or cannot be read, has none."""
    data, name = b"", os.path.basename(file).lower()
    with suppress(OSError):
        if os.path.isfile(file):
            with open(file, "rb") as stream:
                data = stream.read(MAX_FILE_BYTES + 1)
    text, template = os.fsdecode(data), re.fullmatch(TEMPLATE, name)
    whole = "\0" in text or len(data) > MAX_FILE_BYTES or (re.fullmatch(_WHOLE, name) and not template)
    found = [] if whole else sorted(islice(_secrets_in(text, name, git=is_git_config(file)), MAX_SECRETS + 1))
    if whole or len(found) > MAX_SECRETS:
        found = [Secret(len(text) - len(text.lstrip()), name, text.strip())]
    return data, [each for each in found if not is_trivial(each.value) and (not template or looks_random(each.value))]


def _secrets_in(text: str, file_name: str, *, git: bool) -> Iterator[Secret]:
    """The secrets of `.env`, INI, TOML, YAML, JSON or XML, comments included. Of two that overlap, the first holds."""
    taken = bytearray(len(text))
    for start, end, name in _spans(text, git):
        if not any(taken[start:end]):
            taken[start:end] = b"\1" * (end - start)
            if name is not None and not re.fullmatch(_REFERENCE, value := text[start:end]):
                # Only what stands before the value on its line can name it, so that no value is shown as a name.
                setting = re.match(_LINE_START + _NAME, text[text.rfind("\n", 0, start) + 1 : start])
                label = name or (setting[1] if setting else "")
                yield Secret(start, label if label and not looks_random(label) else file_name, value)


def _spans(text: str, git: bool) -> Iterator[tuple[int, int, str | None]]:
    """Where a secret may be, and its name if that is known. None marks what looks like a secret and is not."""
    for block in re.finditer(_PEM, text):
        yield *block.span(), "" if "PRIVATE" in block[1] or not re.search("CERT|PUBLIC|PARAM", block[1]) else None
    for names, values in _ASSIGNMENTS.items():
        end = 0
        for setting in re.finditer(names, text):
            # Git's config is full of hashes and names of keys, and is of no use once one of those is gone.
            secret = has_secret_name(name := setting[1]) and (not git or re.search(_IN_GIT, name))
            if given := secret and setting.start() >= end and re.compile(values).match(text, setting.end()):
                value, end = given[group := given.lastindex or 0], given.end()
                path = value.startswith(("/", "~/")) and os.path.exists(os.path.expanduser(value))
                if not path and not password_in(value) and not text.endswith("://", 0, setting.start()):
                    yield *given.span(group), name
    yield from ((*login.span(login.lastindex or 0), "") for login in re.finditer(_LOGIN, text))
    for word in re.finditer(f"(?m){_HOST_OR_NAME}|({_WORD})", "" if git else text):
        folder = os.path.dirname(word[0])
        if word[1] and looks_random(word[0].partition("\n")[0]) and not (folder.strip("/") and os.path.isdir(folder)):
            yield *word.span(), ""


class PublicValues:
    """The values that are no secret: the repository's tracked files or paths hold them, or the agent made them."""

    def __init__(self, workspace: Path) -> None:
        self.known: set[str] = set()
        self._workspace = workspace
        self._sought: set[tuple[str, str]] = set()

    def holds(self, value: str) -> bool:
        if value not in self.known and (str(self._workspace), value) not in self._sought:
            self.look_up([value], str(self._workspace), self.index(str(self._workspace)))
        return value in self.known

    def index(self, top: str) -> str:
        """The blob and path of each file that the repository at `top` tracks."""
        return self.git(top, "ls-files", "--stage", "-z")

    def look_up(self, values: Iterable[str], top: str, index: str) -> None:
        """Search the `index`, and not the working files, since the user may have put a real key in one."""
        if new := [value for value in values if (top, value) not in self._sought and value not in self.known]:
            lines = "\n".join(value for value in new if value.isprintable()) if index else ""
            held = lines and self.git(top, "grep", "--cached", "--no-color", "-hoIFf", "-", input=lines)
            paths = re.sub(r"[^\0\t]*\t", "", index)
            self.known.update(value for value in new if value in held or value in paths or value in top.split("/"))
            self._sought.update((top, value) for value in new)

    def git(self, top: str, *words: str, input: str = "") -> str:
        from subprocess import TimeoutExpired

        from treadle.base.git import run_git

        with suppress(OSError, TimeoutExpired):
            writable, data = [self._workspace, Path(top)], os.fsencode(input)
            done = run_git(*words, cwd=Path(top), writable=writable, input=data, timeout=LOOK_UP_SECONDS)
            return os.fsdecode(done.stdout)
        return ""
