"""Turns that run in a copy of the workspace: one that is kept apart, or several that race to pass a check."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle, islice, takewhile
from typing import Any

from msgspec.structs import replace

from treadle.api.agent import Agent
from treadle.api.thread import Images, Thread
from treadle.automation.running import Show, run_together, warning_once
from treadle.base.config.folders import write_private
from treadle.kernel import events
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ConfigError
from treadle.kernel.events import Event, TurnFinished, Warned
from treadle.kernel.messages import Usage, new_id
from treadle.kernel.turn import Turn
from treadle.limits.until import Until, changed_tests, tests_warning
from treadle.runtime.budget import Budget, Ledger
from treadle.runtime.copies import apply_copy, keep_commits
from treadle.workspace.baseline import WorktreeError
from treadle.workspace.worktree import Worktree

MAX_ATTEMPTS = 16
APPLIED = "Applied the work of thread {id} for: {prompt}\n\nIts answer was: {answer}"
Send = Callable[[Thread], Turn]


class Attempt:
    """A thread in a copy of the agent's workspace, which `cancel` stops. Closing it deletes the copy."""

    def __init__(self, agent: Agent, cancel: CancelToken, ledger: Ledger, model: str | None = None) -> None:
        agent.models.resolve(model := model or agent.settings.model)
        self.copy, self._cancel = Worktree(agent.cwd, agent.folders, cancel), cancel
        with self.copy.filling():
            self.copy.add_dependencies(sandboxed=agent.settings.sandbox != "off")
            # The copy is thrown away whole, so nothing in it needs a checkpoint.
            self.thread = agent.thread(cwd=self.copy.cwd, is_copy=True, checkpoints=False, model=model)
            self.thread.feature(Budget).check()
            self.thread.feature(Budget).join(ledger)
            self.thread.feature(Until).copy = self.copy

    def stream(self, send: Send) -> Generator[Event, None, None]:
        """Run its one turn. Every process that it started has ended by the last event, so the copy is at rest."""
        with self.thread, self.thread.events() as unread:
            turn = send(self.thread)
            with self._cancel.on_cancel(turn.cancel.cancel):
                yield from takewhile(lambda event: not isinstance(event, TurnFinished), unread)
            self.thread.close()  # which may warn too
            yield from (event for event in unread if isinstance(event, Warned))
        if warning := self.copy.warning():
            yield Warned(warning)
        yield replace(turn.wait(), changes=self.copy.changes())

    def run(self, send: Send, show: Show) -> TurnFinished:
        """Run its turn, show the events, and return the last in place of showing it."""
        with closing(self.stream(send)) as stream:
            while not isinstance(event := next(stream), TurnFinished):
                show(event)
        return event

    def save_work(self, show: Show) -> None:
        if (patch := self.copy.patch()) and (journal := self.thread.journal_path):
            write_private(saved := journal.with_suffix(".patch"), patch)
            show(events.PatchSaved(self.thread.id, str(saved)))
        self.keep_commits(show)

    def keep_commits(self, show: Show) -> None:
        if notice := keep_commits(self.copy, self.thread.id):
            show(Warned(notice))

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
    show = warning_once(on_event)
    try:
        attempt = Attempt(agent, cancel or CancelToken(), Ledger())
    except Cancelled:
        return _finish(agent, TurnFinished(new_id(), "cancelled"), show)
    attempt.copy.spare()
    try:
        show(events.Preparing(f"Working in a copy: {attempt.copy.root}"))
        result = attempt.run(lambda thread: thread.send(prompt, images=images, output=output), show)
    finally:
        attempt.thread.close()
        attempt.save_work(show)  # if this fails, as on a full disk, the copy stays
        attempt.close()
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
    cancel, show = cancel or CancelToken(), warning_once(on_event)
    ledger = Ledger(agent.settings.max_cost, agent.settings.max_tokens)
    chosen = _model_of_each(count, [models] if isinstance(models, str) else models)
    with cancel.child() as decided, ExitStack() as stack:
        try:
            attempts = [stack.enter_context(closing(Attempt(agent, decided, ledger, model))) for model in chosen]
        except Cancelled:
            return _finish(agent, TurnFinished(new_id(), "cancelled"), show)
        results = _race(attempts, lambda thread: thread.send(prompt, images=images, output=output), decided, show)
        winner = next((attempt for attempt, result in results.items() if result.stop == "end_turn"), None)
        if winner and not cancel.cancelled:
            if (result := _apply(agent, prompt, winner, results[winner], show)).stop == "end_turn":
                show(events.AttemptApplied(attempts.index(winner) + 1, winner.thread.id))
        else:
            result = _no_winner([results[attempt] for attempt in attempts], cancelled=cancel.cancelled)
            for attempt in attempts:
                attempt.save_work(show)
    return _finish(agent, replace(result, usage=sum((each.usage for each in results.values()), Usage())), show)


def _model_of_each(count: int | None, models: Sequence[str]) -> Iterable[str | None]:
    if not 1 <= (count := len(models) if count is None else count) <= MAX_ATTEMPTS:
        raise ConfigError(f"There may be 1 to {MAX_ATTEMPTS} attempts.")
    if count < len(models):
        raise ConfigError(f"{len(models)} models are more than {count} attempts can use.")
    return islice(cycle([*models] or [None]), count)


def _race(attempts: list[Attempt], send: Send, decided: CancelToken, show: Show) -> dict[Attempt, TurnFinished]:
    """Each attempt's result, in the order in which they finished. The first to pass cancels the others."""
    results, lock = dict[Attempt, TurnFinished](), threading.Lock()

    def run(number: int, attempt: Attempt) -> None:
        def relay(event: Event) -> None:
            with lock:
                show(events.SubAgentEvent(str(number), attempt.thread.id, event))

        try:
            results[attempt] = attempt.run(send, relay)
        except WorktreeError as error:
            results[attempt] = TurnFinished(new_id(), "error", error=str(error))
        if results[attempt].stop == "end_turn":
            decided.cancel()
        relay(results[attempt])

    run_together([partial(run, *numbered) for numbered in enumerate(attempts, 1)], decided)
    return results


def _apply(agent: Agent, prompt: str, winner: Attempt, result: TurnFinished, show: Show) -> TurnFinished:
    """Apply the winner's changes in a new thread, which is then the folder's latest, for `treadle undo` to find."""
    with agent.thread() as thread, thread.events() as unread:
        show(events.ThreadStarted(thread.id))
        thread.rename(winner.thread.title)
        try:
            winner.keep_commits(show)
            apply_copy(winner.copy, thread, APPLIED.format(id=winner.thread.id, prompt=prompt, answer=result.text))
        except WorktreeError as error:
            winner.save_work(show)
            result = replace(result, stop="error", changes=(), error=f"An attempt passed, but was not applied. {error}")
        thread.close()
        for warning in (event for event in unread if isinstance(event, Warned)):
            show(warning)
    return result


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
