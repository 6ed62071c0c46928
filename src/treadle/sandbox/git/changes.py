"""The changes to protected paths that git may make: inert settings, checked-out files, and removing a worktree."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path
from subprocess import TimeoutExpired

from treadle.base.access import Blocked
from treadle.base.git import read_text, run_git
from treadle.base.hosts import remote_address
from treadle.base.secret_files import PLACEHOLDER
from treadle.base.shell.hazards import INERT_KEYS
from treadle.sandbox.file_policy import PROJECT_SETTINGS, users_programs
from treadle.sandbox.git.history import History, lines_of
from treadle.sandbox.pool import PolicyInstance
from treadle.sandbox.protected_paths import CHECKED_CONFIG, controls_outside
from treadle.sandbox.runner.rules import READ, SHARED, STAND_IN, WRITE, Rules, ancestors, within

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class ProtectedChanges:
    """Makes them for one command that has the git grant, when the broker refers them. It is thread-safe."""

    def __init__(self, instance: PolicyInstance, workspace: str, marks: Path, blocked: list[Blocked]) -> None:
        self._rules, self._workspace, self._blocked = (rules := instance.rules), workspace, blocked
        self._secret = {path: it.tracked for path, it in instance.found.secrets.items() if rules.mode(path) == STAND_IN}
        """Each file with a stand-in, and whether it is tracked. Git takes it for unchanged, and cannot change it."""
        self._metadata: list[str] = []
        self._linked: list[str] = []
        """The worktrees and submodules that may be removed."""
        self._tracked: dict[str, tuple[History, list[str]]] = {}
        """By working tree, the protected paths that a checkout may change."""
        self._old: dict[str, tuple[bytes, int]] = {}
        self._unjudged: set[str] = set()
        self._removed: set[str] = set()
        self._kept: dict[str, str] = {}
        self._lock = threading.RLock()
        for dot_git, folders in instance.repositories.items():
            top = os.path.dirname(dot_git)
            self._metadata += (folder for folder in folders if rules.mode(folder) == WRITE)
            if not folders or rules.mode(top) != WRITE:
                continue
            if top != workspace and dot_git not in folders:
                self._linked.append(top)
            used = [path for folder in folders for path in controls_outside(folder, top)]
            used += (f"{top}/{name}" for name in PROJECT_SETTINGS)
            paths = {*map(os.path.normpath, used), *map(os.path.realpath, used)}
            if names := [os.path.relpath(path, top) for path in paths if within(path, top) and self._may_change(path)]:
                with suppress(OSError, TimeoutExpired):
                    self._tracked[top] = History(folders[-1], workspace, marks, self._is_remote), names

    def make(self, verb: str, path: str, detail: str = "") -> list[int]:
        """Make one change, or raise an `OSError`. `detail` is a link's target, or the mode of a file to return open."""
        stays = path in self._secret and (self._secret[path] or not within(path, *self._linked))
        with self._lock:
            if verb == "written":
                self._judge_written()
            elif os.path.realpath(folder := os.path.dirname(path)) != folder:
                raise PermissionError
            elif verb == "commit":
                self._replace_config(path)
            elif verb in ("create", "unlink") and stays:
                self._kept[path] = "it holds the user's secrets. Tell them that git meant to change or remove it."
                return [os.open(os.devnull, os.O_WRONLY)] if verb == "create" else []
            elif verb == "create":
                return [self._create(path, int(detail))]
            elif verb == "unlink":
                self._unlink(path)
            elif verb == "symlink" and (found := self._checked_out(path)):
                if not found[0].vouches_for(found[1], os.fsencode(detail)):
                    raise PermissionError
                os.symlink(detail, path)
            elif verb == "mkdir" and (self._checked_out(path) or within(path, *self._removed)):
                os.mkdir(path)
            elif verb == "rmdir" and (within(path, *self._removed) or self._in_working_tree(path)):
                os.rmdir(path)
            else:
                raise PermissionError
            return []

    def finish(self) -> None:
        """Judge what is left to judge, once the command has ended."""
        with self._lock, suppress(OSError, TimeoutExpired):
            self._judge_written()
            for file in (Path(path) for path, tracked in self._secret.items() if tracked or path in self._kept):
                # With the file's times in the index, the user's git would also take it for unchanged, and replace it.
                git = partial(run_git, cwd=file.parent, writable=[Path(self._workspace)])
                entry = git("ls-files", "-vsz", "--full-name", "--", f":(literal){file.name}").stdout
                if entry.startswith(b"H "):  # The user has not marked it as one to leave alone.
                    git("update-index", "-z", "--index-info", input=entry[2:])
            for top, (history, names) in self._tracked.items():
                files = (file for name in names for file in (Path(top, name), *Path(top, name).rglob("*")))
                history.mark_new(names, (os.fsencode(read_text(str(file))) for file in files))

    def take_news(self) -> list[str]:
        """A sentence on each file that was kept as it was."""
        kept, self._kept = self._kept, {}
        return [f"The sandbox kept {path} as it was, since {reason}" for path, reason in kept.items()]

    def _create(self, path: str, mode: int) -> int:
        if self._checked_out(path):
            self._unjudged.update([] if os.path.lexists(path) else [path])
        elif not within(path, *self._removed):
            raise PermissionError
        return os.open(path, _NEW_FILE, mode & 0o777)

    def _unlink(self, path: str) -> None:
        found = self._checked_out(path)
        if path in (f"{top}/.git" for top in self._linked):
            self._removed.add(path)
        elif (entry := re.match(r".*/worktrees/[^/]+", path)) and within(entry[0], *self._metadata):
            if os.path.lexists(os.path.join(entry[0], read_text(f"{entry[0]}/gitdir").strip() or "gitdir")):
                raise PermissionError  # That worktree is still there.
            self._removed.add(entry[0])
        elif found and found[0].holds(found[1]):
            if not (path in self._unjudged or os.path.islink(path)):
                self._old[path] = Path(path).read_bytes(), os.stat(path).st_mode
                found[0].seen |= lines_of(self._old[path][0])
        elif not within(path, *self._removed, *self._linked):
            raise PermissionError
        os.unlink(path)

    def _judge_written(self) -> None:
        while self._unjudged:
            found, data = self._checked_out(path := self._unjudged.pop()), None
            with suppress(OSError, TimeoutExpired):
                data = Path(path).read_bytes()
                if found and found[0].vouches_for(found[1], data):
                    continue
            if data is not None:
                os.unlink(path)
                if old := self._old.get(path):
                    with open(os.open(path, _NEW_FILE, old[1]), "wb") as file:
                        file.write(old[0])
                self._kept[path] = (
                    "it can run outside the sandbox and git's version has lines that a command wrote. "
                    "Git now shows it as changed. Do not commit that: tell the user."
                )

    def _replace_config(self, path: str) -> None:
        if not (within(path, *self._metadata) and os.path.basename(path) in ("config", "config.worktree")):
            raise PermissionError
        with open(os.open(f"{path}.lock", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as lock:
            old, new, mode = read_text(path), os.fsdecode(lock.read(1 << 20)), os.fstat(lock.fileno()).st_mode
        shown = read_text(self._rules.stand_in(path)) if self._rules.mode(path) == STAND_IN else old
        if key := next(self._unsafe_keys(self._settings(shown), self._settings(new), path), None):
            cause = f"The sandbox protects git's setting {key}, which can run a program or holds a secret. "
            self._blocked.append(Blocked(f"{cause}Only a command that runs outside the sandbox can change it."))
            raise PermissionError
        if shown != old:
            _overwrite(path, _with_secrets(new, shown, old))
            _overwrite(self._rules.stand_in(path), new)
        elif new != old:
            (checked := Path(path).with_name(CHECKED_CONFIG)).write_bytes(os.fsencode(new))
            checked.chmod(mode & 0o666)
            checked.replace(path)
        os.unlink(f"{path}.lock")

    def _settings(self, text: str) -> list[tuple[str, str]]:
        words = ("config", "-z", "--list", "--no-includes", "--file", "-")
        done = run_git(*words, cwd=Path("/"), writable=[Path(self._workspace)], input=os.fsencode(text))
        if done.returncode:
            raise PermissionError
        return [entry.partition("\n")[::2] for entry in os.fsdecode(done.stdout).split("\0") if entry]

    def _unsafe_keys(self, old: list[tuple[str, str]], new: list[tuple[str, str]], path: str) -> Iterator[str]:
        inert = re.compile(INERT_KEYS + (r"|core\.worktree" if re.search(r"\.git/(.*/)?modules/", path) else ""))
        before, after = ([entry for entry in entries if not inert.fullmatch(entry[0])] for entries in (old, new))
        # A branch or remote goes, or is renamed, with whatever else the user has set for it.
        for key, value in [] if before == after else {*before} ^ {*after} or before:
            sibling = any(value == was and key.split(".")[-1] == other.split(".")[-1] for other, was in before)
            if not (key.startswith(("branch.", "remote.", "submodule.")) and sibling):
                yield key
        # To push to a folder runs the hooks there, so no remote may be one that a command can write.
        remotes = {".", *(key[7:-4] for key, _ in new if re.fullmatch(r"remote\..+\.url", key))}
        for key, value in {*new} - {*old}:
            is_url = key.endswith("url") or (key.endswith(("remote", "pushdefault")) and value not in remotes)
            if is_url and not remote_address(value) and ("::" in value or within(self._folder(value), self._workspace)):
                yield key
            if PLACEHOLDER in value and value not in (was for _, was in old):  # It would send a secret elsewhere.
                yield key
            if key == "core.worktree" and not within(os.path.realpath(Path(path).parent / value), self._workspace):
                yield key

    def _checked_out(self, path: str) -> tuple[History, str] | None:
        """A protected path's history, and its name there. A second claim may be a command's own repository's."""
        claims = [
            (history, os.path.relpath(path, top))
            for top, (history, names) in self._tracked.items()
            if any(within(path, f"{top}/{name}") for name in names)
        ]
        return claims[0] if len(claims) == 1 and self._may_change(path) else None

    def _may_change(self, path: str) -> bool:
        others = (*self._metadata, *map(os.path.realpath, users_programs()), *users_programs())
        return self._rules.mode(path) == READ and "/.git/" not in f"{path}/" and not within(path, *others)

    def _folder(self, url: str) -> str:
        return os.path.realpath(os.path.join(self._workspace, os.path.expanduser(url.removeprefix("file://"))))

    def _in_working_tree(self, path: str) -> bool:
        return WRITE in map(self._rules.mode, ancestors(path)) and not within(path, *self._metadata)

    def _is_remote(self, url: str) -> bool:
        """Whether it is a server or a folder of the user's, rather than one that a command has made."""
        if remote_address(url):
            return True
        path = self._folder(url)
        made = within(path, self._rules.scratch) or Rules(self._rules.scratch, {"/tmp": SHARED}).writable(path)
        return os.path.isdir(path) and not (made or within(path, self._workspace))


def _with_secrets(new: str, shown: str, real: str) -> str:
    """A `new` version of the stand-in `shown`, with the `real` line for each that has a placeholder."""
    pairs = {*zip_longest(shown.split("\n"), real.split("\n"), fillvalue="\n")}
    hidden = [pair for pair in pairs if pair[0] != pair[1]]
    if len(lines := dict(hidden)) < len(hidden) or any(PLACEHOLDER not in line for line in lines):
        raise PermissionError  # Two lines differ only in their secrets, or the user has changed the file meanwhile.
    return "\n".join(lines.get(line, line) for line in new.split("\n"))


def _overwrite(path: str, text: str) -> None:
    """Change a file in one write. To replace it would take away the mount that covers it, or that shows it."""
    with open(path, "r+b", buffering=0) as file:
        file.write((data := os.fsencode(text)).ljust(os.path.getsize(path), b"\n"))
        file.truncate(len(data))
