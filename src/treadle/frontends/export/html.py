"""A thread as one page with no script, which loads nothing. Whatever comes from the thread passes through `_text`."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files

from treadle import Diff, Image, ToolUse, Transcript, TranscriptEntry
from treadle.base.display import plain_text
from treadle.frontends.export import plots, wording

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
DIFF_LINES = {"+": "added", "-": "removed", "@": "hunk"}


def render(transcript: Transcript, changes: Sequence[Diff]) -> str:
    facts = "".join(
        f"<div><dt>{name}</dt><dd>{_text(value)}</dd></div>" for name, value in wording.facts(transcript).items()
    )
    changed = "".join(_folded(_text(diff.path), _diff(diff), open=True) for diff in changes)
    conversation = "\n".join("".join(_entry(entry)) for entry in transcript.entries)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{_text(transcript.title)}</title>
<style>{files(__package__).joinpath("page.css").read_text()}</style>
</head>
<body>
<h1>{_text(transcript.title)}</h1>
<dl>{facts}</dl>
{plots.timeline(transcript)}
<div class="plots">{plots.context(transcript)}{plots.cost(transcript)}</div>
<h2>Conversation</h2>
{_folded("System prompt", _block(transcript.system))}
{conversation}
{changed and "<h2>Files changed</h2>"}{changed}
</body>
</html>
"""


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
    outcome = f'<span class="{use.status}">{use.status}, {wording.duration(use.ended - use.began)}</span>'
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
