import json
import os
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.request import urlopen

import pytest

from treadle import CancelToken, Image
from treadle.errors import Cancelled
from treadle.events import ToolUpdated
from treadle.integrations.mcp.feature import Mcp
from treadle.testing import call

from support.mcp import HERE, SDK_SERVER, everything


@contextmanager
def running(*argv, **options):
    with subprocess.Popen(argv, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(params=["stdio", "streamableHttp", "sse"])
def reference_server(request):
    if request.param == "stdio":
        yield {"command": everything()}
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with running(everything(), request.param, env={**os.environ, "PORT": str(port)}, **pipes) as process:
        assert any(str(port) in line for line in process.stderr)
        yield {"url": f"http://127.0.0.1:{port}/{'sse' if request.param == 'sse' else 'mcp'}"}


@pytest.fixture
def guarded_url():
    with running(SDK_SERVER["command"], *SDK_SERVER["args"], "oauth", stdout=subprocess.PIPE) as process:
        yield process.stdout.readline().strip()


def test_the_reference_server_works_in_full(project, reference_server):
    def answer(question):
        if "send" in question.options:
            return "send"
        return "Ada" if "(skip)" not in question.options else "(skip)"

    agent = project.agent(mcp_servers={"all": reference_server}, on_approval=lambda _: True, on_question=answer)
    thread, progress = agent.thread(), []
    thread.listen(lambda event: isinstance(event, ToolUpdated) and progress.append(event.text))
    mcp = thread.feature(Mcp)

    def use(name, **arguments):
        return project.call(call("call_tool", name=f"mcp__all__{name}", arguments=arguments), thread=thread)

    assert [status.state for status in mcp.status(wait=60)] == ["ready"]
    assert project.call(call("find_tools", query="sum of numbers"), thread=thread).output.startswith(
        "mcp__all__get-sum"
    )
    assert "42" in use("get-sum", a=40, b=2).output
    assert "'b' is a required property" in use("get-sum", a=40).output
    assert [type(image) for image in use("get-tiny-image").images] == [Image]
    uri = use("list_resources").output.partition(": ")[0]
    assert use("read_resource", uri=uri).output.startswith("# ")
    assert use("read_resource", uri="demo://nothing").status == "error"
    assert "Name: Ada" in use("trigger-elicitation-request").output
    assert use("trigger-long-running-operation", duration=0.05, steps=2).status == "success"
    assert progress[0] == "1/2\n"
    assert ("city",) in [prompt.required for prompt in mcp.prompts()]
    assert "Paris" in mcp.prompt("all", "args-prompt", {"city": "Paris"})[0].text


def test_the_older_transport_is_found_at_a_url_that_does_not_tell(project):
    with running(sys.executable, "-P", HERE / "mcp_remote_server.py", "sse", stdout=subprocess.PIPE) as process:
        server = {"url": process.stdout.readline().strip(), "headers": {"Authorization": "made-up"}}
        [status] = project.agent(mcp_servers={"old": server}).thread().feature(Mcp).status(wait=60)
    assert status.tools[0] == "mcp__old__add"


def test_a_server_of_the_python_sdk_can_ask_change_its_tools_and_be_cancelled(project, model):
    answers = iter(["many", "4", "yes", "send", None])
    agent = project.agent(
        mcp_servers={"py": SDK_SERVER}, on_approval=lambda _: True, on_question=lambda _: next(answers)
    )
    thread = agent.thread()

    def use(name, **arguments):
        return project.call(call(name, **arguments), thread=thread)

    assert use("mcp__py__add", a=1, b=2).output == "3"
    assert "Tables are numbered from 1." in use("find_tools", query="book a table").output
    assert use("mcp__py__book").output == "4 guests, outside: True"
    assert use("mcp__py__book").status == "error"

    use("mcp__py__grow")
    use("mcp__py__add", a=0, b=0)  # the news of the change may travel behind the answer
    assert use("mcp__py__sprout").output == "new"
    assert len({json.dumps([spec.name for spec in request.tools]) for request in model.requests}) == 1

    model.replies(call("mcp__py__hang"))
    thread.listen(lambda event: isinstance(event, ToolUpdated) and thread.cancel())
    assert thread.run("go").stop == "cancelled"
    assert use("mcp__py__await_cancel").output == "it was cancelled"


def test_a_server_behind_a_sign_in_takes_a_header_or_oauth(project, guarded_url, monkeypatch):
    def state(**options):
        return project.agent(**options).thread().feature(Mcp).status(wait=60)[0]

    monkeypatch.setenv("KEY", "fixed-key")
    with_key = {"url": guarded_url, "headers": {"Authorization": "Bearer ${KEY}"}}
    assert state(mcp_servers={"py": with_key}).state == "ready"
    project.configure(f'[mcp_servers.py]\nurl = "{guarded_url}"\n')
    assert "treadle mcp login py" in state(personal=True).summary

    monkeypatch.setenv("BROWSER", "true")
    with pytest.raises(Cancelled):
        project.agent(personal=True).thread().feature(Mcp).login(
            "py", cancel := CancelToken(), lambda _: cancel.cancel()
        )

    browser = project.write("browser", f"#!{sys.executable}\nimport sys, urllib.request as r\nr.urlopen(sys.argv[1])\n")
    browser.chmod(0o755)
    signed_in = project.treadle("mcp", "login", "py", env={**os.environ, "BROWSER": str(browser)})

    assert signed_in.returncode == 0, signed_in.stdout + signed_in.stderr
    assert "Sign in at: http://127.0.0.1" in signed_in.stderr
    assert "mcp__py__add" in state(personal=True).tools
    assert state(mcp_servers={"py": {"url": guarded_url}}).state == "needs_login"
    assert {stat.S_IMODE(file.stat().st_mode) for file in (project.home / "mcp").iterdir()} == {0o600}
    project.agent(personal=True).thread().feature(Mcp).logout("py")
    assert state(personal=True).state == "needs_login"


def test_a_pre_registered_client_signs_in_and_renews_its_token(project, guarded_url, home, monkeypatch):
    oauth = '[mcp_servers.py.oauth]\nclient_id = "ours"\nclient_secret = "shh"\ncallback_url = "http://127.0.0.1/back"'
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f'[mcp_servers.py]\nurl = "{guarded_url}"\n{oauth}')
    monkeypatch.setenv("BROWSER", "true")
    mcp, visits = project.agent(personal=True).thread().feature(Mcp), []

    with ThreadPoolExecutor() as browser:
        status = mcp.login("py", show=lambda address: visits.append(browser.submit(urlopen, address)))

    assert "mcp__py__add" in status.tools and "/back?" in visits[0].result().url
    assert any(b"ours" in file.read_bytes() for file in (project.home / "mcp").iterdir())
