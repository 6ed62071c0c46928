"""The stage that keeps known secrets out of requests, replies and results, and their placeholders out of files."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.base.secret_files import Secret
from treadle.base.secrets import PLACEHOLDER, RedactedStream, Redactor
from treadle.kernel.errors import ToolError
from treadle.kernel.events import ReasoningDelta, TextDelta
from treadle.kernel.hooks import TurnHooks
from treadle.kernel.messages import Arguments, Message, Reasoning, Text, ToolCall, ToolResult, encodable, map_strings
from treadle.kernel.provider import ArgumentsDelta, Chunk, Request
from treadle.kernel.state import Slot
from treadle.kernel.turn import Turn
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call

SecretsByFile = Mapping[str, list[Secret]]
Made = Callable[[Collection[str]], Collection[str]]
"""Gives those of some files that the agent made."""
SHOWN = Slot[list[str]]("redacted", list[str], [])
"""The placeholders that the model has seen. After a resume, the secrets that they stand for may be unknown."""
OWN = Slot[list[str]]("own_values", list[str], [], survives_undo=True)
"""The hashes of the values that look secret and that the agent made, so that they are still its own after a resume."""
WRITTEN_BACK = (
    "Not run: {placeholder} stands for a secret that you cannot see, and using it here would put the placeholder in "
    "the secret's place. Leave that text as it is: make a small edit that does not include it."
)


class Redaction(TurnHooks):
    def __init__(self, thread: ThreadContext) -> None:
        self._thread, self._secrets = thread, thread.secrets
        self._originals: dict[str, str] = {}
        """What the model really wrote in the latest step's calls, by its redacted form."""

    def request(self, request: Request, built: Request) -> Request:
        """The request with all that is new in it redacted. What the kernel `built` for a step was, as it entered."""
        clean = built if built.purpose == "step" else Request(built.model, "", self._thread.state.messages)
        changed: dict[str, Any] = {
            name: map_strings(getattr(request, name), self._secrets.redact)
            for name in ("system", "tools", "output_schema")
            if getattr(request, name) is not getattr(clean, name)
        }
        if request.messages is not clean.messages:
            changed["messages"] = self._thread.engine.redact_new(request.messages, clean.messages)
        return replace(request, **changed)

    def reply(self, request: Request, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        reply = _RedactedReply(self._secrets.redactor)
        if request.purpose == "step":
            self._originals = reply.originals
        return reply.stream(chunks)

    def restored(self, arguments: Arguments) -> Arguments:
        """A call's arguments as the model sent them, since the tool must get the real ones."""
        return map_strings(arguments, lambda text: self._originals.get(text, text)) if self._originals else arguments

    def result(self, result: ToolResult) -> ToolResult:
        result = map_strings(result, lambda text: self._secrets.redact(encodable(text)))
        self._note_placeholders(result.output)
        return result

    def learn(self, files: SecretsByFile) -> None:
        values, own = (each.value for secrets in files.values() for each in secrets), self._thread.get(OWN)
        self._secrets.public.known.update(value for value in values if own and _hashed(value) in own)
        self._secrets.add((secret[1:] for secrets in files.values() for secret in secrets), of_files=True)
        self._secrets.add(self._thread.models.keys.sent.copy())

    def learn_after(self, call: Call, before: SecretsByFile, after: SecretsByFile, made: Made) -> None:
        """Take in the secrets that appeared during a call, unless the call spelt them out or made their file."""
        old = {secret.value for secrets in before.values() for secret in secrets}
        if new := [(file, each.value) for file, secrets in after.items() for each in secrets if each.value not in old]:
            written, typed = made({file for file, _ in new}), "\n".join(map(str, call.arguments.values()))
            if own := {_hashed(value) for file, value in new if file in written or value in typed}:
                self._thread.set(OWN, sorted(own.union(self._thread.get(OWN))))
            self.learn(after)

    def refuse_placeholders(self, call: Call) -> None:
        """Raise `ToolError` if a call that can change files holds a placeholder."""
        if call.tool.traits.read_only or call.tool.traits.reach == "thread":
            return
        if "[redacted:" in (arguments := msgspec.json.encode(call.arguments, enc_hook=str).decode()):
            ours = self._secrets.redactor.names.union(self._thread.get(SHOWN))
            if found := next((found for found in re.finditer(PLACEHOLDER, arguments) if found[1] in ours), None):
                raise ToolError(WRITTEN_BACK.format(placeholder=found[0]))

    def before_turn(self, turn: Turn) -> None:
        self._secrets.refresh()

    def on_input(self, turn: Turn, message: Message) -> Message:
        self._note_placeholders(message.text)
        return message

    def _note_placeholders(self, text: str) -> None:
        if "[redacted:" in text:
            names = self._secrets.redactor.names.intersection(re.findall(PLACEHOLDER, text))
            self._thread.set(SHOWN, sorted(names.union(self._thread.get(SHOWN))))


def _hashed(value: str) -> str:
    from hashlib import sha256  # noqa: PLC0415

    return sha256(value.encode(errors="surrogateescape")).hexdigest()


class _RedactedReply:
    """What the model itself says in one reply, redacted before it is shown or kept."""

    def __init__(self, redactor: Redactor) -> None:
        self.originals: dict[str, str] = {}
        self._redactor = redactor
        self._prose = RedactedStream(redactor)
        self._kind: type[TextDelta | ReasoningDelta] = TextDelta
        self._drafts: defaultdict[str, RedactedStream] = defaultdict(lambda: RedactedStream(redactor))
        self._changed = False
        """Whether a finished part of the reply has been redacted."""

    def stream(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            yield from self._redacted(chunk)
        yield from self._held_back()

    def _redacted(self, chunk: Chunk) -> Iterator[Chunk]:
        if type(chunk) is not self._kind:
            yield from self._held_back()
        match chunk:
            case TextDelta() | ReasoningDelta():
                self._kind = type(chunk)
                if text := self._prose.feed(chunk.text):
                    yield self._kind(text)
            case ArgumentsDelta():
                yield replace(chunk, text=self._drafts[chunk.id].feed(chunk.text))
            case Reasoning():
                yield self._reasoning(chunk)
            case Text():
                yield replace(chunk, text=self._clean(chunk.text))
            case ToolCall():
                yield replace(chunk, arguments=self._arguments(chunk.arguments))
            case _:
                yield chunk

    def _held_back(self) -> Iterator[Chunk]:
        if text := self._prose.end():
            yield self._kind(text)

    def _reasoning(self, thought: Reasoning) -> Reasoning:
        """A signature covers its text and all before it, so from the first change on, reasoning goes unsigned."""
        text, native = map_strings((thought.text, thought.native), self._clean)  # some providers repeat the text there
        if self._changed and native:
            native = {"field": native["field"]} if "field" in native else None  # it only says where the text goes back
        return Reasoning(text, native)

    def _arguments(self, json: str) -> str:
        try:
            sent = msgspec.json.decode(json)
            clean = map_strings(sent, self._hide)
        except (ValueError, RecursionError):
            return self._clean(json)
        return json if clean == sent else msgspec.json.encode(clean).decode()

    def _hide(self, text: str) -> str:
        if (clean := self._clean(text)) != text:
            self.originals[clean] = text
        return clean

    def _clean(self, text: str) -> str:
        clean = self._redactor.redact(text)
        self._changed |= clean != text
        return clean
