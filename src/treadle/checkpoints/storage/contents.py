"""What files held, stored once under a hash of it."""

import fcntl
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from treadle.checkpoints.nofollow import Folder
from treadle.checkpoints.storage.database import Database
from treadle.checkpoints.storage.stamps import Status
from treadle.checkpoints.storage.versions import CHUNKED, COPY, FOLDER, ID_SIZE, LINKED, UNSAVED, Version, pieces

MB = 1_000_000
CHUNK = 1 << 20
EMPTY = COPY + sha256(b"").digest()
_ROW = 100
"""About what a blob takes in the database besides its bytes."""
_SAMPLE = 1 << 16
_FICLONE = 0x40049409


class Contents:
    def __init__(self, database: Database, largest: int, check: Callable[[], None]) -> None:
        """`check` raises once the work is no longer wanted."""
        self._database = database
        self._check = check
        self.largest = largest
        self.room = 0
        """How many more bytes of files may be copied."""

    def save(self, folder: Folder, name: str, status: Status, reserve: int) -> bytes:
        """Keep a file, link or folder as well as the limits allow, leaving `reserve` bytes of room. Returns its id."""
        if stat.S_ISDIR(status.mode):
            return FOLDER
        try:
            if stat.S_ISLNK(status.mode):
                return self.put(os.readlink(os.fsencode(name), dir_fd=folder.open()))
            # It may have become a link or a pipe since it was listed.
            file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder.open())
        except OSError:
            return _unsaved(status)
        try:
            if status.size <= min(self.largest, self.room - reserve):
                return self._copy(file) or _unsaved(status)
            if status.size > min(self.largest, CHUNK):
                return self._link(file, folder.open(), name)
        except OSError:
            pass
        finally:
            os.close(file)
        return _unsaved(status)

    def put(self, data: bytes) -> bytes:
        return self._joined([self._put(COPY, piece) for piece in pieces(data, CHUNK)])

    def chunks(self, content: bytes) -> Iterator[bytes]:
        return map(self._get, self.parts(content))

    def parts(self, content: bytes) -> list[bytes]:
        return pieces(self._get(content), ID_SIZE) if content.startswith(CHUNKED) else [content]

    def read(self, content: bytes) -> bytes:
        return b"".join(self.chunks(content))

    def text(self, version: Version) -> bytes | None:
        """None unless it is a copy of text that is short enough to compare line by line."""
        if version.copied and not version.is_folder and len(self.parts(version.content)) <= 4:
            data = self.read(version.content)
            return None if b"\0" in data else data
        return None

    def link_of(self, content: bytes) -> Path | None:
        """The link that holds a large file, unless the file was since changed in place."""
        if content.startswith(LINKED):
            link = self._link_path(content)
            with suppress(OSError), link.open("rb") as stream:
                return link if _fingerprint(stream.fileno()) == content else None
        return None

    def can_restore(self, version: Version) -> bool:
        return version.copied or bool(self.link_of(version.content))

    def _copy(self, file: int) -> bytes | None:
        parts = []
        with open(file, "rb", closefd=False) as stream:
            while piece := stream.read(CHUNK):
                self._check()
                parts.append(self._put(COPY, piece))
                if stream.tell() > self.largest:
                    return None
        return self._joined(parts)

    def _joined(self, parts: list[bytes]) -> bytes:
        return parts[0] if len(parts) == 1 else self._put(CHUNKED if parts else COPY, b"".join(parts))

    def _put(self, tag: bytes, data: bytes) -> bytes:
        content = tag + sha256(data).digest()
        if self._database.run("INSERT OR IGNORE INTO blobs VALUES (?, ?)", (content, data)).rowcount:
            self.room -= len(data) + _ROW
        return content

    def _get(self, content: bytes) -> bytes:
        data: bytes = self._database.value("SELECT data FROM blobs WHERE id = ?", content)
        return data

    def _link(self, file: int, folder: int, name: str) -> bytes:
        if not self.link_of(content := _fingerprint(file)):
            link = self._link_path(content)
            link.unlink(missing_ok=True)
            if not _reflink(file, link):
                os.link(name, link, src_dir_fd=folder, follow_symlinks=False)
        return content

    def _link_path(self, content: bytes) -> Path:
        return self._database.place("large") / content.hex()


def _reflink(file: int, link: Path) -> bool:
    """A copy that shares the original's blocks, on the file systems that have them."""
    if sys.platform != "linux":
        return False
    link.touch(0o600)
    try:
        with link.open("wb") as clone:
            fcntl.ioctl(clone, _FICLONE, file)
    except OSError:
        link.unlink()
        return False
    status = os.fstat(file)
    os.utime(link, ns=(status.st_atime_ns, status.st_mtime_ns))
    return True


def _fingerprint(file: int) -> bytes:
    status = os.fstat(file)
    ends = os.pread(file, _SAMPLE, 0) + os.pread(file, _SAMPLE, max(0, status.st_size - _SAMPLE))
    return LINKED + sha256(b"%d %d " % (status.st_size, status.st_mtime_ns) + ends).digest()


def _unsaved(status: Status) -> bytes:
    return UNSAVED + sha256(b"%d %d %d" % (status.inode, status.size, status.mtime_ns)).digest()
