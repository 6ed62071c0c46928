import base64
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from treadle import Answer, CancelToken, SubAgentEvent, TurnFinished, tool
from treadle.errors import ProviderError
from treadle.events import ToolStarted
from treadle.testing import call, shell

from support.lifeline import Lifeline


def by_task(model, **scripts):
    """Give each thread its own replies, chosen by the first word that it was told."""
    remaining = {word: iter(replies) for word, replies in scripts.items()}

    def reply(request):
        first = next(message for message in request.messages if message.role == "user" and message.kind == "said")
        scripted = next(remaining[first.text.split()[0]])
        return scripted(request) if callable(scripted) else scripted

    model.replies(*[reply] * 1000)


def results_of(thread):
    return [result for message in thread.state.messages for result in message.results]


@tool(needs_approval=True)
def deploy() -> str:
    """Deploy."""
    return "deployed"


def test_a_sub_agent_has_its_own_context_and_journal_and_its_parent_sees_and_pays_for_its_work(project, model):
    model.replies(call("agent", task="count the files"), shell("echo 3"), "There are 3.", "done")

    *events, finished = project.thread.stream("a private remark")

    assert "private remark" not in str(model.requests[1].messages)
    assert model.results[-1].output.startswith("There are 3.")
    relayed = [event for event in events if isinstance(event, SubAgentEvent)]
    assert [event.event.name for event in relayed if isinstance(event.event, ToolStarted)] == ["shell"]
    assert finished.usage.output_tokens == project.thread.state.usage.output_tokens == 40
    assert "echo 3" in next(project.home.rglob(f"{relayed[0].thread_id}.jsonl")).read_text()


def test_sub_agents_of_one_reply_run_at_once(project, model):
    together = threading.Barrier(3, timeout=30)
    child = [lambda _: str(together.wait())]
    by_task(model, go=[[call("agent", task=name) for name in "abc"], "done"], a=child, b=child, c=child)

    project.thread.run("go")

    assert sorted(result.output[0] for result in results_of(project.thread)) == ["0", "1", "2"]


def test_a_sub_agent_is_resumed_by_id_with_its_history_and_profile_but_only_by_its_parent(project, model):
    model.replies(call("agent", task="remember 7", profile="plan"), "noted", "done")
    project.thread.run("go")
    again = call("agent", task="write it down", resume=re.search(r'resume="(\w+)"', model.results[-1].output)[1])
    project.thread.close()

    model.replies(again, call("write", path="f", content="7"), "I cannot", "done")
    project.agent().resume(project.thread.id).run("go on")

    assert "remember 7" in str(model.requests[-2].messages)
    assert project.files() == {}
    assert "not a sub-agent of this thread" in project.call(again, thread=project.agent().thread()).output


@pytest.mark.parametrize(("parents", "asked"), [("plan", "default"), ("default", "plan")])
def test_in_plan_mode_a_sub_agent_can_read_and_cannot_write(project, model, parents, asked):
    project.write("a", "a")
    project.git("init")
    project.git("add", "a")
    project.git("commit", "-m", "the first commit")
    attempts = [call("write", path="f", content="x"), shell("echo x > f"), shell("git log")]
    model.replies(call("agent", task="write f", profile=asked, worktree=True), attempts, "no luck", "done")

    project.agent(profile=parents).thread().run("go")

    assert project.files() == {"a": "a"}
    assert "the first commit" in model.requests[2].messages[-1].results[0].output


def test_a_sub_agent_has_no_tool_that_its_parent_lacks_and_can_use_another_model(project, model):
    profiles = {"lean": {"tools": ["agent", "read"]}, "wide": {"prompt": "Be bold."}}
    model.replies(call("agent", task="t", profile="wide", model="scripted/small"), "ok", "done")

    project.agent(profiles=profiles, profile="lean").thread().run("go")

    child = model.requests[1]
    assert ({spec.name for spec in child.tools}, child.model.id) == ({"agent", "read"}, "scripted/small")
    assert "Be bold." in child.system


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"profile": "nope"}, "Choose from: default"), ({"resume": "abc"}, "no thread"), ({"task": " "}, "is empty")],
)
def test_a_wrong_argument_is_explained(project, arguments, cause):
    assert cause in project.call(call("agent", **{"task": "t", **arguments})).output


def test_a_sub_agents_approval_is_asked_through_the_parent(project, model):
    model.replies(call("agent", task="ship"), call("deploy"), "shipped", "done")
    asked = []

    for event in project.agent(tools=[deploy], interactive=True).thread().stream("go"):
        if event.type == "approval_requested":
            asked.append(event.tool)
            event.reply.send(Answer("once"))

    assert asked == ["deploy"]
    assert model.requests[2].messages[-1].results[0].output == "deployed"


def test_a_headless_sub_agent_is_denied_at_once_and_the_output_says_so(project, server):
    server.configure('ask = ["touch"]')
    server.replies(call("agent", task="make f"), shell("touch f"), "refused", "done")

    done = project.treadle("exec", "--json", "go")

    events = [json.loads(line) for line in done.stdout.splitlines()]
    assert (done.returncode, project.files()) == (4, {})
    assert [denial["subject"] for denial in events[-1]["denied"]] == ["touch f"]


def test_when_every_agent_asks_for_five_more_the_caps_hold(project, model):
    def greedy(request):
        return "done" if request.messages[-1].results else [call("agent", task="more")] * 5

    model.replies(*[greedy] * 1000)
    thread, running, started, most = project.agent(max_agents=10).thread(), set(), set(), [0, 0]

    def watch(event, depth=0):
        if isinstance(event, SubAgentEvent):
            if event.event.type == "turn_started":
                running.add(event.thread_id)
                started.add(event.thread_id)
                most[:] = max(most[0], len(running)), max(most[1], depth + 1)
            elif isinstance(event.event, TurnFinished):
                running.discard(event.thread_id)
            watch(event.event, depth + 1)

    thread.listen(watch)
    finished = thread.run("go")

    assert finished.stop == "end_turn"
    assert 5 <= len(started) <= 10
    assert most[0] <= 4
    assert most[1] <= 2
    assert finished.usage.output_tokens == 10 * len(model.requests)


def test_the_total_is_capped_for_each_turn(project, model):
    by_task(model, go=[[call("agent", task="a")] * 3, "done", call("agent", task="a"), "done"], a=["ok"] * 3)
    thread = project.agent(max_agents=2, max_agents_at_once=1).thread()
    thread.run("go")
    thread.run("again")
    assert sorted(result.status for result in results_of(thread)[:3]) == ["error", "success", "success"]
    assert results_of(thread)[3].status == "success"


def test_depth_is_capped(project, model):
    model.replies(call("agent", task="a"), call("agent", task="b"), "alone", "done")
    project.agent(max_agent_depth=1).thread().run("go")
    assert "nest only 1 deep" in model.requests[2].messages[-1].results[0].output


def test_sub_agents_spend_their_parents_budget(project, model):
    by_task(model, go=[call("agent", task="loop"), "done"], loop=[shell(f"echo {n}") for n in range(100)])

    finished = project.agent(max_steps=4).thread().run("go")

    assert (finished.stop, len(model.requests)) == ("limit", 4)


def test_one_cancel_stops_the_whole_tree_and_its_commands(project, model):
    lifeline = Lifeline(project.root)
    waiting = [[call("agent", task="child"), call("agent", task="child")]]
    by_task(model, go=waiting, child=[call("agent", task="leaf"), threading.Event()], leaf=[shell(lifeline.script)])
    thread = project.agent(checkpoints=False).thread()
    turn = thread.send("go")
    assert lifeline.started()

    thread.cancel()

    assert turn.result.wait(CancelToken()).stop == "cancelled"
    assert lifeline.ended()
    assert [result.status for result in results_of(thread)] == ["cancelled"] * 2
    assert len(model.requests) <= 4


@pytest.mark.parametrize("worktree", [False, True])
def test_undo_covers_a_sub_agents_changes(project, model, worktree):
    project.write("a", "old\n")
    model.replies(call("agent", task="t", worktree=worktree), shell("echo new > a; echo b > b"), "ok", "done")

    finished = project.thread.run("go")
    assert project.files() == {"a": "new\n", "b": "b\n"}
    assert {change.path for change in finished.changes} == {"a", "b"}

    project.thread.undo()
    assert project.files() == {"a": "old\n"}


def test_a_kill_leaves_a_sub_agents_copy_and_the_next_turn_says_where(project, server):
    server.replies(call("agent", task="t", worktree=True), shell("echo work > a"), threading.Event())
    process = project.start("exec", "go")
    server.wait_for(3)
    process.kill()
    process.wait()
    server.replies(call("agent", task="t", worktree=True), "ok", "done", "again")

    (copy,) = re.findall(r"was not applied, and is in (\S+)", project.treadle("exec", "--continue").stderr)

    assert (Path(copy) / "a").read_text() == "work\n" and copy in server.requests[3].text
    assert "not applied" not in project.treadle("exec", "--continue", "more").stderr
    shutil.rmtree(Path(copy).parent)


def test_isolated_sub_agents_do_not_see_each_other_and_a_conflict_loses_nothing(project, model):
    project.write("f", "old\n")
    both_wrote = threading.Barrier(2, timeout=30)

    def script(name):
        return [shell(f"echo {name} >> f"), lambda _: (both_wrote.wait(), "written")[1]]

    by_task(
        model, go=[[call("agent", task=name, worktree=True) for name in "ab"], "done"], a=script("a"), b=script("b")
    )

    project.thread.run("go")

    lost, won = sorted(results_of(project.thread), key=lambda result: result.status)
    other = {"old\na\n": "+b", "old\nb\n": "+a"}[project.read("f")]
    assert (won.status, other in lost.output) == ("success", True)
    assert other in next(project.home.rglob("*.patch")).read_text()


def test_the_work_of_an_isolated_sub_agent_that_fails_is_not_applied(project, model):
    model.replies(call("agent", task="t", worktree=True), shell("echo half > f"), ProviderError("no credit"), "done")

    project.thread.run("go")

    assert project.files() == {}
    assert "no credit" in model.results[-1].output
    assert "+half" in model.results[-1].output


def test_an_ephemeral_threads_sub_agent_leaves_no_journal(project, model):
    model.replies(call("agent", task="t"), "ok", "done")
    project.agent().thread(ephemeral=True).run("go")
    assert (model.results[-1].output, list(project.home.rglob("*.jsonl"))) == ("ok", [])


def test_an_isolated_sub_agent_has_git_and_cannot_write_to_the_original(project, model):
    project.write("a", "old\n")
    project.git("init")
    project.git("add", "a")
    project.git("commit", "-m", "the first commit")
    steps = [
        shell("git log"),
        shell(f"echo new > {project.root}/a"),
        call("write", path=f"{project.root}/b", content=""),
    ]
    model.replies(call("agent", task="t", worktree=True), steps, "ok", "done")

    project.thread.run("go")

    assert "the first commit" in model.requests[2].messages[-3].results[0].output
    assert project.files() == {"a": "old\n"}


def test_a_copy_is_no_way_to_change_a_protected_file(project, model):
    project.write("team.gitconfig", "[core]\n")
    project.git("init")
    project.git("config", "include.path", "../team.gitconfig")  # which the copy does not include, and so leaves open
    model.replies(call("agent", task="t", worktree=True), shell("echo pager = evil >> team.gitconfig"), "ok", "done")

    project.thread.run("go")

    assert project.files() == {"team.gitconfig": "[core]\n"}
    assert "which the sandbox protects" in model.results[-1].output


def in_a_copy(project, model, *calls, **settings):
    """The results of an isolated sub-agent's calls."""
    model.replies(call("agent", task="t", worktree=True), calls, "ok", "done")
    project.agent(**settings).thread().run("go")
    return [result for message in model.requests[2].messages for result in message.results]


@pytest.mark.parametrize("backend", ["auto", "landlock"])
def test_a_copy_is_no_way_to_read_the_originals_secrets(project, model, backend):
    project.write(".gitignore", ".env\n")
    secret = base64.b64encode(project.write(".env", "API_TOKEN=made-up-0123456789\n").read_bytes()).decode()
    project.write("private/plan", "the plan")
    attempts = [
        shell("cat .env"),
        shell("rm .env"),
        shell(f"base64 {project.root}/.env"),
        call("read", path=f"{project.root}/private/plan"),
    ]

    stand_in, _, encoded, read = in_a_copy(project, model, *attempts, deny=["read(private/*)"], sandbox_backend=backend)

    assert "API_TOKEN=hidden" in stand_in.output
    assert secret not in encoded.output
    assert read.status == "denied"


def test_a_copy_is_no_way_around_a_rule_on_a_file(project, model):
    project.write("generated/a", "old\n")
    steps = call("write", path="generated/b", content=""), shell("python3 -c \"open('gener' + 'ated/a', 'w')\"")

    written, _ = in_a_copy(project, model, *steps, deny=[f"edit({project.root}/generated)"])

    assert (written.status, project.files()) == ("denied", {"generated/a": "old\n"})
    assert "which the rule" in model.results[-1].output


@pytest.mark.parametrize("sandbox", ["workspace-write", "off"])
def test_a_copy_runs_its_own_code_with_dependencies_that_are_its_own(project, model, monkeypatch, sandbox):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.root / ".venv"], check=True)
    (next(project.root.glob(".venv/lib/*/site-packages")) / "app.pth").write_text(f"{project.root}/src\n")
    project.write(".venv/bin/check", f"#!{project.root}/.venv/bin/python -B\nimport app\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.root}/.venv/bin:{os.environ['PATH']}")
    project.write(".gitignore", "node_modules\n.env\nversion.txt\n")
    for name in ("src/app.py", "web/node_modules/left-pad/index.js", "web/app.js", "version.txt", ".env"):
        project.write(name, "print('old')\n")
    (project.root / "web/node_modules/app").symlink_to("../../src")
    change = "echo 'print(6 * 7)' | tee src/app.py web/node_modules/left-pad/index.js .env > /dev/null"

    _, checked = in_a_copy(
        project, model, shell(change), shell("check; cat web/node_modules/app/app.py version.txt"), sandbox=sandbox
    )

    assert "42\nprint(6 * 7)\nprint('old')" in checked.output
    assert project.read("web/node_modules/left-pad/index.js") == project.read(".env") == "print('old')\n"
    assert "applied: src/app.py (modified)." in model.results[-1].output


def test_a_sub_agent_resumed_from_a_copy_stays_in_that_copy(project, model, tmp_path):
    (copy := tmp_path / "copy").mkdir()
    thread = project.agent().thread(cwd=copy, is_copy=True)
    model.replies(call("agent", task="t", worktree=True), "ok", "done")
    thread.run("go")
    again = call("agent", task="t", resume=re.search(r'resume="(\w+)"', model.results[-1].output)[1])

    model.replies(again, shell("touch f"), "ok", "done")
    thread.run("go on")

    assert (project.files(), (copy / "f").exists()) == ({}, True)


def test_a_sub_agent_cannot_send_the_code_to_a_provider_that_the_user_did_not_choose(project, bare_server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    assert "has not chosen" in project.call(call("agent", task="t", model="openai/gpt-5")).output
    assert bare_server.requests == []


def test_a_disk_that_fills_under_a_sub_agent_ends_the_turn_with_that_cause_and_no_traceback(project, model, caplog):
    def fill(_):
        with open("/dev/full", "wb") as full:
            os.dup2(full.fileno(), project.thread._context.engine._journal._file)
        return "found it"

    if not os.path.exists("/dev/full"):
        pytest.skip("this needs /dev/full")
    model.replies(call("agent", task="look"), fill)

    result = project.thread.run("go")

    assert (result.stop, "The disk is full" in result.error, caplog.records) == ("error", True, [])
