"""A thread's file: a header, then one JSON record a line. It only grows, and has one writer at a time."""

import errno
import fcntl
import mmap
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import reduce
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from treadle.base.config.folders import private_folder
from treadle.base.descriptors import sync
from treadle.kernel.errors import JournalError, ThreadBusy
from treadle.kernel.messages import Message, ToolResult
from treadle.kernel.state import Added, Record, Snapshot, State, StateSet, apply

VERSION = 2
MAX_HEADER_BYTES = 1 << 16
SNAPSHOT_LINE = b'\n{"type":"snapshot"'
LOCK_OUTLIVES_OWNER = 1.0
"""Seconds. A child that a killed writer was just starting shares its lock, until it has become its own program."""

LASTING_IN_FORMAT_1 = frozenset(("settings", "pins", "last_job", "checkpoints"))
MALFORMED_IN_FORMAT_1 = "Not run: the arguments are not one JSON object"

Report = Callable[[str], object]
_encode = msgspec.json.Encoder().encode


class Header(msgspec.Struct, frozen=True, tag="thread"):
    """A journal's first line."""

    id: str
    cwd: str
    face: str
    """What started the thread: `terminal`, `exec`, `start`, `acp`, `library`, `batch`, `import` or `agent`."""
    parent: str | None = None
    """The thread that this one is a sub-agent of."""
    created: float = msgspec.field(default_factory=time.time)
    version: int = VERSION


class _Versioned(msgspec.Struct):
    version: int


class FileJournal:
    """A journal's writer. Its lock belongs to the open file, so the system releases it however the process ends."""

    def __init__(self, path: Path, header: Header | None = None, report: Report = lambda _: None) -> None:
        """Create the journal if `header` is given, and otherwise open it."""
        self.path = path
        try:
            private_folder(path.parent)
            self._file = os.open(path, os.O_RDWR | os.O_APPEND | (os.O_CREAT | os.O_EXCL if header else 0), 0o600)
        except OSError as error:
            raise _failure(path, error) from None
        try:
            self._lock()
            self._size = os.fstat(self._file).st_size
            if header:
                self._write(_encode(header) + b"\n", durable=False)
            elif not self._size or os.pread(self._file, 1, self._size - 1) != b"\n":
                self._mend(report)
            self._version_is_old = not header and (found := read_header(path)) and found.version < VERSION
        except BaseException:
            self.close()
            if header:  # or it would pass for the latest thread
                path.unlink(missing_ok=True)
            raise
        self._entry_synced = not header

    def append(self, record: Record, *, durable: bool = False) -> None:
        try:
            line = _encode(record) + b"\n"
        except (UnicodeEncodeError, TypeError) as error:
            raise JournalError(f"A record cannot be stored as JSON: {error}") from None
        if self._version_is_old:
            self._raise_version()
        self._write(line, durable=durable)

    def records(self) -> Iterator[Record]:
        return read_records(self.path)

    def reopen(self) -> None:
        try:
            self._file = os.open(self.path, os.O_RDWR | os.O_APPEND)
        except OSError as error:
            raise _failure(self.path, error) from None
        with suppress(ThreadBusy):
            self._lock()
            if os.fstat(self._file).st_size == self._size:
                return
        self.close()
        raise JournalError(f"Thread {self.path.stem} was opened elsewhere while it was idle here. Resume it again.")

    def close(self) -> None:
        file, self._file = self._file, -1
        if file >= 0:
            fcntl.flock(file, fcntl.LOCK_UN)  # a child that another worker is starting still shares the open file
            os.close(file)

    def _raise_version(self) -> None:
        """Change one digit of the header, so that an older Treadle refuses the thread rather than drop its terms."""
        try:
            with self.path.open("r+b") as stream:
                stream.seek(stream.readline().rindex(b'"version":1') + len(b'"version":'))
                stream.write(b"%d" % VERSION)
        except ValueError:
            pass  # someone has respelt the header
        except OSError as error:
            raise _failure(self.path, error) from None
        self._version_is_old = False

    def _mend(self, report: Report) -> None:
        """The last writer died within a line. A torn record never took effect, so it goes, and is reported once."""
        with mapped(self.path) as data:
            start = data.rfind(b"\n") + 1
        if start and not any(read_records(self.path, report, start)):
            os.ftruncate(self._file, start)
            self._size = start
        else:
            self._write(b"\n", durable=False)

    def _write(self, line: bytes, *, durable: bool) -> None:
        try:
            written = 0
            while written < len(line):
                written += os.write(self._file, memoryview(line)[written:])
            if durable:
                sync(self._file)
                self._sync_entry()
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._file, self._size)
            raise _failure(self.path, error) from None
        self._size += len(line)

    def _sync_entry(self) -> None:
        """A new file survives a power cut only once its folder is synced too."""
        if not self._entry_synced:
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                sync(folder)
            finally:
                os.close(folder)
            self._entry_synced = True

    def _lock(self) -> None:
        deadline = time.monotonic() + LOCK_OUTLIVES_OWNER
        while not _locked(self._file):
            owner = _owner(self._file)
            # Only on Linux is there an owner to ask about.
            if not owner or os.path.exists(f"/proc/{owner}") or time.monotonic() >= deadline:
                raise ThreadBusy(
                    f"Thread {self.path.stem} is open in {f'process {owner}' if owner else 'another process'}. "
                    f"`treadle attach {self.path.stem}` joins it, `treadle stop` ends its work, "
                    "and `treadle threads fork` copies it."
                )
            time.sleep(0.005)  # `flock` cannot wait for a limited time
        # The lock itself cannot say who holds it, so the holder signs the file. Not every file system can.
        with suppress(OSError, AttributeError):
            os.setxattr(self._file, "user.treadle.owner", b"%d" % os.getpid())


class MemoryJournal:
    """The journal of an ephemeral thread."""

    path = None

    def __init__(self) -> None:
        self._records: list[Record] = []

    def append(self, record: Record, *, durable: bool = False) -> None:
        self._records.append(record)

    def records(self) -> Iterator[Record]:
        return iter(self._records.copy())

    def close(self) -> None:
        pass

    reopen = close


def read_header(path: Path) -> Header | None:
    """The header, or None if it is damaged, which costs the thread nothing else."""
    with _open(path) as stream:
        line = stream.readline(MAX_HEADER_BYTES)
    try:
        if (version := msgspec.json.decode(line, type=_Versioned).version) > VERSION:
            raise JournalError(f"{path} has format {version}, from a newer Treadle. Upgrade to open it.")
        return msgspec.json.decode(line, type=Header)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def read_records(
    path: Path, report: Report = lambda _: None, start: int | None = None, end: int | None = None
) -> Iterator[Record]:
    """Every record after the header, or those between two bytes. A damaged one is reported and skipped."""
    decode = msgspec.json.Decoder(Record).decode
    with _open(path) as stream:
        offset = len(stream.readline()) if start is None else stream.seek(start)
        for line in stream:
            if end is not None and offset >= end:
                return
            try:
                yield _from_format_1(decode(line))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                if line.strip():
                    report(f"Skipped a damaged record at byte {offset} of {path}.")
            offset += len(line)


def read_state(path: Path, report: Report = lambda _: None) -> State:
    """Fold from the last sound snapshot, so that time and memory follow the live context, not the file."""
    with mapped(path) as data:
        at = len(data)
        while (at := data.rfind(SNAPSHOT_LINE, 0, at)) >= 0:
            records = read_records(path, report, at + 1)
            if isinstance(first := next(records, None), Snapshot):
                return reduce(apply, records, first.state)
    return reduce(apply, read_records(path, report), State())


def _from_format_1(record: Record) -> Record:
    """The record with what format 1 left to be guessed. A thread that has gone on since holds both formats."""
    match record:
        case StateSet(key=key) if key in LASTING_IN_FORMAT_1:
            return replace(record, lasting=True)
        case Snapshot(state=state):
            reason, _, undo = record.reason.partition(" ")
            state = replace(state, lasting=state.lasting | LASTING_IN_FORMAT_1.intersection(state.slots))
            return replace(record, reason=reason, state=state, undo=undo or record.undo)
        case Added(message=Message(items=(ToolResult(ran=False) as result,))):
            if result.output.startswith(MALFORMED_IN_FORMAT_1):
                return replace(record, message=replace(record.message, items=(replace(result, malformed=True),)))
    return record


@contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap | bytes]:
    with _open(path) as stream:
        size = os.fstat(stream.fileno()).st_size
        with mmap.mmap(stream.fileno(), size, access=mmap.ACCESS_READ) if size else nullcontext(b"") as data:
            yield data


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb", buffering=1 << 16)
    except OSError as error:
        raise JournalError(f"Cannot read {path}: {error.strerror}.") from None


def _locked(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _owner(file: int) -> int | None:
    try:
        return int(os.getxattr(file, "user.treadle.owner"))
    except (OSError, AttributeError, ValueError):
        return None


def _failure(path: Path, error: OSError) -> JournalError:
    remedy = " The disk is full: free some space, then continue." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    return JournalError(f"Cannot write the journal {path}: {error.strerror}.{remedy}")
