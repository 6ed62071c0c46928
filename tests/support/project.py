"""A scratch project, with Treadle in it as a library or as a command."""

import os
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import pytest

from treadle import Agent, Thread

TREADLE = str(Path(sys.executable).with_name("treadle"))
SHARED = Path(__file__).parents[3] / "shared"


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"../shared/{name} is not here")
    return SHARED / name


def sub_agent(parent, cwd=None, **settings):
    """A sub-agent of `parent`, as the `agent` tool opens one."""
    return Thread(parent.agent, parent.agent._spawn(parent._context, None, Path(cwd or parent.cwd), settings))


class Project:
    def __init__(self, root, model):
        self.root = root
        self.model = model
        self.home = Path(os.environ["TREADLE_HOME"])
        self._agents = []
        self._processes = []
        root.mkdir(parents=True, exist_ok=True)

    def write(self, name, content):
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    def read(self, name):
        return (self.root / name).read_bytes().decode()

    def files(self):
        found = (path.relative_to(self.root) for path in self.root.rglob("*") if path.is_file())
        return {str(path): self.read(path) for path in found if ".git" not in path.parts}

    def git(self, *words):
        who = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "init.defaultBranch=main"]
        return subprocess.check_output(["git", *who, *words], cwd=self.root, text=True)

    def configure(self, toml):
        """Write the user's `config.toml`."""
        self.home.mkdir(parents=True, exist_ok=True)
        (self.home / "config.toml").write_text(toml)

    def agent(self, **options):
        self._agents.append(Agent(**{"cwd": self.root, **self.model.options, **options}))
        return self._agents[-1]

    @cached_property
    def thread(self):
        return self.agent().thread()

    def call(self, *calls, thread=None):
        """Have the model make `calls` in one reply, and return the last one's result."""
        self.model.replies(calls, "done")
        finished = (thread or self.thread).run("go")
        assert finished.stop == "end_turn", finished.error
        return self.model.results[-1]

    def start(self, *words, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self._processes.append(subprocess.Popen([TREADLE, *map(str, words)], **{"cwd": self.root, **pipes, **options}))
        return self._processes[-1]

    def treadle(self, *words, input="", **options):
        process = self.start(*words, stdin=subprocess.PIPE if input else subprocess.DEVNULL, **options)
        stdout, stderr = process.communicate(input or None)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def close(self):
        for process in self._processes:
            with process:
                process.kill()
        for agent in self._agents:
            agent.close()
