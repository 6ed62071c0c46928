"""Seeded fuzzing of the small languages: each text is understood, or refused with the error that its caller expects."""

import io
import json
import os
import re
from contextlib import suppress

import msgspec
import pytest

from treadle import CancelToken, ConfigError, HookInput, ReplyEnd, TextDelta, ToolError
from treadle.base import hosts
from treadle.base.config.layers import file_layer, layered
from treadle.base.config.mcp import expanded, read_mcp_json
from treadle.base.config.settings import ProviderSettings
from treadle.base.shell.parser import parse
from treadle.context.section import with_imports
from treadle.errors import ProviderError
from treadle.events import ReasoningDelta, ToolCall, Usage
from treadle.extend import Request
from treadle.features import Settings
from treadle.integrations.hooks import command as hook_wire
from treadle.kernel.messages import note
from treadle.models.endpoint import Endpoint
from treadle.models.faults import classify
from treadle.policy.action import escalation
from treadle.policy.rules import rule_of
from treadle.sandbox import denial
from treadle.tools.files.search import matcher
from treadle.tools.language import server as lsp

from faults.jumbles import jumbles
from support.hosted import APIS
from support.wire import Anthropic, Chat, Gemini, Ollama, Responses


def accepted(texts, read, refusal):
    """How many of `texts` were read. Any error but `refusal` fails the test, with the text that caused it."""
    count = 0
    for text in texts:
        try:
            with suppress(refusal):
                read(text)
                count += 1
        except Exception as error:
            error.add_note(f"The text was {text!r:.300}")
            raise
    return count


def test_any_settings_file_loads_or_is_explained(tmp_path, dice):
    samples = [
        'Sandbox = "Read_Only"\nmax-steps = "3"\nallow = "git"\nmax_cost = 1e1\n[Providers.a.models.m]\nimages = true',
        'hooks.stop = [{command = "true", timeout = 5}]\nuntil = 2020-01-02\n[web_search]\nservice = "brave"',
        '[mcp_servers.a]\nargs = ["b", "c"]\nenv = {A = "b"}\n[profiles.p]\nlisted = ["read"]',
    ]

    def read(text):
        (file := tmp_path / "config.toml").write_text(text)
        layer = file_layer(file)
        layered(Settings(), layer, layer)

    assert accepted(jumbles(dice, samples), read, ConfigError) > 200


def test_any_mcp_json_gives_servers_or_is_explained(tmp_path, dice):
    samples = [
        '{"mcpServers": {"a": {"command": "b", "args": ["${HOME}", 1], "env": {"A": "${env:B:-c}"}, "timeout": 5}}}',
        '{"servers": {"a": {"type": "http", "url": "http://a.test", "headers": {"A": null}, "disabled": false}}}',
    ]

    def read(text):
        (file := tmp_path / ".mcp.json").write_text(text)
        for server in read_mcp_json(file)[0].values():
            expanded(server, tmp_path)

    assert accepted(jumbles(dice, samples), read, ConfigError) > 200


def test_any_rule_is_refused_or_can_judge_any_call(tmp_path, dice):
    samples = ["git commit -m 'a b' $", "Bash(rm -rf *:*)", "edit(~/a/**/[b-c]?)", "host(*.a.test:443)", "mcp__a__*"]
    (command,) = parse("git commit -am x").commands

    def judge(text):
        rule = rule_of(text)
        rule.names_tool("shell")
        if rule.words:
            rule.allows_command(command), rule.denies_command(command)
        elif rule.kind == "host":
            rule.matches_host("a.test:443")
        else:
            rule.allows_path(tmp_path / "a", tmp_path), rule.denies_path(tmp_path / "a", tmp_path)

    assert accepted(jumbles(dice, samples), judge, ConfigError) > 200


def test_no_pattern_for_hosts_matches_a_name_that_it_does_not_spell(dice):
    def judge(text):
        assert "*" in text or not hosts.matches(text, "other.example", 443)

    assert accepted(jumbles(dice, ["*.a.test:443", "https://A.test./b", "[2001:db8::1]:80"]), judge, ()) == 2000


def test_any_escalation_is_understood_or_explained(tmp_path, dice):
    samples = ["write ~/.local; host a.test:80 # it installs", "read='../a b'; dotenv; git", "unsandboxed"]

    assert accepted(jumbles(dice, samples), lambda text: escalation(text, tmp_path), ToolError) > 200


def test_any_glob_is_refused_or_tests_a_path(dice):
    def judge(text):
        matcher(text, anchored=False)("src/a.py")

    assert accepted(jumbles(dice, ["src/**/*.{js,t{s,sx}}", "[!a-c]?\\*[x-z].py"]), judge, ToolError) > 200


def test_any_instructions_import_only_files_that_exist(project, dice):
    project.write("docs/a b.md", "imported")

    def read(text):
        text = text.replace("\0", "")  # a file that has one is not read as text
        _, *imported = with_imports(project.root / "AGENTS.md", text, lambda _: None, project.root)
        assert [words for _, words in imported] in ([], ["imported"])

    samples = ["See @docs/a\\ b.md#top, (@~/notes) and me@a.test `@quoted`\n```\n@fenced\n```"]
    assert accepted(jumbles(dice, samples, 1000), read, ()) == 1000


def test_any_complaint_of_a_command_names_only_absolute_paths(tmp_path, dice):
    def read(text):
        assert all(os.path.isabs(path) and "\0" not in path for path in denial.named_paths(text, str(tmp_path)))

    samples = ["sh: 1: cannot create a/b: Read-only file system\n", "PermissionError: Permission denied: 'a b'\n"]
    assert accepted(jumbles(dice, samples), read, ()) == 2000


def test_any_output_of_a_hook_is_a_result_or_broken_json(project, dice):
    given = HookInput("before_tool", "id", str(project.root), "read", "call", {"path": "a"})
    samples = [
        '{"hookSpecificOutput": {"permissionDecision": "ask", "updatedInput": {"file_path": "b", "limit": 1}}}',
        '{"continue": false, "decision": "block", "reason": "no", "hookSpecificOutput": {"updatedToolOutput": [null]}}',
    ]

    def read(text):
        hook_wire.decode(given, project.thread._context, 0, text, "")

    assert accepted(jumbles(dice, samples), read, msgspec.DecodeError) > 200


def test_any_output_of_a_language_server_is_cut_into_messages_that_it_held(dice):
    def read(text):
        stream = io.BytesIO(text.encode())
        while message := lsp._next_message(stream):
            assert message in text.encode()

    samples = ["Hello\nContent-Length: 2\r\nContent-Type: a/b\r\n\r\n{}content-length:4\n\nnull"]
    assert accepted(jumbles(dice, samples), read, ()) == 2000


def test_any_error_from_a_provider_gives_a_short_message_and_a_sane_wait(dice):
    endpoint = Endpoint.named("mine", ProviderSettings(base_url="http://a.test"))
    raw = json.dumps({"error": {"message": "Try again in 1m2.5s.", "code": 429}})
    samples = [json.dumps([{"error": {"metadata": {"raw": raw}, "details": [{"retryDelay": "7s"}]}}]), raw]
    waits = jumbles(dice, ["2.5", "Wed, 21 Oct 2015 07:28:00 GMT"])

    def read(text):
        error = classify(endpoint, dice.choice((400, 429, 503)), text.encode(), {"retry-after": next(waits)})
        assert len(str(error)) < 2000 and not (error.retry_after or 0) < 0

    assert accepted(jumbles(dice, samples), read, ()) == 2000


@pytest.mark.parametrize(("api", "wire"), [*zip(APIS, (Chat, Responses, Anthropic, Gemini, Ollama), strict=True)])
def test_any_stream_with_a_value_of_the_wrong_kind_gives_a_reply_or_a_providers_error(project, server, dice, api, wire):
    server.configure(api=api)
    model, writer = project.agent().models.resolve("test/m"), wire()
    parts = (ReasoningDelta("hm"), TextDelta("So."), ToolCall("id", "read", '{"path": "a"}'))
    sound = (b"".join(map(writer.part, parts)) + writer.end("end_turn", Usage(10, 5, 2))).decode()
    values = [found.span() for found in re.finditer(r'(?<=": )(\d+|null|"(\\.|[^"\\])*")', sound)]
    wrong = ("null", "-1", "1e99", "9" * 30, '""', '"x"', "[]", "[null]", "{}", "true")

    def read(text):
        server.replies(text.encode())
        *_, end = model.provider.stream(Request(model, "", [note("hi")]), CancelToken())
        assert isinstance(end, ReplyEnd)

    damaged = (sound[:start] + dice.choice(wrong) + sound[end:] for start, end in dice.choices(values, k=100))
    assert accepted(damaged, read, ProviderError) > 10
