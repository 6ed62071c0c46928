"""Runs small coding tasks through Treadle and through a bare loop, and prints the pass rates as Markdown.

python benchmarks/tasks/run.py --url http://127.0.0.1:8080/v1 --model NAME     both, on one server
python benchmarks/tasks/run.py --model PROVIDER/MODEL                          Treadle alone, on any model
"""

import argparse
import shutil
import sys
import tempfile
import time
import tomllib
import urllib.error
from collections.abc import Callable
from functools import partial
from pathlib import Path

import bare
import msgspec

from treadle import Agent
from treadle.events import MessageAdded, ToolFinished, ToolStarted
from treadle.runtime.sandbox import ThreadSandbox

SETS = ("tuning", "held_out")
COMMAND_SECONDS = 30


class Task(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str
    check: str
    solution: str
    files: dict[str, str] = {}


def load(name: str) -> dict[str, Task]:
    return msgspec.convert(tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text()), dict[str, Task])


class Bench:
    """Every attempt runs in the same folder, so that a server can keep the start of the prompt cached."""

    def __init__(self, agent: Agent, options: argparse.Namespace) -> None:
        self.agent, self.options = agent, options
        self.log = partial(print, file=sys.stderr, flush=True) if options.verbose else lambda text: None

    def passes(self, task: Task, solver: Callable[[Task], object]) -> bool:
        for entry in self.agent.cwd.iterdir():
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
        for name, text in task.files.items():
            (file := self.agent.cwd / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        solver(task)
        # Bytecode goes by the second, so it may be older than a quick edit.
        return self._confined(["python3", "-B", "-X", "pycache_prefix=/nonexistent", "-c", task.check]).code == 0

    def treadle(self, task: Task) -> None:
        with self.agent.thread(ephemeral=True, max_steps=self.options.steps) as thread:
            for event in thread.stream(task.prompt):
                match event:
                    case MessageAdded(message=message) if message.text:
                        self.log(f"{message.role}: {message.text}")
                    case ToolStarted():
                        self.log(f"> {event.name} {event.arguments}")
                    case ToolFinished():
                        self.log(event.output)
        if event.error:
            print(event.error, file=sys.stderr)

    def bare(self, task: Task) -> None:
        options = self.options
        try:
            bare.solve(task.prompt, options.url, options.model, self.shell, options.steps, options.tokens, self.log)
        except urllib.error.HTTPError as error:
            print(error, file=sys.stderr)

    def shell(self, command: str) -> str:
        finished = self._confined(command)
        return f"{finished.text}\nExit code {finished.code}" if finished.code != 0 else finished.text or "No output"

    def _confined(self, command: str | list[str]):
        """A model's code runs in the sandbox, whoever asked for it."""
        with self.agent.thread(ephemeral=True) as thread:
            return thread.feature(ThreadSandbox).open().spawn(command).finish(timeout=COMMAND_SECONDS, limit=4000)


def settings(options: argparse.Namespace) -> dict:
    provider, _, model = ("server", "", options.model) if options.url else options.model.partition("/")
    server = {"base_url": options.url, "api_key_env": "BENCHMARK_API_KEY"} if options.url else {}
    limits = {"models": {model: {"max_output": options.tokens}}}
    return {"model": f"{provider}/{model}", "providers": {provider: server | limits}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--url", help="a Chat Completions server; its key, if any, is in BENCHMARK_API_KEY")
    parser.add_argument("--only", choices=("treadle", "bare"))
    parser.add_argument("--set", choices=SETS)
    parser.add_argument("--task", action="append", help="only this task; may be repeated")
    parser.add_argument("--repeat", type=int, default=1)
    parser.add_argument("--steps", type=int, default=6, help="the most requests for one task")
    parser.add_argument("--tokens", type=int, default=160, help="the most tokens in one reply")
    parser.add_argument("--verbose", action="store_true", help="show the conversations")
    options = parser.parse_args()
    if options.only == "bare" and not options.url:
        parser.error("the bare loop needs --url")
    solvers = [options.only] if options.only else ["treadle", "bare"] if options.url else ["treadle"]
    rows = ["| Tasks | Agent | Passed | Seconds | Failed |", "|---|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as folder, Agent(folder, **settings(options)) as agent:
        bench = Bench(agent, options)
        for solver in solvers:
            for group in [options.set] if options.set else SETS:
                tasks = [item for item in load(group).items() if not options.task or item[0] in options.task]
                began, failed = time.monotonic(), []
                for name, task in tasks * options.repeat:
                    passed = bench.passes(task, getattr(bench, solver))
                    failed += [] if passed else [name]
                    print(f"{solver} {name}: {'passed' if passed else 'FAILED'}", file=sys.stderr, flush=True)
                if tries := len(tasks) * options.repeat:
                    score, seconds = f"{tries - len(failed)} of {tries}", time.monotonic() - began
                    rows.append(f"| {group} | {solver} | {score} | {seconds:.0f} | {', '.join(failed)} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
