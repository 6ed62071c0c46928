"""The points that a thread can go back to, and its state at each, both read from its journal."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import islice, takewhile

from msgspec import Struct
from msgspec.structs import replace

from treadle.checkpoints.values import Point, Where, name_of
from treadle.journal.conversation import locate, title_of
from treadle.kernel.errors import ConfigError
from treadle.kernel.messages import Message
from treadle.kernel.state import Added, Record, Slot, Snapshot, State, TurnBegan, apply

REWOUND = Slot[list[tuple[int, int, int]]]("rewound", list[tuple[int, int, int]], [])
"""Each stretch that was undone, as its first turn, the step in that, and its last turn."""
MAX_LABEL_CHARS = 200


class Mark(Struct):
    """Where a point is in the journal, and what its write windows are filed under."""

    point: Point
    record: int
    turn_id: str
    step_id: str | None
    """None for a whole turn."""
    live: bool = True
    """Whether it is still part of the conversation."""

    @property
    def position(self) -> tuple[int, int]:
        return self.point.turn, self.point.step


class Timeline:
    """A thread's turns and steps, each marked with whether an undo took it back."""

    def __init__(self, records: Callable[[], Iterator[Record]], now: State) -> None:
        self._records = records
        self._now = now
        self.marks = _marks(records())
        stretches = REWOUND.get(now)
        for mark in self.marks:
            mark.live = not any((turn, step) <= mark.position < (last + 1, 0) for turn, step, last in stretches)

    def find(self, where: Where) -> Mark:
        name = name_of(where)
        if found := next((mark for mark in self.marks if mark.point.name == name), None):
            return found
        raise ConfigError(f"This thread has no turn or step `{name}`. `treadle undo --list` shows them.")

    def rewound_to(self, mark: Mark) -> State:
        state = reduce(apply, islice(self._records(), mark.record), State())
        stretches = [*REWOUND.get(state), (*mark.position, self._now.turns)]
        if state.turn_id:
            state = replace(state, turn_id=None, last_stop="cancelled", running=frozenset(), open_prompts=())
        return self._keeping_the_lasting(replace(state, slots=state.slots | {REWOUND.key: [*map(list, stretches)]}))

    def before_snapshot(self, undo_id: str) -> State:
        earlier = takewhile(lambda record: not _is_snapshot(record, undo_id), self._records())
        return self._keeping_the_lasting(reduce(apply, earlier, State()))

    def has_snapshot(self, undo_id: str) -> bool:
        return any(_is_snapshot(record, undo_id) for record in self._records())

    def _keeping_the_lasting(self, state: State) -> State:
        """The state with what a rewind leaves alone: what was spent stays spent, and no turn's number recurs."""
        now = self._now
        slots = state.slots | {key: now.slots[key] for key in now.lasting}
        return replace(
            state,
            turns=now.turns,
            steps=now.steps,
            requests=now.requests,
            usage=now.usage,
            slots=slots,
            lasting=now.lasting,
        )


def _is_snapshot(record: Record, undo_id: str) -> bool:
    return isinstance(record, Snapshot) and record.undo == undo_id


def _marks(records: Iterable[Record]) -> list[Mark]:
    marks: list[Mark] = []
    turn = None
    for index, (record, number, step, _) in enumerate(locate(records)):
        match record:
            case TurnBegan(kind="compaction"):
                turn = None
            case TurnBegan():
                marks.append(turn := Mark(Point(number, 0, "", record.at), index, record.turn_id, None))
            case Added(message=message) if turn and message.role == "assistant":
                if marks[-1].point.step != step:
                    marks.append(Mark(Point(number, step, "", record.at), index, turn.turn_id, message.id))
                _add_label(marks[-1], message)
            case Added(message=message) if turn and marks[-1] is turn and message.role == "user":
                if message.kind == "said":  # the user's words, rather than a note that came before them
                    turn.point = replace(turn.point, label=message.text)
                elif not turn.point.label:
                    _add_label(turn, message)
    return marks


def _add_label(mark: Mark, message: Message) -> None:
    parts = (mark.point.label, *([*map(title_of, message.calls)] or [message.text]))
    mark.point = replace(mark.point, label="; ".join(filter(None, parts))[:MAX_LABEL_CHARS])
