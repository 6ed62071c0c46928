"""What `read` shows of a file or a folder."""

import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import Any

from treadle.base.images import SUFFIXES, image_from_bytes
from treadle.kernel.errors import ConfigError, ToolError
from treadle.kernel.messages import Image
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call
from treadle.tools.files import notebook
from treadle.tools.files.document import Lines, clipped, readable
from treadle.tools.files.files import Files
from treadle.tools.files.matching import indent
from treadle.tools.files.transaction import contents, missing, status

MODIFIERS = (
    r"(?:(?:export|default|pub(?:\(\w+\))?|public|private|protected|internal|static|abstract|final|sealed|async"
    r"|unsafe|open|override|data|declare|local) )*"
)
DEFINITION = (
    rf"[ \t]*{MODIFIERS}(?:class|def|defp|defmodule|enum|fn|fun|func|function|impl|interface|mod|module|namespace"
    r"|object|record|struct|trait|type)[ <*]+[\w(]"
    rf"|{MODIFIERS}(?:const|let) \w+.*(?:=>|function)"
)
# In these languages no keyword starts a function: it is a signature that is not a statement.
SIGNATURE = r"[ \t]*(?!(?:if|else|for|while|switch|catch|return|do|new)\b)\w[\w:<>,*&\[\] ]*\([^;=]*[){,]$"
PATTERNS = {
    "py pyi rb go rs kt swift scala php lua ex exs zig": DEFINITION,
    "js jsx mjs cjs ts tsx vue java cs dart": rf"{DEFINITION}|(?=.*\{{$){SIGNATURE}",
    "c h cc cpp cxx hpp m sh bash": rf"{DEFINITION}|(?=\S){SIGNATURE}",
    "md markdown mdx": r"#{1,6} \S",
}
MAX_OUTLINE_LINE_CHARS = 120
MAX_LINES = 2000
MAX_LINE_CHARACTERS = 2000
MAX_PAGES = 50
MAX_DRAWN_BYTES = 8 << 20
"""The most that a PDF's page may have of drawing instructions. Parsing those takes fifty times their size."""
TOO_INTRICATE = f"[It has over {MAX_DRAWN_BYTES >> 20} MB of drawings, so it was not read. Try pdftotext in the shell.]"
NOT_UTF8 = "[The file is not UTF-8: \ufffd stands for other bytes. To see or change those, give its `encoding`.]"
NOTES = 300
"""Characters kept free for what is said about a page."""


def outline(name: str, lines: Sequence[str], budget: int) -> str:
    """The definitions in `lines`, numbered, in at most `budget` characters. Inner ones are left out first."""
    extension = name.rpartition(".")[2].lower()
    if not (pattern := next((PATTERNS[kinds] for kinds in PATTERNS if extension in kinds.split()), None)):
        return ""
    defines = re.compile(pattern).match
    found = [
        (len(indent(line)), f"{number}|{clipped(line, MAX_OUTLINE_LINE_CHARS)}\n")
        for number, line in enumerate(lines, 1)
        if defines(line[: 2 * MAX_OUTLINE_LINE_CHARS])
    ]
    text = ""
    for deepest in sorted({depth for depth, _ in found}, reverse=True):
        if len(text := "".join(entry for depth, entry in found if depth <= deepest)) <= budget:
            return text
    return text and text[: text.rfind("\n", 0, budget) + 1] + "[The outline goes on. Use grep to find a name.]\n"


def view(
    call: Call, files: Files, name: str, offset: int | None, limit: int | None, encoding: str | None
) -> str | Image:
    thread, room = call.thread, call.thread.output_limit - NOTES
    with files.disk(call) as disk:
        path = disk.resolve(files.absolute(name or "."))
        if (found := status(disk, path)) and stat.S_ISDIR(found.st_mode):
            entries = sorted(map(readable, disk.list(path)))
            return _page(thread, entries, offset, limit, room, numbered=False) if entries else "The folder is empty."
        if (data := contents(disk, path)) is None:
            raise missing(disk, name, path)
    edited = files.as_edited(path, data)
    shown: str | Image
    if data.startswith(b"%PDF-"):
        shown = _pdf(call, name, data, max(offset or 1, 1), limit if limit and limit > 0 else MAX_PAGES)
    elif name.lower().endswith(SUFFIXES) or (document := files.document(path, edited, encoding)).binary:
        shown = _image(thread, name, data)
    else:
        text = notebook.shown(document.text) if name.endswith(notebook.SUFFIX) else document.text
        shown = _text(thread, name, readable(text), offset, limit, room)
        if document.undecoded:
            shown += f"\n{NOT_UTF8}"
        if edited != data:
            shown += "\n[This is the editor's text, which has not been saved.]"
    files.stamp(path, data)
    return shown


def _pdf(call: Call, name: str, data: bytes, first: int, count: int) -> str:
    """The text of as many pages as fit. Here `offset` and `limit` count pages."""
    from pypdf import PdfReader  # noqa: PLC0415

    shown: list[str] = []
    try:
        total = len(pages := PdfReader(BytesIO(data)).pages)
        for number in range(first, min(first + count, total + 1)):
            call.cancel.check()
            if _drawn_bytes(page := pages[number - 1], page.get_contents()) > MAX_DRAWN_BYTES:
                shown.append(f"[Page {number} of {total}]\n{TOO_INTRICATE}\n")
                break  # the reader keeps what it has unpacked
            text = readable(page.extract_text().strip()) or "[It has no text. It may be a scan.]"
            if shown and sum(map(len, shown)) + len(text) > call.thread.output_limit - NOTES:
                break
            shown.append(f"[Page {number} of {total}]\n{text}\n")
    except Exception as error:  # a damaged file can make the parser raise anything
        raise ToolError(f"{name} is a PDF that is damaged or needs a password: {error}") from None
    if not shown:
        raise ToolError(f"There are only {total} pages. Use a smaller offset.")
    return "".join(shown) + (f"[For more, use offset={first + len(shown)}.]" if first + len(shown) <= total else "")


def _drawn_bytes(owner: Any, stream: Any, depth: int = 4) -> int:
    """The size of the instructions that draw a page or a figure, with those of the figures that they name."""
    size = 0
    with suppress(Exception):  # the parser may yet make sense of what is missing or damaged
        size = len(data := stream.get_data())
        for name in (figures := owner["/Resources"]["/XObject"]):
            if depth and name.encode() in data and figures[name].get("/Subtype") == "/Form":
                size += _drawn_bytes(figures[name], figures[name], depth - 1)
    return size


def _image(thread: ThreadContext, name: str, data: bytes) -> Image:
    try:
        image = image_from_bytes(data, name)
    except ConfigError as error:
        if name.lower().endswith(SUFFIXES):
            raise ToolError(str(error)) from None
        raise ToolError(f"{name} is a binary file of {len(data):,} bytes. Look at it with a shell command.") from None
    if not thread.model.images:
        raise ToolError(f"{name} is an image, and this model cannot see images.")
    return image


def _text(thread: ThreadContext, name: str, text: str, offset: int | None, limit: int | None, room: int) -> str:
    if not text:
        return "The file is empty."
    lines = Lines(text)
    page = partial(_page, thread, lines, numbered=not thread.profile.brief)  # small models copy numbers into edits
    fits = len(lines) <= MAX_LINES and len(text) <= room
    if offset or limit or fits or not (definitions := outline(name, lines, room * 2 // 3)):
        return page(offset, limit, room)
    start = page(1, 60, room // 3)
    return f"{start}\n\nThe file is long, so here is its outline. Read a part with offset and limit.\n{definitions}"


def _page(
    thread: ThreadContext, lines: Sequence[str], offset: int | None, limit: int | None, room: int, *, numbered: bool
) -> str:
    first = max(0, len(lines) + offset) if offset and offset < 0 else (offset or 1) - 1
    if first >= len(lines):
        raise ToolError(f"There are only {len(lines)} lines. Use a smaller offset.")
    count = limit if limit and limit > 0 else MAX_LINES
    # Asking for one line alone is the way to see more of a long one.
    widest = room if count == 1 or len(lines) == 1 else min(room, MAX_LINE_CHARACTERS)
    page: list[str] = []
    for number, line in enumerate(lines[first : first + count], first + 1):
        if len(line) > widest:  # a secret that is cut in two would no longer be known for one
            line = f"{thread.redact(line[: 2 * widest])[:widest]} [cut: the line has {len(line):,} characters]"
        line = f"{number}|{line}" if numbered else line
        if (room := room - len(line) - 1) < 0 and page:
            break
        page.append(line)
    if (last := first + len(page)) < len(lines):
        page.append(f"[Lines {first + 1}-{last} of {len(lines)}. For more, use offset={last + 1}.]")
    return "\n".join(page)
