"""Which variables, values and paths are secret."""

import os
import re
from collections.abc import Iterator, Mapping
from io import StringIO
from pathlib import Path, PurePath

CREDENTIALS = (
    ".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker/config.json", ".netrc", ".git-credentials", ".npmrc",
    ".pypirc", ".pgpass", ".my.cnf", ".vault-token", ".password-store", ".terraform.d/credentials.tfrc.json",
    ".cargo/credentials", ".cargo/credentials.toml", ".gem/credentials", ".cache/huggingface/token",
    ".config/gcloud", ".config/gh", ".config/glab-cli", ".config/op", ".config/git/credentials", ".config/rclone",
    ".codex/auth.json", ".claude/.credentials.json", ".gemini/oauth_creds.json", ".local/share/keyrings",
    ".mozilla", ".config/google-chrome", ".config/chromium", "Library/Keychains", "Library/Cookies",
)  # fmt: skip
"""Files and folders under the home folder that no tool may read."""

MAX_DOTENV_BYTES = 1 << 20
_ENDINGS = ("KEY", "KEYS", "TOKEN", "SECRET", "SECRETS", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIALS")
_WORDS = frozenset(("PASS", "PAT", "AUTH", "AUTHORIZATION", "DSN", "COOKIE", "WEBHOOK", "CREDENTIAL", "SALT"))
_ABOUT_A_SECRET = frozenset((
    "ALGORITHM", "AUDIENCE", "BACKEND", "DIR", "DOMAIN", "EMAIL", "ENABLED", "ENDPOINT", "FILE", "HOST", "ISSUER",
    "LIMIT", "METHOD", "MODE", "MODEL", "NAME", "PATH", "PORT", "PREFIX", "PROVIDER", "REGION", "TIMEOUT", "TTL",
    "TYPE", "URI", "URL", "USER", "USERNAME",
))  # fmt: skip
_TEMPLATES = ("example", "sample", "template", "dist", "defaults", "tpl")
_KEY_FILES = ("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", ".netrc", ".pgpass", ".pypirc", ".git-credentials")
_KEY_SUFFIXES = (".pem", ".key", ".p12", ".pfx", ".jks", ".keystore")


def is_secret_variable(name: str, value: str = "") -> bool:
    """Whether an environment variable looks secret: by its name, or because its value is a URL with a password."""
    return _has_secret_name(name) or bool(_password_in(value))


def secret_values(variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each secret among the variables, with its name. Of a URL, that is its password."""
    for name, value in variables.items():
        if password := _password_in(value):
            yield name, password
        elif value and _has_secret_name(name) and not (value.startswith("/") and os.path.exists(value)):
            yield name, value


def is_dotenv(name: str) -> bool:
    """Whether a file of this name holds an app's real variables, as `.env.local` does and `.env.example` does not."""
    name = name.lower()
    return (name == ".env" or name.startswith(".env.")) and name.rpartition(".")[2] not in _TEMPLATES


def dotenv_secrets(file: Path) -> Iterator[tuple[str, str]]:
    """The secrets of a `.env` file. There, a value that looks random is one whatever its name."""
    from dotenv.parser import parse_stream  # noqa: PLC0415

    if not file.is_file():
        return
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        bindings = list(parse_stream(StringIO(stream.read(MAX_DOTENV_BYTES))))
    for name, value in ((binding.key, binding.value) for binding in bindings if binding.key and binding.value):
        yield from secret_values({name: value})
        if _looks_random(value):
            yield name, value


def credential_paths() -> list[Path]:
    return [Path.home() / name for name in CREDENTIALS]


def is_secret_path(path: str | os.PathLike[str]) -> bool:
    """Whether diffs and exports must leave a file's contents out. It goes by the name alone."""
    file = PurePath(path)
    if is_dotenv(file.name) or file.name in _KEY_FILES or file.suffix.lower() in _KEY_SUFFIXES:
        return True
    return any(f"/{name}/" in f"/{file}/" for name in CREDENTIALS)


def _has_secret_name(name: str) -> bool:
    words = name.upper().replace("-", "_").split("_")
    if (words[-1] in _ABOUT_A_SECRET and words[-2:] != ["WEBHOOK", "URL"]) or words[:3] == ["GIT", "CONFIG", "KEY"]:
        return False
    return any(word in _WORDS or word.endswith(_ENDINGS) for word in words) or words == ["MYSQL", "PWD"]


def _looks_random(value: str) -> bool:
    runs = re.findall(r"[A-Za-z0-9]{12,}", value) if len(value) >= 16 and " " not in value else []
    return any(not run.isalpha() and not run.isdigit() for run in runs)


def _password_in(value: str) -> str:
    found = "@" in value and re.search(r"://[^/@:\s]*:([^/\s]+)@", value)
    return found[1] if found else ""
