"""The open thread, as the app knows it from its snapshots and events."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from threading import Thread as Worker
from typing import TypeVar, cast

from msgspec.structs import replace

from treadle import Event, TreadleError, events
from treadle.frontends.phrases import counted, dollars, shortened
from treadle.frontends.terminal.loop import Loop
from treadle.frontends.terminal.outbox import problem_of
from treadle.frontends.terminal.render.scrollback import Remark
from treadle.frontends.terminal.render.status import StatusLine
from treadle.host import ThreadClient, ThreadSnapshot, ThreadStatus, ThreadView

T = TypeVar("T")
Update = Event | Remark | ThreadSnapshot | ThreadView | None
"""None says that the thread's process has gone."""
CHANGE_THE_VIEW = events.SettingsChanged, events.TitleChanged, events.TurnFinished
RECALLED_TURNS = 5
GONE = "The thread's process has ended{}. Enter opens the thread again."


class Session:
    """Its workers talk to the thread, so that the screen's worker never waits for another process.

    `shown` holds the ids of the messages and results that the screen has had. `found` is how a saved thread stood.
    """

    def __init__(self, client: ThreadClient, loop: Loop, shown: set[str], found: ThreadStatus | None) -> None:
        self.client, self.shown, self._loop, self._found = client, shown, loop, found
        updates = (update for _, update in client.watch())
        snapshot = cast(ThreadSnapshot, next(updates))  # before anything is sent, or its first events could be missed
        self.status = StatusLine(snapshot.view)
        self.jobs = {job.id: job.command for job in client.jobs() if job.running}
        self.queued: Sequence[events.Message] = ()
        self.unread: deque[Update] = deque([snapshot])
        self.turn, self.began = "", 0.0
        """The id of the running turn, and when it began."""
        self.calling = self.sending = 0
        """How many of `call`'s calls have not returned, and how many of those carry a message."""
        self.ended = self._left = self._chatting = False
        self.answer = ""
        """What the last turn ended in, until the app has taken note of it."""
        self.before_planning: str | None = None
        """The profile to go back to when plan mode ends."""
        self._expected = self._finished = ""
        self._streamed = Counter[type]()
        """How many characters of the unfinished reply have been shown, by the kind of delta."""
        self._caller = ThreadPoolExecutor(1, "caller")
        Worker(target=self._watch, args=(updates,), name="watcher", daemon=True).start()

    @property
    def view(self) -> ThreadView:
        return self.status.view

    @property
    def running(self) -> bool:
        return bool(self.turn or self.sending or self._expected or any(it.kind == "said" for it in self.queued))

    def sent(self, turn_id: str) -> None:
        """Note that a message has arrived. Its turn counts as running, though the first event may be on its way."""
        self.sending -= 1
        self._expected = "" if self.turn or self.ended or turn_id == self._finished else turn_id

    def call(self, work: Callable[[], T], done: Callable[[T], object], failed: Callable[[str], object]) -> None:
        """Do `work` after all earlier calls, then give its result or its problem to the screen's worker."""

        def run() -> None:
            try:
                self._loop.post(partial(end, partial(done, work())))
            except Exception as error:
                self._loop.post(partial(end, partial(failed, problem_of(error))))

        def end(report: Callable[[], object]) -> None:
            self.calling -= 1
            report()

        self.calling += 1
        self._caller.submit(run)

    def refresh(self) -> None:
        """Look at the thread again. It blocks."""
        with suppress(TreadleError, OSError):  # the watcher reports that
            view = self.client.view()
            if view.model and view.steps and not view.context_tokens:  # no request has counted this history
                view = replace(view, context_tokens=self.client.context()[0].tokens)
            self._put(view)

    def read(self) -> Iterator[Event | Remark]:
        for _ in range(len(self.unread)):
            match update := self.unread.popleft():
                case ThreadView():
                    self.status.view = update
                case ThreadSnapshot():
                    yield from map(self._follow, self._catch_up(update))
                    self.status.view, self.began = update.view, update.began
                case None if self.ended or self._left:  # at the user's own command
                    pass
                case None:
                    yield Remark(GONE.format(" during the turn" if self.turn else ""), ends_calls=True)
                    self.ended, self.turn, self._expected, self.queued, self.jobs = True, "", "", (), {}
                case _:
                    yield self._follow(update)

    def leave(self, *, stop: bool) -> tuple[list[str], list[events.Message]]:
        """Detach, or `stop` the turn and the jobs first. Returns what to say, and the messages that are dropped."""
        self._caller.shutdown()
        self._left = True
        said, dropped = list[str](), list[events.Message]()
        with suppress(TreadleError, OSError), self.client as client:
            jobs = [f"job {job.id}: {shortened(job.command, 60)}" for job in client.jobs() if job.running]
            if stop and (jobs or self.running) and (self.view.hosted or not self.view.journal_path):
                dropped, said = client.cancel(), [f"Stopped {job}" for job in jobs]
                client.stop()
            elif jobs or self.running:
                said = [f"Still running: {part}" for part in ("the turn" * self.running, *jobs) if part]
        return said, dropped

    def _watch(self, updates: Iterator[Update]) -> None:
        with suppress(TreadleError, OSError):
            self._count_context(self.view)
            for update in updates:
                if isinstance(update, CHANGE_THE_VIEW) or (_begins_a_turn(update) and not self.view.turns):
                    self.refresh()
                self._put(update)
                if isinstance(update, ThreadSnapshot):
                    self._count_context(update.view)
        self._put(None)

    def _count_context(self, view: ThreadView) -> None:
        if view.steps and not view.context_tokens:
            self.refresh()

    def _put(self, update: Update) -> None:
        self.unread.append(update)
        if len(self.unread) == 1:  # until it has read them all, the screen's worker wakes by itself
            self._loop.wake()

    def _follow(self, event: Event | Remark) -> Event | Remark:
        if isinstance(event, events.MessageAdded | events.MessageRemoved | events.TurnFinished):
            self._streamed.clear()
        match event:
            case events.TextDelta() | events.ReasoningDelta():
                self._streamed[type(event)] += len(event.text)
            case events.TurnStarted():
                self.turn, self.began, self._expected = event.turn_id, time.time(), ""
                self._chatting = event.kind == "chat"
            case events.TurnFinished():
                self.turn, self._finished, self._expected = "", event.turn_id, ""
                self.answer = event.text if self._chatting and event.stop == "end_turn" else ""
            case events.QueueChanged():
                self.queued = event.messages
            case events.JobChanged(running=True):
                self.jobs[event.id] = event.command
            case events.JobChanged():
                self.jobs.pop(event.id, None)
            case events.MessageAdded(message=events.Message(id=id)) | events.ToolFinished(id=id):
                self.shown.add(id)
        self.status.follow(event)
        return event

    def _catch_up(self, snapshot: ThreadSnapshot) -> Iterator[Event | Remark]:
        """The events that bring the screen from what it has shown to a snapshot."""
        saved, view = snapshot.history, snapshot.view
        past = [*(event for event in saved if not isinstance(event, events.ReasoningDelta)), *snapshot.step]
        known = [at + 1 for at, event in enumerate(past) if _id_of(event) in self.shown]
        prompts = [at for at, event in enumerate(past) if _begins_a_turn(event)]
        start = max(known, default=prompts[-RECALLED_TURNS] if len(prompts) > RECALLED_TURNS else 0)
        left_out = not known and (start or snapshot.earlier)
        yield Remark("Earlier messages are not shown. Ctrl+o shows them all." if left_out else "", ends_calls=True)
        self.turn, self._expected, self.queued = "", "", snapshot.queued
        if snapshot.turn:
            yield snapshot.turn
        seen = self._streamed.copy()
        finished = {event.id for event in past[start:] if isinstance(event, events.ToolFinished)}
        for at, event in enumerate(past):
            if isinstance(event, events.ToolStarted):
                if event.id in finished or (snapshot.turn and event.id not in self.shown):
                    yield event
            elif at >= start and isinstance(event, events.TextDelta | events.ReasoningDelta):
                repeated = min(seen[type(event)], len(event.text))
                seen[type(event)] -= repeated
                if rest := event.text[repeated:]:
                    yield replace(event, text=rest)
            elif at >= start and not isinstance(event, events.Retrying):  # its countdown would start over
                if isinstance(event, events.MessageAdded):
                    seen.clear()
                yield event
        found, self._found = self._found, None
        if found and any(step.status != "completed" for step in view.plan):
            yield events.PlanUpdated(view.plan)
        if found:
            self.answer = found.text if found.state == "done" else ""
            yield Remark(_news(snapshot, found))
        yield from snapshot.prompts


def _id_of(event: Event) -> str:
    if isinstance(event, events.MessageAdded):
        return event.message.id
    return event.id if isinstance(event, events.ToolFinished) else ""


def _begins_a_turn(event: object) -> bool:
    return isinstance(event, events.MessageAdded) and (event.message.role, event.message.kind) == ("user", "said")


def _news(snapshot: ThreadSnapshot, found: ThreadStatus) -> str:
    """What has happened since anyone last watched the thread."""
    view, (steps, cost) = snapshot.view, snapshot.seen
    outcome = {
        "waiting": "It needs your answer.", "working": "It is still working.", "paused": f"It is paused. {found.doing}",
        "failed": f"It failed. {found.doing}", "stopped": "It was stopped.", "done": "It has finished.",
        "interrupted": "It was interrupted.",
    }[found.state]  # fmt: skip
    if view.steps <= steps:
        return outcome if found.state in ("failed", "interrupted", "paused") else ""
    facts = [counted(view.steps - steps, "step")]
    if view.usage.cost:
        facts.append(dollars(view.usage.cost - cost))
    if found.changed:
        facts.append(f"{counted(found.changed, 'file')} changed in the last turn (/diff)")
    return f"{'Since you left' if steps else 'So far'}: {', '.join(facts)}. {outcome}"
