"""What no sandbox confines: its own changes are undone, and what the user saves meanwhile is kept."""

import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from treadle import tool
from treadle.testing import call, shell

from support.undo import Session, paths, sparse

START = {"a": "a", "b": "b", "old/c": "c", "mine": "old"}
SERVER = """
import json, sys
for request in map(json.loads, sys.stdin):
    result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
    result["serverInfo"] = {"name": "s", "version": "1"}
    if request["method"] == "tools/list":
        result = {"tools": [{"name": "save", "inputSchema": {"type": "object"}}]}
    elif request["method"] == "tools/call":
        arguments = request["params"]["arguments"]
        for name, text in (*((name, arguments["text"]) for name in arguments["files"]), ("mine", "saved")):
            open(name, "w").write(text)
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
    (root / "a").touch()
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


@pytest.mark.parametrize("order", ["mine", "mine tools", "tools mine"])
def test_a_save_to_the_very_file_that_a_tool_is_given_is_kept(project, order):
    def append(word):
        with (project.root / "a").open("a") as file:
            file.write(f" {word}")

    @tool
    def extend(path: str) -> None:
        """Extend a file."""
        with ThreadPoolExecutor() as user:
            for word in order.split():
                user.submit(save, word).result() if word == "mine" else append(word)

    def save(word):
        began = time.time_ns()
        append(word)
        while (project.root / "a").stat().st_mtime_ns <= began:  # A file's time lags by up to a tick.
            (project.root / "a").touch()

    session = Session(project, tools=[extend])
    session.turn(call("extend", path="a"))

    assert paths(session.undo().uncertain) == ["a"]
    assert project.read("a") == f"a {order}"


@pytest.mark.parametrize("named", [None, "data", "data/huge"])
def test_with_nobody_to_ask_a_programs_tool_runs_beside_what_has_no_copy_unless_it_is_pointed_at_that(project, named):
    sparse(project, "data/huge", 5_000_000_000)

    @tool
    def tidy(target: str) -> None:
        """Tidy."""
        project.write("a", "tidy")

    session = Session(project, tools=[tidy])
    result = project.call(call("tidy", target=named or "a"), thread=session.thread)

    assert result.status == ("denied" if named else "success")
    assert "data/huge" in (result.output if named else "".join(session.warnings))
    assert session.undo().complete and project.read("a") == "a"


def test_an_mcp_tool_is_blamed_for_the_text_that_it_was_given_in_the_files_that_it_names(project):
    servers = {"s": {"command": sys.executable, "args": ["-c", SERVER]}}
    session = Session(project, mcp_servers=servers, allow=["mcp__s"])
    session.turn(call("mcp__s__save", files=["a", str(project.root / "new")], text="given", see=[".", "mine"]))

    assert_only_the_save_stays(project, session)


@pytest.mark.parametrize("event", ["after_tool", "stop"])
def test_a_hook_command_is_blamed_for_what_it_names_and_for_tidying_what_the_turn_changed(project, tmp_path, event):
    (script := tmp_path / "format").write_text("""echo '( "New", );' > a; printf saved > mine""")
    session = Session(project, hooks={event: [{"command": f"sh {script} > log"}]})
    session.turn(shell("echo new > a; chmod +x mine"))

    assert_only_the_save_stays(project, session)
