"""Tries on a real model what no stand-in can prove: a call, replayed reasoning, the cache and an image."""

from collections.abc import Iterator
from io import BytesIO
from typing import NamedTuple

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ProviderError
from treadle.kernel.events import ReasoningDelta, TextDelta
from treadle.kernel.history import prepare
from treadle.kernel.messages import Image, Message, Reasoning, Text, ToolCall, ToolResult, Usage, answer, new_id
from treadle.kernel.provider import Model, ReplyEnd, Request, ToolSpec
from treadle.kernel.step import Draft

LOOK_UP = ToolSpec("look_up", "Look a number up.", {"type": "object", "properties": {"number": {"type": "integer"}}})
TASK = "Work out the sum of the primes between 20 and 40. Call look_up with it, then reply with the word that you get."
WORD = "heron"
PADDING = "".join(f"\nLine {number} is only here to fill the cache." for number in range(450))
"""More than any provider's least cached prompt, which is 4,096 tokens."""
MAX_OUTPUT = 2048


class CheckResult(NamedTuple):
    check: str
    outcome: str
    """`ok`, `FAILED`, or `unknown` where it proved nothing."""
    detail: str


class ModelCheck:
    """At most three short requests, sent as a thread's are but never retried, so that no fault is hidden."""

    def __init__(self, model: Model, effort: str | None = None) -> None:
        self._model, self._effort, self._key = model, effort or "low", new_id()
        self.usage = Usage()

    def run(self) -> Iterator[CheckResult]:
        waiting = ["call", "replay", "cache", "image"]
        for trial in (self._try_call, self._try_image):
            try:
                for outcome, detail in trial():
                    yield CheckResult(waiting.pop(0), outcome, detail)
            except ProviderError as error:
                yield CheckResult(waiting.pop(0), "FAILED", f"{error} ({error.fault})")
            while len(waiting) > 1:
                yield CheckResult(waiting.pop(0), "unknown", "not tried")

    def _try_call(self) -> Iterator[tuple[str, str]]:
        prompt = Message(new_id(), "user", (Text(TASK),))
        reply, end = self._ask(PADDING, [prompt], LOOK_UP)
        if not (calls := reply.calls):
            yield "FAILED", f"no call; it stopped with {end.stop}, after {reply.text[:200]!r}"
            return
        yield "ok", f"{calls[0].name} {calls[0].arguments[:200]}"
        results = (answer(ToolResult(call.id, "success", WORD)) for call in calls)
        second, end = self._ask(PADDING, [prompt, reply, *results], LOOK_UP)
        if WORD not in second.text.lower():
            yield "FAILED", f"the result was not used; it stopped with {end.stop}, after {second.text[:200]!r}"
        elif any(isinstance(item, Reasoning) for item in reply.items) or "signature" in (calls[0].native or {}):
            yield "ok", "the reply was taken back with its reasoning"
        else:
            yield "unknown", "the reply was taken back, but held no reasoning"
        read = end.usage.cached_tokens
        yield "ok" if read else "unknown", f"{read:,} of {end.usage.input_tokens:,} tokens were read from it"

    def _try_image(self) -> Iterator[tuple[str, str]]:
        import PIL.Image  # noqa: PLC0415

        if not self._model.images:
            yield "unknown", "this model is sent no images"
            return
        PIL.Image.new("RGB", (64, 64), "#00a000").save(picture := BytesIO(), "PNG")
        items = Text("Name this image's colour, in one word."), Image("image/png", picture.getvalue())
        reply, _ = self._ask("", [Message(new_id(), "user", items)])
        yield "ok" if "green" in reply.text.lower() else "FAILED", f"it called a green square {reply.text[:200]!r}"

    def _ask(self, padding: str, messages: list[Message], *tools: ToolSpec) -> tuple[Message, ReplyEnd]:
        model, draft, end = self._model, Draft(), ReplyEnd()
        history, limit = prepare(messages, model.id, images=True), min(MAX_OUTPUT, model.max_output or MAX_OUTPUT)
        system = f"Be brief.{padding[: model.window]}"
        request = Request(model, system, history, tools, "step", self._key, self._effort, max_output=limit)
        for chunk in model.provider.stream(request, CancelToken()):
            if isinstance(chunk, TextDelta | ReasoningDelta):
                draft.extend(chunk)
            elif isinstance(chunk, ToolCall):
                draft.add(ToolCall(chunk.id or new_id(), chunk.name, chunk.arguments.strip() or "{}", chunk.native))
            elif isinstance(chunk, Text | Reasoning):
                draft.add(chunk)
            elif isinstance(chunk, ReplyEnd):
                end, self.usage = chunk, self.usage + chunk.usage
        return Message(new_id(), "assistant", draft.take(), origin=model.id), end
