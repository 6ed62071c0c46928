"""What a service needs of the library: threads with things of their own, many of them, and approvals that last."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from treadle import Agent, Background, Call, ConfigError, Jobs, TreadleError
from treadle.testing import call, shell

from support.sandbox import PATIENCE

ROOT = Path(__file__).parents[2]
KEY = "made-up-tenant-key-0123456789"


@dataclass
class Tenant:
    name: str


def whoami(call: Call) -> str:
    return call.context(Tenant).name


def test_a_thread_has_its_own_tools_context_and_environment(project):
    agent = project.agent()
    ann = agent.thread(tools=[whoami], context=Tenant("ann"), env={"WHO": "ann"})
    other = agent.thread()

    assert project.call(call("whoami"), thread=ann).output == "ann"
    assert project.call(shell("echo is $WHO"), thread=ann).output.strip() == "is ann"
    assert "no tool `whoami`" in project.call(call("whoami"), thread=other).output
    ann.close()
    resumed = agent.resume(ann.id, tools=[whoami])
    assert "a context of the type Tenant" in project.call(call("whoami"), thread=resumed).output


def test_a_thread_s_key_goes_to_its_provider_alone_and_is_kept_secret(project, server):
    other = f'providers.other = {{api = "chat", base_url = "{server.url}", models.m.context_window = 128000}}\n'
    server.configure(f'providers.test.api_key_command = "echo shared-key-0123456789"\n{other}')
    server.script = "done"

    with Agent(project.root) as agent:
        own = agent.thread(keys={"test": KEY})
        own.run(f"My key is {KEY}")
        agent.thread().run("go")
        own.configure(model="other/m")
        own.run("go")
        with pytest.raises(ConfigError, match="no provider `tset`"):
            agent.thread(keys={"tset": KEY})
        with pytest.raises(ConfigError, match="cannot take that key"):
            agent.thread(keys={"test": ""})

    sent = [request.headers.get("authorization") for request in server.requests]
    assert sent == [f"Bearer {KEY}", "Bearer shared-key-0123456789", None]
    assert KEY not in own.journal_path.read_text() + "".join(request.text for request in server.requests)


def test_the_system_prompt_can_be_replaced(project, model):
    model.replies("one", "two")
    thread = project.agent().thread(system_prompt="You sell tickets.")

    thread.run("go")
    thread.configure(system_prompt="You sell hats.")
    thread.run("go")

    assert [request.system.partition("\n")[0] for request in model.requests] == ["You sell tickets.", "You sell hats."]
    assert "You are Treadle" not in model.requests[0].system


def test_a_tool_s_exception_is_logged_without_secrets(project, caplog):
    def charge() -> None:
        raise ValueError(f"bad token {KEY}")

    project.call(call("charge"), thread=project.agent().thread(tools=[charge], env={"PAY_TOKEN": KEY}))

    assert "in charge" in caplog.text and "ValueError: bad token [redacted:" in caplog.text
    assert KEY not in caplog.text


@pytest.fixture
def agent(project, monkeypatch):
    monkeypatch.setattr("treadle.api.agent.MAX_IDLE", 1)
    return project.agent()


def worker_of(thread):
    return next((each for each in threading.enumerate() if each.name == f"thread {thread.id}"), None)


def displace(thread):
    """Open other threads until this one has gone dormant."""
    worker = worker_of(thread)
    while worker and worker.is_alive():
        with thread.agent.thread(ephemeral=True):
            worker.join(0.05)


@pytest.mark.parametrize(("ephemeral", "backend"), [(False, "auto"), (True, "auto"), (False, "landlock")])
def test_a_dormant_thread_goes_on_with_its_undo_outputs_and_tmp(project, agent, ephemeral, backend):
    project.write("a", "mine")
    thread = agent.thread(ephemeral=ephemeral, sandbox_backend=backend)
    long = project.call(shell("echo new > a; echo kept > $TMPDIR/note; seq 50000"), thread=thread)
    saved = next(word for word in long.output.split() if "/output-" in word).rstrip(".]")

    displace(thread)
    assert project.call(shell(f"cat $TMPDIR/note; wc -l < {saved}"), thread=thread).output.split() == ["kept", "50000"]
    assert ephemeral or Background(project.root).status(thread.id).pid == os.getpid()
    displace(thread)
    assert [diff.path for diff in thread.diff()] == ["a"]
    displace(thread)
    thread.undo("1")

    assert project.files() == {"a": "mine"}
    displace(thread)
    thread.close()
    assert thread.status == "closed"


def test_a_thread_with_a_job_stays_awake(project, agent):
    busy, idle = agent.thread(), agent.thread()
    project.call(shell("cat", background=True), thread=busy)

    displace(idle)

    assert worker_of(busy) and busy.feature(Jobs).get(1).running


def test_a_dormant_thread_that_went_on_elsewhere_changes_nothing(project, agent):
    thread = agent.thread()
    project.call(shell("touch made"), thread=thread)
    displace(thread)
    with project.agent().resume(thread.id) as elsewhere:
        project.call(shell("true"), thread=elsewhere)
    journal = thread.journal_path.read_bytes()

    assert "opened elsewhere" in thread.run("more").error
    with pytest.raises(TreadleError, match="opened elsewhere"):
        thread.undo()
    assert (thread.journal_path.read_bytes(), project.files()) == (journal, {"made": ""})


def test_closing_a_dormant_thread_spares_the_copy_in_which_it_went_on_elsewhere(project, agent):
    project.write("a", "mine")
    thread = agent.thread(worktree=True)
    displace(thread)

    with project.agent().resume(thread.id) as elsewhere:
        thread.close()
        assert (elsewhere.cwd / "a").read_text() == "mine"


MANY = """
import os, resource, signal, sys
import treadle.api.agent
from treadle import Agent
from treadle.testing import ScriptedModel, shell

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
treadle.api.agent.MAX_IDLE = 1
model = ScriptedModel()
agent = Agent(**model.options)
threads = [agent.thread() for _ in range(260)]
for thread in threads[:4]:
    model.replies(shell("echo $TMPDIR"), "done")
    assert thread.run("go").stop == "end_turn" and model.results[-1].status == "success", model.results
    print(model.results[-1].output.strip(), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_more_threads_than_files_stay_open_and_a_kill_leaves_no_scratch_folder(project):
    done = subprocess.run([sys.executable, "-c", MANY], cwd=project.root, capture_output=True, text=True)

    folders = set(done.stdout.split())
    assert len(folders) == 4, done.stderr
    deadline = time.monotonic() + PATIENCE
    while any(map(os.path.exists, folders)):  # the janitor is nobody's child, so there is nothing to wait on
        assert time.monotonic() < deadline
        os.sched_yield()


@contextmanager
def service(project):
    """The example, as a function that posts to it. It ends by `kill -9`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        words = ["-B", "-m", "uvicorn", "service:app", "--app-dir", ROOT / "examples/service", "--fd", str(fd)]
        process = subprocess.Popen([sys.executable, *words], cwd=project.root, pass_fds=[fd])

    def post(path, **body):
        request = Request(address + path, json.dumps(body).encode(), {"content-type": "application/json"})
        with urlopen(request) as response:
            return json.load(response)

    with process:
        try:
            yield post
        finally:
            process.kill()


def test_the_example_s_approval_survives_a_restart(project, server):
    server.replies(call("refund", euros=30), "You have your money back.")
    with service(project) as post:
        asked = post("/customers/7/threads", text="The hat is too small.")
    assert (asked["tool"], project.files()) == ("refund", {})

    with service(project) as post:
        path = f"/threads/{asked['thread']}/approvals/{asked['approval']}"
        assert post(path, approve=True)["text"] == "You have your money back."
        with pytest.raises(HTTPError, match="409") as again:
            post(path, approve=True)
        again.value.close()

    assert project.files() == {"refunds.txt": "7 30\n"}
