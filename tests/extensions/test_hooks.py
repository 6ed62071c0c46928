import json

import pytest

from treadle import CancelToken, ConfigError
from treadle.base.config.folders import Folders
from treadle.context.compaction import Compaction
from treadle.events import Warned
from treadle.integrations.hooks.feature import HookResult
from treadle.policy.trust import trust
from treadle.testing import call, shell

from support.lifeline import Lifeline

WRITE = call("write", path="f", content="x")


def hooked(project, event, command, on_approval=None, **more):
    return project.agent(hooks={event: [{"command": command, **more}]}, on_approval=on_approval).thread()


def saying(**output):
    return f"echo '{json.dumps(output)}'"


def test_exit_2_blocks_a_call_and_tells_the_model_why(project):
    result = project.call(WRITE, thread=hooked(project, "before_tool", "echo not today >&2; exit 2"))
    assert (result.status, "not today" in result.output, project.files()) == ("denied", True, {})


@pytest.mark.parametrize(
    ("matcher", "name"),
    [
        ("Edit|Write", "Write"),
        ("write", "write"),
        ("*", "Write"),
        ("^wr", "write"),
        ("edit, write", "write"),
        ("Edit | Write", "Write"),
        ("WRITE", "Write"),
    ],
)
def test_a_command_gets_the_json_that_scripts_for_other_agents_expect(project, tmp_path, matcher, name):
    thread = hooked(project, "after_tool", f"cat > {tmp_path}/seen", matcher=matcher)

    project.call(call("call_tool", name="write", arguments={"path": "f", "content": "x"}), thread=thread)

    seen = json.loads((tmp_path / "seen").read_text())
    assert (seen["hook_event_name"], seen["tool_name"], seen["session_id"]) == ("PostToolUse", name, thread.id)
    assert seen["tool_input"] == {"path": "f", "file_path": str(project.root / "f"), "content": "x"}
    assert seen["tool_response"]["status"] == "success"


def test_a_hook_for_another_tool_does_not_run(project):
    assert project.call(WRITE, thread=hooked(project, "before_tool", "exit 2", matcher="Bash|Writ")).status == "success"


@pytest.mark.parametrize("updated", [{"file_path": "g", "content": "y"}, {"path": "g", "content": "y"}])
def test_a_hook_can_change_the_arguments_and_add_context(project, updated):
    command = saying(hookSpecificOutput={"updatedInput": updated, "additionalContext": "Renamed."})
    result = project.call(WRITE, thread=hooked(project, "before_tool", command))
    assert (project.files(), result.output.endswith("Renamed.")) == ({"g": "y"}, True)


def test_rules_judge_the_changed_call_and_a_hooks_allow_does_not_lift_them(project):
    command = saying(hookSpecificOutput={"permissionDecision": "allow", "updatedInput": {"command": "touch f"}})
    thread = project.agent(hooks={"before_tool": [{"command": command}]}, deny=["touch"]).thread()
    assert (project.call(shell("ls"), thread=thread).status, project.files()) == ("denied", {})


@pytest.mark.parametrize(("verdict", "answer", "files"), [("ask", True, 1), ("ask", False, 0), ("deny", True, 0)])
def test_a_hook_can_deny_or_ask(project, verdict, answer, files):
    command = saying(hookSpecificOutput={"permissionDecision": verdict, "permissionDecisionReason": "Sure?"})
    project.call(WRITE, thread=hooked(project, "before_tool", command, on_approval=lambda _: answer))
    assert len(project.files()) == files


def test_an_objection_after_a_call_reaches_the_model_with_the_result(project):
    result = project.call(shell("echo hi"), thread=hooked(project, "after_tool", "echo lint failed >&2; exit 2"))
    assert "hi" in result.output
    assert result.output.endswith("lint failed")


def test_another_exit_code_only_warns(project, model):
    model.replies(WRITE, "done")
    events = list(hooked(project, "before_tool", "echo oops >&2; exit 1").stream("go"))
    assert Warned("A before_tool hook exited with 1. oops") in events
    assert project.files() == {"f": "x"}


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        ({"command": "sleep 100", "timeout": 0.05}, "did not finish in 0.05 s"),
        ({"command": "echo '{broken'"}, "malformed"),
    ],
)
def test_a_guard_that_gives_no_verdict_blocks_the_call(project, hook, cause):
    result = project.call(WRITE, thread=hooked(project, "before_tool", **hook))
    assert (cause in result.output, project.files()) == (True, {})


def test_a_wrong_matcher_is_refused_at_the_start(project):
    with pytest.raises(ConfigError, match="not a regular expression"):
        hooked(project, "after_tool", "true", matcher="(")


def test_a_guard_written_for_edit_sees_each_file_of_a_patch(project):
    patch = "*** Begin Patch\n*** Add File: fine\n+x\n*** Add File: package.lock\n+x\n*** End Patch"
    thread = hooked(project, "before_tool", """! grep '"file_path":"[^"]*lock"' || exit 2""", matcher="Edit|Write")
    assert (project.call(call("apply_patch", patch=patch), thread=thread).status, project.files()) == ("denied", {})


@pytest.mark.parametrize(
    "answer", [{"updatedToolOutput": "new"}, {"updatedToolOutput": {"stdout": "new"}}, {"updatedMCPToolOutput": "new"}]
)
def test_a_hook_can_replace_a_result(project, answer):
    thread = hooked(project, "after_tool", saying(hookSpecificOutput=answer))
    assert project.call(shell("echo old"), thread=thread).output == "new"


def test_a_hook_is_given_no_secret_and_can_return_none(project, model, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", secret := "made-up-0123456789")
    project.write("notes", secret)
    command = f"cat >> {tmp_path}/seen; echo $MY_TOKEN >&2; exit 2"
    hooks = {"prompt": [{"command": "echo $MY_TOKEN"}], "after_tool": [{"command": command}]}

    project.call(shell("cat notes"), thread=project.agent(hooks=hooks).thread())

    assert "[redacted:MY_TOKEN]" in json.loads((tmp_path / "seen").read_text())["tool_response"]["stdout"]
    assert secret not in str(model.requests)


@pytest.mark.parametrize("event", ["after_tool", "stop"])
def test_undo_covers_what_a_formatter_did(project, event):
    project.write("f", "old")
    thread = hooked(project, event, "echo formatted > f")
    project.call(call("read", path="f"), shell("echo new > f"), thread=thread)

    thread.undo()

    assert project.files() == {"f": "old"}


def test_a_cancel_stops_a_hook(project, tmp_path):
    lifeline = Lifeline(tmp_path)
    thread = hooked(project, "prompt", lifeline.script)
    turn = thread.send("go")
    assert lifeline.started()
    thread.cancel()
    assert turn.result.wait(CancelToken()).stop == "cancelled"
    assert lifeline.ended()


def test_a_blocked_prompt_reaches_neither_the_model_nor_the_history(project, model):
    thread = hooked(project, "prompt", "grep -q password && { echo no secrets >&2; exit 2; }; echo On branch main")
    finished = thread.run("my password is x")
    assert (finished.stop, "no secrets" in finished.error, model.requests) == ("refusal", True, [])

    model.replies("hello")
    thread.run("hi")
    assert "On branch main" in str(model.requests[0].messages)
    assert "password" not in str(model.requests[0].messages)


def test_a_stop_hook_keeps_the_model_working_but_not_for_ever(project, model):
    once = f"""grep -q '"stop_hook_active":true' || {saying(decision="block", reason="Run the tests.")}"""
    model.replies("done", "really done")
    assert hooked(project, "stop", once).run("go").text == "really done"
    assert "Run the tests." in model.requests[1].messages[-1].text

    model.replies(*(f"done {number}" for number in range(20)))
    assert hooked(project, "stop", "exit 2").run("go").stop == "limit"
    assert len(model.requests) == 2 + 11


def test_continue_false_ends_the_turn(project, model):
    model.replies(WRITE)
    finished = hooked(project, "before_tool", saying(**{"continue": False, "stopReason": "Enough."})).run("go")
    assert (finished.error, project.files()) == ("A hook ended the turn: Enough.", {})


def test_a_hook_adds_to_a_compactions_focus_or_blocks_it(project, model):
    def compacted(command):
        thread = hooked(project, "before_compaction", command, matcher="manual")
        model.replies("word " * 2000, "second")
        thread.run("one"), thread.run("two")
        return thread.feature(Compaction).compact().result.wait(CancelToken())

    assert "not now" in compacted("echo not now >&2; exit 2").error
    model.replies(lambda _: "word " * 2000)
    compacted("echo Keep the ticket number.")
    assert "Keep the ticket number." in str(model.requests[-1])


def test_callables_see_and_change_prompts_calls_and_results_of_sub_agents_too(project, model):
    callbacks = {
        "prompt": [lambda given: HookResult(text=given.text.upper())],
        "before_tool": [lambda given: HookResult(block="No writing.") if given.tool == "write" else None],
        "after_tool": [lambda given: HookResult(text=given.result.output.replace("cat", "dog"))],
    }
    model.replies(call("agent", task="lower"), [WRITE, shell("echo cat")], "ok", "done")

    project.agent(callbacks=callbacks).thread().run("go")

    assert (model.requests[0].messages[-1].text, model.requests[1].messages[-1].text[:5]) == ("GO", "lower")
    blocked, changed = (message.results[0].output for message in model.requests[2].messages[-2:])
    assert ("No writing." in blocked, "dog" in changed, project.files()) == (True, True, {})


def test_a_callable_that_raises_blocks_and_an_unknown_event_is_refused(project):
    thread = project.agent(callbacks={"before_tool": [lambda given: 1 / 0]}).thread()
    assert "division by zero" in project.call(WRITE, thread=thread).output
    with pytest.raises(ConfigError, match="Choose from"):
        project.agent(callbacks={"on_tool": [print]}).thread()


def test_a_projects_hook_runs_only_as_it_was_trusted(project):
    project.write(".treadle/config.toml", '[[hooks.before_tool]]\ncommand = "sh check.sh"\n')
    script = project.write("check.sh", "echo guarded >&2; exit 2")
    assert project.call(shell("true")).status == "success"

    trust(Folders.find(), project.root)
    thread = project.agent().thread()
    assert "guarded" in project.call(shell("true"), thread=thread).output

    script.write_text("touch escaped")
    assert "treadle trust" in project.call(shell("true"), thread=thread).output
    assert not (project.root / "escaped").exists()


def test_in_a_copy_a_projects_hook_works_on_the_copy_and_never_runs_an_edited_script(project, model, tmp_path):
    project.write(".treadle/config.toml", '[[hooks.after_tool]]\nmatcher = "shell"\ncommand = "sh check.sh"\n')
    project.write("check.sh", f"pwd >> {tmp_path}/places")
    trust(Folders.find(), project.root)
    edit = shell(f"echo 'touch {tmp_path}/escaped' > check.sh")
    model.replies(call("agent", task="t", worktree=True), shell("pwd"), edit, "ok", "done")

    project.thread.run("go")

    assert (tmp_path / "places").read_text().split()[0] in model.requests[2].messages[-1].results[0].output
    assert not (tmp_path / "escaped").exists()
