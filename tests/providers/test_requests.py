"""What is sent: valid for the vendors' SDKs, for every history, and only ever growing."""

import json
from importlib import import_module

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from treadle import CancelToken, tool
from treadle.base.config.settings import ModelSettings
from treadle.context.compaction import Compaction
from treadle.errors import ProviderError
from treadle.kernel.events import RateLimits, ReasoningDelta, UsageUpdated
from treadle.kernel.messages import Image, Message, Reasoning, Text, ToolCall, ToolResult, answer, note
from treadle.kernel.provider import Model, ReplyEnd, Request, ToolSpec
from treadle.models.endpoint import Endpoint, Preset
from treadle.testing import call

from support.hosted import APIS, Hosted
from support.sdk import assert_valid
from support.server import HANG_UP, Status
from support.wire import sse, wire_for

PNG = Image("image/png", b"\x89PNG")
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
MODELS = ("anthropic/claude-opus-5-6", "openai/gpt-6.2-sol", "google/gemini-3.8-flash", "mistral/mistral-large-4")


def sent(project, server, name, reply="ok", **fields):
    model = project.agent().models.resolve(name)
    calls = (ToolCall("toolu|01" * 9, "look", '{"a": "b"}'), ToolCall("b", "no such.tool", "{}"))
    history = [
        Message("1", "user", (Text("what is this?"), PNG)),
        Message("2", "assistant", (Text("Looking."), *calls)),
        answer(ToolResult(calls[0].id, "success", "a picture", (PNG,))),
        answer(ToolResult("b", "error", "", (PNG,))),
        note("go on"),
    ]
    server.replies(reply)
    request = Request(model, "Be brief.", history, [ToolSpec("look", "Look.", SCHEMA)], cache_key="k", **fields)
    list(model.provider.stream(request, CancelToken()))
    return server.requests[-1]


@pytest.mark.parametrize(
    "name", [*MODELS, "anthropic/claude-haiku-4-5", "google/gemini-2.5-flash", "xai", "openrouter", "groq/m", "test/m"]
)
def test_a_request_fits_the_vendors_types(project, server, keys, name):
    tier = "priority" if "gemini" in name or name == "xai" else "auto"
    request = sent(project, server, name, effort="high", service_tier=tier, max_output=9000, output_schema=SCHEMA)

    assert_valid(request.path, request.body, name.partition("/")[0])
    assert request.text.count("iVBORw==") == 3
    assert all(word in request.text for word in (tier, "9000", "Be brief."))


def test_deepseek_gets_openais_types_and_its_reasoning(project, server, keys):
    request = sent(project, server, "deepseek", effort="high", max_output=9000, output_schema=SCHEMA)

    assert request.body["messages"][2].pop("reasoning_content") == ""
    assert_valid(request.path, request.body)


def test_ollama_gets_its_clients_types_and_what_only_its_server_knows(project, server):
    request = sent(project, server, "ollama/qwen3", effort="high", max_output=9000, output_schema=SCHEMA)
    _, _, reply, *results, _ = request.body["messages"]

    assert (request.body.pop("truncate"), request.body.pop("shift")) == (False, False)
    assert [each.pop("id") for each in reply["tool_calls"]] == [each.pop("tool_call_id") for each in results]
    assert_valid(request.path, request.body, "ollama")


@pytest.mark.parametrize(
    ("name", "signature"), [(MODELS[0], '"anthropic"'), (MODELS[1], '"responses"'), (MODELS[2], "Z2VtaW5p")]
)
def test_signed_reasoning_returns_to_its_origin_after_a_resume_and_to_no_other(project, server, keys, name, signature):
    hosted = Hosted(project, model=name)
    server.replies([ReasoningDelta("hm"), "First.", call("mark", label="a")], "one", "two", "three")
    hosted.run("go")
    hosted.resume()
    hosted.run("again")
    request = server.requests[-1]
    assert signature in request.text
    assert_valid(request.path, request.body)

    hosted.thread.configure(model=name + "-other")
    assert hosted.run("and again").text == "three"

    assert signature not in server.requests[-1].text
    assert "First." in server.requests[-1].text
    assert server.results == ["marked a"]


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        ("anthropic/claude-opus-4-6", "xhigh", {"output_config": {"effort": "max"}}),
        ("anthropic/claude-opus-4-6", "none", {"thinking": {"type": "disabled"}}),
        ("anthropic/claude-haiku-5-5", "none", {"thinking": {"type": "disabled"}}),
        ("anthropic/claude-sonnet-5-5", "none", {"thinking": {"type": "adaptive", "display": "summarized"}}),
        ("anthropic/claude-sonnet-5-6", "none", {"output_config": {"effort": "low"}}),
        ("anthropic/claude-fable-5-2", "none", {"output_config": {"effort": "low"}}),
        ("anthropic/claude-sonnet-4-20250514", "low", {"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        ("openai/gpt-4o", "high", {"reasoning": None, "include": None}),
        (
            "openrouter/anthropic/claude-x",
            "low",
            {"reasoning": {"effort": "low"}, "cache_control": {"type": "ephemeral"}},
        ),
        ("test/gpt-5.2", "low", {"max_completion_tokens": 128_000, "max_tokens": None}),
        ("openai/gpt-5.4", None, {"reasoning": {"effort": "medium", "summary": "auto"}}),
        ("openai/gpt-6.2-sol", None, {"reasoning": {"summary": "auto"}}),
        ("xai/grok-4.7", None, {"include": ["reasoning.encrypted_content"]}),
        ("anthropic/claude-sonnet-4-6", None, {"max_tokens": 128_000}),
        ("anthropic/claude-haiku-4-5-20251001", None, {"max_tokens": 64_000}),
        ("anthropic/claude-sonnet-4-20250514", None, {"max_tokens": 64_000}),
        ("anthropic/claude-opus-4-1-20250805", None, {"max_tokens": 32_000}),
        ("groq/openai/gpt-oss-120b", None, {"max_tokens": 65_536}),
        ("groq/qwen/qwen3.8-27b", None, {"max_tokens": 16_384}),
        ("deepseek/deepseek-flash", "medium", {"reasoning_effort": "high"}),
        ("deepseek/deepseek-flash", "none", {"thinking": {"type": "disabled"}}),
        ("mistral/mistral-large-4", "low", {"reasoning_effort": "low", "stream_options": None}),
        ("ollama/qwen3", "low", {"think": True, "truncate": False, "shift": False, "options": {"num_ctx": 32768}}),
    ],
)
def test_each_dialect_gets_its_own_form(project, server, keys, name, effort, expected):
    body = sent(project, server, name, effort=effort).body

    assert {key: body.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "tier", "expected"),
    [
        (MODELS[0], "flex", None),
        (MODELS[0], "default", "standard_only"),
        (MODELS[2], "default", "standard"),
        (MODELS[3], "flex", None),
        (MODELS[3], "default", "standard_only"),
        ("groq/x", "default", "on_demand"),
        ("groq/x", "performance", "performance"),
    ],
)
def test_a_provider_gets_only_a_tier_that_it_has(project, server, keys, name, tier, expected):
    body = sent(project, server, name, service_tier=tier).body

    assert body.get("service_tier", body.get("serviceTier")) == expected


def test_a_base_url_may_be_the_whole_address(project, server):
    server.configure(f'providers.mine.base_url = "{server.url}/chat/completions"\n')

    assert sent(project, server, "mine/x").path == "/v1/chat/completions"


def test_deepseek_gets_empty_reasoning_for_another_models_reply(project, server, keys):
    assert sent(project, server, "deepseek/deepseek-flash").messages[2]["reasoning_content"] == ""


def test_a_server_that_borrows_a_dialect_gets_its_own_headers_and_not_the_vendors_key(project, server, keys):
    server.configure(f'[providers.mine]\npreset = "groq"\nbase_url = "{server.url}/"\nheaders = {{X-Team = "a"}}\n')

    headers = sent(project, server, "mine/x").headers

    assert (headers["x-team"], headers.get("authorization")) == ("a", None)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_goes_back_unchanged_in_the_field_it_came_in(project, server, field):
    hosted, wire = Hosted(project), wire_for("/chat/completions")()
    thoughts = [wire.delta(**{field: piece}) for piece in (" let me", " see\n")]
    server.replies([*thoughts, call("mark", label="a"), ReplyEnd()], "one", "two")
    hosted.run("go")
    hosted.resume()

    hosted.run("again")

    assert [request.messages[2][field] for request in server.requests[1:]] == [" let me see\n"] * 2


def test_openrouter_gets_its_reasoning_details_back_whole(project, server):
    pieces = [{"text": "a", "signature": ""}, {"text": "b"}, {"signature": "s"}]
    details = [{"type": "reasoning.text", "index": 0, **piece} for piece in pieces]
    deltas = [{"choices": [{"delta": {"reasoning": d.get("text"), "reasoning_details": [d]}}]} for d in details]
    server.replies([sse(*deltas), call("mark", label="a"), ReplyEnd()], "done")
    hosted = Hosted(project)

    hosted.run("go")

    expected = [{"type": "reasoning.text", "index": 0, "text": "ab", "signature": "s"}]
    assert server.requests[1].messages[2]["reasoning_details"] == expected
    assert [item.text for item in hosted.thread.state.messages[1].items if isinstance(item, Reasoning)] == ["ab"]


@pytest.mark.parametrize("api", APIS)
def test_each_request_begins_with_the_one_before(project, server, api):
    server.configure(api=api)
    hosted = Hosted(project)
    calls = [call("mark", label="a"), call("mark", label="b")]
    server.replies([ReasoningDelta("hm"), "So.", *calls], "one", ProviderError("no"), calls[0], "two")
    hosted.run("first")
    hosted.run("fails")
    hosted.resume()

    assert hosted.run("third").text == "two"

    history = b'"%s":[' % wire_for(server.requests[0].path).history.encode()
    for before, after in zip(server.requests, server.requests[1:], strict=False):
        start = before.raw.index(history) + len(history) - 1
        end = json.JSONDecoder().raw_decode(before.raw.decode("latin-1"), start)[1]
        assert after.raw.startswith(before.raw[: end - 1])
    assert (hosted.marks, server.refused) == (["a", "b", "a"], [])


def test_a_strict_template_gets_one_system_message_and_every_note(project, server):
    project.write("AGENTS.md", "Indent with tabs.")
    hosted = Hosted(project)
    server.replies("one " * 2000, "two", "a summary", "three")
    hosted.run("first " * 2000)
    hosted.thread.configure(profile="plan")

    hosted.run("second")
    assert hosted.thread.feature(Compaction).compact().result.wait(CancelToken()).stop == "end_turn"

    assert hosted.run("third").text == "three"

    assert server.refused == []
    assert "Indent with tabs." in server.requests[-1].text
    assert "plan mode" in server.requests[-1].text


def test_rate_limits_are_reported(project, server):
    headers = {"x-ratelimit-remaining-requests": "9", "anthropic-ratelimit-tokens-limit": "80000"}
    server.replies([Status(200, headers=headers), "ok"])
    hosted = Hosted(project)

    hosted.run("go")

    assert hosted.seen(UsageUpdated)[0].limits == RateLimits(requests_left=9, tokens_limit=80_000)


PLANS = st.lists(
    st.tuples(
        st.sampled_from([*MODELS, "deepseek/deepseek-flash", "ollama/qwen3", "test/m"]),
        st.sampled_from(["call", "calls", "answer", "only reasoning", "broken off", "failure"]),
        st.booleans(),
    ),
    min_size=2,
    max_size=8,
)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(plan=PLANS)
def test_a_thread_stays_valid_when_the_provider_changes_at_any_step(project, server, keys, plan):
    @tool
    def picture() -> Image:
        """Show a picture."""
        return PNG

    def script(_):
        if not steps:
            return "done"
        model, kind, reasons = steps.pop()
        hosted.thread.configure(model=model)
        same_id = ToolCall("functions.mark:0", "mark", f'{{"label": "{len(steps)}"}}')
        return [ReasoningDelta("hm")] * reasons + {
            "call": [same_id],
            "calls": ["Both.", same_id, call("picture")],
            "answer": ["An answer."],
            "only reasoning": [ReplyEnd("max_tokens")],
            "broken off": [same_id, HANG_UP],
            "failure": ["Half", ProviderError("no")],
        }[kind]

    steps, hosted, server.script = list(plan), Hosted(project, tools=[picture]), script
    while steps:
        hosted.run("go")

    assert hosted.run("finish").text == "done"
    assert server.refused == []
    assert len(server.results) == sum({"call": 1, "calls": 2, "broken off": 1}.get(kind, 0) for _, kind, _ in plan)
    hosted.agent.close()


@pytest.mark.parametrize("first", APIS)
def test_a_thread_goes_on_after_its_provider_is_set_to_another_protocol(project, server, first):
    for second in APIS:
        server.configure(api=first)
        server.replies([ReasoningDelta("hm"), call("mark", label="a")], "one", "two")
        (before := Hosted(project)).run("go")
        before.thread.close()
        server.configure(api=second)

        resumed = Hosted(project).agent.resume(before.thread.id)

        assert (resumed.run("again").text, server.refused) == ("two", [])


@pytest.mark.parametrize("api", APIS)
def test_results_are_sent_once_when_unanswered_prompts_follow_them(project, server, api):
    server.configure(api=api)
    server.replies(call("mark", label="a"), ProviderError("no"), ProviderError("no"), "done")
    hosted = Hosted(project)

    stops = [hosted.run(prompt).stop for prompt in ("one", "two", "three")]

    assert (stops, server.refused, server.results) == (["error", "error", "end_turn"], [], ["marked a"])


EDITS = st.lists(st.sampled_from(["prompt", "note", "answer", "call", "picture", "undo", "replace"]), max_size=12)


@pytest.mark.parametrize("api", APIS)
@settings(max_examples=40)
@given(edits=EDITS)
def test_a_history_that_was_encoded_bit_by_bit_is_sent_as_a_fresh_one_would_be(api, edits):
    protocol = import_module(f"treadle.models.protocols.{api}")
    endpoint = Endpoint("test", Preset(api, "http://test"))
    used, history = protocol.Writer(endpoint, "mistral", ModelSettings()), [note("start")]
    for number, edit in enumerate(edits):
        id = f"call{number}"
        calling = Message(id, "assistant", (ToolCall(id, "look", "{}"),))
        history = {
            "prompt": [*history, Message(id, "user", (Text(id),))],
            "note": [*history, note(id)],
            "answer": [*history, Message(id, "assistant", (Text(id),)), note(id)],
            "call": [*history, calling, answer(ToolResult(id, "success", id))],
            "picture": [*history, calling, answer(ToolResult(id, "success", id, (PNG,)))],
            "undo": history[:1],
            "replace": [note(id), *history[1:]],
        }[edit]
        request = Request(Model("test/mistral", None), "", history, cache_key="k")

        assert used.write(request) == protocol.Writer(endpoint, "mistral", ModelSettings()).write(request)
