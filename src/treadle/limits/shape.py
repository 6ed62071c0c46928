"""A JSON Schema or a Python type, as something to check an answer with."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from treadle.kernel.errors import ConfigError

MOST_PROBLEMS = 5
LONGEST_PROBLEM = 400


class Shape:
    """From a JSON Schema as a dict, a Pydantic model, or any type that msgspec decodes, such as a dataclass."""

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

    def read(self, answer: str) -> Any:
        """The value, or a `ValueError` that tells the model what is wrong. A code fence around it is forgiven."""
        parts = re.split(r"(?m)^```\w*[ \r]*$", answer)
        try:
            return self._decode(parts[1] if len(parts) == 3 else answer)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(str(error)) from None


def _checker(schema: dict[str, Any]) -> Callable[[str], Any]:
    from jsonschema import SchemaError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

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
            problems = [f"{each.json_path}: {each.message[-LONGEST_PROBLEM:]}" for each in validator.iter_errors(value)]
        except Unresolvable as error:
            raise ConfigError(f"The output schema refers to {error.ref}, which it does not hold.") from None
        if problems:
            raise ValueError("; ".join(problems[:MOST_PROBLEMS]))
        return value

    return check
