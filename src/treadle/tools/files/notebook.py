"""Jupyter notebooks, which a model reads and edits as the text of their cells, not as JSON."""

import json
import re
from io import BytesIO
from typing import Any

from treadle.kernel.errors import ToolError
from treadle.tools.files.document import Document, Finder, Replacement

SUFFIX = ".ipynb"
HEADING = "[A notebook, shown by its cells. An edit changes the source within a cell; the file itself is JSON.]"
BETWEEN_CELLS = "\n\0\n"
MAX_OUTPUT_LINES = 40


def shown(text: str) -> str:
    """The cells with their outputs, or the text as it is if that is no notebook."""
    parts = [HEADING]
    try:
        for number, cell in enumerate(json.loads(text)["cells"], 1):
            parts += f"[Cell {number}: {cell['cell_type']}]", "".join(cell["source"])
            parts += (f"[Output]\n{_output(output)}" for output in cell.get("outputs", ()))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return text
    return "\n".join(parts)


def _output(output: dict[str, Any]) -> str:
    data = output.get("data", {})
    text = "".join(output.get("text") or data.get("text/plain") or "\n".join(output.get("traceback", ())))
    lines = re.sub(r"\x1b\[[\d;]*m", "", text or output.get("evalue", "")).splitlines()
    if (extra := len(lines) - MAX_OUTPUT_LINES) > 0:
        lines[MAX_OUTPUT_LINES // 2 : -MAX_OUTPUT_LINES // 2] = [f"[{extra:,} lines left out]"]
    return "\n".join([*lines, *(f"[{kind} left out]" for kind in data if kind != "text/plain")])


def in_cells(text: str, find: Finder) -> list[Replacement]:
    """What `find` changes in the cells' sources, as a change of the JSON. Failing that, what it changes in the JSON."""
    try:
        cells = (notebook := json.loads(text))["cells"]
        sources = BETWEEN_CELLS.join(old := ["".join(cell["source"]) for cell in cells]) + "\n"
    except (ValueError, LookupError, TypeError, RecursionError):
        return [*find(text)]
    try:
        found = find(sources)
    except ToolError as miss:
        try:
            json.loads(Document(text.encode()).replaced(found := find(text)))
        except (ToolError, ValueError):
            raise miss from None
        return [*found]
    for start, end, new in reversed(found):
        sources = sources[:start] + new + sources[end:]
    for cell, before, after in zip(cells, old, re.split("\n?\0\n?", sources.removesuffix("\n")), strict=True):
        if after != before:
            cell["source"] = after.splitlines(keepends=True)
    indent = re.match(r"\{\n([ \t]*)", text)
    pieces = json.JSONEncoder(indent=indent and indent[1], ensure_ascii=False).iterencode(notebook)
    (data := BytesIO()).writelines(piece.encode(errors="surrogatepass") for piece in pieces)
    del notebook, cells  # both they and the new text are several times the file's size
    return [Replacement(0, text.rindex("}") + 1, data.getvalue().decode(errors="surrogatepass"))]
