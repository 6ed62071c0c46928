"""Text that the model must always have, though it can change while a thread runs."""

import zlib

from treadle.kernel.turn import Turn
from treadle.runtime.thread import Feature, ThreadContext


class PromptSection(Feature):
    """It enters the system prompt when an epoch begins, so it survives compaction word for word.

    A change during an epoch is appended as a note, which keeps the provider's cache warm.
    """

    def __init__(self, scope: ThreadContext) -> None:
        super().__init__(scope)
        self._fact = f"told.{type(self).__name__.lower()}"
        self._warnings: set[str] = set()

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
        sections, told = self._redacted(), turn.engine.state.facts.get(self._fact, {})
        for heading, text in self.fitted(sections).items():
            if told.get(heading) != _digest(sections[heading]):
                turn.note(f"# {heading}{' (replaces the earlier text)' if heading in told else ''}\n{text}")
        for heading in sorted(told.keys() - sections.keys()):
            turn.note(f"# {heading}\nThis was removed, and no longer applies.")
        self._mark_told(sections)

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            self.scope.warn(message)

    def _redacted(self) -> dict[str, str]:
        """Before any cut, which could leave half a secret that no pattern knows."""
        return {heading: self.scope.redact(text) for heading, text in self.sections().items() if text}

    def _mark_told(self, sections: dict[str, str]) -> None:
        digests = {heading: _digest(text) for heading, text in sections.items()}
        if digests != self.scope.engine.state.facts.get(self._fact, {}):
            self.scope.engine.remember(self._fact, digests)


def _digest(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
