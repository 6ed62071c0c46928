"""Settings for the MCP servers that tests use."""

import json
import os
import select
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SDK_SERVER = {"command": sys.executable, "args": ["-P", str(HERE / "mcp_sdk_server.py")]}


def everything():
    if not (program := Path(sys.prefix, "node/node_modules/.bin/mcp-server-everything")).exists():
        pytest.skip("@modelcontextprotocol/server-everything is not installed in .venv/node")
    return str(program)


def raw_server(folder, *tools, **settings):
    """Each tool is its whole definition, or just a name."""
    listed = [{"name": tool, "inputSchema": {"type": "object"}} if isinstance(tool, str) else tool for tool in tools]
    (file := folder / f"tools-{os.urandom(4).hex()}.json").write_text(json.dumps(listed))
    return {"command": sys.executable, "args": ["-P", str(HERE / "mcp_raw_server.py"), str(file)], **settings}


class Lifeline:
    """A named pipe that a process holds open, so that its start and its end can be awaited."""

    def __init__(self, folder):
        self.path = folder / "lifeline"
        os.mkfifo(self.path)
        self._fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        self.script = f"trap '' TERM HUP; exec 3>{self.path}; echo >&3; sleep 100"
        self.silent_server = {"command": "sh", "args": ["-c", self.script]}

    def started(self):
        return self._next() == b"\n"

    def ended(self):
        try:
            return self._next() == b""
        finally:
            os.close(self._fd)

    def _next(self):
        return os.read(self._fd, 1) if select.select([self._fd], [], [], 30)[0] else None
