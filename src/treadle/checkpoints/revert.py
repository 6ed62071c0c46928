"""Takes edits back: plans the moves that keep whatever was done since, and writes them to the workspace."""

import errno
import os
import stat
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from merge3 import Merge3

from treadle.base.diff import gaps, split_lines
from treadle.base.git import run_git
from treadle.checkpoints import versions
from treadle.checkpoints.blame import MIXED, database_files
from treadle.checkpoints.database import EMPTY, Contents
from treadle.checkpoints.recorder import Recorder
from treadle.checkpoints.values import Caveat
from treadle.checkpoints.versions import DRAFT, FOLDER, Edit, TreeEntry, Version, folders_of, is_folder, shown
from treadle.kernel.errors import TreadleError

PathFilter = Callable[[str], bool]
_LEFT_OUT = "checkpoints leave this folder out"


class RevertPlan:
    """The moves that take edits back. A path is reverted only if the store holds it."""

    def __init__(self, recorder: Recorder, edits: Sequence[Edit], keeps: PathFilter, accepts_doubt: PathFilter):
        self._store, self._keeps = (store := recorder.store), keeps
        self.moves: dict[str, Edit] = {}
        self.merged: set[str] = set()
        self.kept: list[str] = []
        self.uncertain: list[Caveat] = []
        self.conflicts: list[Caveat] = []
        self.lost: list[Caveat] = []
        self.rebuildable: list[str] = []
        self._left: set[str] = set()
        # Where someone else wrote a file along with the agent, what the agent did afterwards may have destroyed that.
        latest = {edit.path: edit for edit in edits}
        mixed = (e for e in edits if e.doubt == MIXED and not (latest[e.path].doubt or keeps(e.path)))
        self._reverts_after = {edit.path: edit.id for edit in mixed if not accepts_doubt(edit.path)}
        self.uncertain += (Caveat(shown(path), MIXED) for path in self._reverts_after)
        edits = [edit for edit in edits if self.settles(edit)]
        self._doubts = {edit.path: edit.doubt for edit in edits if edit.doubt and not accepts_doubt(edit.path)}
        runs = versions.runs_by_path(edits)
        self._now = {path: entry.version for path, entry in store.snapshot.lookup({*runs, *folders_of(runs)}).items()}

        self._move_folders_back(runs)
        for path, run in runs.items():
            if path not in self.moves and any(edit.before != self._now.get(path) for edit in run):
                self._decide(path, run)
        # Its writer would go on writing to the file that was replaced, and all of that would be lost.
        in_use = recorder.observer.in_use(self.moves) if recorder.observer else set()
        for path, move in tuple(self.moves.items()):
            if move.before and not (move.before.copied or move.before.moved):
                self._leave(path, self.lost, "it is too large to copy, so undo does not remove it")
            elif path in in_use and not accepts_doubt(path):
                self._leave(path, self.uncertain, "a program of yours has it open for writing")
        self._spare_databases()
        self._fit_together()
        while self._left and self._spare_renamed(edits):
            self._fit_together()
        for folder in folders_of([move.path for move in self.moves.values() if move.after]):
            if not self._will_be(folder):  # It was deleted afterwards, and a file comes back into it.
                self.moves[folder] = Edit(folder, None, Version(stat.S_IFDIR | 0o755, FOLDER))

    def settles(self, edit: Edit) -> bool:
        """Whether the edit will have been taken back."""
        return edit.path not in self._left and edit.id > self._reverts_after.get(edit.path, -1)

    def _move_folders_back(self, runs: Mapping[str, Sequence[Edit]]) -> None:
        """Plan the return of folders that are left out, such as a nested `.git`, and so can only be moved."""
        whole = [Edit(path, run[0].before, run[-1].after) for path, run in runs.items() if run]
        for went, came in versions.folder_moves(whole):
            is_there = is_folder(self._now.get(came.path)) and went.path not in self._now
            is_wanted = not any(self._keeps(path) or path in self._doubts for path in (went.path, came.path))
            if is_there and is_wanted and not (went.after or came.before):
                self.moves |= {edit.path: Edit(edit.path, edit.after, edit.before) for edit in (went, came)}

    def _decide(self, path: str, run: Sequence[Edit]) -> None:
        first = run[0].before
        if first and first.is_folder and not first.copied and self._store.coverage.was_rebuildable(path):
            if path not in self._now:
                self.rebuildable.append(path)
        elif self._keeps(path):
            self._left.add(path)
            self.kept.append(shown(path))
        elif path in self._doubts:
            self._leave(path, self.uncertain, self._doubts[path])
        else:
            self._revert(path, run)

    def _revert(self, path: str, run: Sequence[Edit]) -> None:
        target = now = self._now.get(path)
        for edit in reversed(run):
            if edit.before and not edit.before.copied:
                return self._leave(path, self.lost, _LEFT_OUT if edit.before.is_folder else "it could not be copied")
            if target in (edit.before, edit.after) or (is_folder(target) and not edit.before and is_folder(edit.after)):
                target = edit.before
            elif target and (combined := merged(self._store.contents, edit.after, target, edit.before)):
                target = combined
                self.merged.add(path)
            elif target != now and (target or edit.before):  # The later edits go, as they may have destroyed work.
                self._reverts_after[path] = edit.id
                self.conflicts.append(Caveat(shown(path), "it goes back only as far as an edit of someone else's"))
                break
            elif target or edit.before:
                return self._leave(path, self.conflicts, f"it was {'changed' if target else 'deleted'} afterwards")
        if target != now:
            self.moves[path] = Edit(path, now, target)
        return None

    def _spare_databases(self) -> None:
        """Revert a database and its logs together or not at all. With a later state's log, it would be corrupt."""
        families = {path: database_files(path) for path in self.moves}
        found = self._store.snapshot.lookup(file for files in families.values() for file in files[1:])
        staying = self._left | {path for path in found.keys() - self.moves.keys() if found[path].status.size}
        for path, files in families.items():
            if other := next((file for file in files if file in staying), None):
                self._leave(path, self.conflicts, f"it is one database with {shown(other)}, which stays as it is")

    def _spare_renamed(self, edits: Sequence[Edit]) -> bool:
        """Leave a renamed file under its new name if its old name is left alone. Returns whether a move was dropped.

        Reverting only the new name would remove the one file with that content. Renames can form a chain.
        """
        old_contents: dict[str, list[bytes]] = defaultdict(list)
        new_paths: dict[bytes, list[str]] = defaultdict(list)
        for edit in edits:
            if edit.before and edit.before.content not in (FOLDER, EMPTY):
                old_contents[edit.path].append(edit.before.content)
            if edit.after:
                new_paths[edit.after.content].append(edit.path)
        sources, moves_before = sorted(self._left), len(self.moves)
        while sources:
            source = sources.pop()
            targets = [path for content in old_contents.pop(source, ()) for path in new_paths.pop(content, ())]
            for path in targets:
                if path in self.moves:
                    self._leave(path, self.conflicts, f"it holds what was in {shown(source)}, which stays as it is")
            sources += targets
        return len(self.moves) < moves_before

    def _fit_together(self) -> None:
        """Drop the moves that cannot be made: a folder goes only once empty, and a file needs a real folder."""
        for path in sorted(self.moves, reverse=True):
            move = self.moves[path]
            if is_folder(move.before) and not is_folder(move.after):
                inner = (self.moves.get(versions.joined(path, name)) for name in self._store.snapshot.entries(path))
                if not all(other and not other.after for other in inner):
                    self._leave(path, self.conflicts if move.after else [], "it is now a folder that holds other files")
        barred: dict[str, str] = {}
        for path in sorted({*self.moves, *folders_of(self.moves)}):
            version = self._will_be(above := os.path.dirname(path))
            barred[path] = above if version and not version.is_folder else barred.get(above, "")
            if path in self.moves and self._store.coverage.is_forbidden(path):
                self._leave(path, self.lost, "undo never writes to git's folder or to Treadle's")
            elif path in self.moves and barred[path] and self._will_be(path):
                self._leave(path, self.conflicts, f"{shown(barred[path])} is no longer a folder")

    def _will_be(self, path: str) -> Version | None:
        return self.moves[path].after if path in self.moves else self._now.get(path)

    def _leave(self, path: str, caveats: list[Caveat], reason: str) -> None:
        self.moves.pop(path, None)
        self.merged.discard(path)
        self._left.add(path)
        caveats.append(Caveat(shown(path), reason))


def merged(contents: Contents, base: Version | None, ours: Version, theirs: Version | None) -> Version | None:
    """The three-way merge of text and mode, or None if it conflicts."""
    if not (base and theirs) or len({(v.is_file, v.is_folder) for v in (base, ours, theirs)}) > 1:
        return None
    mode = base.mode ^ ((base.mode ^ ours.mode) | (base.mode ^ theirs.mode))
    if len(changed := {ours.content, theirs.content} - {base.content}) < 2:
        return Version(mode, changed.pop() if changed else base.content)
    texts = [text for version in (base, ours, theirs) if (text := contents.text(version)) is not None]
    if len(texts) < 3 or not base.is_file:
        return None
    # Latin-1 maps each byte to itself, so the file's own encoding and line endings pass through.
    base_lines, our_lines, their_lines = (split_lines(text.decode("latin-1")) for text in texts)
    groups = list(Merge3(base_lines, our_lines, their_lines, sequence_matcher=_Matcher).merge_groups())
    if any(group[0] == "conflict" for group in groups):
        return None
    return Version(mode, contents.put("".join(line for group in groups for line in group[1]).encode("latin-1")))


class _Matcher:
    """A stand-in for `difflib`'s matcher, which takes minutes on a large, repetitive file."""

    def __init__(self, isjunk: object, a: Sequence[str], b: Sequence[str]) -> None:
        self._old, self._new = a, b

    def get_matching_blocks(self) -> list[tuple[int, int, int]]:
        blocks, old_at, new_at, end = [], 0, 0, len(self._old)
        for start, old_end, _, new_end in (*gaps(self._old, self._new), (end, end, 0, 0)):
            if start > old_at:
                blocks.append((old_at, new_at, start - old_at))
            old_at, new_at = old_end, new_end
        return [*blocks, (end, len(self._new), 0)]


class Restorer:
    """Writes versions into a folder. Each file is replaced in one step, so that a kill leaves it old or new."""

    def __init__(self, root: Path, contents: Contents, seen: Mapping[str, TreeEntry], *, in_workspace: bool = True):
        """A file is replaced or removed only while it is still as it was `seen`. Owners are kept `in_workspace`."""
        self._root, self._contents, self._seen, self._in_workspace = root, contents, seen, in_workspace
        self._failed: dict[str, str] = {}

    def apply(self, moves: Iterable[Edit]) -> dict[str, str]:
        """Returns why each move that was not made failed. That is empty for a folder that still holds a cache."""
        down = sorted(moves, key=lambda move: move.path)
        targets = {going.path: coming.path for going, coming in versions.folder_moves(down)}
        self._each(partial(self._rename_folder, targets), (m for m in down if m.path in targets))
        self._failed |= {targets[source]: reason for source, reason in self._failed.items()}
        down = [move for move in down if not move.is_folder_move]
        up = down[::-1]
        self._each(_unlock, (m for m in down if is_folder(m.before)))
        self._each(self._remove, (m for m in up if m.before and not _replaces_in_place(m)))
        self._each(self._place, (m for m in down if m.after), create=True)
        self._each(_set_mode, (m for m in up if is_folder(m.after)))
        return self._failed

    def _each(self, action: Callable[[int, str, Edit], None], moves: Iterable[Edit], *, create: bool = False) -> None:
        with closing(versions.OpenFolders(self._root)) as folders:
            for move in moves:
                folder, _, name = move.path.rpartition("/")
                try:
                    if move.path not in self._failed:
                        action(folders.enter(folder, create=create), name, move)
                except OSError as error:
                    if error.errno in (errno.ENOSPC, errno.EDQUOT):  # as after a kill, the next attempt finishes
                        remedy = "Free some space, then try again."
                        raise TreadleError(f"The disk is full at {shown(move.path)}. {remedy}") from None
                    is_left_over = error.errno == errno.ENOTEMPTY and not (move.after or move.is_folder_move)
                    self._failed[move.path] = "" if is_left_over else error.strerror or str(error)

    def _rename_folder(self, targets: Mapping[str, str], folder: int, name: str, move: Edit) -> None:
        new_folder, new_name = os.path.split(targets[move.path])
        with closing(versions.OpenFolders(self._root)) as folders:
            os.rename(name, new_name, src_dir_fd=folder, dst_dir_fd=folders.enter(new_folder, create=True))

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
                self._set_owner(folder, name, move)
            return
        remove_draft(folder)
        try:
            if move.after.is_file:
                with open(os.open(DRAFT, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as stream:
                    for chunk in self._contents.chunks(move.after.content):  # A sparse file stays sparse.
                        stream.seek(len(chunk), os.SEEK_CUR) if chunk == bytes(len(chunk)) else stream.write(chunk)
                    stream.truncate()
                    _copy_attributes(f"/proc/self/fd/{folder}/{name}", stream.fileno())
            else:
                os.symlink(self._contents.read(move.after.content), DRAFT, dir_fd=folder)
            self._set_owner(folder, DRAFT, move)
            if move.after.is_file:  # last, since a change of owner clears the set-id bits
                _set_mode(folder, DRAFT, move)
            self._check(folder, name, self._seen[move.path] if _replaces_in_place(move) else None)
            os.rename(DRAFT, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            remove_draft(folder)

    def _set_owner(self, folder: int, name: str, move: Edit) -> None:
        if self._in_workspace:
            with suppress(PermissionError):
                os.chown(name, *self._contents.owner(move.path), dir_fd=folder, follow_symlinks=False)

    def _check(self, folder: int, name: str, seen: TreeEntry | None) -> None:
        with suppress(FileNotFoundError):
            status = os.lstat(name, dir_fd=folder)
            if not (seen and seen.describes(status)):
                raise OSError("it changed while the undo ran")


def _copy_attributes(source: str, target: int) -> None:
    """Give a file the extended attributes, such as an ACL, of the one that it replaces. Python reads them on Linux."""
    if sys.platform == "linux":
        with suppress(OSError):
            for name in set(os.listxattr(source, follow_symlinks=False)) - {"security.capability"}:
                os.setxattr(target, name, os.getxattr(source, name, follow_symlinks=False))


def _unlock(folder: int, name: str, move: Edit) -> None:
    if move.before and move.before.mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(name, stat.S_IMODE(move.before.mode) | stat.S_IRWXU, dir_fd=folder, follow_symlinks=False)


def _set_mode(folder: int, name: str, move: Edit) -> None:
    if move.after:
        os.chmod(name, stat.S_IMODE(move.after.mode), dir_fd=folder, follow_symlinks=False)


def reverse(patch: str, workspace: Path, *, check: bool = False) -> None:
    """Apply a patch backwards, wholly or not at all. Git is kept from the repository, whose filters could run."""
    words = ("--git-dir=/dev/null", "apply", "--reverse", "--whitespace=nowarn", "--check" if check else "--apply")
    if (git := run_git(*words, cwd=workspace, writable=[workspace], input=patch.encode())).returncode:
        cause = git.stderr.decode(errors="replace").strip().removeprefix("error: ").partition("\n")[0]
        raise TreadleError(f"Nothing was reverted: the file has changed there since, or is not text ({cause}).")


def remove_draft(folder: int) -> None:
    with suppress(FileNotFoundError):
        os.unlink(DRAFT, dir_fd=folder)


def _replaces_in_place(move: Edit) -> bool:
    """Whether the new version can take the old one's place with no moment in which there is neither."""
    return bool(move.before and move.after and move.before.is_folder == move.after.is_folder)
