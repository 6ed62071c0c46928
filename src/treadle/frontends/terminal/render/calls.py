"""Tool calls: a live tail while they run, one line when they are done, and a sub-agent's calls nested under it."""

import re
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from treadle import Event, events
from treadle.events import Diff, ToolFinished, ToolStarted
from treadle.frontends.phrases import counted
from treadle.frontends.terminal import layout
from treadle.frontends.terminal.layout import bold, dim, fit, green, one_line, red, safe_lines, yellow

SHADES = {"+": layout.ADDED, "-": layout.REMOVED}
PREVIEWED = {"old_text": "-", "new_text": "+", "content": "+", "patch": ""}
"""The arguments that hold an edit's text, and the sign that their lines get."""

TAIL_ROWS, EXPANDED_TAIL_ROWS, DRAFT_ROWS, DIFF_ROWS, NESTED_ROWS = 4, 30, 8, 40, 12
MAX_TAIL_CHARS = 8_000
MARKS = {"success": green("●"), "error": red("✗"), "denied": yellow("⊘"), "cancelled": yellow("■")}


def diff_lines(diffs: Sequence[Diff], columns: int, *, named: bool = True) -> list[str]:
    lines = []
    for diff in diffs:
        if named:
            lines.append(f"  {bold(one_line(diff.path))} {tally([diff])}")
        lines += _numbered(diff, columns)
    return lines


def tally(diffs: Sequence[Diff]) -> str:
    signs = [line[:1] for diff in diffs for line in _hunks(diff)]
    return f"{green('+' + str(signs.count('+')))} {red('-' + str(signs.count('-')))}"


def draft_rows(arguments: Mapping[str, Any], rows: int) -> list[str]:
    """The end of the edit that partial arguments describe."""
    lines: list[str] = []
    for name, sign in PREVIEWED.items():
        if isinstance(text := arguments.get(name), str):
            lines += (sign + line for line in safe_lines(text[-200 * rows :])[-rows:])
    return [_signed("    ", line) for line in lines[-rows:]]


def _hunks(diff: Diff) -> list[str]:
    lines = safe_lines(diff.unified)
    return lines[next((index for index, line in enumerate(lines) if line.startswith("@@")), 0) :]


def _numbered(diff: Diff, columns: int) -> list[str]:
    rows: list[str] = []
    old = new = 0
    for line in _hunks(diff):
        if hunk := re.match(r"@@ -(\d+)\S* \+(\d+)", line):
            old, new = int(hunk[1]), int(hunk[2])
            if rows:
                rows.append(dim("    ⋮"))
        elif line.startswith("\\") or not (old or new):  # a remark, such as that the file is binary
            rows.append(dim(f"      {line}"))
        else:
            number = f"{old if line.startswith('-') else new:5} "
            for part in layout.fold(line[1:].expandtabs(4), max(columns - len(number) - 2, 2)):
                rows.append(_signed(number, line[:1] + part))
                number = " " * len(number)
            old += not line.startswith("+")
            new += not line.startswith("-")
    return rows


def _signed(margin: str, line: str) -> str:
    row = f"{dim(margin)}{line[:1]} {line[1:].expandtabs(4)}"
    return layout.shaded(shade, row) if (shade := SHADES.get(line[:1])) else row


class RunningCall:
    def __init__(self, started: ToolStarted) -> None:
        self.started = started
        self.title = started.title or _in_brief(started.arguments)
        self.tail = ""
        self.asked: events.ApprovalRequested | None = None
        self.silent = started.kind == "think" and not started.title
        """Whether its success needs no line, since its own event has shown it, as a plan's or a question's does."""
        self.children = Calls()
        self.nested: deque[str] = deque(maxlen=NESTED_ROWS)
        self._began = time.monotonic()

    def live(self, rows: int) -> list[str]:
        below = [*self.nested, *self.children.live(0)] or [dim(line) for line in output_lines(self.tail)[-rows:]]
        return [_heading(dim("○"), self.started.name, self.title), *_under(below[-rows:] if rows else [])]

    def summary(self, result: ToolFinished, columns: int) -> str:
        seconds = time.monotonic() - self._began
        prints = result.status == "success" and self.started.kind in ("read", "search", "execute", "fetch")
        lines = len(output_lines(result.output)) if prints else 0
        facts = [
            result.status if result.status in ("denied", "cancelled") else "",
            counted(self.children.count, "call") if self.children.count else "",
            counted(lines, "line") if lines > 1 else "",  # one line may only say that there was none
            duration(seconds) if seconds >= 1 and not self.asked else "",
        ]
        suffix = "".join(f" · {fact}" for fact in facts if fact)
        heading = _heading(MARKS[result.status], self.started.name, self.title)
        if result.diffs:
            return f"{fit(heading, max(columns - 14, 10))} {tally(result.diffs)}"
        return fit(heading, max(columns - len(suffix), 10)) + dim(suffix)

    def details(self, result: ToolFinished, columns: int, *, whole: bool) -> list[str]:
        lines = [fit(line, columns) for line in _under(list(self.nested))]
        if result.diffs and (whole or not self.asked or result.diffs != self.asked.diffs):
            diff = diff_lines(result.diffs, columns, named=len(result.diffs) > 1)
            more = dim(f"    … {counted(len(diff) - DIFF_ROWS, 'more line')} (ctrl+o)")
            lines += diff if whole or len(diff) <= DIFF_ROWS else [*diff[:DIFF_ROWS], more]
        elif whole:
            lines += output_lines(result.output)
        elif result.status == "error" or (result.status == "denied" and not self.asked):
            lines += _under([dim(row) for row in _gist(result.output, columns - 4)])
        return lines


class Calls:
    """The calls of one thread."""

    def __init__(self) -> None:
        self.count = 0
        self.last: tuple[RunningCall, ToolFinished] | None = None
        self._running: dict[str, RunningCall] = {}
        self._draft: events.ToolDrafted | None = None

    def follow(self, event: Event, columns: int) -> tuple[RunningCall, ToolFinished] | None:
        """Take in an event, and return the call that it finishes."""
        match event:
            case events.TurnStarted(kind="review"):  # its sub-agent's events come under the turn's id
                self._running[event.turn_id] = RunningCall(ToolStarted(event.turn_id, "review", {}))
            case events.TurnFinished():
                self.clear()
            case events.MessageRemoved():
                self._draft = None
            case events.ToolDrafted():
                self._draft = event
            case ToolStarted():
                self._running[event.id], self._draft = RunningCall(event), None
            case events.ToolUpdated() if call := self._running.get(event.id):
                call.tail = (call.tail + event.text)[-MAX_TAIL_CHARS:]
            case events.ApprovalRequested() if call := self._running.get(event.call_id):
                call.asked = event
            case events.QuestionAsked() if call := self._running.get(event.call_id):
                call.silent = event.question == call.started.title
            case events.SubAgentEvent(event=events.Warned(message=message)) if call := self._running.get(event.call_id):
                call.nested.append(yellow(one_line(message)))
            case events.SubAgentEvent() if call := self._running.get(event.call_id):
                if ended := call.children.follow(event.event, columns - 4):
                    call.nested += [ended[0].summary(ended[1], columns - 4), *_under(list(ended[0].nested))]
            case ToolFinished() if call := self._running.pop(event.id, None):
                self.count += 1
                self.last = (call, event)
                return self.last
        return None

    def clear(self) -> None:
        self._running, self._draft = {}, None

    def live(self, tail_rows: int) -> list[str]:
        rows = [row for call in self._running.values() for row in call.live(tail_rows)]
        if (draft := self._draft) and tail_rows:
            rows.append(_heading(dim("○"), draft.name, str(draft.arguments.get("path", ""))))
            rows += draft_rows(draft.arguments, max(tail_rows, DRAFT_ROWS))
        return rows


def output_lines(output: str) -> list[str]:
    """A program's output without its colours, and with only the last state of a line that it redrew."""
    lines = re.sub(r"\x1b\[[\d;?]*[@-~]", "", output).split("\n")
    return safe_lines("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines))


def duration(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def _in_brief(arguments: Mapping[str, object]) -> str:
    """The simple arguments of a call that has no title, such as an MCP server's."""
    simple = ((name, value) for name, value in arguments.items() if isinstance(value, str | int | float))
    return ", ".join(f"{name}: {one_line(str(value))}" for name, value in simple)


def _heading(mark: str, name: str, title: str) -> str:
    return f"{mark} {bold(one_line(name))} {one_line(title)}".rstrip()


def _under(lines: list[str]) -> list[str]:
    return [dim("  └ " if index == len(lines) - 1 else "  │ ") + line for index, line in enumerate(lines)]


def _gist(output: str, columns: int) -> list[str]:
    """The first and last lines of a failure: a tool's message leads with the cause, and a command ends with it."""
    lines = [line for line in output_lines(output) if line.strip()]
    if len(lines) > TAIL_ROWS + 2:
        lines[1:-TAIL_ROWS] = [f"… {len(lines) - TAIL_ROWS - 1:,} more lines (ctrl+o)"]
    longest = columns * (TAIL_ROWS if len(lines) == 1 else 2)
    cut = (line if len(line) <= longest else f"{line[:longest]}…" for line in lines)
    return layout.wrapped("\n".join(cut), columns, cut_words=True)
