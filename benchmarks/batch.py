"""Runs 500 scripted five-step tasks, 50 at a time, through `treadle batch`, and through each peer that is named.

A task is four shell commands and an answer, in its own copy of a 40-file repository, then a check and a patch. The
peers have no batch command, so this script makes their copies, runs their checks and takes their patches. So it does
for `treadle exec`, the row that is launched exactly as they are. A task is lost unless its patch has all four changes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from treadle import Usage

from support.wire import Chat, Responses, sse

TREADLE = str(Path(sys.executable).with_name("treadle"))
COMMANDS = [f"echo step {number} >> file{number}.txt" for number in range(4)]
CHECK = "grep -q 'step 3' file3.txt"
SHELLS = {"shell": "command", "bash": "command", "shell_command": "command", "exec_command": "cmd"}
WINDOW = 1_000_000


class Model(BaseHTTPRequestHandler):
    """Answers at once, with the next command for whichever shell tool the request offers."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        wire = Responses() if self.path.endswith("/responses") else Chat()
        done = len(wire.results(body[wire.history]))
        offered = {tool.get("function", tool).get("name") for tool in body["tools"]}
        name = next(name for name in SHELLS if name in offered)
        if done < len(COMMANDS):
            wire.calls = 1
            stream = wire.call(f"call_{done}", name, json.dumps({SHELLS[name]: COMMANDS[done]}))
        elif isinstance(wire, Responses):
            content = [{"type": "output_text", "text": "done"}]
            stream = wire.item("output_text", "done", type="message", role="assistant", content=content)
        else:
            stream = wire.text("done")
        if isinstance(wire, Responses):
            usage = {"input_tokens": 1000, "output_tokens": 10, "total_tokens": 1010}
            stream += sse({"type": "response.completed", "response": {"id": f"resp_{done}", "usage": usage}})
        else:
            stream += wire.end("end_turn", Usage(1000, 10))
        head = f"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: {len(stream)}\r\n\r\n"
        self.wfile.write(head.encode() + stream)


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


def treadle(program, home, url):
    (home / "config.toml").write_text(
        f'model = "bench/m"\n[providers.bench]\napi = "chat"\nbase_url = "{url}"\nmodels.m.context_window = {WINDOW}\n'
    )
    return [program, "exec"], {"TREADLE_HOME": str(home)}


def codex(program, home, url):
    (home / "config.toml").write_text(
        f'model = "m"\nmodel_provider = "bench"\nmodel_context_window = {WINDOW}\n'
        "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\n"
        f'model_providers.bench = {{name = "bench", base_url = "{url}", wire_api = "responses"}}\n'
    )
    return [program, "exec", "--sandbox", "workspace-write"], {"CODEX_HOME": str(home)}


def pi(program, home, url):
    bench = {
        "baseUrl": url,
        "api": "openai-completions",
        "apiKey": "x",
        "models": [{"id": "m", "contextWindow": WINDOW}],
    }
    (home / "models.json").write_text(json.dumps({"providers": {"bench": bench}}))
    variables = {"PI_CODING_AGENT_DIR": str(home), "PI_OFFLINE": "1", "PI_TELEMETRY": "0"}
    return [program, "--provider", "bench", "--model", "m", "--print"], variables


def run(argv, cwd, env):
    return subprocess.run(argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def as_a_batch(argv, env, repository, count, jobs):
    rows = ({"id": n, "prompt": f"Task {n}", "repository": str(repository), "check": CHECK} for n in range(count))
    (tasks := repository.with_name("tasks.jsonl")).write_text("\n".join(map(json.dumps, rows)))
    done = run([argv[0], "batch", tasks, "--jobs", str(jobs), "--out", "out"], repository.parent, env)
    passed = [row["task"]["id"] for row in map(json.loads, done.stdout.splitlines()) if row["status"] == "passed"]
    return [(repository.with_name("out") / id / "changes.patch").read_text() for id in passed], done.stderr


def one_by_one(argv, env, repository, count, jobs):
    def task(number):
        with tempfile.TemporaryDirectory(dir=repository.parent) as copy:
            run(["git", "clone", "-q", "--shared", "--template=", repository, copy], repository, env)
            done = run([*argv, f"Task {number}"], copy, env)
            passed = done.returncode == 0 and run(["bash", "-c", CHECK], copy, env).returncode == 0
            return (run(["git", "diff", "HEAD"], copy, env).stdout, "") if passed else ("", done.stderr)

    with ThreadPoolExecutor(jobs) as pool:
        patches, errors = zip(*pool.map(task, range(count)), strict=True)
    return patches, max(errors, key=len)


def measure(launch, configure, url, count, jobs):
    """Seconds, and how many tasks were lost. One task runs first, so that no agent's first start is counted."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("home/agent", "first/project", "all/project"):
            Path(scratch, name).mkdir(parents=True)
        argv, variables = configure(Path(scratch, "home/agent"), url)
        env = {"PATH": os.environ["PATH"], "HOME": f"{scratch}/home", "LANG": "C.UTF-8", **variables}
        for folder, tasks in (("first", 1), ("all", count)):
            repository = Path(scratch, folder, "project")
            for number in range(40):
                (repository / f"file{number}.txt").write_text(f"line {number}\n" * 100)
            commit = "git init -q && git add . && git -c user.name=B -c user.email=b@example.com commit -qm Start"
            run(["bash", "-c", commit], repository, env).check_returncode()
            began = time.perf_counter()
            patches, errors = launch(argv, env, repository, tasks, jobs)
            seconds = time.perf_counter() - began
    lost = count - sum(all(f"+step {n}\n" in patch for n in range(len(COMMANDS))) for patch in patches)
    if lost:
        print(errors[-2000:], file=sys.stderr)
    return seconds, lost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="4 tasks, 2 at a time")
    parser.add_argument("--tasks", type=int, default=500)
    parser.add_argument("--jobs", type=int, default=50)
    parser.add_argument("--codex", metavar="PROGRAM", help="best its native binary, without the Node launcher")
    parser.add_argument("--pi", metavar="PROGRAM")
    parser.add_argument("--exec", action="store_true", help="also run one `treadle exec` for each task")
    options = parser.parse_args()
    count, jobs = (4, 2) if options.quick else (options.tasks, options.jobs)
    rows = [
        ("treadle batch", as_a_batch, treadle, TREADLE),
        ("treadle exec", one_by_one, treadle, options.exec and TREADLE),
        ("Codex", one_by_one, codex, options.codex),
        ("pi", one_by_one, pi, options.pi),
    ]
    with Server(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        print(f"| {count} tasks, {jobs} at a time | Seconds | Finished tasks a second | Lost |\n|---|---|---|---|")
        for name, launch, configure, program in rows:
            if program:
                seconds, lost = measure(launch, partial(configure, program), url, count, jobs)
                print(f"| {name} | {seconds:.1f} | {(count - lost) / seconds:.1f} | {lost} |", flush=True)


if __name__ == "__main__":
    main()
