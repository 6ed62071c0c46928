from __future__ import annotations

import ast
import asyncio
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import jsonschema
import pydantic
import pytest

import treadle
from treadle import AsyncAgent, ConfigError, tool
from treadle.base.coroutines import Coroutines
from treadle.testing import call, shell

if TYPE_CHECKING:
    from decimal import Decimal


@dataclass
class Point:
    x: int


class Tag(pydantic.BaseModel):
    name: str


class Ticket(pydantic.BaseModel):
    number: int = pydantic.Field(gt=0)
    tags: list[Tag] = []


class Tracker:
    prefix = "T"

    def plain(self, number: int) -> str:
        return f"{self.prefix}{number}"

    @tool(read_only=True)
    def decorated(self, number: int) -> str:
        return f"{self.prefix}{number}"

    def __call__(self, number: int) -> str:
        return f"{self.prefix}{number}"


def labelled(number: int, prefix: Decimal) -> Decimal:
    """Label a number."""
    return f"{prefix}{number}"


def placed(number: int, /, prefixes: list[str] = ["T"]):  # noqa: B006
    return f"{prefixes[0]}{number}"


def shift(point: Point):
    return Point(point.x + 1)


def file(ticket: Ticket | None = None):
    return ticket.tags[0]


def suffix(name: Path, folder: Path = Path("src")):
    return str(folder / name.with_suffix(".c"))


@pytest.mark.parametrize(
    ("function", "arguments", "output"),
    [
        (Tracker().plain, {"number": 1}, "T1"),
        (Tracker().decorated, {"number": 1}, "T1"),
        (Tracker(), {"number": 1}, "T1"),
        (partial(labelled, prefix="T"), {"number": 1}, "T1"),
        (placed, {"number": 1}, "T1"),
        (shift, {"point": {"x": 1}}, '{"x":2}'),
        (file, {"ticket": {"number": 1, "tags": [{"name": "bug"}]}}, '{"name":"bug"}'),
        (suffix, {"name": "a.h"}, "src/a.c"),
    ],
)
def test_any_callable_with_a_typed_signature_is_a_tool(project, model, function, arguments, output):
    agent = project.agent(tools=[function])

    result = project.call(call(*agent.tools, **arguments), thread=agent.thread())

    assert (result.output, result.status) == (output, "success")
    jsonschema.validate(arguments, model.requests[0].tools[-1].schema)


def test_a_model_cannot_override_a_partial_or_break_a_pydantic_rule(project, model):
    thread = project.agent(tools=[partial(labelled, prefix="T"), file]).thread()

    project.call(call("labelled", number=1, prefix="X"), call("file", ticket={"number": 0}), thread=thread)

    assert "unknown field `prefix`" in model.results[0].output
    assert "greater than 0" in model.results[1].output
    assert not any(result.ran for result in model.results)


@pytest.mark.parametrize(
    ("tools", "advice"),
    [([labelled], "The type of `prefix`"), (["shell"], "takes functions"), ([shift, shift], "Two tools are named")],
)
def test_a_tool_that_cannot_work_is_explained(project, tools, advice):
    with pytest.raises(ConfigError, match=advice):
        project.agent(tools=tools).thread().check()


def test_async_tools_share_one_loop(project):
    loops = []

    async def look():
        loops.append(asyncio.get_running_loop())

    project.call(call("look"), call("look"), thread=project.agent(tools=[look]).thread())

    assert loops[0] is loops[1]


def test_async_tools_and_callbacks_run_on_an_asyncio_programs_loop(project, model):
    loops = []

    async def look(request=None):
        loops.append(asyncio.get_running_loop())
        return True

    async def main():
        tools = [tool(needs_approval=True)(look)]
        async with AsyncAgent(project.root, tools=tools, on_approval=look, **model.options) as agent:
            await (await agent.thread()).run("go")
        return asyncio.get_running_loop()

    model.replies(call("look"), "done")

    assert [asyncio.run(main())] * 2 == loops


def test_a_check_and_a_hook_may_be_set_after_the_thread_has_opened(project, model):
    model.replies(shell("touch made"), "done")
    hooks = {"before_tool": [{"command": "exit 2"}]}

    project.thread.configure(until="false", until_rounds=1, hooks=hooks)

    assert (project.thread.run("go").stop, model.results[0].status, project.files()) == ("limit", "denied", {})


@pytest.mark.parametrize(
    "change", [{"providers": {}}, {"mcp_servers": {"a": {"command": "a"}}}, {"telemetry": "spans"}]
)
def test_a_change_that_could_not_take_effect_is_refused(project, change):
    with pytest.raises(ConfigError, match=f"`{next(iter(change))}`"):
        project.thread.configure(**change)


def test_an_agent_that_is_never_closed_is_closed_when_the_program_ends(project, tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    program = """
from treadle import Agent, Feature
from treadle.sandbox import scratch
from treadle.testing import ScriptedModel, shell
scratch._TIDY_SECONDS = 60
class Witness(Feature):
    def close(self): print("closed")
model = ScriptedModel(shell("sleep 600", background=True), "done")
print(Agent(features=[Witness], **model.options).thread(ephemeral=True).run("go").text)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=project.root, capture_output=True, text=True)

    assert (done.stdout, done.stderr, list(temporary.iterdir())) == ("done\nclosed\n", "", [])


def test_a_closed_agent_starts_no_service_that_nothing_would_close(project):
    agent = project.agent()
    agent.close()

    with pytest.raises(treadle.TreadleError, match="closed"):
        agent.service(Coroutines)


def test_each_main_name_loads_as_what_a_type_checker_takes_it_for():
    imports = (node for node in ast.walk(ast.parse(Path(treadle.__file__).read_text())) if type(node) is ast.ImportFrom)
    homes = {name.name: node.module for node in imports for name in node.names if name.name in treadle.__all__}

    assert homes.keys() == set(treadle.__all__)
    assert [
        name for name, home in homes.items() if getattr(treadle, name) is not getattr(import_module(home), name)
    ] == []
