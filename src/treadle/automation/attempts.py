"""Turns that run in a copy of the workspace: one that is kept apart, or several that race to pass a check."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from treadle.api.agent import Agent
from treadle.api.thread import Images, Thread
from treadle.automation.running import Show, run_together, warning_once
from treadle.base.config.folders import write_private
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ConfigError
from treadle.kernel.events import (
    AttemptApplied,
    Event,
    PatchSaved,
    Preparing,
    SubAgentEvent,
    ThreadStarted,
    TurnFinished,
    Warned,
)
from treadle.kernel.messages import Usage, new_id
from treadle.limits.until import changed_tests, tests_warning
from treadle.runtime.budget import Budget, Ledger
from treadle.runtime.undo.copies import apply_copy
from treadle.tools.files.files import Files
from treadle.workspace.worktree import Worktree, WorktreeError

MAX_ATTEMPTS = 16
APPLIED = "Applied the work of thread {id} for: {prompt}\n\nIts answer was: {answer}"


class Goal(Struct, frozen=True):
    """What to ask of a thread, and the token that stops it."""

    prompt: str
    images: Images = ()
    output: Any = None
    cancel: CancelToken = field(default_factory=CancelToken)


class Attempt:
    """A thread in a copy of the agent's workspace. Closing it deletes the copy."""

    def __init__(self, agent: Agent, cancel: CancelToken, model: str | None = None) -> None:
        agent.models.resolve(model := model or agent.settings.model)
        self.copy = Worktree(agent.cwd, agent.folders, cancel)
        try:
            self.copy.add_dependencies(sandboxed=agent.settings.sandbox != "off")
            # The copy is thrown away whole, so nothing in it needs a checkpoint.
            self.thread = agent.thread(cwd=self.copy.cwd, is_copy=True, checkpoints=False, model=model)
            self.thread.feature(Budget).check()
        except BaseException:
            self.copy.close()
            raise

    def stream(self, goal: Goal) -> Iterator[Event]:
        """Run its one turn. Every process that it started has ended by the last event, so the copy is at rest."""
        with self.thread, self.thread.events() as events:
            turn = self.thread.send(goal.prompt, images=goal.images, output=goal.output)
            with goal.cancel.on_cancel(turn.cancel.cancel):
                yield from takewhile(lambda event: not isinstance(event, TurnFinished), events)
            yield from _last_warnings(self.thread, events)
        yield replace(turn.wait(), changes=self.copy.changes())

    def run(self, goal: Goal, show: Show) -> TurnFinished:
        """Run its turn, show the events, and return the last in place of showing it."""
        for event in self.stream(goal):
            if isinstance(event, TurnFinished):
                return event
            show(event)
        raise AssertionError("A turn always finishes.")

    def save_patch(self) -> PatchSaved | None:
        if (patch := self.copy.patch()) and (journal := self.thread.journal_path):
            write_private(saved := journal.with_suffix(".patch"), patch)
            return PatchSaved(self.thread.id, str(saved))
        return None

    def close(self) -> None:
        self.thread.close()
        self.copy.close()


def run_in_copy(
    agent: Agent,
    prompt: str,
    *,
    images: Images = (),
    output: Any = None,
    cancel: CancelToken | None = None,
    on_event: Show | None = None,
) -> TurnFinished:
    """Run a turn that leaves the workspace as it is. What it changed is saved as a patch, however it ends."""
    goal, show = Goal(prompt, images, output, cancel or CancelToken()), warning_once(on_event)
    try:
        attempt = Attempt(agent, goal.cancel)
    except Cancelled:
        return _finish(agent, TurnFinished(new_id(), "cancelled"), show)
    attempt.copy.keep_if_killed()
    try:
        show(Preparing(f"Working in a copy: {attempt.copy.root}"))
        result = attempt.run(goal, show)
    finally:
        attempt.thread.close()
        saved = attempt.save_patch()  # if this fails, as on a full disk, the copy stays
        attempt.close()
    if saved:
        show(saved)
    return _finish(agent, result, show)


def run_attempts(
    agent: Agent,
    prompt: str,
    count: int | None = None,
    *,
    models: Sequence[str] = (),
    images: Images = (),
    output: Any = None,
    cancel: CancelToken | None = None,
    on_event: Show | None = None,
) -> TurnFinished:
    """Run `count` turns at once in copies, under one budget, and apply the first that passes `settings.until`.

    They take `models` in turn, and by default there is one for each. An attempt's events come in a `SubAgentEvent`
    whose `call_id` is its number.
    """
    if not agent.settings.until:
        raise ConfigError("Attempts need a check that picks the winner. Add --until COMMAND.")
    goal, show = Goal(prompt, images, output, cancel or CancelToken()), warning_once(on_event)
    ledger = Ledger(agent.settings.max_cost, agent.settings.max_tokens)
    with ExitStack() as stack:
        attempts = []
        try:
            for model in _model_of_each(count, [models] if isinstance(models, str) else models):
                attempts.append(attempt := Attempt(agent, goal.cancel, model))
                stack.callback(attempt.close)
                attempt.thread.feature(Budget).join(ledger)
        except Cancelled:
            return _finish(agent, TurnFinished(new_id(), "cancelled"), show)
        results = _run_all(attempts, goal, show)
        winner = next((attempt for attempt, result in results.items() if result.stop == "end_turn"), None)
        if winner and not goal.cancel.cancelled:
            result = _apply(agent, goal, winner, results[winner], show)
            if result.stop == "end_turn":
                show(AttemptApplied(attempts.index(winner) + 1, winner.thread.id))
        else:
            result = _no_winner([results[attempt] for attempt in attempts], cancelled=goal.cancel.cancelled)
            for saved in filter(None, [attempt.save_patch() for attempt in attempts]):
                show(saved)
    return _finish(agent, replace(result, usage=sum((each.usage for each in results.values()), Usage())), show)


def _model_of_each(count: int | None, models: Sequence[str]) -> list[str | None]:
    count = len(models) if count is None else count
    if not 1 <= count <= MAX_ATTEMPTS:
        raise ConfigError(f"There may be 1 to {MAX_ATTEMPTS} attempts.")
    if count < len(models):
        raise ConfigError(f"{len(models)} models are more than {count} attempts can use.")
    return [models[number % len(models)] if models else None for number in range(count)]


def _run_all(attempts: list[Attempt], goal: Goal, show: Show) -> dict[Attempt, TurnFinished]:
    """Each attempt's result, in the order in which they finished. The first to pass cancels the others."""
    results: dict[Attempt, TurnFinished] = {}
    lock = threading.Lock()

    def run(number: int, attempt: Attempt) -> None:
        def relay(event: Event) -> None:
            with lock:
                show(SubAgentEvent(str(number), attempt.thread.id, event))

        try:
            result = attempt.run(replace(goal, cancel=decided), relay)
        except WorktreeError as error:
            result = TurnFinished(new_id(), "error", error=str(error))
        results[attempt] = result
        if result.stop == "end_turn":
            decided.cancel()
        relay(result)

    with goal.cancel.child() as decided:
        run_together([partial(run, *numbered) for numbered in enumerate(attempts, 1)], decided)
    return results


def _apply(agent: Agent, goal: Goal, winner: Attempt, result: TurnFinished, show: Show) -> TurnFinished:
    """Apply the winner's changes in a new thread, which is then the folder's latest, for `treadle undo` to find."""
    with agent.thread() as thread, thread.events() as events:
        show(ThreadStarted(thread.id))
        thread.rename(winner.thread.title)
        label = APPLIED.format(id=winner.thread.id, prompt=goal.prompt, answer=result.text)
        try:
            apply_copy(winner.copy, thread.feature(Files).thread, label)
        except WorktreeError as error:
            if saved := winner.save_patch():
                show(saved)
            result = replace(result, stop="error", changes=(), error=f"An attempt passed, but was not applied. {error}")
        for warning in _last_warnings(thread, events):
            show(warning)
    return result


def _last_warnings(thread: Thread, events: Iterable[Event]) -> list[Warned]:
    """Close the thread, and return the warnings that are still unread. Closing may give some too."""
    thread.close()
    return [event for event in events if isinstance(event, Warned)]


def _no_winner(results: list[TurnFinished], *, cancelled: bool) -> TurnFinished:
    denied = tuple(denial for result in results for denial in result.denied)
    if cancelled:
        return TurnFinished(new_id(), "cancelled", denied=denied)
    if all(result.stop == "error" for result in results):
        return TurnFinished(new_id(), "error", denied=denied, error=f"Every attempt failed. {results[0].error}")
    return TurnFinished(new_id(), "limit", denied=denied, error="No attempt passed, so the workspace is unchanged.")


def _finish(agent: Agent, result: TurnFinished, show: Show) -> TurnFinished:
    if warning := tests_warning(changed_tests(result.changes, agent.settings.until)):
        show(Warned(warning))
    show(result)
    return result
