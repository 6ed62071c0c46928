"""Undo and redo. Each saves the present and its own plan before it writes, so that the next can finish it."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from treadle.base.config.folders import write_private
from treadle.checkpoints.nofollow import folders_above, inside
from treadle.checkpoints.scan.recorder import Recorder
from treadle.checkpoints.storage.ledger import IrreversibleEffect, Rewind
from treadle.checkpoints.storage.tree import by_folder
from treadle.checkpoints.storage.versions import Edit, Version, folder_moves, is_folder, net_changes, shown
from treadle.checkpoints.undoing.plan import Chooses, Plan
from treadle.checkpoints.undoing.restoring import Restorer, remove_draft
from treadle.checkpoints.values import Caveat, Undo, Where, listed, name_of
from treadle.context.plan import current_plan
from treadle.journal.timeline import Mark
from treadle.kernel.errors import ConfigError, TreadleError
from treadle.kernel.events import Change, PlanUpdated
from treadle.kernel.messages import new_id, note
from treadle.kernel.state import Added, Snapshot
from treadle.runtime.thread import ThreadContext
from treadle.runtime.undo.history import History


class UndoOptions(Struct, frozen=True, kw_only=True):
    """The arguments of `Checkpoints.undo`, or of `redo`."""

    redo: bool = False
    to: Where | None = None
    files: bool = True
    conversation: bool = True
    keep: Collection[str] = ()
    uncertain: bool | Collection[str] = False
    preview: bool = False


def rewind(scope: ThreadContext, recorder: Recorder, wish: UndoOptions) -> Undo:
    if not (wish.files or wish.conversation):
        raise ConfigError("Undo the files, the conversation or both.")
    if unfinished := recorder.store.ledger.latest(scope.header.id, "begun"):
        is_same_point = wish.to is None or name_of(wish.to) == unfinished.point.name
        is_what_is_wanted = is_same_point and wish.redo == bool(unfinished.reverses)
        if (report := Rewinder(scope, recorder, wish).resume(unfinished)) and is_what_is_wanted:
            return report
    rewinder = Rewinder(scope, recorder, wish)
    return rewinder.redo() if wish.redo else rewinder.undo()


class Rewinder:
    def __init__(self, scope: ThreadContext, recorder: Recorder, wish: UndoOptions) -> None:
        self._scope, self._engine, self._wish = scope, scope.engine, wish
        self._recorder, self._store, self._ledger = recorder, recorder.store, recorder.store.ledger
        if wish.files:
            recorder.look(thorough=True)
        self._history = History(scope.records, scope.engine.state, recorder)
        self._timeline = self._history.timeline

    def undo(self) -> Undo:
        wish, mark = self._wish, self._target()
        acts = self._history.acts_from(mark, live_only=wish.conversation)
        if wish.files:
            self._history.check_held(mark.point.turn, acts)
        edits = self._ledger.edits(acts)
        plan = Plan(self._store, edits if wish.files else (), self._chooser(wish.keep), self._chooser(wish.uncertain))
        remarks = self._ledger.remarks(acts) if wish.files else []
        rewind = Rewind(new_id(), mark.point, conversation=wish.conversation, turns=self._engine.state.turns)
        report = _report(rewind, plan, self._remaining(remarks))
        if wish.conversation:
            staying = net_changes(edit for edit in edits if not (wish.files and plan.settles(edit.path)))
            told = _sentence("The user took back part of the conversation. These files keep changes from it", staying)
        else:
            told = _sentence("The user undid your changes to these files", report.changes)
        if wish.preview:
            return report
        self._ledger.mark_undone([edit for edit in edits if wish.files and plan.settles(edit.path)], rewind.id)
        return self._carry_out(replace(rewind, note=told), plan, report)

    def redo(self) -> Undo:
        if not (undo := self._ledger.latest(self._scope.header.id, "done")):
            raise TreadleError("There is nothing to redo.")
        plan = Plan(self._store, self._ledger.moves(undo.id), self._chooser(self._wish.keep), lambda _: True, redo=True)
        turns = self._engine.state.turns
        # Once a new turn has begun, bringing the old conversation back would lose that one.
        rewind = Rewind(
            new_id(), undo.point, conversation=undo.conversation and undo.turns == turns, turns=turns, reverses=undo.id
        )
        report = _report(rewind, plan, ())
        if not rewind.conversation:
            told = _sentence("The user brought back your earlier changes to these files", report.changes)
            rewind = replace(rewind, note=told)
        return report if self._wish.preview else self._carry_out(rewind, plan, report)

    def resume(self, rewind: Rewind) -> Undo | None:
        """Finish one that was killed. If the thread has gone on since, it stays as far as it got."""
        self._recorder.look()
        moves = self._ledger.moves(rewind.id)
        now = {path: entry.version for path, entry in self._store.picture.lookup(m.path for m in moves).items()}
        waiting = [move for move in moves if now.get(move.path) != move.after]
        is_current = rewind.turns == self._engine.state.turns
        report = Undo(rewind.point, rewind.conversation, net_changes(moves))
        if not self._wish.preview:
            for folder in by_folder(move.path for move in moves):
                with suppress(OSError), inside(self._store.workspace, folder) as descriptor:
                    remove_draft(descriptor)
            ready = {move.path: rest for move in waiting if is_current and (rest := _rest_of(move, now.get(move.path)))}
            blocked = {move.path: "it was changed afterwards" for move in waiting if move.path not in ready}
            report = self._complete(rewind, list(ready.values()), report, blocked)
        return report if is_current else None

    def _target(self) -> Mark:
        wish, turns = self._wish, [mark for mark in reversed(self._timeline.marks) if not mark.point.step]
        if wish.to is not None:
            if not (mark := self._timeline.find(wish.to)).live and wish.conversation:
                raise TreadleError(f"{mark.point.name} is already undone. `treadle undo --list` shows what is left.")
            return mark
        for mark in turns:
            if mark.live if wish.conversation else net_changes(self._ledger.edits(self._history.acts([mark]))):
                return mark
        raise TreadleError("There is nothing to undo.")

    def _chooser(self, choice: bool | Collection[str]) -> Chooses:
        if isinstance(choice, bool):
            return lambda _: choice
        workspace = self._store.workspace
        names = {
            os.path.relpath(workspace / name, workspace) for name in ([choice] if isinstance(choice, str) else choice)
        }
        return lambda path: not names.isdisjoint((".", shown(path), path, *folders_above(path)))

    def _remaining(self, remarks: Sequence[IrreversibleEffect]) -> list[str]:
        """Git's index is never written, so what was staged and is now gone is put beside the store."""
        texts = [remark.text for remark in remarks if not remark.content]
        staged = self._store.git.staged() if len(texts) < len(remarks) else {}
        for remark in remarks:
            if remark.content and staged.get(remark.path, b"").hex() != remark.text:
                file = self._store.database.place("staged") / remark.text[:12] / os.path.basename(remark.path)
                if not self._wish.preview:
                    write_private(file, self._store.contents.read(remark.content))
                texts.append(shown(f"{remark.path} is no longer staged. What was staged is in {file}"))
        return list(dict.fromkeys(texts))

    def _carry_out(self, rewind: Rewind, plan: Plan, report: Undo) -> Undo:
        self._ledger.begin(self._scope.header.id, rewind, plan.moves.values())
        self._store.database.commit(durable=True)
        return self._complete(rewind, list(plan.moves.values()), report, {})

    def _complete(self, rewind: Rewind, moves: Sequence[Edit], report: Undo, blocked: dict[str, str]) -> Undo:
        store, paths = self._store, [move.path for move in moves]
        failed = blocked | Restorer(store.workspace, store.contents, store.picture.lookup(paths)).apply(moves)
        if rewind.turns == self._engine.state.turns:
            self._move_conversation(rewind)
        self._ledger.withdraw(rewind.id, failed)
        self._ledger.finish(rewind)
        store.database.commit()
        if moves:
            self._recorder.look(paths, blame=False)
        missed = set(map(shown, failed))
        return replace(
            report,
            changes=tuple(change for change in report.changes if change.path.rstrip("/") not in missed),
            conflicts=(*report.conflicts, *(Caveat(shown(path), reason) for path, reason in failed.items() if reason)),
        )

    def _move_conversation(self, rewind: Rewind) -> None:
        timeline, told = self._timeline, (note(rewind.note),) if rewind.note else ()
        if not rewind.conversation:
            for message in told:
                self._engine.record(Added(message=message), durable=True)
        elif not timeline.has_snapshot(reason := f"{'redo' if rewind.reverses else 'undo'} {rewind.id}"):
            if rewind.reverses:
                state = timeline.before_snapshot(f"undo {rewind.reverses}")
            else:
                state = timeline.rewound_to(timeline.find(rewind.point))
            state, old_plan = replace(state, messages=state.messages + told), current_plan(self._engine.state)
            self._engine.record(Snapshot(reason=reason, state=state), durable=True)
            if (plan := current_plan(state)) != old_plan:
                self._scope.emit(PlanUpdated(plan))


def _rest_of(move: Edit, now: Version | None) -> Edit | None:
    """What remains of a move that a kill cut short, unless someone else has changed the path since."""
    if is_folder(now) and move.before and move.before.moved:
        return move
    is_halfway = now.is_folder and is_folder(move.after) if now else is_folder(move.before) != is_folder(move.after)
    return Edit(move.path, now, move.after) if now == move.before or is_halfway else None


def _report(rewind: Rewind, plan: Plan, remains: Sequence[str]) -> Undo:
    return Undo(
        rewind.point,
        rewind.conversation,
        changes=net_changes(plan.moves.values()),
        merged=tuple(map(shown, sorted(plan.merged))),
        moved=tuple((shown(going.path), shown(coming.path)) for going, coming in folder_moves(plan.moves.values())),
        kept=tuple(plan.kept),
        uncertain=tuple(plan.uncertain),
        conflicts=tuple(sorted(plan.conflicts)),
        lost=tuple(sorted(plan.lost)),
        remains=(*remains, *(f"{shown(path)}/ is gone, and can be rebuilt" for path in plan.rebuildable)),
    )


def _sentence(words: str, changes: Sequence[Change]) -> str:
    return f"{words}: {listed([change.path for change in changes], most=50)}." if changes else ""
