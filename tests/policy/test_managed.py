"""An organisation's settings hold against the user's, the project's, variables and keywords."""

import shutil
import subprocess

import pytest

from treadle import ConfigError, Mcp
from treadle.base.config import managed
from treadle.features import trust
from treadle.testing import shell

from support.project import TREADLE


def manage(toml):
    managed.FILE.parent.mkdir(parents=True, exist_ok=True)
    managed.FILE.write_text(toml)


@pytest.mark.parametrize("where", ["user", "project", "variable", "agent", "thread", "configure", "resume"])
def test_no_layer_loosens_them_and_each_attempt_is_reported(project, model, monkeypatch, caplog, where):
    manage('sandbox = "read-only"\nmax_steps = 5')
    loose, toml = {"sandbox": "off", "max_steps": 50}, 'sandbox = "off"\nmax_steps = 50'
    project.configure(toml if where == "user" else "")
    project.write(".treadle/config.toml", toml if where == "project" else "")
    trust(project.agent().folders, project.root)
    for key, value in loose.items() if where == "variable" else ():
        monkeypatch.setenv(f"TREADLE_{key.upper()}", str(value))
    given = {where: loose}

    agent = project.agent(personal=True, **given.get("agent", {}))
    thread = agent.thread(**given.get("thread", {}))
    if where == "resume":
        thread.close()
        thread = agent.resume(thread.id, lift="all", **loose)
    thread.configure(**given.get("configure", {}))

    assert project.call(shell("touch made"), thread=thread).status != "success"
    assert (thread.settings.sandbox, thread.settings.max_steps) == ("read-only", 5)
    assert f"{managed.FILE} sets `sandbox`" in caplog.text


def test_they_can_be_tightened_in_silence(project, caplog):
    manage('sandbox = "workspace-write"\nmax_steps = 5\ndeny = ["rm"]')

    thread = project.agent(sandbox="read-only", max_steps=3, deny=["mv"]).thread()
    project.call(shell("true"), thread=thread)

    assert (thread.settings.sandbox, thread.settings.max_steps) == ("read-only", 3)
    assert {"rm", "mv"} <= {*thread.settings.deny} and not caplog.text


def test_no_answer_or_rule_lets_a_command_out_of_their_sandbox(project, tmp_path):
    manage('sandbox = "workspace-write"\nwritable_roots = []')
    agent = project.agent(on_approval=lambda _: True, allow=["unsandboxed(*)"], writable_roots=[tmp_path])
    thread = agent.thread()

    assert project.call(shell("true", escalate="unsandboxed"), thread=thread).status == "denied"
    assert thread.settings.writable_roots == ()


def test_only_their_providers_are_used_and_at_their_address(project, bare_server, monkeypatch):
    manage(f'[providers.corp]\napi = "chat"\nbase_url = "{bare_server.root}/corp/v1"')
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")

    models = project.agent(providers={"corp": {"base_url": f"{bare_server.root}/mine/v1"}}).models

    assert models.endpoint("corp").preset.url.startswith(f"{bare_server.root}/corp/")
    assert [name for name in models.usable() if not name.startswith("corp/")] == []
    with pytest.raises(ConfigError, match=r"does not allow `openai`. Its `providers` are: corp"):
        models.resolve("openai/gpt-5")


def test_only_their_mcp_servers_are_used(project, caplog):
    manage('[mcp_servers.docs]\ncommand = "true"')
    project.write(".mcp.json", '{"mcpServers": {"docs": {"command": "false"}, "theirs": {"command": "false"}}}')
    trust(project.agent().folders, project.root)

    thread = project.agent(mcp_servers={"mine": {"command": "false"}}).thread()
    project.call(shell("true"), thread=thread)

    assert {name: server.command for name, server in thread.feature(Mcp).configured.items()} == {"docs": "true"}
    assert "does not allow `theirs`" in caplog.text and "sets `mcp_servers`" in caplog.text


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_the_command_reads_them_from_etc_and_does_not_start_without_them(project, server):
    manage("sandbox = nonsense")
    own_etc = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", "/etc", "--bind", managed.FILE.parent, "/etc/treadle"]

    done = subprocess.run([*own_etc, TREADLE, "exec", "go"], cwd=project.root, input="", capture_output=True, text=True)

    assert (done.returncode, server.requests) == (2, [])
    assert "/etc/treadle/config.toml: this is not valid TOML" in done.stderr
