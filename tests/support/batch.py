"""Task files, and a model that does what each task's prompt says."""

import json

from treadle.testing import shell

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
