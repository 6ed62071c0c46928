"""A thread as Markdown. Everything from the thread is fenced or escaped, so a viewer loads and runs none of it."""

import re
from collections.abc import Iterator, Sequence

from treadle import Diff, Passage, Story, plain_text
from treadle.frontends.export import wording


def render(story: Story, changes: Sequence[Diff]) -> str:
    blocks = [f"# {_inline(story.title)}"]
    blocks.append("\n".join(f"- {name}: {_inline(value)}" for name, value in wording.facts(story).items()))
    for passage in story.passages:
        blocks += _passage(passage)
    if changes:
        blocks += ["## Files changed", *(_fenced(diff.unified, "diff") for diff in changes)]
    return plain_text("\n\n".join(blocks)) + "\n"


def _passage(passage: Passage) -> Iterator[str]:
    yield f"## {_inline(wording.speaker(passage))}"
    if passage.reasoning:
        yield from ("Reasoning:", _fenced(passage.reasoning))
    if passage.text:
        yield _prose(passage.text)
    yield from ("(An image.)" for _ in passage.images)
    for use in passage.uses:
        yield f"### {_inline(use.call.name)}: {use.status}, {wording.duration(use.ended - use.began)}"
        yield _fenced(wording.arguments(use))
        if use.result:
            yield _fenced(use.result.output)
            yield from (_fenced(diff.unified, "diff") for diff in use.result.diffs)


def _prose(text: str) -> str:
    """Plain sentences read best as they are. Anything that could be markup, but for `code`, is fenced."""
    markup = r"(?m)[<\[\\&*|~$]|\b_|```|^\s*([#=>+-]|\d+[.)])"
    return _fenced(text) if re.search(markup, plain_text(text)) else text


def _fenced(text: str, language: str = "text") -> str:
    text = plain_text(text).rstrip("\n")
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"


def _inline(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&#|~$]", r"\\\g<0>", " ".join(text.split()))
