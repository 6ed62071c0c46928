import json
import shlex
import signal
import subprocess
import threading

import pytest

from treadle import run_in_copy
from treadle.events import ToolFinished
from treadle.testing import shell

from support.batch import CHECK, FIX


def test_the_first_attempt_to_pass_is_applied_as_one_change_and_the_rest_are_cancelled(repository, server, temporary):
    repository.write("draft.txt", "uncommitted")
    slow_began, held = threading.Event(), []

    def script(request):
        if request.body["model"] == "slow":
            held.append(request)
            slow_began.set()
            return threading.Event()
        return "fixed" if request.results else [slow_began, shell(f"{FIX}; cp draft.txt seen.txt")]

    server.script = script

    done = repository.treadle("exec", "--models", "test/slow,test/m", "--until", CHECK, "fix it")

    assert (done.returncode, done.stdout) == (0, "fixed\n"), done.stderr
    assert "Applied attempt 2." in done.stderr
    assert repository.files() == {"value.txt": "right\n", "draft.txt": "uncommitted", "seen.txt": "uncommitted"}
    assert held[0].abandoned.wait(30)
    assert not [*temporary.glob("*/project")]
    assert repository.treadle("undo").returncode == 0
    assert repository.files() == {"value.txt": "wrong\n", "draft.txt": "uncommitted"}


def test_with_no_winner_the_workspace_is_untouched(repository, server):
    server.configure("until_rounds = 1")
    server.script = lambda request: "done" if request.results else shell("echo other > value.txt")

    done = repository.treadle("exec", "--json", "--attempts", 2, "--until", CHECK, "fix it")

    events = [json.loads(line) for line in done.stdout.splitlines()]
    assert (done.returncode, events[-1]["type"], events[-1]["stop"]) == (3, "turn_finished", "limit")
    assert [event["type"] for event in events].count("patch_saved") == 2
    assert repository.git("status", "--porcelain") == ""


def test_a_winner_that_conflicts_with_the_users_edit_is_kept_as_a_patch(repository, server):
    server.replies(shell(FIX), lambda _: repository.write("value.txt", "mine\n") and "done")

    done = repository.treadle("exec", "--attempts", 1, "--until", CHECK, "fix it")

    assert (done.returncode, repository.read("value.txt")) == (1, "mine\n")
    assert "+right" in next(repository.home.rglob("*.patch")).read_text()


def test_attempts_share_one_budget(repository, server):
    server.script = lambda _: "done"

    done = repository.treadle("exec", "--json", "--attempts", 3, "--until", "false", "--max-tokens", 9000, "go")

    assert done.returncode == 3
    assert 0 < sum(len(request.raw) // 4 + 10 for request in server.requests) <= 9000


def test_a_worktree_run_leaves_the_checkout_alone_and_says_how_to_take_its_changes(repository, server):
    server.replies(shell(f"{FIX}; echo new > new.txt"), "done")

    done = repository.treadle("exec", "--worktree", "fix it")

    assert (done.returncode, repository.git("status", "--porcelain")) == (0, "")
    assert len(repository.git("worktree", "list").splitlines()) == 1
    repository.treadle("undo")
    assert repository.files() == {"value.txt": "wrong\n"}
    subprocess.run(shlex.split(done.stderr.partition("To take these changes: ")[2].splitlines()[0]), check=True)
    assert repository.files() == {"value.txt": "right\n", "new.txt": "new\n"}


def test_a_cancelled_worktree_run_keeps_its_work(repository, server):
    server.replies(shell(FIX), threading.Event())
    process = repository.start("exec", "--worktree", "fix it")
    server.wait_for(2)

    process.send_signal(signal.SIGINT)

    assert process.wait() == 130
    assert "+right" in next(repository.home.rglob("*.patch")).read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--attempts 2", "Add --until"),
        ("--attempts 0 --until true", "1 to 16"),
        ("--attempts 99999999999 --until true", "1 to 16"),
        ("--models test/m,nobody/x --until true", "nobody"),
        ("--worktree --ephemeral", "new, saved threads"),
    ],
)
def test_bad_usage_is_named_before_any_request(repository, server, flags, cause):
    done = repository.treadle("exec", *flags.split(), "go")

    assert (done.returncode, server.requests) == (2, [])
    assert cause in done.stderr


def test_the_originals_secrets_are_redacted_in_a_copy(repository, server):
    repository.write(".gitignore", ".env\n")
    repository.write(".env", "API_KEY=abcdef0123456789abcdef\n")
    repository.write("log.txt", "used abcdef0123456789abcdef\n")
    server.replies(shell("cat log.txt"), "done")

    repository.treadle("exec", "--worktree", "look")

    assert server.results[0].startswith("used [redacted:")


def test_the_winner_keeps_the_users_edits_from_the_meantime_and_so_does_undo(repository, server):
    repository.write("draft.txt", "uncommitted")
    server.replies(shell(FIX), lambda _: repository.write("draft.txt", "later") and "done")

    repository.treadle("exec", "--attempts", 1, "--until", CHECK, "fix it")

    assert repository.files() == {"value.txt": "right\n", "draft.txt": "later"}
    assert "Untitled" not in repository.treadle("threads").stdout
    repository.treadle("undo")
    assert repository.files() == {"value.txt": "wrong\n", "draft.txt": "later"}


@pytest.mark.parametrize(("flags", "left"), [("--attempts 1 --until true", []), ("--worktree", ["right\n"])])
def test_a_killed_runs_copy_goes_with_the_next_unless_it_is_all_there_is(repository, server, temporary, flags, left):
    def copies():
        return [file.read_text() for file in temporary.glob("*/project/value.txt")]

    server.replies(shell(FIX), threading.Event(), "done", "done")
    process = repository.start("exec", *flags.split(), "fix it")
    server.wait_for(2)
    repository.treadle("exec", "--worktree", "another")
    assert copies() == ["right\n"]
    process.kill()
    process.wait()

    repository.treadle("exec", "--worktree", "another")

    assert (copies(), [*repository.home.glob("scratch/*")]) == (left, [])


def test_a_worktree_run_keeps_its_work_when_its_reader_goes_away(repository, model):
    def read(event):
        if isinstance(event, ToolFinished):
            raise BrokenPipeError

    model.replies(shell(FIX), threading.Event())

    with pytest.raises(BrokenPipeError):
        run_in_copy(repository.agent(), "fix it", on_event=read)

    assert "+right" in next(repository.home.rglob("*.patch")).read_text()


def test_a_worktree_run_keeps_its_copy_when_the_patch_cannot_be_saved(repository, model, temporary):
    def block_the_patch(_):
        next(repository.home.rglob("*.jsonl")).with_suffix(".patch").mkdir()
        return "done"

    model.replies(shell(FIX), block_the_patch)

    with pytest.raises(IsADirectoryError):
        run_in_copy(repository.agent(), "fix it")

    assert next(temporary.glob("*/project/value.txt")).read_text() == "right\n"
