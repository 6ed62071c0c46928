"""Makes a tool of a function. One typed signature gives both its schema and its validation."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable
from copy import copy, deepcopy
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from pathlib import PurePath
from types import SimpleNamespace
from typing import (
    Annotated,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

import msgspec

from treadle.kernel.errors import ConfigError, ToolError
from treadle.kernel.events import ToolKind
from treadle.kernel.messages import Arguments, Diff, Image, ToolResult
from treadle.kernel.provider import ToolSpec
from treadle.runtime.tool import Call, Effects, Outcome, Reach, Tool, Traits

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
Function = Callable[..., Any]


class TraitOptions(TypedDict, total=False):
    """The keywords of `tool`, which are the fields of `Traits`."""

    kind: ToolKind
    reach: Reach
    read_only: bool
    parallel: bool
    needs_approval: bool
    safe: bool
    deferred: bool
    grammar: str
    advanced: tuple[str, ...]
    effects: Callable[[Call], Effects]
    propose: Callable[[Call], list[Diff]]
    preview: Callable[[Call], None]
    forward: Callable[[Arguments], tuple[str, Arguments]]
    adapt: Callable[[Arguments], Arguments]
    redirect: Callable[[Arguments], tuple[str, Arguments] | None]


class FunctionTool(Generic[P, R]):
    """A function as a tool. It can still be called as it was."""

    def __init__(self, function: Callable[P, R], traits: Traits, name: str | None = None) -> None:
        self.function = function
        self.traits = traits
        self.name: str = name or getattr(_inner(function), "__name__", type(function).__name__)
        if not (self.name.isascii() and self.name.replace("-", "_").isidentifier() and len(self.name) <= 64):
            raise ConfigError(f"A tool's name takes up to 64 letters, digits, - and _. Rename `{self.name}`.")
        self._signature = _Signature(function, self.name)
        self._as_method = _Signature(partial(function, None), self.name)  # type: ignore[arg-type]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(
        self: FunctionTool[Concatenate[Any, Q], R], instance: object, owner: Any = None
    ) -> FunctionTool[Q, R]: ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """On a class, it binds as the method would. All instances share the one schema."""
        if instance is None or not inspect.isfunction(self.function):
            return self
        bound = copy(self)
        bound.function, bound._signature = self.function.__get__(instance, owner), self._as_method
        return bound

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FunctionTool) and (self.function, self.traits) == (other.function, other.traits)

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def spec(self) -> ToolSpec:
        return msgspec.structs.replace(self._signature.spec, grammar=self.traits.grammar)

    def validate(self, arguments: Arguments) -> Arguments:
        try:
            return self._signature.convert(arguments)
        except msgspec.ValidationError as error:
            raise ToolError(f"Invalid arguments for {self.name}: {error}. Call it as {usage(self.spec)}") from None

    def run(self, call: Call) -> ToolResult | Outcome:
        named = call.arguments | {p.name: call for p in self._signature.parameters if p.annotation is Call}
        placed = [named.pop(p.name) for p in self._signature.parameters if p.kind is p.POSITIONAL_ONLY]
        function: Function = self.function
        value = function(*placed, **named)
        match call.thread.agent.awaited(value, call.cancel) if inspect.iscoroutine(value) else value:
            case ToolResult() | Outcome() as result:
                return result
            case Image() as image:
                return call.result("Here is the image.", images=[image])
            case str(text):
                return call.result(text)
            case None:
                return call.result("Done.")
            case other:
                return call.result(msgspec.json.encode(other, enc_hook=_encoded).decode())


class _Signature:
    """A function's parameters as a schema and its check. One typed `Call` is Treadle's to fill in, not the model's."""

    def __init__(self, function: Function, name: str) -> None:
        self.function, self.name = function, name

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

    def convert(self, arguments: Arguments) -> Arguments:
        required = self.spec.schema["required"]
        # Many models send null for an argument that they mean to leave out.
        given = {name: value for name, value in arguments.items() if value is not None or name in required}
        return msgspec.structs.asdict(msgspec.convert(given, self._struct, strict=False, dec_hook=_decoded))

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        """The parameters, with their types resolved. What a `partial` has filled in is not the model's to choose."""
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
    def _struct(self) -> type[msgspec.Struct]:
        members = [(p.name, *_field(p)) for p in self.parameters if p.annotation is not Call]
        return msgspec.defstruct("ToolArguments", members, kw_only=True, forbid_unknown_fields=True)


@overload
def tool(function: Callable[P, R], /) -> FunctionTool[P, R]: ...


@overload
def tool(
    *, name: str | None = None, **traits: Unpack[TraitOptions]
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...


def tool(function: Function | None = None, /, *, name: str | None = None, **traits: Any) -> Any:
    """Make a tool of a function, plain or async. Its docstring is the description, and the keywords are `Traits`.

    Describe a parameter with `Annotated[int, "text"]`. Return text, an `Image`, or any value that JSON can carry.
    """

    if unknown := traits.keys() - Traits.__struct_fields__:
        raise ConfigError(f"A tool has no trait `{unknown.pop()}`. Choose from: {', '.join(Traits.__struct_fields__)}.")
    make = partial(FunctionTool, traits=Traits(**traits), name=name)
    return make(function) if function else make


def as_tools(given: Iterable[Tool | Function]) -> dict[str, Tool]:
    """The tools by name. A bare function is taken as if it had `@tool`."""
    tools: dict[str, Tool] = {}
    for each in given:
        if not (hasattr(each, "traits") or callable(each)):
            raise ConfigError(f"`tools` takes functions, not {each!r}. A profile chooses among the built-in tools.")
        made = cast(Tool, each) if hasattr(each, "traits") else tool(each)
        if tools.setdefault(made.name, made) is not made:
            raise ConfigError(f"Two tools are named `{made.name}`. Rename one with tool(name=...).")
    return tools


def usage(spec: ToolSpec) -> str:
    """A one-line signature, with `?` after what is optional."""
    required = spec.schema.get("required", ())
    parameters = (
        f"{name}{'' if name in required else '?'}: {shape.get('type', 'value')}"
        for name, shape in spec.schema.get("properties", {}).items()
    )
    return f"{spec.name}({', '.join(parameters)})"


def _field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    """A parameter's type and default, for msgspec."""
    kind, default = parameter.annotation, parameter.default
    if _library(default) == "pydantic" and hasattr(default, "is_required"):  # a `Field`
        fresh = msgspec.field(default_factory=partial(default.get_default, call_default_factory=True))
        return _through_pydantic(Annotated[kind, default]), msgspec.NODEFAULT if default.is_required() else fresh
    if _libraries_in(kind) & {"pydantic", "annotated_types"}:  # msgspec would pass over their constraints in silence
        kind = _through_pydantic(kind)
    elif get_origin(kind) is Annotated:
        plain, *notes = get_args(kind)
        kind = Annotated[plain, *(msgspec.Meta(description=note) if isinstance(note, str) else note for note in notes)]
    if default is parameter.empty:
        return kind, msgspec.NODEFAULT
    if isinstance(default, Hashable) and not isinstance(default, PurePath):
        return kind, default
    return kind, msgspec.field(default_factory=partial(deepcopy, default))  # which also keeps it out of the schema


def _compact(shape: dict[str, Any]) -> dict[str, Any]:
    """Say `X` for an optional `X | None`, and leave out an empty default: every byte is in every request."""
    if "default" in shape and not shape["default"]:
        shape = {key: value for key, value in shape.items() if key != "default"}
        if len(choices := [choice for choice in shape.get("anyOf", ()) if choice != {"type": "null"}]) == 1:
            shape = choices[0] | {key: value for key, value in shape.items() if key != "anyOf"}
    if shape.get("type") == "object" and "properties" not in shape:  # else xAI takes it for an object with no keys
        return {"additionalProperties": True} | shape
    return shape


def _inner(function: Function) -> Function:
    return function.func if isinstance(function, partial) else function


# Paths, and pydantic's models and constraints, which msgspec does not know.


def _library(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _libraries_in(kind: Any) -> set[str]:
    """The libraries whose constraints a type carries, at any depth. A pydantic model checks its own."""
    parts = [kind]
    for part in parts:
        inner = [*get_args(part), getattr(part, "__value__", None)]
        if isinstance(part, type):
            inner += get_type_hints(part, include_extras=True).values()
            inner += [field.default for field in fields(part)] if is_dataclass(part) else []
        parts += [each for each in inner if not hasattr(each, "model_validate") and all(each is not p for p in parts)]
    return set() if hasattr(kind, "model_validate") else set(map(_library, parts))


def _through_pydantic(kind: Any) -> type:
    """A stand-in for `kind` that reads like a pydantic model, so that pydantic itself gives its schema and check."""
    from pydantic import TypeAdapter  # noqa: PLC0415

    if "msgspec" in _libraries_in(kind):
        raise TypeError("it mixes msgspec with pydantic, and neither checks the other's constraints")
    adapter = TypeAdapter(kind)
    words = [note for note in getattr(kind, "__metadata__", ()) if isinstance(note, str)]

    class Checked(metaclass=_AnyValue):
        model_validate = adapter.validate_python

        @staticmethod
        def model_json_schema() -> dict[str, Any]:
            return adapter.json_schema() | ({"description": words[0]} if words else {})

    return Checked


class _AnyValue(type):
    """msgspec wants a decoded value to be an instance of its declared type."""

    def __instancecheck__(cls, value: object) -> bool:
        return True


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
