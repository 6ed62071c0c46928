"""bubblewrap: namespaces of its own for mounts, processes and the network."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from shutil import which

from treadle.base.access import SandboxUnavailable
from treadle.base.config.folders import PACKAGE_FOLDER, folder_key, private_folder
from treadle.base.git import trusted_path
from treadle.sandbox.backends import Backend
from treadle.sandbox.backends.landlock import capabilities
from treadle.sandbox.file_policy import self_starting
from treadle.sandbox.home import closed_folders
from treadle.sandbox.runner.rules import GUARDED, HIDE, READ, STAND_IN, WRITE, Rules, ancestors, within
from treadle.sandbox.runner_client import Runner, runner_command, start_detached

Mount = list[str]
"""The options that make a mount. The last is the mount point."""


class Bubblewrap(Backend):
    name = "bubblewrap"
    brokered = isolated = True
    _program: str | None = None
    _network: int | None = None
    """The first runner's network namespace, which the others join."""

    def _start(self, rules: Rules) -> Runner:
        self._program = self._program or which("bwrap", path=trusted_path([*self._roots, *rules.having(WRITE)]))
        if not self._program:
            raise SandboxUnavailable("it is not installed")
        if self._network is None:
            self.caches.overlaid = self.caches.real()
            try:
                return self._run(self._program, rules)
            except SandboxUnavailable as failure:
                # Overlays need bubblewrap 0.11 and a file system that can hold them.
                if "overlay" not in str(failure):
                    raise
                self.caches.overlaid = []
        return self._run(self._program, rules)

    def cover(self, runner: Runner, path: str, stand_in: str) -> None:
        with runner.open("/proc/self/ns/mnt") as namespace:
            start_detached([*runner_command("cover"), stand_in, path], None, namespace.fileno(), None).wait()

    def close(self) -> None:
        if self._network is not None:
            os.close(self._network)

    def _run(self, program: str, rules: Rules) -> Runner:
        rules, kept = _with_guards(rules), capabilities(rules)
        # No `--die-with-parent`, which follows the worker that starts it: the runner ends when its wire closes.
        # No `--new-session`: it is started in a session of its own, which has no terminal.
        argv = [program, "--unshare-pid", "--as-pid-1", "--unshare-ipc", "--cap-drop", "ALL"]
        if kept:
            argv += ["--cap-add", "CAP_CHOWN", "--cap-add", "CAP_DAC_OVERRIDE", "--cap-add", "CAP_FOWNER"]
        else:
            argv += ["--unshare-user", "--uid", str(os.getuid()), "--gid", str(os.getgid())]
        argv = [*argv, "--unshare-net"] if self._network is None else [*runner_command("join"), *argv]
        with ExitStack() as lease:
            layers = self.caches.lease_layers(lease) if self.caches.overlaid else Path()
            overlays = [mount for cache in self.caches.overlaid for mount in _over_cache(cache, rules, layers)]
            argv += mount_options(rules, overlays)
            runner = Runner([*argv, "--"], [self.name, str(kept), "0", *rules.words()], self._network)
            runner.at_close.enter_context(lease.pop_all())
        if self.caches.overlaid:
            for inner in layers.glob("*/work/work"):
                with suppress(OSError):  # The kernel makes it unreadable, which stops a backup of Treadle's data.
                    inner.chmod(0o700)
        if self._network is None:
            self._network = runner.namespaces.pop()
        for fd in runner.namespaces:
            os.close(fd)
        return runner


def mount_options(rules: Rules, overlays: list[Mount]) -> list[str]:
    mounts = [["--ro-bind", "/", "/"], ["--dev", "/dev"], ["--proc", "/proc"]]
    mounts.append(["--bind", f"{rules.scratch}/tmp", "/tmp"])
    mounts += (["--ro-bind-try", top, top] for top in shown_from_tmp(rules))
    mounts += (["--bind", folder, folder] for folder in _folders_to_fix(rules))
    mounts += overlays
    sealed, overlaid, passages = [], {mount[-1] for mount in overlays}, rules.passages()
    for path, mode in sorted(rules.modes.items()):
        in_hidden = rules.mode(os.path.dirname(path)) == HIDE
        if in_hidden and mode == READ and os.path.islink(path):
            mounts.append(["--symlink", os.readlink(path), path])
        if not _mountable(path) or (in_hidden and mode == HIDE) or (mode == READ and path in overlaid):
            continue
        if mode == HIDE and os.path.isdir(path):
            mounts.append(["--perms", "0555" if path in passages else "0111", "--tmpfs", path])
            sealed += ["--remount-ro", path]
        else:
            # A device on a mount without `dev` cannot be opened.
            source = {HIDE: os.devnull, STAND_IN: rules.stand_in(path)}.get(mode, path)
            writing = "--dev-bind" if within(path, "/dev") or Path(path).is_char_device() else "--bind"
            mounts.append([writing if mode == WRITE else "--ro-bind", source, path])
    return [word for mount in sorted(mounts, key=lambda mount: mount[-1]) for word in mount] + sealed


def shown_from_tmp(rules: Rules) -> set[str]:
    """The entries of the user's `/tmp` that hold something which commands need, and so show through the private one."""
    programs = [sys.executable, sys.prefix, sys.base_prefix, PACKAGE_FOLDER, *sys.path, *os.get_exec_path()]
    named = [os.path.expanduser("~"), *filter(os.path.isabs, programs), *rules.having(READ, WRITE)]
    paths = {*named, *map(os.path.realpath, named)}
    tops = {"/".join(path.split("/")[:3]) for path in paths if path.startswith("/tmp/")}
    return {top for top in tops if rules.mode(top) == READ}


def _mountable(path: str) -> bool:
    return os.path.exists(path) and not os.path.islink(path)


def _with_guards(rules: Rules) -> Rules:
    """`rules`, with the broker guarding what runs outside the sandbox if mounts cannot. That slows every write."""
    if all(map(_mountable, self_starting(rules))):
        return rules
    paths = [path for path in rules.protected() if rules.modes[path] == READ or not os.path.lexists(path)]
    return Rules(rules.scratch, rules.modes | dict.fromkeys(paths, GUARDED))


def _folders_to_fix(rules: Rules) -> Iterator[str]:
    """The writable folders above protected paths. Each becomes a mount, which cannot be renamed and so swapped."""
    hidden = [path for path in rules.having(HIDE) if os.path.isdir(path)]
    above = {folder for path in (*hidden, *self_starting(rules)) for folder in ancestors(path)}
    return (folder for folder in above if rules.mode(folder) == WRITE and folder not in rules.modes)


def _over_cache(cache: str, rules: Rules, layers: Path) -> list[Mount]:
    """The writable overlays for a cache. A closed one starts empty, and each open part of it gets its own."""
    upper, work, empty = (
        private_folder(layers / folder_key(Path(cache)) / name) for name in ("upper", "work", "empty")
    )
    hidden = rules.mode(cache) == HIDE
    if hidden and rules.governing(cache) not in closed_folders():
        return []
    mounts = [["--overlay-src", str(empty) if hidden else cache, "--overlay", str(upper), str(work), cache]]
    for path in (path for path in rules.modes if path.startswith(f"{cache}/")):
        point = upper / path.removeprefix(f"{cache}/")
        for link in filter(Path.is_symlink, (*reversed(point.parents), point)):
            if link.is_relative_to(upper):  # A command could have made it, to lead a mount astray.
                link.unlink()
        if hidden and rules.modes[path] == READ and _mountable(path) and os.path.isdir(path):
            mounts += _over_cache(path, rules, layers)
    return mounts
