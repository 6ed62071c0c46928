"""Glob patterns as people write them in `.gitignore` and in editors."""

import re
from collections.abc import Callable

from treadle.kernel.errors import ToolError

WILD = "*?[{"
TOKEN = r"(?:\*\*/)+|\*+|\[[!^]?[^]/]+\]|\\?."
MAX_WILDCARDS = 8


def split_root(pattern: str) -> tuple[str, str]:
    """The leading folders that have no wildcard, and the rest."""
    parts = pattern.split("/")
    fixed = next((at for at, part in enumerate(parts) if any(sign in part for sign in WILD)), len(parts) - 1)
    return "/".join([*parts[:fixed], ""]), "/".join(parts[fixed:])


def matcher(pattern: str, *, anchored: bool) -> Callable[[str], object]:
    """A test for a relative path. Unless it is `anchored`, a pattern without a slash matches a name at any depth."""
    tokens = re.findall(TOKEN, pattern, re.DOTALL)
    if sum(token[0] == "*" for token in tokens) > MAX_WILDCARDS * (1 + pattern.count(",")):
        raise ToolError(f"Use at most {MAX_WILDCARDS} wildcards in a pattern.")
    pieces, depth = [], 0
    for token in tokens:
        depth += (token == "{") - (token == "}")
        pieces.append("|" if token == "," and depth else _expression(token))
    try:
        test = re.compile("".join(pieces), re.DOTALL).fullmatch
    except re.error:
        raise ToolError(f"`{pattern}` is not a valid glob. Write one such as src/**/*.{{js,ts}}.") from None
    return test if anchored or "/" in pattern else lambda path: test(path.rpartition("/")[2])


def _expression(token: str) -> str:
    if token.startswith("*"):
        return "(?:.*/)?" if token.endswith("/") else "[^/]*" if token == "*" else ".*"
    if token.startswith("[") and len(token) > 1:
        inside = re.sub(r"[\\\[&~|]|(?<=-)-", r"\\\g<0>", token[1:-1])
        return f"[^/{inside[1:]}]" if inside[0] in "!^" else f"[{inside}]"
    # A brace that opens is never escaped, so one that is not closed is an error.
    return {"?": "[^/]", "{": "(?:", "}": ")"}.get(token) or re.escape(token[-1])
