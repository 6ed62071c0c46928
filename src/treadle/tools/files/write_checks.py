"""Catches what small models do to files by mistake: overwriting them unread, and breaking their syntax."""

import json
import warnings
from contextlib import suppress

from treadle.kernel.errors import ToolError
from treadle.kernel.tool import Call
from treadle.tools.files.disk import contents
from treadle.tools.files.document import Document
from treadle.tools.files.feature import Files
from treadle.tools.files.replacing import replacements

LARGEST_CHECKED = 1 << 18


def slip_in(call: Call) -> str | None:
    """Why a call of `write` or `edit` should not run. Whatever else is wrong with it, the tool itself reports."""
    files, given, name = Files.of(call), call.arguments, call.arguments["path"]
    with suppress(ToolError), files.disk(call) as disk:
        before = contents(disk, path := disk.resolve(files.absolute(name))) or b""
        if call.tool.name == "edit":
            document = Document(before)
            found = replacements(document.text, given["old_text"], given["new_text"], every=given["replace_all"])
            after = document.replaced(found)
        elif before and not files.has_stamp(path):
            return f"Not written: {name} exists already. Read it first."
        else:
            after = given["content"].encode()
        # A file that did not parse before may be in a dialect that is unknown here.
        if (error := _syntax_error(name, after)) and not _syntax_error(name, before):
            return f"Not written: that would break {name} ({error}). Call write with the complete, corrected file."
    return None


def _syntax_error(name: str, data: bytes) -> str | None:
    if not data or len(data) > LARGEST_CHECKED:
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
