"""Prices recorded conversations under Treadle's cache policy, on a fake clock: `bill.py FOLDER`.

FOLDER holds `requests.csv`, with the columns trace, seconds, input, output, shared and ends_turn: a row for each
request of the Claude Code traces in github.com/callanjfox/kv-cache-tester. The result is a share of the price with a
five-minute cache, no warming, and compaction at 650,000 tokens. The policy was tuned on the odd traces, so the even
ones are its test.

What the model does is held fixed. A compaction keeps 30,000 tokens, writes 4,000, causes 20,000 to be read again, and
costs no quality. It always takes a summary, since the traces do not say what eliding would free. Nor do they tell a
command from a prompt, so a pause within a turn counts as a prompt. After a trace's last request, warming goes on in
vain.
"""

import csv
import math
import sys
from itertools import groupby, zip_longest
from pathlib import Path

from treadle.base.config.settings import Settings
from treadle.context.cache_policy import REFRESH_OUTPUT, CachePolicy, working_window
from treadle.kernel.provider import Model
from treadle.models.catalogue import Rate

KEPT, SUMMARY, REREAD = 30_000, 4_000, 20_000
MODEL = Model("traces/claude", None, window=1_000_000, cache_seconds=300, long_cache_seconds=3600)
SETTINGS = Settings()


class Unmanaged(CachePolicy):
    """The baseline, which compacts only at its limit."""

    def compacts(self, now, size, limit, reusable):
        return size >= limit


def price(rows, policy, limit, summarised):
    """What a trace costs. The cache is the provider's, and knows of the policy only the requests that it sends."""
    rate = policy.rate
    total = dropped = size = 0
    expires, ahead = -1, False
    for row, following in zip_longest(rows, rows[1:]):
        now = row["seconds"]
        if row["shared"] < dropped + KEPT:  # it began afresh, or compacted by itself
            dropped, ahead = 0, False
        reusable = min(size, row["shared"] - dropped)
        hit, size = reusable if now <= expires else 0, row["input"] - dropped
        if policy.compacts(now, size, limit, reusable):
            summarised.append(size)
            total += 0 if ahead else hit * rate.reading + (size - hit) * rate.input + SUMMARY * rate.output
            size, hit, reusable = KEPT + REREAD, 0, 0
            dropped = row["input"] - size
        policy.stepped(now, size, reusable)
        writing = rate.with_cache(long=policy.long).writing
        total += hit * rate.reading + (size - hit) * writing + row["output"] * rate.output
        lifetime = MODEL.long_cache_seconds if policy.long else MODEL.cache_seconds
        expires, ahead = now + lifetime, False
        pause, resumes = "idle" if row["ends_turn"] else "prompt", following["seconds"] if following else math.inf
        while (now := policy.refresh_at) <= resumes and policy.wants_refresh(now, pause):
            assert now <= expires
            if ahead := policy.summarises_ahead(limit, pause):
                summarised.append(size)
                total += row["output"] * writing  # the reply is a part of that request
            total += size * rate.reading + (SUMMARY if ahead else REFRESH_OUTPUT) * rate.output
            policy.refreshed(now, summarised=ahead)
            expires = now + lifetime
    return total


def main(folder):
    with (folder / "requests.csv").open() as file:
        numbers = ({name: int(value) for name, value in row.items()} for row in csv.DictReader(file))
        traces = [list(rows) for _, rows in groupby(numbers, lambda row: row["trace"])]
    limit, summarised = working_window(MODEL) * SETTINGS.compact_at, []
    print("| Traces | Reads at 0.1 | Reads at 0.05 | Made dearer, at 0.1 |\n|---|--:|--:|--:|")
    for name, parity in (("Odd", 1), ("Even", 0)):
        chosen, shares, dearer = [rows for rows in traces if rows[0]["trace"] % 2 == parity], [], []
        for read in (0.1, 0.05):
            rate = Rate(input=1, output=5, cached=read, cache_write=1.25)
            old = [price(rows, Unmanaged(MODEL, rate, 0), 650_000, []) for rows in chosen]
            new = [
                price(rows, CachePolicy(MODEL, rate, SETTINGS.keep_warm_seconds), limit, summarised) for rows in chosen
            ]
            shares.append(f"{sum(new) / sum(old):.3f}")
            dearer.append(sum(a > b for a, b in zip(new, old, strict=True)) / len(chosen))
        print(f"| {name}, {len(chosen)} | {' | '.join(shares)} | {dearer[0]:.0%} |")
    print(f"\nThe smallest prompt that was summarised had {min(summarised):,} tokens.")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
