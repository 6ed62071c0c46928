"""The words that the page and the Markdown have in common."""

import time
from collections.abc import Iterator

import msgspec

from treadle import Passage, Story, Use


def facts(story: Story) -> dict[str, str]:
    usage = story.usage
    return {
        "Thread": story.id,
        "Started": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(story.created)),
        "Model": ", ".join(dict.fromkeys(request.model for request in story.requests)) or story.model or "none",
        "Steps": f"{sum(passage.speaker == 'model' for passage in story.passages):,}",
        "Tool calls": f"{len(story.uses):,}",
        "Tokens": f"{usage.input_tokens:,} in ({usage.cached_tokens:,} cached), {usage.output_tokens:,} out",
        "Cost": "unknown" if usage.cost is None else f"${usage.cost:.4f}",
    }


def speaker(passage: Passage) -> str:
    return (passage.model or passage.speaker.capitalize()) + " (undone)" * passage.undone


def arguments(use: Use) -> str:
    return "\n".join(_argument_lines(use))


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} min"


def _argument_lines(use: Use) -> Iterator[str]:
    for name, value in use.arguments.items():
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        yield f"{name}:\n{text}" if "\n" in text else f"{name}: {text}"
