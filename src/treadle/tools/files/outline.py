"""A map of a source file that is too long to read at once."""

import re
from collections.abc import Sequence

from treadle.tools.files.document import clipped
from treadle.tools.files.matching import indent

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
MAX_LINE_CHARS = 120


def outline(name: str, lines: Sequence[str], budget: int) -> str:
    """The definitions in `lines`, numbered, in at most `budget` characters. Inner ones are left out first."""
    extension = name.rpartition(".")[2].lower()
    if not (pattern := next((PATTERNS[kinds] for kinds in PATTERNS if extension in kinds.split()), None)):
        return ""
    defines = re.compile(pattern).match
    found = [
        (len(indent(line)), f"{number}|{clipped(line, MAX_LINE_CHARS)}\n")
        for number, line in enumerate(lines, 1)
        if defines(line[: 2 * MAX_LINE_CHARS])
    ]
    text = ""
    for deepest in sorted({depth for depth, _ in found}, reverse=True):
        if len(text := "".join(entry for depth, entry in found if depth <= deepest)) <= budget:
            return text
    return text and text[: text.rfind("\n", 0, budget) + 1] + "[The outline goes on. Use grep to find a name.]\n"
