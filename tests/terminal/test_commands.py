"""The commands, and the first run."""

import base64
import os
import re
import sys
import threading

from treadle.frontends.terminal.commands.table import COMMANDS
from treadle.testing import call, shell

from support.mcp import SDK_SERVER
from support.terminal import DOWN, ENTER, ESC, HASTY, TAB, ctrl, pasted

PROMPT_SERVER = """
from mcp.server import MCPServer

server = MCPServer("notes")

@server.prompt(description="Greet someone")
def greet(name: str) -> str:
    return f"Say hello to {name}"

server.run()
"""


def turn(app, server, prompt, *replies):
    server.replies(*replies)
    app.send(prompt)
    app.sees(replies[-1].splitlines()[-1])
    app.at_rest()


def choose(app, title, keys=""):
    app.sees(title)
    app.type(keys + ENTER)


def test_a_command_completes_and_help_lists_them_all(app):
    app.type("/hel")
    app.sees("List the commands and keys")
    app.type(ENTER)

    app.sees(*(f"/{name} " for name in COMMANDS), "ctrl+g")


def test_an_unknown_command_is_given_back_and_a_path_is_a_message(app, server):
    app.send("/zzz now")
    app.sees("There is no command /zzz")
    app.writing("/zzz now")

    app.type(ctrl("u"))
    turn(app, server, "/usr/bin is full", "so it is")


def test_the_model_effort_and_profile_apply_to_the_next_request(launch, server):
    server.configure("providers.test.models.other = {context_window = 64000, reasoning = true}")
    app = launch()
    app.send("/model")
    choose(app, "Switch to which model?", "other")
    app.send("/effort high")
    app.send("/profile plan")
    app.sees("test/other high · plan · read-only")

    server.replies("planned")
    app.send("go")
    app.sees("planned")

    body = server.requests[0].body
    assert (body["model"], body["reasoning_effort"]) == ("other", "high")
    assert "plan mode" in server.requests[0].text


def test_undo_shows_its_plan_reverts_and_gives_the_prompt_back_and_redo_reverses_it(app, server, project):
    project.write("a.py", "precious\n")
    turn(app, server, "tidy up", shell("echo tidy > a.py"), "tidied")

    app.send("/undo")
    app.sees("revert    a.py")
    choose(app, "What should go back?")
    app.writing("tidy up")
    assert project.files() == {"a.py": "precious\n"}

    app.send(ctrl("u") + "/redo")
    app.sees("Redone")
    assert project.files() == {"a.py": "tidy\n"}


def test_undo_can_keep_a_file_and_asks_about_one_that_a_job_may_have_written(launch, server, project):
    app = launch("--sandbox", "off")  # where no write is seen as it happens
    os.mkfifo(gate := project.root / "gate")
    job = shell("cat gate; echo late > late.txt; sleep 600", background=True)
    turn(app, server, "build", job, shell("touch a.txt b.txt"), "built")
    gate.write_text("")
    app.until(lambda: project.files().get("late.txt") == "late\n")

    app.send("/undo")
    choose(app, "What should go back?", "keep")
    choose(app, "Keep which file", "b.txt")
    choose(app, "keeping b.txt")
    choose(app, "Revert it", DOWN)

    app.sees("What was done:", "keep      b.txt", "Went back: 2 files and the conversation")
    assert project.files() == {"b.txt": ""}


def test_a_second_esc_opens_the_rewind_picker(app, server):
    turn(app, server, "first request", "answer one")
    server.replies(["going", threading.Event()])
    app.send("second request")
    app.sees("going")

    app.type(ESC + ESC)
    choose(app, "Go back to just before")
    choose(app, "What should go back?")

    app.writing("second request")
    turn(app, server, ctrl("u") + "third request", "answer three")
    assert "first request" in server.requests[-1].text and "second request" not in server.requests[-1].text


def test_threads_can_be_renamed_left_found_and_forked(app, server):
    turn(app, server, "about parsers", "parser answer")
    app.send("/rename Grammar work")
    app.send("/new")
    app.sees("New thread")
    turn(app, server, "about colours", "colour answer")
    assert "parsers" not in server.requests[-1].text

    app.send("/resume")
    choose(app, "Resume which thread?", "grmr")
    app.until(lambda: app.text.count("parser answer") == 2)
    app.send("/fork")
    app.sees("now in a copy")
    turn(app, server, "more", "more answer")
    assert "parsers" in server.requests[-1].text and "colours" not in server.requests[-1].text

    app.send("/quit")
    assert app.exit_code() == 0
    assert "treadle --resume " in app.text


def test_a_fork_shows_how_full_its_window_is(launch, server):
    server.configure(window=20_000)
    app = launch()
    turn(app, server, "go", "an answer")

    app.send("/fork")

    app.sees("now in a copy")
    app.until(lambda: re.search(r"· [1-9]\d*% context", app.text))


def test_a_resumed_thread_shows_its_unfinished_plan(launch, server, project):
    server.replies(call("plan", steps=[{"step": "Port the parser"}]), "planned")
    assert project.treadle("exec", "go").returncode == 0

    launch("--continue").sees("planned", "○ Port the parser")


def test_a_pin_survives_compaction_and_context_shows_both(app, server):
    server.script = "A summary of the work so far."
    app.send("/pin Never touch the lockfile")
    for number in range(3):
        turn(app, server, f"task {number}", "word " * 400 + f"\nend {number}")

    app.send("/compact")
    app.sees("Compacted the context")
    app.send("/context")
    app.send("/usage")

    app.sees("Compaction starts at", "pinned  Never touch the lockfile", "A summary of the work", "% cached")


def test_a_budget_stops_the_turn_and_outlives_a_new_thread(app, server):
    app.send("/budget steps 1")
    app.send("/new")
    app.sees("New thread")
    server.replies(call("glob", pattern="*"), "never reached")

    app.send("go")

    app.sees("■ Stopped")
    assert len(server.requests) == 1


def test_permissions_changes_the_sandbox_and_the_status_line_warns(app):
    app.send("/permissions")
    choose(app, "sandbox: workspace-write")
    choose(app, "Choose the sandbox", DOWN + DOWN)

    app.sees("no sandbox")


def test_the_users_own_command_runs_and_the_model_sees_it(app, server):
    app.send("!echo $((6 * 7))th")
    app.sees("42th")
    app.at_rest()

    turn(app, server, "what did it say?", "that")
    assert "42th" in server.requests[0].text


def test_a_skill_is_a_command(launch, server, project):
    project.write(".agents/skills/deploy/SKILL.md", "---\nname: deploy\ndescription: Ship it\n---\nRun the rocket.")
    app = launch()
    app.send("/skills")
    choose(app, "Use which skill?", "deploy")
    app.writing("$deploy")
    app.type(ctrl("u") + "/depl" + TAB)

    turn(app, server, "now", "shipped")
    turn(app, server, "/init", "written")

    assert "Run the rocket." in server.requests[0].text
    assert "AGENTS.md" in server.requests[1].messages[-1]["content"]


def test_review_reports_through_the_transcript(app, project):
    project.git("init", "-q")
    project.git("commit", "-q", "--allow-empty", "-m", "start")

    app.send("/review")

    app.sees("There is nothing to review")
    app.at_rest()
    assert "○ review" not in app.text


def test_copy_sends_the_last_answer_as_markdown(app, server):
    server.replies("**bold** claim")
    app.send("go")
    app.sees("bold claim")
    app.at_rest()

    app.send("/copy")

    app.until(lambda: b"\x1b]52;c;" + base64.b64encode(b"**bold** claim") in app.raw)


def test_export_writes_the_format_that_the_name_implies_and_asks_before_replacing(app, server, project):
    project.write("notes.md", "mine")
    turn(app, server, "go", "the answer")

    app.send("/export notes.md")
    choose(app, "Replace it")
    app.send("/export 'my page.html'")
    app.send("/export no-such-folder/page.html")

    app.sees("Wrote", "There is no folder")
    assert project.read("notes.md") == "mine"
    assert "<html" in project.read("my page.html") and "the answer" in project.read("my page.html")


def test_memory_adds_a_note_that_a_new_thread_is_given(app, server):
    app.send("/memory Releases are cut on Tuesdays")
    app.send("/new")
    app.sees("New thread")

    turn(app, server, "when?", "soon")

    assert "Releases are cut on Tuesdays" in server.requests[0].text


def test_an_mcp_prompt_is_a_command_that_asks_for_its_arguments(launch, server, project):
    program = project.write("server.py", PROMPT_SERVER)
    server.configure(f'mcp_servers.notes = {{command = "{sys.executable}", args = ["{program}"]}}')
    server.replies("greeted")
    app = launch()

    app.send("/notes:greet")
    choose(app, "notes:greet needs: name", "Ada")
    app.sees("› Say hello to Ada", "greeted")
    app.send("/mcp")

    app.sees("`notes` is ready", "/notes:greet  Greet someone")


def test_a_sign_in_shows_its_address_and_can_be_cancelled_or_finished(launch, server, project):
    away = project.write("away", "")
    browser = project.write("browser", f'#!/bin/sh\nrm {away} 2>/dev/null || curl -sL -o /dev/null "$1"\n')
    browser.chmod(0o755)
    guarded = launch(command=(SDK_SERVER["command"], *SDK_SERVER["args"], "oauth"), env={"PYTHONWARNINGS": "ignore"})
    guarded.until(lambda: guarded.rows[0].endswith("/mcp"))
    server.configure(f'mcp_servers.py.url = "{guarded.rows[0]}"')
    server.replies(call("mcp__py__add", a=1, b=2), "three")
    app = launch("--allow", "mcp__py__add", env={"BROWSER": str(browser)})

    app.send("/mcp login py")
    app.sees("Sign in at this address:\nhttp://")
    app.until(lambda: not away.exists())
    app.type(ESC)
    app.sees("Press esc again")
    app.send("/mcp login py")
    app.sees("`py` is ready")
    app.send("add them")

    app.sees("● mcp__py__add a: 1, b: 2", "three")


def test_the_first_run_takes_a_key_unseen_and_remembers_the_model(launch, bare_server, project):
    bare_server.replies("hello from the model")
    app = launch("say hello", command=HASTY)
    app.sees("No key and no local model server", "enter answer")

    app.type(ENTER)
    choose(app, "A key for which provider?", "groq")
    choose(app, "Paste your key for groq", pasted("made-up-key-1234\n"))

    app.sees("hello from the model")
    assert bare_server.requests[0].headers["authorization"] == "Bearer made-up-key-1234"
    assert b"made-up" not in app.raw
    assert (project.home / "config.toml").read_text().startswith('model = "groq/')


def test_a_message_with_no_model_to_take_it_asks_for_one_and_is_not_lost(launch):
    app = launch(command=HASTY)
    app.sees("Which model should", "no model")
    app.type(ESC)
    app.sees("Press esc again")

    app.send("a long request")
    app.sees("Which model should", "queued: a long request")
    app.type(ESC)

    app.sees("held: a long request")


def test_the_first_run_asks_nothing_when_one_model_can_be_used(launch):
    app = launch(env={"GROQ_API_KEY": "made-up-key-1234"})

    app.at_rest()

    assert "groq/" in app.text and "?" not in app.text


def test_a_projects_settings_apply_only_once_trusted_and_either_answer_is_remembered(window, project):
    for answer in "ny":
        project.write(".treadle/config.toml", f'profile = "plan"  # {answer}')
        app = window()
        app.sees("Trust these files?", ".treadle/config.toml", "enter answer")
        app.send(answer)
        app.at_rest()

        (again := window()).at_rest()

        assert "Trust these" not in again.text
        assert ("· plan" in app.text) == ("· plan" in again.text) == (answer == "y")
