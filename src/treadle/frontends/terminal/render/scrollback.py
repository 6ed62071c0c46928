"""The conversation: what each event adds to the scrollback, and what is still in motion above the prompt."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from treadle import Event, Image, events
from treadle.frontends import phrases
from treadle.frontends.terminal import layout
from treadle.frontends.terminal.layout import bold, cyan, dim, green, one_line, red, safe_lines, wrapped, yellow
from treadle.frontends.terminal.render.calls import TAIL_ROWS, Calls, RunningCall, diff_lines
from treadle.frontends.terminal.render.markdown import MarkdownStream
from treadle.frontends.terminal.screen import Screen

ECHOED_LINES, ECHOED_WIDTH = 12, 2_000
END_A_STREAM = events.ToolStarted, events.ToolDrafted, events.MessageAdded, events.MessageRemoved, events.TurnFinished
STOPS = {**phrases.STOPS, "cancelled": "Cancelled. Say what to do instead, or press esc again to rewind."}


class Remark(NamedTuple):
    """The app's own words, in their place among a thread's events."""

    text: str
    ends_calls: bool = False
    """Whether the running calls are over, or about to be told again. With `text`, the reply so far ends too."""


class Sheet:
    """Takes lines in place of the screen."""

    def __init__(self, columns: int) -> None:
        self.columns, self.lines = columns, list[str]()
        self.write = self.lines.extend


def in_full(saved: Iterable[Event], columns: int) -> list[str]:
    """The lines of some events, with nothing left out."""
    scrollback = Scrollback(sheet := Sheet(columns), whole=True)
    for event in saved:
        scrollback.show(event)
    return sheet.lines


class Scrollback:
    def __init__(self, screen: Screen | Sheet, *, whole: bool = False) -> None:
        self._screen, self._whole = screen, whole
        self.calls = Calls()
        self._stream = MarkdownStream()
        self._streaming: type[Event] | None = None
        self._last_kind: object = None
        """The kind of the last lines. Those of one kind stay together, and a blank line parts them from the next."""
        self._blanks = 0
        """Blank lines of the reply that are held back, so that none lead or trail."""

    def say(self, lines: Sequence[str], kind: object = None) -> None:
        """Add finished lines, which must already be safe to show."""
        if lines:
            gap = [] if kind is not None and kind == self._last_kind else [""]
            self._screen.write([*gap, *lines])
            self._last_kind = kind

    def sign_off(self, said: Sequence[str], unsent: str, command: str) -> None:
        self._end_stream()
        self.say([*safe_lines("\n".join(said)), *safe_lines(unsent and f"Not sent: {unsent}")])
        self.say([f"{dim('To go on:')} {command}"] if command else [])

    def answered(self, kind: object, title: str, answer: str) -> None:
        heading = [] if self.ends_with(kind) else wrapped(one_line(title), self._screen.columns)
        self.say([*heading, *map(dim, wrapped(one_line(answer), self._screen.columns, "  └ "))], kind)

    def ends_with(self, kind: object) -> bool:
        return kind == self._last_kind

    def complain(self, problem: str) -> None:
        self.say(self._notice(red, "✗", problem))

    def quote(self, printed: str) -> None:
        self.say(safe_lines(printed), "printed")

    def echo(self, text: str) -> None:
        lines = safe_lines(text)
        if len(lines) > ECHOED_LINES and not self._whole:
            lines[ECHOED_LINES - 2 :] = [f"… {len(lines) - ECHOED_LINES + 2:,} more lines"]
        said = "\n".join(line if len(line) <= ECHOED_WIDTH else f"{line[:ECHOED_WIDTH]}…" for line in lines)
        rows = wrapped(said, self._screen.columns - 1, f"{cyan('›')} ", cut_words=True)
        self.say([layout.shaded(layout.BAND, row) for row in rows])

    def show(self, event: Event | Remark) -> None:
        if isinstance(event, Remark):
            if event.ends_calls and event.text:
                self._end_stream()
            if event.ends_calls:
                self.calls.clear()
            self._remark(event.text)
            return
        columns, was_streaming = self._screen.columns, bool(self._streaming)
        if isinstance(event, END_A_STREAM):
            self._end_stream()
        if ended := self.calls.follow(event, columns):
            self._add_call(*ended)
        match event:
            case events.TextDelta() | events.ReasoningDelta():
                if type(event) is not self._streaming:
                    self._end_stream()
                    self._streaming = type(event)
                self._add_streamed(self._stream.feed(event.text, columns))
            case events.MessageAdded(message=message) if message.role == "user" and message.kind in ("said", "steer"):
                self.echo(message.text + " [image]" * sum(isinstance(item, Image) for item in message.items))
            case events.MessageRemoved() if was_streaming:
                self._remark(phrases.BROKE_OFF)
            case events.ApprovalRequested():
                self.say(_approval(event, columns), event.prompt_id)
            case events.QuestionAsked():
                self.say(self._notice(bold, "?", event.question), event.prompt_id)
            case events.PlanUpdated():
                self.say(_plan(event.steps, columns))
            case events.JobChanged(running=False):
                self._remark(f"Job {event.id} has ended ({event.status}): {one_line(event.command, 80)}")
            case events.Compacted():
                self._remark(phrases.compacted(event))
            case events.Warned():
                self.say(self._notice(yellow, "!", event.message), "warnings")
            case events.TurnFinished():
                self._conclude(event)

    def live(self, rows: int, *, with_calls: bool) -> list[str]:
        text = self._inked(self._stream.preview(self._screen.columns, rows))
        tail_rows = min(rows - 1, TAIL_ROWS)
        calls = self.calls.live(tail_rows) if with_calls else []
        if text and (self._blanks or self._last_kind is not self._stream):
            text.insert(0, "")
        if calls and (text or self._last_kind != "calls"):
            calls.insert(0, "")
        return [*text, *calls]

    def _add_call(self, call: RunningCall, result: events.ToolFinished) -> None:
        if call.silent and not self._whole and result.status == "success":
            return
        details = call.details(result, self._screen.columns, whole=self._whole)
        self.say([call.summary(result, self._screen.columns), *details], "calls")
        self._last_kind = None if details else "calls"

    def _add_streamed(self, lines: Iterable[str]) -> None:
        for line in self._inked(lines):
            if line:
                self.say([""] * self._blanks + [line], self._stream)
            self._blanks = self._blanks + 1 if not line and self._last_kind is self._stream else 0

    def _inked(self, lines: Iterable[str]) -> list[str]:
        if self._streaming is events.ReasoningDelta:
            return [dim(layout.italic(layout.unstyled(line))) for line in lines]
        return list(lines)

    def _end_stream(self) -> None:
        """Write out what is left of the reply."""
        if self._streaming:
            self._add_streamed(self._stream.finish(self._screen.columns))
            self._stream, self._streaming, self._blanks = MarkdownStream(), None, 0

    def _remark(self, text: str) -> None:
        self.say([dim(row) for row in wrapped(text, self._screen.columns)])

    def _notice(self, ink: layout.Ink, mark: str, text: str) -> list[str]:
        return [ink(row) for row in wrapped(text, self._screen.columns, f"{mark} ")]

    def _conclude(self, result: events.TurnFinished) -> None:
        if result.stop == "error":
            self.complain(result.error)
        elif problem := result.error or STOPS.get(result.stop):
            self.say(self._notice(yellow, "■", problem))
        if result.changes:
            paths = ", ".join(one_line(change.path) for change in result.changes[:20])
            line = f"Changed {phrases.counted(len(result.changes), 'file')} (/diff, /undo): {paths}"
            self.say([dim(layout.fit(line, self._screen.columns))])


def _approval(request: events.ApprovalRequested, columns: int) -> list[str]:
    """The whole request, for the scrollback, since a long command or diff would not fit the live area."""
    heading = yellow(f"? {bold(one_line(request.tool))} needs approval")
    is_path = any(request.subject == diff.path for diff in request.diffs)
    subject = [] if is_path else [f"  {bold(line)}" for line in safe_lines(request.subject)]
    diffs = [row for diff in request.diffs for row in diff_lines(diff, columns)]
    return [heading, *subject, *diffs, *wrapped(request.reason, columns, "  ")]


def _plan(steps: Sequence[events.PlanStep], columns: int) -> list[str]:
    looks: dict[str, tuple[str, layout.Ink]] = {"completed": (green("✓"), dim), "in_progress": (cyan("▸"), bold)}
    lines = [f"{cyan('●')} {bold('plan')}"]
    for step in steps:
        mark, ink = looks.get(step.status, (dim("○"), str))
        rows = wrapped(one_line(step.step), columns - 4)
        lines += (f"  {' ' if number else mark} {ink(row)}" for number, row in enumerate(rows))
    return lines
