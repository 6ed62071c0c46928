"""What the Language Server Protocol asks of a client, against a server that answers as each test says."""

import sys

import pytest

from treadle.testing import call, shell

SERVER = """
import json, sys
def send(**message):
    body = json.dumps({"jsonrpc": "2.0", **message})
    print(f"Content-Length: {len(body)}\\r\\n\\r\\n{body}", end="", flush=True)
def problem(words):
    start = {"line": 0, "character": 0}
    return {"range": {"start": start, "end": start}, "message": words}
seen = []
while header := sys.stdin.buffer.readline():
    sys.stdin.buffer.readline()
    message = json.loads(sys.stdin.buffer.read(int(header.split()[1])))
    seen.append(method := message.get("method"))
    id, params = message.get("id"), message.get("params")
    if method == "initialize":
        send(id=id, result={"capabilities": {"diagnosticProvider": PULLS}})
    HANDLER
"""


def serving(project, handler, *, pulls=True):
    project.write("a.py", "a")
    script = SERVER.replace("PULLS", str(pulls)).replace("HANDLER", handler.strip().replace("\n", "\n    "))
    settings = {"command": sys.executable, "args": ["-c", script], "extensions": ["py"]}
    thread = project.agent(language_servers={"python": settings}).thread()

    def use(name, after=(), **arguments):
        return project.call(*after, call(name, path="a.py", **arguments), thread=thread).output

    return use


@pytest.mark.parametrize("code", [-32801, -32802])
def test_a_server_that_is_still_loading_is_asked_again(project, code):
    use = serving(
        project,
        f"""
if method == "textDocument/diagnostic" and seen.count(method) == 1:
    send(id=id, error={{"code": {code}, "message": "not now"}})
elif method == "textDocument/diagnostic":
    send(id=id, result={{"kind": "full", "items": [problem("half of \\ud83d")]}})
""",
    )
    assert use("diagnostics") == "a.py:1: error: half of \ufffd"


def test_a_server_hears_of_the_files_that_a_command_or_the_user_changed(project):
    project.write("changed.py", "")
    project.write("deleted.py", "")
    use = serving(
        project,
        """
if method == "initialize":
    heard = []
elif method == "workspace/didChangeWatchedFiles":
    heard += sorted(f"{change['type']} {change['uri'].rpartition('/')[2]}" for change in params["changes"])
elif method == "textDocument/diagnostic":
    send(id=id, result={"kind": "full", "items": [problem(str(heard))]})
""",
    )
    assert use("diagnostics").endswith("[]")
    project.write("users.py", "")

    command = shell("touch new.py other.txt; echo 1 > changed.py; rm deleted.py")
    said = use("diagnostics", after=[call("diagnostics", path="a.py"), command])

    assert said.endswith("['1 users.py', '1 new.py', '2 changed.py', '3 deleted.py']")


def test_a_request_that_is_given_up_is_cancelled(project, monkeypatch):
    monkeypatch.setattr("treadle.tools.language.queries.EDIT_SECONDS", 0)
    use = serving(
        project,
        """
if method == "textDocument/diagnostic" and seen.count(method) > 1:
    send(id=id, result={"kind": "full", "items": [problem(f"{seen.count('$/cancelRequest')} cancelled")]})
""",
    )
    assert use("edit", old_text="a", new_text="b") == "Edited a.py"
    assert use("diagnostics") == "a.py:1: error: 1 cancelled"


def test_problems_are_not_called_new_if_the_server_had_not_spoken_before_the_edit(project, monkeypatch):
    monkeypatch.setattr("treadle.tools.language.queries.EDIT_SECONDS", 0)
    use = serving(
        project,
        """
if method == "textDocument/didChange":
    news = {"uri": params["textDocument"]["uri"], "diagnostics": [problem("old")]}
    send(method="textDocument/publishDiagnostics", params=news)
""",
        pulls=False,
    )
    use("edit", old_text="not there", new_text="b")  # each text is waited for only once
    monkeypatch.setattr("treadle.tools.language.queries.EDIT_SECONDS", 30)

    assert use("edit", old_text="a", new_text="b").endswith("which may be older than this edit:\na.py:1: error: old")
