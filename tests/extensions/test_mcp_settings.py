import json
import tomllib

import pytest

from treadle import ConfigError
from treadle.base.config.mcp import read_mcp_json
from treadle.base.config.settings import McpServer
from treadle.integrations.mcp.editing import add_mcp_server, remove_mcp_server

from support.mcp import raw_server

CLEAN = '{"mcpServers": {"a": {"command": "run", "args": ["http://x/*y*/", "80"], "env": {"DEBUG": "true"}}}}'
COMMENTED = '# Mine.\nmodel = "a/b"  # the usual\n\n[mcp_servers.old]\ncommand = "x"\n\n# About plans.\n[profiles.p]\n'


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(", ", ",\r\n"),
        "// ours\n" + CLEAN.replace("}}}}", "}, /* more */ },},}"),
        CLEAN.replace("mcpServers", "servers").replace('"command"', '"type": "stdio", "alwaysAllow": [], "Command"'),
        CLEAN.replace('"80"', "80").replace('"true"', "true"),
        CLEAN[len('{"mcpServers": ') : -1],
    ],
)
def test_mcp_json_reads_the_same_however_it_was_saved(project, text):
    expected = McpServer("run", ("http://x/*y*/", "80"), {"DEBUG": "true"})
    assert read_mcp_json(project.write(".mcp.json", text)) == ({"a": expected}, {})


@pytest.mark.parametrize("port", ["8123", "8123.0", '"8123"'])
def test_a_callback_port_is_a_whole_number(project, port):
    servers, _ = read_mcp_json(project.write(".mcp.json", f'{{"a": {{"oauth": {{"callbackPort": {port}}}}}}}'))
    assert servers["a"].redirect_uri == "http://localhost:8123/callback"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[]", "must look like"),
        ('{\n"a": {"command" "x"}}', "line 2"),
        ('{"a": {"command": ["x"]}}', "a.command"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_wrong_mcp_json_is_explained(project, text, cause):
    with pytest.raises(ConfigError, match=cause):
        read_mcp_json(project.write(".mcp.json", text))


@pytest.mark.parametrize(
    "before",
    [
        "",
        COMMENTED,
        COMMENTED.replace("\n", "\r\n"),
        'mcp_servers = {old = {command = "x"}}  # inline\n',
        'mcp_servers.old.command = "x"\nmodel = "a/b"  # dotted\n',
        '[mcp_servers.old]\ncommand = "x"\n[profiles.p]\n[mcp_servers.far]\ncommand = "y"\n# The end.\n',
    ],
)
def test_adding_and_removing_keep_the_users_settings_and_comments(project, before):
    file, settings = project.write("config.toml", before), tomllib.loads(before)
    comments = ["#" + line.partition("#")[2] for line in before.splitlines() if "#" in line]
    servers = settings.pop("mcp_servers", {}) | {"new.one": {"command": 'a "b"', "args": ["c"], "env": {"K": "v"}}}

    add_mcp_server(file, "new.one", McpServer('a "b"', ("c",), {"K": "v"}))
    assert tomllib.loads(file.read_text()) == settings | {"mcp_servers": servers}

    for name in servers:
        remove_mcp_server(file, name)
    assert {key: value for key, value in tomllib.loads(file.read_text()).items() if value} == settings
    assert [comment for comment in comments if comment not in file.read_text()] == []


@pytest.mark.parametrize("words", ["s URL", "-s user --transport http s URL", "s --url URL"])
def test_a_remote_server_is_added_as_other_agents_spell_it(project, words):
    project.treadle("mcp", "add", *words.replace("URL", "http://127.0.0.1/mcp").split())
    saved = tomllib.loads((project.home / "config.toml").read_text())
    assert saved["mcp_servers"]["s"]["url"] == "http://127.0.0.1/mcp"


def test_the_command_adds_lists_and_removes(project, tmp_path):
    raw = raw_server(tmp_path, "echo")
    assert project.treadle("mcp", "add", "good", "-e", "A=b", "--", raw["command"], *raw["args"]).returncode == 0
    assert project.treadle("mcp", "add", "--project", "bad", "--", "no-such-program").returncode == 0
    assert "already has" in project.treadle("mcp", "add", "good", "other").stderr

    listed = project.treadle("mcp", "list", "--json")

    assert {entry["name"]: entry["state"] for entry in json.loads(listed.stdout)} == {"good": "ready", "bad": "failed"}
    assert listed.returncode == 1
    assert project.treadle("mcp", "remove", "good").returncode == 0
    assert "good" not in (project.home / "config.toml").read_text()
