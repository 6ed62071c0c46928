"""The words that the page and the Markdown have in common."""

import time

import msgspec

from treadle import Transcript
from treadle.automation import ToolUse, TranscriptEntry
from treadle.events import Diff
from treadle.frontends.phrases import exact_dollars

OUTCOMES = {"end_turn": "done", "cancelled": "stopped"}


def facts(transcript: Transcript) -> dict[str, str]:
    usage, models = transcript.usage, dict.fromkeys(request.model for request in transcript.requests)
    stop = transcript.state.last_stop
    return {
        "Thread": transcript.id,
        "Outcome": "unfinished" if transcript.state.turn_id else OUTCOMES.get(stop, f"failed ({stop})"),
        "Started": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(transcript.created)),
        "Model": ", ".join(models) or transcript.model or "none",
        "Steps": f"{sum(entry.speaker == 'model' for entry in transcript.entries):,}",
        "Tool calls": f"{len(transcript.uses):,}",
        "Tokens": f"{usage.input_tokens:,} in ({usage.cached_tokens:,} cached), {usage.output_tokens:,} out",
        "Cost": exact_dollars(usage.cost),
    }


def speaker(entry: TranscriptEntry) -> str:
    return (entry.model or entry.speaker.capitalize()) + (" (undone)" if entry.undone else "")


def arguments(use: ToolUse) -> str:
    texts = {name: v if isinstance(v, str) else msgspec.json.encode(v).decode() for name, v in use.arguments.items()}
    return "\n".join(f"{name}:\n{text}" if "\n" in text else f"{name}: {text}" for name, text in texts.items())


def diffs(use: ToolUse) -> tuple[Diff, ...]:
    """What a file tool says that it changed, or else what the sandbox saw a command change."""
    if not (result := use.result):
        return ()
    return result.diffs or (result.details.changes if result.details else ())


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} min"
