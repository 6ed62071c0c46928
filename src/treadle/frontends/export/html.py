"""A thread as one page with no script, which loads nothing. Whatever comes from the thread passes through `_text`."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from itertools import accumulate
from typing import NamedTuple

from treadle import Image, Transcript
from treadle.automation import ToolUse, TranscriptEntry
from treadle.base.display import plain_text
from treadle.events import Diff
from treadle.frontends.export import wording
from treadle.frontends.export.wording import duration

PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
DIFF_LINES = {"+": "added", "-": "removed", "@": "hunk"}
WIDTH, LABELS = 900, 56
LANES = {"model": 4, "tools": 32}
PLOT_WIDTH, PLOT_HEIGHT, MARGIN = 440, 130, 66
MAX_PAUSE_SECONDS = 2.0
"""The longest pause that is drawn. A longer one, such as a wait for the user, is shortened to this."""


def render(transcript: Transcript, changes: Sequence[Diff]) -> str:
    facts = "".join(
        f"<div><dt>{name}</dt><dd>{_text(value)}</dd></div>" for name, value in wording.facts(transcript).items()
    )
    body = [_timeline(transcript), f'<div class="plots">{_plots(transcript)}</div>', "<h2>Conversation</h2>"]
    body += [_folded("System prompt", _block(transcript.system)), *("".join(_entry(e)) for e in transcript.entries)]
    if changes:
        body += ["<h2>Files changed</h2>", *(_folded(_text(diff.path), _diff(diff), open=True) for diff in changes)]
    page, style = ((files(__package__) / name).read_text() for name in ("page.html", "page.css"))
    return page.format(title=_text(transcript.title), style=style, facts=facts, body="\n".join(body))


def _entry(entry: TranscriptEntry) -> Iterator[str]:
    classes = f"{entry.speaker} undone" if entry.undone else entry.speaker
    yield f'<article class="{classes}"><h3>{_text(wording.speaker(entry))}</h3>'
    if entry.reasoning:
        yield _folded("Reasoning", _block(entry.reasoning))
    if entry.text:
        yield f"<p>{_text(entry.text)}</p>"
    yield from map(_image, entry.images)
    yield from map(_use, entry.uses)
    yield "</article>"


def _use(use: ToolUse) -> str:
    outcome = f'<span class="{use.status}">{use.status}, {duration(use.ended - use.began)}</span>'
    diffs, images, output = (use.result.diffs, use.result.images, use.result.output) if use.result else ((), (), "")
    body = _block(wording.arguments(use)) + _block(output) + "".join(map(_image, images))
    return _folded(f"<code>{_text(use.title)}</code> {outcome}", body) + "".join(map(_diff, diffs))


def _diff(diff: Diff) -> str:
    lines = diff.unified.rstrip("\n").split("\n")
    body = next((number for number, line in enumerate(lines) if line.startswith("@@")), len(lines))
    kinds = ["hunk"] * body + [DIFF_LINES.get(line[:1], "same") for line in lines[body:]]
    rows = (f'<span class="{kind}">{_text(line)}\n</span>' for kind, line in zip(kinds, lines, strict=True))
    return f'<pre class="diff">{"".join(rows)}</pre>'


def _image(image: Image) -> str:
    if image.media_type not in PICTURES:
        return "<p>(An image.)</p>"
    return f'<img alt="An image from the thread" src="data:{image.media_type};base64,{b64encode(image.data).decode()}">'


def _folded(summary: str, body: str, *, open: bool = False) -> str:
    return f"<details{' open' if open else ''}><summary>{summary}</summary>{body}</details>"


def _block(text: str) -> str:
    return f"<pre>\n{_text(text)}</pre>" if text else ""


def _text(text: str) -> str:
    return escape(plain_text(text))


class Span(NamedTuple):
    began: float
    ended: float
    lane: str
    title: str


def _timeline(transcript: Transcript) -> str:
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
        f"<title>{_text(span.title)}: {duration(span.ended - span.began)}</title></rect>"
        for span in spans
    ]
    shapes += [f'<text x="{LABELS}" y="72">0</text>', _ending_at(WIDTH, 72, duration(total))]
    model, tools = (duration(sum(s.ended - s.began for s in spans if s.lane == lane)) for lane in LANES)
    return _figure(f"Time: {model} in the model, {tools} in tools. Pauses are shortened.", WIDTH, 78, shapes)


def _plots(transcript: Transcript) -> str:
    sizes = [request.usage.total_tokens for request in transcript.requests if request.purpose == "step"]
    context = _plot("Context, in tokens", "step", sizes, "{:,.0f}")
    if transcript.usage.cost is None:
        tokens = accumulate(request.usage.total_tokens for request in transcript.requests)
        return context + _plot("Tokens so far (the price is unknown)", "request", [*tokens], "{:,.0f}")
    dollars = accumulate(request.usage.cost or 0 for request in transcript.requests)
    return context + _plot("Cost so far", "request", [*dollars], "${:.4f}")


def _without_pauses(spans: list[Span]) -> list[Span]:
    """The same spans, counted from the first."""
    spans, moved = sorted(spans), []
    skipped = reached = spans[0].began if spans else 0
    for span in spans:
        skipped += max(0, span.began - reached - MAX_PAUSE_SECONDS)
        reached = max(reached, span.ended)
        moved.append(span._replace(began=span.began - skipped, ended=span.ended - skipped))
    return moved


def _plot(caption: str, unit: str, values: Sequence[float], form: str) -> str:
    if not values:
        return ""
    most, right = max(values), PLOT_WIDTH - 6
    stride, rise = (right - MARGIN) / max(1, len(values) - 1), (PLOT_HEIGHT - 10) / (most or 1)
    points = [(MARGIN + index * stride, PLOT_HEIGHT - value * rise) for index, value in enumerate(values)]
    shapes = [
        f'<path class="axis" d="M{MARGIN} 10V{PLOT_HEIGHT}H{right}"/>',
        _ending_at(MARGIN - 8, 15, form.format(most)),
        _ending_at(MARGIN - 8, PLOT_HEIGHT, "0"),
        f'<text x="{MARGIN}" y="{PLOT_HEIGHT + 18}">{unit} 1</text>',
        _ending_at(right, PLOT_HEIGHT + 18, str(len(values))),
        f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}"/>',
    ]
    shapes += [
        f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5"><title>{unit} {number}: {form.format(value)}</title></circle>'
        for number, ((x, y), value) in enumerate(zip(points, values, strict=True), 1)
    ]
    return _figure(caption, PLOT_WIDTH, PLOT_HEIGHT + 24, shapes)


def _ending_at(x: float, y: float, text: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="end">{text}</text>'


def _figure(caption: str, width: int, height: int, shapes: list[str]) -> str:
    drawing = f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{caption}">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{caption}</figcaption>{drawing}</figure>"
