"""The parts of the engine that can be tried without a model."""

import http.server
import json
import threading

import pytest

from treadle.kernel.messages import Message, Text, ToolCall, ToolResult, answer, note
from treadle.kernel.provider import ToolSpec
from treadle.models.local.link import EngineRequest
from treadle.models.local.prompting import reply_grammar, transcript

READ = ToolSpec("read", "Read a file.", {"type": "object", "properties": {"path": {"type": "string"}}})
HISTORY = (
    Message("1", "user", (Text("Look."),)),
    Message("2", "assistant", (ToolCall("c", "read", '{"path":"é.txt"}'),)),
    answer(ToolResult("c", "success", "contents")),
    note("A note."),
)


def test_a_template_without_tools_gets_them_as_text_in_alternating_roles():
    system, *turns = transcript(EngineRequest("Be brief.", HISTORY, (READ,), 9), template_has_tools=False)

    assert "Read a file." in system["content"] and "<tool_call>" in system["content"]
    assert turns == [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": '<tool_call>\n{"name": "read", "arguments": {"path": "é.txt"}}\n</tool_call>'},
        {"role": "user", "content": "contents\n\nA note."},
    ]


def test_a_template_with_tools_is_left_to_describe_them():
    turns = transcript(EngineRequest("Be brief.", HISTORY, (READ,), 9), template_has_tools=True)

    assert turns[0]["content"] == "Be brief."
    assert [turn["role"] for turn in turns] == ["system", "user", "assistant", "tool", "user"]


def test_only_a_call_may_follow_an_objection_unless_json_is_wanted():
    objected = (HISTORY[0], Message("2", "assistant", (Text("Done."),)), note("The tests fail."))

    def forced(*fields):
        return reply_grammar(EngineRequest("", *fields)).startswith("root ::= call\n")

    assert forced(objected, (READ,), 9)
    assert not forced(HISTORY, (READ,), 9)
    assert not forced(objected, (READ,), 9, False, True)


class Hub(http.server.BaseHTTPRequestHandler):
    """Has one repository, `has/gguf`, in which each file holds its own name."""

    FILES = ("README.md", "m-F16.gguf", "m-Q4_K_M.gguf")
    COMMIT = "a" * 40

    def do_GET(self):
        path = self.path.partition("?")[0]
        if "/tree/" in path:
            body = json.dumps([{"type": "file", "path": name, "size": len(name), "oid": name} for name in self.FILES])
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.FILES]
            body = json.dumps({"id": "has/gguf", "sha": self.COMMIT, "siblings": siblings})
        else:
            body = path.rpartition("/")[2]
        self.send_response(200 if "has/gguf" in path else 403)
        for name, value in {"Content-Length": len(body), "ETag": '"1"', "X-Repo-Commit": self.COMMIT}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET


def test_one_gguf_file_is_fetched_from_the_first_repository_that_answers_and_is_kept(tmp_path, monkeypatch):
    sources, said = ("is/refused", "has/gguf"), []
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        client = pytest.importorskip("huggingface_hub.constants", reason="the `local` extra is not installed")
        obtain = pytest.importorskip("treadle.models.local.weights", reason="the `local` extra is incomplete").obtain
        assert client.ENDPOINT.endswith(f":{hub.server_port}")  # it reads the variable only once
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            file = obtain(sources, tmp_path / "store", said.append)
        finally:
            hub.shutdown()

    assert file.read_text() == "m-Q4_K_M.gguf"
    assert list(tmp_path.rglob("*.gguf")) == [file]
    assert "Downloading has/gguf" in said[0]
    assert obtain(sources, tmp_path / "store", pytest.fail) == file
