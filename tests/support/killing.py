"""Runs a turn, an undo or a redo in a process that is killed just before its Nth write or query.

The processes are forked from one that has already imported Treadle, so that a test can afford a hundred.
"""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path

from treadle import Agent, Checkpoints
from treadle.runtime.undo import (
    rewinding,  # noqa: F401
    tracking,  # noqa: F401
)
from treadle.sandbox.runner.process_tree import adopt_orphans
from treadle.testing import ScriptedModel, call

from support.undo import script_tool

EFFECTS = {"execute", "executemany", "rename", "unlink", "rmdir", "mkdir", "write", "writelines", "fchmod", "symlink"}
STORES = re.compile(r"/treadle/(checkpoints|journal|runtime/undo)/")


class Killer:
    def __init__(self, root):
        command, pipes = [sys.executable, "-m", __name__], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._root = str(root)
        self._process = subprocess.Popen(command, cwd=Path(__file__).parents[1], text=True, **pipes)

    def run(self, at, action, argument=None):
        """Returns whether it was killed before it could finish."""
        print(json.dumps([self._root, at, action, argument]), file=self._process.stdin, flush=True)
        code = int(self._process.stdout.readline())
        assert code in (0, -signal.SIGKILL)
        return code != 0

    def close(self):
        self._process.communicate()


def _act(root, at, action, argument):
    effects = count(1)

    def profile(frame, event, function):
        is_effect = event == "c_call" and function.__name__ in EFFECTS and STORES.search(frame.f_code.co_filename)
        if is_effect and next(effects) == at:
            os.kill(os.getpid(), signal.SIGKILL)

    model = ScriptedModel(call("script", text=argument), "done")
    threading.setprofile(profile)
    with Agent(root, tools=[script_tool(root)], sandbox="off", **model.options) as agent:
        thread = agent.resume()
        if action == "turn":
            assert thread.run("go").stop == "end_turn"
        else:
            getattr(thread.feature(Checkpoints), action)(**argument or {})


if __name__ == "__main__":
    adopt_orphans()
    for line in sys.stdin:
        if not (child := os.fork()):
            _act(*json.loads(line))
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        with suppress(ChildProcessError):
            while True:  # The tool's script may outlive the kill, and still write.
                os.wait()
        print(os.waitstatus_to_exitcode(status), flush=True)
