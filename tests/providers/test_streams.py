"""Streams as servers really send them, and calls that a model writes as text."""

import json
import threading
from itertools import repeat

import pytest
from hypothesis import given, strategies as st

from treadle.kernel.events import ReasoningDelta, TextDelta, ToolFinished
from treadle.kernel.messages import ToolCall
from treadle.kernel.provider import ReplyEnd, ToolSpec
from treadle.models.protocols.reader import OpenCall, ServerSentEvents
from treadle.models.text_calls import TextCallExtractor
from treadle.testing import call

from support.hosted import APIS, Hosted
from support.wire import Chat, sse

A, B = '{"label": "a"}', '{"label": "b"}'
JSON_CALL = '{"name": "mark", "arguments": {"label": "a"}}'
XML_CALL = "<function=mark>\n<parameter=label>\na\n</parameter>\n<parameter=times>\n1\n</parameter>\n</function>"


def piece(arguments, name=None, **more):
    return Chat.delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **more}])


@pytest.mark.parametrize(
    "pieces",
    [
        pytest.param([piece(A[:4], "mark", id="x"), piece(A[4:], "", id=""), piece(B, "mark", id="y")], id="blank ids"),
        pytest.param([piece(A[:4], "mark"), piece(A[4:]), piece(B, "mark")], id="no id or index"),
        pytest.param([piece(A, "mark", id="x", index=0), piece(B, "mark", id="y", index=0)], id="all numbered 0"),
        pytest.param([piece(A, "mark", id="x", index=3), piece(B, "mark", id="x", index=4)], id="one id for both"),
        pytest.param([piece(json.loads(A), "mark", index=0), piece(json.loads(B), "mark", index=1)], id="objects"),
        pytest.param([piece(A[:4], "mark", index=0), piece(B, "mark", index=1), piece(A[4:], index=0)], id="mixed"),
        pytest.param([piece(A[:4], "mark", id="x"), piece(A[4:], "mark", id="x"), piece(B, "mark", id="y")], id="echo"),
    ],
)
def test_calls_survive_a_careless_server_that_says_stop(project, server, pieces):
    hosted = Hosted(project)
    server.replies([*pieces, Chat.delta("stop")], "done")

    assert hosted.run("go").text == "done"
    assert hosted.marks == ["a", "b"]


def ended(**response):
    return sse({"type": "response.completed", "response": response})


def finished(reason):
    return sse({"candidates": [{"content": {"parts": [{"text": "So"}]}, "finishReason": reason}]})


REFUSAL = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}
NULLS = {"type": "content_block_delta", "delta": {"text": "Hi", "thinking": None, "partial_json": None}}


@pytest.mark.parametrize(
    ("api", "stream", "stop"),
    [
        ("chat", b'error: {"code": 400, "message": "No"}\n\ndata: [DONE]\n\n', "error"),
        ("chat", sse({"x_groq": {"error": "over capacity"}}) + Chat.delta("stop"), "error"),
        ("chat", Chat.delta("stop", content=[{"thinking": "hm", "text": None}, {"text": "Hi"}]), "end_turn"),
        ("chat", Chat.delta("network_error", content="Ha"), "error"),
        ("chat", Chat.delta("model_context_window_exceeded", content="Ha"), "max_tokens"),
        ("chat", Chat.delta("sensitive"), "refusal"),
        ("responses", ended(status="incomplete"), "max_tokens"),
        ("responses", ended(status="failed"), "error"),
        ("responses", sse({"type": "response.output_item.done", "item": REFUSAL}) + ended(), "refusal"),
        ("anthropic", sse(NULLS, {"type": "message_stop"}), "end_turn"),
        ("gemini", finished("FINISH_REASON_UNSPECIFIED") + finished("STOP"), "end_turn"),
        ("gemini", finished("MODEL_ARMOR"), "refusal"),
        ("gemini", finished("IMAGE_PROHIBITED_CONTENT"), "refusal"),
    ],
)
def test_a_rarer_ending_is_understood(project, server, api, stream, stop):
    server.configure(api=api)
    server.replies(stream)

    assert Hosted(project, max_retries=0).run("go").stop == stop


@pytest.mark.parametrize(
    ("api", "event"),
    [
        ("responses", {"type": "response.output_text.delta", "delta": 1}),
        ("responses", {"type": "response.output_item.done", "item": {"type": "message", "content": [{"text": 1}]}}),
        ("anthropic", {"type": "content_block_delta", "delta": {"text": 1}}),
        ("chat", {"choices": [{"delta": {"reasoning_details": [{"text": 1}]}, "finish_reason": "stop"}]}),
    ],
)
def test_a_value_of_the_wrong_type_is_a_broken_stream(project, server, api, event):
    server.configure(api=api)
    server.replies(sse(event))

    assert "stream cannot be read" in Hosted(project, max_retries=0).run("go").error


@pytest.mark.parametrize(
    ("usage", "output", "cost"),
    [
        ({"total_tokens": 130}, 30, None),
        ({"cost": 1, "cost_details": {"upstream_inference_cost": 20}, "is_byok": True}, 10, 21),
        ({"cost": 1, "cost_details": {"upstream_inference_cost": 1}, "is_byok": False}, 10, 1),
    ],
)
def test_usage_includes_what_is_reported_apart(project, server, usage, output, cost):
    counts = sse({"usage": {"prompt_tokens": 100, "completion_tokens": 10, **usage}})
    server.replies(Chat.delta("stop", content="Hi") + counts)

    used = Hosted(project).run("go").usage

    assert (used.output_tokens, used.cost) == (output, cost)


def test_a_finish_of_tool_calls_with_no_call_ends_the_turn(project, server):
    server.replies(["Nothing to do.", Chat.delta("tool_calls")])

    assert Hosted(project).run("go").stop == "end_turn"


@pytest.mark.parametrize("api", APIS)
def test_a_call_runs_while_its_reply_is_still_streaming(project, server, api):
    server.configure(api=api)
    hosted, ran = Hosted(project), threading.Event()
    hosted.thread.listen(lambda event: isinstance(event, ToolFinished) and ran.set())
    server.replies([call("mark", label="a"), ran], "done")

    assert hosted.run("go").text == "done"


def test_a_server_that_never_ends_the_body_does_not_hold_up_the_turn(project, server):
    server.replies(["done", Chat.delta("stop") + b"data: [DONE]\n\n", threading.Event()])

    assert Hosted(project).run("go").text == "done"


@given(st.dictionaries(st.text('"\\{}a'), st.text('"\\{}é') | st.just({"a": {}})), st.integers(1, 7))
def test_a_call_closes_exactly_when_its_json_does(arguments, size):
    text, arriving = json.dumps(arguments), OpenCall("", "")
    for start in range(0, len(text), size):
        assert not arriving.closed
        arriving.add(text[start : start + size])
        arriving.news()
    assert arriving.closed


@given(st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 40))
def test_events_are_read_with_any_line_ending(ending, size):
    data = "\ufeffdata: a\n\n: ping\n\nevent: x\ndata:b\ndata:c\n\n\ndata: é".replace("\n", ending).encode()
    events, pieces = ServerSentEvents(), [data[at : at + size] for at in range(0, len(data), size)]

    assert [payload for each in [*pieces, b""] for payload in events.feed(each)] == [b"a", b"b\nc", "é".encode()]


def extracted(text, size):
    tool = ToolSpec("mark", "", {"properties": {"label": {"type": "string"}, "times": {"type": "integer"}}})
    deltas = [TextDelta(text[at : at + size]) for at in range(0, len(text), size)]
    chunks = list(TextCallExtractor([tool]).extract([*deltas, ReplyEnd()]))
    words = ("".join(c.text for c in chunks if isinstance(c, kind)) for kind in (TextDelta, ReasoningDelta))
    return *words, [chunk for chunk in chunks if isinstance(chunk, ToolCall)]


@pytest.mark.parametrize(
    "written",
    [
        JSON_CALL,
        XML_CALL + "\n</tool_call>",
        f"<tool_call>\n{XML_CALL}\n</tool_call>",
        f"<tool_call>\n{JSON_CALL}\n</tool_call>",
        f"<tool_call>{JSON_CALL}",
        f"<tools>\n{JSON_CALL}\n</tools>",
        f"<code>{JSON_CALL}</code>",
        f"[TOOL_CALLS][{JSON_CALL}]",
        f"[TOOL_CALLS]mark[ARGS]{A}",
        f"<|python_tag|>{JSON_CALL.replace('arguments', 'parameters')}",
        f"<function=mark>{A}</function>",
        f"<mark>{A}</mark>",
        "<mark>\n<label>a</label>\n</mark>",
        '<function_calls><invoke name="mark"><parameter name="label">a</parameter></invoke></function_calls>',
        '<invoke name="mark"><parameter name="label">a</parameter></invoke>',
        "<tool_call>mark\n<arg_key>label</arg_key>\n<arg_value>a</arg_value>\n</tool_call>",
        json.dumps({"type": "function", "function": {"name": "mark", "arguments": A}}),
    ],
)
def test_a_call_written_as_text_is_found_however_it_is_split(written):
    before = "Run:\n```sh\nls {a,b}\n```\n"
    for size in (1, 2, 5, 1000):
        text, _, [found] = extracted(before + written, size)

        assert (text, found.name) == (before, "mark")
        assert {"times": 1} | json.loads(found.arguments) == {"label": "a", "times": 1}


@pytest.mark.parametrize(
    "example",
    [
        f"```json\n{JSON_CALL}\n```",
        f"Like so: ```xml\n{XML_CALL}\n```\nSee?",
        f"~~~\n<tool_call>{JSON_CALL}</tool_call>",
        f"````\n```\n<tool_call>{JSON_CALL}</tool_call>\n```\n````",
        f"1. Write\n   ```\n   <tool_call>{JSON_CALL}</tool_call>\n   ```",
        f"Write `<tool_call>{JSON_CALL}</tool_call>` to call it.",
        f"> <tool_call>{JSON_CALL}</tool_call>",
        f"Example:\n\n    {JSON_CALL}",
        f"{JSON_CALL}\nis what a call looks like.",
        '{"name": "Ada", "arguments": {}}',
        '{"name": "mark", "description": "Marks.", "parameters": {}}',
        "The <tool_call> tag opens a call, and a < b, and [1] is {",
        "<mark>Highlighted</mark> words",
        '{"name": "mark", "arguments": {...}} is the form.',
    ],
)
def test_an_example_stays_text(example):
    for size in (1, 3, 1000):
        assert extracted(example, size) == (example, "", [])


def test_calls_are_found_among_words():
    tagged = f"<tool_call>{JSON_CALL}</tool_call>"
    for size in (1, 1000):
        text, _, calls = extracted(f"I use <tool_call> tags.\n{tagged}\nThen:\n{tagged}", size)

        assert (text, len(calls)) == ("I use <tool_call> tags.\nThen:\n", 2)


def test_think_tags_become_reasoning_and_nothing_in_them_runs():
    for size in (1, 4, 1000):
        assert extracted(f"\n<think>a < b\n{XML_CALL}</think>\n\nYes.", size) == ("Yes.", f"a < b\n{XML_CALL}", [])


def test_reasoning_with_no_opening_tag_stays_out_of_the_answer(project, server):
    server.replies(["Let me see.\n</th", "ink>\n\nYes."])

    assert Hosted(project).run("go").text == "Yes."


@pytest.mark.parametrize("api", ["chat", "responses", "ollama"])
def test_a_call_written_as_text_runs_once_and_is_replayed_as_a_call(project, server, api):
    server.configure(api=api)
    hosted = Hosted(project)
    pieces = [XML_CALL] if api == "responses" else [XML_CALL[:5], XML_CALL[5:30], XML_CALL[30:]]
    server.replies(["Marking.\n", *pieces], "done")

    assert hosted.run("go").text == "done"
    assert (hosted.marks, server.results) == (["a"], ["marked a"])
    assert "<function" not in server.requests[1].text


@pytest.mark.parametrize("cut", [XML_CALL[:50], f"<tool_call>{JSON_CALL[:-5]}"])
def test_a_text_call_that_was_cut_off_does_not_run(project, server, cut):
    hosted = Hosted(project)
    server.replies([cut, ReplyEnd("max_tokens")], "done")

    hosted.run("go")

    assert hosted.marks == []
    assert "cut off" in server.results[0]


def test_a_reply_that_never_ends_is_cut_off(project, server, monkeypatch):
    monkeypatch.setattr("treadle.models.http.MAX_STREAM_BYTES", 1 << 20)
    server.replies(repeat("and so on " * 1000))

    result = Hosted(project).run("go")

    assert (result.stop, result.error, len(server.requests)) == ("error", "test sent a reply of more than 1 MiB.", 1)
