"""Wording and plain-text formats that every front end shares."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle import ApprovalRequested
from treadle.events import Change, Compacted, Usage

if TYPE_CHECKING:
    from treadle import Landing

CHOICES = {
    "once": "Yes",
    "thread": "Yes, for this thread",
    "project": "Yes, always in this project",
    "always": "Yes, always",
    "deny": "No",
    "never": "No, never",
}
STOPS = {"max_tokens": "The reply was cut off by the model's output limit.", "refusal": "The model refused."}
BROKE_OFF = "The reply broke off here. The model will not see it."
COPY_GONE = "The copy is gone. If the thread goes on, it works in your workspace."
MAX_LISTED_PATHS = 20


def what_is_saved(request: ApprovalRequested) -> list[str]:
    saves = request.rules and not {"once", "deny"}.issuperset(request.choices)
    return [f"A remembered answer saves: {', '.join(request.rules)}"] if saves else []


def compacted(event: Compacted) -> str:
    return f"Compacted the context from {event.tokens_before:,} to {event.tokens_after:,} tokens."


def listed(changes: Sequence[Change]) -> list[str]:
    more = [f"  and {len(changes) - MAX_LISTED_PATHS} more"] if len(changes) > MAX_LISTED_PATHS else []
    return [*(f"  {change.kind:8} {change.path}" for change in changes[:MAX_LISTED_PATHS]), *more]


def landed(landing: "Landing", undo: str) -> list[str]:
    where = f"on the branch {landing.branch}" if landing.branch else f"({undo} reverts this)"
    head = f"Landed {counted(len(landing.changes), 'file')} {where}:" if landing.changes else "It changed no file."
    return [head, *listed(landing.changes), *landing.notices, COPY_GONE]


def fenced(text: str, language: str = "") -> str:
    """A Markdown code block, which nothing in `text` can end."""
    fence = longer_run_of_backticks(text).ljust(3, "`")
    return "\n".join([fence + language, text.removesuffix("\n"), fence])


def longer_run_of_backticks(text: str) -> str:
    return "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dollars(cost: float | None) -> str:
    return exact_dollars(cost) if cost is None or 0 < cost < 0.01 else f"${cost:,.2f}"


def exact_dollars(cost: float | None) -> str:
    return "unknown" if cost is None else f"${cost:.4f}"


def hit_rate(usage: Usage) -> float:
    return usage.cached_tokens / (usage.input_tokens or 1)


def shortened(text: str, length: int) -> str:
    """`text` on one line of at most `length` characters."""
    line = " ".join(text[: 2 * length].split())
    return line if len(line) <= length else f"{line[: length - 1]}…"


def as_columns(rows: Sequence[Sequence[str]]) -> str:
    """A table as plain text. The first column is aligned left, and the others, which hold figures, right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, others)]).rstrip() for name, *cells in rows)
