"""Task files, and a model that does what each task's prompt says."""

import json
import threading
import time

from treadle.testing import shell

from support.server import Status

CHECK = "grep -qx right value.txt"
FIX = "echo right > value.txt"


def prompt_of(request):
    return next(m["content"] for m in request.messages if m["role"] == "user").split("\n\n")[-1]


def obey(request):
    """Run the prompt as a command, then finish."""
    return "done" if request.results else shell(prompt_of(request))


def write_tasks(project, *tasks):
    """Each task is its prompt or its fields. Their ids are t1, t2 and so on."""
    fields = (task if isinstance(task, dict) else {"prompt": task} for task in tasks)
    rows = ({"id": f"t{n}", "repository": ".", **task} for n, task in enumerate(fields, 1))
    file = project.root.parent / "tasks.jsonl"
    file.write_text(
        "".join(json.dumps(row | {"repository": str(project.root / row["repository"])}) + "\n" for row in rows)
    )
    return file


def outcomes(done):
    return {outcome["task"]["id"]: outcome for outcome in map(json.loads, done.stdout.splitlines())}


def statuses(done):
    return {id: outcome["status"] for id, outcome in outcomes(done).items()}


def wait_after_anothers_rate_limit(repository, server, *flags):
    """Seconds from one task's 429, which asks for three, to the next request of a task that got none."""
    second_began, limited, arrivals = threading.Event(), threading.Event(), []

    def script(request):
        arrivals.append((time.monotonic(), prompt_of(request)))
        if prompt_of(request) == "sleep 1":
            second_began.set()
            return [limited, obey(request)]
        if not limited.is_set():
            second_began.wait()
            arrivals.append((time.monotonic(), "limited"))
            limited.set()
            return Status(429, {"error": {"message": "slow down"}}, {"Retry-After": "3"})
        return obey(request)

    server.script = script

    done = repository.treadle("batch", write_tasks(repository, "true", "sleep 1"), *flags)

    latest = {prompt: at for at, prompt in arrivals}
    assert done.returncode == 0
    return latest["sleep 1"] - latest["limited"]
