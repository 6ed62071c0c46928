"""The message being written: an editor with history, completion and collapsed pastes."""

import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from treadle import Image
from treadle.base.config.folders import private_folder, write_private
from treadle.frontends.commands import Option
from treadle.frontends.phrases import counted
from treadle.frontends.terminal.input.dialogs import MAX_MATCHES, STEPS, Menu, fuzzy
from treadle.frontends.terminal.input.editor import Editor
from treadle.frontends.terminal.loop import Loop
from treadle.frontends.terminal.screen import Key, Panel, message_box
from treadle.workspace.finder import walk_files

MAX_HISTORY_ENTRIES = 1_000
MAX_SAVED_CHARS = 10_000
MAX_PASTE_LINES, MAX_PASTE_CHARS = 10, 1_000
LABEL = r"\[Paste #\d+, [\d,]+ \w+\]"
MAX_FILES = 200_000


def is_command(typed: str) -> bool:
    return bool(re.fullmatch(r"(?s)!.*|/[\w:-]+(?:\s.*)?", typed))


class InputHistory:
    """The messages that the user has sent in this workspace, across runs."""

    def __init__(self) -> None:
        self.entries: list[str] = []
        self._file: Path | None = None

    def open(self, file: Path, *, save: bool) -> None:
        """Load the file, which has one JSON string a line so that several terminals can add to it at once."""
        saved: list[str] = []
        with suppress(OSError):
            lines = file.read_bytes().splitlines()
            for line in lines[-MAX_HISTORY_ENTRIES:]:
                with suppress(ValueError):
                    saved.append(msgspec.json.decode(line, type=str))
            if save and len(lines) > 2 * MAX_HISTORY_ENTRIES:
                write_private(file, msgspec.json.Encoder().encode_lines(saved))
        self.entries[:0] = saved
        self._file = file if save else None

    def add(self, text: str) -> None:
        if self.entries[-1:] != [text]:
            self.entries.append(text)

    def save(self, text: str, redact: Callable[[str], str]) -> None:
        if self._file and len(text) <= MAX_SAVED_CHARS:
            with suppress(OSError):  # a full disk must not stop the message
                private_folder(self._file.parent)
                with open(os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as stream:
                    stream.write(msgspec.json.encode(redact(text)) + b"\n")


class Pastes:
    """Images and large pastes, each of which stands in the message as a short label until that is sent."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._images: dict[str, Image] = {}

    def collapse(self, text: str, *, always: bool = False) -> str:
        lines = len(text.splitlines())
        if lines <= MAX_PASTE_LINES and len(text) <= MAX_PASTE_CHARS and not always:
            return text
        size = counted(lines, "line") if lines > 1 else counted(len(text), "character")
        label = f"[Paste #{len(self._texts) + 1}, {size}]"
        self._texts[label] = text
        return label

    def expand(self, message: str) -> str:
        return re.sub(LABEL, lambda label: self._texts.get(label[0], label[0]), message)

    def add_image(self, image: Image) -> str:
        known = (label for label, other in self._images.items() if other == image)
        self._images[label := next(known, f"[Image #{len(self._images) + 1}]")] = image
        return label

    def images_in(self, message: str) -> list[Image]:
        return [image for label, image in self._images.items() if label in message]

    def label_ending(self, text: str) -> str:
        return next((label for label in (*self._texts, *self._images) if text.endswith(label)), "")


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
            self.menu = Menu()

    def _search(self, word: str) -> None:
        """Find the matching files, on a worker so that a large tree cannot delay a key."""
        with self._searching:
            if word == self.word:
                files = self._files = self._files or _files_under(self.folder)
                found = fuzzy(word[1:], files, str)[:MAX_MATCHES]
                menu = Menu([Option(f'@"{path}"' if " " in path else f"@{path}", path) for path in found])
                self._loop.post(lambda: setattr(self, "menu", menu if word == self.word else self.menu))


def _files_under(folder: Path) -> list[str]:
    """The files, shortest first, so those win a tie. A name that is not UTF-8 is left out: no prompt can hold it."""
    prefix = os.path.join(folder, "")
    paths = (path.removeprefix(prefix) for path in islice(walk_files(str(folder)), MAX_FILES))
    paths = (path for path in paths if path.isascii() or not re.search("[\udc80-\udcff]", path))
    return sorted(paths, key=lambda path: (path.count("/"), len(path), path))


class Composer:
    def __init__(self, completion: Completion) -> None:
        self.completion = completion
        self.history = InputHistory()
        self.pastes = Pastes()
        self._editor = Editor()
        self._back = 0
        """How many entries back in the history the text is from."""
        self._draft = ""

    @property
    def text(self) -> str:
        return self._editor.text

    @text.setter
    def text(self, text: str) -> None:
        self._editor.text, self._back = text, 0
        self.completion.update("")

    def take(self) -> str:
        text, self.text = self.text, ""
        self.history.add(text)
        return text

    def add_comment(self, words: str, quoted: str) -> None:
        self.text = "\n".join(filter(None, (self.text, f"{words} {self.pastes.collapse(quoted, always=True)}")))

    def complete(self, key: Key) -> bool:
        """Let the open menu act on the key, and say whether that is all the key does."""
        completion = self.completion
        if not (option := completion.menu.chosen):
            return False
        if key.name in ("tab", "enter"):
            self._editor.insert(f"{option.value} ", replacing=len(completion.word))
            completion.update("")
            return key.name == "tab" or option.value.startswith("@")  # Enter also runs a command
        if key.name == "escape":
            completion.menu = Menu()
            return True
        return completion.menu.move(key)

    def press(self, key: Key) -> None:
        editor = self._editor
        if step := STEPS.get(key.name):
            if not editor.change_row(step):
                self._recall(self._back - step)
                return
        elif key.name == "paste":
            editor.insert(self.pastes.collapse(key.text))
        elif key.name in ("newline", "enter"):
            editor.insert("\n", replacing=int(key.name == "enter"))  # Enter comes here only after a backslash
        elif key.name == "backspace" and (label := self.pastes.label_ending(editor.before)):
            editor.insert("", replacing=len(label))
        else:
            editor.press(key)
        self.completion.update(editor.before)

    @property
    def continues(self) -> bool:
        """Whether Enter should start a new line, as it does after a backslash."""
        return self._editor.before.endswith("\\")

    def panel(self, columns: int, max_rows: int, placeholder: str) -> Panel:
        return message_box(self._editor.panel(columns - 3, max_rows), placeholder)

    def _recall(self, back: int) -> None:
        if 0 <= back <= len(self.history.entries):
            self._draft = self._draft if self._back else self.text
            self.text = self.history.entries[-back] if back else self._draft
            self._back = back
