"""What a run needs of Linux: a disk that can fill up, and a sure way to find what outlived Treadle."""

import ctypes
import os
import resource
import select
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from treadle.sandbox.runner.libc import syscall

UNSHARE = ("unshare", "--map-root-user", "--mount")
MOUNT = ("mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs")
PR_SET_CHILD_SUBREAPER = 36
PIDFD_OPEN = 434


def can_mount():
    with tempfile.TemporaryDirectory() as folder:
        return (
            shutil.which("unshare") and not subprocess.run([*UNSHARE, *MOUNT, folder], capture_output=True).returncode
        )


class Disk:
    """Holds the workspace and Treadle's data. Without a tmpfs, a limit on a file's size stands for a full one."""

    def __init__(self, folder, tmpfs):
        self.folder, self.tmpfs = folder, tmpfs

    @contextmanager
    def mounted(self):
        self.folder.mkdir()
        if self.tmpfs:
            subprocess.run([*MOUNT, self.folder], check=True)
        try:
            yield
        finally:
            if self.tmpfs:
                subprocess.run(["umount", "--lazy", self.folder], check=True)

    def fill(self, spare, pid):
        if self.tmpfs:
            free = shutil.disk_usage(self.folder).free
            with (self.folder / "ballast").open("ab", buffering=0) as ballast, suppress(OSError):
                ballast.write(bytes(max(0, free - spare)))
        else:
            with suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (4096 + spare,) * 2)

    def free(self):
        (self.folder / "ballast").write_bytes(b"")  # deleted, it would keep its room while a Landlock rule names it


def adopt_orphans():
    """From here on, a descendant whose parent dies becomes this process's child, however it detached itself."""
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def survivors(patience):
    """The command line of each descendant that does not end by itself in time. Those are then killed."""
    deadline, found = time.monotonic() + patience, []
    while children := [int(pid) for file in Path("/proc/self/task").glob("*/children") for pid in _words(file)]:
        for pid in children:
            # `subprocess` may reap a child of its own meanwhile.
            with suppress(ProcessLookupError, ChildProcessError), open(syscall(PIDFD_OPEN, pid, 0), "rb") as ending:
                if not select.select([ending], [], [], max(0, deadline - time.monotonic()))[0]:
                    found.append(Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")[:200])
                    os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    return found


def descriptors(pid):
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.append(os.readlink(link))
    return found


def _words(file):
    try:
        return file.read_text().split()
    except OSError:  # that worker has just ended
        return []
