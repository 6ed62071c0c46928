"""Undo and redo. Each saves the present and its own plan before it writes, so that the next can finish it."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing, suppress

from msgspec.structs import replace

from treadle.base.config.folders import write_private
from treadle.checkpoints import versions
from treadle.checkpoints.changelog import IrreversibleEffect, Rewind, by_folder
from treadle.checkpoints.checkouts import Checkouts
from treadle.checkpoints.recorder import Recorder
from treadle.checkpoints.revert import PathFilter, Restorer, RevertPlan, remove_draft
from treadle.checkpoints.store import folder_of
from treadle.checkpoints.values import Caveat, Undo, UndoOptions, listed, name_of
from treadle.checkpoints.versions import Edit, OpenFolders, Version, folders_above, is_folder, net_changes, shown
from treadle.kernel.errors import ConfigError, TreadleError
from treadle.kernel.messages import encodable, map_strings, new_id, note
from treadle.kernel.state import Added, Snapshot
from treadle.runtime.thread import ThreadContext
from treadle.runtime.undo.history import FileHistory, Mark


def rewind(thread: ThreadContext, recorder: Recorder, options: UndoOptions) -> Undo:
    if not (options.files or options.conversation):
        raise ConfigError("Undo the files, the conversation or both.")
    if unfinished := recorder.store.changelog.latest(thread.header.id, "begun"):
        is_same_point = options.to is None or name_of(options.to) == unfinished.point.name
        is_what_is_wanted = is_same_point and options.redo == bool(unfinished.reverses)
        if (report := Rewinder(thread, recorder, options).resume(unfinished)) and is_what_is_wanted:
            return report
    rewinder = Rewinder(thread, recorder, options)
    return rewinder.redo() if options.redo else rewinder.undo()


class Rewinder:
    def __init__(self, thread: ThreadContext, recorder: Recorder, options: UndoOptions) -> None:
        self._thread, self._engine, self._options = thread, thread.engine, options
        self._recorder, self._store, self._changelog = recorder, recorder.store, recorder.store.changelog
        if options.files:
            recorder.scan(thorough=True)
        self._history = FileHistory(thread.records, thread.engine.state, recorder)
        self._timeline = self._history.timeline

    def undo(self) -> Undo:
        options, mark = self._options, self._target()
        windows = self._history.windows_from(mark, live_only=options.conversation)
        if options.files:
            self._history.check_held(mark.point.turn, windows)
            paths = {edit.path for edit in self._changelog.edits(windows) if edit.after}
            # An eviction forgets which paths in folders that are left out were followed.
            self._recorder.scan(paths - self._store.snapshot.lookup(paths).keys())
            self._recorder.save(paths)  # whatever their size, so that redo can bring them back
        edits = self._changelog.edits(windows)
        with_files = windows if options.files else []
        checkouts = Checkouts(self._store, with_files, edits if options.files else ())
        own = checkouts.own_edits(mark.point.at)
        plan = RevertPlan(self._recorder, own, self._chooser(options.keep), self._chooser(options.uncertain))
        checkouts.check(own, plan)
        remains = [*self._remaining(self._changelog.effects(with_files)), *checkouts.remains(plan)]
        if any(each.alive and each.window.background for each in self._changelog.open_windows()):
            remains.append("a job that still runs, and may change files again")
        replaced = (path for path, move in plan.moves.items() if move.after and move.before and move.before.is_file)
        linked = (shown(path) for path in replaced if os.lstat(self._store.workspace / path).st_nlink > 1)
        remains += (f"the change under any hard link to {path} elsewhere. It becomes its own file" for path in linked)
        settled = {edit.id for edit in edits if options.files and plan.settles(edit)}
        if options.conversation:
            staying = (edit for edit in edits if edit.id not in settled)
            told = _sentence("The user took back part of the conversation. These files keep changes from it", staying)
        else:
            told = _sentence("The user undid your changes to these files", plan.moves.values())
        rewind = Rewind(new_id(), mark.point, options.conversation, self._engine.state.turns, note=told)
        return self._carry_out(rewind, plan, remains, settled)

    def redo(self) -> Undo:
        if not (undo := self._changelog.latest(self._thread.header.id, "done")):
            raise TreadleError("There is nothing to redo.")
        moves, turns = self._changelog.moves(undo.id), self._engine.state.turns
        self._recorder.save(move.path for move in moves)
        plan = RevertPlan(self._recorder, moves, self._chooser(self._options.keep), lambda _: False)
        if in_use := listed([caveat.path for caveat in plan.uncertain]):  # No later redo would take these up.
            raise TreadleError(f"Nothing was redone. A program of yours is writing to {in_use}. End it, or use --keep.")
        # Once a new turn has begun, bringing the old conversation back would lose that one.
        conversation, words = undo.conversation and undo.turns == turns, "The user brought back your earlier changes"
        told = "" if conversation else _sentence(f"{words} to these files", plan.moves.values())
        return self._carry_out(Rewind(new_id(), undo.point, conversation, turns, undo.id, told), plan, (), ())

    def resume(self, rewind: Rewind) -> Undo | None:
        """Finish one that was killed. If the thread has gone on since, it stays as far as it got."""
        self._recorder.scan()
        moves = self._changelog.moves(rewind.id)
        now = {path: entry.version for path, entry in self._store.snapshot.lookup(m.path for m in moves).items()}
        waiting = [move for move in moves if now.get(move.path) != move.after]
        is_current = rewind.turns == self._engine.state.turns
        report = rewind.report or Undo(rewind.point, rewind.conversation, net_changes(moves))
        if not self._options.preview:
            for folder in by_folder(move.path for move in moves):
                with suppress(OSError), closing(OpenFolders(self._store.workspace)) as folders:
                    remove_draft(folders.enter(folder))
            ready = {move.path: rest for move in waiting if is_current and (rest := _rest_of(move, now.get(move.path)))}
            blocked = {move.path: "it was changed afterwards" for move in waiting if move.path not in ready}
            report = self._complete(rewind, list(ready.values()), report, blocked)
        return report if is_current else None

    def _target(self) -> Mark:
        options, turns = self._options, [mark for mark in reversed(self._timeline.marks) if not mark.point.step]
        if options.to is not None:
            if not (mark := self._timeline.find(options.to)).live and options.conversation:
                raise TreadleError(f"{mark.point.name} is already undone. `treadle undo --list` shows what is left.")
            return mark
        for mark in turns:
            if mark.live if options.conversation else self._history.changes(mark):
                return mark
        raise TreadleError("There is nothing to undo.")

    def _chooser(self, choice: bool | Collection[str]) -> PathFilter:
        if isinstance(choice, bool) or not choice:
            return lambda _: bool(choice)
        top = self._store.workspace
        names = {os.path.relpath(top / name, top) for name in ([choice] if isinstance(choice, str) else choice)}
        return lambda path: not names.isdisjoint((".", shown(path), path, *folders_above(path)))

    def _remaining(self, effects: Sequence[IrreversibleEffect]) -> list[str]:
        """Git's index is never written, so what was staged and is now gone is put beside the store."""
        texts = [effect.text for effect in effects if not effect.content]
        staged = self._store.git.staged() if len(texts) < len(effects) else {}
        folder = folder_of(self._thread.folders, self._store.workspace) / "staged"  # which outlasts an ephemeral thread
        for effect in effects:
            if effect.content and staged.get(effect.path, b"").hex() != effect.text:
                file = folder / effect.text[:12] / os.path.basename(effect.path)
                if not self._options.preview:
                    write_private(file, self._store.contents.read(effect.content))
                texts.append(shown(f"{effect.path} is no longer staged. What was staged is in {file}"))
        return list(dict.fromkeys(texts))

    def _carry_out(self, rewind: Rewind, plan: RevertPlan, remains: Sequence[str], undone: Iterable[int]) -> Undo:
        moves = list(plan.moves.values())
        report = Undo(
            rewind.point,
            rewind.conversation,
            changes=net_changes(moves),
            merged=tuple(map(shown, sorted(plan.merged))),
            moved=tuple((shown(old.path), shown(new.path)) for old, new in versions.folder_moves(moves)),
            kept=tuple(plan.kept),
            uncertain=tuple(plan.uncertain),
            conflicts=tuple(sorted(plan.conflicts)),
            lost=tuple(sorted(plan.lost)),
            remains=(*remains, *(f"{shown(path)}/ is gone, and can be rebuilt" for path in plan.rebuildable)),
        )
        if self._options.preview:
            return report
        rewind = replace(rewind, report=map_strings(report, encodable))
        self._changelog.begin(self._thread.header.id, rewind, moves, undone)
        self._store.database.sync()
        return self._complete(rewind, moves, report, {})

    def _complete(self, rewind: Rewind, moves: Sequence[Edit], report: Undo, blocked: dict[str, str]) -> Undo:
        store, paths = self._store, [move.path for move in moves]
        failed = blocked | Restorer(store.workspace, store.contents, store.snapshot.lookup(paths)).apply(moves)
        if rewind.turns == self._engine.state.turns:
            self._move_conversation(rewind)
        self._changelog.withdraw(rewind.id, failed)
        self._changelog.finish(rewind)
        store.database.commit()
        if moves:
            self._recorder.scan(paths, blame=False)
        missed = set(map(shown, failed))
        changes = tuple(change for change in report.changes if change.path.rstrip("/") not in missed)
        conflicts = (Caveat(shown(path), reason) for path, reason in failed.items() if reason)
        return replace(report, changes=changes, conflicts=(*report.conflicts, *conflicts))

    def _move_conversation(self, rewind: Rewind) -> None:
        timeline, told = self._timeline, (note(rewind.note),) if rewind.note else ()
        if not rewind.conversation:
            for message in told:
                self._engine.record(Added(message=message), durable=True)
        elif timeline.snapshot_of(rewind.id) is None:
            state = timeline.before_snapshot(rewind.reverses) if rewind.reverses else timeline.rewound_to(rewind.point)
            state, before = replace(state, messages=state.messages + told), self._engine.state
            reason = "redo" if rewind.reverses else "undo"
            self._engine.record(Snapshot(reason=reason, state=state, undo=rewind.id), durable=True)
            for hooks in self._engine.config.hooks:
                hooks.after_undo(before)


def _rest_of(move: Edit, now: Version | None) -> Edit | None:
    """What remains of a move that a kill cut short, unless someone else has changed the path since."""
    if is_folder(now) and move.before and move.before.moved:
        return move
    is_halfway = now.is_folder and is_folder(move.after) if now else is_folder(move.before) != is_folder(move.after)
    return Edit(move.path, now, move.after) if now == move.before or is_halfway else None


def _sentence(words: str, edits: Iterable[Edit]) -> str:
    paths = [change.path for change in net_changes(edits)]
    return f"{words}: {listed(paths, most=50)}." if paths else ""
