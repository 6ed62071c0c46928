"""Writes versions into a folder. Each file is replaced in one step, so that a kill leaves it old or new."""

import errno
import os
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from treadle.checkpoints.nofollow import DRAFT, inside
from treadle.checkpoints.storage.contents import Contents
from treadle.checkpoints.storage.versions import Edit, Entry, Version, folder_moves, is_folder, shown
from treadle.kernel.errors import TreadleError


class Restorer:
    def __init__(self, root: Path, contents: Contents, seen: Mapping[str, Entry]) -> None:
        """A file is replaced or removed only while it is still as it was `seen`."""
        self._root = root
        self._contents = contents
        self._seen = seen
        self._failed: dict[str, str] = {}

    def apply(self, moves: Iterable[Edit]) -> dict[str, str]:
        """Returns why each move that was not made failed. That is empty for a folder that still holds a cache."""
        down = sorted(moves, key=lambda move: move.path)
        for going, coming in folder_moves(down):
            self._carry(going.path, coming.path)
        down = [move for move in down if not move.is_folder_move]
        up = down[::-1]
        self._each(self._unlock, (m for m in down if is_folder(m.before)))
        self._each(self._remove, (m for m in up if m.before and not _stays(m)))
        self._each(self._place, (m for m in down if m.after), create=True)
        self._each(self._set_mode, (m for m in up if is_folder(m.after)))
        return self._failed

    def _each(self, action: Callable[[int, str, Edit], None], moves: Iterable[Edit], *, create: bool = False) -> None:
        for move in moves:
            folder, _, name = move.path.rpartition("/")
            try:
                if move.path not in self._failed:
                    with inside(self._root, folder, create=create) as descriptor:
                        action(descriptor, name, move)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):  # as after a kill, the next attempt finishes the work
                    remedy = "Free some space, then try again."
                    raise TreadleError(f"The disk is full at {shown(move.path)}. {remedy}") from None
                is_left_over = error.errno == errno.ENOTEMPTY and not move.after
                self._failed[move.path] = "" if is_left_over else error.strerror or str(error)

    def _carry(self, source: str, target: str) -> None:
        (old_folder, old_name), (new_folder, new_name) = os.path.split(source), os.path.split(target)
        try:
            with inside(self._root, old_folder) as old, inside(self._root, new_folder, create=True) as new:
                os.rename(old_name, new_name, src_dir_fd=old, dst_dir_fd=new)
        except OSError as error:
            self._failed |= dict.fromkeys((source, target), error.strerror or str(error))

    def _unlock(self, folder: int, name: str, move: Edit) -> None:
        if move.before and move.before.mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(name, stat.S_IMODE(move.before.mode) | stat.S_IRWXU, dir_fd=folder, follow_symlinks=False)

    def _remove(self, folder: int, name: str, move: Edit) -> None:
        if is_folder(move.before):
            os.rmdir(name, dir_fd=folder)
        else:
            self._check(folder, name, self._seen[move.path])
            os.unlink(name, dir_fd=folder)

    def _place(self, folder: int, name: str, move: Edit) -> None:
        assert move.after
        if move.after.is_folder:
            with suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=folder)
            return
        remove_draft(folder)
        try:
            self._draft(folder, move.after)
            self._check(folder, name, self._seen[move.path] if _stays(move) else None)
            os.rename(DRAFT, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            remove_draft(folder)

    def _draft(self, folder: int, version: Version) -> None:
        if link := self._contents.link_of(version.content):
            link.chmod(stat.S_IMODE(version.mode))
            os.link(link, DRAFT, dst_dir_fd=folder)
        elif not version.copied:
            raise OSError("it is no longer held")
        elif version.is_file:
            with open(os.open(DRAFT, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as stream:
                stream.writelines(self._contents.chunks(version.content))
                stream.flush()
                os.fchmod(stream.fileno(), stat.S_IMODE(version.mode))
        else:
            os.symlink(self._contents.read(version.content), DRAFT, dir_fd=folder)

    def _set_mode(self, folder: int, name: str, move: Edit) -> None:
        assert move.after
        with inside(self._root, move.path) as descriptor:
            os.fchmod(descriptor, stat.S_IMODE(move.after.mode))

    def _check(self, folder: int, name: str, seen: Entry | None) -> None:
        try:
            status = os.lstat(name, dir_fd=folder)
        except FileNotFoundError:
            return
        if not (seen and seen.describes(status)):
            raise OSError("it changed while the undo ran")


def remove_draft(folder: int) -> None:
    with suppress(FileNotFoundError):
        os.unlink(DRAFT, dir_fd=folder)


def _stays(move: Edit) -> bool:
    """Whether the new version can take the old one's place with no moment in which there is neither."""
    return bool(move.before and move.after and move.before.is_folder == move.after.is_folder)
