"""Adds up what saved threads have used."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from treadle.journal.file import read_header, read_records
from treadle.journal.listing import ThreadInfo
from treadle.journal.threads import Threads
from treadle.kernel.messages import ToolCall, Usage
from treadle.kernel.state import Added, UsageRecorded

NO_TOOL = "(answers)"


class Tally(Struct):
    requests: int = 0
    usage: Usage = Usage()
    unpriced: int = 0
    """Requests of unknown cost, which `usage.cost` leaves out."""

    def add(self, usage: Usage) -> None:
        self.requests += 1
        self.usage += usage
        self.unpriced += usage.cost is None


class Spending(Struct):
    """Three views of one total. A request counts for the first tool that its reply called."""

    total: Tally
    threads: dict[str, Tally]
    models: dict[str, Tally]
    tools: dict[str, Tally]

    @classmethod
    def of(cls, saved: Threads, chosen: Iterable[ThreadInfo], since: float = 0) -> "Spending":
        """A thread's figures include its sub-agents'. What a fork copied counts only for the original."""
        spending = cls(Tally(), defaultdict(Tally), defaultdict(Tally), defaultdict(Tally))
        for thread in chosen:
            header = read_header(path := saved.path(thread.id))
            for spent, tool in _requests(path):
                if spent.at >= max(since, header.created if header else 0):
                    views = spending.threads[thread.id], spending.models[spent.model], spending.tools[tool]
                    for tally in (spending.total, *views):
                        tally.add(spent.usage)
        return spending


def _requests(journal: Path) -> Iterator[tuple[UsageRecorded, str]]:
    """Each request, and what it counts for. A reply's calls are journalled as they stream, so before its usage."""
    calls: list[ToolCall] = []
    for record in read_records(journal):
        if isinstance(record, Added):
            calls += record.message.calls
        elif isinstance(record, UsageRecorded) and record.purpose in ("step", "interrupted"):
            yield record, calls[0].name if calls else NO_TOOL if record.purpose == "step" else "(interrupted)"
            calls = []
        elif isinstance(record, UsageRecorded):
            yield record, record.purpose if record.purpose == "agent" else f"({record.purpose})"
