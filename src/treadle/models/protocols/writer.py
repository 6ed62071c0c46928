"""What every protocol's writer shares: a history that is encoded once, and forms that all providers accept."""

import re
import threading
from binascii import b2a_base64
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, get_args

import msgspec
from msgspec.structs import replace

from treadle.base.config.settings import Effort, ModelSettings
from treadle.kernel.messages import Image, Message, Text, ToolResult
from treadle.kernel.provider import Request, ToolSpec
from treadle.models.endpoint import Endpoint
from treadle.models.protocols.reader import Json as Json

Round = Sequence[Message]
"""A reply and all that follows it before the next. The first round has no reply."""

History = Sequence[msgspec.Raw]
"""A request's messages, each already in JSON."""

MAX_CACHED_THREADS = 64
MODEST_OUTPUT = 16_384
"""The output limit for a server that allows less than the model's maker does."""
NO_REPLY = Message("", "assistant", (Text("(no reply)"),))
TIERS = ("auto", "default", "flex", "priority", "fast", "ultrafast")
EFFORTS: tuple[str, ...] = get_args(Effort)
ABOUT_EFFORT = "(?i)effort|thinking.level|reasoning is mandatory|'{}' is not supported"
_IDLE_WITHOUT_EFFORT = r"gpt-5\.[1-4](?!.*(codex|pro|chat))"
"""The models that do not reason unless they are given a level."""
EXTRAS = {
    "summary": r"reasoning.summar",
    "eager_input_streaming": "eager_input_streaming",
    "stream_options": "stream_options",
    "prompt_cache_key": "prompt_cache_key",
    "ttl": r"\bttl\b",
    "long output": r"(?i)max_?(completion_|output_?)?tokens",
    "free form": r"(?i)\bcustom\b(?!\.)|grammar",
    "added tools": r"(?i)additional_tools|tool_addition|defer_loading|inline-tools|anthropic-beta|role\W+system",
    "tier": r"(?i)service.?tier|\bspeed\b|fast.mode",
}
"""Fields that a request can do without, and how a server that rejects one names it."""


class _Sent(NamedTuple):
    """A thread's last step."""

    messages: tuple[Message, ...] = ()
    history: History = ()
    effort: str | None = None
    first_effort: str | None = None
    """The request's own effort, which is a part of the cached prefix."""
    updated: bool = False
    """Whether the history has items that change the effort from there on."""


class Writer:
    """Writes the requests for one model. A subclass sets `_route`, and implements `_body` and `_encode`."""

    _route = ""
    _images_in_results = True
    _efforts = EFFORTS
    _can_add_tools = False
    _tiers: dict[str, str] | None = None

    def __init__(self, endpoint: Endpoint, model: str, facts: ModelSettings) -> None:
        self._endpoint, self._model, self._facts = endpoint, model, facts
        self._dialect = endpoint.preset.dialect
        # Mistral's rules live in its models' chat templates too, so they hold on any server.
        self._mistral = endpoint.preset.catalogue == "mistral" or "stral" in model.lower() or "xtral" in model.lower()
        self._efforts = self._dialect.efforts or self._efforts
        if self._dialect.tiers is not None:
            self._tiers = self._dialect.tiers
        self._rejected: set[str] = set()
        """The levels of effort and the `EXTRAS` that the server has turned down for this model."""
        self._encoded: dict[str, _Sent] = {}
        self._lock = threading.RLock()

    @property
    def url(self) -> str:
        return self._endpoint.url_of(self._route)

    def headers(self, request: Request) -> dict[str, str]:
        return {}

    def write(self, request: Request, **more: object) -> bytes:
        history = self._history(request)
        if (sent := self._sent(request)).updated:
            request = replace(request, effort=sent.first_effort)
        return msgspec.json.encode(present(self._body(request, history) | more))

    def tier(self, request: Request) -> str | None:
        """The provider's name for a common tier, or None if it has no such tier. Any other name is passed on."""
        tier = None if "tier" in self._rejected else request.service_tier
        return self._tiers.get(tier) if self._tiers is not None and tier in TIERS else tier

    def drop_rejected_fields(self, request: Request, sent: bytes, complaint: str) -> bool:
        """Do without what a server complains of, from now on. True if `request` now differs from what was `sent`.

        What is accepted varies by model, account and gateway, and no table of that stays true.
        """
        with self._lock:
            if self._sent(request).updated:  # whatever the complaint, since only some accounts take those items
                self._rejected.add("effort update")
                del self._encoded[request.cache_key]
            if self.write(request) == sent:  # else another thread has met the same complaint first
                self._rejected |= {name for name, words in EXTRAS.items() if re.search(words, complaint)}
                if (effort := self._effort(request)) and re.search(ABOUT_EFFORT.format(effort), complaint):
                    self._rejected.add(effort)
                if re.search(EXTRAS["added tools"], complaint):  # they are in the histories
                    self._encoded.clear()
            return self.write(request) != sent

    def restore_dropped_fields(self) -> None:
        with self._lock:
            if "added tools" in self._rejected:
                self._encoded.clear()
            self._rejected = set()

    def _body(self, request: Request, history: History) -> Json:
        """The request's fields. What may change between steps comes after the history, and None is left out."""
        raise NotImplementedError

    def _encode(self, messages: Round) -> Iterable[Json]:
        raise NotImplementedError

    def _history(self, request: Request) -> History:
        """The encoded messages. A thread's next request mostly adds one round to its last, so only that is encoded."""
        messages = tuple(request.messages)
        sent, update = self._sent(request), None
        added = messages[len(sent.messages) :]
        extends = messages[: len(sent.messages)] == sent.messages and not (added and added[0].role != "assistant")
        if extends and request.purpose == "step" and request.effort != sent.effort:
            # Such an item belongs before a user's message, and cannot turn reasoning on or off.
            fits = added and added[-1].role == "user" and "none" not in (request.effort, sent.first_effort)
            if fits and (level := self._effort(request)) and "effort update" not in self._rejected:
                update = None if self._found(added) else self._effort_update(level)
            extends = bool(update)
        if not extends:
            added, sent = messages, _Sent(first_effort=request.effort)
        starts = [index for index, message in enumerate(added) if not index or message.role == "assistant"]
        rounds = (self._fitted(added[start:end]) for start, end in pairwise([*starts, len(added)]))
        parts = [part for each in rounds for part in self._encode(each)]
        if update:
            parts.insert(-1, update)
        history = [*sent.history, *(msgspec.Raw(msgspec.json.encode(part)) for part in parts)]
        if request.purpose == "step":
            with self._lock:
                self._encoded.pop(request.cache_key, None)
                updated = sent.updated or bool(update)
                self._encoded[request.cache_key] = _Sent(messages, history, request.effort, sent.first_effort, updated)
                if len(self._encoded) > MAX_CACHED_THREADS:
                    del self._encoded[next(iter(self._encoded))]
        return history

    def _sent(self, request: Request) -> _Sent:
        return self._encoded.get(request.cache_key, _Sent())

    def _effort_update(self, level: str) -> Json | None:
        """The item that changes the effort in mid-history, and so keeps the cache, if the model takes one."""
        return None

    def _fitted(self, messages: Round) -> Round:
        fitted = messages if self._images_in_results else _with_images_apart(messages)
        return list(self._taking_turns(fitted)) if self._dialect.alternate else fitted

    def _taking_turns(self, messages: Round) -> Iterator[Message]:
        """The round with no two user's messages in a row, for chat templates that demand it.

        Notes join the message beside them. A second prompt follows an empty reply instead, since joining it would
        change a message that has already been sent.
        """
        held, prompted = messages[0], messages[0].role == "user" and messages[0].kind == "said"
        for message in messages[1:]:
            prompt = message.role == "user" and message.kind == "said"
            if held.role == message.role == "user" and not (prompt and prompted):
                held = replace(held, items=held.items + message.items)
            else:
                yield held
                if message.role == "user" and (held.role == "user" or (held.role == "tool" and self._mistral)):
                    yield NO_REPLY
                held = message
            prompted |= prompt
        yield held

    def _call_id(self, id: str) -> str:
        if re.fullmatch("[A-Za-z0-9]{9}" if self._mistral else "[A-Za-z0-9_-]{1,40}", id):
            return id
        from hashlib import sha256  # noqa: PLC0415

        return sha256(id.encode()).hexdigest()[:9]

    def _extra(self, name: str, value: object) -> Json:
        return {name: value} if value and name not in self._rejected else {}

    @property
    def _adds_tools(self) -> bool:
        return self._can_add_tools and self._dialect.vendor_tools and "added tools" not in self._rejected

    def _found(self, messages: Round) -> list[ToolSpec]:
        """The tools that this round's results add to those of the request."""
        found = {tool.name: tool for message in messages for result in message.results for tool in result.tools}
        return [tool for name, tool in found.items() if self._adds_tools and tool_name(name) == name]

    def _limit(self, request: Request) -> int | None:
        limit = request.max_output or request.model.max_output
        return min(limit, MODEST_OUTPUT) if limit and "long output" in self._rejected else limit

    def _effort(self, request: Request) -> str | None:
        """The accepted level that is nearest to the one asked for, and the higher of two as near."""
        idle = request.cache_key and re.search(_IDLE_WITHOUT_EFFORT, self._model)
        if not (request.effort or idle) or self._facts.reasoning is False:
            return None
        wanted = EFFORTS.index(request.effort or "medium")
        # A little reasoning is nearer to a lot than to none.
        levels = [level for level in self._efforts if level not in self._rejected and (level != "none" or not wanted)]
        return min(reversed(levels), key=lambda level: abs(EFFORTS.index(level) - wanted), default=None)


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def declared(tool: ToolSpec, schema_field: str) -> Json:
    return {"name": tool.name, "description": tool.description, schema_field: tool.schema}


def tool_name(name: str) -> str:
    """The name in a form that every provider takes back, whatever the model called the tool."""
    return re.sub("[^A-Za-z0-9_-]|^(?=[0-9-])", "_", name)[:64]


def output_of(result: ToolResult) -> str:
    return result.output if result.output and not result.output.isspace() else "(no output)"


def base64(image: Image) -> str:
    return b2a_base64(image.data, newline=False).decode()


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{base64(image)}"


def images_of(message: Message) -> list[Image]:
    return [item for item in message.items if isinstance(item, Image)]


def _with_images_apart(messages: Round) -> list[Message]:
    """The round with its results' images in a user's message, for protocols whose results hold only text."""
    images = [image for message in messages for result in message.results for image in result.images]
    if not images:
        return list(messages)
    end = 1 + sum(message.role == "tool" for message in messages)
    shown = Message("", "user", (Text("The images from the tool results above:"), *images), "note")
    return [*messages[:end], shown, *messages[end:]]
