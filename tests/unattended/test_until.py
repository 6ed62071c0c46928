import pytest

from treadle.events import Change, ToolStarted
from treadle.limits.until import changed_tests
from treadle.testing import call, shell

from support.batch import CHECK, FIX


def test_a_failure_goes_back_to_the_model_until_the_check_passes(repository, model):
    model.replies("all done", shell(FIX), "now it is")

    result = repository.agent(until=f"cat value.txt; {CHECK}").thread().run("fix it")

    assert (result.stop, result.text) == ("end_turn", "now it is")
    told = model.requests[1].messages[-1].text
    assert "exit code 1 (round 1 of 10)" in told
    assert told.endswith("\n\nwrong")


def test_exec_exits_3_when_the_rounds_run_out(repository, server):
    server.configure("until_rounds = 2")
    server.replies("done", "really done")

    done = repository.treadle("exec", "--until", CHECK, "fix it")

    assert (done.returncode, len(server.requests)) == (3, 2)
    assert f"`{CHECK}` failed with exit code 1 in round 2 of 2." in done.stderr


def test_the_budget_ends_the_rounds_early(repository, model):
    model.replies("one", "two", "three")

    result = repository.agent(until="false", max_steps=2).thread().run("fix it")

    assert (result.stop, len(model.requests)) == ("limit", 2)


def test_the_summary_points_out_changed_tests(repository, server):
    server.replies([shell(FIX), call("write", path="tests/test_a.py", content="")], "done")

    done = repository.treadle("exec", "--until", CHECK, "fix it")

    assert done.returncode == 0
    assert "The check passed." in done.stderr and "done" not in done.stderr.split("\n")
    assert "The agent changed tests, so review them: tests/test_a.py\n" in done.stderr


def test_a_cancel_stops_a_running_check(project, model):
    model.replies("done")
    thread = project.agent(until="sleep 600").thread()
    thread.listen(lambda event: isinstance(event, ToolStarted) and thread.cancel())

    assert thread.run("go").stop == "cancelled"


def test_a_long_failure_keeps_its_end_and_loses_its_secrets(project, model):
    project.write(".env", "API_KEY=abcdef0123456789abcdef\n")
    project.write("copy", "abcdef0123456789abcdef")
    model.replies("done", "done")

    project.agent(until="seq 100000; cat copy; false", until_rounds=2).thread().run("go")

    told = next(m.text for m in model.requests[1].messages if "round 1" in m.text)
    assert len(told) < 41_000
    assert "100000\n[redacted:" in told


@pytest.mark.parametrize(
    ("path", "is_test"),
    [
        *((p, True) for p in ("tests/a.py", "a/test_b.py", "b_test.go", "x.spec.ts", "FooTest.java", "conftest.py")),
        *((p, False) for p in ("latest.py", "contest/a.py", "src/app.py", "tests/__pycache__/a.pyc")),
        ("ci/check.sh", True),
    ],
)
def test_what_counts_as_a_test(path, is_test):
    assert changed_tests([Change(path, "modified")], "mypy src/app.py && sh ./ci/check.sh") == [path] * is_test


def test_the_check_runs_in_the_sandbox(project, model, home):
    model.replies("done")

    result = project.agent(until=f"touch {home}/outside", until_rounds=1).thread().run("go")

    assert (result.stop, (home / "outside").exists()) == ("limit", False)
