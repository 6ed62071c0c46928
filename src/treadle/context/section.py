"""Text that the model must always have, though it can change while a thread runs."""

import zlib

from treadle.kernel.state import Slot
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature


class PromptSection(Feature):
    """A part of the system prompt. It enters that when an epoch begins, so it survives compaction word for word.

    A change during an epoch is appended as a note, which keeps the provider's cache warm.
    """

    told: Slot[dict[str, int]]
    """A digest of each section as the model was last told it. A subclass makes its own with `told_slot`."""

    def sections(self) -> dict[str, str]:
        """The text as it is now, by heading."""
        raise NotImplementedError

    def fitted(self, sections: dict[str, str]) -> dict[str, str]:
        """The sections, cut to a budget."""
        return sections

    def instructions(self) -> str:
        sections = self._redacted()
        self._mark_told(sections)
        return "\n\n".join(f"# {heading}\n{text}" for heading, text in self.fitted(sections).items())

    def before_turn(self, turn: Turn) -> None:
        self.announce(turn)

    def announce(self, turn: Turn) -> None:
        """Tell the model what has changed since it was last told."""
        if not turn.engine.state.epoch:
            return
        sections, told = self._redacted(), self.thread.get(self.told)
        for heading, text in self.fitted(sections).items():
            if told.get(heading) != _digest(sections[heading]):
                turn.note(f"# {heading}{' (replaces the earlier text)' if heading in told else ''}\n{text}")
        for heading in sorted(told.keys() - sections.keys()):
            turn.note(f"# {heading}\nThis was removed, and no longer applies.")
        self._mark_told(sections)

    def _redacted(self) -> dict[str, str]:
        """The sections, redacted before any cut, which could leave half a secret that no pattern knows."""
        return {heading: self.thread.redact(text) for heading, text in self.sections().items() if text}

    def _mark_told(self, sections: dict[str, str]) -> None:
        self.thread.set(self.told, {heading: _digest(text) for heading, text in sections.items()})


def told_slot(name: str) -> Slot[dict[str, int]]:
    return Slot(f"told.{name}", dict[str, int], {})


def _digest(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
