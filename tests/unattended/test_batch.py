import json
import signal
import threading

from treadle import ReplyEnd
from treadle.errors import ProviderError

from support.batch import CHECK, FIX, obey, outcomes, prompt_of, statuses, write_tasks


def test_each_task_yields_a_patch_a_status_its_cost_and_its_journal(repository, server, temporary):
    server.configure("until_rounds = 1", model="input_price = 1, output_price = 1")
    server.script = lambda request: ProviderError("no") if prompt_of(request) == "broken" else obey(request)
    fixing, missing = {"prompt": FIX, "check": CHECK}, {"prompt": "touch test_x.py", "check": CHECK}
    tasks = write_tasks(repository, fixing, "broken", missing, "touch a")

    done = repository.treadle("batch", tasks, "--out", "results")

    assert statuses(done) == {"t1": "passed", "t2": "error", "t3": "failed", "t4": "done"}, done.stderr
    assert (done.returncode, outcomes(done)["t3"]["changed_tests"]) == (1, ["test_x.py"])
    assert "[4/4]" in done.stderr
    result = json.loads(repository.read("results/t1/result.json"))
    assert (result["usage"]["cost"] > 0, result["changes"]) == (True, [{"path": "value.txt", "kind": "modified"}])
    exported = repository.treadle("export", "results/t1/journal.jsonl")
    assert FIX in exported.stdout and "may lack what its commands changed" in exported.stderr
    assert repository.git("status", "--porcelain") == ""
    assert not [*temporary.glob("*/project"), *repository.home.rglob("*.jsonl")]
    repository.git("apply", "results/t1/changes.patch")
    assert repository.read("value.txt") == "right\n"


def test_a_killed_batch_resumes_without_redoing_finished_tasks(repository, server, temporary):
    server.script = lambda request: threading.Event() if prompt_of(request) == "touch b" else obey(request)
    tasks = write_tasks(repository, "touch a", "touch b", "touch c")
    process = repository.start("batch", tasks, "--jobs", 1)
    server.wait_for(3)
    assert "Another batch is running" in repository.treadle("batch", tasks).stderr
    process.kill()
    process.wait()
    server.script = obey

    done = repository.treadle("batch", tasks)

    assert (done.returncode, statuses(done)) == (0, {"t1": "done", "t2": "done", "t3": "done"})
    assert sorted(map(prompt_of, server.requests[3:])) == ["touch b", "touch b", "touch c", "touch c"]
    assert not [*temporary.glob("*/project"), *repository.home.glob("scratch/*")]
    usage = json.loads(repository.treadle("usage", "--all", "--json").stdout)
    assert usage["total"]["requests"] == usage["models"]["test/m"]["requests"] == 6


def test_only_a_changed_row_is_redone_and_a_failed_one_on_request(repository, server):
    server.replies(ProviderError("down"))
    server.script = obey
    repository.treadle("batch", write_tasks(repository, "touch a", "touch b", "touch c"), "--jobs", 1)
    tasks, before = write_tasks(repository, "touch a", "touch B", "touch c"), len(server.requests)

    assert statuses(repository.treadle("batch", tasks))["t1"] == "error"
    assert repository.treadle("batch", tasks, "--retry").returncode == 0
    assert [*map(prompt_of, server.requests[before:])] == ["touch B", "touch B", "touch a", "touch a"]


def test_ctrl_c_leaves_running_tasks_unfinished(repository, server):
    server.replies(threading.Event())
    server.script = obey
    process = repository.start("batch", tasks := write_tasks(repository, "touch a", "touch b"), "--jobs", 1)
    server.wait_for(1)

    process.send_signal(signal.SIGINT)

    assert (process.wait(), len(server.requests)) == (130, 1)
    assert statuses(repository.treadle("batch", tasks)) == {"t1": "done", "t2": "done"}


def test_the_budget_is_for_all_tasks_and_all_runs(repository, server):
    server.script = obey
    tasks = write_tasks(repository, *(f"touch {number}" for number in range(8)))

    runs = [repository.treadle("batch", tasks, "--jobs", 2, "--max-tokens", 12_000) for _ in range(2)]

    assert [run.returncode for run in runs] == [3, 3]
    assert 0 < sum(len(request.raw) // 4 + 10 for request in server.requests) <= 12_000
    assert [*statuses(repository.treadle("batch", tasks)).values()] == ["done"] * 8


def test_one_tasks_own_cap_stops_no_other(repository, server):
    server.script = obey

    done = repository.treadle("batch", write_tasks(repository, "x" * 90_000, "true"), "-j", 1, "--task-tokens", 20_000)

    assert statuses(done) == {"t1": "limit", "t2": "done"}


def test_a_rate_limit_on_one_task_holds_back_the_others(wait_after_anothers_rate_limit):
    assert wait_after_anothers_rate_limit() >= 3


def test_bad_rows_are_named_before_anything_starts(repository, server):
    tasks = write_tasks(repository, "fine", {"prompt": "x", "repository": "gone"}, {"prompt": " "})

    done = repository.treadle("batch", tasks)

    assert (done.returncode, server.requests, done.stdout) == (2, [], "")
    assert "line 2: the repository" in done.stderr
    assert "line 3: it has no `prompt`" in done.stderr
    assert (
        "line 2" in repository.treadle("batch", write_tasks(repository, "a", {"prompt": "b", "model": "no/m"})).stderr
    )


def test_a_folder_with_other_files_is_not_taken_for_results(repository, server):
    done = repository.treadle("batch", write_tasks(repository, "true"), "--out", ".")

    assert (done.returncode, repository.files()) == (2, {"value.txt": "wrong\n"})


def test_a_task_reads_the_history_and_cannot_write_the_original(repository, server):
    server.script = obey

    repository.treadle("batch", write_tasks(repository, f"git log --format=%s; touch {repository.root}/reached"))

    assert server.results[0].startswith("Start\n")
    assert repository.files() == {"value.txt": "wrong\n"}


def test_a_reply_that_the_total_budget_cuts_short_leaves_its_task_unfinished(repository, server):
    server.replies(["Half of", ReplyEnd("max_tokens")], "done")
    tasks = write_tasks(repository, "write a lot")

    assert statuses(repository.treadle("batch", tasks, "--max-tokens", 10_000)) == {"t1": "stopped"}
    assert statuses(repository.treadle("batch", tasks)) == {"t1": "done"}
