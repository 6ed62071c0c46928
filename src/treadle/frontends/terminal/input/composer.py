"""The message being written: an editor with history, completion and collapsed pastes."""

from treadle.frontends.terminal.device.keys import Key
from treadle.frontends.terminal.device.screen import Panel
from treadle.frontends.terminal.input.completion import Completion
from treadle.frontends.terminal.input.editor import Editor
from treadle.frontends.terminal.input.field import message_box
from treadle.frontends.terminal.input.history import History
from treadle.frontends.terminal.input.pastes import Pastes

ROW_STEPS = {"up": -1, "c-p": -1, "down": 1, "c-n": 1}


class Composer:
    def __init__(self, completion: Completion) -> None:
        self.completion = completion
        self.history = History()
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

    def restore(self, text: str) -> None:
        """Give back a message that was not sent, ahead of whatever has been typed since."""
        self.text = "\n".join(filter(None, (text, self.text)))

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
            completion.close()
            return True
        return completion.menu.move(key)

    def press(self, key: Key) -> None:
        editor = self._editor
        if step := ROW_STEPS.get(key.name):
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

    def panel(self, columns: int, most_rows: int, placeholder: str) -> Panel:
        return message_box(self._editor.panel(columns - 3, most_rows), placeholder)

    def _recall(self, back: int) -> None:
        if 0 <= back <= len(self.history.entries):
            self._draft = self._draft if self._back else self.text
            self.text = self.history.entries[-back] if back else self._draft
            self._back = back
