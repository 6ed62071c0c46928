"""Replies that are empty, refused, unstreamed or in parts, and what each is booked at."""

import pytest

from treadle.kernel.events import ReasoningDelta, UsageUpdated
from treadle.kernel.messages import Usage
from treadle.kernel.provider import ReplyEnd
from treadle.testing import call

from support.hosted import APIS, Hosted
from support.sdk import assert_valid
from support.server import HANG_UP, Status
from support.wire import sse

pytestmark = pytest.mark.usefixtures("keys")
ARGUMENTS = '{"label": "a"}'
FUNCTION = {"name": "mark", "arguments": ARGUMENTS}
WHOLE = {
    "chat": {
        "choices": [{"message": {"content": "So.", "tool_calls": [{"id": id, "function": FUNCTION} for id in "ab"]}}],
        "usage": {"prompt_tokens": 7},
    },
    "responses": {
        "status": "completed",
        "error": None,
        "output": [
            {"type": "message", "content": [{"type": "output_text", "text": "So."}]},
            *({"type": "function_call", "call_id": id, **FUNCTION} for id in "ab"),
        ],
        "usage": {"input_tokens": 7},
    },
    "anthropic": {
        "type": "message",
        "content": [
            {"type": "thinking", "thinking": "hm", "signature": "anthropic"},
            {"type": "text", "text": "So."},
            *({"type": "tool_use", "id": id, "name": "mark", "input": {"label": "a"}} for id in "ab"),
        ],
        "stop_reason": "tool_use",
        "usage": {"input_tokens": 7},
    },
    "gemini": [
        {"candidates": [{"content": {"parts": [{"text": "So."}]}}]},
        {"candidates": [{"content": {"parts": [{"functionCall": {"name": "mark", "args": {"label": "a"}}}] * 2}}]},
        {"candidates": [{"finishReason": "STOP"}], "usageMetadata": {"promptTokenCount": 7}},
    ],
}


@pytest.mark.parametrize("api", APIS)
def test_an_empty_reply_is_asked_for_again(project, server, api):
    server.configure(api=api)
    server.replies(call("mark", label="a"), ReplyEnd(), [ReasoningDelta("hm"), " \n"], "done")

    assert (Hosted(project).run("go").text, server.refused) == ("done", [])


def test_a_model_that_stays_silent_fails_the_run(project, server):
    server.script = lambda _: ReasoningDelta("hm")

    result = Hosted(project).run("go")

    assert (result.stop, len(server.requests)) == ("error", 4)
    assert "empty" in result.error


@pytest.mark.parametrize("api", WHOLE)
def test_a_gateway_may_answer_with_one_whole_reply(project, server, api):
    server.configure(api=api)
    server.replies(Status(200, WHOLE[api]), "done")
    hosted = Hosted(project)

    assert (hosted.run("go").text, hosted.marks) == ("done", ["a", "a"])
    assert "So." in server.requests[1].text
    assert hosted.seen(UsageUpdated)[0].usage.input_tokens == 7


@pytest.mark.parametrize("api", APIS)
def test_a_query_in_the_base_url_follows_the_route(project, server, api):
    server.configure(f'providers.mine = {{api = "{api}", base_url = "{server.url}/?api-version=1&b=%2F"}}\n')
    server.replies("ok")

    assert Hosted(project, model="mine/x").run("go").text == "ok"
    assert server.requests[0].path.endswith(("?api-version=1&b=%2F", "?alt=sse&api-version=1&b=%2F"))


@pytest.mark.parametrize(
    ("api", "events"),
    [
        (
            "anthropic",
            [
                {"type": "message_delta", "delta": {"stop_reason": "refusal", "stop_details": {"explanation": "Why"}}},
                {"type": "message_stop"},
            ],
        ),
        ("gemini", [{"candidates": [{"finishReason": "SAFETY", "finishMessage": "Why"}]}]),
        ("gemini", [{"promptFeedback": {"blockReason": "OTHER", "blockReasonMessage": "Why"}}]),
        ("chat", [{"choices": [{"delta": {"refusal": "Why"}, "finish_reason": "stop"}]}]),
        (
            "responses",
            [
                {"type": "response.output_item.done", "item": {"type": "message", "content": [{"refusal": "Why"}]}},
                {"type": "response.completed"},
            ],
        ),
    ],
)
def test_a_refusal_is_explained(project, server, api, events):
    server.configure(api=api)
    server.replies(sse(*events))

    assert "refused to go on: Why." in Hosted(project).run("go").error


def part(text, reason, given, **more):
    candidate = {"content": {"parts": [{"text": text}]}, "finishReason": reason, **more}
    return sse({"candidates": [candidate], "usageMetadata": {"promptTokenCount": given, "candidatesTokenCount": 50}})


def test_gemini_is_asked_for_the_rest_of_a_reply(project, server):
    server.configure(api="gemini")
    server.replies(part("One, ", "CONTINUATION", 2000, continuationToken="dG9rZW4="), part("two.", "STOP", 2050))
    hosted = Hosted(project)

    result = hosted.run("go")

    first, second = server.requests
    assert (result.text, result.stop, result.usage.total_tokens) == ("One, two.", "end_turn", 4150)
    assert second.body == first.body | {"continuationToken": "dG9rZW4="}
    assert hosted.thread.state.context_tokens == 2100
    assert_valid(second.path, second.body)


@pytest.mark.parametrize(("cap", "continued"), [(20_000, False), (60_000, True)])
def test_a_reply_is_continued_only_while_its_next_part_fits_the_cap(project, server, cap, continued):
    server.configure(api="gemini")
    server.script = lambda _: part("On. ", "CONTINUATION", 8000, continuationToken="dG9rZW4=")

    result = Hosted(project, max_tokens=cap).run("go")

    parts = len(server.requests)
    assert (result.stop, result.text, parts > 1) == ("limit", "On. " * parts, continued)
    assert result.usage.total_tokens == 8050 * parts <= cap
    assert f"--max-tokens {cap}" in result.error


@pytest.mark.parametrize(("served", "price"), [("priority", 4), ("default", 2)])
def test_a_request_is_priced_at_the_tier_that_served_it(project, server, served, price):
    said = {"type": "response.output_text.delta", "delta": "ok"}
    response = {"service_tier": served, "usage": {"input_tokens": 100_000}}
    server.replies(sse(said, {"type": "response.completed", "response": response}))
    hosted = Hosted(project, model="openai/gpt-6.2-sol", service_tier="fast")

    assert hosted.run("go").usage.cost == pytest.approx(price / 10)
    assert ("did not serve" in hosted.warnings) == (served == "default")


@pytest.mark.parametrize(("name", "requests"), [("claude-sonnet-5-6", 1), ("claude-opus-4-7", 2)])
def test_a_model_without_a_fast_mode_runs_at_its_usual_speed(project, server, name, requests):
    complaint = Status(400, {"error": {"message": f"'{name}' does not support the `speed` parameter."}})
    server.script = lambda request: complaint if "speed" in request.body else "ok"
    hosted = Hosted(project, model=f"anthropic/{name}", service_tier="fast")

    assert (hosted.run("go").text, len(server.requests)) == ("ok", requests)
    assert "fast-mode" not in server.requests[-1].headers.get("anthropic-beta", "")
    assert "did not serve" in hosted.warnings


def test_a_gateway_with_a_lower_output_limit_gets_a_modest_one(project, server):
    complaint = Status(400, {"error": {"message": "max_tokens: 128000 > 32000, which is the maximum allowed"}})
    server.script = lambda request: complaint if request.body["max_tokens"] > 32_000 else "ok"

    assert Hosted(project, model="anthropic").run("go").text == "ok"


def test_the_output_limit_leaves_room_for_the_prompt(project, server):
    server.replies("ok")

    Hosted(project, model="groq/openai/gpt-oss-120b").run("word " * 55_000)

    assert 16_000 < server.requests[0].body["max_tokens"] < 131_072 - len(server.requests[0].raw) // 4


@pytest.mark.parametrize(("failure", "booked"), [([b": hello\n\n", HANG_UP], True), (Status(503), False)])
def test_a_stream_that_breaks_before_any_text_is_booked(project, server, failure, booked):
    server.replies(*[failure] * 5, "ok")

    result = Hosted(project, max_tokens=70_000).run("word " * 4000)

    assert (result.stop, result.usage.input_tokens > 10_000) == (("limit", True) if booked else ("end_turn", False))


def test_a_cap_that_a_reply_passed_is_mentioned(project, server):
    server.replies(["ok", ReplyEnd(usage=Usage(1000, 90_000))])
    hosted = Hosted(project, max_tokens=50_000)

    hosted.run("go")

    assert "passed --max-tokens 50000" in hosted.warnings


def test_an_argument_that_takes_any_object_says_so(project, server):
    server.replies("ok")

    Hosted(project, model="xai").run("go")

    tools = {tool["name"]: tool["parameters"] for tool in server.requests[0].body["tools"]}
    assert tools["call_tool"]["properties"]["arguments"] == {"type": "object", "additionalProperties": True}


OPENROUTER = {"id": "a/b", "context_length": 400_000, "pricing": {"prompt": "0.000003", "completion": "0.000009"}}
MISTRAL = {"id": "mistral-large-latest", "max_context_length": 262_144, "aliases": ["mistral-large-2512"]}


@pytest.mark.parametrize(
    ("name", "listed", "window", "price"),
    [
        ("openrouter/a/b", OPENROUTER, 400_000, 3),
        ("openrouter/a/b:nitro", OPENROUTER, 400_000, 3),
        ("openrouter/a/b", OPENROUTER | {"pricing": {"prompt": "-1", "completion": "-1"}}, 400_000, None),
        ("openrouter/openai/gpt-6.2-sol", None, 1_050_000, 2),
        ("mistral/mistral-large-latest", MISTRAL, 262_144, 0.5),
        ("mistral/mistral-small-latest", None, 262_144, 0.15),
    ],
)
def test_a_models_window_and_price_come_from_its_provider_or_else_its_maker(
    project, server, name, listed, window, price
):
    server.pages[f"/{name.partition('/')[0]}/v1/models"] = listed and {"data": [listed]}

    card = project.agent().models.describe(name)

    assert (card.window, card.input_price) == (window, price and pytest.approx(price))
