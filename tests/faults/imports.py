"""A run that begins with another agent's conversation. The import is cut short, and then done again."""

import json
import signal

from faults.checks import require
from faults.plot import KEY


def begin_with_an_import(run):
    dice = run.dice
    turns = [(run.plot.mark("prompt"), f"output {number}\n" * dice.choice((1, 3000))) for number in range(3)]
    rows = dice.choice((_as_claude_code, _as_codex))(turns)
    (file := run.folder / "saved.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    run.count("import")
    if dice.random() < 0.25 and run.disk.tmpfs:
        run.disk.fill(dice.choice((0, 4096, 20_000)), None)
        fault = "no room for an import"
    else:
        fault = "import killed"
    with run.fuse(dice.randint(1, 2) if fault == "import killed" else 0, "/threads/"):
        first = run.project.treadle("threads", "import", file)
    run.disk.free()
    if first.returncode:
        require(first.returncode == -signal.SIGALRM or fault != "import killed", "refused", "an import")
        run.count(f"{fault}{', and whole' if run.thread else ''}")
        require(first.returncode < 0 or not run.thread, "half an import", "it failed, and left a thread")
    if not run.thread:
        require(not run.project.treadle("threads", "import", file).returncode, "refused", "the second import")
    require(len(run.journals) == 1, "half an import", run.journals)
    run.imported = [prompt for prompt, _ in turns]
    held = run.journal.read_text()
    require(all(f"Did {prompt}" in held for prompt in run.imported), "half an import", "a turn is missing")


def _as_claude_code(turns):
    said = []
    for prompt, output in turns:
        id = f"toolu_{prompt[-3:]}"
        said += [
            ("user", prompt),
            ("assistant", [{"type": "tool_use", "id": id, "name": "Bash", "input": {"command": "env"}}]),
            ("user", [{"type": "tool_result", "tool_use_id": id, "content": f"{output}KEY={KEY}"}]),
            ("assistant", f"Did {prompt}."),
        ]
    for number, (role, content) in enumerate(said):
        yield {"uuid": f"u{number}", "parentUuid": f"u{number - 1}", "type": role, "message": {"content": content}}


def _as_codex(turns):
    for prompt, output in turns:
        id = f"call_{prompt[-3:]}"
        for item in (
            {"type": "message", "role": "user", "content": prompt},
            {"type": "function_call", "call_id": id, "name": "exec_command", "arguments": '{"cmd": "env"}'},
            {"type": "function_call_output", "call_id": id, "output": f"{output}KEY={KEY}"},
            {"type": "message", "role": "assistant", "content": f"Did {prompt}."},
        ):
            yield {"type": "response_item", "payload": item}
