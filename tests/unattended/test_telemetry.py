import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from treadle.errors import ProviderError
from treadle.testing import call, shell

service = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2", reason="needs the otel extra")


@pytest.fixture
def exports(monkeypatch, home):
    """The bodies that an OTLP collector has received."""
    bodies = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}")
        yield bodies
        collector.shutdown()


def spans_in(bodies):
    resources = (r for body in bodies for r in service.ExportTraceServiceRequest.FromString(body).resource_spans)
    spans = (span for resource in resources for scope in resource.scope_spans for span in scope.spans)
    return sorted(spans, key=lambda span: span.start_time_unix_nano)


def attributes(span):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}


def test_a_turn_its_steps_and_its_tools_are_one_trace_without_content(project, server, exports):
    server.configure('telemetry = "spans"')
    server.replies(shell("echo private; false"), ProviderError("private", "transient", 0), "private")

    assert project.treadle("exec", "private").returncode == 0

    turn, *inner = spans_in(exports)
    assert [turn.name, *(span.name for span in inner)] == [
        *("invoke_agent treadle", "chat m", "execute_tool shell", "chat m", "chat m")
    ]
    assert {span.parent_span_id for span in inner} == {turn.span_id}
    assert [attributes(span).get("error.type") for span in inner] == [None, "error", "transient", None]
    assert attributes(inner[0])["gen_ai.usage.input_tokens"] == len(server.requests[0].raw) // 4
    assert b"private" not in b"".join(exports)


def test_content_is_recorded_when_asked_for_without_secrets(project, model, exports, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", secret := "abcdef0123456789abcdef")
    model.replies(call("agent", task="look"), shell(f"echo seen {secret}"), "report", "the answer")

    with project.agent(telemetry="content") as agent:
        agent.thread().run(f"the question {secret}")

    spans = spans_in(exports)
    assert len({span.trace_id for span in spans}) == 1
    assert "the question" in attributes(spans[1])["gen_ai.input.messages"]
    assert "the answer" in attributes(spans[-1])["gen_ai.output.messages"]
    assert secret.encode() not in b"".join(exports)


def test_nothing_is_sent_by_default(project, server, exports):
    server.replies("done")

    assert (project.treadle("exec", "go").returncode, exports) == (0, [])
