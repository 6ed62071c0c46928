"""A thread in the Agent Trajectory Interchange Format of the `harbor` package."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

import treadle
from treadle import Transcript
from treadle.automation import TranscriptEntry
from treadle.events import Diff

Json = dict[str, Any]
SOURCES = {"user": "user", "model": "agent", "treadle": "system"}


def render(transcript: Transcript, changes: Sequence[Diff]) -> str:
    usage = transcript.usage
    entries = [TranscriptEntry("treadle", transcript.created, transcript.system), *transcript.entries]
    tools = [
        {"name": tool.name, "description": tool.description, "parameters": tool.schema} for tool in transcript.tools
    ]
    trajectory = _present(
        schema_version="ATIF-v1.7",
        session_id=transcript.id,
        agent=_present(
            name="treadle",
            version=treadle.__version__,
            model_name=transcript.model or None,
            tool_definitions=[{"type": "function", "function": tool} for tool in tools],
        ),
        steps=[_step(number, entry) for number, entry in enumerate(entries, 1)],
        final_metrics=_present(
            total_prompt_tokens=usage.input_tokens,
            total_completion_tokens=usage.output_tokens,
            total_cached_tokens=usage.cached_tokens,
            total_cost_usd=usage.cost,
            total_steps=len(entries),
        ),
        extra={"patch": "".join(diff.unified for diff in changes)} if changes else None,
    )
    return msgspec.json.format(msgspec.json.encode(trajectory)).decode() + "\n"


def _step(number: int, entry: TranscriptEntry) -> Json:
    usage, calls, results = entry.usage, [], []
    for use in entry.uses:
        calls.append({"tool_call_id": use.call.id, "function_name": use.call.name, "arguments": use.arguments})
        if done := use.result:
            results.append({"source_call_id": use.call.id, "content": done.output, "extra": {"status": use.status}})
    return _present(
        step_id=number,
        timestamp=datetime.fromtimestamp(entry.at, UTC).isoformat(),
        source=SOURCES[entry.speaker],
        model_name=entry.model or None,
        message=entry.text + "\n[image]" * len(entry.images),
        reasoning_content=entry.reasoning or None,
        tool_calls=calls or None,
        observation={"results": results} if results else None,
        metrics=usage
        and _present(
            prompt_tokens=usage.input_tokens,
            completion_tokens=usage.output_tokens,
            cached_tokens=usage.cached_tokens,
            cost_usd=usage.cost,
        ),
        extra={"undone": True} if entry.undone else None,
    )


def _present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
