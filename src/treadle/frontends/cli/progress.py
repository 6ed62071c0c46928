"""A running turn as lines on stderr."""

import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from treadle import Event, events
from treadle.base.display import plain_text
from treadle.frontends import phrases
from treadle.frontends.cli.shared import note

WIDTH = 160
STOPS = phrases.STOPS | {"cancelled": "Cancelled."}


class Progress:
    """Prints a turn's events, from any worker. `folder` is where the thread is saved, or None if it is ephemeral."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        # Text is shown as it streams only where the answer will not appear a second time.
        self._live = sys.stderr.isatty() and not sys.stdout.isatty()
        self._text: list[str] = []
        self._lock = threading.Lock()

    def show(self, event: Event) -> None:
        with self._lock:
            match event:
                case events.TextDelta() if self._live:
                    self._text = ["\n"]
                    sys.stderr.write(plain_text(event.text))
                    sys.stderr.flush()
                case events.TextDelta():
                    self._text.append(event.text)
                case events.MessageRemoved() if not self._live:
                    self._text.clear()
                case events.MessageAdded(message=message) if message.calls:
                    self._flush_text()
                case events.TurnFinished():
                    self._print(summary(event, self._folder), after_text=self._live)
                case events.ToolStarted() | events.ToolFinished(status="success") if event.id.startswith("until_"):
                    self._print(lines_for(event), after_text=self._live)  # unless the check fails, that is the answer
                case events.Warned():
                    self._print(lines_for(event), after_text=self._live)
                case _:
                    self._print(lines_for(event), after_text=True)

    def _print(self, lines: list[str], *, after_text: bool) -> None:
        if lines:
            if after_text:
                self._flush_text()
            note("\n".join(lines))

    def _flush_text(self) -> None:
        """Print the text so far, which has turned out not to be the answer."""
        if self._text and (self._live or "".join(self._text).strip()):
            note("".join(self._text).strip())
        self._text.clear()


def trace() -> Callable[[Event], None]:
    """A listener that prints each event with its time and the worker that it came from."""
    began = time.monotonic()

    def show(event: Event) -> None:
        line = f"{time.monotonic() - began:9.4f} [{threading.current_thread().name}] {event.to_json().decode()}"
        sys.stderr.write(f"{plain_text(line)}\n")

    return show


def lines_for(event: Event) -> list[str]:
    match event:
        case events.ToolStarted():
            return [_one_line(f"> {event.name} {event.title}")]
        case events.ToolFinished(status="success") if event.id.startswith("until_"):
            return ["  The check passed."]
        case events.ToolFinished() if event.status != "success":
            return [_one_line(f"  {event.status}: {event.output}")]
        case events.PlanUpdated():
            return [_one_line(f"  [{'x' if step.status == 'completed' else ' '}] {step.step}") for step in event.steps]
        case events.Retrying():
            return [_one_line(f"Retry {event.attempt} in {event.seconds:.1f} s: {event.reason}")]
        case events.Compacted():
            return [phrases.compacted(event)]
        case events.Preparing():
            return [event.message]
        case events.Warned():
            return [f"warning: {event.message}"]
        case events.SubAgentEvent():
            return [f"    {line}" for line in lines_for(event.event)]
    return []


def summary(result: events.TurnFinished, folder: Path | None, remark: str = "") -> list[str]:
    """The closing lines of a turn. Their advice must not lead `undo` or `--continue` to another thread."""
    there = _flag_for(folder) if folder else ""
    remark = remark or (f"`treadle undo{there}` reverts this" if folder else "--ephemeral keeps no undo")
    lines = phrases.listed(result.changes)
    if count := len(result.changes):
        lines = [f"Changed {phrases.counted(count, 'file')} ({remark}):", *lines]
    lines += denials(result.denied)
    if problem := result.error or STOPS.get(result.stop):
        resumable = folder and result.stop == "cancelled" and not result.error
        advice = f" `treadle exec{there} --continue` goes on from here." if resumable else ""
        lines.append(f"treadle: {problem}{advice}")
    if (usage := result.usage).total_tokens:
        cost = f", ${usage.cost:.4f}" if usage.cost else ""
        lines.append(f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out{cost}")
    return lines


def denials(denied: Iterable[events.Denial]) -> Iterator[str]:
    for denial in dict.fromkeys(denied):
        yield _one_line(f"Denied {denial.tool}: {denial.subject}")
        if denial.flag:
            yield f"  To allow it, add: {denial.flag}"


def _flag_for(folder: Path) -> str:
    with suppress(OSError):  # the turn may have removed either folder
        if folder.samefile("."):
            return ""
    return f" --cwd {shlex.quote(str(folder))}"


def _one_line(text: str) -> str:
    line = text[: WIDTH + 1].rstrip().replace("\n", " ")
    return line if len(text) <= WIDTH else f"{line[: WIDTH - 1]}…"
