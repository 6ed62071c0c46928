"""`treadle usage`: tokens, cache hits and cost."""

import argparse
import time

import msgspec

from treadle import ConfigError
from treadle.automation import Spending, Tally
from treadle.base.display import plain_text
from treadle.frontends.cli import options as shared
from treadle.frontends.phrases import as_columns

HEADINGS = ("REQUESTS", "INPUT", "OUTPUT", "CACHE HITS", "COST")
MAX_TITLE_CHARS = 36


def parser() -> argparse.ArgumentParser:
    made = shared.parser("usage", "Show tokens, cache hits and cost by thread, model and tool, for this folder.")
    made.add_argument("--thread", metavar="ID", help="only this thread")
    made.add_argument("--all", "-a", action="store_true", help="the threads of every folder")
    made.add_argument("--days", type=float, metavar="N", help="only the last N days")
    made.add_argument("--json", action="store_true", help="print one JSON object")
    return made


def main(argv: list[str]) -> int:
    options = parser().parse_args(argv)
    if options.days is not None and not options.days > 0:
        raise ConfigError("--days must be a number above 0.")
    with shared.open_agent(options, "exec") as agent:
        saved = agent.threads
    chosen = [saved.get(options.thread)] if options.thread else saved.list(everywhere=options.all)
    spending = Spending.of(saved, chosen, 0 if options.days is None else time.time() - options.days * 86_400)
    if options.json:
        print(msgspec.json.encode(spending).decode())
    elif not spending.total.requests:
        print("No requests were found." + ("" if options.all else " --all looks in every folder."))
    else:
        labels = {thread.id: f"{thread.id}  {thread.title[:MAX_TITLE_CHARS]}" for thread in chosen}
        rows = []
        for heading, view in (("THREAD", spending.threads), ("MODEL", spending.models), ("TOOL", spending.tools)):
            ranked = sorted(view.items(), key=lambda entry: -entry[1].usage.total_tokens)
            rows += [(heading, *HEADINGS), *(_row(labels.get(key, key), tally) for key, tally in ranked), ("",) * 6]
        print(plain_text(as_columns([*rows, _row("Total", spending.total)])))
    return 0


def _row(name: str, tally: Tally) -> tuple[str, ...]:
    usage = tally.usage
    cost = "unknown" if usage.cost is None else f"{'at least ' if tally.unpriced else ''}${usage.cost:.4f}"
    hits = f"{usage.cached_tokens / (usage.input_tokens or 1):.0%}"
    return name, f"{tally.requests:,}", f"{usage.input_tokens:,}", f"{usage.output_tokens:,}", hits, cost
