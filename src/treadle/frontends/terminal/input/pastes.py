"""A large paste stands in the message as a short label, until the message is sent."""

import re

from treadle.frontends.terminal.device.style import counted

MOST_LINES, MOST_CHARACTERS = 10, 1_000
LABEL = r"\[Paste #\d+, [\d,]+ \w+\]"


class Pastes:
    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def collapse(self, text: str) -> str:
        lines = len(text.splitlines())
        if lines <= MOST_LINES and len(text) <= MOST_CHARACTERS:
            return text
        size = counted(lines, "line") if lines > 1 else counted(len(text), "character")
        label = f"[Paste #{len(self._texts) + 1}, {size}]"
        self._texts[label] = text
        return label

    def expand(self, message: str) -> str:
        return re.sub(LABEL, lambda label: self._texts.get(label[0], label[0]), message)

    def label_ending(self, text: str) -> str:
        return next((label for label in self._texts if text.endswith(label)), "")
