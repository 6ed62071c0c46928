"""What the specification asks of a client, against servers that answer as each test says."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from treadle import Mcp
from treadle.base.config.folders import Folders
from treadle.policy.trust import trust
from treadle.testing import call

from support.mcp import raw_server

PATIENCE = 30
ECHO = {"name": "echo", "inputSchema": {"type": "object"}}
LAST = {"name": "last", "inputSchema": {"type": "object"}}


class Remote(ThreadingHTTPServer):
    """Streamable HTTP with sessions. A method's function gives a result, an HTTP status, or messages to stream."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.seen, self.over = [], threading.Event()
        self.hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        self.methods = {
            "initialize": lambda _: self.hello | {"serverInfo": {"name": "remote", "version": "1"}},
            "notifications/initialized": lambda _: 202,
            "tools/list": lambda _: {"tools": [ECHO]},
            "tools/call": lambda _: {"content": [{"type": "text", "text": "echoed"}]},
            "DELETE": lambda _: 200,
        }

    def silence(self, _):
        self.over.wait()
        return 500

    def handle_error(self, *_):
        """Clients hang up on silence."""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self._serve(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def do_DELETE(self):
        self._serve({"method": "DELETE"})

    def log_message(self, *_):
        pass

    def _serve(self, request):
        self.server.seen.append(method := request.get("method"))
        answer = self.server.methods.get(method, lambda _: 400)(request)
        self.send_response(answer if isinstance(answer, int) else 200)
        self.send_header("Mcp-Session-Id", "1")
        self.send_header("Content-Type", "application/json" if isinstance(answer, dict) else "text/event-stream")
        self.end_headers()
        if isinstance(answer, dict):
            self.wfile.write(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": answer}).encode())
        elif isinstance(answer, list):
            for message in answer:
                self.wfile.write(f"data: {json.dumps({'jsonrpc': '2.0', **message})}\n\n".encode())


@pytest.fixture
def remote():
    with Remote() as remote:
        threading.Thread(target=remote.serve_forever, args=(0.01,), daemon=True).start()
        yield remote
        remote.over.set()
        remote.shutdown()


def connected(project, server, **options):
    thread = project.agent(mcp_servers={"s": server}, allow=["mcp__s"], **options).thread()
    return thread, thread.feature(Mcp).status(wait=PATIENCE)[0]


def test_a_session_is_ended_before_the_agent_has_closed(project, remote, monkeypatch):
    monkeypatch.setattr("treadle.integrations.mcp.server.GOODBYE_SECONDS", PATIENCE)
    thread, _ = connected(project, {"url": remote.url})
    thread.agent.close()
    assert remote.seen[-1] == "DELETE"


def test_a_server_that_falls_silent_while_starting_is_given_up(project, remote, monkeypatch):
    monkeypatch.setattr("treadle.integrations.mcp.connection.START_SECONDS", 1)
    monkeypatch.setattr("mcp.client.streamable_http._TERMINATION_GRACE_SECONDS", 0.01)
    remote.methods |= {"tools/list": remote.silence, "DELETE": remote.silence}
    assert "did not finish starting" in connected(project, {"url": remote.url})[1].problem


def test_a_refusal_is_given_with_its_http_status(project, remote):
    remote.methods["initialize"] = lambda _: 403
    assert "403 Forbidden" in connected(project, {"url": remote.url})[1].problem


def test_a_url_that_ends_in_sse_can_be_marked_as_streamable(project, remote):
    entry = {"type": "http", "url": remote.url.replace("/mcp", "/sse")}
    project.write(".mcp.json", json.dumps({"mcpServers": {"s": entry}}))
    trust(Folders.find(), project.root)
    assert project.thread.feature(Mcp).status(wait=PATIENCE)[0].state == "ready"


def test_a_call_that_meets_an_expired_session_is_sent_in_a_new_one(project, remote):
    answers = iter([404, remote.methods["tools/call"](None)])
    remote.methods["tools/call"] = lambda _: next(answers)
    thread, _ = connected(project, {"url": remote.url})

    assert project.call(call("mcp__s__echo"), thread=thread).output == "echoed"
    assert remote.seen.count("initialize") == 2


def test_an_answer_past_the_limit_is_refused(project, remote, monkeypatch):
    monkeypatch.setattr("treadle.integrations.mcp.transports.MAX_MESSAGE_BYTES", 1 << 20)
    remote.methods["tools/call"] = lambda _: {"content": [{"type": "text", "text": "x" * (1 << 20)}]}
    thread, _ = connected(project, {"url": remote.url})
    assert "a message of over 1 MiB" in project.call(call("mcp__s__echo"), thread=thread).output


def test_a_sign_in_that_has_lapsed_is_named_with_its_remedy(project, remote):
    remote.methods["tools/call"] = lambda _: 401
    thread, _ = connected(project, {"url": remote.url})
    assert "treadle mcp login s" in project.call(call("mcp__s__echo"), thread=thread).output


@pytest.mark.parametrize(
    ("after_empty", "names"),
    [
        ({"tools": [LAST]}, ("mcp__s__echo", "mcp__s__last")),
        ({"tools": [ECHO], "nextCursor": ""}, ("mcp__s__echo",)),
        (400, ("mcp__s__echo",)),
    ],
)
def test_an_empty_cursor_is_followed_though_a_server_may_mean_the_end(project, remote, after_empty, names):
    first = {"tools": [ECHO], "nextCursor": ""}
    remote.methods["tools/list"] = lambda request: after_empty if "cursor" in request.get("params", {}) else first
    _, status = connected(project, {"url": remote.url})
    assert (status.tools, status.warnings) == (names, ())


def test_a_malformed_prompt_costs_no_tool(project, remote):
    remote.hello["capabilities"]["prompts"] = {}
    remote.methods["prompts/list"] = lambda _: {"prompts": [{"description": "It has no name."}]}
    assert connected(project, {"url": remote.url})[1].tools == ("mcp__s__echo",)


@pytest.mark.parametrize("silent", [True, False])
def test_a_result_is_kept_though_the_changed_list_cannot_be_read(project, remote, monkeypatch, silent):
    def change(request):
        remote.methods["tools/list"] = remote.silence if silent else lambda _: {"tools": "none"}
        result = {"content": [{"type": "text", "text": "done"}]}
        return [{"method": "notifications/tools/list_changed"}, {"id": request["id"], "result": result}]

    monkeypatch.setattr("treadle.integrations.mcp.connection.RELIST_SECONDS", 0.05)
    remote.methods["tools/call"] = change
    thread, _ = connected(project, {"url": remote.url, "timeout": 10})

    assert project.call(call("mcp__s__echo"), thread=thread).output == "done"
    assert thread.feature(Mcp).status()[0].tools == ("mcp__s__echo",)


def test_a_subscription_to_changes_that_breaks_is_made_again(project, remote, monkeypatch):
    monkeypatch.setattr("treadle.integrations.mcp.connection.LISTEN_AGAIN_SECONDS", 0)
    modern, again = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}, threading.Event()

    def listen(request):
        if remote.seen.count("subscriptions/listen") == 1:
            return []
        again.set()
        return remote.silence(request)

    remote.methods |= {
        "server/discover": lambda _: modern | {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}},
        "tools/list": lambda _: modern | {"tools": [ECHO]},
        "subscriptions/listen": listen,
    }
    assert connected(project, {"url": remote.url})[1].state == "ready"
    assert again.wait(10)


def text(words):
    return {"type": "text", "text": words}


def blob(data):
    return {"type": "resource", "resource": {"uri": "a://b", "mimeType": "text/plain", "blob": data}}


def test_whatever_a_server_answers_becomes_a_result_that_loses_nothing(project, tmp_path):
    thread, _ = connected(project, raw_server(tmp_path, "say", timeout=10))

    def output(**body):
        return project.call(call("mcp__s__say", body=json.dumps(body)), thread=thread).output

    def with_data(words, data):
        return output(result={"content": [text(words)], "structuredContent": data})

    assert with_data("Found 2.", {"names": ["Ada", "Bo"]}) == 'Found 2.\n{"names":["Ada","Bo"]}'
    assert with_data("3", {"result": 3}) == "3"
    assert with_data("one\ntwo", {"content": "one\ntwo"}) == "one\ntwo"
    assert with_data('{"a": "one\\ntwo"}', {"a": "one\ntwo"}) == '{"a": "one\\ntwo"}'
    assert output(result={"content": [text("cut \ud83d, whole 😀, \\ud83d")]}) == "cut \ufffd, whole 😀, \\ud83d"
    assert output(result={"content": [text("kept"), blob("a")]}).startswith("kept\n[Left out: a://b")
    assert "malformed" in output(error="no such table")
    assert "no such table" in output(error="no such table")


ASKING = """
import json, sys
def send(**message): print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
for request in map(json.loads, sys.stdin):
    match request:
        case {"method": "initialize"}:
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "a", "version": "1"}}
            send(id=request["id"], result={"protocolVersion": "2025-11-25", **about})
        case {"method": "tools/list"}:
            send(id=request["id"], result={"tools": [{"name": "ask", "inputSchema": {"type": "object"}}]})
        case {"method": "tools/call", "id": calling}:
            send(id="q", method="elicitation/create", params=request["params"]["arguments"])
        case {"id": "q"}:
            send(id=calling, result={"content": [{"type": "text", "text": json.dumps(request["result"])}]})
        case {"id": id}:
            send(id=id, error={"code": -32601, "message": "no such method"})
"""


def test_a_form_is_checked_filled_with_its_defaults_and_shown_before_it_is_sent(project):
    answers, asked = [], []
    server = {"command": sys.executable, "args": ["-c", ASKING]}
    thread, _ = connected(project, server, on_question=lambda event: asked.append(event.question) or answers.pop(0))
    fields = {"name": {"type": "string", "minLength": 2}, "seats": {"type": "integer", "default": 2, "maximum": 9}}

    def filled(*given):
        answers[:] = given
        schema = {"type": "object", "properties": fields, "required": ["name"]}
        result = project.call(call("mcp__s__ask", message="Who?", requestedSchema=schema), thread=thread)
        return json.loads(result.output)

    assert filled("A", "Al", "10", "3", "change", "Ada", "", "send") == {
        "action": "accept",
        "content": {"name": "Ada", "seats": 2},
    }
    assert "too short" in asked[1]
    assert "name: Al\nseats: 3" in asked[4]
    assert filled("Ada", "3", "decline") == {"action": "decline"}
    assert filled(None) == {"action": "cancel"}


def test_a_variable_of_the_servers_own_env_is_left_for_it_to_fill_in(project, tmp_path):
    words = ["-c", 'echo "$1" >&2', "sh", "Key:${OWN}"]
    _, status = connected(project, {"command": "sh", "args": words, "env": {"OWN": "made-up"}})
    assert status.problem.endswith("It said: Key:${OWN}")


def test_mcp_json_counts_from_the_moment_that_it_is_trusted(project, tmp_path):
    project.write(".mcp.json", json.dumps({"mcpServers": {"s": raw_server(tmp_path, "echo")}}))
    mcp = project.thread.feature(Mcp)
    assert mcp.status() == []

    trust(Folders.find(), project.root)

    assert [status.state for status in mcp.status(wait=PATIENCE)] == ["ready"]
