"""A real two-node Ray cluster. Ray listens on every interface, so this runs only where loopback is the only one:

unshare --net sh -c 'ip link set lo up && pytest tests/unattended/test_cluster.py'
"""

import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from treadle.base.config.folders import Folders
from treadle.policy.trust import trust

from support.batch import CHECK, FIX, obey, outcomes, prompt_of, statuses, write_tasks
from support.server import Status

RAY = Path(sys.executable).with_name("ray")
ADDRESS = "127.0.0.1:6379"
pytestmark = [
    pytest.mark.skipif(not RAY.exists(), reason="needs the ray extra"),
    pytest.mark.skipif(
        [name for _, name in socket.if_nameindex()] != ["lo"], reason="needs a network namespace of its own"
    ),
    pytest.mark.timeout(400),
]


def kill(node):
    with suppress(ProcessLookupError):
        os.killpg(node.pid, signal.SIGKILL)


@pytest.fixture
def second_node(tmp_path, monkeypatch, home):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")

    subprocess.run([RAY, "get-auth-token", "--generate"], check=True, capture_output=True)  # into the scratch home

    def start(name, *flags):
        common = ["--block", "--node-ip-address=127.0.0.1", "--num-cpus=1", "--object-store-memory=100000000"]
        own = {"NODE": name, "TREADLE_HOME": str(tmp_path / name), "PYTHONUNBUFFERED": "1"}
        options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True, "env": os.environ | own}
        node = stack.enter_context(
            subprocess.Popen([RAY, "start", *common, "--disable-usage-stats", *flags], **options)
        )
        stack.callback(kill, node)
        assert any("Ray runtime started" in line for line in node.stdout)
        return node

    with ExitStack() as stack:
        short = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))  # it holds sockets
        monkeypatch.setenv("RAY_TMPDIR", short)
        start("first", "--head", "--port=6379", "--include-dashboard=false")
        yield start("second", f"--address={ADDRESS}")


def test_a_batch_survives_the_death_of_a_node_and_needs_no_shared_disk(repository, server, second_node):
    repository.write("draft.txt", "uncommitted\n")
    on_second, killed = queue.SimpleQueue(), threading.Event()

    def script(request):
        if request.results and "second" in request.results[0]:
            on_second.put(request)
        return [killed, obey(request)] if request.results else obey(request)

    server.script = script
    prompts = [f"echo $NODE; git log --format=%s > {n}.txt; cat draft.txt >> {n}.txt; {FIX}" for n in range(6)]
    tasks = write_tasks(repository, *({"prompt": prompt, "check": CHECK} for prompt in prompts))
    process = repository.start("batch", tasks, "--ray", ADDRESS, "--jobs", 6, "--max-tokens", 1_000_000)
    interrupted = on_second.get(timeout=100)

    repository.root.rename(repository.root.with_name("out-of-reach"))
    kill(second_node)
    assert interrupted.abandoned.wait(100)  # its worker has died with the node
    killed.set()

    done = subprocess.CompletedProcess([], None, *process.communicate())
    assert (process.returncode, [*statuses(done).values()]) == (0, ["passed"] * 6), done.stderr
    assert len([request for request in server.requests if not request.results]) > 6
    for number in range(6):
        folder = tasks.with_name("tasks-results") / f"t{number + 1}"
        assert "+Start\n+uncommitted\n" in (folder / "changes.patch").read_text()
        assert prompts[number] in (folder / "journal.jsonl").read_text()


def test_the_cluster_holds_the_budget_and_stops_on_ctrl_c(repository, server, second_node):
    server.script = obey
    tasks = write_tasks(repository, *(f"touch {number}" for number in range(8)))

    capped = repository.treadle("batch", tasks, "--ray", ADDRESS, "--jobs", 2, "--max-tokens", 20_000)

    assert (capped.returncode, "done" in statuses(capped).values()) == (3, True), capped.stderr
    assert sum(len(request.raw) // 4 + 10 for request in server.requests) <= 20_000

    # The rate limit is longer than the test, so it ends only if Ctrl-C reaches the waiting workers.
    server.script = lambda _: Status(429, {"error": {"message": "slow down"}}, {"Retry-After": "280"})
    before = len(server.requests)
    process = repository.start("batch", tasks, "--ray", ADDRESS, "--jobs", 1)
    assert prompt_of(server.wait_for(before + 1)).startswith("touch")
    process.send_signal(signal.SIGINT)

    assert process.wait(60) == 130


def test_a_workers_result_comes_back_as_a_branch(repository, server, second_node):
    repository.git("config", "commit.gpgSign", "true")  # no node has the key
    repository.git("config", "user.name", "Local")
    repository.git("config", "user.email", "local@example.com")
    server.script = obey
    tasks = write_tasks(repository, {"prompt": "cp made value.txt", "setup": "echo right > made", "check": CHECK})

    done = repository.treadle("batch", tasks, "--ray", ADDRESS, "--then", 'git show "$TASK_BRANCH:value.txt"')

    assert (done.returncode, outcomes(done)["t1"]["then_output"]) == (0, "right"), done.stderr


def test_a_rate_limit_on_one_worker_holds_back_the_others(wait_after_anothers_rate_limit, second_node):
    assert wait_after_anothers_rate_limit("--ray", ADDRESS) >= 3


def test_a_workers_warnings_come_back_and_follow_what_the_user_trusts(repository, server, second_node):
    repository.write(".treadle/config.toml", 'deny = ["shell(curl)"]\n')
    server.configure('fallback_model = "test/spare"\nmax_retries = 0')
    server.script = lambda request: "done" if request.body["model"] == "spare" else Status(503, "down")
    tasks = write_tasks(repository, "one", "two")

    done = repository.treadle("batch", tasks, "--ray", ADDRESS)

    assert (done.stderr.count("treadle trust"), done.stderr.count("Going on with test/spare")) == (1, 1), done.stderr
    assert [len(outcome["warnings"]) for outcome in outcomes(done).values()] == [2, 2]
    trust(Folders.find(), repository.root)
    assert "treadle trust" not in repository.treadle("batch", tasks, "--ray", ADDRESS, "--out", "again").stderr
