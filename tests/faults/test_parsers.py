"""Seeded fuzzing: each parser is fed jumbles of its own syntax. Patches and shell lines have theirs elsewhere."""

import json
import os
import re
import socket
from pathlib import Path

import pytest
from wcwidth import strip_sequences

from treadle import ConfigError
from treadle.automation.batch.tasks import read_tasks
from treadle.base.config.foreign.setup import Place
from treadle.base.jsonrpc import INVALID_REQUEST, PARSE_ERROR, Peer
from treadle.checkpoints.git import Git, GitIndex
from treadle.checkpoints.versions import stamps
from treadle.context.skill_file import MAX_DESCRIPTION_CHARACTERS, parse_skill
from treadle.frontends.terminal.render.markdown import MarkdownStream
from treadle.kernel.events import TextDelta
from treadle.kernel.messages import ToolCall
from treadle.kernel.provider import ReplyEnd, ToolSpec
from treadle.models.protocols.reader import ServerSentEvents
from treadle.models.text_calls import TextCallExtractor
from treadle.sandbox.network import router as proxy
from treadle.sandbox.network.command_network import Refused

from faults.jumbles import jumbles, split
from support.undo import commit


def test_any_event_stream_gives_the_data_that_the_standard_says_wherever_it_is_cut(dice):
    for text in jumbles(dice, ['data: {"a": 1}\n\n: ping\r\n\r\nevent: x\rdata:b\rdata: c\r\rdata: [DONE]\n\n']):
        lines = [line.removeprefix("\ufeff") for line in re.split("\r\n|\r|\n", text)]
        if "\ufeff" in text[1:]:
            continue  # only the first is a mark of byte order
        events = "\n".join(line or "\1" for line in lines).split("\1")
        data = ("\n".join(line[5:] for line in event.split("\n") if line.startswith("data:")) for event in events)
        reader = ServerSentEvents()

        read = [payload for piece in (*split(dice, text.encode()), b"") for payload in reader.feed(piece)]

        assert read == [payload for each in data if (payload := each.encode().strip())], text


def test_any_text_is_passed_on_whole_unless_it_holds_a_call_and_a_fenced_one_never_does(dice):
    tool = ToolSpec("mark", "", {"properties": {"label": {"type": "string"}, "times": {"type": "integer"}}})
    samples = [
        'So:\n<tool_call>\n{"name": "mark", "arguments": {"label": "a"}}\n</tool_call>',
        "<function=mark>\n<parameter=times>\n1\n</parameter>\n</function>",
        '[TOOL_CALLS]mark[ARGS]{"label": "a"}',
        '<mark><label>a</label></mark> <invoke name="mark"><parameter name="label">a</parameter></invoke>',
        '[{"type": "function", "function": {"name": "mark", "arguments": "{}"}}]',
        "<tool_call>mark\n<arg_key>times</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
    ]

    def extracted(text):
        chunks = list(TextCallExtractor([tool]).extract([*map(TextDelta, split(dice, text)), ReplyEnd()]))
        return "".join(c.text for c in chunks if isinstance(c, TextDelta)), any(isinstance(c, ToolCall) for c in chunks)

    calls = 0
    for text in jumbles(dice, samples):
        shown, called = extracted(text)
        calls += called

        assert called or shown == text
        assert extracted(fenced := f"```\n{text}\n```") == (fenced, False)
    assert calls > 200


def test_any_front_matter_gives_a_skill_that_can_be_named(dice):
    samples = [
        "---\nname: Tidy Up\ndescription: >\n  Use when: x\n  is so\ndeprecated: 'no'\n---\nBody",
        '---\n"name": "a"\nmetadata:\n  requires: [b, {type: mcp, value: c}]\n  mcp: &x {d: *x}\n...\n# T\nBody',
        '---\ndependencies:\n  tools:\n    - type: "mcp"\n      value: !!str "e\\u00e9\\U0001F600"\n? [a]: b\n---\n',
    ]
    for text in jumbles(dice, samples, 1000):
        skill = parse_skill(Path("folder/SKILL.md"), text, Place("skills", Path()))

        assert re.fullmatch(r"[\w.:-]{1,64}", skill.name), text
        assert len(skill.description) <= MAX_DESCRIPTION_CHARACTERS and "\n" not in skill.description
        assert skill.body in text


@pytest.mark.parametrize("version", ["2", "4"])
def test_a_damaged_git_index_never_vouches_for_a_file_with_another_blob(project, dice, monkeypatch, version):
    monkeypatch.setattr("treadle.checkpoints.git.FEW_FILES", 0)
    files = [project.write(f"folder/{'x' * n}", "y" * n) for n in range(1, 5)]
    commit(project)
    project.git("update-index", "--index-version", version)
    sound = (file := project.root / ".git/index").read_bytes()

    def vouched(data):
        file.write_bytes(data)
        os.utime(file, (file.stat().st_mtime + 1,) * 2)
        read = GitIndex(Git(project.root), 1000, lambda: None)
        return read.blobs_of(stamps(each.stat() for each in files))

    truth = vouched(sound)
    assert all(truth)
    for _ in range(100):
        at = dice.randrange(len(sound))
        rest = dice.choice((b"", sound[at + 1 :], sound[at + 1 :], sound[dice.randrange(len(sound)) :]))

        blobs = vouched(sound[:at] + dice.randbytes(1) + rest)

        assert all(blob in (b"", right) for blob, right in zip(blobs, truth, strict=True)), at


def test_any_json_rpc_message_is_served_answered_with_an_error_or_a_response(dice):
    samples = [
        '{"jsonrpc": "2.0", "id": 1, "method": "a/b", "params": {"x": [1.5e3, null, "\\ud83d\\ude00"]}}',
        '{"jsonrpc": "2.0", "id": "a", "error": {"code": -1, "message": "no"}}',
        '[{"id": null, "result": true}]',
    ]
    for text in jumbles(dice, samples):
        sent = []
        frame = Peer(sent.append).receive(text.encode() + dice.choice((b"", b"", b"", b"\xff")))

        if frame:
            assert (frame.method, sent) == (json.loads(text, parse_int=str)["method"], [])
        elif sent:
            assert [json.loads(data)["error"]["code"] for data in sent] in ([PARSE_ERROR], [INVALID_REQUEST])
        else:
            assert {"result", "error"} & set(json.loads(text, parse_int=str))


def test_any_request_to_the_proxy_is_rejected_or_put_to_the_policy_with_a_plain_host(dice):
    class RefusesAll:
        serve_git = None

        def admit(self, host, port):
            assert re.fullmatch(r"[a-z0-9_.:-]+", host) and 0 < port < 65536
            raise Refused(host)

        def splice(self, near, far):
            raise AssertionError

    samples = ["CONNECT a.test:443 HTTP/1.1\r\nHost: b", "GET http://u:p@[2001:db8::1]:80/a?b#c HTTP/1.0\r\nA: b"]
    answers = set()
    for text in jumbles(dice, samples, 1000):
        near, far = socket.socketpair()
        with near:
            near.sendall(f"{text}\r\n\r\n".encode())
            proxy.serve_proxy(far, RefusesAll())
            answers.add(near.recv(12))

    assert answers == {b"HTTP/1.1 400", b"HTTP/1.1 403"}


def test_any_markdown_reads_the_same_wherever_it_is_cut_and_loses_no_word(dice):
    samples = [
        "# Head\n**bold *one* two** `code` [link](http://a.test/x_y) ~~old~~\n\n1. item\n   - inner\n> quote\n---\n",
        "| left | right |\n|:--|--:|\n| `a|b` | 한글 |\n\n```python\ndef name():\n    '''text\n```\n~~~\nplain",
    ]

    def rendered(pieces):
        stream = MarkdownStream()
        return [*(line for piece in pieces for line in stream.feed(piece, 200)), *stream.finish(200)]

    for text in jumbles(dice, samples, 500):
        whole = rendered([text])

        assert rendered(split(dice, text)) == whole, text
        shown = "".join(strip_sequences(line) for line in whole)
        assert all(word in shown for word in re.findall("bold|code|item|inner|quote|left|right|name|plain", text)), text


def test_any_file_of_tasks_gives_sound_tasks_or_an_error_that_names_it(tmp_path, dice):
    (tmp_path / "repo").mkdir()
    samples = [
        'Title\nid,prompt,repository,check\na,"Fix ""it"",\nnow",repo,true\n,Two,./repo,\n',
        "prompt;repo\nOne;~/../repo\n",
        '{"id": 1, "prompt": "One\\u0000", "repository": "repo"}\n{"prompt": "Two", "repo": "repo", "model": null}\n',
    ]
    file, read = tmp_path / "tasks.txt", 0
    for text in jumbles(dice, samples):
        file.write_bytes(text.encode())
        try:
            tasks = read_tasks(file)
        except ConfigError as error:
            assert str(error).startswith(str(file))
        else:
            read += 1
            assert len({task.id.lower() for task in tasks}) == len(tasks) > 0
            assert all(task.prompt and "/" not in task.id and os.path.isdir(task.repository) for task in tasks)
    assert read > 200
