"""Type checkers catch mistakes in a program, and the asyncio classes match the blocking ones."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import treadle
from treadle import AsyncAgent, TreadleError
from treadle.api import options
from treadle.base.config.layers import FIXED_AT_OPENING
from treadle.extend import Traits
from treadle.features import Settings
from treadle.runtime.function import TraitOptions
from treadle.testing import shell

from support.editor import installed

PROGRAM = """\
from dataclasses import dataclass
from pathlib import Path
from typing import assert_type

from treadle import Agent, Answer, AsyncAgent, Call, Checkpoints, Feature, Undo, tool
from treadle import Agnet  # wrong
from treadle.extend import Slot
from treadle.testing import ScriptedModel


@dataclass
class Bug:
    line: int


@tool
def ticket(number: int) -> str:
    return str(number)


@tool(name="ship", needs_approval=True)
async def deploy(call: Call, stage: str = "test") -> bool:
    assert_type(call.context(Bug), Bug)
    return True


@tool(readonly=True)  # wrong
def look() -> None: ...


VISITS = Slot("visits", int, 0, survives_undo=True)


class Counter(Feature):
    @tool(read_only=True)
    def count(self, more: int) -> int:
        self.thread.set(VISITS, self.thread.get(VISITS) + more)
        return self.thread.get(VISITS)


assert_type(ticket(1), str)
ticket("one")  # wrong
Agent(**ScriptedModel().options)
Agent(Path(), tools=[ticket, deploy, len], features=[Counter], on_approval=lambda asked: asked.tool == "ship")
Agent(mcp_servers={"docs": {"command": "docs"}}, deny=["rm"], max_cost=2, effort="high", writable_roots=[Path()])
"""
USE = """

{async_}def use_{agent}() -> None:
    {agent}(modle="a/b")  # wrong
    {agent}(max_steps="many")  # wrong
    {agent}(sandbox="readonly")  # wrong
    {agent}(on_approval=lambda _: "once")  # wrong
    {async_}with {agent}(model="a/b", sandbox="read-only") as agent:
        {await_}agent.thread(sandbx="off")  # wrong
        {await_}agent.thread(keys="key")  # wrong
        {await_}agent.thread(tools=["ticket"])  # wrong
        {await_}agent.resume(tools=[ticket], keys={{"a": "key"}}, context=Bug(1), env={{"A": "b"}})
        {await_}agent.resume("id", lfit=["deny"])  # wrong
        {await_}agent.resume("id", lift=["deny"], max_steps=3)
        thread = {await_}agent.thread(cwd="src", profile="plan")
        {await_}thread.undo(fils=False)  # wrong
        assert_type({await_}thread.undo("2", files=False), Undo)
        {await_}thread.configure(efort="low")  # wrong
        {await_}thread.configure(effort=3)  # wrong
        {await_}thread.configure(telemetry="off")  # wrong
        {await_}thread.configure(effort="low", tools=[ticket])
        assert_type(thread.feature(Checkpoints), Checkpoints)
        assert_type(thread.feature(Counter).count(1), int)
        assert_type(({await_}thread.run("go")).text, str)
        print(({await_}thread.run("go", output={{"type": "object"}})).value)
        if bug := ({await_}thread.run("go", output=Bug)).value:
            assert_type(bug.line, int)
            print(bug.column)  # wrong
        if queued := ({await_}thread.send("go", output=Bug).wait()).value:
            print(queued.column)  # wrong
        {async_}for event in thread.stream("go"):
            print(event.text)  # wrong
            if event.type == "text_delta":
                assert_type(event.text, str)
            elif event.type == "approval_requested":
                event.reply.send(Answer("once"))
                event.reply.send(Answer("yes"))  # wrong
"""


def mypy(file):
    words = [sys.executable, "-m", "mypy", "--strict", "--output", "json", file]
    report = subprocess.run(words, cwd=file.parent, capture_output=True, text=True).stdout
    return {each["line"]: each["message"] for each in map(json.loads, report.splitlines())}


def pyright(file):
    words = [installed(".bin/pyright"), "--outputjson", "--pythonpath", sys.executable, file]
    report = json.loads(subprocess.run(words, cwd=file.parent, capture_output=True).stdout)
    return {each["range"]["start"]["line"] + 1: each["message"] for each in report["generalDiagnostics"]}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("checker", [mypy, pyright])
def test_a_type_checker_finds_each_mistake_and_nothing_else(project, checker):
    text = PROGRAM + USE.format(agent="Agent", async_="", await_="")
    text += USE.format(agent="AsyncAgent", async_="async ", await_="await ")

    found = checker(project.write("program.py", text))

    lines = enumerate(text.splitlines(), 1)
    assert [(line, found.get(at)) for at, line in lines if line.endswith("# wrong") != (at in found)] == []


def test_the_typed_keywords_are_those_that_exist():
    settings = set(Settings.__struct_fields__)

    assert options.AgentOptions.__optional_keys__ == settings
    assert options.ThreadOptions.__optional_keys__ == settings - {"providers", "other_agents"}
    assert options.StepOptions.__optional_keys__ == settings - {"providers", "other_agents", *FIXED_AT_OPENING}
    assert TraitOptions.__optional_keys__ == set(Traits.__struct_fields__)


def test_no_import_of_treadle_is_excused_from_the_ban_on_late_imports():
    sources = Path(treadle.__file__).parent.rglob("*.py")
    excused = [line for file in sources for line in file.read_text().splitlines() if re.search("noqa.*PLC0415", line)]

    assert excused
    assert [line for line in excused if re.search(r"(from|import) (treadle|\.)", line)] == []


def test_an_async_thread_can_do_all_that_a_thread_can(project, model):
    model.replies(shell("touch made"), "done")

    async def use():
        async with AsyncAgent(project.root, **model.options) as agent:
            async with await agent.thread() as thread:
                assert [name for name in dir(thread.sync) if name[0] != "_" and not hasattr(thread, name)] == []
                events = thread.events()
                await thread.configure(effort="low")
                await thread.check()
                await thread.rename("Making")
                assert (await thread.send("go").wait()).text == "done"
                assert [diff.path for diff in await thread.diff()] == ["made"]
                await thread.undo()
                assert project.files() == {}
                await thread.redo()
                assert project.files() == {"made": ""}
            assert {"thread_started", "tool_finished", "turn_finished"} <= {event.type async for event in events}
            assert (thread.status, model.requests[0].effort) == ("closed", "low")
            with pytest.raises(TreadleError, match="closed"):
                await thread.run("more")
            assert (await agent.resume(thread.id)).title == "Making"

    asyncio.run(use())
