"""Times the terminal app in a pty, beside Codex and pi, on one scripted model. It needs Linux, for /proc.

    python benchmarks/terminal.py --codex PATH/TO/codex --pi PATH/TO/pi

Three moments of the launch are timed, since an app can show letters before it can do anything with them:

- first echo: a typed letter shows. Treadle does this while its editor is still loading.
- editing: a letter typed after Backspace shows, so the real editor is there.
- ready: the prompt edits and the model's name is on the screen, so the settings and the thread have loaded.

Give Codex's native binary, so that the Node launcher in front of it is not counted.
"""

import argparse
import fcntl
import json
import os
import random
import select
import shlex
import signal
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MODEL, WINDOW = "benchmodel", 10_000_000
WORDS_A_SECOND = 1_000
PROBES = "жщюяфц"
"""Letters that no app prints by itself."""
ANSWERS = {
    b"\x1b[6n": b"\x1b[1;1R",
    b"\x1b[c": b"\x1b[?62;22c",
    b"\x1b]10;?": b"\x1b]10;rgb:dddd/dddd/dddd\x1b\\",
    b"\x1b]11;?": b"\x1b]11;rgb:1111/1111/1111\x1b\\",
}
"""An app that asks the terminal something must not be left waiting."""


def markdown(words):
    """Prose, lists, code and a table in each section."""
    rng = random.Random(1)
    vocabulary = ("the", "parser", "reads", "each", "token", "and", "keeps", "its", "position", "for", "errors")

    def say(count):
        return " ".join(rng.choices(vocabulary, k=count))

    text = ""
    while len(text.split()) < words:
        code = "".join(
            f'def step_{number}(text):\n    return text.split("{say(1)}")  # {say(3)}\n' for number in range(4)
        )
        text += (
            f"## {say(3)}\n\n{say(30)} **{say(2)}** {say(20)} `{say(1)}` {say(20)}.\n\n{say(60)}.\n\n"
            + "".join(f"- {say(10)}\n" for _ in range(4))
            + f"\n```python\n{code}```\n\n| name | meaning |\n|---|---|\n| {say(1)} | {say(4)} |\n\n"
        )
    return text


class Model(BaseHTTPRequestHandler):
    """Streams `server.answer` a word at a time, over Chat Completions or Responses."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        text, began = self.server.answer, time.monotonic()
        events = responses(text) if self.path.endswith("/responses") else chat(text)
        for number, event in enumerate(events):
            time.sleep(max(0, began + number / WORDS_A_SECOND - time.monotonic()))
            self.wfile.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())


def chat(text):
    for word in text.split(" "):
        yield {"id": "c", "choices": [{"index": 0, "delta": {"content": f"{word} "}}]}
    yield {"id": "c", "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
    yield "[DONE]"


def responses(text):
    item = {"type": "message", "id": "m", "role": "assistant", "content": []}
    yield {"type": "response.created", "response": {"id": "r"}}
    yield {"type": "response.output_item.added", "output_index": 0, "item": item}
    for word in text.split(" "):
        yield {"type": "response.output_text.delta", "item_id": "m", "output_index": 0, "delta": f"{word} "}
    whole = {**item, "content": [{"type": "output_text", "text": text}]}
    yield {"type": "response.output_item.done", "output_index": 0, "item": whole}
    yield {"type": "response.completed", "response": {"id": "r"}}


def treadle(home, url, project):
    (home / "config.toml").write_text(
        f'model = "bench/{MODEL}"\n[providers.bench]\napi = "chat"\nbase_url = "{url}"\n'
        f"models.{MODEL}.context_window = {WINDOW}\n"
    )
    return [], {"TREADLE_HOME": str(home)}


def codex(home, url, project):
    (home / "config.toml").write_text(
        f'model = "{MODEL}"\nmodel_provider = "bench"\nmodel_context_window = {WINDOW}\n'
        "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\n"
        f'model_providers.bench = {{name = "bench", base_url = "{url}", wire_api = "responses"}}\n'
        f'[projects."{project}"]\ntrust_level = "trusted"\n'
    )
    return ["--no-daemon"], {"CODEX_HOME": str(home)}  # a shared server would go uncounted, and outlive the run


def pi(home, url, project):
    models = [{"id": MODEL, "contextWindow": WINDOW}]
    provider = {"api": "openai-completions", "baseUrl": url, "apiKey": "none", "models": models}
    (home / "models.json").write_text(json.dumps({"providers": {"bench": provider}}))
    return ["--model", f"bench/{MODEL}"], {"PI_CODING_AGENT_DIR": str(home), "PI_OFFLINE": "1", "PI_TELEMETRY": "0"}


class Pty:
    def __init__(self, command, env, cwd):
        self.master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 40, 120, 0, 0))
        self.output = b""
        self.named_model = None
        """When the model's name first showed."""
        self.began = time.perf_counter()
        self.process = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)

    def type(self, keys):
        self.output = b""
        os.write(self.master, keys.encode())

    def shows(self, text, seconds):
        """Read for up to `seconds`, and say whether `text` came."""
        deadline = time.perf_counter() + seconds
        while text.encode() not in self.output:
            left = deadline - time.perf_counter()
            if left <= 0 or not select.select([self.master], [], [], left)[0]:
                return False
            data = os.read(self.master, 1 << 16)
            self.output = self.output[-4096:] + data
            if not self.named_model and MODEL.encode() in self.output:
                self.named_model = time.perf_counter()
            os.write(self.master, b"".join(answer for asked, answer in ANSWERS.items() if asked in data))
        return True

    def wait_for(self, text):
        if not self.shows(text, 120):
            sys.exit(f"{self.process.args[0]} never showed {text!r}. Its last output:\n{self.output[-2000:]!r}")

    def rest(self, seconds):
        self.shows("\0never", seconds)

    def seconds_to_show(self, keys):
        """From the launch until the app itself shows the last of `keys`. The terminal's own echo does not count."""
        while termios.tcgetattr(self.master)[3] & termios.ECHO:
            self.rest(0.001)
        while time.perf_counter() - self.began < 60:  # some apps drop what is typed too early
            self.type(keys)
            if self.shows(keys[-1], 0.02):
                return time.perf_counter() - self.began
        sys.exit(f"{self.process.args[0]} never accepted typing.")

    def seconds_to_name_model(self):
        if not self.named_model:
            self.wait_for(MODEL)
        return self.named_model - self.began

    def cpu_seconds(self, pid=None):
        """Of the process and all of its descendants."""
        folder = Path("/proc", str(pid or self.process.pid))
        ticks = sum(map(int, (folder / "stat").read_text().rpartition(")")[2].split()[11:15]))
        children = (child for file in folder.glob("task/*/children") for child in file.read_text().split())
        return ticks / os.sysconf("SC_CLK_TCK") + sum(map(self.cpu_seconds, children))

    def echo_seconds(self, keys):
        times = []
        for number in range(keys):
            began = time.perf_counter()
            self.type(letter := PROBES[number % len(PROBES)])
            self.wait_for(letter)
            times.append(time.perf_counter() - began)
            self.rest(0.05)
            self.type("\x7f")
            self.rest(0.05)
        return statistics.median(times)

    def ask(self, server, answer):
        server.answer = f"{answer}\n\nFINISHED{(mark := time.monotonic_ns())}\n"
        self.type("\x1b[200~go\x1b[201~\r")
        self.wait_for(f"FINISHED{mark}")

    def close(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self.master)


def measure(configure, command, server, *, quick):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        home, project = Path(scratch, "home"), Path(scratch, "project")
        home.mkdir()
        subprocess.run(["git", "init", "-q", project], check=True)
        words, env = configure(home, f"http://127.0.0.1:{server.server_port}/v1", project)
        env |= {"PATH": os.environ["PATH"], "HOME": str(home), "TERM": "xterm-256color", "LANG": "C.UTF-8"}

        launches = []
        for _ in range(2 if quick else 8):
            with closing(Pty([*command, *words], env, project)) as app:
                echo = app.seconds_to_show(PROBES[0])
                app.rest(0.5)
            with closing(Pty([*command, *words], env, project)) as app:
                editing = app.seconds_to_show(f"{PROBES[0]}\x7f{PROBES[1]}")
                launches.append((echo, editing, max(editing, app.seconds_to_name_model())))
                app.rest(0.5)
        moments = zip(("first echo", "editing", "ready"), *launches[1:], strict=True)  # the first launch fills caches
        figures = {f"Launch to {name}, ms": statistics.median(times) * 1000 for name, *times in moments}

        with closing(Pty([*command, *words], env, project)) as app:
            app.seconds_to_show(PROBES[0])
            app.rest(2)
            app.type("\x15")
            app.ask(server, "Hello.")
            app.rest(2)
            figures["Key echo after one turn, ms"] = app.echo_seconds(5 if quick else 30) * 1000

            before = app.cpu_seconds()
            app.rest(idle := 1 if quick else 5)
            figures["CPU at rest, %"] = (app.cpu_seconds() - before) / idle * 100

            before = app.cpu_seconds()
            app.ask(server, markdown(count := 1_000 if quick else 10_000))
            app.rest(1)
            figures[f"CPU to stream {count:,} words, ms"] = (app.cpu_seconds() - before) * 1000

            if configure is treadle:
                for _ in range(turns := 20 if quick else 1_000):
                    app.ask(server, "Hello.")
                app.rest(1)
                figures[f"Key echo after {turns:,} turns, ms"] = app.echo_seconds(5 if quick else 30) * 1000
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--treadle", default=str(Path(sys.executable).with_name("treadle")), metavar="COMMAND")
    parser.add_argument("--codex", metavar="COMMAND")
    parser.add_argument("--pi", metavar="COMMAND")
    parser.add_argument("--quick", action="store_true", help="a smoke run, whose figures mean little")
    options = parser.parse_args()
    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    apps = {"Treadle": (treadle, options.treadle), "Codex": (codex, options.codex), "pi": (pi, options.pi)}
    results = {
        name: measure(configure, shlex.split(command), server, quick=options.quick)
        for name, (configure, command) in apps.items()
        if command
    }
    print(f"| | {' | '.join(results)} |\n|---|{'--:|' * len(results)}")
    for row in results["Treadle"]:
        cells = (f"{figures[row]:,.1f}" if row in figures else "not run" for figures in results.values())
        print(f"| {row} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
