"""Where one vendor differs from the rest. The complaints are in each vendor's own words."""

import threading

import pytest

from treadle.base.config.settings import ProviderSettings
from treadle.kernel.messages import Usage
from treadle.kernel.provider import ReplyEnd
from treadle.models.catalogue import current_models
from treadle.models.endpoint import PRESETS, Endpoint
from treadle.testing import call

from support.hosted import Hosted
from support.server import Status
from support.wire import Anthropic, Chat, Ollama, Responses, sse

pytestmark = pytest.mark.usefixtures("keys")
UNSUPPORTED = "Unsupported value: '{}' is not supported with the 'gpt-5.5' model. Supported values are: 'low', 'high'."


def complaint(message):
    return Status(400, {"error": {"message": message, "type": "invalid_request_error"}})


def effort_in(body):
    level = body.get("generationConfig", {}).get("thinkingConfig", {}).get("thinkingLevel", "").lower()
    return level or body.get("reasoning_effort") or body.get("reasoning", {}).get("effort")


@pytest.mark.parametrize(
    ("name", "wanted", "accepted", "message"),
    [
        ("openai/gpt-5.5", "max", "xhigh", UNSUPPORTED),
        ("openai/gpt-5.5", "none", "low", UNSUPPORTED),
        ("groq/openai/gpt-oss-120b", "none", "low", "`reasoning_effort` must be one of `low`, `medium`, or `high`"),
        ("mistral/mistral-medium-3-5", "low", "high", "reasoning_effort {} is not supported for this model"),
        ("google/gemma-4-31b-it", "low", "high", "Thinking level is not supported for this model."),
        ("openrouter/a/b", "none", "minimal", "Reasoning is mandatory for this endpoint and cannot be disabled."),
        ("xai/grok-4.20", "high", None, "Model grok-4.20 does not support parameter reasoningEffort."),
    ],
)
def test_a_model_gets_the_nearest_effort_that_it_accepts(project, server, name, wanted, accepted, message):
    server.script = lambda r: "ok" if (level := effort_in(r.body)) == accepted else complaint(message.format(level))
    hosted = Hosted(project, model=name, effort=wanted)

    assert hosted.run("go").text == "ok"
    tries = len(server.requests)
    assert hosted.run("again").text == "ok"
    assert len(server.requests) == tries + 1


@pytest.mark.parametrize(
    ("name", "field", "message"),
    [
        ("openai", '"summary"', "Your organization must be verified to generate reasoning summaries."),
        ("openai", '"summary"', "Unsupported parameter: 'reasoning.summary' is not supported with the 'x' model."),
        ("anthropic", "eager_input_streaming", "tools.0.custom.eager_input_streaming: Extra inputs are not permitted"),
        ("test/m", "stream_options", "Unknown parameter: 'stream_options'."),
        ("xai", "prompt_cache_key", "Unknown parameter: 'prompt_cache_key'."),
    ],
)
def test_an_extra_that_a_server_rejects_is_left_out_from_then_on(project, server, name, field, message):
    server.script = lambda request: complaint(message) if field in request.text else "ok"
    hosted = Hosted(project, model=name)

    assert (hosted.run("go").text, hosted.run("again").text) == ("ok", "ok")
    assert [field in request.text for request in server.requests] == [True, False, False]


def test_a_complaint_that_no_change_answers_is_reported(project, server):
    server.script = lambda _: complaint("No effort will do, and neither will stream_options")

    assert "No effort will do" in Hosted(project, effort="low").run("go").error
    assert len({request.raw for request in server.requests}) == len(server.requests) <= 8


def test_what_was_left_out_in_vain_is_sent_again(project, server):
    server.script = lambda request: complaint(f"Bad input: {sorted(request.body)}")
    hosted = Hosted(project, effort="low")
    assert hosted.run("go").stop == "error"

    server.replies("ok")
    hosted.run("again")

    body = server.requests[-1].body
    assert (body.get("reasoning_effort"), "stream_options" in body) == ("low", True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("groq/qwen", {"content": "So.", "reasoning": "hm"}),
        ("mistral/magistral", {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]}),
    ],
)
def test_reasoning_that_came_as_text_goes_back_in_a_field_that_the_vendor_knows(project, server, name, expected):
    server.replies(["<think>hm</think>", expected["content"] if "groq" in name else "", call("mark", label="a")], "ok")

    Hosted(project, model=name).run("go")

    reply = server.requests[1].messages[2]
    assert {key: value for key, value in reply.items() if key not in ("role", "tool_calls")} == expected


def test_mistral_gets_the_signature_of_its_reasoning_back(project, server):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
    pieces = [Chat.delta(content=[thinking]), Chat.delta(content=[thinking | {"thinking": [], "signature": "s"}])]
    server.replies([*pieces, call("mark", label="a"), ReplyEnd()], "done")

    Hosted(project, model="mistral").run("go")

    assert server.requests[1].messages[2]["content"] == [thinking | {"signature": "s"}]


@pytest.mark.parametrize(
    ("name", "field"), [("xai", "prompt_cache_key"), ("mistral", "prompt_cache_key"), ("openrouter", "session_id")]
)
def test_a_thread_is_routed_to_the_server_that_holds_its_cache(project, server, name, field):
    server.replies("ok")
    hosted = Hosted(project, model=name)

    hosted.run("go")

    assert server.requests[0].body[field] == hosted.thread.id


@pytest.mark.parametrize(
    ("api", "begun"),
    [
        ("anthropic", {"type": "content_block_start", "index": 9, "content_block": {"type": "tool_use", "name": "x"}}),
        ("responses", {"type": "response.output_item.added", "output_index": 9, "item": {"type": "reasoning"}}),
    ],
)
def test_silent_work_within_a_reply_may_take_longer_than_the_idle_timeout(project, server, api, begun):
    server.configure(api=api)
    wire = {"anthropic": Anthropic, "responses": Responses}[api]()
    server.replies([wire.text("Writing.") + sse(begun), threading.Event()])

    assert "Timed out after 0.1 s" in Hosted(project, idle_timeout=0.02, max_retries=0).run("go").error


def test_ollama_reports_what_it_had_cached(project, server):
    server.configure(api="ollama")
    server.replies(["ok", Ollama.line(done=True, prompt_eval_count=9000, prompt_eval_cached_count=8000, eval_count=2)])

    assert Hosted(project).run("go").usage == Usage(9000, 2, 8000)


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("box", "http://box:11434"),
        ("box:99", "http://box:99"),
        (":99", "http://127.0.0.1:99"),
        ("box/ollama/", "http://box:11434/ollama"),
        ("box:99/ollama", "http://box:99/ollama"),
        ("[::1]", "http://[::1]:11434"),
        ("https://box", "https://box"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(monkeypatch, host, url):
    monkeypatch.delenv("TREADLE_OLLAMA_URL")
    monkeypatch.setenv("OLLAMA_HOST", host)

    assert Endpoint.named("ollama", ProviderSettings()).preset.url == url


def test_every_default_model_has_a_window_and_a_price_in_the_catalogue():
    for preset in PRESETS.values():
        assert preset.account or not preset.catalogue or preset.default_model in current_models(preset.catalogue)


def test_only_models_that_a_key_can_chat_with_are_listed(project):
    listed = project.agent().models.usable(every=True)

    assert "google/gemini-4-argon" in listed
    assert [name for name in listed if name.startswith(("google/claude", "groq/canopy")) or "-live" in name] == []
