"""The figures behind the plots. `templates/parts.html` draws them."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from treadle import Transcript
from treadle.automation import Tally
from treadle.frontends.phrases import dollars, hit_rate

MAX_POINTS = 200
MAX_PAUSE_SECONDS = 2.0
"""The longest pause that is drawn. A longer one, such as a wait for the user, is shortened to this."""


class Plot(NamedTuple):
    caption: str
    points: Sequence[tuple[str, float]]
    form: Callable[[float], str]
    bars: bool = False


class Span(NamedTuple):
    began: float
    ended: float
    lane: str
    title: str


def tokens(count: float) -> str:
    return f"{count / 1e6:.1f}M" if count >= 1e6 else f"{count / 1e3:.1f}k" if count >= 1e3 else f"{count:.0f}"


percent = "{:.0%}".format


def by_step(transcript: Transcript) -> list[Plot]:
    steps = [request.usage for request in transcript.requests if request.purpose == "step"]
    totals = [*accumulate(request.usage for request in transcript.requests)]
    spent = Plot("Cost so far", _numbered("request", [total.cost or 0 for total in totals]), dollars)
    if transcript.usage.cost is None:
        spent = Plot("Tokens so far (price unknown)", _numbered("request", [t.total_tokens for t in totals]), tokens)
    context = Plot("Context, in tokens", _numbered("step", [step.total_tokens for step in steps]), tokens)
    return [spent, context, Plot("Cache hits", _numbered("step", [*map(hit_rate, steps)]), percent)]


def by_day(days: dict[str, Tally]) -> list[Plot]:
    def daily(caption: str, measure: Callable[[Tally], float], form: Callable[[float], str]) -> Plot:
        return Plot(caption, [(day, measure(tally)) for day, tally in days.items()], form, bars=True)

    return [
        daily("Spending", lambda tally: tally.usage.cost or 0, dollars),
        daily("Mean context, in tokens", lambda tally: tally.usage.input_tokens / (tally.requests or 1), tokens),
        daily("Cache hits", lambda tally: hit_rate(tally.usage), percent),
    ]


def timeline(transcript: Transcript) -> list[Span]:
    """The requests and the calls, counted from the first, without long pauses."""
    spans = [Span(r.at - r.seconds, r.at, "model", f"{r.model} ({r.purpose})") for r in transcript.requests]
    spans, moved = sorted(spans + [Span(use.began, use.ended, "tools", use.title) for use in transcript.uses]), []
    skipped = reached = spans[0].began if spans else 0
    for span in spans:
        skipped += max(0, span.began - reached - MAX_PAUSE_SECONDS)
        reached = max(reached, span.ended)
        moved.append(span._replace(began=span.began - skipped, ended=span.ended - skipped))
    return moved


def _numbered(unit: str, values: Sequence[float]) -> list[tuple[str, float]]:
    """The values with their labels. Of very many, some at even intervals, up to the last."""
    chosen = range(len(values) - 1, -1, -(len(values) // MAX_POINTS + 1))
    return [(f"{unit} {index + 1:,}", values[index]) for index in reversed(chosen)]
