"""What the user has sent in this workspace, across runs."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from treadle.base.config.folders import private_folder, write_private

KEPT = 1_000
LONGEST_SAVED = 10_000


class History:
    def __init__(self) -> None:
        self.entries: list[str] = []
        self._file: Path | None = None
        self._redact: Callable[[str], str] = str

    def open(self, file: Path, redact: Callable[[str], str], *, save: bool) -> None:
        """The file has one JSON string a line, so that several terminals can add to it at once."""
        saved: list[str] = []
        with suppress(OSError):
            lines = file.read_bytes().splitlines()
            for line in lines[-KEPT:]:
                with suppress(ValueError):
                    saved.append(msgspec.json.decode(line, type=str))
            if save and len(lines) > 2 * KEPT:
                write_private(file, msgspec.json.Encoder().encode_lines(saved))
        self.entries[:0] = saved
        self._file, self._redact = file if save else None, redact

    def add(self, text: str) -> None:
        if self.entries[-1:] != [text]:
            self.entries.append(text)

    def save(self, text: str) -> None:
        if self._file and len(text) <= LONGEST_SAVED:
            with suppress(OSError):  # a full disk must not stop the message
                private_folder(self._file.parent)
                with open(os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as stream:
                    stream.write(msgspec.json.encode(self._redact(text)) + b"\n")
