"""Catches what small models do to files by mistake: overwriting them unread, and breaking their syntax."""

import json
import warnings

from treadle.kernel.errors import ToolError
from treadle.tools.files.changes import Changes

MAX_CHECKED_BYTES = 1 << 18


def check_write(changes: Changes, name: str, *, whole: bool) -> None:
    """Raise `ToolError` if the planned change to a file, perhaps to the `whole` of it, looks like such a mistake."""
    for path, after in changes.planned.items():
        before = changes.found.get(path, b"")
        if whole and before and not changes.files.has_stamp(path):
            raise ToolError(f"Not written: {name} exists already. Read it first.")
        # A file that did not parse before may be in a dialect that is unknown here.
        if (error := _syntax_error(name, after or b"")) and not _syntax_error(name, before):
            raise ToolError(
                f"Not written: that would break {name} ({error}). Call write with the complete, corrected file."
            )


def _syntax_error(name: str, data: bytes) -> str | None:
    if not data or len(data) > MAX_CHECKED_BYTES:
        return None
    try:
        if name.endswith(".py"):
            with warnings.catch_warnings(action="ignore"):
                compile(data, name, "exec", dont_inherit=True)
        elif name.endswith(".json"):
            json.loads(data)
    except (SyntaxError, json.JSONDecodeError) as error:
        return f"{error.msg} in line {error.lineno}"
    except (ValueError, RecursionError, MemoryError):
        pass
    return None
