"""What has arrived of a reply, before it is part of the history."""

from treadle.kernel.events import ReasoningDelta, TextDelta
from treadle.kernel.messages import Item, Reasoning, Text
from treadle.kernel.tool import Arguments


class Draft:
    """Gathers deltas into items."""

    def __init__(self) -> None:
        self._items: list[Item] = []
        self._kind: type[Text | Reasoning] = Text
        self._deltas: list[str] = []

    def extend(self, delta: TextDelta | ReasoningDelta) -> None:
        kind = Text if isinstance(delta, TextDelta) else Reasoning
        if kind is not self._kind:
            self._close_block()
            self._kind = kind
        self._deltas.append(delta.text)

    def add(self, item: Item) -> None:
        """A whole `Text` or `Reasoning` takes the place of the deltas that led up to it."""
        if isinstance(item, self._kind):
            self._deltas.clear()
        self._close_block()
        self._items.append(item)

    def take(self) -> tuple[Item, ...]:
        self._close_block()
        items, self._items = self._items, []
        # Providers reject blank text, unless it carries a signature.
        return tuple(item for item in items if not isinstance(item, Text) or item.native or item.text.strip())

    def _close_block(self) -> None:
        if self._deltas:
            self._items.append(self._kind("".join(self._deltas)))
            self._deltas.clear()


class PartialArguments:
    """The arguments of a call that is still streaming."""

    def __init__(self) -> None:
        self._json = bytearray()
        self._due = 0

    def extend(self, text: str) -> Arguments | None:
        """The arguments so far, each time they have grown by a sixteenth. That keeps the total work linear."""
        from jiter import from_json

        self._json += text.encode()
        if len(self._json) < self._due:
            return None
        self._due = len(self._json) * 17 // 16
        try:
            arguments = from_json(bytes(self._json), partial_mode="trailing-strings")
        except ValueError:
            return None
        return arguments if isinstance(arguments, dict) else None
