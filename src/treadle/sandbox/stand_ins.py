"""Stand-ins: copies of files with a placeholder for each secret, and the settings that keep them out of git."""

import hashlib
import os
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from treadle.base.config.folders import Stamp, private_folder, stamp_of
from treadle.base.git import read_text, users_git_folder
from treadle.base.secret_files import PLACEHOLDER, PublicValues, Secret, read_secrets
from treadle.sandbox.protected_paths import config_values, users_configs
from treadle.sandbox.runner.rules import STAND_IN, Rules, ancestors, within
from treadle.sandbox.scan import MANIFESTS

# Git takes a stand-in for what its index has there, and fails if that is nothing. Other files pass unchanged.
_CLEAN = f"if grep -qsF {PLACEHOLDER} -- %f; then git cat-file blob :0:%f; else cat; fi"
_FILTER = {"clean": _CLEAN, "smudge": "cat", "required": "true"}


class SecretFile(NamedTuple):
    data: bytes
    secrets: list[Secret]
    names: tuple[str, ...] = ()
    """The paths under which it was found. They differ from its own if they are links."""
    tracked: bool = False
    filtered: bool = False
    """Whether a filter of the repository's, such as git-crypt, overrules ours, and would store the stand-in."""

    def write_stand_in(self, path: str) -> None:
        text = os.fsdecode(self.data)
        for start, _, value in reversed(self.secrets):
            text = text[:start] + PLACEHOLDER + text[start + len(value) :]
        private_folder(Path(path).parent)
        # To replace it would unmount it in the runners that are using it, and uncover the real file.
        if read_text(path) != text:
            Path(path).write_bytes(os.fsencode(text))


class SecretFiles:
    """What files hold that is not public. Each is read again only when it changes.

    A command cannot make a value public by having git track its file, since that takes the value, which it cannot read.
    """

    def __init__(self, public: PublicValues) -> None:
        self._public = public
        self._read: dict[str, tuple[Stamp, SecretFile]] = {}

    def among(self, files: Iterable[str], repositories: Collection[str] = ()) -> dict[str, SecretFile]:
        """The `files` that hold a secret, by real path. Each is compared with the nearest of the `repositories`."""
        found, indexes = dict[str, SecretFile](), dict[str, str]()
        for path in files:
            stamp = stamp_of(path)
            if path not in self._read or self._read[path][0] != stamp:
                file = SecretFile(*read_secrets(path))
                top = next((folder for folder in ancestors(path) if f"{folder}/.git" in repositories), None)
                if top and file.secrets:
                    index = indexes[top] = indexes.get(top) or self._public.index(top)
                    file = self._compared(file, os.path.relpath(path, top), top, index)
                self._read[path] = stamp, file
            file = self._read[path][1]
            if secrets := [secret for secret in file.secrets if secret.value not in self._public.known]:
                real = os.path.realpath(path)
                names = (*(found[real].names if real in found else ()), path)
                found[real] = file._replace(secrets=secrets, names=names)
        return found

    def _compared(self, file: SecretFile, name: str, top: str, index: str) -> SecretFile:
        values = [secret.value for secret in file.secrets]
        blobs = (b"blob %d\0%b" % (len(data), data) for data in (file.data, file.data.replace(b"\r\n", b"\n")))
        if any(f" {hash(blob).hexdigest()} " in index for blob in blobs for hash in (hashlib.sha1, hashlib.sha256)):
            self._public.known.update(values)  # It is a tracked file, or a build's copy of one.
        self._public.look_up(values, top, index)
        said = self._public.git(top, "check-attr", "filter", "--", name) if f"\t{name}\0" in index else ""
        return file._replace(tracked=f"\t{name}\0" in index, filtered=bool(said) and "unspecified" not in said)


def dispensable(rules: Rules, manifests: Collection[str]) -> dict[str, str]:
    """The stand-ins that need not appear in their files' places, each with the variable that leads to it, if any."""
    home, found = os.path.expanduser("~"), dict[str, str]()
    usual = {
        "NPM_CONFIG_USERCONFIG": [f"{home}/.npmrc"],
        "PIP_CONFIG_FILE": [f"{home}/.pip/pip.conf", f"{home}/.config/pip/pip.conf"],
        "GIT_CONFIG_GLOBAL": users_configs(),
    }
    for variable, files in usual.items():
        present = [*filter(os.path.exists, [os.environ[variable]] if variable in os.environ else files)]
        if len(present) == 1:  # The variable would take the place of them all.
            found[os.path.realpath(present[0])] = variable
    for name, readers in MANIFESTS.items():
        paths = [path for path in rules.modes if within(path, os.path.realpath(f"{home}/{name}"))]
        if sys.platform == "darwin" or not any(re.fullmatch(readers, each) for each in manifests):
            found = dict.fromkeys(paths, "") | found
        else:
            found = {path: variable for path, variable in found.items() if path not in paths}
    return {path: variable for path, variable in found.items() if rules.mode(path) == STAND_IN}


def keep_out_of_git(files: Iterable[str], folder: str) -> dict[str, str]:
    """The settings under which git ignores `files`, and cannot be forced to stage their stand-ins.

    The files that the settings name are written in `folder`, and begin with the user's own.
    """
    names = sorted({os.path.relpath(file, top) for file in files for top in ancestors(file)})
    patterns = ["/" + re.sub(r"[^\w./-]+", "*", name) for name in names]
    ignored = ["/" + re.sub(r"[\\*?[ ]", r"\\\g<0>", name) for name in names]
    attributes = [f"{pattern} filter={PLACEHOLDER}" for pattern in patterns]
    config = {f"filter.{PLACEHOLDER}.{key}": value for key, value in _FILTER.items()}
    for key, name, lines in (("excludesFile", "ignore", ignored), ("attributesFile", "attributes", attributes)):
        named = [value for file in users_configs() for value in config_values(file, "core", key)]
        users = read_text(os.path.expanduser(named[-1]) if named else f"{users_git_folder()}/{name}")
        data = os.fsencode("\n".join([users, *lines, ""]))
        (private_folder(Path(folder)) / name).write_bytes(data)
        config[f"core.{key}"] = f"{folder}/{name}"
    return config
