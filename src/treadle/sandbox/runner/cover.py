"""Mounts its first argument over its second, in the mount namespace that is open as standard output."""

import os
import sys

from .join import enter
from .libc import call

_BIND, _RECURSIVE = 0x1000, 0x4000


def main() -> None:
    enter()
    # A command could swap both for folders, and a plain bind would then show what the mounts below them hide.
    call("mount", *map(os.fsencode, sys.argv[1:]), None, _BIND | _RECURSIVE, None)
