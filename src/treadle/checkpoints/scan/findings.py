"""The differences that one look finds, as edits."""

import os
from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import replace

from treadle.checkpoints.storage.tree import TreeSnapshot
from treadle.checkpoints.storage.versions import ID_SIZE, MOVED, UNSEEN_FOLDER, Edit, Version, is_folder


class Found(Struct, frozen=True):
    edit: Edit
    ctime_ns: int
    """When it changed. For a path that is gone, when that was noticed."""


class Findings:
    def __init__(self, picture: TreeSnapshot, began_ns: int) -> None:
        self._picture = picture
        self._began = began_ns
        self._found: list[Found] = []
        self._vanished: dict[int, tuple[str, set[bytes]]] = {}
        """By inode, each folder that was left out and is gone, with the identities of what was beside it."""

    def __bool__(self) -> bool:
        return bool(self._found)

    def note(self, path: str, before: Version | None, after: Version | None, ctime_ns: int) -> None:
        """A folder that is gone takes all that was in it out of the picture."""
        if before and before.is_folder and not is_folder(after):
            self._note_contents_gone(path)
            before = self._as_known(path, before)
            self._picture.forget(path)
        if before != after:
            self._found.append(Found(Edit(path, before, after), ctime_ns))

    def changes(self, named: Collection[str]) -> list[Found]:
        """A new folder that is left out, such as a cache, is no change, unless it has moved here or is `named`."""
        left_out = {
            edit.path
            for edit in (found.edit for found in self._found)
            if not edit.before and is_folder(edit.after) and not self._picture.covers(edit.path)
        }.difference(named)
        moved = {edit.path: edit for edit in self._moves(left_out)}
        return [
            replace(found, edit=moved.get(found.edit.path, found.edit))
            for found in self._found
            if found.edit.path in moved or found.edit.path not in left_out
        ]

    def _note_contents_gone(self, folder: str) -> None:
        for path, version in self._picture.below(folder):
            self._found.append(Found(Edit(path, self._as_known(path, version), None), self._began))
        for path in self._picture.left_out_below(folder):
            beside = self._picture.entries(os.path.dirname(path))
            self._vanished[beside[os.path.basename(path)].inode] = path, {e.identity for e in beside.values()}

    def _moves(self, arrived: Collection[str]) -> Iterator[Edit]:
        """Inodes are used again, so something in the folder around it must also be the very same as before."""
        for path, entry in self._picture.lookup(arrived if self._vanished else ()).items():
            source, neighbours = self._vanished.get(entry.inode, ("", set()))
            if any(now.identity in neighbours for now in self._picture.entries(os.path.dirname(path)).values()):
                version = Version(entry.version.mode, MOVED + entry.inode.to_bytes(ID_SIZE - 1))
                yield Edit(source, version, None)
                yield Edit(path, None, version)

    def _as_known(self, path: str, version: Version) -> Version:
        return Version(version.mode, UNSEEN_FOLDER) if version.is_folder and not self._picture.covers(path) else version
