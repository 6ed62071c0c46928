"""Only a known yes approves, and every prompt, answer and warning is on record."""

import json
from types import SimpleNamespace

import pytest

from treadle import Answer, Feature, tool
from treadle.testing import call, shell

from support.editor import selected

NOT_A_YES = [
    Answer("yes"), Answer("ONCE"), Answer(""), Answer(True), Answer(None), Answer(["once"]), Answer("deny"), "once",
    "no", 1, None, False, ["once"], {"choice": "once"}, SimpleNamespace(choice="once", allowed=True, message=""),
]  # fmt: skip
UNTRUSTED = "treadle trust"


def touches(project, **options):
    thread = project.agent(approval="always", **options).thread()
    return project.call(shell("touch made"), thread=thread).status, "made" in project.files()


def journal(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def records(path, kind):
    return [record for record in journal(path) if record["type"] == kind]


@pytest.mark.parametrize("answer", NOT_A_YES, ids=repr)
def test_a_callback_that_gives_no_known_yes_denies(project, answer):
    assert touches(project, on_approval=lambda _: answer) == ("denied", False)


@pytest.mark.parametrize("answer", [True, Answer("once"), Answer("thread")], ids=repr)
def test_a_callback_that_gives_a_known_yes_approves(project, answer):
    assert touches(project, on_approval=lambda _: answer) == ("success", True)


@pytest.mark.parametrize("answer", NOT_A_YES, ids=repr)
def test_a_reply_that_is_no_known_yes_denies(project, answer):
    thread = project.agent(approval="always", interactive=True).thread()
    thread.listen(lambda event: event.type == "approval_requested" and event.reply.send(answer))

    assert project.call(shell("touch made"), thread=thread).status == "denied"
    assert project.files() == {}


@pytest.mark.parametrize(
    ("verdict", "approved"),
    [("ALLOW\nIt was asked for.", True), ("", False), ("ALLOW, unless", False), ("DISALLOW", False), ("Yes", False)],
)
def test_only_the_reviewers_plain_allow_approves(project, model, verdict, approved):
    ran = []
    publish = tool(name="publish", needs_approval=True)(lambda: ran.append(True))
    model.replies(call("publish"), verdict, "done")

    project.agent(tools=[publish], reviewer_model="scripted/judge").thread().run("publish")

    assert (model.requests[1].purpose, bool(ran)) == ("approval", approved)


def test_an_editor_approves_only_with_an_option_that_it_was_offered(project, server, open_editor):
    editor = open_editor("--approval", "always")
    session = editor.new()
    odd = [*map(selected, ("yes", "", "allow_once", 0, None, ["once"])), {"outcome": "selected"}, {}, None, True]
    for number, result in enumerate([*odd, selected("once")]):
        server.replies(shell(f"touch {number}"), "done")
        turn = editor.begin(session, "go")
        editor.send(id=editor.asked.get(timeout=60)["id"], result=result, valid=False)
        editor.result(turn)

    assert [*project.files()] == [str(len(odd))]


def test_prompts_and_their_answers_are_journalled(project):
    options = {"on_approval": lambda _: Answer("deny", "not today"), "on_question": lambda _: "blue"}
    thread = project.agent(approval="always", **options).thread()

    project.call(shell("touch made"), call("ask_user", question="Which colour?"), thread=thread)

    opened, answered = (records(thread.journal_path, kind) for kind in ("prompt_opened", "prompt_answered"))
    assert journal(thread.journal_path)[0]["version"] == 2
    assert [prompt["subject"] for prompt in opened] == ["touch made", "Which colour?"]
    assert [(answer.get("choice", ""), answer["text"]) for answer in answered] == [("deny", "not today"), ("", "blue")]
    assert [answer["prompt_id"] for answer in answered] == [prompt["prompt_id"] for prompt in opened]
    assert thread.state.open_prompts == ()


def test_a_warning_from_before_the_first_turn_is_logged_and_journalled(project, model, caplog):
    class Anxious(Feature):
        def __init__(self, thread):
            super().__init__(thread)
            thread.warn("Mind the gap.")

    model.replies("done")
    thread = project.agent(features=[Anxious]).thread()

    thread.run("go")

    assert caplog.messages == [record["message"] for record in records(thread.journal_path, "warning")]
    assert caplog.messages == ["Mind the gap."]


@pytest.fixture
def untrusted(project, server):
    project.write(".treadle/config.toml", "max_steps = 9\n")
    project.git("init")
    project.git("add", ".")
    project.git("commit", "-m", "Start")
    server.script = lambda _: "done"


@pytest.mark.parametrize(
    "flags", [(), ("--json",), ("--worktree",), ("--attempts", "2", "--until", "true")], ids=" ".join
)
def test_exec_shows_a_warning(project, untrusted, flags):
    done = project.treadle("exec", "go", *flags)

    assert UNTRUSTED in (done.stdout if "--json" in flags else done.stderr)


def test_a_batch_shows_a_warning(project, untrusted, tmp_path):
    (tasks := tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "go", "repository": str(project.root)}))

    assert UNTRUSTED in project.treadle("batch", tasks, cwd=tmp_path).stderr


def test_an_editor_is_shown_a_warning(untrusted, open_editor):
    editor = open_editor()

    editor.prompt(editor.new(), "go")

    assert UNTRUSTED in json.dumps(editor.frames)


@pytest.mark.parametrize("format", ["markdown", "html", "atif"])
def test_an_export_has_the_warnings(project, untrusted, format):
    project.treadle("exec", "go")

    assert UNTRUSTED in project.treadle("export", "--format", format).stdout


def test_an_old_journal_keeps_its_format_until_it_is_written_to(project, model):
    model.replies("done", "done again")
    with (agent := project.agent()).thread() as thread:
        thread.run("go")
    path = thread.journal_path
    path.write_bytes(old := path.read_bytes().replace(b'"version":2', b'"version":1', 1))

    for words in (["threads"], ["export"], ["diff"], ["threads", "fork", thread.id]):
        assert project.treadle(*words).returncode == 0
    with agent.resume(thread.id) as thread:
        assert path.read_bytes() == old
        thread.run("more")

    assert journal(path)[0]["version"] == 2
    assert path.read_bytes().splitlines()[1 : old.count(b"\n")] == old.splitlines()[1:]
