"""Checks the protected paths after a call under bubblewrap, whose mounts cannot cover a link or a missing path.

What would run by itself, such as a git hook, cannot wait for this check, and is left to the broker.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

from treadle.sandbox.pool import PolicyInstance, identity


def after_call(cell: PolicyInstance) -> list[str]:
    """Put right the protected paths that have changed since `cell` was laid out, and say what was done."""
    return [line for path in cell.exposed if _is_new(path, cell) for line in _put_right(path, cell)]


def _is_new(path: str, cell: PolicyInstance) -> bool:
    if path in cell.links:
        return not os.path.islink(path) or os.readlink(path) != cell.links[path]
    before, now = cell.identities.get(path), identity(path)
    return now is not None and (before is None or (path.endswith("/.git") and now[0] != before[0]))


def _put_right(path: str, cell: PolicyInstance) -> Iterator[str]:
    """A newcomer is not deleted, in case it was the user who made it."""
    with suppress(FileNotFoundError):
        os.rename(path, aside := f"{path}.refused-{os.urandom(2).hex()}")
        yield f"The sandbox protects {path}, so that is now {aside}."
    if path in cell.links:
        with suppress(FileNotFoundError, FileExistsError):
            os.symlink(cell.links[path], path)
            yield f"The sandbox protects the link {path}, so it is back as it was."
