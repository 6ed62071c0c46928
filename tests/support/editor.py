"""A small ACP client around a real `treadle acp`. Each frame, either way, must fit the schema, if installed."""

import json
import subprocess
import sys
import threading
from collections import defaultdict
from functools import cache
from itertools import count
from pathlib import Path
from queue import Queue

import pytest
from jsonschema import Draft202012Validator

NODE_MODULES = Path(sys.prefix, "node/node_modules")
SCHEMA = "@agentclientprotocol/sdk/schema/v1/schema.json"
PATIENCE = 60


def installed(path):
    if not (NODE_MODULES / path).exists():
        pytest.skip(f"{path} is not installed in .venv/node")
    return NODE_MODULES / path


@cache
def definitions():
    return json.loads(installed(SCHEMA).read_text())["$defs"]


@cache
def validator(method, *, response):
    """For one method. The schema's root would accept anything, as an extension."""
    fits = (name for name, shape in definitions().items() if shape.get("x-method") == method)
    (name,) = [name for name in fits if name.endswith("Response") == response] if method else ["Error"]
    return Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": definitions()})


def check(frame, method=None):
    """`method` is that of the request, for a response."""
    assert frame["jsonrpc"] == "2.0"
    if not (NODE_MODULES / SCHEMA).exists():
        return
    if "method" in frame:
        validator(frame["method"], response=False).validate(frame["params"])
    elif "error" in frame:
        validator(None, response=True).validate(frame["error"])
    else:
        validator(method, response=True).validate(frame["result"])


def check_all(frames):
    """A whole conversation, in which both ends may use the same id."""
    waiting = defaultdict(list)
    for frame in frames:
        if "method" in frame and "id" in frame:
            waiting[frame["id"]].append(frame["method"])
        check(frame, None if "method" in frame else waiting[frame["id"]].pop())


class Failed(Exception):
    def __init__(self, error):
        super().__init__(error["message"])
        self.code = error["code"]


def selected(option):
    return {"outcome": {"outcome": "selected", "optionId": option}}


class Editor:
    def __init__(self, project, *flags, preexec_fn=None, **capabilities):
        self.cwd = str(project.root)
        self.process = project.start(
            "acp", *flags, stdin=subprocess.PIPE, stderr=None, text=False, preexec_fn=preexec_fn
        )
        self.frames = []
        """All that the agent sent."""
        self.answers = {}
        """By method: a function of the parameters. A request that has none waits in `asked`."""
        self.asked = Queue()
        self.reading = threading.Event()
        """Cleared, the editor stops reading after the next frame."""
        self.reading.set()
        self._ids, self._methods = count(1), {}
        self._arrived, self._sending = threading.Condition(), threading.Lock()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self.hello = self.call("initialize", protocolVersion=1, clientCapabilities=capabilities)

    def write(self, data):
        with self._sending:
            self.process.stdin.write(data + b"\n")
            self.process.stdin.flush()

    def send(self, *, answering=None, valid=True, **frame):
        frame["jsonrpc"] = "2.0"
        if valid:
            check(frame, answering)
        self.write(json.dumps(frame).encode())

    def start(self, method, *, valid=True, **params):
        self._methods[id := next(self._ids)] = method
        self.send(id=id, method=method, params=params, valid=valid)
        return id

    def result(self, id):
        frame = self.wait_for(lambda frame: "method" not in frame and frame["id"] == id)
        if "error" in frame:
            raise Failed(frame["error"])
        return frame["result"]

    def call(self, method, **params):
        return self.result(self.start(method, **params))

    def answer(self, request, result):
        self.send(id=request["id"], result=result, answering=request["method"])

    def wait_for(self, wanted):
        with self._arrived:
            found = self._arrived.wait_for(lambda: next(filter(wanted, self.frames), None), PATIENCE)
        assert found, self.frames[-10:]
        return found

    def wait_for_update(self, kind, holding=""):
        def wanted(frame):
            update = frame.get("params", {}).get("update", {})
            return update.get("sessionUpdate") == kind and holding in json.dumps(update)

        return self.wait_for(wanted)["params"]["update"]

    def new(self, **more):
        self.opened = self.call("session/new", **{"cwd": self.cwd, "mcpServers": [], **more})
        return self.opened["sessionId"]

    def load(self, session, method="session/load"):
        return self.call(method, sessionId=session, cwd=self.cwd, mcpServers=[])

    def begin(self, session, *blocks):
        prompt = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
        return self.start("session/prompt", sessionId=session, prompt=prompt)

    def prompt(self, session, *blocks):
        return self.result(self.begin(session, *blocks))["stopReason"]

    def cancel(self, session):
        self.send(method="session/cancel", params={"sessionId": session})

    def updates(self, *kinds, session=None):
        sent = [frame["params"] for frame in self.frames if frame.get("method") == "session/update"]
        ours = [each["update"] for each in sent if session in (None, each["sessionId"])]
        return [update for update in ours if update["sessionUpdate"] in kinds]

    def text(self, kind="agent_message_chunk", session=None):
        return "".join(update["content"].get("text", "") for update in self.updates(kind, session=session))

    def calls(self):
        """Each tool call as an editor would now show it."""
        calls = {}
        for update in self.updates("tool_call", "tool_call_update"):
            assert (update["toolCallId"] in calls) == (update["sessionUpdate"] == "tool_call_update")
            calls.setdefault(update["toolCallId"], {}).update(update)
        return [*calls.values()]

    def leave(self):
        self.process.stdin.close()
        code = self.process.wait(PATIENCE)
        self.reading.set()
        self._reader.join(PATIENCE)
        return code

    def check(self):
        for frame in self.frames:
            check(frame, self._methods.get(frame.get("id")))

    def _read(self):
        for line in self.process.stdout:
            try:
                frame = json.loads(line)
            except ValueError:
                frame = {"jsonrpc": line, "id": None}  # fails the check
            with self._arrived:
                self.frames.append(frame)
                self._arrived.notify_all()
            if "method" in frame and "id" in frame:
                if answer := self.answers.get(frame["method"]):
                    self.answer(frame, answer(frame["params"]))
                else:
                    self.asked.put(frame)
            self.reading.wait()
