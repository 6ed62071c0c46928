"""The bounds on a tool's parameter hold, and the model is told of them."""

import json
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, NotRequired

import msgspec
import pydantic
import pytest
from annotated_types import Interval, Le
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, conint
from typing_extensions import TypeAliasType, TypedDict

from treadle import ConfigError, ToolError, tool
from treadle.testing import call

Small = Annotated[int, Field(le=10)]
NO_DEFAULT = object()


class Model(BaseModel):
    size: int = Field(le=10)


@dataclass
class Plain:
    size: Small


@dataclass
class Defaulted:
    size: int = Field(1, le=10)


@pydantic.dataclasses.dataclass
class Checked:
    size: int = Field(le=10)


@dataclass
class Tree:
    size: Small = 0
    children: list["Tree"] = field(default_factory=list)


@dataclass
class NativeTree:
    children: list["NativeTree"] = field(default_factory=list)
    size: Annotated[int, msgspec.Meta(le=10)] = 0


class Table(TypedDict):
    size: NotRequired[Small]


class Row(NamedTuple):
    size: Small


class Mixed(msgspec.Struct):
    size: Small


def alone(number):
    return number


def sized(number):
    return {"size": number}


CASES = {
    "Field": (Small, NO_DEFAULT, alone),
    "Field and words": (Annotated[int, "how many", Field(le=10)], 1, alone),
    "Field as the default": (int, Field(le=10), alone),
    "Field with a default": (int, Field(3, le=10), alone),
    "conint": (conint(le=10), NO_DEFAULT, alone),
    "Le": (Annotated[int, Le(10)], NO_DEFAULT, alone),
    "Interval": (Annotated[int, Interval(ge=0, le=10)], NO_DEFAULT, alone),
    "Meta": (Annotated[int, msgspec.Meta(le=10)], NO_DEFAULT, alone),
    "alias": (TypeAliasType("Few", Small), NO_DEFAULT, alone),
    "optional": (Small | None, None, alone),
    "length": (Annotated[str, Field(max_length=10)], NO_DEFAULT, lambda number: "x" * number),
    "nested": (dict[str, list[Small]], NO_DEFAULT, lambda number: {"a": [number]}),
    "model": (Model, NO_DEFAULT, sized),
    "models": (list[Model], NO_DEFAULT, lambda number: [sized(number)]),
    "dataclass": (Plain, NO_DEFAULT, sized),
    "dataclass with a Field": (Defaulted, NO_DEFAULT, sized),
    "pydantic dataclass": (Checked, NO_DEFAULT, sized),
    "recursive dataclass": (Tree, NO_DEFAULT, lambda number: {"children": [sized(number)]}),
    "recursive dataclass with Meta": (NativeTree, NO_DEFAULT, lambda number: {"children": [sized(number)]}),
    "typed dict": (Table, NO_DEFAULT, sized),
    "named tuple": (Row, NO_DEFAULT, lambda number: [number]),
}


def tool_taking(kind, default=NO_DEFAULT):
    def order(amount):
        return "ordered"

    order.__annotations__ = {"amount": kind}
    order.__defaults__ = () if default is NO_DEFAULT else (default,)
    return tool(order)


@pytest.mark.parametrize("name", CASES)
def test_a_bound_holds_and_is_in_the_schema(project, model, name):
    kind, default, shaped = CASES[name]
    thread = project.agent(tools=[tool_taking(kind, default)], checkpoints=False).thread()

    project.call(call("order", amount=shaped(10)), call("order", amount=shaped(11)), thread=thread)

    within, beyond = model.results
    assert (within.output, beyond.status) == ("ordered", "error")
    assert "Invalid arguments" in beyond.output and "10" in beyond.output
    (spec,) = [spec for spec in model.requests[0].tools if spec.name == "order"]
    fits = Draft202012Validator(json.loads(json.dumps(spec.schema))).is_valid
    assert (fits({"amount": shaped(10)}), fits({"amount": shaped(11)})) == (True, False)


@pytest.mark.parametrize(
    "kind", [Mixed, Annotated[int, msgspec.Meta(le=10), Field(ge=0)]], ids=["in a Struct", "beside Meta"]
)
def test_a_mix_of_libraries_is_refused_rather_than_half_checked(kind):
    with pytest.raises(ConfigError, match="order"):
        tool_taking(kind).validate({"amount": 11})


def test_a_bounded_parameter_gets_its_own_default_each_time():
    order = tool_taking(list[int], Field(default_factory=list, max_length=3))

    order.validate({})["amount"].append(1)

    assert order.validate({}) == {"amount": []}
    with pytest.raises(ToolError):
        order.validate({"amount": [1, 2, 3, 4]})
