"""The record of the copy of the workspace that a thread works in. It lies in `<id>.copy/`, beside the journal."""

from pathlib import Path

import msgspec

from treadle.base.config.folders import write_private
from treadle.kernel.errors import ConfigError, JournalError
from treadle.kernel.state import Slot

SUFFIX, RECORD = ".copy", "copy.v1.json"
LANDED = Slot[list[str]]("landed", list[str], [], survives_undo=True)
"""The branch that a copy was landed on, and the commit that it began with or was last updated to, if any."""


class SavedCopy(msgspec.Struct, frozen=True):
    """Where a thread's copy is, and how many of its files differ from what it began with."""

    root: str
    cwd: str
    source: str
    """The workspace that it borrows git's objects from."""
    changed: int = 0

    def existing_root(self, journal: Path) -> Path:
        if not Path(self.root).is_dir():
            raise ConfigError(f"The thread's copy, {self.root}, is gone. Run: treadle discard {journal.stem}")
        return Path(self.root)

    def save(self, folder: Path) -> None:
        write_private(folder / RECORD, msgspec.json.encode(self))


def copy_of(journal: Path) -> SavedCopy | None:
    """The thread's copy, until that is landed or discarded."""
    try:
        return msgspec.json.decode((file := journal.with_suffix(SUFFIX) / RECORD).read_bytes(), type=SavedCopy)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise JournalError(f"{file} is damaged: {error}") from None
