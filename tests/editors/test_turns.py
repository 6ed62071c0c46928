import base64
import io
import json
import subprocess
import sys
import threading

import PIL.Image
import pytest

from treadle import ReplyEnd
from treadle.errors import ProviderError
from treadle.events import ReasoningDelta
from treadle.testing import call, shell

from support.editor import PATIENCE, Failed, selected
from support.lifeline import Lifeline
from support.mcp import HERE, everything
from support.server import Status


def picture():
    PIL.Image.new("RGB", (4, 4), "red").save(data := io.BytesIO(), "PNG")
    return {"type": "image", "mimeType": "image/png", "data": base64.b64encode(data.getvalue()).decode()}


def test_a_turn_streams_thoughts_text_plan_usage_and_a_title(editor, session, server):
    steps = [{"step": "Look", "status": "completed"}, {"step": "Fix", "status": "in_progress"}]
    server.replies([ReasoningDelta("Hmm."), call("plan", steps=steps)], ["Hello ", "there."])

    assert editor.prompt(session, "Say hello") == "end_turn"

    assert (editor.text("agent_thought_chunk"), editor.text()) == ("Hmm.", "Hello there.")
    (plan,) = editor.updates("plan")
    assert [{"step": entry["content"], "status": entry["status"]} for entry in plan["entries"]] == steps
    usage = editor.updates("usage_update")[-1]
    assert 0 < usage["used"] < usage["size"] == server.window
    assert editor.updates("session_info_update")[-1]["title"] == "Say hello"


def test_calls_have_kinds_locations_and_diffs(editor, session, server, project):
    file = project.write("a.txt", "".join(f"{n}\n" for n in range(1, 21)))
    edit = call("edit", path="a.txt", old_text="10\n", new_text="-- ten\n")
    server.replies([call("read", path="a.txt"), edit, call("write", path="b.txt", content="new"), call("nope")], "ok")

    editor.prompt(session, "go")

    read, edited, written, unknown = editor.calls()
    assert (read["kind"], read["status"], read["locations"]) == ("read", "completed", [{"path": str(file)}])
    assert (edited["kind"], edited["locations"]) == ("edit", [{"path": str(file), "line": 10}])
    old, new = "7\n8\n9\n10\n11\n12\n13\n", "7\n8\n9\n-- ten\n11\n12\n13\n"
    assert edited["content"][0] == {"type": "diff", "path": str(file), "oldText": old, "newText": new}
    assert (written["content"][0]["oldText"], written["content"][0]["newText"]) == (None, "new")
    assert unknown["status"] == "failed"


def test_output_shows_while_a_command_runs_and_a_cancel_ends_it(long_grace, editor, session, server, project):
    with Lifeline(project.root) as lifeline:
        server.replies(shell(f"echo '```' so$((1+1))far; {lifeline.hold}"), "Still here.")
        running, queued = editor.begin(session, "go"), editor.begin(session, "and then")
        editor.call("session/set_title", sessionId=session, title="Both")  # it comes after both are queued
        live = editor.wait_for_update("tool_call_update", "so2far")
        lifeline.wait_until_held()

        editor.cancel(session)

        assert editor.result(running) == editor.result(queued) == {"stopReason": "cancelled"}
        assert lifeline.released()
    assert live["content"][0]["content"]["text"] == "````\n``` so2far\n````"
    assert [each["status"] for each in editor.calls()] == ["failed"]
    assert editor.prompt(session, "hi") == "end_turn"
    assert len(server.requests) == 2


def test_a_cancel_sent_right_behind_a_prompt_finds_it(editor, session, server):
    server.script = threading.Event()
    for _ in range(10):
        prompt = editor.begin(session, "go")
        editor.cancel(session)
        assert editor.result(prompt) == {"stopReason": "cancelled"}
    prompt = editor.begin(session, "go")
    editor.send(method="$/cancel_request", params={"requestId": prompt})
    assert editor.result(prompt) == {"stopReason": "cancelled"}


def test_a_cancel_finds_a_second_prompt_that_was_only_just_queued(server, open_editor, at_startup):
    server.pages["/queued"] = lambda _: queued.set() or Status(200)
    at_startup(f"""
        from urllib.request import urlopen
        from treadle import Thread

        def submit_and_stall(self, turn, submit=Thread._submit, **options):
            submit(self, turn, **options)
            if turn.prompt[0].text == "and then":
                urlopen("{server.root}/queued").close()
                turn.wait()
            return turn

        Thread._submit = submit_and_stall
    """)
    editor, queued = open_editor(), threading.Event()
    server.replies(threading.Event(), "Next.")
    first = editor.begin(session := editor.new(), "go")
    server.wait_for(1)
    second = editor.begin(session, "and then")
    assert queued.wait(PATIENCE)

    editor.cancel(session)

    assert editor.result(first) == editor.result(second) == {"stopReason": "cancelled"}
    assert len(server.requests) == 1
    assert editor.prompt(session, "hi") == "end_turn" and "and then" not in server.requests[-1].text


def test_a_prompt_carries_images_links_and_embedded_files(editor, session, server, project):
    link = {"type": "resource_link", "name": "a b.py", "uri": (project.root / "a b.py").as_uri()}
    embedded = {"type": "resource", "resource": {"uri": (project.root / "c.py").as_uri(), "text": "SECOND = 2"}}
    server.replies("ok")

    editor.prompt(session, "Compare ", link, " with ", embedded, picture())

    assert json.dumps("Compare @a b.py with @c.py\n\n@c.py holds:\n```\nSECOND = 2\n```") in server.requests[0].text
    assert picture()["data"] in server.requests[0].text
    with pytest.raises(Failed, match="not an image"):
        editor.prompt(session, picture() | {"data": "AAAA"})


def test_each_way_of_stopping_has_its_reason(server, open_editor):
    editor = open_editor("--max-steps", "1")
    session = editor.new()
    server.replies(call("glob", pattern="*"), ReplyEnd("refusal"), ProviderError("Out of order."), "fine")

    assert editor.prompt(session, "one") == "max_turn_requests"
    assert editor.prompt(session, "refused words") == "refusal"
    with pytest.raises(Failed, match="Out of order"):
        editor.prompt(session, "three")
    assert editor.prompt(session, "four") == "end_turn"
    assert "refused words" not in server.requests[-1].text


def test_an_approval_offers_the_narrowest_choice_of_each_kind_and_can_be_remembered(server, open_editor, project):
    editor = open_editor("--approval", "always")
    server.replies(shell("touch a"), shell("touch a"), "done")
    prompt = editor.begin(editor.new(), "go")

    asked = editor.asked.get(timeout=PATIENCE)
    assert project.files() == {}
    editor.answer(asked, selected("thread"))

    assert editor.result(prompt) == {"stopReason": "end_turn"}
    assert project.files() == {"a": ""}
    assert [(option["kind"], option["optionId"]) for option in asked["params"]["options"]] == [
        ("allow_once", "once"), ("allow_always", "thread"), ("reject_once", "deny"), ("reject_always", "never"),
    ]  # fmt: skip
    assert asked["params"]["toolCall"]["toolCallId"] == editor.calls()[0]["toolCallId"]
    assert "touch a" in asked["params"]["toolCall"]["title"]


def test_anything_but_a_clear_yes_denies(server, open_editor, project):
    editor = open_editor("--approval", "always")
    unclear = [selected("deny"), selected("always"), {"outcome": {"outcome": "cancelled", "optionId": "once"}}, None]
    responses = [*({"result": result} for result in unclear), {"error": {"code": -32603, "message": "no"}}]
    server.replies([shell(f"touch {n}") for n in range(len(responses))], "done")
    prompt = editor.begin(editor.new(), "go")

    for response in responses:
        editor.send(id=editor.asked.get(timeout=PATIENCE)["id"], valid=False, **response)

    editor.result(prompt)
    assert project.files() == {}
    assert {each["status"] for each in editor.calls()} == {"failed"}


def test_a_cancel_withdraws_an_open_approval(long_grace, server, open_editor, project):
    editor = open_editor("--approval", "always")
    server.replies(shell("touch a"))
    prompt = editor.begin(session := editor.new(), "go")
    asked = editor.asked.get(timeout=PATIENCE)

    editor.cancel(session)

    assert editor.result(prompt) == {"stopReason": "cancelled"}
    assert {"jsonrpc": "2.0", "method": "$/cancel_request", "params": {"requestId": asked["id"]}} in editor.frames
    editor.answer(asked, selected("once"))
    editor.leave()
    assert project.files() == {}


def test_a_sub_agents_calls_and_approvals_show(server, open_editor, project):
    editor = open_editor("--approval", "always")
    asked = []
    editor.answers["session/request_permission"] = lambda params: asked.append(params) or selected("once")
    server.replies(call("agent", task="make it"), call("write", path="a", content="x\n"), "made", "done")

    editor.prompt(editor.new(), "go")

    agent, write = editor.calls()
    assert (agent["status"], write["status"], editor.text()) == ("completed", "completed", "done")
    assert asked[-1]["toolCall"]["toolCallId"] == write["toolCallId"]
    assert asked[-1]["toolCall"]["content"][1]["newText"] == project.read("a")


def test_a_question_is_a_form_where_there_are_forms(server, open_editor):
    editor = open_editor(elicitation={"form": {}})
    forms = iter([{"choice": "Red"}, {"choice": "Red", "answer": "Green"}])
    editor.answers["elicitation/create"] = lambda _: {"action": "accept", "content": next(forms)}
    server.replies(*[call("ask_user", question="Colour?", options=["Red", "Blue"])] * 2, "ok")

    editor.prompt(editor.new(), "go")

    assert server.results == ["The user answered: Red", "The user answered: Green"]


def test_without_forms_a_question_is_buttons_or_waits_for_the_next_message(editor, session, server):
    titles, kinds = [], iter(["reject_once", "allow_once"])

    def by_kind(params):
        titles.append(params["toolCall"]["title"])
        assert [option["kind"] for option in params["options"]] == ["allow_once", "reject_once"]
        return selected({option["kind"]: option["optionId"] for option in params["options"]}[next(kinds)])

    editor.answers["session/request_permission"] = by_kind
    server.replies(
        call("ask_user", question="Colour?", options=["Red", "Blue"]), call("ask_user", question="Why?"), "ok"
    )

    editor.prompt(session, "go")

    assert server.results[0] == "The user answered: Blue"
    assert titles == ["Colour? → Red (reject for: Blue)", "Colour? → Blue"]
    assert "No answer" in server.results[1]
    assert "Why?" in editor.text()


def test_a_title_survives_markdown_and_a_prompt_is_whole_in_its_content(server, open_editor, project):
    project.write("__init__.py", "")
    server.replies(
        call("read", path="__init__.py"),
        call("ask_user", question="First line\nWhich one?", options=["a", "b"]),
        shell("touch a\ntouch b"),
        "done",
    )
    editor, asked = open_editor("--approval", "always"), []
    editor.answers["session/request_permission"] = lambda params: asked.append(params["toolCall"]) or selected("deny")

    editor.prompt(editor.new(), "go")

    assert editor.updates("tool_call")[0]["title"] == "read `__init__.py`"
    shown = "".join(prompt["content"][0]["content"]["text"] for prompt in asked)
    assert "First line\nWhich one?" in shown
    assert "touch a\ntouch b" in shown


def test_half_an_emoji_in_a_prompt_is_replaced(editor, session, server):
    server.replies("done")
    assert editor.prompt(session, "cut \ud83d") == "end_turn"
    assert "cut \ufffd" in server.requests[-1].raw.decode()


def test_a_malformed_capability_counts_as_not_offered(editor):
    offers = {"fs": True, "session": {"notices": "yes"}, "auth": {"terminal": True}}
    hello = editor.call("initialize", valid=False, protocolVersion=1, clientCapabilities=offers)
    assert hello["authMethods"][0]["type"] == "terminal"


def test_unsaved_text_is_read_and_is_not_overwritten_unasked(server, open_editor, project):
    project.write("a.txt", "saved\n")
    editor = open_editor(fs={"readTextFile": True})
    editor.answers["fs/read_text_file"] = lambda _: {"content": "typed\n"}
    server.replies(call("read", path="a.txt"), call("write", path="a.txt", content="mine\n"), "ok")
    prompt = editor.begin(editor.new(), "go")

    editor.answer(asked := editor.asked.get(timeout=PATIENCE), selected("deny"))

    editor.result(prompt)
    assert "typed" in server.results[0]
    assert "unsaved changes" in json.dumps(asked)
    assert project.read("a.txt") == "saved\n"


def test_a_buffer_that_has_not_reloaded_yet_is_not_taken_for_an_edit(server, open_editor, project):
    project.write("a.txt", "a b\n")
    editor = open_editor(fs={"readTextFile": True})
    editor.answers["fs/read_text_file"] = lambda _: {"content": "a b\n"}
    editor.answers["session/request_permission"] = lambda _: selected("deny")
    edits = [call("edit", path="a.txt", old_text=old, new_text=old.upper()) for old in "ab"]
    server.replies([call("read", path="a.txt"), *edits], "ok")

    editor.prompt(editor.new(), "go")

    assert project.read("a.txt") == "A B\n"


def holding(text, open_editor, answer):
    """An editor whose buffer never changes, and the approvals that it was asked for."""
    editor, asked = open_editor(fs={"readTextFile": True}), []
    editor.answers["fs/read_text_file"] = lambda _: {"content": text}
    editor.answers["session/request_permission"] = lambda params: asked.append(params) or selected(answer)
    return editor, asked


def test_unsaved_text_still_counts_after_a_command_changes_its_file(server, open_editor, project):
    project.write("a.txt", "saved\n")
    editor, asked = holding("typed\n", open_editor, "deny")
    read, write = call("read", path="a.txt"), call("write", path="a.txt", content="mine\n")
    server.replies(read, shell("echo more >> a.txt"), read, write, "ok")

    editor.prompt(editor.new(), "go")

    assert "typed" in server.results[2]
    assert (len(asked), project.read("a.txt")) == (1, "saved\nmore\n")


def test_approved_edits_keep_the_unsaved_text_and_each_other(server, open_editor, project):
    project.write("a.txt", "a b\n")
    editor, asked = holding("a b typed\n", open_editor, "once")
    server.replies([call("edit", path="a.txt", old_text=old, new_text=old.upper()) for old in "ab"], "ok")

    editor.prompt(editor.new(), "go")

    assert (len(asked), project.read("a.txt")) == (1, "A B typed\n")


def test_an_old_buffer_is_behind_a_command_but_by_the_next_turn_is_the_users_doing(server, open_editor, project):
    project.write("a.txt", "old\n")
    editor, _ = holding("old\n", open_editor, "deny")
    session, read = editor.new(), call("read", path="a.txt")
    server.replies(read, "ok", shell("echo newer > a.txt"), read, "ok", read, "ok")

    for prompt in "123":
        editor.prompt(session, prompt)

    assert "newer" in server.results[2]
    assert "old" in server.results[3]


def test_commands_stay_in_the_sandbox_and_can_be_undone(server, open_editor, project, home):
    project.write("a.txt", "before\n")
    editor = open_editor(terminal=True, fs={"writeTextFile": True})
    editor.answers["session/request_permission"] = lambda _: selected("deny")
    session = editor.new()
    server.replies(shell("echo after > a.txt; touch $(echo ~)/outside"), "ok")
    editor.prompt(session, "go")

    assert not (home / "outside").exists()
    editor.prompt(session, "/diff")
    assert "+after" in editor.text()
    editor.prompt(session, "/undo")
    assert project.read("a.txt") == "before\n"
    editor.prompt(session, "/redo")
    assert project.read("a.txt") == "after\n"
    assert editor.asked.empty()


def test_the_apps_commands_for_a_thread_work_in_an_editor(editor, session, server):
    server.replies("hello")
    for line in ("/pin use tabs", "/budget steps 7", "/until true", "/rename Tidy", "hi", "/usage"):
        assert editor.prompt(session, line) == "end_turn"

    assert "steps: 7 a turn" in editor.text() and "turns: 1" in editor.text()
    assert editor.updates("session_info_update")[-1]["title"] == "Tidy"


def test_a_review_answers_in_the_thread(editor, server, project):
    project.git("init")
    project.git("commit", "--allow-empty", "-m", "start")

    assert editor.prompt(editor.new(), "/review") == "end_turn"

    assert "nothing to review" in editor.text()


def test_skills_are_commands_and_a_new_one_is_announced(editor, session, server, project):
    names = [each["name"] for each in editor.wait_for_update("available_commands_update")["availableCommands"]]
    assert {"undo", "compact", "review", "init"} <= set(names)
    project.write(".agents/skills/tidy/SKILL.md", "---\nname: tidy\ndescription: Tidy up\n---\nSweep the floor.")
    server.replies("ok")

    editor.prompt(session, "/tidy")

    assert "Sweep the floor." in server.requests[0].text
    editor.wait_for_update("available_commands_update", "Tidy up")


def test_warnings_are_notices_only_for_a_client_that_has_them(editor, session, open_editor):
    other = open_editor(session={"notices": {}})

    editor.prompt(session, "/compact")
    other.prompt(other.new(), "/compact")

    assert (editor.text(), editor.updates("notice")) == ("> There is nothing to compact yet.", [])
    assert (other.text(), other.updates("notice")[0]["title"]) == ("", "There is nothing to compact yet.")


def test_the_clients_mcp_server_gives_tools_and_commands(editor, server):
    session = editor.new(mcpServers=[{"name": "docs", "env": [], "command": everything(), "args": []}])
    editor.wait_for_update("available_commands_update", "docs:args-prompt")
    editor.answers["session/request_permission"] = lambda _: selected("once")
    server.replies(call("mcp__docs__echo", message="ping"), "ok")

    editor.prompt(session, "/docs:args-prompt Paris")

    assert "Paris" in server.requests[0].text
    assert "/docs:" not in server.requests[0].text
    assert "ping" in server.results[0]


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_the_clients_remote_mcp_server_is_reached_with_its_headers(editor, server, transport):
    command = [sys.executable, "-P", HERE / "mcp_remote_server.py", transport]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as remote:
        try:
            url, headers = remote.stdout.readline().strip(), [{"name": "Authorization", "value": "made-up"}]
            session = editor.new(mcpServers=[{"type": transport, "name": "far", "url": url, "headers": headers}])
            editor.wait_for_update("available_commands_update", "far:greet")
            editor.answers["session/request_permission"] = lambda _: selected("once")
            server.replies(call("mcp__far__add", a=20, b=22), "ok")

            editor.prompt(session, "go")
        finally:
            remote.kill()

    assert editor.hello["agentCapabilities"]["mcpCapabilities"][transport]
    assert "42" in server.results[0]
