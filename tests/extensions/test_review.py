import json

import pytest

from treadle import CancelToken, SteerRefused
from treadle.api.review import review
from treadle.testing import call, shell

LOW = {"path": "a.py", "line": 1, "severity": "low", "title": "Unclear", "detail": "Rename it."}
HIGH = {"path": "b/a.py", "line": 2, "severity": "high", "title": "Off by one", "detail": "Use <."}
FOUND = json.dumps({"findings": [LOW, HIGH], "summary": "Needs work."})
MARKS = {"on_main", "on_feature", "staged", "unstaged", "untracked.py", "on_later"}


@pytest.fixture
def repository(project):
    def commit(name, text):
        project.write(name, f"{text}\n")
        project.git("add", "-A")
        project.git("commit", "-m", "a commit")

    project.git("init")
    commit("a.py", "on_main")
    project.git("checkout", "-b", "feature")
    commit("b.py", "on_feature")
    project.git("checkout", "-b", "later")
    commit("c.py", "on_later")
    project.git("checkout", "feature")
    project.write("d.py", "staged\n")
    project.git("add", "d.py")
    project.write("a.py", "on_main\nunstaged\n")
    project.write("untracked.py", "new\n")
    return project


def reviewed(project, *arguments):
    return review(project.thread, *arguments).result.wait(CancelToken())


@pytest.mark.parametrize(
    ("target", "shown"),
    [
        ("", {"staged", "unstaged", "untracked.py"}),
        ("HEAD", {"on_feature"}),
        ("HEAD~1", {"on_main"}),
        ("main", {"on_feature", "staged", "unstaged", "untracked.py"}),
        ("later", {"on_later"}),
        ("main..later", {"on_feature", "on_later"}),
    ],
)
def test_the_reviewer_is_shown_the_changes_that_the_target_means(repository, model, target, shown):
    model.replies(FOUND)
    assert reviewed(repository, target).stop == "end_turn"
    lines = {line.removeprefix("+") for message in model.requests[0].messages for line in message.text.splitlines()}
    assert lines & MARKS == shown


def test_findings_are_located_ranked_and_stay_in_the_thread_while_the_reviewers_steps_do_not(repository, model):
    before = repository.files()
    model.replies([shell("echo x > a.py"), call("write", path="z", content="")], FOUND, "Fixed.")

    finished = reviewed(repository, "", "Mind the loops.")
    repository.thread.run("fix the first")

    assert [(finding.path, finding.line) for finding in finished.value.findings] == [("a.py", 2), ("a.py", 1)]
    assert finished.usage.output_tokens == 20
    assert repository.files() == before
    assert "Mind the loops." in str(model.requests[0].messages)
    assert "1. a.py:2 [high] Off by one" in str(model.requests[-1].messages)
    assert "echo x" not in str(model.requests[-1].messages)


def test_a_review_takes_no_steering(repository, model):
    def steer(_):
        with pytest.raises(SteerRefused):
            repository.thread.steer("stop")
        return FOUND

    model.replies(steer)
    assert reviewed(repository).stop == "end_turn"


def test_secret_files_are_left_out_and_a_repository_needs_no_commit(project, model):
    project.git("init")
    project.write("server.pem", "private material\n")
    project.write("a.py", "public\n")
    project.git("add", "-A")
    model.replies(FOUND)
    reviewed(project)
    assert "+public" in str(model.requests[0].messages)
    assert "private material" not in str(model.requests[0].messages)


def test_with_nothing_to_review_or_a_wrong_target_the_model_is_not_asked(project, model):
    assert "needs a git repository" in reviewed(project).error
    project.git("init")
    assert "nothing to review" in reviewed(project).text
    assert "no commit or branch `--output=f`" in reviewed(project, "--output=f").error
    assert model.requests == []


def test_the_command_prints_findings_and_can_fail_a_build(repository, server):
    server.replies(FOUND, FOUND)

    as_text = repository.treadle("review", "--base", "main", "--fail-on", "critical")
    as_json = repository.treadle("review", "--commit", "later", "--json", "--fail-on", "high")

    assert (as_text.returncode, as_json.returncode) == (0, 5), as_text.stderr
    assert "a.py:1 [low] Unclear\n   Rename it." in as_text.stdout
    assert json.loads(as_json.stdout)["summary"] == "Needs work."
    assert "unstaged" not in server.requests[0].text

    server.replies("Fixed.")
    assert repository.treadle("exec", "--continue", "fix the first").returncode == 0
    assert "Off by one" in server.requests[-1].text


def test_a_review_does_not_hide_the_turn_before_it_from_diff_undo_and_redo(repository, server):
    server.replies(shell("echo made > made.py"), "done", FOUND)
    repository.treadle("exec", "make it")
    repository.treadle("review")
    repository.treadle("review", "no-such-branch")

    assert "Review of uncommitted work" in repository.treadle("threads").stdout
    assert "+made" in repository.treadle("diff").stdout
    assert (repository.treadle("undo").returncode, "made.py" in repository.files()) == (0, False)
    assert (repository.treadle("redo").returncode, "made.py" in repository.files()) == (0, True)
