"""Closes a gap of bubblewrap's: a mount can protect only a path that exists, and moves when its folder is renamed."""

import os

from treadle.sandbox.confinement import Cell, identity
from treadle.sandbox.runner.rules import HIDE, READ, WRITE


def intruders(cell: Cell) -> list[str]:
    """The protected paths at which something new has appeared since `cell` was laid out."""
    rules = cell.rules
    exposed = (path for path in rules.having(READ, HIDE) if rules.mode(os.path.dirname(path)) == WRITE)
    return [path for path in exposed if os.path.lexists(path) and _is_new(path, cell)]


def set_aside(path: str) -> str:
    """Under a name that means nothing to git or Treadle. It is not deleted, in case it was the user who made it."""
    os.rename(path, aside := f"{path}.refused-{os.urandom(2).hex()}")
    return aside


def _is_new(path: str, cell: Cell) -> bool:
    before, now = cell.identities.get(path), identity(path)
    return before is None or (path.endswith("/.git") and (now is None or now[0] != before[0]))
