"""The stored picture of the workspace: one listing for each folder."""

import os
from collections.abc import Iterable, Iterator
from typing import Self

from msgspec import Struct

from treadle.checkpoints.nofollow import joined
from treadle.checkpoints.storage.database import Database
from treadle.checkpoints.storage.stamps import STAMP_SIZE
from treadle.checkpoints.storage.versions import ID_SIZE, IN_GIT, Entry, Version, pieces


class Listing(Struct, frozen=True):
    """In columns and in order of name, so that telling an unchanged folder takes two comparisons."""

    whole: bool = False
    """False in a folder that is left out, where it holds only the paths that calls have named."""
    names: bytes = b""
    stamps: bytes = b""
    contents: bytes = b""

    @classmethod
    def of(cls, entries: dict[str, Entry], *, whole: bool) -> Self:
        names = sorted(entries)
        ordered = [entries[name] for name in names]
        return cls(whole, encoded(names), b"".join([e.stamp for e in ordered]), b"".join([e.content for e in ordered]))

    def is_of(self, stamps: dict[str, bytes]) -> bool:
        return self.whole and self.stamps == b"".join(stamps.values()) and self.names == encoded(stamps)

    def entries(self) -> dict[str, Entry]:
        entries = map(Entry, pieces(self.stamps, STAMP_SIZE), pieces(self.contents, ID_SIZE))
        return dict(zip(os.fsdecode(self.names).split("\0"), entries, strict=False))


def encoded(names: Iterable[str]) -> bytes:
    return os.fsencode("\0".join(names))


class TreeSnapshot:
    def __init__(self, database: Database) -> None:
        self._run = database.run

    def listing(self, folder: str) -> Listing | None:
        query = "SELECT whole, names, stamps, contents FROM folders WHERE path = ?"
        row = self._run(query, (os.fsencode(folder),)).fetchone()
        return Listing(*row) if row else None

    def covers(self, folder: str) -> bool:
        return bool((listing := self.listing(folder)) and listing.whole)

    def relies_on_git(self) -> bool:
        return any(IN_GIT in contents[::ID_SIZE] for (contents,) in self._run("SELECT contents FROM folders"))

    def entries(self, folder: str) -> dict[str, Entry]:
        return (self.listing(folder) or Listing()).entries()

    def lookup(self, paths: Iterable[str]) -> dict[str, Entry]:
        """The entries of those that exist."""
        found: dict[str, Entry] = {}
        for folder, names in by_folder(paths).items():
            entries = self.entries(folder)
            found |= {joined(folder, name): entries[name] for name in names if name in entries}
        return found

    def left_out_below(self, top: str) -> Iterator[str]:
        """The folders in one, at any depth, of which nothing is known."""
        return (path for path, version in self.below(top) if version.is_folder and not self.listing(path))

    def below(self, top: str) -> Iterator[tuple[str, Version]]:
        """Everything in a folder, at any depth."""
        pending = [top]
        while pending:
            folder = pending.pop()
            for name, entry in self.entries(folder).items():
                yield joined(folder, name), (version := entry.version)
                if version.is_folder:
                    pending.append(joined(folder, name))

    def keep(self, folder: str, listing: Listing) -> None:
        row = (os.fsencode(folder), listing.whole, listing.names, listing.stamps, listing.contents)
        self._run("REPLACE INTO folders VALUES (?, ?, ?, ?, ?)", row)

    def forget(self, folder: str) -> None:
        path = os.fsencode(folder)
        self._run("DELETE FROM folders WHERE path = ? OR (path > ? AND path < ?)", (path, path + b"/", path + b"0"))


def by_folder(paths: Iterable[str]) -> dict[str, set[str]]:
    """A folder comes before those in it."""
    names: dict[str, set[str]] = {}
    for folder, _, name in (path.rpartition("/") for path in paths):
        names.setdefault(folder, set()).add(name)
    return dict(sorted(names.items()))
