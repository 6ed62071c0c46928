"""Adds up what saved threads have used."""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from treadle.journal.conversation import is_reply_usage, locate
from treadle.journal.file import read_header, read_records
from treadle.journal.threads import ThreadInfo, Threads
from treadle.kernel.messages import CacheMiss, Usage
from treadle.kernel.state import UsageRecorded

PURPOSES = {"step": "(answers)", "agent": "agent"}


class Tally(Struct):
    """A count of requests, and what they used."""

    requests: int = 0
    usage: Usage = Usage()
    unpriced: int = 0
    """Requests of unknown cost, which `usage.cost` leaves out."""

    def add(self, usage: Usage) -> None:
        self.requests += 1
        self.usage += usage
        self.unpriced += usage.cost is None


class Miss(CacheMiss, frozen=True):
    """A miss of the cache, with its thread and its time."""

    thread: str
    at: float


class Spending(Struct):
    """Four views of one total. A request counts for the first tool that its reply called."""

    total: Tally
    threads: dict[str, Tally]
    models: dict[str, Tally]
    tools: dict[str, Tally]
    misses: list[Miss] = []
    days: dict[str, Tally] = {}
    """By the local date."""

    @classmethod
    def of(
        cls, saved: Threads, chosen: Iterable[ThreadInfo], since: float = 0, batches: Iterable[Path] = ()
    ) -> "Spending":
        """What these threads used, with their sub-agents, and the batches with these logs.

        What a fork copied counts only for the original.
        """
        spending = cls(Tally(), defaultdict(Tally), defaultdict(Tally), defaultdict(Tally))
        journals = {path.stem: path for path in saved.paths()}
        for thread in chosen:
            header = read_header(path := journals.get(thread.id) or saved.path(thread.id))
            for spent, _, _, call in locate(read_records(path)):
                if isinstance(spent, UsageRecorded) and spent.at >= max(since, header.created if header else 0):
                    purpose = PURPOSES.get(spent.purpose, f"({spent.purpose})")
                    spending._add(thread.id, spent, call.name if call and is_reply_usage(spent) else purpose)
        for log in batches:
            for line in log.read_bytes().splitlines():
                with suppress(msgspec.DecodeError):  # a kill tore it
                    if (spent := msgspec.json.decode(line, type=UsageRecorded)).at >= since:
                        spending._add(f"batch {log.stem}", spent, "(batches)")
        return spending

    def _add(self, thread: str, spent: UsageRecorded, tool: str) -> None:
        day = self.days.setdefault(time.strftime("%Y-%m-%d", time.localtime(spent.at)), Tally())
        for tally in (self.total, self.threads[thread], self.models[spent.model], self.tools[tool], day):
            tally.add(spent.usage)
        if miss := spent.miss:
            self.misses.append(Miss(miss.cause, miss.tokens, miss.cost, thread, spent.at))
