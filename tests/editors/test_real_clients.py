"""The official Python SDK and acpx each drive a prompt, an approval, a cancel, and a load in a second process."""

import asyncio
import json
import os
import shlex
import subprocess
import sys
import threading
from contextlib import asynccontextmanager

import pytest
from jsonschema import ValidationError

from treadle.testing import shell

from support.editor import PATIENCE, SCHEMA, check, check_all, installed
from support.project import TREADLE


def test_frames_are_checked_against_the_official_schema():
    installed(SCHEMA)
    with pytest.raises(ValidationError):
        check({"jsonrpc": "2.0", "id": 1, "result": {"stopReason": "bored"}}, "session/prompt")


def test_the_python_sdk(server, project):
    import acp
    from acp.schema import AllowedOutcome, RequestPermissionResponse, TextContentBlock

    said, frames = [], []

    class Client:
        async def request_permission(self, options, **_):
            return RequestPermissionResponse(outcome=AllowedOutcome(outcome="selected", option_id=options[0].option_id))

        async def session_update(self, update, **_):
            if update.session_update.endswith("message_chunk"):
                said.append(update.content.text)

    @asynccontextmanager
    async def connect():
        command, observers = (TREADLE, "acp", "--approval", "always"), [lambda event: frames.append(event.message)]
        async with acp.spawn_agent_process(Client(), *command, env=os.environ, observers=observers) as (agent, _):
            await agent.initialize(protocol_version=acp.PROTOCOL_VERSION)
            yield agent

    async def drive():
        async with connect() as agent:
            session = (await agent.new_session(cwd=str(project.root), mcp_servers=[])).session_id
            assert (
                await agent.prompt(session_id=session, prompt=[TextContentBlock(type="text", text="one")])
            ).stop_reason == "end_turn"
            held = asyncio.create_task(
                agent.prompt(session_id=session, prompt=[TextContentBlock(type="text", text="two")])
            )
            await asyncio.to_thread(server.wait_for, 3)
            await agent.cancel(session_id=session)
            assert (await held).stop_reason == "cancelled"
        async with connect() as agent:
            await agent.load_session(cwd=str(project.root), session_id=session, mcp_servers=[])
            await agent.prompt(session_id=session, prompt=[TextContentBlock(type="text", text="three")])

    server.replies(shell("touch approved"), "Made.", threading.Event(), "Back.")
    asyncio.run(drive())

    assert said == ["Made.", "one", "Made.", "two", "Back."]
    assert project.files() == {"approved": ""}
    assert "session/request_permission" in [frame.get("method") for frame in frames]
    check_all(frames)


def test_acpx(server, project, tmp_path):
    # acpx would rather resume than load, so that offer is taken out on the way.
    hide_resume = """import sys\nfor line in sys.stdin: print(line.replace('"resume":{},', ''), end='', flush=True)"""
    pipeline = f"{shlex.quote(TREADLE)} acp --approval always | {shlex.join([sys.executable, '-c', hide_resume])}"
    (agent := tmp_path / "agent").write_text(f"#!/bin/sh\n{pipeline}\n")
    agent.chmod(0o755)
    command = [installed(".bin/acpx"), "--agent", agent, "--cwd", project.root, "--approve-all", "--ttl", "30"]
    command += ["--format", "json", "--json-strict", "--timeout", str(PATIENCE)]

    def start(*words):
        return subprocess.Popen([*command, *words], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)

    def finish(process):
        output = process.communicate()[0]
        assert process.returncode == 0, output
        check_all(frames := [frame for frame in map(json.loads, output.splitlines()) if "jsonrpc" in frame])
        return frames

    server.replies(shell("touch approved"), "Made.", threading.Event())
    finish(start("sessions", "new"))
    try:
        first = finish(start("prompt", "one"))
        held = start("prompt", "two")
        server.wait_for(3)
        finish(start("cancel"))
        second = finish(held)
    finally:
        finish(start("sessions", "close"))

    methods = {frame.get("method") for frame in first}
    assert "session/request_permission" in methods
    assert "session/load" in methods and "session/new" not in methods
    assert (first[-1]["result"], second[-1]["result"]) == ({"stopReason": "end_turn"}, {"stopReason": "cancelled"})
    assert project.files() == {"approved": ""}
    assert "Made." in server.requests[-1].text
