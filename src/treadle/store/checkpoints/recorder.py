"""Keeps the store in step with the workspace, and enters each change against whoever made it."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec.structs import replace

from treadle.store.checkpoints.blame import blamed
from treadle.store.checkpoints.index import as_checked_out, git_ids
from treadle.store.checkpoints.ledger import OpenAct
from treadle.store.checkpoints.pruning import prune, release_large_files
from treadle.store.checkpoints.store import Store
from treadle.store.checkpoints.survey import Found, Survey
from treadle.store.checkpoints.values import listed
from treadle.store.checkpoints.versions import IN_GIT, UNSAVED, Version, shown

if TYPE_CHECKING:
    from treadle.store.checkpoints.watcher import Watcher

WORTH_WATCHING = 64
"""Up to this many files, a walk before and after each call costs less than setting up a watcher and closing it."""


class Recorder:
    """Everything here runs on one worker, and within `session`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.files = 0
        """How many the last walk saw."""
        self._watcher: Watcher | None = None
        self._in_step = False
        """Whether the watcher has been told of every change since the last look that was kept."""

    @contextmanager
    def session(self) -> Iterator[None]:
        try:
            with self.store.database.transaction():
                yield
        except BaseException:
            self._in_step = False
            raise
        finally:
            self.store.index.release()

    def refresh(self) -> None:
        """Before a turn: the baseline, or what has changed since it, also in ways that raise no event."""
        store = self.store
        self.look(thorough=True)
        if (identity := store.index.identity()) != (known := store.database.note("index")):
            if known is not None:  # git may collect a blob once it has left the index
                self.copy_from_git(unless=set(store.index.blobs.values()))
            store.database.set_note("index", identity)
        release_large_files(store)
        prune(store)

    def look(
        self, named: Collection[str] = (), trees: Collection[str] = (), *, thorough: bool = False, blame: bool = True
    ) -> None:
        store = self.store
        store.contents.room = store.cap - store.database.size
        survey = Survey(store, self._watch, trees)
        touched = self._watcher.touched() if self._watcher else None
        if touched is not None and self._in_step:
            survey.examine({*touched, *named})
        if touched is None or not self._in_step or thorough or survey.saw_hard_link:
            self._walk(survey)
        survey.include({*named, *trees})
        if survey.uncopied:
            store.database.set_note("uncopied", shown(listed(survey.uncopied)))
        acts = store.ledger.open_acts() if blame else []
        self._enter(survey.found, acts)
        for open in acts:
            if not open.alive:
                store.ledger.close(open.id)

    def copy_from_git(self, unless: Collection[bytes] = ()) -> None:
        """Stop relying on the repository for the files that it holds."""
        store = self.store
        store.contents.room = store.cap - store.database.size
        held = [path for path, v in store.picture.below("") if v.content.startswith(IN_GIT) and v.content not in unless]
        survey = Survey(store, self._watch)
        survey.examine(held)
        self._enter(survey.found, store.ledger.open_acts())

    def fetched(self, versions: Collection[Version | None]) -> dict[Version | None, Version]:
        """For each of them that only git holds, the same as a copy in the store."""
        wanted = [version for version in set(versions) if version and version.content.startswith(IN_GIT)]
        blobs = self.store.git.blobs(git_ids([version.content for version in wanted]), self.store.cap)
        copies: dict[Version | None, Version] = {}
        for version, blob in zip(wanted, blobs, strict=True):
            data = as_checked_out(blob, version.content)
            copies[version] = Version(
                version.mode, self.store.contents.put(data) if data else UNSAVED + version.content[1:]
            )
        return copies

    def stop_watching(self) -> None:
        if self._watcher:
            self._watcher.close()

    def _walk(self, survey: Survey) -> None:
        if not self._watcher and (self.files > WORTH_WATCHING if self._in_step else self._looks_large()):
            from treadle.store.checkpoints.watcher import Watcher

            self._watcher = Watcher.start()
        survey.seen = 0
        survey.walk()
        self.files, self._in_step = survey.seen, True

    def _looks_large(self) -> bool:
        seen = 0
        for _, folders, files in os.walk(self.store.workspace):
            folders[:] = [name for name in folders if name != ".git"]
            if (seen := seen + len(folders) + len(files)) > WORTH_WATCHING:
                return True
        return False

    def _watch(self, folder: str, descriptor: int) -> None:
        if self._watcher:
            self._watcher.watch(folder, descriptor)

    def _enter(self, found: Sequence[Found], acts: Sequence[OpenAct]) -> None:
        workspace = str(self.store.workspace)
        edits = list(blamed(found, acts, lambda path: os.path.lexists(f"{workspace}/{path}")))
        copies = self.fetched([edit.before for act, edit in edits if act])
        edits = [(act, replace(edit, before=copies.get(edit.before, edit.before))) for act, edit in edits]
        self.store.ledger.add((act, edit) for act, edit in edits if edit.before != edit.after)
