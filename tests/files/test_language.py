import fcntl
import sys

import pytest

from treadle.testing import call, shell

pytest.importorskip("pylsp")
pytest.importorskip("pyflakes")


def serving(project, command, *args):
    return project.agent(language_servers={"python": {"command": command, "args": args, "extensions": ["py"]}}).thread()


@pytest.fixture
def ask(project, monkeypatch):
    monkeypatch.setattr("treadle.tools.language.queries.EDIT_SECONDS", 30)  # A busy machine loads pyflakes slowly.
    project.write("shapes.py", "import os\r\n\r\n\r\ndef area(side):\r\n    return side * side\r\n")
    project.write("my app.py", "from shapes import area\n\nprint('area', area(2))")
    thread = serving(project, sys.executable, "-m", "pylsp")
    return lambda *calls: project.call(*calls, thread=thread)


def test_an_edit_reports_only_the_problems_that_it_brings(ask):
    broken = ask(call("edit", path="shapes.py", old_text="side * side", new_text="side * sied"))
    listed = ask(call("diagnostics", path="shapes.py"))
    mended = ask(call("edit", path="shapes.py", old_text="sied", new_text="side"))

    assert broken.output == "Edited shapes.py\n\nNew problems:\nshapes.py:5: error: undefined name 'sied'"
    assert listed.output.endswith("'sied'\nshapes.py:1: warning: 'os' imported but unused")
    assert mended.output == "Edited shapes.py"


def test_a_name_is_found_and_renamed_across_files_as_they_are_now(ask, project):
    place = {"path": "my app.py", "line": 1, "symbol": "area"}

    assert ask(call("definition", **place)).output == "shapes.py:4:def area(side):"
    assert "It is on lines 1, 3" in ask(call("definition", **place | {"line": 2})).output
    uses = ask(shell("printf '\\narea(3)' >> 'my app.py'"), call("references", **place)).output
    assert [line.rsplit(":", 1)[0] for line in uses.split("\n")[:3]] == ["my app.py:1", "my app.py:3", "my app.py:4"]

    renamed = ask(call("rename", **place, new_name="size"))

    assert len(renamed.diffs) == 2
    assert project.files() == {
        "shapes.py": "import os\r\n\r\n\r\ndef size(side):\r\n    return side * side\r\n",
        "my app.py": "from shapes import size\n\nprint('area', size(2))\nsize(3)",
    }


MISCOUNTING = """
import json, sys
while header := sys.stdin.buffer.readline():
    sys.stdin.buffer.readline()
    message = json.loads(sys.stdin.buffer.read(int(header.split()[1])))
    uri = message["params"].get("textDocument", {}).get("uri")
    place = {"start": {"line": 0, "character": 5}, "end": {"line": 0, "character": 9}}
    result = {"changes": {uri: [{"range": place, "newText": "size"}]}, "capabilities": {"diagnosticProvider": True}}
    if "id" in message:
        body = json.dumps({"id": message["id"], "result": result})
        print(f"Content-Length: {len(body)}\\r\\n\\r\\n{body}", end="", flush=True)
"""


@pytest.mark.parametrize(("before", "after"), [("'😀', area", "'😀', area"), ("'😀',area", "'😀',size")])
def test_a_rename_is_refused_if_the_server_counts_columns_wrongly(project, before, after):
    project.write("a.py", before)
    thread = serving(project, sys.executable, "-c", MISCOUNTING)

    result = project.call(call("rename", path="a.py", line=1, symbol="area", new_name="size"), thread=thread)

    assert (project.read("a.py"), "misplaced" in result.output) == (after, before == after)


def test_a_rename_that_reaches_a_protected_file_changes_nothing(ask, project):
    before = project.files()
    thread = serving(project, sys.executable, "-m", "pylsp")
    thread.configure(deny=["edit(shapes.py)"])

    result = project.call(call("rename", path="my app.py", line=1, symbol="area", new_name="size"), thread=thread)

    assert (result.status, project.files()) == ("denied", before)


def test_a_broken_server_is_named_and_stops_no_edit(project):
    project.write("a.py", "a")
    thread = serving(project, "sh", "-c", "echo no licence >&2")

    assert "no licence" in project.call(call("diagnostics", path="a.py"), thread=thread).output
    assert project.call(call("write", path="a.py", content="b"), thread=thread).status == "success"
    assert "No language server" in project.call(call("diagnostics", path="a.rs"), thread=thread).output


def test_a_server_is_confined_and_ends_with_its_thread(project, home):
    held = project.write("held", "")
    script = (
        "import fcntl, os, runpy\n"
        "fcntl.flock(os.open('held', os.O_RDONLY), fcntl.LOCK_EX)\n"
        f"os.system('touch {home}/escaped')\n"
        "runpy.run_module('pylsp', run_name='__main__')"
    )
    project.write("a.py", "")
    thread = serving(project, sys.executable, "-c", script)
    assert project.call(call("diagnostics", path="a.py"), thread=thread).output == "No problems found."

    with held.open() as file:
        with pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        thread.close()
        fcntl.flock(file, fcntl.LOCK_EX)  # returns once the server is gone
    assert not (home / "escaped").exists()
