import json

import pytest

from support.batch import CHECK, FIX, obey, outcomes, statuses, write_tasks
from support.server import Status


@pytest.fixture(autouse=True)
def author(home, server):
    (home / ".gitconfig").write_text("[user]\nname = Local\nemail = local@example.com\n")
    server.script = obey


def test_a_url_is_cloned_set_up_fixed_and_pushed_and_text_stays_text(repository, server, tmp_path, home):
    answer = "<script>x</script> $(touch hacked) `touch hacked`"
    server.script = lambda request: answer if request.results else obey(request)
    row = {
        "prompt": "cp made value.txt",
        "repository": repository.root.as_uri(),
        "Set-up": "git show && echo right > made",
    }
    rows = [row | {"id": "a b#", "check": CHECK}, row | {"id": "lost", "repository": (tmp_path / "none").as_uri()}]
    (tasks := tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    push = 'git push -q origin "$TASK_BRANCH" && echo "$TASK_ANSWER"'

    done = repository.treadle("batch", tasks, "--out", home / "results", "--then", push)

    assert statuses(done) == {"a b#": "passed", "lost": "error"}, done.stderr
    result = outcomes(done)["a b#"]
    assert (result["then"], result["then_output"]) == ("succeeded", answer)
    log = repository.git("log", "--format=%an: %s", "--name-only", f"HEAD..{result['branch']}")
    assert log.split("\n")[:3] == ["Local: cp made value.txt", "", "value.txt"]
    assert "cannot be cloned" in outcomes(done)["lost"]["error"]
    page = (home / "results/index.html").read_text()
    assert "<script" not in page and "&lt;script" in page and result["branch"] in page
    assert 'href="./a%20b%23/changes.patch"' in page


def test_only_a_change_that_passed_is_followed_up_and_a_failed_command_is_retried_on_request(repository):
    tasks = write_tasks(
        repository,
        {"prompt": FIX, "check": CHECK},
        {"prompt": "touch a", "check": CHECK},
        {"prompt": "true", "check": CHECK, "setup": FIX},
        {"prompt": FIX, "setup": "echo no such package; false"},
    )
    command = ("batch", tasks, "--until-rounds", 1, "--then", 'echo "$TASK_ID" >> ran; test -f signed-in')

    done = repository.treadle(*command)

    assert statuses(done) == {"t1": "passed", "t2": "failed", "t3": "unchanged", "t4": "error"}, done.stderr
    assert sorted(id for id, outcome in outcomes(done).items() if outcome["branch"]) == ["t1", "t2"]
    assert "no such package" in outcomes(done)["t4"]["error"]
    write_tasks(repository, {"prompt": FIX, "check": CHECK})
    repository.write("signed-in", "")
    assert (repository.treadle(*command).returncode, repository.read("ran")) == (1, "t1\n")
    assert (repository.treadle(*command, "--retry").returncode, repository.read("ran")) == (0, "t1\nt1\n")
    assert repository.read("value.txt") == "wrong\n"


def test_a_branch_that_takes_uncommitted_work_along_says_so_and_is_not_published(repository):
    repository.write("value.txt", "draft\n")
    repository.write("notes.txt", "private\n")
    tasks = write_tasks(repository, "echo a | tee -a value.txt b", "touch c; git add c notes.txt; git commit -qm All")

    done = repository.treadle("batch", tasks, "--then", "touch published", "--allow", "git")

    for task, name in zip(sorted(result := outcomes(done)), ("value.txt", "notes.txt"), strict=True):
        assert result[task]["warnings"] == [f"The branch also has your uncommitted work in {name}."]
    assert repository.git("diff", "--name-only", "HEAD", result["t1"]["branch"]).split() == ["b", "value.txt"]
    assert done.returncode == 1 and "published" not in repository.files() and "could publish" in done.stderr


def test_a_command_that_a_kill_interrupted_is_not_run_again(repository):
    command = ("batch", write_tasks(repository, FIX), "--then", "echo once >> ran; kill -9 $PPID")
    assert repository.treadle(*command).returncode == -9

    done = repository.treadle(*command, "--retry")

    assert (done.returncode, repository.read("ran")) == (1, "once\n")
    assert "was interrupted" in done.stderr


def test_a_bad_key_stops_the_batch_and_leaves_its_tasks_to_resume(repository, server):
    server.script = lambda _: Status(401, {"error": {"message": "Invalid API key"}})
    tasks = write_tasks(repository, "touch a", "touch b")

    done = repository.treadle("batch", tasks, "--jobs", 1)

    assert (done.returncode, statuses(done), len(server.requests)) == (1, {"t1": "stopped"}, 1), done.stderr
    server.script = obey
    assert statuses(repository.treadle("batch", tasks)) == {"t1": "done", "t2": "done"}


def test_a_plain_folder_is_refused_a_branch_before_anything_starts(project, server):
    done = project.treadle("batch", write_tasks(project, FIX), "--branch")

    assert (done.returncode, server.requests) == (2, []) and "needs a git repository" in done.stderr
