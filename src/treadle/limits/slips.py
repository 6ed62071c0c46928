"""Catches what small models do to files by mistake: overwriting them unread, and breaking their syntax."""

import ast
import json
import warnings
from contextlib import suppress

from msgspec.structs import replace

from treadle.kernel.errors import ToolError
from treadle.kernel.hooks import Proceed
from treadle.kernel.messages import ToolResult
from treadle.kernel.tool import Call
from treadle.tools.files.disk import contents
from treadle.tools.files.feature import Files

LARGEST_CHECKED = 1 << 18


def watched(call: Call, proceed: Proceed) -> ToolResult:
    """Run a call of `write` or `edit`."""
    name = call.arguments["path"]
    before, seen = _look(call, name)
    if before and not seen and call.tool.name == "write":
        return call.result(f"Not written: {name} exists already. Read it first, and keep what it has.", "error")
    result = proceed(call)
    # A file that did not parse before may be in a dialect that is unknown here.
    if result.diffs and not _syntax_error(name, before) and (error := _syntax_error(name, _look(call, name)[0])):
        advice = f"That broke the file: {error}. Read it, then write all of it again, corrected."
        return replace(result, status="error", output=f"{result.output}\n{advice}")
    return result


def _look(call: Call, name: str) -> tuple[bytes | None, bool]:
    """The file's contents, and whether the model has seen it. Whatever is in the way, the tool itself reports."""
    files = Files.of(call)
    with suppress(ToolError), files.disk(call) as disk:
        path = disk.resolve(files.absolute(name))
        return contents(disk, path), files.has_stamp(path)
    return None, False


def _syntax_error(name: str, data: bytes | None) -> str | None:
    if not data or len(data) > LARGEST_CHECKED:
        return None
    try:
        if name.endswith(".py"):
            with warnings.catch_warnings(action="ignore"):
                ast.parse(data)
        elif name.endswith(".json"):
            json.loads(data)
    except (SyntaxError, json.JSONDecodeError) as error:
        return f"{error.msg} in line {error.lineno}"
    except (ValueError, RecursionError, MemoryError):
        pass
    return None
