"""Git's index says which files the repository already holds, so that a baseline need not copy them."""

import os
import struct
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from treadle.checkpoints.git.repository import Git, lines_of
from treadle.checkpoints.storage.versions import IN_GIT
from treadle.sandbox.repositories import users_git_folder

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
_UNFILTERED = ":(exclude,attr:!filter !ident !working-tree-encoding)"


class Index:
    """An entry vouches for a file by its times, size and inode: no write, rename or `chmod` leaves those alone."""

    def __init__(self, git: Git, largest: int, check: Callable[[], None]) -> None:
        self._git = git
        self._largest = largest
        self._check = check

    def blobs_of(self, stamps: Iterable[bytes]) -> list[bytes]:
        """The content id of each file, or nothing where git does not vouch for it."""
        blob, size = self.blobs.get, _VOUCHED.size
        return [blob(stamp[:size], b"") for stamp in stamps]

    @property
    def files(self) -> int:
        """How many entries it has, by its header."""
        with suppress(OSError), (self._git.folder / "index").open("rb") as stream:
            return int.from_bytes(stream.read(12)[8:])
        return 0

    def tracks(self, folder: str) -> bool:
        """Errs towards yes."""
        if self._shows_paths:
            return os.fsencode(f"{folder}/") in self._file[0]
        return self._git.run("ls-files", "--", f":(literal){folder}") != b""

    def identity(self) -> str:
        """Differs once git has written the index again."""
        with suppress(OSError):
            status = os.stat(self._git.folder / "index")
            return f"{status.st_ino} {status.st_ctime_ns}"
        return ""

    def release(self) -> None:
        """What was read is large, and goes stale."""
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
        return self._unconverted(blobs, data) if _is_intact(data) else {}

    @cached_property
    def _file(self) -> tuple[bytes, int]:
        if (file := self._git.folder / "index").is_file():
            with suppress(OSError), file.open("rb") as stream:
                return stream.read(), os.fstat(stream.fileno()).st_mtime_ns
        return b"", 0

    @cached_property
    def _shows_paths(self) -> bool:
        """Version 4 compresses them, and a split index keeps most of them in another file."""
        return _version(self._file[0]) != 4 and not any(self._git.folder.glob("sharedindex.*"))

    def _parse(self, data: bytes, written_ns: int) -> dict[bytes, bytes]:
        """This is the inner loop of a baseline."""
        blobs, offset, compressed, largest = {}, 12, _version(data) == 4, self._largest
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
                if changed < written_ns and 0 < size <= largest and mode != _SUBMODULE:
                    blobs[vouched(changed, mtime * 1_000_000_000 + mtime_ns, size, inode)] = content(IN_GIT, blob, size)
        return blobs

    def _unconverted(self, blobs: dict[bytes, bytes], data: bytes) -> dict[bytes, bytes]:
        """Leave out the files that a filter or a conversion of line endings makes differ from their blobs."""
        if (config := self._git.run("config", "--list", "-z")) is None or b"objectformat\nsha256" in config:
            return {}
        if not self._may_convert(config, data):
            return blobs
        filtered = self._git.run("ls-files", "--stage", "-z", "--", ".", _UNFILTERED)
        sizes = self._git.run("cat-file", "--batch-check=%(objectsize)", input=lines_of(git_ids(list(blobs.values()))))
        if filtered is None or sizes is None:
            return {}
        barred = {bytes.fromhex(line.split()[1].decode()) for line in filtered.split(b"\0") if line}
        # Converting line endings only adds or only removes bytes, so an equal size shows that none was converted.
        return {
            key: blob
            for (key, blob), size in zip(blobs.items(), sizes.splitlines(), strict=True)
            if size == b"%d" % _size(blob) and blob[1:21] not in barred
        }

    def _may_convert(self, config: bytes, data: bytes) -> bool:
        if b"core.autocrlf" in config or b"core.attributesfile" in config or b".gitattributes" in data:
            return True
        personal = Path(users_git_folder(), "attributes")
        folder = self._git.folder
        signs = (self._git.workspace / ".gitattributes", folder / "info/attributes", folder / "commondir", personal)
        return not self._shows_paths or any(map(os.path.exists, (*signs, Path("/etc/gitattributes"))))


def git_ids(contents: Sequence[bytes]) -> list[bytes]:
    return [content[1:21] for content in contents]


def as_checked_out(blob: bytes | None, content: bytes) -> bytes | None:
    """The file's bytes, if the blob still gives them. It may have been added under settings that are now gone."""
    forms = (blob, blob.replace(b"\n", b"\r\n")) if blob else ()
    return next((form for form in forms if len(form) == _size(content)), None)


def _end_of_entry(data: bytes, start: int, flags: int, compressed: bool) -> int:
    name = start + (64 if flags & _EXTENDED else 62)
    if compressed:  # it begins with a count of one or two bytes, whose last may be zero
        return data.index(0, name + 2 if data[name] > 127 else name + 1) + 1
    return start + ((data.index(0, name) - start + 8) & ~7)


def _size(content: bytes) -> int:
    return int.from_bytes(content[21:])


def _version(data: bytes) -> int:
    return int.from_bytes(data[4:8]) if data.startswith(b"DIRC") else 0


def _is_intact(data: bytes) -> bool:
    """A damaged entry would name a blob that does not exist. With `index.skipHash`, git writes zeros for the sum."""
    from hashlib import sha1

    return data[-20:] in (bytes(20), sha1(memoryview(data)[:-20], usedforsecurity=False).digest())
