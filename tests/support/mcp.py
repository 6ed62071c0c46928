"""Settings for the MCP servers that tests use."""

import json
import os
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
