"""`conversations/` was written by Claude Code 2.1.358 and Codex 0.177.4, facing a scripted model.

Long texts are cut, and records and fields of bookkeeping are left out.
"""

import json
import os
from pathlib import Path

import pytest

from treadle import ConfigError
from treadle.automation import import_conversation
from treadle.kernel.history import unanswered

SAVED = Path(__file__).with_name("conversations")
CLAUDE, CODEX = ((SAVED / f"{name}.jsonl").read_text() for name in ("claude", "codex"))


def before(text, mark):
    return text[: text.rindex("\n", 0, text.index(mark)) + 1]


def continued(project, text):
    """The history that the model is sent when the imported thread goes on."""
    agent = project.agent()
    thread_id, _ = import_conversation(agent, str(project.write("saved.jsonl", text)))
    project.model.replies("ok")
    assert agent.resume(thread_id).run("go on").stop == "end_turn"
    return project.model.requests[-1].messages


def prompts(history):
    return [message.text for message in history if (message.role, message.kind) == ("user", "said")]


def test_claude_codes_parallel_calls_all_arrive_with_their_results(project):
    history = continued(project, before(CLAUDE, "compact_boundary"))

    calls = [call for message in history for call in message.calls]
    results = {result.call_id: result for message in history for result in message.results}
    assert prompts(history) == ['/ns:fix 12 "two words"', "go on"]
    assert (len(calls), len(results), unanswered(history)) == (17, 17, [])
    assert [len(message.calls) for message in history if message.calls] == [12, 2, 1, 2]
    failed = next(call for call in calls if "exit 3" in call.arguments)
    assert (failed.name, results[failed.id].status, results[failed.id].output) == ("shell", "error", "Exit code 3\nbad")
    assert results[calls[-1].id].output == "[An image was left out.]"


def test_a_branch_that_was_rewound_is_left_out(project):
    rows = [json.loads(line) for line in CLAUDE.splitlines()]
    last = next(row for row in rows if row.get("message", {}).get("content") == "next thing")
    again = last | {"uuid": "new", "message": {"role": "user", "content": "other thing"}}

    history = continued(project, f"{CLAUDE}{json.dumps(again)}\n")

    assert prompts(history)[-2:] == ["other thing", "go on"] and "next thing" not in prompts(history)
    assert history[0].kind == "summary" and not any(message.text == "after" for message in history)


def test_codexs_calls_arrive_without_what_it_said_in_the_users_name(project):
    history = continued(project, before(CODEX, "SUMMARY"))

    assert prompts(history) == ["first", "second", "go on"]
    assert [(m.text, call.name, call.arguments) for m in history for call in m.calls] == [
        ("step", "shell", '{"cmd": "echo out"}'),
        ("step", "shell", '{"cmd": "echo bad; exit 3"}'),
    ]
    assert "exited with code 3" in [result for m in history for result in m.results][-1].output


def test_codexs_summary_takes_the_place_of_what_it_sums_up(project):
    history = continued(project, CODEX)
    assert [m.kind for m in history].count("summary") == 1 and not any(m.calls for m in history)
    assert prompts(history) == ["first", "second", "third", "go on"]


def test_the_command_takes_this_folders_latest_and_keeps_no_secret(project, home, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "tok-9f8e7d6c5b4a3210")
    for age, (name, folder) in enumerate({"other": "/elsewhere", "new": project.root, "old": project.root}.items()):
        file = home / f".codex/sessions/2027/01/04/rollout-{name}.jsonl"
        file.parent.mkdir(parents=True, exist_ok=True)
        text = CODEX.replace("/project", str(folder)).replace('"first"', f'"{name} tok-9f8e7d6c5b4a3210"')
        file.write_text(f'{text}{{"type": "half writ')
        os.utime(file, (0, 1000 - age))

    done = project.treadle("threads", "import")

    threads = project.agent().threads
    assert threads.get(done.stdout.strip()).title.startswith("new [redacted"), done.stderr
    assert "9f8e7d6c" not in threads.path().read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "no messages"), (f"oops\n{CODEX}", "line 1"), ('{"uuid": "a", "message": 1}\n', "not a conversation")],
)
def test_a_file_that_is_no_conversation_leaves_no_thread(project, text, cause):
    with pytest.raises(ConfigError, match=cause):
        import_conversation(agent := project.agent(), str(project.write("saved.jsonl", text)))
    assert not agent.threads.list()
