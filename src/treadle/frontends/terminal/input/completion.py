"""Completes `/command` and `@file` as they are typed."""

import os
import re
import threading
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

from treadle.frontends.terminal.input.menu import MOST_MATCHES, Menu, Option, fuzzy
from treadle.frontends.terminal.loop import Loop

MOST_FILES = 200_000


class Completion:
    def __init__(self, loop: Loop) -> None:
        self.folder = Path()
        self.list_commands: Callable[[], Sequence[Option[str]]] = tuple
        self.menu: Menu[str] = Menu()
        self.word = ""
        """What the chosen option would replace."""
        self._loop = loop
        self._commands: Sequence[Option[str]] = ()
        self._files: Sequence[str] = ()
        self._searching = threading.Lock()

    def update(self, before_caret: str) -> None:
        found = re.search(r"\A/[\w:.-]*\Z|(?<!\S)@\S*\Z", before_caret)
        word = found[0] if found else ""
        if word == self.word:
            return
        if word[:1] != self.word[:1]:  # each menu shows the commands or the files as they are now
            self._commands = self._files = ()
        self.word = word
        if word.startswith("@"):
            threading.Thread(target=self._search, args=(word,), name="file search", daemon=True).start()
        elif word:
            self._commands = self._commands or self.list_commands()
            self.menu = Menu(fuzzy(word[1:], self._commands, lambda option: option.value[1:]))
        else:
            self.close()

    def close(self) -> None:
        self.menu = Menu()

    def _search(self, word: str) -> None:
        """On a worker, so that a large tree cannot delay a key."""
        with self._searching:
            if word == self.word:
                files = self._files = self._files or _files_under(self.folder)
                found = fuzzy(word[1:], files, str)[:MOST_MATCHES]
                self._loop.post(lambda: self._offer(word, found))

    def _offer(self, word: str, paths: list[str]) -> None:
        if word == self.word:
            self.menu = Menu([Option(f'@"{path}"' if " " in path else f"@{path}", path) for path in paths])


def _files_under(folder: Path) -> list[str]:
    """Shortest first, so that those win a tie. A name that is not UTF-8 is left out, as no prompt can hold it."""
    from treadle import walk_files

    prefix = os.path.join(folder, "")
    paths = (path.removeprefix(prefix) for path in islice(walk_files(str(folder)), MOST_FILES))
    paths = (path for path in paths if path.isascii() or not re.search("[\udc80-\udcff]", path))
    return sorted(paths, key=lambda path: (path.count("/"), len(path), path))
