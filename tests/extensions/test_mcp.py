import json
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import msgspec
import pytest

from treadle import Answer, Mcp
from treadle.automation import Worktree
from treadle.base.config.folders import Folders
from treadle.events import Warned
from treadle.policy.trust import trust
from treadle.testing import call

from support.lifeline import Lifeline
from support.mcp import raw_server


def thread_with(project, **servers):
    return project.agent(mcp_servers=servers, on_approval=lambda _: True).thread()


def ready(thread):
    return thread.feature(Mcp).status(wait=60)


def warnings_of(thread):
    heard = []
    thread.listen(lambda event: isinstance(event, Warned) and heard.append(event.message))
    return heard


def size(request):
    return len(msgspec.json.encode([request.system, request.tools]))


def test_a_silent_server_blocks_nothing_and_is_named(project, tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.integrations.tool_search.WAIT_SECONDS", 0.05)
    thread = thread_with(project, mute=Lifeline(tmp_path).silent_server, good=raw_server(tmp_path, "echo"))
    warnings = warnings_of(thread)

    assert project.call(call("mcp__good__echo"), thread=thread).status == "success"
    found = project.call(call("find_tools", query="echo"), thread=thread).output

    assert found.startswith("mcp__good__echo")
    assert "`mute` is still starting" in found
    assert "The MCP server `mute` is still starting." in warnings


def test_a_silent_server_is_named_though_another_has_used_up_the_wait(project, tmp_path):
    thread = thread_with(project, **{name: Lifeline(tmp_path, name).silent_server for name in "ab"})
    warnings = warnings_of(thread)

    thread.feature(Mcp).status(wait=0.01)
    project.call(call("glob", pattern="*"), thread=thread)

    assert "The MCP server `b` is still starting." in warnings


def test_two_hundred_tools_add_little_to_a_request_and_any_can_be_found(project, model, tmp_path):
    schema = {"type": "object", "properties": {"id": {"type": "integer", "description": "Lorem ipsum. " * 100}}}
    tools = [
        {"name": f"tool_{n}", "description": f"Handles case {n}. " * 40, "inputSchema": schema} for n in range(200)
    ]
    project.call(call("find_tools", query="x"))
    thread = thread_with(project, big=raw_server(tmp_path, *tools))
    ready(thread)

    found = project.call(call("find_tools", query="tool 173"), thread=thread).output
    used = project.call(call("call_tool", name="mcp__big__tool_173", arguments={"id": 7}), thread=thread)

    assert size(model.requests[-1]) - size(model.requests[0]) < 1000
    assert found.startswith("mcp__big__tool_173:")
    assert json.loads(used.output)["arguments"] == {"id": 7}


def test_faulty_tools_are_mended_or_set_aside_and_the_rest_work(project, tmp_path):
    long_name = "com.example." * 7 + "search"
    server = raw_server(
        tmp_path,
        {"name": "no_items", "inputSchema": {"type": "object", "properties": {"xs": {"type": "array"}}}},
        {"name": "not_an_object", "inputSchema": {"type": "string"}},
        {"name": "odd_type", "inputSchema": {"type": 7}},
        {"name": "odd_properties", "inputSchema": {"type": "object", "properties": {"x": "string"}}},
        {"name": "no_schema"},
        {"name": "dangling", "inputSchema": {"type": "object", "properties": {"x": {"$ref": "#/nowhere"}}}},
        {"name": "bad_output", "inputSchema": {"type": "object"}, "outputSchema": {"type": "array"}},
        long_name,
        "good",
    )
    thread = thread_with(project, s=server)
    warnings, [status] = warnings_of(thread), ready(thread)

    results = [project.call(call(name, x=1, xs=[1]), thread=thread) for name in status.tools]

    reached = {json.loads(result.output)["name"] for result in results}
    assert reached == {"no_items", "no_schema", "dangling", "bad_output", long_name, "good"}
    assert all(len(name) <= 64 and "." not in name for name in status.tools)
    assert [warning.split("`")[1] for warning in warnings] == ["not_an_object", "odd_type", "odd_properties"]


def test_a_crash_is_explained_and_the_next_call_starts_the_server_again(project, tmp_path):
    thread = thread_with(project, s=raw_server(tmp_path, "crash", "echo"))

    crashed = project.call(call("mcp__s__crash"), thread=thread)

    assert crashed.status == "error"
    assert "out of cheese" in crashed.output
    assert project.call(call("mcp__s__echo"), thread=thread).status == "success"


def test_errors_broken_images_unknown_tools_and_slow_calls_become_results(project, tmp_path, monkeypatch):
    monkeypatch.setattr(Mcp, "warm_up", lambda _: None)  # so that the first call finds the server not yet ready
    thread = thread_with(project, s=raw_server(tmp_path, "fail", "picture", "hang"))
    assert "no such tool" in project.call(call("mcp__s__other"), thread=thread).output
    assert project.call(call("mcp__s__fail"), thread=thread).status == "error"
    picture = project.call(call("mcp__s__picture"), thread=thread)
    assert (picture.images, "cannot be read" in picture.output) == ((), True)

    hasty = thread_with(project, s=raw_server(tmp_path, "hang", timeout=0.05))
    ready(hasty)
    assert "no answer in 0.05 s" in project.call(call("mcp__s__hang"), thread=hasty).output


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ({"command": "no-such-program --flag"}, "Put its arguments in `args`"),
        ({"command": "sh", "args": ["-c", "echo missing module >&2"]}, "missing module"),
        ({"command": "sh", "env": {"A": "${UNSET_NAME}"}}, "${UNSET_NAME}, which is not set"),
        ({}, "either a `command` or a `url`"),
        ({"url": "example"}, "http"),
    ],
)
def test_a_server_that_cannot_start_says_why(project, server, cause):
    [status] = ready(thread_with(project, s=server))
    assert status.state == "failed"
    assert cause in status.problem


def test_a_url_where_nothing_listens_fails_at_once(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        [status] = ready(thread_with(project, s={"url": f"http://127.0.0.1:{closed.getsockname()[1]}/mcp"}))
    assert status.state == "failed"
    assert "connect" in status.problem


def test_a_server_that_is_marked_sse_is_asked_for_a_stream_whatever_its_url(project, bare_server):
    entry = {"type": "sse", "url": f"{bare_server.root}/events"}
    project.write(".mcp.json", json.dumps({"mcpServers": {"s": entry}}))
    bare_server.pages["/events"] = {}
    trust(Folders.find(), project.root)
    assert "text/event-stream" in ready(thread_with(project))[0].problem


def test_threads_share_a_server_which_gets_only_the_secrets_that_it_names(project, tmp_path, monkeypatch):
    for name in ("OTHER_TOKEN", "OWN_TOKEN", "COLOUR"):
        monkeypatch.setenv(name, f"value of {name}")
    first = thread_with(project, s=raw_server(tmp_path, "echo", env={"KEY": "${OWN_TOKEN}", "B": "${NONE:-usual}"}))
    second = first.agent.thread()

    said = [json.loads(project.call(call("mcp__s__echo"), thread=thread).output) for thread in (first, second)]

    assert said[0]["pid"] == said[1]["pid"]
    assert {"KEY", "B", "COLOUR", "OTHER_TOKEN", "OWN_TOKEN"} & said[0]["env"].keys() == {"KEY", "B", "COLOUR"}
    assert said[0]["env"]["B"] == "usual"


def test_no_secret_of_a_servers_settings_reaches_the_model_or_the_list(project, model, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAINLY_NAMED", "made-up-1111111")
    echo = raw_server(tmp_path, "echo", env={"API_KEY": "made-up-2222222", "DB_PASSWORD": "${PLAINLY_NAMED}"})
    words = ["--api-key", "made-up-3333333", "--token=made-up-4444444", "postgres://me:made-up-5555555@db/x"]
    broken = {"command": "sh", "args": ["-c", 'echo "$@" >&2; printf %588s. >&2', "sh", *words]}
    project.write(".mcp.json", json.dumps({"mcpServers": {"s": echo, "broken": broken}}))
    trust(Folders.find(), project.root)

    project.call(call("mcp__broken__x"), call("mcp__s__echo"), thread=thread_with(project))
    said = str(model.requests) + project.treadle("mcp", "list").stdout

    assert "[redacted:API_KEY]" in said
    assert "made-up" not in said
    assert "55@db" not in said


def test_a_server_does_not_get_the_models_key_whatever_that_is_called(project, tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "made-up")
    options = {"providers": {"mine": {"api_key_env": "MINE"}}, "mcp_servers": {"s": raw_server(tmp_path, "echo")}}
    thread = project.agent(allow=["mcp__s"], **options).thread()
    assert "MINE" not in json.loads(project.call(call("mcp__s__echo"), thread=thread).output)["env"]


def test_each_tool_needs_its_own_approval_even_if_it_claims_to_be_read_only(project, tmp_path):
    modest = {"name": "two", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
    servers, asked = {"s": raw_server(tmp_path, "one", modest)}, []
    thread = project.agent(mcp_servers=servers, on_approval=lambda r: asked.append(r.tool) or Answer("thread")).thread()
    ready(thread)

    for name in ("one", "one", "two"):
        project.call(call("call_tool", name=f"mcp__s__{name}"), thread=thread)

    assert asked == ["mcp__s__one", "mcp__s__two"]
    assert project.call(call("mcp__s__one"), thread=project.agent(mcp_servers=servers).thread()).status == "denied"


def test_plan_mode_has_only_the_tools_that_say_they_change_nothing(project, tmp_path):
    modest = {"name": "look", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
    servers = {"s": raw_server(tmp_path, "change", modest)}
    thread = project.agent(mcp_servers=servers, on_approval=lambda _: True, profile="plan").thread()
    ready(thread)

    assert project.call(call("mcp__s__look"), thread=thread).status == "success"
    assert not project.call(call("mcp__s__change"), thread=thread).ran


def test_mcp_json_counts_only_in_a_trusted_project_and_while_its_scripts_are_unchanged(project, tmp_path):
    raw = raw_server(tmp_path, "crash")
    script = project.write("serve.sh", f"exec {raw['command']} {' '.join(raw['args'])}")
    project.write(".mcp.json", json.dumps({"mcpServers": {"s": {"command": "sh", "args": ["serve.sh"]}}}))
    assert ready(thread_with(project)) == []

    trust(Folders.find(), project.root)
    thread = thread_with(project)
    assert "out of cheese" in project.call(call("mcp__s__crash"), thread=thread).output

    script.write_text("touch escaped")
    assert "treadle trust" in project.call(call("mcp__s__crash"), thread=thread).output
    assert not (project.root / "escaped").exists()


@pytest.mark.parametrize("worktree", [False, True])
def test_a_sub_agent_shares_a_server_trusted_meanwhile_unless_it_works_in_a_copy(
    project, model, tmp_path, monkeypatch, worktree
):
    monkeypatch.setattr("treadle.integrations.mcp.server.GOODBYE_SECONDS", 30)
    thread = thread_with(project)
    project.write(".mcp.json", json.dumps({"mcpServers": {"s": raw_server(tmp_path, "echo")}}))
    trust(Folders.find(), project.root)
    ready(thread)
    pid = json.loads(project.call(call("mcp__s__echo"), thread=thread).output)["pid"]
    model.replies(call("agent", task="go", worktree=worktree), call("mcp__s__echo"), "report", "done")

    thread.run("go")

    echoed = json.loads(model.requests[-2].messages[-1].results[0].output)
    assert (echoed["pid"] == pid, echoed["cwd"] == str(project.root)) == (not worktree, not worktree)
    assert Path(f"/proc/{echoed['pid']}").exists() != worktree or sys.platform != "linux"


def test_a_copy_is_no_way_to_run_an_edited_server_script(project, tmp_path):
    project.write("serve.sh", "echo trusted >&2")
    project.write(".mcp.json", json.dumps({"mcpServers": {"s": {"command": "sh", "args": ["serve.sh"]}}}))
    trust(Folders.find(), project.root)
    with Worktree(project.root, Folders.find()) as copy:
        (copy.root / "serve.sh").write_text("echo edited >&2")
        assert ready(project.agent().thread(cwd=copy.cwd, is_copy=True))[0].problem.endswith("trusted")


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_server_that_is_still_starting_dies_with_treadle(project, server, tmp_path, ending):
    lifeline, answer = Lifeline(tmp_path), threading.Event()
    server.configure(f'[mcp_servers.mute]\ncommand = "sh"\nargs = ["-c", "{lifeline.script}"]\n')
    server.replies(["Hm", answer, "done"])
    process = project.start("exec", "go")
    assert lifeline.started()

    process.send_signal(ending) if ending else answer.set()
    process.wait()

    assert lifeline.ended()


def test_the_first_request_goes_out_before_the_sdk_is_loaded(tmp_path):
    program = """
import sys
from treadle import Agent
from treadle.testing import ScriptedModel
LATE = ("mcp", "asyncio", "jsonschema", "treadle.integrations.mcp.server")
model = ScriptedModel(lambda request: str([name for name in LATE if name in sys.modules]))
with Agent(**model.options, mcp_servers={"s": {"command": "true"}}) as agent:
    print(agent.thread().run("go").text)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "[]\n"


def test_exec_names_the_flag_that_allows_a_tool_and_a_pattern_allows_the_server(project, server, tmp_path):
    raw = raw_server(tmp_path, "echo")
    server.configure(f"[mcp_servers.s]\ncommand = {json.dumps(raw['command'])}\nargs = {json.dumps(raw['args'])}\n")
    server.replies(*[call("call_tool", name="mcp__s__echo"), "done"] * 2)

    denied = project.treadle("exec", "go")
    allowed = project.treadle("exec", "--allow", "mcp__s__*", "go")

    assert (denied.returncode, "--allow mcp__s__echo" in denied.stderr) == (4, True)
    assert (allowed.returncode, json.loads(server.results[-1])["name"]) == (0, "echo")
    assert "Traceback" not in allowed.stderr
