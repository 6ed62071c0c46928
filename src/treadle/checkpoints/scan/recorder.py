"""Keeps the store in step with the workspace, and enters each change against whoever made it."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from treadle.checkpoints.git.index import as_checked_out, git_ids
from treadle.checkpoints.git.repository import Git
from treadle.checkpoints.scan.blame import blamed, suspects_of
from treadle.checkpoints.scan.change_watcher import ChangeWatcher
from treadle.checkpoints.scan.findings import Found
from treadle.checkpoints.scan.scan import Scan
from treadle.checkpoints.storage.ledger import OpenAct
from treadle.checkpoints.storage.pruning import prune, release_large_files
from treadle.checkpoints.storage.versions import IN_GIT, UNSAVED, Version, shown
from treadle.checkpoints.store import Store
from treadle.checkpoints.values import listed

QUICK_TO_WALK = 10_000


class Recorder:
    """One worker uses it at a time, and within `session`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.lookout = ChangeWatcher(store)
        self.quick_to_walk = True
        self._walked = 0
        self._git_is_secured = False

    @contextmanager
    def session(self) -> Iterator[None]:
        try:
            with self.store.database.transaction():
                yield
        except BaseException:
            self.lookout.lose_track()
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
        if store.database.note("spare objects"):
            store.spare_objects.release_old_packs()
        self._git_is_secured = False
        release_large_files(store)
        prune(store)

    def look(
        self, named: Collection[str] = (), trees: Collection[str] = (), *, thorough: bool = False, blame: bool = True
    ) -> None:
        """`named` paths are read and `trees` walked even where they are left out. `thorough` trusts no watcher."""
        store = self.store
        survey = Scan(store, self.lookout, trees)
        if (touched := self.lookout.touched()) is not None:
            survey.examine({*touched, *named})
        if touched is None or thorough or survey.saw_hard_link:
            with self.lookout.walking(self._walked):
                files = survey.walk()
            self.quick_to_walk = files <= QUICK_TO_WALK
            self._walked += files + 1
        survey.include({*named, *trees})
        if survey.uncopied:
            store.database.set_note("uncopied", shown(listed(survey.uncopied)))
        acts = store.ledger.open_acts() if blame else []
        self._enter(survey.found, acts)
        for open in acts:
            if not open.alive:
                store.ledger.close(open.id)

    def secure_git(self) -> None:
        """Before a call that is able to delete `.git`. Once a turn is enough."""
        store = self.store
        if not self._git_is_secured and store.picture.relies_on_git():
            try:
                store.spare_objects.update()
                store.database.set_note("spare objects", True)
            except OSError:
                self.copy_from_git()
        self._git_is_secured = True

    def copy_from_git(self, unless: Collection[bytes] = ()) -> None:
        """Stop relying on the repository for the files that it holds."""
        store = self.store
        held = [path for path, v in store.picture.below("") if v.content.startswith(IN_GIT) and v.content not in unless]
        survey = Scan(store, self.lookout)
        survey.examine(held)
        self._enter(survey.found, store.ledger.open_acts())

    def fetched(self, versions: Collection[Version | None]) -> dict[Version | None, Version]:
        """For each of them that only git holds, the same as a copy in the store."""
        store = self.store
        wanted = [version for version in set(versions) if version and version.content.startswith(IN_GIT)]
        copies = dict(self._read_from(store.git, wanted))
        missing = [version for version in wanted if version not in copies]
        if missing and store.database.note("spare objects"):
            copies |= self._read_from(store.spare_objects.git, missing)
        return {
            version: Version(version.mode, copies.get(version, UNSAVED + version.content[1:])) for version in wanted
        }

    def _read_from(self, git: Git, wanted: Sequence[Version]) -> Iterator[tuple[Version, bytes]]:
        blobs = git.blobs(git_ids([version.content for version in wanted]), self.store.cap)
        for version, blob in zip(wanted, blobs, strict=True):
            if data := as_checked_out(blob, version.content):
                yield version, self.store.contents.put(data)

    def _enter(self, found: Sequence[Found], acts: Sequence[OpenAct]) -> None:
        workspace = str(self.store.workspace)
        # Copies come first: a moved file is known by its content, which has another id while only git holds it.
        copies = self.fetched([item.edit.before for item in found if suspects_of(item.edit.path, acts)])
        found = [replace(f, edit=replace(f.edit, before=copies.get(f.edit.before, f.edit.before))) for f in found]
        edits = list(blamed(found, acts, lambda path: os.path.lexists(f"{workspace}/{path}")))
        self.store.ledger.add((act, edit) for act, edit in edits if edit.before != edit.after)
