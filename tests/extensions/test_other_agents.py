"""A set-up for Claude Code or Codex works in place. What the rules match was compared with Claude Code 2.1.358."""

import json
import sys
from pathlib import Path

import pytest

from treadle import Mcp
from treadle.automation import examine_setup
from treadle.base.config import managed
from treadle.base.config.folders import Folders
from treadle.base.config.foreign.setup import machine_folder
from treadle.base.shell.parser import parse
from treadle.context.compaction import Compaction
from treadle.events import Warned
from treadle.features import is_trusted, needs_trust, trust
from treadle.policy.action import Action
from treadle.policy.decide import decide
from treadle.runtime.permissions import Permissions
from treadle.testing import call, shell

from support.mcp import raw_server

SETTINGS = ".claude/settings.json"


def put(folder, name, content):
    (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content if isinstance(content, str) else json.dumps(content))
    return file


def hook(command, matcher="", **more):
    return [{"matcher": matcher, "hooks": [{"type": "command", "command": command, **more}]}]


def trusted(project, settings):
    put(project.root, SETTINGS, settings)
    trust(Folders.find(), project.root)


def run(project, prompt="go", replies=("done",), **options):
    """All that the model was sent, and the warnings."""
    project.model.replies(*replies)
    events = [*project.agent(personal=True, **options).thread().stream(prompt)]
    request = project.model.requests[-1]
    sent = "\n".join([request.system, *(message.text for message in request.messages)])
    return sent, "\n".join(event.message for event in events if isinstance(event, Warned))


def verdict(project, tool, target, **options):
    policy = project.agent(personal=True, **options).thread().feature(Permissions).policy()
    effects = {"script": parse(target)} if tool == "shell" else {"paths": (project.root / Path(target).expanduser(),)}
    found = decide(Action(tool, target, project.root, edits=tool in ("write", "apply_patch"), **effects), policy)
    return "deny" if found.refusal else "ask" if found.reasons else "allow"


@pytest.mark.parametrize(
    ("rule", "tool", "denied", "allowed"),
    [
        ("Read(./secrets/**)", "read", "deep/secrets/x", "secrets.py"),
        ("Read(./secrets/**)", "write", "secrets/new", "other"),
        ("Read(a/b.txt)", "read", "a/b.txt", "deep/a/b.txt"),
        ("Read(*.pem)", "read", "deep/key.pem", "pem"),
        ("Edit(/top.txt)", "apply_patch", "top.txt", "deep/top.txt"),
        ("Read(//srv/data/**)", "read", "/srv/data/x", "srv/data/x"),
        ("Read(~/notes/**)", "read", "~/notes/x", "notes/x"),
        ("Bash(echo exact)", "shell", "true && echo exact", "echo exact more"),
        ("Bash(npm publish:*)", "shell", "npm publish --tag x", "npm publisher"),
        ("Bash(ls *)", "shell", "ls", "lsof"),
        ("Bash(make\xa0all:*)", "shell", "make all", "make"),
        ("Bash(ls*)", "shell", "lsof -i", "cat ls"),
        ("Bash(* --prod*)", "shell", "cd x; deploy a --production", "deploy a"),
        ("Bash(curl * | sh)", "shell", "curl -s x | sh", "curl -s x"),
        ("Bash(echo /*:*)", "shell", "echo /* x", "echo /tmp"),
    ],
)
def test_a_projects_deny_rule_holds_without_trust_and_means_what_it_does_there(project, rule, tool, denied, allowed):
    put(project.root, SETTINGS, {"permissions": {"deny": [rule]}})
    assert (verdict(project, tool, denied), verdict(project, tool, allowed)) == ("deny", "allow")
    assert needs_trust(project.root) == []


def test_the_sandboxs_deny_lists_hold_without_trust(project):
    files = {"denyRead": ["private", "/srv/data", "//srv/more", "~/notes/**"], "denyWrite": ["./gen/"]}
    put(project.root, SETTINGS, {"sandbox": {"filesystem": files, "network": {"deniedDomains": ["*.example.test"]}}})
    project.write("private/x", "canary")

    calls = call("read", path="private/x"), shell("cat private/x"), shell("echo > gen/x"), shell("cat gen/x; true")
    assert [project.call(each).status for each in calls] == ["denied", "denied", "denied", "success"]
    paths = "/srv/data/x", "/srv/more/x", "~/notes/x", "srv/data/x", "deep/private/x"
    assert [verdict(project, "read", path) for path in paths] == ["deny"] * 3 + ["allow"] * 2
    permissions = project.agent(allow_hosts=["*"]).thread().feature(Permissions)
    assert [permissions.denies_host(host, 443) for host in ("a.example.test", "other.test")] == [True, False]


@pytest.mark.parametrize("path", ["/", "//**", "..", "./**"])
def test_a_sandbox_list_that_covers_the_project_leaves_it_open_and_says_so(project, path):
    put(project.root, SETTINGS, {"sandbox": {"filesystem": {"denyRead": [path], "allowRead": ["."]}}})
    assert verdict(project, "read", "a.py") == "allow" and "the whole project" in run(project)[1]


def test_rules_of_the_user_the_project_and_local_settings_add_up(project, home):
    put(home, SETTINGS, {"permissions": {"deny": ["Read(/mine)", "Write"]}})
    put(project.root, ".claude/settings.local.json", '\ufeff{"Permissions": {"ask": ["Bash(make:*)",]}} // mine')
    assert [verdict(project, "read", path) for path in ("~/.claude/mine", "mine")] == ["deny", "allow"]
    assert (verdict(project, "apply_patch", "f"), verdict(project, "shell", "make all")) == ("deny", "ask")
    assert verdict(project, "shell", "make all", other_agents=False) == "allow"
    assert project.agent().settings.deny == ()


def test_what_grants_or_runs_waits_for_trust_which_covers_its_scripts(project):
    script = put(project.root, "tools/guard.sh", "echo ran >> hooks.log")
    hooks = {"UserPromptSubmit": hook("""sh -c 'sh "$CLAUDE_PROJECT_DIR"/tools/guard.sh' >> hooks.log""")}
    put(project.root, SETTINGS, {"permissions": {"allow": ["Bash(git commit:*)"]}, "env": {"A": 1}, "hooks": hooks})
    assert ": UserPromptSubmit hooks, allow" in run(project)[1]
    assert "treadle trust" in run(project)[1] and "hooks.log" not in project.files()
    assert (project.agent().settings.allow, project.agent().settings.env) == ((), {})

    trust(Folders.find(), project.root)
    assert run(project)[1] == "" and project.read("hooks.log") == "ran\n"
    assert project.agent().settings.allow == ("shell(git commit)",)
    assert project.call(shell("echo A=$A")).output.strip() == "A=1"

    script.write_text("changed")
    assert not is_trusted(Folders.find(), project.root)


@pytest.mark.parametrize("backend", ["auto", "landlock"])
def test_the_agent_cannot_change_the_settings_but_can_write_a_skill(project, backend):
    put(project.root, SETTINGS, "{}")
    attempts = [f"echo x > {SETTINGS}", "echo x > .claude/settings.local.json", "mv .claude gone", "mkdir .codex"]
    line = "; ".join([*attempts, "mkdir .claude/skills && echo x > .claude/skills/x"])
    project.call(shell(line), thread=project.agent(sandbox_backend=backend).thread())
    assert project.files() == {SETTINGS: "{}", ".claude/skills/x": "x\n"}


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        (SETTINGS, {"permissions": {"deny": ["Agent(Explore)"]}}, "Agent(Explore)"),
        (SETTINGS, {"permissions": {"deny": ["Bash(rm"]}}, "Bash(rm"),
        (SETTINGS, {"permissions": {"deny": ["NotebookEdit"]}}, "NotebookEdit"),
        (SETTINGS, {"sandbox": {"filesystem": {"denyRead": ["x"]}}}, "denyRead for a file that a program opens"),
        (SETTINGS, {"sandbox": {"network": {"deniedDomains": ["a, b"]}}}, "deniedDomains a, b"),
        (SETTINGS, {"sandbox": {"credentials": {"files": [{"path": "x", "mode": "deny"}]}}}, "sandbox.credentials"),
        (SETTINGS, {"deniedMcpServers": [{"name": "a"}]}, "deniedMcpServers"),
        (SETTINGS, {"hooks": {"PreToolUse": [{"hooks": [{"type": "prompt"}]}]}}, "that are commands"),
        (SETTINGS, {"hooks": {"PreToolUse": hook("true", "(")}}, "PreToolUse"),
        (SETTINGS, {"hooks": {"PreToolUse": "guard.sh"}}, "PreToolUse"),
        (SETTINGS, '{"permissions": {"deny": [', "not valid JSON"),
        (".codex/rules/a.rules", 'for x in ["a"]:\n  prefix_rule(pattern=[x], decision="forbidden")', "line 1"),
        (".codex/config.toml", '[mcp_servers.s]\ncommand = "true"\nscopes = ["read"]', "`scopes` of server s"),
        (".claude.json", {"mcpServers": {"s": {"command": "true", "oauth": {"scopes": "r"}}}}, "`oauth.scopes` of"),
        (".codex/config.toml", 'sandbox_mode = "read-only"', "sandbox_mode"),
    ],
)
def test_a_guard_that_cannot_be_honoured_is_named(project, home, name, content, named):
    put(home, name, content)
    assert named in run(project)[1]


def test_git_can_check_out_a_branch_with_other_settings(project):
    project.git("init")
    project.git("commit", "--allow-empty", "-m", "none")
    for branch in ("first", "second"):
        project.git("checkout", "-b", branch)
        put(project.root, SETTINGS, {"model": branch})
        project.git("add", ".")
        project.git("commit", "-m", branch)
    thread = project.agent(allow=["git checkout"]).thread()
    for branch in ("first", "main", "second"):
        result = project.call(shell(f"git checkout {branch}"), thread=thread)
        assert project.files() == ({} if branch == "main" else {SETTINGS: json.dumps({"model": branch})}), result.output


def test_doctor_lists_what_is_used_and_why_the_rest_is_not(project, home):
    put(home, SETTINGS, {"hooks": {"Stop": hook("true", once=True)}, "enabledPlugins": {"kit": True}})
    put(home, ".claude/plugins/installed_plugins.json", {"plugins": {"kit": [{"installPath": str(home / "kit")}]}})
    put(home, "kit/.claude-plugin/plugin.json", {"name": "kit", "lspServers": "lsp.json"})
    file = put(project.root, SETTINGS, {"permissions": {"deny": ["Read(x)"]}, "statusLine": {}})
    put(project.root, ".claude/commands/ship.md", "---\nmodel: opus\n---\nShip")
    put(project.root, ".claude/output-styles/terse.md", "Terse")
    found = examine_setup(project.agent(personal=True))
    assert found[file, ""] == ["deny Read(x)"] and found[file.with_name("commands"), ""] == ["/ship"]
    unused = {what for (_, reason), whats in found.items() if reason for what in whats}
    assert unused == {"statusLine", "the key `model`", "output-styles", "`once` of a hook", "lspServers"}


def test_the_unused_keys_of_a_server_are_listed_and_those_that_matter_warned_of(project):
    entry = {"command": "true", "type": "ws", "envFile": ".env", "timeout": 5, "disabledTools": ["drop"]}
    file = put(project.root, ".mcp.json", {"mcpServers": {"s": entry}})
    trust(Folders.find(), project.root)
    listed = [what for (path, _), whats in examine_setup(project.agent()).items() if path == file for what in whats]
    assert listed == [f"`{key}` of server s" for key in ("type", "envFile", "timeout")]
    assert f"{file}: `type` of server s, `envFile` of server s, because" in run(project, restricted=True)[1]
    assert project.thread.feature(Mcp).configured["s"].tools == ("*", "!drop")


def test_an_organisations_settings_for_claude_code_hold_and_no_user_disables_their_hooks(project, home):
    settings = {"permissions": {"deny": ["Read(x)"]}, "hooks": {"Stop": hook("true")}, "allowManagedHooksOnly": True}
    put(machine_folder(), "managed-settings.json", settings)
    assert verdict(project, "read", "x") == "deny" and "allowManagedHooksOnly" in run(project)[1]
    put(home, SETTINGS, {"disableAllHooks": True, "hooks": {"Stop": hook("false")}})
    assert [hook.command for hook in project.agent(personal=True).settings.hooks["stop"]] == ["true"]


def test_a_secret_in_env_reaches_neither_a_command_nor_the_model(project, home):
    put(home, SETTINGS, {"env": {"DB_PASSWORD": "hunter2-0f9e8d7c", "ANTHROPIC_BASE_URL": "x"}})
    project.write("leak", "hunter2-0f9e8d7c")
    output = project.call(shell("env; cat leak"), thread=project.agent(personal=True).thread()).output
    assert "hunter2" not in output and "DB_PASSWORD=" not in output and "ANTHROPIC_BASE_URL=x" not in output


def test_hooks_see_the_events_and_payloads_of_claude_code(project, tmp_path):
    log, events = tmp_path / "log", ("SessionStart", "PostToolUse", "PostToolUseFailure", "SubagentStop")
    trusted(project, {"hooks": {event: hook(f"cat >> {log}; echo from a hook") for event in events}})
    patch = "*** Begin Patch\n*** Add File: added\n+new\n*** Update File: b\n@@\n-old\n+newer\n*** End Patch"
    project.write("b", "old\n")

    replies = call("apply_patch", patch=patch), shell("exit 3"), call("agent", task="t"), "r", "."
    sent, warnings = run(project, replies=replies)

    assert not warnings
    start, added, changed, failed, sub_agent, _ = map(json.loads, log.read_text().splitlines())
    assert (start["hook_event_name"], start["source"], sent.count("from a hook")) == ("SessionStart", "startup", 1)
    assert (added["tool_name"], added["tool_input"]["content"]) == ("Write", "new\n")
    assert (changed["tool_name"], changed["tool_input"]["new_string"]) == ("Edit", "newer\n")
    assert changed["tool_response"]["filePath"] == str(project.root / "b")
    assert (failed["hook_event_name"], failed["tool_name"], "3" in failed["error"]) == (events[2], "Bash", True)
    assert (sub_agent["hook_event_name"], sub_agent["last_assistant_message"]) == ("SubagentStop", "r")


def test_a_start_hook_can_restore_context_after_a_compaction(project):
    trusted(project, {"hooks": {"SessionStart": hook("echo remember this", "compact")}})
    project.model.replies("long " * 9000, "more " * 9000, "summary", "done")
    for prompt in ("one", "two"):
        project.thread.run(prompt)
    assert "remember this" not in str(project.model.requests[-1].messages)
    project.thread.feature(Compaction).compact().wait()
    project.thread.run("three")
    assert "remember this" in str(project.model.requests[-1].messages)


def test_a_stop_hooks_context_keeps_the_model_working(project):
    more = json.dumps({"hookSpecificOutput": {"additionalContext": "Run the tests."}})
    trusted(project, {"hooks": {"Stop": hook(f"grep -q 'active\":true' || echo '{more}'")}})
    assert "Run the tests." in run(project, replies=("done", "tested"))[0]


def test_a_hook_with_a_condition_and_no_shell_guards_only_the_calls_that_match(project):
    put(project.root, "a guard.sh", "exit 2")
    guard = hook("sh", "Bash", args=["${CLAUDE_PROJECT_DIR}/a guard.sh"], **{"if": "Bash(touch *)"})
    trusted(project, {"hooks": {"PreToolUse": guard}})
    assert [project.call(shell(line)).status for line in ("true", "true && touch f")] == ["success", "denied"]


def test_a_command_gets_its_arguments_and_the_output_of_its_inline_commands(project, home):
    put(project.root, SETTINGS, {"permissions": {"deny": ["Bash(touch:*)"]}})
    body = "<$ARGUMENTS|$0|$ARGUMENTS[1]|$issue|$5|\\$1|${CLAUDE_SKILL_DIR}> !`echo got $0` !`touch f` !`echo > ~/out`"
    file = put(project.root, ".claude/commands/ns/fix.md", f"---\narguments: [issue]\n---\n{body}")

    sent, warnings = run(project, '/ns:fix 12 "a !`echo b`"')

    assert f'<12 "a !`echo b`"|12|a !`echo b`|12|$5|$1|{file.parent}> got 12 [`touch f` was not run' in sent
    assert "touch f" in warnings and "f" not in project.files() and not (home / "out").exists()


def test_a_rule_with_paths_arrives_once_the_work_names_such_a_file(project):
    put(project.root, ".claude/rules/always.md", "Be kind.")
    put(project.root, ".claude/rules/web/ts.md", '---\npaths:\n  - "src/**/*.{ts,tsx}"\n---\nNo any.')
    sent, _ = run(project, replies=(shell("ls lib/a.ts"), "done"))
    assert "Be kind." in sent and "No any." not in sent
    assert "No any." in run(project, replies=(call("write", path="src/x/a.tsx", content=""), "done"))[0]


def test_an_agent_is_a_profile_but_cannot_replace_a_built_in_one(project):
    text = "---\nname: {}\ndescription: Audits all\ndisallowedTools: Write, Edit\n---\nBe stern."
    for name in ("auditor", "plan"):
        put(project.root, f".claude/agents/{name}.md", text.format(name))
    sent, _ = run(project, replies=(call("agent", prompt="look", subagent_type="auditor"), "report", "done"))
    child = project.model.requests[1]
    tools = {spec.name for spec in child.tools}
    assert "auditor: Audits all" in sent and "Be stern." in child.system
    assert "read" in tools and not tools & {"write", "edit", "apply_patch"}
    assert "plan" not in project.agent().settings.profiles


def test_an_enabled_plugin_works_and_only_its_folder_opens(project, home):
    root = home / ".claude/plugins/cache/market/kit/1"
    put(root, "commands/hello.md", "Hello !`cat ${CLAUDE_PLUGIN_ROOT}/data; cat ~/.claude/history.jsonl`")
    put(root, "data", "from the plugin")
    put(root, "agents/helper.md", "---\ndescription: Helps\n---\nHelp.")
    put(root, ".mcp.json", {"mcpServers": {"db": {"command": "${CLAUDE_PLUGIN_ROOT}/db", "disabled": True}}})
    put(home, ".claude/history.jsonl", "my old prompts")
    put(home, ".claude/plugins/installed_plugins.json", {"plugins": {"kit@market": [{"installPath": str(root)}]}})
    assert "Hello" not in run(project, "/kit:hello")[0]

    put(home, SETTINGS, {"enabledPlugins": {"kit@market": True}})
    sent, _ = run(project, "/kit:hello")

    assert "Hello from the plugin" in sent and "my old prompts" not in sent and "kit:helper" in sent
    assert project.agent(personal=True).settings.mcp_servers["plugin_kit_db"].command == f"{root}/db"


def test_codexs_prompts_skills_and_restricting_rules(project, home):
    put(home, ".codex/prompts/draft.md", "<$1|$FILE|$3|$$>")
    put(home, ".codex/skills/tidy/SKILL.md", "Tidy !`cat ${CLAUDE_SKILL_DIR}/how`").with_name("how").write_text("well")
    rules = 'prefix_rule(pattern=["gh", ["pr", "repo"]], decision="forbidden")\nprefix_rule(["make"], "prompt")\n'
    put(project.root, ".codex/rules/team.rules", rules + 'prefix_rule(pattern=["curl"])')
    assert "<one|a b||$>" in run(project, '/prompts:draft one FILE="a b"')[0]
    assert "Tidy well" in run(project, "$tidy")[0]
    assert [verdict(project, "shell", line) for line in ("gh repo x", "make", "gh run")] == ["deny", "ask", "allow"]
    assert project.agent().settings.allow == ()


def test_claude_codes_servers_load_and_an_organisations_list_binds_all(project, home):
    servers = {name: {"command": "general"} for name in ("a", "b", "c", "d")}
    local = {"mcpServers": {"c": {"url": "local"}}, "disabledMcpServers": ["d"]}
    put(home, ".claude.json", {"mcpServers": servers, "projects": {str(project.root): local}, "token": "t" * 2_000_000})
    put(project.root, ".mcp.json", {"mcpServers": {name: {"command": "project"} for name in ("b", "c", "e")}})
    trust(Folders.find(), project.root)

    def configured():
        found = project.agent(personal=True).thread().feature(Mcp).configured
        return {name: server.enabled and (server.command or server.url) for name, server in found.items()}

    assert configured() == {"a": "general", "b": "general", "c": "local", "d": False, "e": "project"}
    put(managed.FILE.parent, managed.FILE.name, "[mcp_servers]")
    assert configured() == {} and "mcp_servers" in run(project)[1]


NAME, COMMAND, URL = "serverName", "serverCommand", "serverUrl"


@pytest.mark.parametrize(
    ("lists", "usable"),
    [
        ({"allowedMcpServers": []}, ""),
        ({"allowedMcpServers": "broken"}, ""),
        ({"allowedMcpServers": [{NAME: "a"}, {NAME: "c"}, "broken"]}, "ac"),
        ({"allowedMcpServers": [{NAME: "a"}, {NAME: "c"}, {COMMAND: ["run", "b"]}]}, "bc"),
        ({"allowedMcpServers": [{NAME: "d"}, {URL: "https://*.example.test/*"}]}, "c"),
        ({"allowedMcpServers": [{NAME: "a"}], "deniedMcpServers": [{NAME: "a"}]}, ""),
        ({"deniedMcpServers": ["a", {NAME: "c", "reason": "banned"}]}, "bd"),
        ({"deniedMcpServers": [{COMMAND: ["run"]}, {COMMAND: ["run", "${B}"]}, {URL: "*://mcp.example.test"}]}, "ad"),
    ],
)
def test_claude_codes_lists_of_servers_bind_those_from_every_source(project, home, monkeypatch, lists, usable):
    monkeypatch.setenv("B", "b")
    put(machine_folder(), "managed-settings.json", lists)
    put(home, ".claude.json", {"mcpServers": {"a": {"command": "run", "args": ["a"]}}})
    put(project.root, ".mcp.json", {"mcpServers": {"b": {"command": "run", "args": ["${B}"]}}})
    trust(Folders.find(), project.root)
    own = {"c": {"url": "https://me@MCP.example.test.:443/mcp"}, "d": {"url": "https://other.test/.example.test/"}}
    assert "".join(sorted(project.agent(personal=True, mcp_servers=own).thread().feature(Mcp).configured)) == usable


@pytest.mark.parametrize(("locked", "usable"), [(False, ["org", "user"]), (True, ["org"])])
def test_a_user_may_extend_an_open_list_of_servers_and_a_project_may_not(project, home, locked, usable):
    lists = {name: {"allowedMcpServers": [{NAME: name}]} for name in ("org", "user", "project")}
    put(machine_folder(), "managed-settings.json", lists["org"] | {"allowManagedMcpServersOnly": locked})
    put(home, SETTINGS, lists["user"])
    put(project.root, SETTINGS, lists["project"])
    servers = {name: {"command": "true"} for name in lists}
    assert [*project.agent(personal=True, mcp_servers=servers).thread().feature(Mcp).configured] == usable


@pytest.mark.parametrize(
    ("key", "query", "usable"),
    [("allowed", "?team=b", "b"), ("denied", "?team=b", "ac"), ("denied", "?team=*", "c"), ("denied", "", "")],
)
def test_a_listed_url_with_a_query_matches_only_that_query(project, home, key, query, usable):
    url = "http://127.0.0.1/mcp"
    put(home, SETTINGS, {f"{key}McpServers": [{URL: url + query}]})
    servers = {"a": {"url": f"{url}?team=a"}, "b": {"url": f"{url}?team=b"}, "c": {"url": url}}
    assert "".join(project.agent(personal=True, mcp_servers=servers).thread().feature(Mcp).configured) == usable


def test_the_mcp_command_says_that_a_denied_server_is_not_used(project, home):
    put(home, SETTINGS, {"deniedMcpServers": [{NAME: "s"}]})

    added, listed = project.treadle("mcp", "add", "s", "--", "true"), project.treadle("mcp", "list")

    assert "deniedMcpServers" in added.stdout and "tries it" not in added.stdout
    assert "deniedMcpServers" in listed.stderr and listed.stdout == "None of the MCP servers may be used.\n"


def test_mcp_list_names_an_entry_that_cannot_be_read(project, home):
    put(home, SETTINGS, {"deniedMcpServers": [{COMMAND: "run"}]})
    assert "an entry of deniedMcpServers" in project.treadle("mcp", "list").stderr


def test_a_server_that_a_list_leaves_out_never_starts_and_is_named(project):
    put(project.root, SETTINGS, {"allowedMcpServers": []})
    warnings = run(project, mcp_servers={"s": {"command": "touch", "args": ["started"]}})[1]
    assert "`s`" in warnings and SETTINGS in warnings and "started" not in project.files()


def test_a_codex_server_runs_with_only_its_enabled_tools(project, home, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCS_TOKEN", "abc")
    server = raw_server(tmp_path, *({"name": name, "inputSchema": {"type": "object"}} for name in "abc"))
    local = f"command = {json.dumps(sys.executable)}\nargs = {json.dumps(server['args'])}\n"
    tools = 'enabled_tools = ["a", "b"]\ndisabled_tools = ["b"]\n'
    remote = 'url = "http://127.0.0.1"\nenabled = false\nbearer_token_env_var = "DOCS_TOKEN"\ntool_timeout_sec = 9'
    put(home, ".codex/config.toml", f"[mcp_servers.s]\n{local}{tools}[mcp_servers.docs]\n{remote}")
    mcp = project.agent(personal=True).thread().feature(Mcp)
    assert [name for name in mcp.status(wait=60)[0].tools if "resource" not in name] == ["mcp__s__a"]
    docs = mcp.configured["docs"]
    assert (docs.headers, docs.timeout) == ({"Authorization": "Bearer ${DOCS_TOKEN}"}, 9)
