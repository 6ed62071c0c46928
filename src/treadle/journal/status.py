"""What a thread is doing, read from the end of its journal, so that no process has to be started or asked."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from treadle.journal.conversation import arguments_of
from treadle.journal.copies import copy_of
from treadle.journal.file import mapped, read_records
from treadle.journal.threads import as_title, describe
from treadle.kernel.errors import ConfigError
from treadle.kernel.events import Denial
from treadle.kernel.history import unanswered
from treadle.kernel.messages import Diff, Stop, Usage, subject_of
from treadle.kernel.state import Added, Resumed, Slot, State, TurnBegan, TurnEnded, UsageRecorded, apply

ThreadState = Literal["waiting", "interrupted", "failed", "paused", "working", "stopped", "done"]
"""In the order in which they need a person."""

PAUSE = Slot[str]("pause", str, "")
"""While the turn is paused, why and until when."""
AWAITED = Slot("awaited", str, "", survives_undo=True)
"""The jobs whose end will wake the model."""
PORTS = Slot[list[tuple[int, int]]]("ports", list[tuple[int, int]], [], survives_undo=True)
"""Each port of the thread's jobs, with its number on the user's loopback."""
RECENT_MESSAGES = 50


class OpenPrompt(Struct, frozen=True):
    """An approval, or with no `tool` a question."""

    id: str
    subject: str
    choices: tuple[str, ...]
    tool: str
    reason: str
    diffs: tuple[Diff, ...]
    rules: tuple[str, ...]
    """What a remembered answer would save."""


class ThreadStatus(Struct, frozen=True):
    """A thread's state, and how its latest turn is going or went."""

    id: str
    title: str
    folder: str
    state: ThreadState
    pid: int | None
    """The process that has it open."""
    cost: float | None
    prompts: tuple[OpenPrompt, ...]
    doing: str
    """Its running call, why it is paused, or why it failed."""
    changed: int
    """The files that the turn changed. Until it ends, only those of the file tools count. With a `copy`, those that
    differ there."""
    updated: float
    stop: Stop | None
    """None until the turn has ended."""
    text: str
    """The answer, or the model's latest words."""
    value: Any
    denied: tuple[Denial, ...]
    copy: str
    """The copy of the workspace that it works in, if any."""
    ports: dict[int, int]
    """Each port of its jobs, with its number on the user's loopback."""


def status_of(journal: Path, pid: int | None, *, idle: bool = False) -> ThreadStatus:
    """The status, given the process that has the thread open, and whether that is known to run no turn."""
    turn, info = _LatestTurn(journal), describe(journal)
    state, ended = turn.state, turn.ended
    prompts = tuple(
        OpenPrompt(it.prompt_id, it.subject, it.choices, it.tool, it.reason, it.diffs, it.rules)
        for it in (state.open_prompts if pid else state.waiting)
    )
    name: ThreadState
    if prompts:
        name, doing = "waiting", ""
    elif ended and (jobs := AWAITED.get(state)):
        name, doing = "working" if pid else "interrupted", as_title(f"waiting for {jobs}")
    elif ended and not state.queued:
        name, doing = _state_after(ended.stop, crashed=turn.crashed), ended.error
    elif idle or not pid:
        name, doing = "interrupted", (pause := PAUSE.get(state)) and f"It was paused {pause}"
    elif pause := PAUSE.get(state):
        name, doing = "paused", pause
    else:
        calls = (f"{call.name} {subject_of(arguments_of(call))}" for call in unanswered(state.messages))
        name, doing = "working", as_title(next(calls, "thinking"))
    ended = ended if name in ("done", "failed", "stopped") else None
    changed = ended.changed if ended else len(turn.edited)
    if copy := copy_of(journal):
        changed = copy.changed if ended else max(copy.changed, changed)
    return ThreadStatus(
        journal.stem, info.title if info else "Untitled", info.cwd if info else "", name, pid, _cost(journal),
        prompts, doing, changed, info.updated if info else 0, ended.stop if ended else None,
        turn.text, ended and ended.value, ended.denied if ended else (), copy.root if copy else "",
        dict(PORTS.get(state)) if pid else {},
    )  # fmt: skip


def require_no_prompt(thread_id: str, state: State) -> None:
    """Refuse what would drop a waiting call, and the rest of its turn."""
    if state.waiting:
        ways = f"`treadle ps` shows the prompt, `treadle answer {thread_id} ANSWER` goes on"
        raise ConfigError(f"Thread {thread_id} waits for you. {ways}, and `treadle stop {thread_id}` drops it.")


class _LatestTurn:
    """The fold of the records from the latest turn's start, or from the latest queued message if that is earlier."""

    def __init__(self, journal: Path) -> None:
        self.state, self.edited, self.text, self.crashed = State(), set[str](), "", False
        self.ended: TurnEnded | None = TurnEnded(stop="end_turn")
        with mapped(journal) as data:
            starts = [at + 1 for tag in (b"turn_began", b"queued") if (at := data.rfind(b'\n{"type":"%b"' % tag)) >= 0]
        for record in read_records(journal, start=min(starts, default=None)):
            state = apply(self.state, record)
            self.state = replace(state, messages=state.messages[-RECENT_MESSAGES:])
            match record:
                case TurnBegan():
                    self.ended, self.edited, self.text, self.crashed = None, set(), "", False
                case TurnEnded():
                    self.ended = record
                case Resumed():
                    self.crashed = not state.suspended
                case Added(message=message) if message.role == "assistant":
                    self.text = next(each.text for each in reversed(state.messages) if each.id == message.id)
                case Added(message=message):
                    self.edited.update(diff.path for result in message.results for diff in result.diffs)


def _state_after(stop: Stop, *, crashed: bool) -> ThreadState:
    if stop == "cancelled":
        return "interrupted" if crashed else "stopped"
    return "done" if stop == "end_turn" else "failed"


def _cost(journal: Path) -> float | None:
    total = Usage()
    with mapped(journal) as data:
        lines = re.findall(rb'\n(\{"type":"spent".*)(?=\n)', data)
    for line in lines:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):  # whoever opens the thread reports the damage
            total += msgspec.json.decode(line, type=UsageRecorded).usage
    return total.cost
