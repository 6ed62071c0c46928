"""Holds a turn's answer to the type or JSON Schema that was asked for."""

import re
from collections.abc import Callable
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError, TurnStopped
from treadle.kernel.hooks import Failure
from treadle.kernel.messages import note
from treadle.kernel.provider import Request
from treadle.kernel.state import Slot
from treadle.kernel.step import Step
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.thread import ThreadContext

MAX_RETRIES = 3
MAX_PROBLEMS = 5
MAX_PROBLEM_CHARACTERS = 400

SCHEMA = Slot[dict[str, Any] | None]("output_schema", dict[str, Any] | None, None)
"""That of the latest turn, for when it goes on after an interruption."""


class OutputShape:
    """What an answer must fit: a JSON Schema as a dict, a Pydantic model, or any type that msgspec decodes."""

    def __init__(self, output: Any) -> None:
        self.schema: dict[str, Any]
        self._decode: Callable[[str], Any]
        if isinstance(output, dict):
            self.schema, self._decode = output, _checker(output)
        elif hasattr(output, "model_json_schema"):
            self.schema, self._decode = output.model_json_schema(), output.model_validate_json
        else:
            try:
                self.schema, self._decode = msgspec.json.schema(output), msgspec.json.Decoder(output).decode
            except TypeError as error:
                raise ConfigError(f"{output!r} cannot be the type of an answer: {error}") from None
            if root := self.schema.pop("$ref", None):  # providers want the object itself at the root
                self.schema |= self.schema["$defs"][root.rpartition("/")[2]]
                if root not in repr(self.schema):
                    del self.schema["$defs"][root.rpartition("/")[2]]
        text = msgspec.json.encode(self.schema).decode()
        self.description = f"only JSON, with no other text, that fits this JSON Schema:\n{text}"

    def read(self, answer: str) -> Any:
        """The value, or a `ValueError` that tells the model what is wrong. A code fence around it is forgiven."""
        parts = re.split(r"(?m)^```\w*[ \r]*$", answer)
        try:
            return self._decode(parts[1] if len(parts) == 3 else answer)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(str(error)) from None


class StructuredOutput(Feature):
    """The check of an answer. Its schema is first given in words, as many servers that enforce one allow no calls."""

    def __init__(self, thread: ThreadContext) -> None:
        super().__init__(thread)
        self._shape: OutputShape | None = None
        self._misses = 0
        self._enforceable = True

    def before_turn(self, turn: Turn) -> None:
        shape, self._misses, self._enforceable = turn.output, 0, True
        if turn.continues and not shape and (schema := self.thread.get(SCHEMA)):
            shape = self._shape or OutputShape(schema)  # the type itself, if this process still has it
        if turn.kind == "chat":
            self._shape = shape
            self.thread.set(SCHEMA, shape and shape.schema)
        if shape:
            turn.offer(note(f"When the work is done, your final answer must be {shape.description}"))

    def before_request(self, request: Request, cancel: CancelToken) -> Request:
        if self._shape and self._misses and self._enforceable and request.purpose == "step":
            return replace(request, output_schema=self._shape.schema)
        return request

    def recover(self, failure: Failure) -> bool:
        """Go on without enforcing the schema. Each provider enforces only some schemas."""
        if not (self._misses and self._enforceable and failure.error.fault == "rejected"):
            return False
        self._enforceable = False
        return True

    def before_stop(self, turn: Turn, step: Step) -> str | None:
        if not self._shape or step.end.stop != "end_turn":
            return None
        try:
            turn.value = self._shape.read(step.reply.text)
        except ValueError as problem:
            self._misses += 1
            if self._misses > MAX_RETRIES:
                failure = f"The answer did not fit the schema in {self._misses} tries: {problem}"
                raise TurnStopped(failure, "error") from None
            return f"Your answer is not valid: {problem}\nAnswer again with {self._shape.description}"
        return None


def _checker(schema: dict[str, Any]) -> Callable[[str], Any]:
    from jsonschema import SchemaError, validators  # noqa: PLC0415
    from referencing import Registry  # noqa: PLC0415
    from referencing.exceptions import Unresolvable  # noqa: PLC0415

    kind = validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise ConfigError(f"The output schema is not valid at {error.json_path}: {error.message}") from None
    # With an empty registry, a `$ref` to a URL is never fetched.
    validator = kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)

    def check(text: str) -> Any:
        value = msgspec.json.decode(text)
        try:
            errors = list(islice(validator.iter_errors(value), MAX_PROBLEMS))
        except Unresolvable as error:
            raise ConfigError(f"The output schema refers to {error.ref}, which it does not hold.") from None
        if errors:
            raise ValueError("; ".join(f"{it.json_path}: {it.message[-MAX_PROBLEM_CHARACTERS:]}" for it in errors))
        return value

    return check
