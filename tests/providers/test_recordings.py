"""Real responses, from ../shared/recordings."""

import json
import random
from itertools import pairwise

import pytest

from treadle import CancelToken
from treadle.base.config.settings import ProviderSettings
from treadle.base.http import Response
from treadle.errors import ProviderError
from treadle.kernel.events import ReasoningDelta, TextDelta
from treadle.kernel.messages import ToolCall, note
from treadle.kernel.provider import Request, ToolSpec
from treadle.models.endpoint import Endpoint
from treadle.models.faults import classify

from support.project import SHARED, shared
from support.wire import is_object

STOPS = {
    **dict.fromkeys(("max_tokens", "length", "MAX_TOKENS", "incomplete"), "max_tokens"),
    **dict.fromkeys(("refusal", "content_filter", "SAFETY"), "refusal"),
}
FAULTS = {
    "bad-key": "auth",
    "context-overflow": "overflow",
    "quota": "quota",
    "rate-limit": "transient",
    "tool-use-failed": "malformed_call",
    "groq-error-in-stream": "malformed_call",
}


def recordings(pattern):
    root = SHARED / "recordings"
    return sorted(str(path.relative_to(root)) for path in root.glob(pattern)) or ["none"]


def fault_of(name):
    return next((fault for word, fault in FAULTS.items() if word in name), "rejected")


def tokens_of(usage):
    def total(*names):
        return sum(usage.get(name) or 0 for name in names)

    return (
        total(
            "input_tokens",
            "cache_read_input_tokens",
            "cache_creation_input_tokens",
            "prompt_tokens",
            "promptTokenCount",
        ),
        total("output_tokens", "completion_tokens", "candidatesTokenCount", "thoughtsTokenCount"),
    )


def splits(data):
    dice = random.Random(data)
    yield [data]
    yield [data[at : at + 1] for at in range(len(data))] if len(data) < 20_000 else data.splitlines(keepends=True)
    for _ in range(5):
        cuts = sorted(dice.sample(range(1, len(data)), 30))
        yield [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]


@pytest.mark.parametrize("name", recordings("*/*.sse"))
def test_a_stream_reads_the_same_however_it_is_split(project, server, monkeypatch, name):
    file = shared(f"recordings/{name}")
    expected = json.loads(file.with_suffix(".expect.json").read_text())
    server.configure(api=file.parent.name)
    server.script = lambda _: file.read_bytes()
    model = project.agent().models.resolve("test/m")
    request = Request(model, "", [note("hi")], [ToolSpec("shell", "", {})])
    whole_reads = Response.__iter__

    for pieces in splits(file.read_bytes()):
        # The network merges small writes, so the cuts are made where the body leaves the transport.
        monkeypatch.setattr(Response, "__iter__", lambda self, cut=pieces: list(whole_reads(self)) and iter(cut))
        chunks = model.provider.stream(request, CancelToken())
        if "error" in expected:
            with pytest.raises(ProviderError) as failure:
                list(chunks)
            assert failure.value.fault == fault_of(name)
            assert expected["error"]["message"].rstrip(".") in str(failure.value)
            continue
        *chunks, end = chunks
        calls = [chunk for chunk in chunks if isinstance(chunk, ToolCall)]
        assert "".join(c.text for c in chunks if isinstance(c, TextDelta)) == expected["text"]
        assert "".join(c.text for c in chunks if isinstance(c, ReasoningDelta)) == expected["reasoning"]
        assert [(c.name, json.loads(c.arguments) if is_object(c.arguments) else c.arguments or {}) for c in calls] == [
            (call["name"], call["arguments"]) for call in expected["tool_calls"]
        ]
        assert end.stop == ("refusal" if "refusal" in expected else STOPS.get(expected["stop"], "end_turn"))
        assert (end.usage.input_tokens, end.usage.output_tokens) == tokens_of(expected["usage"] or {})


@pytest.mark.parametrize("name", recordings("*/*.error.json"))
def test_an_error_is_classified(name):
    recorded = json.loads(shared(f"recordings/{name}").read_text())
    endpoint = Endpoint.named("openai", ProviderSettings())

    error = classify(endpoint, recorded["status"], json.dumps(recorded["body"]).encode(), {})

    assert error.fault == fault_of(name)
    assert '"message"' not in str(error)


def test_a_prompt_above_a_whole_minutes_allowance_is_an_overflow():
    body = json.dumps(json.loads(shared("recordings/gemini/rate-limit.error.json").read_text())["body"]).encode()
    endpoint = Endpoint.named("google", ProviderSettings())

    assert classify(endpoint, 429, body, {}, sent=40_000).retry_after == 48
    assert classify(endpoint, 429, body, {}, sent=8_000_000).fault == "overflow"
