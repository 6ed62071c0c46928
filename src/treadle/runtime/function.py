"""Makes a tool of a function. One typed signature gives both its schema and its validation."""

import inspect
from collections.abc import Callable, Hashable
from copy import deepcopy
from functools import cached_property, partial
from pathlib import PurePath
from types import SimpleNamespace
from typing import Annotated, Any, cast, get_args, get_origin, get_type_hints, overload

import msgspec

from treadle.kernel.errors import ConfigError, ToolError
from treadle.kernel.messages import Image, ToolResult
from treadle.kernel.provider import ToolSpec
from treadle.kernel.tool import Arguments, Call, Traits
from treadle.runtime.thread import Feature, ThreadContext
from treadle.runtime.toolbox import Function


class FunctionTool:
    """A parameter typed `Call`, `ThreadContext` or as a feature is filled in by Treadle. The model fills in the rest."""

    def __init__(self, function: Function, traits: Traits, name: str | None = None) -> None:
        self.function = function
        self.traits = traits
        self.name = name or getattr(_inner(function), "__name__", type(function).__name__)
        if not (self.name.isascii() and self.name.replace("-", "_").isidentifier() and len(self.name) <= 64):
            raise ConfigError(f"A tool's name takes up to 64 letters, digits, - and _. Rename `{self.name}`.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool":
        """On a class, it binds as the method would."""
        if instance is None or not inspect.isfunction(self.function):
            return self
        return FunctionTool(self.function.__get__(instance, owner), self.traits, self.name)

    @cached_property
    def spec(self) -> ToolSpec:
        definitions: dict[str, Any] = {}
        try:
            _, shapes = msgspec.json.schema_components([self._struct], schema_hook=partial(_schema, definitions))
        except (TypeError, NameError) as error:
            raise ConfigError(f"The tool `{self.name}` has a parameter that JSON cannot carry: {error}") from None
        schema = shapes.pop(self._struct.__name__)
        shapes |= definitions
        properties = {name: _compact(shape) for name, shape in schema["properties"].items()}
        schema = {"type": "object", "properties": properties, "required": schema["required"]}
        description = inspect.cleandoc(_inner(self.function).__doc__ or self.name)
        return ToolSpec(self.name, description, schema | {"$defs": shapes} if shapes else schema)

    def validate(self, arguments: Arguments) -> Arguments:
        required = self.spec.schema["required"]
        # Many models send null for an argument that they mean to leave out.
        given = {name: value for name, value in arguments.items() if value is not None or name in required}
        try:
            return msgspec.structs.asdict(msgspec.convert(given, self._struct, strict=False, dec_hook=_decoded))
        except msgspec.ValidationError as error:
            raise ToolError(f"Invalid arguments for {self.name}: {error}. Call it as {usage(self.spec)}") from None

    def run(self, call: Call) -> ToolResult:
        scope = cast(ThreadContext, call.engine.outfit)
        known = {Call: call, ThreadContext: scope}
        supplied = {name: known.get(kind) or scope.feature(kind) for name, kind in self._supplied.items()}
        named = call.arguments | supplied
        placed = [named.pop(p.name) for p in self._parameters if p.kind is p.POSITIONAL_ONLY]
        match scope.awaited(self.function(*placed, **named), call.cancel):
            case ToolResult() as result:
                return result
            case Image() as image:
                return call.result("Here is the image.", images=[image])
            case str(text):
                return call.result(text)
            case None:
                return call.result("Done.")
            case other:
                return call.result(msgspec.json.encode(other, enc_hook=_encoded).decode())

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        """With their types resolved. What a `partial` has filled in is not the model's to choose."""
        fixed = self.function.keywords if isinstance(self.function, partial) else {}
        return [
            p.replace(annotation=self._resolved(p))
            for p in inspect.signature(self.function).parameters.values()
            if p.name not in fixed and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]

    def _resolved(self, parameter: inspect.Parameter) -> Any:
        """One at a time, since the rest of a signature may name types that exist only for a type checker."""
        if parameter.annotation is parameter.empty:
            return Any
        function = inspect.unwrap(_inner(self.function))
        names = getattr(function if inspect.isroutine(function) else type(function).__call__, "__globals__", {})
        alone = SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
        try:
            return get_type_hints(alone, names, include_extras=True)[parameter.name]
        except NameError as error:
            raise ConfigError(
                f"The type of `{parameter.name}` in the tool `{self.name}` cannot be found: {error}. "
                "Define or import it at the top level of the tool's module."
            ) from None

    @cached_property
    def _supplied(self) -> dict[str, Any]:
        kinds = {p.name: p.annotation for p in self._parameters if type(p.annotation) is type}
        return {name: kind for name, kind in kinds.items() if issubclass(kind, Call | ThreadContext | Feature)}

    @cached_property
    def _struct(self) -> type[msgspec.Struct]:
        fields = [
            (p.name, _described(p.annotation), _default(p)) for p in self._parameters if p.name not in self._supplied
        ]
        return msgspec.defstruct("ToolArguments", fields, kw_only=True, forbid_unknown_fields=True)


@overload
def tool(function: Function, /) -> FunctionTool: ...
@overload
def tool(*, name: str | None = None, **traits: Any) -> Callable[[Function], FunctionTool]: ...
def tool(
    function: Function | None = None, /, *, name: str | None = None, **traits: Any
) -> FunctionTool | Callable[[Function], FunctionTool]:
    """Make a tool of a function, plain or async. Its docstring is the description, and the keywords are `Traits`.

    Describe a parameter with `Annotated[int, "text"]`. Return text, an `Image`, or any value that JSON can carry.
    """

    def make(function: Function) -> FunctionTool:
        return FunctionTool(function, Traits(**traits), name)

    return make(function) if function else make


def usage(spec: ToolSpec) -> str:
    """A one-line signature, with `?` after what is optional."""
    required = spec.schema.get("required", ())
    parameters = (
        f"{name}{'' if name in required else '?'}: {shape.get('type', 'value')}"
        for name, shape in spec.schema.get("properties", {}).items()
    )
    return f"{spec.name}({', '.join(parameters)})"


def _described(kind: Any) -> Any:
    if get_origin(kind) is not Annotated:
        return kind
    plain, *notes = get_args(kind)
    return Annotated[plain, *(msgspec.Meta(description=note) if isinstance(note, str) else note for note in notes)]


def _compact(shape: dict[str, Any]) -> dict[str, Any]:
    """Say `X` for an optional `X | None`, and leave out an empty default: every byte is in every request."""
    if "default" in shape and not shape["default"]:
        shape = {key: value for key, value in shape.items() if key != "default"}
        if len(choices := [choice for choice in shape.get("anyOf", ()) if choice != {"type": "null"}]) == 1:
            shape = choices[0] | {key: value for key, value in shape.items() if key != "anyOf"}
    return shape


def _inner(function: Function) -> Function:
    return function.func if isinstance(function, partial) else function


def _default(parameter: inspect.Parameter) -> Any:
    if parameter.default is parameter.empty:
        return msgspec.NODEFAULT
    if isinstance(parameter.default, Hashable) and not isinstance(parameter.default, PurePath):
        return parameter.default
    return msgspec.field(default_factory=partial(deepcopy, parameter.default))  # which also keeps it out of the schema


# Paths and pydantic's models, which msgspec does not know.


def _schema(definitions: dict[str, Any], kind: Any) -> dict[str, Any]:
    if issubclass(kind, PurePath):
        return {"type": "string"}
    if not hasattr(kind, "model_json_schema"):
        raise NotImplementedError
    schema: dict[str, Any] = kind.model_json_schema()
    definitions |= schema.pop("$defs", {})
    return schema


def _decoded(kind: Any, value: Any) -> Any:
    return kind(value) if issubclass(kind, PurePath) else kind.model_validate(value)


def _encoded(value: Any) -> Any:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)
