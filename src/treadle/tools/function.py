"""Makes a tool of a function. One typed signature gives both its schema and its validation."""

import inspect
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, cast, get_args, get_origin, get_type_hints, overload

import msgspec

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ConfigError, ToolError
from treadle.kernel.messages import Image, ToolResult
from treadle.kernel.provider import ToolSpec
from treadle.kernel.tool import Arguments, Call, Traits
from treadle.scope import Feature, Scope

Function = Callable[..., Any]


class FunctionTool:
    """A parameter typed `Call`, `Scope` or as a feature is filled in by Treadle. The model fills in the rest."""

    def __init__(self, function: Function, traits: Traits, name: str | None = None) -> None:
        self.function = function
        self.traits = traits
        self.name = name or function.__name__
        if not (self.name.isascii() and self.name.replace("-", "_").isidentifier() and len(self.name) <= 64):
            raise ConfigError(f"A tool's name takes up to 64 letters, digits, - and _. Rename `{self.name}`.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @cached_property
    def spec(self) -> ToolSpec:
        try:
            _, shapes = msgspec.json.schema_components([self._struct])
        except TypeError as error:
            raise ConfigError(f"The tool `{self.name}` has a parameter that JSON cannot carry: {error}") from None
        schema = shapes.pop(self._struct.__name__)
        properties = {name: _compact(shape) for name, shape in schema["properties"].items()}
        schema = {"type": "object", "properties": properties, "required": schema["required"]}
        description = inspect.cleandoc(self.function.__doc__ or self.name)
        return ToolSpec(self.name, description, schema | {"$defs": shapes} if shapes else schema)

    def validate(self, arguments: Arguments) -> Arguments:
        required = self.spec.schema["required"]
        # Many models send null for an argument that they mean to leave out.
        given = {name: value for name, value in arguments.items() if value is not None or name in required}
        try:
            return msgspec.structs.asdict(msgspec.convert(given, self._struct, strict=False))
        except msgspec.ValidationError as error:
            raise ToolError(f"Invalid arguments for {self.name}: {error}. Call it as {usage(self.spec)}") from None

    def run(self, call: Call) -> ToolResult:
        scope = cast(Scope, call.engine.outfit)
        known = {Call: call, Scope: scope}
        supplied = {name: known.get(kind) or scope.feature(kind) for name, kind in self._supplied.items()}
        value = self.function(**call.arguments, **supplied)
        match _awaited(value, call.cancel) if inspect.iscoroutine(value) else value:
            case ToolResult() as result:
                return result
            case Image() as image:
                return call.result("Here is the image.", images=[image])
            case str(text):
                return call.result(text)
            case None:
                return call.result("Done.")
            case other:
                return call.result(msgspec.json.encode(other, enc_hook=str).decode())

    @cached_property
    def _hints(self) -> dict[str, Any]:
        hints = get_type_hints(self.function, include_extras=True)
        return {name: kind for name, kind in hints.items() if name != "return"}

    @cached_property
    def _supplied(self) -> dict[str, Any]:
        return {
            name: kind
            for name, kind in self._hints.items()
            if type(kind) is type and issubclass(kind, Call | Scope | Feature)
        }

    @cached_property
    def _struct(self) -> type[msgspec.Struct]:
        fields = [
            (p.name, _described(self._hints.get(p.name, Any)), msgspec.NODEFAULT if p.default is p.empty else p.default)
            for p in inspect.signature(self.function).parameters.values()
            if p.name not in self._supplied and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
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


def _awaited(coroutine: Coroutine[Any, Any, Any], cancel: CancelToken) -> Any:
    import asyncio

    async def cancellable() -> Any:
        task = asyncio.ensure_future(coroutine)
        with cancel.on_cancel(lambda: task.get_loop().call_soon_threadsafe(task.cancel)):
            return await task

    with suppress(asyncio.CancelledError):
        return asyncio.run(cancellable())
    raise Cancelled
