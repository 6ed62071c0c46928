"""A shell step through `treadle acp` against one through `treadle exec`, and 100 threads at once in one process.

A step is the time at the scripted model from the end of one reply to the start of the next request.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

from treadle.providers.presets import PRESETS, url_override

TREADLE = str(Path(sys.executable).with_name("treadle"))


class Model(BaseHTTPRequestHandler):
    """Runs `echo` in each of `server.steps` steps, then answers."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1
    replied = None

    def log_message(self, *_):
        pass

    def do_POST(self):
        arrived, server = time.perf_counter(), self.server
        step = self.rfile.read(int(self.headers["Content-Length"])).count(b'"tool_call_id"')
        if step > 1 and self.replied:  # the first waits for the sandbox and the baseline
            server.gaps.append(arrived - self.replied)
        if not step:
            server.start.wait(120)
        function = {"name": "shell", "arguments": json.dumps({"command": f"echo {step}"})}
        calls = {"tool_calls": [{"index": 0, "id": f"call{step}", "function": function}]}
        choice = {"delta": calls if step < server.steps else {"content": "done"}, "finish_reason": "stop"}
        body = f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n".encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        self.replied = time.perf_counter()


class Stage(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Model)
        self.project = root / "project"
        self.project.mkdir()
        (home := root / "home").mkdir()
        (home / "config.toml").write_text(
            f'model = "test/m"\n[providers.test]\napi = "chat"\nbase_url = "http://127.0.0.1:{self.server_port}/v1"\n'
            "models.m.context_window = 1000000\n"
        )
        self.env = {"PATH": os.environ["PATH"], "HOME": str(home), "TREADLE_HOME": str(home)}
        self.env |= {url_override(name): f"http://127.0.0.1:{self.server_port}/{name}" for name in PRESETS}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def expect(self, steps, threads=1):
        """No thread gets its first reply until all of them have asked, which proves that they run at once."""
        self.steps, self.start, self.gaps = steps, threading.Barrier(threads), []


class Editor:
    def __init__(self, process):
        self.process, self.ids, self.completed = process, count(1), 0

    def ask_all(self, method, each):
        ids = [next(self.ids) for _ in each]
        for id, params in zip(ids, each, strict=True):
            print(json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}), file=self.process.stdin)
        self.process.stdin.flush()
        results = {}
        while len(results) < len(ids):
            frame = json.loads(self.process.stdout.readline())
            if "id" in frame:
                assert "result" in frame, frame
                results[frame["id"]] = frame["result"]
            else:
                self.completed += frame["params"]["update"].get("status") == "completed"
        return [results[id] for id in ids]


@contextmanager
def editor_on(stage):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([TREADLE, "acp"], env=stage.env, cwd=stage.project, **pipes) as process:
        editor = Editor(process)
        editor.ask_all("initialize", [{"protocolVersion": 1}])
        yield editor


def through_acp(stage, steps, threads=1):
    """Seconds to open the threads and to run them, the process's megabytes then, and seconds to exit."""
    stage.expect(steps, threads)
    with editor_on(stage) as editor:
        began = time.perf_counter()
        sessions = editor.ask_all("session/new", [{"cwd": str(stage.project), "mcpServers": []}] * threads)
        opened = time.perf_counter()
        prompts = [{"sessionId": each["sessionId"], "prompt": [{"type": "text", "text": "go"}]} for each in sessions]
        assert editor.ask_all("session/prompt", prompts) == [{"stopReason": "end_turn"}] * threads
        ended = time.perf_counter()
        assert editor.completed == steps * threads, editor.completed
        kilobytes = int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(editor.process.pid)]))
    return opened - began, ended - opened, kilobytes / 1024, time.perf_counter() - ended


def through_exec(stage, steps):
    stage.expect(steps)
    command = [TREADLE, "exec", "go"]
    subprocess.run(command, env=stage.env, cwd=stage.project, input=b"", capture_output=True, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    rounds, steps = (1, 5) if options.quick else (7, 100)
    threads = options.threads or (5 if options.quick else 100)
    with tempfile.TemporaryDirectory() as folder:
        stage, gaps = Stage(Path(folder).resolve()), {through_exec: [], through_acp: []}
        for _ in range(rounds):
            for face, seen in gaps.items():
                face(stage, steps)
                seen += stage.gaps
        plain, served = (statistics.median(seen) * 1000 for seen in gaps.values())
        opening, running, megabytes, leaving = through_acp(stage, 3, threads)
    print("| Measure | Result |\n|---|---|")
    print(f"| A step through `exec` | {plain:.2f} ms |")
    print(f"| A step through ACP | {served:.2f} ms, {served / plain:.2f} times |")
    print(f"| Opening {threads} threads | {opening:.2f} s |")
    print(f"| Three shell steps in each, all at once | {running:.2f} s |")
    print(f"| Memory of the process then, without its sandboxes | {megabytes:.0f} MB |")
    print(f"| Exit, once the editor has gone | {leaving:.2f} s |")


if __name__ == "__main__":
    main()
