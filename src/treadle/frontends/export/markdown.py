"""A thread as Markdown. Everything from the thread is fenced or escaped, so a viewer loads and runs none of it."""

import re
from collections.abc import Iterator, Sequence

from treadle import Transcript
from treadle.automation import TranscriptEntry
from treadle.base.display import plain_text
from treadle.events import Diff
from treadle.frontends.export import wording
from treadle.frontends.phrases import fenced


def render(transcript: Transcript, changes: Sequence[Diff]) -> str:
    blocks = [f"# {_inline(transcript.title)}"]
    blocks.append("\n".join(f"- {name}: {_inline(value)}" for name, value in wording.facts(transcript).items()))
    for entry in transcript.entries:
        blocks += _entry(entry)
    if changes:
        blocks += ["## Files changed", *(_fenced(diff.unified, "diff") for diff in changes)]
    return plain_text("\n\n".join(blocks)) + "\n"


def _entry(entry: TranscriptEntry) -> Iterator[str]:
    yield f"## {_inline(wording.speaker(entry))}"
    if entry.reasoning:
        yield from ("Reasoning:", _fenced(entry.reasoning))
    if entry.text:
        yield _prose(entry.text)
    yield from ("(An image.)" for _ in entry.images)
    for use in entry.uses:
        yield f"### {_inline(use.call.name)}: {use.status}, {wording.duration(use.ended - use.began)}"
        yield _fenced(wording.arguments(use))
        if use.result:
            yield _fenced(use.result.output)
            yield from (_fenced(diff.unified, "diff") for diff in wording.diffs(use))


def _prose(text: str) -> str:
    """The text as it is if it is plain sentences, and fenced if anything but `code` could be markup."""
    markup = r"(?m)[<\[\\&*|~$]|\b_|```|^\s*([#=>+-]|\d+[.)])"
    return _fenced(text) if re.search(markup, plain_text(text)) else text


def _fenced(text: str, language: str = "text") -> str:
    return fenced(plain_text(text), language)


def _inline(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&#|~$]", r"\\\g<0>", " ".join(text.split()))
