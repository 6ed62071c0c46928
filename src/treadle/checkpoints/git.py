"""Reads the user's repository. It writes nothing there, and runs no program that the repository names."""

import os
import re
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from hashlib import sha1
from pathlib import Path
from subprocess import DEVNULL, TimeoutExpired
from typing import NamedTuple

from treadle.base.git import git_folder, run_git, start_git, users_git_folder
from treadle.checkpoints.versions import IN_GIT

_SKIP = 1 << 20
_TIMEOUT_SECONDS = 60
"""How long git may take. It waits for ever on a pipe that is named `.gitattributes`."""

FEW_FILES, FEW_BYTES = 500, 8_000_000
"""A project within both is copied whole, which is quick, and holds whatever becomes of its repository."""
_ENTRY = struct.Struct(">IIII4xI2xH8xI20sH")
"""Change and modification time, each in seconds and nanoseconds, inode, mode, size, blob, flags."""
_VOUCHED = struct.Struct("<qqQI")
"""As much of a stamp as the index holds, which ends within the inode."""
_CONTENT = struct.Struct(">c20s8xI")
_EXTENDED, _LONG_NAME = 0x4000, 0xFFF
"""Flags below `_LONG_NAME` are just the length of the entry's name."""
_SUBMODULE = 0o160000
"""The mode of an entry that has a folder's times, and a commit in place of a blob."""
_UNTRUSTED = rb"objectformat\nsha256|(^|\0)filter\.(?!lfs\.)"
"""A filter may keep a file's size, and its attribute may be gone or anywhere. LFS's blobs show by their size."""
_NO_FILTER = ([b"unspecified"], [b"unset"])
_UNFILTERED = ":(exclude,attr:!filter !ident !working-tree-encoding)"


class Blob(NamedTuple):
    """A file or link in a commit. A link has all permissions, as on disk."""

    mode: int
    id: bytes


class Git:
    """A repository, read by running git."""

    def __init__(self, workspace: Path) -> None:
        self.workspace = workspace
        self.folder = Path(git_folder(workspace) or workspace / ".git")
        self._where = f"--git-dir={self.folder}", f"--work-tree={workspace}"

    def run(self, *words: str, input: bytes = b"") -> bytes | None:
        """What a command that only reads prints, or None if it fails."""
        with suppress(OSError, TimeoutExpired):
            top = self.workspace
            done = run_git(*self._where, *words, cwd=top, writable=[top], input=input, timeout=_TIMEOUT_SECONDS)
            return None if done.returncode else done.stdout
        return None

    def blobs(self, ids: Iterable[bytes], max_file_bytes: int) -> Iterator[tuple[bytes, bytes]]:
        """The id and the bytes of each blob, unless it is gone or too large."""
        if ids := set(ids):
            words, top = (*self._where, "cat-file", "--batch"), self.workspace
            with suppress(OSError), start_git(*words, cwd=top, writable=[top], stderr=DEVNULL) as git:
                assert git.stdin and git.stdout
                for id in ids:
                    git.stdin.write(_id_lines([id]))
                    git.stdin.flush()
                    size = int(header[2]) if len(header := git.stdout.readline().split()) == 3 else -1
                    if 0 <= size <= max_file_bytes:
                        yield id, git.stdout.read(size + 1)[:-1]
                    else:
                        for left in range(size + 1, 0, -_SKIP):
                            git.stdout.read(min(_SKIP, left))

    def commit(self, name: str) -> str:
        """The id of the commit that has this name, or nothing."""
        return (self.run("rev-parse", "--verify", "--end-of-options", name) or b"").decode().strip()

    def changes(self, old: str, new: str | None) -> dict[str, tuple[Blob | None, Blob | None]]:
        """Each file that differs between two commits, or with None the index. An empty name is the empty tree."""
        empty = "" if old and new != "" else (self.run("hash-object", "-t", "tree", "--stdin") or b"").decode().strip()
        words = ("diff-index", "--cached", old or empty) if new is None else ("diff-tree", old or empty, new or empty)
        fields = (self.run(*words, "-r", "-z", "--no-renames", "--ignore-submodules", "--") or b"").split(b"\0")
        rows = zip(map(os.fsdecode, fields[1::2]), (about[1:].decode().split() for about in fields[::2]), strict=False)
        return {path: (_blob(about[0], about[2]), _blob(about[1], about[3])) for path, about in rows}

    def staged(self) -> dict[str, bytes]:
        """The blob of each file that is staged and not committed."""
        return {path: new.id for path, (_, new) in self.changes(self.commit("HEAD"), None).items() if new}

    def checked_out(self, path: str, id: bytes) -> bytes | None:
        """The blob with the line endings, `ident` and encoding of its working file. None if a filter makes that."""
        if (self.run("check-attr", "-z", "filter", "--", path) or b"").split(b"\0")[2:3] not in _NO_FILTER:
            return None
        # The attributes may change meanwhile, so no filter is left with a program.
        programs = re.findall(rb"(filter\.[^\n\0]+\.(?:smudge|process))\n", self.run("config", "--list", "-z") or b"")
        settings = (word for key in programs for word in ("-c", f"{os.fsdecode(key)}="))
        return self.run(*settings, "cat-file", "--filters", f"--path={path}", id.hex())


def _blob(mode: str, id: str) -> Blob | None:
    return Blob(0o120777 if mode == "120000" else int(mode, 8), bytes.fromhex(id)) if int(mode) else None


def _id_lines(ids: Iterable[bytes]) -> bytes:
    return "".join(f"{id.hex()}\n" for id in ids).encode()


class GitIndex:
    """Git's index, which says which files the repository holds, so that a baseline need not copy them.

    An entry vouches for a file by its times, size and inode: no write, rename or `chmod` leaves those alone.
    """

    def __init__(self, git: Git, max_file_bytes: int, check: Callable[[], None]) -> None:
        self._git, self._max_file_bytes, self._check = git, max_file_bytes, check

    def blobs_of(self, stamps: Iterable[bytes]) -> list[bytes]:
        """The content id of each file, or nothing where git does not vouch for it."""
        blob, size = self.blobs.get, _VOUCHED.size
        return [blob(stamp[:size], b"") for stamp in stamps]

    def tracks(self, folder: str) -> bool:
        """Whether git tracks anything in a folder. It errs towards yes."""
        if self._shows_paths:
            return os.fsencode(f"{folder}/") in self._file[0]
        return self._git.run("ls-files", "--", f":(literal){folder}") != b""

    def close(self) -> None:
        """Forget what was read, which is large and goes stale."""
        for name in ("blobs", "_file", "_shows_paths"):
            self.__dict__.pop(name, None)

    @cached_property
    def blobs(self) -> dict[bytes, bytes]:
        """The content id of each file whose bytes are exactly its blob's."""
        data, written_ns = self._file
        try:
            blobs = self._parse(data, written_ns) if _version(data) in (2, 3, 4) else {}
        except (struct.error, ValueError, IndexError):  # it is damaged, or has SHA-256's longer ids
            return {}
        if len(blobs) <= FEW_FILES and sum(map(_size, blobs.values())) <= FEW_BYTES:
            return {}
        # With a bad checksum, an entry may name a blob that does not exist. `index.skipHash` leaves zeros.
        is_intact = data[-20:] in (bytes(20), sha1(memoryview(data)[:-20], usedforsecurity=False).digest())
        return self._unconverted(blobs, data) if is_intact else {}

    @cached_property
    def _file(self) -> tuple[bytes, int]:
        if (file := self._git.folder / "index").is_file():
            with suppress(OSError), file.open("rb") as stream:
                return stream.read(), os.fstat(stream.fileno()).st_mtime_ns
        return b"", 0

    @cached_property
    def _shows_paths(self) -> bool:
        """Whether the file spells out every path. Version 4 compresses them, and a split index holds only some."""
        return _version(self._file[0]) != 4 and not any(self._git.folder.glob("sharedindex.*"))

    def _parse(self, data: bytes, written_ns: int) -> dict[bytes, bytes]:
        """The content ids, by the stamps that vouch for them. This is the inner loop of a baseline."""
        blobs, offset, compressed, max_file_bytes = {}, 12, _version(data) == 4, self._max_file_bytes
        unpack, vouched, content = _ENTRY.unpack_from, _VOUCHED.pack, _CONTENT.pack
        for left in range(int.from_bytes(data[8:12]), 0, -256):
            self._check()
            time.sleep(0)  # lets go of the interpreter, which the model's stream may be waiting for
            for _ in range(min(left, 256)):
                ctime, ctime_ns, mtime, mtime_ns, inode, mode, size, blob, flags = unpack(data, offset)
                if flags < _LONG_NAME and not compressed:
                    offset += (flags + 70) & ~7  # 62 bytes, the name, and from 1 to 8 zeros
                else:
                    offset = _end_of_entry(data, offset, flags, compressed)
                # Git may have missed a change in the tick in which it wrote the index. It marks that later with size 0.
                changed = ctime * 1_000_000_000 + ctime_ns
                if changed < written_ns and 0 < size <= max_file_bytes and mode != _SUBMODULE:
                    blobs[vouched(changed, mtime * 1_000_000_000 + mtime_ns, size, inode)] = content(IN_GIT, blob, size)
        return blobs

    def _unconverted(self, blobs: dict[bytes, bytes], data: bytes) -> dict[bytes, bytes]:
        """Leave out the files that a filter or a conversion of line endings makes differ from their blobs."""
        if (config := self._git.run("config", "--list", "-z")) is None or re.search(_UNTRUSTED, config):
            return {}
        if not self._may_convert(config, data):
            return blobs
        filtered = self._git.run("ls-files", "--stage", "-z", "--", ".", _UNFILTERED)
        sizes = self._git.run("cat-file", "--batch-check=%(objectsize)", input=_id_lines(map(git_id, blobs.values())))
        if filtered is None or sizes is None:
            return {}
        barred = {bytes.fromhex(line.split()[1].decode()) for line in filtered.split(b"\0") if line}
        # Converting line endings only adds or only removes bytes, so an equal size shows that none was converted.
        return {
            key: blob
            for (key, blob), size in zip(blobs.items(), sizes.splitlines(), strict=True)
            if size == b"%d" % _size(blob) and git_id(blob) not in barred
        }

    def _may_convert(self, config: bytes, data: bytes) -> bool:
        if b"core.autocrlf" in config or b"core.attributesfile" in config or b".gitattributes" in data:
            return True
        personal = Path(users_git_folder(), "attributes")
        own = (self._git.folder / name for name in ("info/attributes", "commondir", "lfs"))
        signs = (self._git.workspace / ".gitattributes", *own, personal, Path("/etc/gitattributes"))
        return not self._shows_paths or any(map(os.path.exists, signs))


def git_id(content: bytes) -> bytes:
    return content[1:21]


def as_checked_out(blob: bytes, content: bytes) -> bytes | None:
    """The file's bytes, if the blob still gives them. It may have been added under settings that are now gone."""
    return next((form for form in (blob, blob.replace(b"\n", b"\r\n")) if len(form) == _size(content)), None)


def _end_of_entry(data: bytes, start: int, flags: int, compressed: bool) -> int:
    name = start + (64 if flags & _EXTENDED else 62)
    if compressed:  # it begins with a count of one or two bytes, whose last may be zero
        return data.index(0, name + 2 if data[name] > 127 else name + 1) + 1
    return start + ((data.index(0, name) - start + 8) & ~7)


def _size(content: bytes) -> int:
    return int.from_bytes(content[21:])


def _version(data: bytes) -> int:
    return int.from_bytes(data[4:8]) if data.startswith(b"DIRC") else 0
