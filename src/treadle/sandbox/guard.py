"""Closes gaps of bubblewrap's: a mount cannot protect a link or a missing path, and moves with a renamed folder."""

import os
from collections.abc import Iterable
from contextlib import suppress

from treadle.sandbox.confinement import Cell, identity
from treadle.sandbox.layout import PROJECT_SETTINGS
from treadle.sandbox.runner.rules import HIDE, READ


def after_call(cell: Cell) -> list[str]:
    """Put right the protected paths that have changed since `cell` was laid out, and say what was done."""
    return _put_right(cell, (path for path in _exposed(cell, READ, HIDE) if _is_new(path, cell)))


def after_job(cell: Cell) -> list[str]:
    """Likewise, but the user goes on working beside a job, so only for what would run outside the sandbox by itself."""
    runs = (path for path in _exposed(cell, READ) if os.path.basename(path) not in (*PROJECT_SETTINGS, ".git"))
    return _put_right(cell, (path for path in runs if _is_new(path, cell)))


def _exposed(cell: Cell, *modes: str) -> list[str]:
    return [path for path in cell.in_writable_folders if cell.rules.modes[path] in modes]


def _is_new(path: str, cell: Cell) -> bool:
    if path in cell.links:
        return not os.path.islink(path) or os.readlink(path) != cell.links[path]
    before, now = cell.identities.get(path), identity(path)
    return now is not None and (before is None or (path.endswith("/.git") and now[0] != before[0]))


def _put_right(cell: Cell, paths: Iterable[str]) -> list[str]:
    """A newcomer is not deleted, in case it was the user who made it."""
    news = []
    for path in paths:
        with suppress(FileNotFoundError):
            os.rename(path, aside := f"{path}.refused-{os.urandom(2).hex()}")
            news.append(f"The sandbox protects {path}, so that is now {aside}.")
        with suppress(FileNotFoundError, FileExistsError):
            if path in cell.links:
                os.symlink(cell.links[path], path)
                news.append(f"The sandbox protects the link {path}, so it is back as it was.")
    return news
