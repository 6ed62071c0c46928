"""The editor's side of ACP."""

import json
import subprocess
from contextlib import contextmanager
from itertools import count

from harness.agents import TREADLE


class Editor:
    def __init__(self, process, project):
        self.process, self.project, self.ids = process, project, count(1)
        self.completed = 0
        """How many calls were reported as done."""

    def open(self, threads):
        sessions = self.ask_all("session/new", [{"cwd": str(self.project), "mcpServers": []}] * threads)
        return [session["sessionId"] for session in sessions]

    def prompt(self, sessions):
        prompts = [{"sessionId": session, "prompt": [{"type": "text", "text": "go"}]} for session in sessions]
        assert self.ask_all("session/prompt", prompts) == [{"stopReason": "end_turn"}] * len(sessions)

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
    with subprocess.Popen([TREADLE, "acp"], cwd=stage.project, **pipes) as process:
        editor = Editor(process, stage.project)
        editor.ask_all("initialize", [{"protocolVersion": 1}])
        yield editor
