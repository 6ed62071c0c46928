"""The page's figures, as SVG."""

from collections.abc import Callable, Sequence
from html import escape
from itertools import accumulate
from typing import NamedTuple

from treadle import Transcript
from treadle.base.display import plain_text
from treadle.frontends.export.wording import duration

WIDTH, LABELS = 900, 56
LANES = {"model": 4, "tools": 32}
PLOT_WIDTH, PLOT_HEIGHT, MARGIN = 440, 130, 66
MAX_PAUSE_SECONDS = 2.0
"""The longest pause that is drawn. A longer one, such as a wait for the user, is shortened to this."""


class Span(NamedTuple):
    began: float
    ended: float
    lane: str
    title: str


def timeline(transcript: Transcript) -> str:
    spans = [
        Span(r.at - r.seconds, r.at, "model", f"{r.model} ({r.purpose})") for r in transcript.requests if r.seconds
    ]
    spans += [Span(use.began, use.ended, "tools", use.title) for use in transcript.uses]
    if not (spans := _without_pauses(spans)):
        return ""
    total = max(span.ended for span in spans) or 1e-3
    scale = (WIDTH - LABELS) / total
    shapes = [f'<text x="0" y="{top + 15}">{lane}</text>' for lane, top in LANES.items()]
    shapes += [
        f'<rect class="{span.lane}" x="{LABELS + span.began * scale:.1f}" y="{LANES[span.lane]}" height="22" '
        f'width="{max(1.5, (span.ended - span.began) * scale):.1f}">'
        f"<title>{escape(plain_text(span.title))}: {duration(span.ended - span.began)}</title></rect>"
        for span in spans
    ]
    shapes += [f'<text x="{LABELS}" y="72">0</text>', _ending_at(WIDTH, 72, duration(total))]
    model, tools = (duration(sum(s.ended - s.began for s in spans if s.lane == lane)) for lane in LANES)
    return _figure(f"Time: {model} in the model, {tools} in tools. Pauses are shortened.", WIDTH, 78, shapes)


def context(transcript: Transcript) -> str:
    sizes = [request.usage.total_tokens for request in transcript.requests if request.purpose == "step"]
    return _plot("Context, in tokens", "step", sizes, "{:,.0f}".format)


def cost(transcript: Transcript) -> str:
    if transcript.usage.cost is None:
        tokens = accumulate(request.usage.total_tokens for request in transcript.requests)
        return _plot("Tokens so far (the price is unknown)", "request", [*tokens], "{:,.0f}".format)
    dollars = accumulate(request.usage.cost or 0 for request in transcript.requests)
    return _plot("Cost so far", "request", [*dollars], "${:.4f}".format)


def _without_pauses(spans: list[Span]) -> list[Span]:
    """The same spans, counted from the first."""
    spans, moved = sorted(spans), []
    skipped = reached = spans[0].began if spans else 0
    for span in spans:
        skipped += max(0, span.began - reached - MAX_PAUSE_SECONDS)
        reached = max(reached, span.ended)
        moved.append(span._replace(began=span.began - skipped, ended=span.ended - skipped))
    return moved


def _plot(caption: str, unit: str, values: Sequence[float], label: Callable[[float], str]) -> str:
    if not values:
        return ""
    most, right = max(values), PLOT_WIDTH - 6
    stride, rise = (right - MARGIN) / max(1, len(values) - 1), (PLOT_HEIGHT - 10) / (most or 1)
    points = [(MARGIN + index * stride, PLOT_HEIGHT - value * rise) for index, value in enumerate(values)]
    shapes = [
        f'<path class="axis" d="M{MARGIN} 10V{PLOT_HEIGHT}H{right}"/>',
        _ending_at(MARGIN - 8, 15, label(most)),
        _ending_at(MARGIN - 8, PLOT_HEIGHT, "0"),
        f'<text x="{MARGIN}" y="{PLOT_HEIGHT + 18}">{unit} 1</text>',
        _ending_at(right, PLOT_HEIGHT + 18, str(len(values))),
        f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}"/>',
    ]
    shapes += [
        f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5"><title>{unit} {number}: {label(value)}</title></circle>'
        for number, ((x, y), value) in enumerate(zip(points, values, strict=True), 1)
    ]
    return _figure(caption, PLOT_WIDTH, PLOT_HEIGHT + 24, shapes)


def _ending_at(x: float, y: float, text: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="end">{text}</text>'


def _figure(caption: str, width: int, height: int, shapes: list[str]) -> str:
    drawing = f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{caption}">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{caption}</figcaption>{drawing}</figure>"
