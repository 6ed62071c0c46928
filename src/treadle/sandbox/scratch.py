"""The sandbox's private folders: its scratch space, and package caches that leave the user's real ones alone."""

import fcntl
import os
import re
import shlex
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from subprocess import PIPE

from treadle.base.config.folders import private_folder
from treadle.sandbox.runner.rules import within
from treadle.sandbox.runner_client import ready, reap_later, start_detached

# Each cache, with the variable that moves it, if there is one.
_CACHES = {
    ".cache": "XDG_CACHE_HOME",
    ".npm": "npm_config_cache",
    ".cargo": "CARGO_HOME",
    "go": "GOPATH",
    ".gradle": "GRADLE_USER_HOME",
    ".m2": "",
    ".bun/install/cache": "BUN_INSTALL_CACHE_DIR",
    ".yarn/berry": "YARN_GLOBAL_FOLDER",
    ".local/share/pnpm/store": "pnpm_config_store_dir",
    ".nuget/packages": "NUGET_PACKAGES",
    ".local/share/uv/tools": "UV_TOOL_DIR",
}
_IN_DOT_CACHE = (
    "pip", "uv", "pypoetry", "pre-commit", "go-build", "yarn", "pnpm", "node", "node-gyp", "deno", "ms-playwright",
    "Cypress", "puppeteer", "ccache", "sccache", "composer", "coursier", "zig", "torch", "huggingface/hub",
)  # fmt: skip
"""What is open of `~/.cache`, which also holds tokens, thumbnails and the pages that browsers have shown."""
_USUALLY_IN_DOT_CACHE = ("PIP_CACHE_DIR", "UV_CACHE_DIR", "GOCACHE", "POETRY_CACHE_DIR", "CCACHE_DIR")
_SETTINGS_IN_CACHES = {
    "CARGO_HOME": ("config.toml", "config"),
    "GRADLE_USER_HOME": ("gradle.properties", "init.gradle", "init.gradle.kts", "init.d"),
}
"""What a tool would lose with its cache, since one variable moves both."""
_LEASED_HERE: set[str] = set()
"""The layers that this process holds, so that its hundredth thread need not try the locks of the 99 before."""

# It waits for its input to close. The links in `claims` name what the sandbox made in the user's own `/tmp`.
# It spares the folder if the file `$2` is there. The links in `kept` name other such folders, which go with this one.
# It is a grandchild, since a process manager such as Ray kills the children of a process that it ends.
_JANITOR = """
PATH=$PATH:/bin:/usr/bin
exec 4<&0
(
read -r _ <&4
rm -- "$2" 2>/dev/null && exit
for claim in "$1"/claims/* "$1"/kept/*/claims/* "$1"/kept/*; do
[ -L "$claim" ] && made=$(readlink "$claim"; echo .) && rm -rf -- "${made%?.}"
done
for _ in 1 2; do rm -rf -- "$1" && exit; chmod -R u+rwx "$1"; sleep 1; done
) &
"""
_TIDY_SECONDS = 0.25


def _places() -> dict[str, str]:
    """Where the user's caches are, each by the variable that moves it or else by its name."""
    places = {
        variable or name: os.getenv(variable) or os.path.expanduser(f"~/{name}") for name, variable in _CACHES.items()
    }
    return places | {name: os.environ[name] for name in _USUALLY_IN_DOT_CACHE if os.getenv(name)}


def readable_caches() -> list[str]:
    general = (places := _places()).pop("XDG_CACHE_HOME")
    return [*places.values(), *(f"{general}/{name}" for name in _IN_DOT_CACHE)]


class Caches:
    """One project's private package caches, which are kept in `store` from thread to thread."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._places = {name: os.path.realpath(place) for name, place in _places().items()}
        self.overlaid: list[str] = []
        """The user's caches over which the backend lays a writable overlay. Known once a runner has started."""

    @property
    def substitute(self) -> str:
        """The folder into which the caches without an overlay are moved."""
        return str(private_folder(self._store / "moved"))

    def real(self) -> list[str]:
        """The user's caches that exist, leaving out any that lies in another."""
        with suppress(OSError):
            os.mkdir(self._places["XDG_CACHE_HOME"], 0o700)  # An overlay needs something to lie on.
        found = sorted({place for place in self._places.values() if os.path.isdir(place)})
        return [place for place in found if not any(place.startswith(f"{other}/") for other in found)]

    def lease_layers(self, lease: ExitStack) -> Path:
        """A folder for overlays' upper layers. Two mounts must not share one, so it is locked until `lease` ends."""
        folders = (f"{self._store}/layers-{number}" for number in count())
        while True:
            if (folder := next(folders)) in _LEASED_HERE:
                continue
            with ExitStack() as attempt, suppress(BlockingIOError):
                attempt.callback(os.close, fd := os.open(private_folder(Path(folder)), os.O_RDONLY))
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _LEASED_HERE.add(folder)
                attempt.callback(_LEASED_HERE.discard, folder)
                lease.enter_context(attempt.pop_all())
                return Path(folder)

    def variables(self, command: str, workspace: str) -> dict[str, str]:
        """What a command needs in its environment to use these caches."""
        if "pnpm" not in command and not os.path.exists(f"{workspace}/pnpm-lock.yaml"):
            return self._moved
        # Unless its store is named, pnpm makes one in the project. These are for it alone, since npm warns of them.
        settings = {"store_dir": self._places["pnpm_config_store_dir"]}
        if moved := self._moved.get("pnpm_config_store_dir"):
            # Only as `ci` does it move `node_modules` to another store unasked, and that alone would freeze the lock.
            settings = {"store_dir": moved, "ci": "true", "frozen_lockfile": "false"}
        return self._moved | {f"{tool}_config_{name}": settings[name] for tool in ("npm", "pnpm") for name in settings}

    def programs(self) -> list[str]:
        """The folders for the end of `PATH`, into which installers now put programs."""
        homes = (f"{self._moved[name]}/bin" for name in ("GOPATH", "CARGO_HOME") if name in self._moved)
        return [self._moved["UV_TOOL_BIN_DIR"], *homes]

    @cached_property
    def _moved(self) -> dict[str, str]:
        """Point each tool whose cache has no overlay at the substitute."""
        bare = [name for name, place in self._places.items() if not within(place, *self.overlaid)]
        if sys.platform == "darwin":  # where they ignore XDG_CACHE_HOME
            bare += _USUALLY_IN_DOT_CACHE
        moved = {name: f"{self.substitute}/{name.lower()}" for name in bare if not name.startswith(".")}
        moved["UV_TOOL_BIN_DIR"] = f"{self.substitute}/bin"  # In the user's, a link to a private cache would dangle.
        if "XDG_CACHE_HOME" in moved:
            with suppress(FileExistsError):
                os.mkdir(moved["XDG_CACHE_HOME"])
        for name in moved.keys() & _SETTINGS_IN_CACHES:
            _link_settings(self._places[name], moved[name], _SETTINGS_IN_CACHES[name])
        if "XDG_CACHE_HOME" in moved and os.path.isdir(browsers := f"{self._places['XDG_CACHE_HOME']}/ms-playwright"):
            moved["PLAYWRIGHT_BROWSERS_PATH"] = os.environ.get("PLAYWRIGHT_BROWSERS_PATH", browsers)
        if ".m2" in bare:  # Maven 3.9 takes from the tail what the user has already.
            local = f"-Dmaven.repo.local={self.substitute}/m2 -Dmaven.repo.local.tail={self._places['.m2']}/repository"
            moved["MAVEN_OPTS"] = f"{local} {os.environ.get('MAVEN_OPTS', '')}".strip()
        return moved


def _link_settings(real: str, moved: str, names: Iterable[str]) -> None:
    """Make a link in `moved` to each of these entries of `real`, where commands meet its stand-in if it has one."""
    for name in (name for name in names if os.path.exists(f"{real}/{name}")):
        with suppress(OSError), ExitStack() as opened:
            os.makedirs(moved, exist_ok=True)
            # A command may have made the folder a link.
            opened.callback(os.close, folder := os.open(moved, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
            os.symlink(f"{real}/{name}", name, dir_fd=folder)


def project_caches(tmp: str) -> dict[str, str]:
    """The variables that move what test runners and linters keep in a project, for where that is read-only."""
    names = ("RUFF_CACHE_DIR", "MYPY_CACHE_DIR", "COVERAGE_FILE", "HYPOTHESIS_STORAGE_DIRECTORY", "CARGO_TARGET_DIR")
    pytest = f"{os.environ.get('PYTEST_ADDOPTS', '')} -o {shlex.quote(f'cache_dir={tmp}/pytest_cache')}"
    return {name: f"{tmp}/{name.lower()}" for name in names} | {"PYTEST_ADDOPTS": pytest.strip()}


class SandboxScratch:
    """The folder for a sandbox's `/tmp`, stand-ins and outputs. A janitor process removes it, even on `kill -9`."""

    def __init__(self, watcher: int | None, left: str = "") -> None:
        """Make the folder, or take over the one that an earlier process has `left`, if that is still there."""
        # The last holder of an inotify `watcher` has to wait when it closes it, so the janitor holds it too.
        # On macOS `TMPDIR` is so long that the paths of Unix sockets below it would not fit.
        parent = os.path.realpath((sys.platform != "darwin" and os.environ.get("TMPDIR")) or "/tmp")
        self.root = os.path.join(parent if os.path.isdir(parent) else "/tmp", f"treadle-{os.urandom(4).hex()}")
        with suppress(OSError):  # after a reboot, anyone may have taken the name
            if re.fullmatch(r"/.*/treadle-\w{8}", left) and os.lstat(left).st_uid == os.getuid():
                self.root = left
        self._spare = Path(self.root, f"spare-{os.urandom(4).hex()}")
        self.tmp = f"{self.root}/tmp"
        self.spool = f"{self.root}/output"
        self._janitor = start_detached(
            ["/bin/sh", "-c", _JANITOR, "janitor", self.root, str(self._spare)], PIPE, PIPE, watcher
        )
        for folder in (self.root, self.tmp, self.spool, f"{self.root}/claims"):
            Path(folder).mkdir(0o700, exist_ok=self.root == left)

    def spare(self, wanted: bool) -> None:
        """Say whether the folder is to outlive this process, for another to take over."""
        with suppress(OSError):
            self._spare.touch() if wanted else self._spare.unlink()

    def leave_to(self, keeper: "SandboxScratch") -> Path:
        """Have the `keeper`'s janitor stand in for its own, for as long as the link that this returns is there."""
        link = private_folder(Path(keeper.root, "kept")) / os.path.basename(self.root)
        link.symlink_to(self.root)
        self.spare(True)
        return link

    def close(self, *, wait: bool = True) -> None:
        """Have the folder removed. Even with `wait`, a large one is still being removed when this returns."""
        assert self._janitor.stdin and self._janitor.stdout
        self._janitor.stdin.close()
        with self._janitor.stdout as done:
            ready([done.fileno()], _TIDY_SECONDS if wait else 0)
        reap_later(self._janitor)
