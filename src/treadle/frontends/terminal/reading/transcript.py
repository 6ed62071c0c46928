"""The conversation: what each event adds to the scrollback, and what is still in motion above the prompt."""

from collections.abc import Iterable, Sequence

from wcwidth import strip_sequences, wrap

from treadle import (
    ApprovalRequested,
    Compacted,
    Event,
    Image,
    Message,
    MessageAdded,
    MessageRemoved,
    PlanStep,
    PlanUpdated,
    QuestionAsked,
    ReasoningDelta,
    TextDelta,
    ToolDrafted,
    ToolStarted,
    TurnFinished,
    Warned,
)
from treadle.frontends.terminal.device.layout import fit
from treadle.frontends.terminal.device.screen import Screen
from treadle.frontends.terminal.device.style import (
    BAND,
    Ink,
    bold,
    counted,
    cyan,
    dim,
    green,
    italic,
    one_line,
    red,
    safe_lines,
    shaded,
    yellow,
)
from treadle.frontends.terminal.reading.calls import EXPANDED_TAIL_ROWS, TAIL_ROWS, Calls
from treadle.frontends.terminal.reading.diffs import diff_lines
from treadle.frontends.terminal.reading.markdown import MarkdownStream
from treadle.frontends.terminal.reading.recall import events_of, recent

ECHOED_LINES = 12
STOPS = {
    "cancelled": "Cancelled. Say what to do instead, or press esc again to rewind.",
    "max_tokens": "The reply was cut off by the model's output limit.",
    "refusal": "The model refused.",
}


class Transcript:
    def __init__(self, screen: Screen) -> None:
        self.expanded = False
        self._screen = screen
        self._calls = Calls()
        self._stream = MarkdownStream()
        self._streaming: type[Event] | None = None
        self._last_kind: object = None
        """Lines of one kind stay together, and a blank line parts them from the next."""
        self._blanks = 0

    def say(self, lines: Sequence[str], kind: object = None) -> None:
        """Add finished lines, which must already be safe to show."""
        if lines:
            gap = [] if kind is not None and kind == self._last_kind else [""]
            self._screen.write([*gap, *lines])
            self._last_kind = kind

    def recall(self, heading: str, messages: Sequence[Message]) -> None:
        shown = recent(messages)
        self.say([dim(f"── {one_line(heading)} ──")] if heading else [])
        self.say(
            [dim("Earlier messages are not shown. /export writes them all.")] if len(shown) < len(messages) else []
        )
        for event in events_of(shown):
            self.show(event)

    def sign_off(self, unsent: str, thread_id: str) -> None:
        self._end_stream()
        self.say(safe_lines(unsent and f"Not sent: {unsent}"))
        self.say([f"{dim('To go on:')} treadle --resume {thread_id}"] if thread_id else [])

    def answered(self, kind: object, title: str, answer: str) -> None:
        heading = [] if self.ends_with(kind) else [one_line(title)]
        self.say([*heading, dim(f"  └ {one_line(answer)}")], kind)

    def ends_with(self, kind: object) -> bool:
        return kind is self._last_kind

    def complain(self, problem: str) -> None:
        self.say(self._notice(red, "✗", problem))

    def echo(self, text: str) -> None:
        lines = safe_lines(text)
        if len(lines) > ECHOED_LINES:
            lines[ECHOED_LINES - 2 :] = [dim(f"… {len(lines) - ECHOED_LINES + 2:,} more lines")]
        marked = (f"{' ' if index else cyan('›')} {fit(line[:4000], 2000)}" for index, line in enumerate(lines))
        self.say([shaded(BAND, line) for line in marked])

    def show(self, event: Event) -> None:
        columns = self._screen.columns
        if isinstance(event, ToolStarted | ToolDrafted | MessageAdded | MessageRemoved | TurnFinished):
            streamed = self._end_stream()
        if ended := self._calls.follow(event, columns):
            call, result = ended
            if call.started.name != "plan" or result.status != "success":  # the plan itself has been shown
                details = call.details(result, columns, whole=self.expanded)
                self.say([call.summary(result, columns), *details], "calls")
                self._last_kind = None if details else "calls"
        match event:
            case TextDelta() | ReasoningDelta():
                if type(event) is not self._streaming:
                    self._end_stream()
                    self._streaming = type(event)
                self._add_streamed(self._stream.feed(event.text, columns))
            case MessageAdded(message=message) if message.role == "user" and message.kind in ("said", "steer"):
                self.echo(_said(message))
            case MessageRemoved():
                self.say([dim("The reply broke off here. The model will not see it.")] if streamed else [])
            case ApprovalRequested():
                self.say(_approval(event), event.reply)
            case QuestionAsked():
                self.say([bold(line) for line in safe_lines(f"? {event.question}")], event.reply)
            case PlanUpdated():
                self.say([f"{cyan('●')} {bold('plan')}", *map(_plan_step, event.steps)])
            case Compacted():
                self.say([dim(f"Compacted the context from {event.tokens_before:,} to {event.tokens_after:,} tokens.")])
            case Warned():
                self.say(self._notice(yellow, "!", event.message), "warnings")
            case TurnFinished():
                self.expanded = False
                self._conclude(event)

    def expand_last(self) -> None:
        if self._calls.last:
            call, result = self._calls.last
            columns = self._screen.columns
            self.say([call.summary(result, columns), *call.details(result, columns, whole=True)])

    def live(self, rows: int, *, with_calls: bool) -> list[str]:
        text = self._inked(self._stream.preview(self._screen.columns, rows))
        tail_rows = min(rows - 1, EXPANDED_TAIL_ROWS if self.expanded else TAIL_ROWS)
        calls = self._calls.live(tail_rows) if with_calls else []
        if text and (self._blanks or self._last_kind is not self._stream):
            text.insert(0, "")
        if calls and (text or self._last_kind != "calls"):
            calls.insert(0, "")
        return [*text, *calls]

    def _add_streamed(self, lines: Iterable[str]) -> None:
        """Blank lines are held back, so that none lead or trail."""
        for line in self._inked(lines):
            if line:
                self.say([""] * self._blanks + [line], self._stream)
            self._blanks = self._blanks + 1 if not line and self._last_kind is self._stream else 0

    def _inked(self, lines: Iterable[str]) -> list[str]:
        if self._streaming is ReasoningDelta:
            return [dim(italic(strip_sequences(line))) for line in lines]
        return list(lines)

    def _end_stream(self) -> bool:
        """Write out what is left of the reply, and say whether there was one."""
        if not self._streaming:
            return False
        self._add_streamed(self._stream.finish(self._screen.columns))
        self._stream, self._streaming, self._blanks = MarkdownStream(), None, 0
        return True

    def _notice(self, ink: Ink, mark: str, text: str) -> list[str]:
        """Treadle's own words, unlike an answer, are wrapped between words."""
        room = self._screen.columns - 2
        wrapped = (wrap(line, room, break_long_words=False, break_on_hyphens=False) for line in safe_lines(text))
        rows = [row for line in wrapped for row in line or [""]]
        return [ink(f"{' ' if number else mark} {row}") for number, row in enumerate(rows)]

    def _conclude(self, result: TurnFinished) -> None:
        if result.stop == "error":
            self.complain(result.error)
        elif problem := result.error or STOPS.get(result.stop):
            self.say(self._notice(yellow, "■", problem))
        if result.changes:
            paths = ", ".join(one_line(change.path) for change in result.changes[:20])
            line = f"Changed {counted(len(result.changes), 'file')} (/diff, /undo): {paths}"
            self.say([dim(fit(line, self._screen.columns))])


def _said(message: Message) -> str:
    return message.text + " [image]" * sum(isinstance(item, Image) for item in message.items)


def _approval(request: ApprovalRequested) -> list[str]:
    """All of it goes to the scrollback, since a long command or diff would not fit the live area."""
    heading = yellow(f"? {bold(one_line(request.tool))} needs approval")
    is_path = any(request.subject == diff.path for diff in request.diffs)
    subject = [] if is_path else [f"  {bold(line)}" for line in safe_lines(request.subject)]
    return [heading, *subject, *diff_lines(request.diffs), *(f"  {line}" for line in safe_lines(request.reason))]


def _plan_step(step: PlanStep) -> str:
    text = one_line(step.step)
    if step.status == "completed":
        return f"  {green('✓')} {dim(text)}"
    return f"  {cyan('▸')} {bold(text)}" if step.status == "in_progress" else f"  {dim('○')} {text}"
