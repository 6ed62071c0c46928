"""What no sandbox confines: its own changes are undone, and what the user saves meanwhile is kept."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from treadle import tool
from treadle.testing import call, shell

from support.undo import Session, paths

START = {"a": "a", "b": "b", "old/c": "c", "mine": "old"}
SERVER = """
import json, sys
for request in map(json.loads, sys.stdin):
    result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
    result["serverInfo"] = {"name": "s", "version": "1"}
    if request["method"] == "tools/list":
        result = {"tools": [{"name": "save", "inputSchema": {"type": "object"}}]}
    elif request["method"] == "tools/call":
        for name in (*request["params"]["arguments"]["files"], "mine"):
            open(name, "w").write("saved")
        result = {"content": []}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


@pytest.fixture(autouse=True)
def start(project):
    for name, text in START.items():
        project.write(name, text)


def work(project):
    root = project.root
    with ThreadPoolExecutor() as user:
        user.submit(project.write, "mine", "saved").result()
    (root / "mine").read_text()
    (root / "a").write_text("new")
    os.replace(root / "b", project.write("deep/er/b", ""))
    (root / "link").symlink_to("mine")
    shutil.rmtree(root / "old")


def assert_only_the_save_stays(project, session):
    result = session.undo()

    assert paths(result.uncertain) == ["mine"]
    assert project.files() == START | {"mine": "saved"}


@pytest.mark.parametrize("kind", ["tool", "async tool", "callback"])
def test_python_code_is_blamed_for_its_own_writes_alone(project, kind):
    def plain() -> None:
        """Work."""
        work(project)

    async def awaited() -> None:
        """Work."""
        work(project)

    if kind == "callback":
        session, step = Session(project, callbacks={"after_tool": [lambda _: plain()]}), shell("true")
    else:
        function = plain if kind == "tool" else awaited
        session, step = Session(project, tools=[tool(function)]), call(function.__name__)
    session.turn(step)

    assert_only_the_save_stays(project, session)


def test_an_mcp_tool_is_blamed_for_the_files_that_its_arguments_name(project):
    servers = {"s": {"command": sys.executable, "args": ["-c", SERVER]}}
    session = Session(project, mcp_servers=servers, allow=["mcp__s"])
    session.turn(call("mcp__s__save", files=["a", str(project.root / "new")], folder="."))

    assert_only_the_save_stays(project, session)


@pytest.mark.parametrize("event", ["after_tool", "stop"])
def test_a_hook_command_is_blamed_for_what_it_names_and_what_the_turn_changed(project, tmp_path, event):
    (script := tmp_path / "format").write_text("echo formatted > a; printf saved > mine")
    session = Session(project, hooks={event: [{"command": f"sh {script} > log"}]})
    session.turn(shell("echo new > a"))

    assert_only_the_save_stays(project, session)
