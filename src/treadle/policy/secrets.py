"""Which variables, values and paths are secret."""

import os
import re
from collections.abc import Iterator, Mapping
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

_ENDINGS = ("KEY", "KEYS", "TOKEN", "SECRET", "SECRETS", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIALS")
_WORDS = frozenset(("PASS", "PAT", "AUTH", "DSN", "COOKIE", "WEBHOOK", "CREDENTIAL", "SALT"))
_ABOUT_A_SECRET = frozenset(
    ("FILE", "PATH", "DIR", "NAME", "USER", "USERNAME", "HOST", "PORT", "MODEL", "TYPE", "BACKEND", "ENABLED", "LIMIT")
)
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
        elif value and _has_secret_name(name):
            yield name, value


def is_dotenv(name: str) -> bool:
    """Whether a file of this name holds an app's real variables, as `.env.local` does and `.env.example` does not."""
    name = name.lower()
    return (name == ".env" or name.startswith(".env.")) and name.rpartition(".")[2] not in _TEMPLATES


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
    if words[-1] in _ABOUT_A_SECRET or words[:3] == ["GIT", "CONFIG", "KEY"]:
        return False
    return any(word in _WORDS or word.endswith(_ENDINGS) for word in words) or words == ["MYSQL", "PWD"]


def _password_in(value: str) -> str:
    found = "@" in value and re.search(r"://[^/@:\s]*:([^/\s]+)@", value)
    return found[1] if found else ""
