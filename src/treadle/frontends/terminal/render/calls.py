"""Tool calls: a live tail while they run, one line when they are done, and a sub-agent's calls nested under it."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from treadle import Event, events
from treadle.events import CallDetails, Diff, ToolFinished, ToolStarted
from treadle.frontends.phrases import counted
from treadle.frontends.terminal import layout
from treadle.frontends.terminal.layout import RUNNING, bold, cyan, dim, fit, green, one_line, red, safe_lines, yellow

SHADES = {"+": layout.ADDED, "-": layout.REMOVED}
PREVIEWED = {"old_text": "-", "new_text": "+", "content": "+", "patch": ""}
"""The arguments that hold an edit's text, and the sign that their lines get."""

TAIL_ROWS, DRAFT_ROWS, DIFF_ROWS, MIN_FILE_ROWS, NESTED_ROWS = 4, 8, 40, 10, 12
MAX_WHOLE_BYTES = 4 << 20
MAX_TAIL_CHARS = 8_000
MARKS = {"success": green("●"), "error": red("✗"), "denied": yellow("⊘"), "cancelled": yellow("■")}


def diff_lines(diff: Diff, columns: int, *, named: bool = True) -> list[str]:
    rows = _numbered(diff, columns)
    return [f"  {bold(one_line(diff.path))} {tally([diff])}", *rows] if named else rows


def tally(diffs: Sequence[Diff]) -> str:
    signs = [line[:1] for diff in diffs for line in _hunks(diff)]
    added, removed = signs.count("+"), signs.count("-")
    return f"{green(f'+{added}')} {red(f'-{removed}')}" if added or removed else ""


def draft_rows(arguments: Mapping[str, Any], rows: int) -> list[str]:
    """The end of the edit that partial arguments describe."""
    lines: list[str] = []
    for name, sign in PREVIEWED.items():
        if isinstance(text := arguments.get(name), str):
            lines += (sign + line for line in safe_lines(text[-200 * rows :])[-rows:])
    return [_signed("    ", line) for line in lines[-rows:]]


def _hunks(diff: Diff) -> list[str]:
    """The lines of its hunks. If it has none, what its head says, as remarks."""
    head, mark, body = diff.unified.partition("\n@@")
    if mark:
        return safe_lines(f"@@{body}")
    said = re.sub(r"(?m)^diff --git .*\n|^--- /dev/null\n.*\n|^--- .*\n\+\+\+ /dev/null\n", "", head)
    return [f"\\ {line}" for line in safe_lines(said)]


def _numbered(diff: Diff, columns: int) -> list[str]:
    rows: list[str] = []
    old = new = 0
    for line in _hunks(diff):
        if hunk := re.match(r"@@ -(\d+)\S* \+(\d+)", line):
            old, new = int(hunk[1]), int(hunk[2])
            if rows:
                rows.append(dim("    ⋮"))
        elif line.startswith("\\"):  # a remark, such as that the file is binary
            rows.append(dim(f"      {line[1:]}"))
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

    def live(self, rows: int) -> list[str]:
        below = [*self.nested, *self.children.live(0)] or [dim(line) for line in output_lines(self.tail)[-rows:]]
        return [_heading(RUNNING, self.started.name, self.title), *_under(below[-rows:] if rows else [])]

    def summary(self, result: ToolFinished, columns: int) -> str:
        details, lines = result.details or CallDetails(), 0
        if result.status in ("success", "error") and self.started.kind in ("read", "search", "execute", "fetch"):
            lines = _printed(result)[1]
        facts = [
            result.status if result.status in ("denied", "cancelled") else "",
            counted(self.children.count, "call") if self.children.count else "",
            counted(lines, "line") if lines > 1 else "",  # one line may only say that there was none
            duration(details.seconds) if details.seconds else "",
        ]
        suffix = "".join(f" · {fact}" for fact in facts if fact)
        heading = _heading(f"{MARKS[result.status]} ", self.started.name, self.title)
        if result.diffs:
            return f"{fit(heading, max(columns - 14, 10))} {tally(result.diffs)}"
        return fit(heading, max(columns - len(suffix), 10)) + dim(suffix)

    def details(self, result: ToolFinished, columns: int, *, whole: bool) -> list[str]:
        lines, details = [fit(line, columns) for line in _under(list(self.nested))], result.details or CallDetails()
        if whole and not result.diffs:
            asked = [f"{name}: {value}" for name, value in self.started.arguments.items()]
            if "\n" in self.title or len(asked) > 1 or "…" in self.summary(result, columns):  # its line leaves some out
                lines += map(cyan, safe_lines("\n".join(asked)))
            lines += output_lines(_whole_output(result))
        elif result.status == "error" or (result.status == "denied" and not self.asked):
            lines += _gist(result, columns, lead=1)
        elif self.started.kind == "execute" and result.status == "success" and (details.lines or not details.changed):
            lines += _gist(result, columns, lead=0)
        shown_already = not whole and self.asked and result.diffs == self.asked.diffs
        files = [diff_lines(diff, columns, named=len(result.diffs) > 1) for diff in result.diffs if not shown_already]
        files += (diff_lines(diff, columns) for diff in details.changes)
        diffs: list[str] = []
        for rows in files:  # each gets its share, or at least its name, so that a large one hides no other
            room = max(DIFF_ROWS // len(files), MIN_FILE_ROWS) if len(diffs) < DIFF_ROWS else 1
            if len(rows) > room + 1 and not whole:
                rows[room:] = [dim(f"    … {counted(len(rows) - room, 'more row')} (ctrl+o)")]
            diffs += rows
        if more := details.changed - len(details.changes):
            diffs.append(dim(f"    … {counted(more, 'more file')} (/diff)"))
        return lines + diffs


class Calls:
    """The calls of one thread."""

    def __init__(self) -> None:
        self.count = 0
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
                return call, event
        return None

    @property
    def commanding(self) -> bool:
        return any(call.started.kind == "execute" for call in self._running.values())

    def clear(self) -> None:
        self._running, self._draft = {}, None

    def live(self, tail_rows: int) -> list[str]:
        rows = [row for call in self._running.values() for row in call.live(tail_rows)]
        if (draft := self._draft) and tail_rows:
            rows.append(_heading(RUNNING, draft.name, str(draft.arguments.get("path", ""))))
            rows += draft_rows(draft.arguments, max(tail_rows, DRAFT_ROWS))
        return rows


def output_lines(output: str) -> list[str]:
    """A program's output without its colours, and with only the last state of a line that it redrew."""
    lines = re.sub(r"\x1b\[[\d;?]*[@-~]", "", output).split("\n")
    return safe_lines("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines))


def duration(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def _in_brief(arguments: Mapping[str, object]) -> str:
    """The simple arguments of a call that has no title, such as an MCP server's."""
    simple = ((name, value) for name, value in arguments.items() if isinstance(value, str | int | float))
    return ", ".join(f"{name}: {one_line(str(value))}" for name, value in simple)


def _heading(mark: str, name: str, title: str) -> str:
    return f"{mark}{bold(one_line(name))} {one_line(title)}".rstrip()


def _under(lines: list[str]) -> list[str]:
    return [dim("  └ " if index == len(lines) - 1 else "  │ ") + line for index, line in enumerate(lines)]


def _printed(result: ToolFinished) -> tuple[list[str], int, list[str]]:
    """A result's lines, how many there were before it was cut, and Treadle's remarks after them."""
    lines = output_lines(result.output)
    count = result.details.lines if result.details else None
    if count is None or count > len(lines):  # a remark stands in brackets
        own = next((at + 1 for at in reversed(range(len(lines))) if not re.fullmatch(r"\[[A-Z].*]", lines[at])), 0)
        return lines[:own], count or own, lines[own:]
    return lines[:count], count, lines[count:]


def _gist(result: ToolFinished, columns: int, *, lead: int) -> list[str]:
    """A result's first `lead` lines and its last: a tool leads with the cause, and a command ends with it."""
    lines, count, remarks = _printed(result)
    while lines and not lines[-1].strip():
        lines, count = lines[:-1], count - 1
    if len(lines) > lead + TAIL_ROWS + 1:
        lines[lead:-TAIL_ROWS] = [f"… {count - lead - TAIL_ROWS:,} more lines (ctrl+o)"]
    if result.status == "success":  # after its first sentence, a remark advises the model
        remarks = [remark.strip("[]").partition(". ")[0] for remark in remarks]
    room = columns - 4
    longest = room * (TAIL_ROWS if len(lines) == 1 else 2)
    cut = (line if len(line) <= longest else f"{line[:longest]}…" for line in lines)
    return _under([dim(row) for row in layout.wrapped("\n".join([*cut, *remarks]), room, cut_words=True)])


def _whole_output(result: ToolFinished) -> str:
    """The output as it was before it was cut, if its file is still there and not huge."""
    with suppress(OSError), open(result.details.whole_output if result.details else "", "rb") as file:
        if len(data := file.read(MAX_WHOLE_BYTES + 1)) <= MAX_WHOLE_BYTES:
            return "\n".join([data.decode(errors="replace").rstrip("\n"), *_printed(result)[2]])
    return result.output
