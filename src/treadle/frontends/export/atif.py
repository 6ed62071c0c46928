"""A thread in the Agent Trajectory Interchange Format of the `harbor` package."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

import treadle
from treadle import Diff, Passage, Story, Use

Json = dict[str, Any]
SOURCES = {"user": "user", "model": "agent", "treadle": "system"}


def render(story: Story, changes: Sequence[Diff]) -> str:
    usage, passages = story.usage, [Passage("treadle", story.created, story.system), *story.passages]
    tools = [{"name": tool.name, "description": tool.description, "parameters": tool.schema} for tool in story.tools]
    trajectory = _present(
        schema_version="ATIF-v1.7",
        session_id=story.id,
        agent=_present(
            name="treadle",
            version=treadle.__version__,
            model_name=story.model or None,
            tool_definitions=[{"type": "function", "function": tool} for tool in tools],
        ),
        steps=[_step(number, passage) for number, passage in enumerate(passages, 1)],
        final_metrics=_present(
            total_prompt_tokens=usage.input_tokens,
            total_completion_tokens=usage.output_tokens,
            total_cached_tokens=usage.cached_tokens,
            total_cost_usd=usage.cost,
            total_steps=len(passages),
        ),
        extra={"patch": "".join(diff.unified for diff in changes)} if changes else None,
    )
    return msgspec.json.format(msgspec.json.encode(trajectory)).decode() + "\n"


def _step(number: int, passage: Passage) -> Json:
    usage, results = passage.usage, [_result(use) for use in passage.uses if use.result]
    return _present(
        step_id=number,
        timestamp=datetime.fromtimestamp(passage.at, UTC).isoformat(),
        source=SOURCES[passage.speaker],
        model_name=passage.model or None,
        message=passage.text + "\n[image]" * len(passage.images),
        reasoning_content=passage.reasoning or None,
        tool_calls=[_call(use) for use in passage.uses] or None,
        observation={"results": results} if results else None,
        metrics=usage
        and _present(
            prompt_tokens=usage.input_tokens,
            completion_tokens=usage.output_tokens,
            cached_tokens=usage.cached_tokens,
            cost_usd=usage.cost,
        ),
        extra={"undone": True} if passage.undone else None,
    )


def _call(use: Use) -> Json:
    return {"tool_call_id": use.call.id, "function_name": use.call.name, "arguments": use.arguments}


def _result(use: Use) -> Json:
    return {"source_call_id": use.call.id, "content": use.result and use.result.output, "extra": {"status": use.status}}


def _present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
