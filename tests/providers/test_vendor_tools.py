"""A provider's own forms of tools: free-form patches, tools that are added midway, and web search."""

import pytest

from treadle import tool
from treadle.kernel.events import UsageUpdated
from treadle.testing import call

from support.hosted import Hosted
from support.sdk import assert_valid
from support.server import Status
from support.wire import sse

pytestmark = pytest.mark.usefixtures("keys")
PATCH = '*** Begin Patch\n*** Add File: a.py\n+print("\\\\ é}")\n*** End Patch'


def free_form(text, status="completed", step=7):
    item = {"type": "custom_tool_call", "id": "ctc_1", "call_id": "c", "name": "apply_patch", "input": ""}
    pieces = (text[at : at + step] for at in range(0, len(text), step)) if step else ()
    yield sse({"type": "response.output_item.added", "output_index": 0, "item": item})
    yield from (sse({"type": "response.custom_tool_call_input.delta", "output_index": 0, "delta": p}) for p in pieces)
    done = {"type": "response.output_item.done", "output_index": 0, "item": item | {"input": text, "status": status}}
    yield sse(done, {"type": f"response.{status}"})


@pytest.mark.parametrize("step", [7, 0])
def test_gpt_writes_a_patch_as_plain_text(project, server, step):
    server.replies(free_form(PATCH, step=step), "done", "again")
    hosted = Hosted(project, model="openai")

    assert (hosted.run("go").text, project.read("a.py")) == ("done", 'print("\\\\ é}")\n')
    request = server.requests[-1]
    assert [each["type"] for each in request.body["tools"] if each["name"] == "apply_patch"] == ["custom"]
    assert (request.messages[-2]["input"], request.messages[-1]["type"]) == (PATCH, "custom_tool_call_output")
    assert_valid(request.path, request.body)
    hosted.thread.configure(model="anthropic")
    assert (hosted.run("go").text, server.refused) == ("again", [])


def test_a_patch_that_was_cut_off_does_not_run(project, server):
    server.replies(free_form(PATCH, "incomplete"), "done")

    Hosted(project, model="openai").run("go")

    assert (server.results[0].startswith("Not run"), server.refused) == (True, [])


def test_a_gateway_without_free_form_tools_gets_a_function(project, server):
    complaint = Status(400, {"error": {"message": "Invalid value: 'custom'. Supported values are: 'function'."}})
    server.script = lambda request: complaint if '"custom"' in request.text else "ok"

    assert Hosted(project, model="openai").run("go").text == "ok"
    assert "apply_patch" in [each["name"] for each in server.requests[-1].body["tools"]]


@tool(deferred=True)
def weather(city: str) -> str:
    """Tell the weather."""
    return f"rain in {city}"


@pytest.mark.parametrize(
    ("name", "added"),
    [("anthropic", True), ("openai", True), ("anthropic/claude-sonnet-4-6", False), ("xai", False), ("google", False)],
)
def test_a_found_tool_is_added_without_changing_the_prompt(project, server, name, added):
    server.replies(call("find_tools", query="weather"), call("weather", city="Oslo"), "one", "two")
    hosted = Hosted(project, model=name, tools=[weather])
    hosted.run("go")
    hosted.resume()

    assert (hosted.run("again").text, server.results[-1], server.refused) == ("two", "rain in Oslo", [])
    first, second, *_, last = server.requests
    assert (last.body["tools"], last.messages[: len(second.messages)]) == (first.body["tools"], second.messages)
    assert (second.messages[-1].get("role") in ("system", "developer")) == added
    assert_valid(last.path, last.body)


def test_a_server_that_cannot_add_tools_still_has_call_tool(project, server):
    complaint = Status(400, {"error": {"message": "Invalid value: 'additional_tools'."}})
    server.replies(call("find_tools", query="weather"), complaint, "done")

    assert Hosted(project, model="openai", tools=[weather]).run("go").text == "done"
    assert ("additional_tools" in server.requests[-1].text, "Tell the weather" in server.results[0]) == (False, True)


PAGE = {"title": "Page", "url": "https://example.com/a"}
SEARCHES = {
    "anthropic": [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "server_tool_use", "name": "web_search"}},
        {"type": "content_block_delta", "index": 0, "delta": {"partial_json": '{"query": "q"}'}},
        {"type": "content_block_start", "content_block": {"type": "web_search_tool_result", "content": [PAGE]}},
        {"type": "content_block_start", "content_block": {"type": "text", "text": "Found."}},
        {
            "type": "message_delta",
            "delta": {},
            "usage": {"input_tokens": 1, "server_tool_use": {"web_search_requests": 1}},
        },
        {"type": "message_stop"},
    ],
    "openai": [
        {"type": "response.output_item.done", "item": {"type": "web_search_call"}},
        {
            "type": "response.output_item.done",
            "item": {"type": "message", "content": [{"text": "Found.", "annotations": [PAGE]}]},
        },
        {"type": "response.completed", "response": {"usage": {"input_tokens": 1}}},
    ],
    "google": [
        {"candidates": [{"content": {"parts": [{"text": "Found."}]}, "finishReason": "STOP"}]},
        {"candidates": [{"groundingMetadata": {"groundingChunks": [{"web": {"title": "Page", "uri": PAGE["url"]}}]}}]},
        {"candidates": [{"groundingMetadata": {"webSearchQueries": ["q"]}}], "usageMetadata": {"promptTokenCount": 1}},
    ],
}


@pytest.mark.parametrize("name", SEARCHES)
def test_with_no_service_the_provider_searches_and_its_fee_is_counted(project, server, name):
    server.replies(call("web_search", query="q"), sse(*SEARCHES[name]), "done")
    hosted = Hosted(project, model=name)

    hosted.run("a private prompt")

    search = server.requests[1]
    assert server.results == ["Found.\n\nSources:\nhttps://example.com/a Page"]
    assert (len(search.body["tools"]), "private" in search.text) == (1, False)
    assert_valid(search.path, search.body)
    (spent,) = (event.usage for event in hosted.seen(UsageUpdated) if event.usage.input_tokens == 1)
    assert 0.01 <= spent.cost < 0.015
