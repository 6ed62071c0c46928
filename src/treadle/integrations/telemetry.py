"""OpenTelemetry spans for turns, model requests and tool calls, under the GenAI conventions."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from treadle.base.version import __version__
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError
from treadle.kernel.events import Event, TurnFinished, UsageUpdated
from treadle.kernel.hooks import Failure
from treadle.kernel.messages import Message, Reasoning, Text, ToolCall, ToolResult, Usage
from treadle.kernel.provider import Request
from treadle.kernel.step import Step
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Proceed

try:
    from opentelemetry import trace
    from opentelemetry.trace import Span, SpanKind, StatusCode
except ImportError:
    raise ConfigError('Telemetry needs the `otel` extra. In a clone of Treadle, run: pip install ".[otel]"') from None

Attributes = Mapping[str, str | float]
PROVIDERS = {"gemini": "gcp.gemini", "google": "gcp.gemini", "mistral": "mistral_ai", "xai": "x_ai"}
FINISH_REASONS = {"end_turn": "stop", "max_tokens": "length", "refusal": "content_filter"}


class Exporter:
    """Uses the program's own tracer provider if it has one. Otherwise spans go where the `OTEL_*` variables say."""

    def __init__(self) -> None:
        provider, self._own = trace.get_tracer_provider(), None
        if isinstance(provider, trace.ProxyTracerProvider):
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter  # noqa: PLC0415
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource  # noqa: PLC0415
            from opentelemetry.sdk.trace import TracerProvider  # noqa: PLC0415
            from opentelemetry.sdk.trace.export import BatchSpanProcessor  # noqa: PLC0415

            resource = Resource.create({"service.name": "treadle"}).merge(OTELResourceDetector().detect())
            provider = self._own = TracerProvider(resource=resource, shutdown_on_exit=False)
            provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self.tracer = provider.get_tracer("treadle", __version__)

    def close(self) -> None:
        if self._own:
            self._own.shutdown()


class Telemetry(Feature):
    """A thread's spans. What was said, sent or returned is in them only with `telemetry = "content"`."""

    def __init__(self, thread: ThreadContext, parent: Telemetry | None) -> None:
        super().__init__(thread)
        self._parent = parent
        self._tracer = thread.agent.service(Exporter).tracer
        self._turn: Span = trace.INVALID_SPAN
        self._requests: dict[int, tuple[Span, str]] = {}
        """The request that each worker has in flight, and its purpose."""
        self._answered: tuple[Span, int] | None = None
        """A step's request and when it ended. Its span waits for the step, which has the reply."""
        thread.engine.bus.listen(self._on_usage)

    def before_turn(self, turn: Turn) -> None:
        above = self._parent._turn if self._parent else trace.INVALID_SPAN
        self._turn = self._start("invoke_agent", "treadle", above, {"gen_ai.agent.name": "treadle"})

    def before_request(self, request: Request, cancel: CancelToken) -> Request:
        name, provider = request.model.name, _provider(request.model.id)
        asked: Attributes = {"gen_ai.request.model": name, "gen_ai.request.stream": True}
        span = self._start("chat", name, self._turn, {**asked, **provider, "treadle.purpose": request.purpose})
        if request.purpose == "step":  # only what is new, so that a trace grows no faster than its thread
            messages = request.messages
            start = next((at for at in range(len(messages), 0, -1) if messages[at - 1].role == "assistant"), 0)
            self._content(span, "gen_ai.input.messages", [*map(_message, messages[start:])])
        self._requests[threading.get_ident()] = span, request.purpose
        return request

    def recover(self, failure: Failure) -> bool:
        if request := self._requests.pop(threading.get_ident(), None):
            self._end(request[0], failure.error.fault, str(failure.error))
        return False

    def after_step(self, turn: Turn, step: Step) -> None:
        if self._answered:
            reason, span = "tool_call" if step.results else FINISH_REASONS[step.end.stop], self._answered[0]
            span.set_attribute("gen_ai.response.finish_reasons", [reason])
            self._content(span, "gen_ai.output.messages", [_message(step.reply) | {"finish_reason": reason}])
        self._end_step()

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        about = {"gen_ai.tool.name": call.tool.name, "gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"}
        span = self._start("execute_tool", call.tool.name, self._turn, about)
        # Spans of the user's own tools nest in it. An exception's message is content, so it is not recorded.
        with trace.use_span(span, record_exception=False, set_status_on_exception=False):
            result = proceed(call)
        self._content(span, "gen_ai.tool.call.arguments", call.arguments)
        if result.status == "success":
            self._content(span, "gen_ai.tool.call.result", result.output)
        self._end(span, "" if result.status == "success" else result.status, result.output)
        return result

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        self._end_step()
        while self._requests:
            self._end(self._requests.popitem()[1][0], result.stop)
        self._turn.set_attributes({**_usage(result.usage), "treadle.stop": result.stop})
        self._end(self._turn, "" if result.stop == "end_turn" else result.stop, result.error)
        return result

    def _on_usage(self, event: Event) -> None:
        if isinstance(event, UsageUpdated) and (request := self._requests.pop(threading.get_ident(), None)):
            span, purpose = request
            span.set_attributes(_usage(event.usage))
            self._turn.set_attributes(_provider(event.model))
            if purpose == "step":
                self._answered = span, time.time_ns()
            else:
                span.end()

    def _end_step(self) -> None:
        answered, self._answered = self._answered, None
        if answered:
            answered[0].end(answered[1])
        if request := self._requests.pop(threading.get_ident(), None):  # its stream was ended early
            request[0].end()

    def _start(self, operation: str, subject: str, parent: Span, attributes: Attributes) -> Span:
        common = {"gen_ai.operation.name": operation, "gen_ai.conversation.id": self.thread.header.id}
        kind = SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL
        context = trace.set_span_in_context(parent)
        return self._tracer.start_span(f"{operation} {subject}", context, kind, {**attributes, **common})

    def _end(self, span: Span, error: str, message: str = "") -> None:
        if error:
            span.set_attribute("error.type", error)
            told = self.thread.settings.telemetry == "content"
            span.set_status(StatusCode.ERROR, self.thread.redact(message) if told else None)
        span.end()

    def _content(self, span: Span, name: str, value: object) -> None:
        if self.thread.settings.telemetry == "content":
            text = value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=str).decode()
            span.set_attribute(name, self.thread.redact(text))


def _provider(model: str) -> Attributes:
    name = model.partition("/")[0]
    return {"gen_ai.provider.name": PROVIDERS.get(name, name)}


def _usage(usage: Usage) -> Attributes:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        **({} if usage.cost is None else {"treadle.cost_usd": usage.cost}),
    }


def _message(message: Message) -> dict[str, Any]:
    parts = []
    for item in message.items:
        match item:
            case Text() | Reasoning():
                parts.append({"type": "text" if isinstance(item, Text) else "reasoning", "content": item.text})
            case ToolCall():
                parts.append({"type": "tool_call", "id": item.id, "name": item.name, "arguments": item.arguments})
            case ToolResult():
                parts.append({"type": "tool_call_response", "id": item.call_id, "response": item.output})
    return {"role": message.role, "parts": parts}
