"""A thread's private folder, which is removed when Treadle ends, however it ends."""

import os

from treadle.sandbox.runner_client import ready, reap_later, start_detached

# It waits for its input to close. The links in `claims` name what the sandbox made in the user's own `/tmp`.
# It is a grandchild, since a process manager such as Ray kills the children of a process that it ends.
_JANITOR = """
PATH=$PATH:/bin:/usr/bin
exec 4<&0
(
read -r _ <&4
for claim in "$1"/claims/*; do [ -L "$claim" ] && made=$(readlink "$claim"; echo .) && rm -rf -- "${made%?.}"; done
for _ in 1 2; do rm -rf -- "$1" && exit; chmod -R u+rwx "$1"; sleep 1; done
) &
"""
_TIDY_SECONDS = 0.25


class SandboxScratch:
    """The folder for a sandbox's `/tmp`, stand-ins and outputs. A janitor process removes it, even on `kill -9`."""

    def __init__(self, watcher: int | None) -> None:
        # The last holder of an inotify `watcher` has to wait when it closes it, so the janitor holds it too.
        parent = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")
        self.root = os.path.join(parent if os.path.isdir(parent) else "/tmp", f"treadle-{os.urandom(4).hex()}")
        self.tmp = f"{self.root}/tmp"
        self.spool = f"{self.root}/output"
        lifeline, self._holding = os.pipe()
        self._done, working = os.pipe()
        argv = ["/bin/sh", "-c", _JANITOR, "janitor", self.root]
        self._janitor = start_detached(argv, lifeline, working, watcher)
        os.close(lifeline)
        os.close(working)
        for folder in (self.root, self.tmp, self.spool, f"{self.root}/claims"):
            os.mkdir(folder, 0o700)

    def close(self, *, wait: bool) -> None:
        """Have the folder removed. Even with `wait`, a large one is still being removed when this returns."""
        os.close(self._holding)
        ready([self._done], _TIDY_SECONDS if wait else 0)
        os.close(self._done)
        reap_later(self._janitor)
