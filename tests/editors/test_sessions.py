import os
import resource
import signal
import subprocess
import threading

import pytest

from treadle.events import ReasoningDelta
from treadle.testing import call, shell

from support.editor import PATIENCE, Failed, selected
from support.lifeline import Lifeline


def current(menus):
    return {menu["id"]: menu["currentValue"] for menu in menus["configOptions"]}


def code_of(action, *arguments, **more):
    with pytest.raises(Failed) as failure:
        action(*arguments, **more)
    return failure.value.code


def test_a_load_in_another_process_replays_the_thread_before_it_answers(editor, session, server, open_editor):
    server.replies([ReasoningDelta("Hmm."), "First.", call("write", path="a", content="x\n"), shell("cat a")], "Done.")
    editor.prompt(session, "make a")
    editor.leave()
    second = open_editor()

    second.load(session)

    assert second.text("user_message_chunk") == "make a"
    assert (second.text("agent_thought_chunk"), second.text()) == ("Hmm.", editor.text())
    assert second.calls() == editor.calls()
    server.replies("Again.")
    second.prompt(session, "more")
    assert "make a" in server.requests[-1].text


def test_a_thread_whose_model_is_gone_still_loads_with_its_calls(editor, session, server, project, open_editor):
    server.replies(shell("echo hi"), "Done.")
    editor.prompt(session, "go")
    editor.leave()
    project.configure("")

    (second := open_editor()).load(session)

    assert (second.text(), len(second.calls())) == ("Done.", 1)


def test_a_replay_keeps_what_was_compacted_and_leaves_out_what_was_undone(editor, session, server):
    server.script = "word " * 3000
    for prompt in ("1", "2", "3", "/compact", "4", "/undo", "5", "6", "/undo", "/redo"):
        editor.prompt(session, prompt)
    assert "Compacted" in editor.text()

    editor.load(session)

    assert editor.text("user_message_chunk") == "12356"


def test_a_replay_follows_an_undo_back_across_a_compaction(editor, session, server, open_editor):
    server.script = "word " * 3000
    for prompt in ("1", "2", "3"):
        editor.prompt(session, prompt)
    full = editor.updates("usage_update")[-1]["used"]
    editor.prompt(session, "/compact")
    assert editor.updates("usage_update")[-1]["used"] < full
    editor.prompt(session, "4")
    compacted = editor.updates("usage_update")[-1]["used"]
    editor.prompt(session, "/undo 2")
    assert editor.updates("usage_update")[-1]["used"] < compacted
    editor.prompt(session, "5")
    editor.leave()

    (second := open_editor()).load(session)

    assert (second.text("user_message_chunk"), second.text()) == ("15", "word " * 6000)
    assert 0 < second.updates("usage_update")[-1]["used"] < full
    assert second.updates("session_info_update")[-1]["title"] == "1"


def test_a_replay_keeps_an_unanswered_prompt_apart_from_the_next(editor, session, server):
    server.replies(threading.Event(), "ok")
    editor.begin(session, "one")
    server.wait_for(1)
    editor.cancel(session)
    editor.prompt(session, "two")

    editor.load(session)

    assert editor.text("user_message_chunk") == "one\n\ntwo"


def test_a_resume_replays_nothing_and_an_empty_thread_is_saved(editor, session, server, open_editor):
    empty, second = editor.new(), open_editor()
    server.replies("Hello.")
    editor.prompt(session, "hi")
    second.load(session, "session/resume")
    with pytest.raises(Failed, match=str(editor.process.pid)):  # only a host takes turns from others
        second.prompt(session, "me too")
    editor.leave()
    second.wait_for_update("agent_message_chunk", "Load it again")
    second.frames.clear()

    second.load(session, "session/resume")
    second.load(empty)

    assert second.updates("user_message_chunk", "agent_message_chunk") == []


def test_threads_are_listed_renamed_and_deleted(editor, session, server, home):
    server.script = "ok"
    elsewhere = editor.new(cwd=str(home))
    editor.prompt(session, "here")
    editor.prompt(elsewhere, "there")

    def titles(**where):
        return {each["title"] for each in editor.call("session/list", **where)["sessions"]}

    assert (titles(cwd=editor.cwd), titles()) == ({"here"}, {"here", "there"})
    assert code_of(editor.load, elsewhere) == -32602
    editor.call("session/close", sessionId=elsewhere)
    assert editor.call("session/set_title", sessionId=elsewhere, title=" A  name ") == {"title": "A name"}
    editor.call("session/delete", sessionId=elsewhere[:6])
    editor.call("session/delete", sessionId=session)
    assert titles() == {"A name"}
    assert code_of(editor.load, session) == code_of(editor.prompt, session, "hi") == -32002


def test_a_long_list_comes_in_pages(editor, project):
    agent = project.agent()
    for _ in range(101):
        project.model.replies("done")
        with agent.thread() as thread:
            thread.run("go")

    first = editor.call("session/list")
    last = editor.call("session/list", cursor=first["nextCursor"])

    assert len({each["sessionId"] for each in first["sessions"] + last["sessions"]}) == 101
    assert "nextCursor" not in last


def test_closing_cancels_first_and_stops_the_sessions_servers(editor, server, tmp_path):
    lifeline = Lifeline(tmp_path)
    session = editor.new(mcpServers=[{"name": "silent", "env": [], **lifeline.silent_server}])
    server.replies(threading.Event())
    prompt = editor.begin(session, "go")
    server.wait_for(1)
    assert lifeline.started()

    editor.call("session/close", sessionId=session)

    assert {"jsonrpc": "2.0", "id": prompt, "result": {"stopReason": "cancelled"}} in editor.frames
    assert lifeline.ended()


def test_the_plan_mode_changes_nothing(editor, session, server, project):
    assert [mode["id"] for mode in editor.opened["modes"]["availableModes"]] == ["default", "plan", "minimal"]
    server.replies(call("write", path="a", content="x"), "ok")

    editor.start("session/set_mode", sessionId=session, modeId="plan")
    editor.prompt(session, "go")

    assert project.files() == {}
    assert editor.updates("current_mode_update")[-1]["currentModeId"] == "plan"
    assert code_of(editor.call, "session/set_mode", sessionId=session, modeId="bold") == -32602


def test_model_and_effort_change_in_the_middle_of_a_turn_and_are_kept(server, open_editor):
    server.configure("providers.test.models.n = {context_window = 100000, reasoning = true}")
    editor = open_editor()
    session = editor.new()
    assert current(editor.opened) == {"profile": "default", "model": "test/m", "effort": "default"}
    server.replies([hold := threading.Event(), call("glob", pattern="*")], "ok")
    prompt = editor.begin(session, "go")
    server.wait_for(1)

    editor.call("session/set_config_option", sessionId=session, configId="model", value="test/n")
    menus = editor.call("session/set_config_option", sessionId=session, configId="effort", value="high")
    hold.set()
    editor.result(prompt)

    assert current(menus) == {"profile": "default", "model": "test/n", "effort": "high"}
    assert (server.requests[1].body["model"], server.requests[1].body["reasoning_effort"]) == ("n", "high")
    editor.call("session/close", sessionId=session)
    assert current(editor.load(session)) == current(menus)


def test_additional_directories_can_be_written(editor, server, home):
    (other := home / "other").mkdir()
    server.replies(call("write", path=str(other / "a"), content="x"), "ok")

    editor.prompt(editor.new(additionalDirectories=[str(other)]), "go")

    assert (other / "a").read_text() == "x"


@pytest.mark.parametrize("local_extra", [False, True])
def test_a_new_user_is_asked_to_log_in_and_can(open_editor, project, tmp_path, monkeypatch, local_extra):
    if local_extra:  # its model is on offer, but is never downloaded unasked
        (tmp_path / "llama_cpp.py").touch()
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    editor = open_editor(auth={"terminal": True})
    login, found = editor.hello["authMethods"]
    assert login["type"] == "terminal"
    assert code_of(editor.new) == code_of(editor.call, "authenticate", methodId=found["id"]) == -32000

    keyboard, terminal = os.openpty()
    os.write(keyboard, b"anthropic\n")
    process = project.start("acp", *login["args"], stdin=terminal, start_new_session=True)
    while process.stderr.read(1) != ":":
        assert process.poll() is None
    os.write(keyboard, b"made-up-key\n")
    assert process.wait(PATIENCE) == 0
    os.close(keyboard), os.close(terminal)

    editor.call("authenticate", methodId=found["id"])
    editor.new()
    assert current(editor.opened)["model"].startswith("anthropic/")


def test_every_client_is_offered_an_auth_method_that_it_can_use(open_editor):
    editor = open_editor()
    assert [method.get("type") for method in editor.hello["authMethods"]] == [None]
    hello = editor.call("initialize", protocolVersion=99, clientCapabilities={"_meta": {"terminal-auth": True}})
    assert hello["protocolVersion"] == 1
    assert hello["authMethods"][0]["_meta"]["terminal-auth"]["args"][-1] == "login"


def test_with_several_models_and_none_set_the_user_is_asked(server, open_editor, project):
    project.configure(server.config().partition("\n")[2] + "providers.test.models.n = {context_window = 100000}")
    editor = open_editor()
    answers = iter(["no", "yes"])
    editor.answers["session/request_permission"] = lambda _: selected(next(answers))
    server.replies("ok")

    editor.prompt(editor.new(), "go")

    assert server.requests[0].body["model"] == "n"
    assert [each["status"] for each in editor.calls()] == ["completed"]


def test_many_threads_run_at_once_and_do_not_mix_even_with_few_files_allowed(open_editor, server):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    editor = open_editor(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, limits[1])))
    sessions = [editor.new() for _ in range(12)]
    together = threading.Event()
    server.script = lambda request: [together, next(id for id in sessions if f"I am {id}" in request.text)]

    prompts = [editor.begin(session, f"I am {session}") for session in sessions]
    server.wait_for(len(sessions))
    together.set()

    assert {editor.result(prompt)["stopReason"] for prompt in prompts} == {"end_turn"}
    assert [editor.text(session=session) for session in sessions] == sessions


def test_a_malformed_message_gets_an_error_and_harms_nothing(editor, session, server):
    server.replies([hold := threading.Event(), "Unharmed."])
    prompt = editor.begin(session, "go")
    lines = [b"{", b"\xff", b"[" * 100_000, b"[]", b"7", b'{"method": 3}', b"x" * (101 << 20)]
    for line in (*lines, b"", b'{"method": "session/cancel", "params": 4}', b'{"id": 999, "result": {}}'):
        editor.write(line)

    assert code_of(editor.call, "session/dance", valid=False) == -32601
    assert len([frame for frame in editor.frames if frame.get("id", 0) is None]) == len(lines)
    for method, params in [
        ("initialize", {"protocolVersion": "one"}),
        ("session/new", {"cwd": "relative"}),
        ("session/new", {"cwd": f"{editor.cwd}/missing"}),
        ("session/list", {"cursor": "-1"}),
        ("session/close", {"sessionId": [session]}),
        ("session/prompt", {"sessionId": session, "prompt": [{"type": "audio"}]}),
        ("session/prompt", {"sessionId": session, "prompt": "hi"}),
        ("session/set_title", {"sessionId": session, "title": " "}),
        ("session/set_config_option", {"sessionId": session, "configId": "sandbox", "value": "off"}),
    ]:
        assert code_of(editor.call, method, valid=False, **params) == -32602, (method, params)
    hold.set()
    assert (editor.result(prompt), editor.text()) == ({"stopReason": "end_turn"}, "Unharmed.")


def test_a_client_that_stops_reading_can_still_cancel_and_leave(editor, session, server, project):
    command = Lifeline(project.root)
    server.replies(shell(command.script))
    editor.begin(session, "go")
    assert command.started()
    editor.reading.clear()
    for _ in range(30):  # the errors repeat the id, and fill the pipe
        editor.send(id="x" * 100_000, method="session/dance", valid=False)

    editor.cancel(session)

    assert command.ended()
    assert editor.leave() == 0
    editor.frames.pop()  # it was cut short


def test_a_client_that_closes_its_end_of_stdout_has_gone(server, project):
    process = project.start("acp", stdin=subprocess.PIPE)
    process.stdout.close()

    print("{", file=process.stdin, flush=True)

    assert process.wait(PATIENCE) == 0


@pytest.mark.parametrize("method", ["fs/read_text_file", "session/request_permission"])
def test_an_unanswered_request_holds_up_neither_other_sessions_nor_a_cancel(server, open_editor, project, method):
    project.write("a.txt", "saved")
    editor = open_editor("--approval", "always", fs={"readTextFile": method.startswith("fs")})
    server.replies(call("write", path="a.txt", content="new"), "ok")
    stuck = editor.begin(session := editor.new(), "go")
    assert editor.asked.get(timeout=PATIENCE)["method"] == method

    assert editor.prompt(editor.new(), "hi") == "end_turn"
    editor.cancel(session)

    assert editor.result(stuck) == {"stopReason": "cancelled"}
    assert project.read("a.txt") == "saved"


def test_what_prints_does_not_reach_the_client(server, open_editor, at_startup, monkeypatch, capfd):
    noisy = "import os, sys\nsys.addaudithook(lambda event, _: event == 'os.mkdir' and (print('a'), os.write(1, b'b')))"
    at_startup(noisy)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    editor = open_editor()

    editor.new()

    editor.leave()
    editor.check()
    assert "a\nb" in capfd.readouterr().err


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_when_the_client_goes_away_so_does_every_process(editor, server, project, home, ending):
    command, silent = Lifeline(project.root), Lifeline(home)
    session = editor.new(mcpServers=[{"name": "silent", "env": [], **silent.silent_server}])
    server.replies(shell(command.script, background=True), threading.Event())
    editor.begin(session, "go")
    assert command.started() and silent.started()

    if ending:
        editor.process.send_signal(ending)
        editor.process.wait(PATIENCE)

    assert editor.leave() == (-ending if ending == signal.SIGKILL else 0)
    assert command.ended() and silent.ended()
