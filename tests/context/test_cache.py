"""The provider's prompt cache: keeping it warm, compacting when it is cold, and saying why it was missed."""

import json
import queue
import threading
import time

import pytest

from treadle import CancelToken, Compaction, ReplyEnd, tool
from treadle.context.cache_policy import CachePolicy
from treadle.events import Usage
from treadle.kernel.provider import Model
from treadle.models.catalogue import Rate
from treadle.testing import call

from support.server import Status

PRICES = {"input_price": 10, "output_price": 50, "cached_price": 1, "cache_write_price": 12.5}
RATE = Rate(10, 50, 1, 12.5)
CLAUDE = Model("anthropic/claude", None, 1_000_000, cache_seconds=300, long_cache_seconds=3600)


@pytest.fixture
def clock(monkeypatch):
    """Moves the wall clock on. A refresh that is not yet due waits until `due` lets it go."""

    class Clock:
        skipped, waits = 0, queue.Queue()

        def due(self):
            seconds, wake, token = self.waits.get(timeout=30)
            if token.cancelled:
                return self.due()
            self.skipped += seconds
            return wake.set()

        def sleep(self, token, seconds):
            self.waits.put((seconds, wake := threading.Event(), token))
            token.wait(wake)

    clock, real = Clock(), time.time
    monkeypatch.setattr(time, "time", lambda: real() + clock.skipped)
    monkeypatch.setattr(CancelToken, "sleep", lambda token, seconds: clock.sleep(token, seconds))
    return clock


def open_thread(project, **options):
    facts = {"context_window": 1_000_000, "cache_seconds": 300, **PRICES}
    return project.agent(providers={"scripted": {"models": {"model": facts}}}, checkpoints=False, **options).thread()


def said(text, size, cached=0):
    return [text, ReplyEnd(usage=Usage(size, 10, cached, size - cached))]


def warming_ends():
    for worker in threading.enumerate():
        if worker.name == "cache":
            worker.join(30)


def purposes(model):
    return [request.purpose for request in model.requests]


def test_a_long_call_keeps_the_cache_warm_with_the_same_prompt_and_it_is_paid_for(project, model, clock):
    refreshed = threading.Event()

    @tool(read_only=True)
    def build():
        clock.due()
        assert refreshed.wait(30)

    thread = open_thread(project, tools=[build])
    thread.listen(lambda event: event.type == "usage_updated" and event.usage.cached_tokens and refreshed.set())
    model.replies(said(call("build"), 50_000), said("x", 50_000, 50_000), said("done", 50_100, 50_000))

    result = thread.run("go")

    step, refresh, _ = model.requests
    assert (refresh.purpose, refresh.max_output) == ("warming", 16)
    assert (refresh.system, refresh.tools, list(refresh.messages)) == (step.system, step.tools, list(step.messages))
    assert result.usage.input_tokens == 150_100 and result.text == "done"


@pytest.mark.parametrize(
    ("options", "hit", "refreshes"),
    [({}, 50_000, 2), ({"keep_warm_seconds": 300}, 50_000, 1), ({}, 0, 1), ({"max_tokens": 90_000}, 50_000, 0)],
)
def test_between_turns_warming_ends_with_its_worth_its_bound_a_miss_or_the_budget(
    project, model, clock, options, hit, refreshes
):
    model.replies(said("done", 50_000), *[said("x", 50_000, hit)] * 9)
    open_thread(project, **options).run("go")

    for _ in range(refreshes + bool(hit)):
        clock.due()
    warming_ends()

    assert purposes(model) == ["step", *["warming"] * refreshes]


def test_warming_can_be_turned_off(project, model, clock):
    earlier = threading.enumerate()
    model.replies(said("done", 50_000))
    open_thread(project, keep_warm_seconds=0).run("go")
    assert "cache" not in [worker.name for worker in threading.enumerate() if worker not in earlier]


def grown(project, model, words, **options):
    """A thread of two long turns."""
    thread = open_thread(project, **options)
    for turn in (1, 2):
        model.replies(said("done", words * turn * 5 // 4, (turn - 1) * words * 5 // 4))
        thread.run("word " * words)
    return thread


@pytest.mark.parametrize(
    ("words", "pause", "compacts"), [(60_000, 0, False), (60_000, 400, True), (40_000, 400, False)]
)
def test_a_cold_history_is_summarised_early_but_not_a_small_one(project, model, clock, words, pause, compacts):
    thread = grown(project, model, words, keep_warm_seconds=0)
    clock.skipped += pause
    model.replies(*["summary"] * compacts, "done")

    thread.run("more")

    assert purposes(model)[2:] == [*["summary"] * compacts, "step"]


def test_a_summary_is_written_while_the_cache_is_warm_and_used_after_the_pause(project, model, clock):
    thread = grown(project, model, 60_000)
    model.replies("Written ahead.", "done")
    clock.due()
    clock.due()
    warming_ends()
    assert not thread.feature(Compaction).summary

    clock.skipped += 3600
    thread.run("more")

    assert purposes(model)[2:] == ["warming", "step"] and "Written ahead." in model.requests[-1].messages[0].text


def test_a_summary_reuses_the_cached_prefix_and_falls_back_if_the_model_calls_a_tool(project, model):
    thread = grown(project, model, 4_000, effort="high")
    model.replies(call("shell", command="touch made"), "A summary.")

    thread.feature(Compaction).compact().wait()

    step, cached, plain = model.requests[1:]
    assert (cached.system, cached.tools, cached.effort) == (step.system, step.tools, "high")
    assert list(cached.messages[: len(step.messages)]) == list(step.messages)
    assert not plain.tools and "A summary." in thread.feature(Compaction).summary and project.files() == {}


def test_a_change_of_mode_keeps_the_prefix_and_still_holds(project, model):
    thread = open_thread(project, profile="plan")
    assert "read-only" in project.call(call("write", path="f", content=""), thread=thread).output

    thread.configure(profile="default")
    project.call(call("write", path="g", content=""), thread=thread)

    first, last = model.requests[0], model.requests[-1]
    assert (first.system, first.tools) == (last.system, last.tools) and list(project.files()) == ["g"]
    assert "# Mode\nThis was removed" in "".join(message.text for message in last.messages)


def test_usage_names_each_miss_with_its_cause_and_cost(project, model, clock):
    thread = open_thread(project, keep_warm_seconds=0)
    model.replies(said("a", 10_000), said("b", 20_000, 10_000), said("c", 30_000), said("d", 40_000))
    thread.run("go")
    thread.run("a hit")
    thread.configure(personality="concise")
    thread.run("a new prompt")
    clock.skipped += 400
    thread.run("after a pause")

    misses = json.loads(project.treadle("usage", "--json").stdout)["misses"]

    named = [(miss["cause"], miss["tokens"], miss["cost"]) for miss in misses]
    assert named == [("instructions changed", 20_000, 0.23), ("expired", 30_000, 0.345)]
    assert "$0.3450" in project.treadle("usage").stdout


@pytest.mark.parametrize(
    ("name", "options"),
    [("openai/gpt-5.5", {}), ("scripted/model", {}), ("scripted/model", {"working_window": 500_000})],
)
def test_the_working_window_ends_where_the_price_rises(project, monkeypatch, name, options):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    thread = open_thread(project, model=name, **options)
    step = min((rate.above for rate in thread.agent.models.rates(name) if rate.above), default=None)

    assert bool(step) == name.startswith("openai")
    assert thread.feature(Compaction).usage().compact_at == int(0.65 * options.get("working_window", step or 300_000))


@pytest.mark.parametrize(("pause", "long"), [(20, False), (2_000, True), (9_000, False)])
def test_the_long_lifetime_is_chosen_for_a_thread_that_keeps_pausing_within_it(pause, long):
    policy = CachePolicy(CLAUDE, RATE, 1800)
    for step in range(6):
        policy.stepped(step * pause, 50_000 + step * 1_000, 49_000 + step * 1_000 if step else 0)
    assert policy.long == long


def test_anthropic_is_asked_for_the_long_lifetime_and_it_is_priced(project, bare_server, clock, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-key")
    thread = project.agent(model="anthropic/claude-sonnet-4-6", keep_warm_seconds=1).thread()
    bare_server.script = lambda _: said("done", 100_000)
    costs = []
    for _ in range(5):
        costs.append(thread.run("go").usage.cost)
        clock.skipped += 2_000

    first, last = (bare_server.requests[at].body for at in (0, -1))
    assert "ttl" not in first["cache_control"]
    assert last["cache_control"] == last["system"][0]["cache_control"] == {"type": "ephemeral", "ttl": "1h"}
    assert costs[-1] / costs[0] == pytest.approx(2 / 1.25, rel=0.01)


@pytest.mark.parametrize(
    ("name", "field"), [("anthropic/claude-opus-4-8", "output_config"), ("openai/gpt-6", "reasoning")]
)
def test_a_change_of_effort_keeps_the_prefix_unless_the_provider_refuses(
    project, bare_server, monkeypatch, name, field
):
    monkeypatch.setenv(f"{name.partition('/')[0].upper()}_API_KEY", "made-up-key")
    thread = project.agent(model=name, effort="low", keep_warm_seconds=0).thread()
    bare_server.replies("one", "two", Status(400, {"error": "Not for this account."}), "three")

    thread.run("go")
    thread.configure(effort="high")
    assert (thread.run("harder").text, thread.run("again").text) == ("two", "three")

    first, second, _, last = bare_server.requests
    assert second.body[field] == first.body[field] and second.messages[: len(first.messages)] == first.messages
    assert second.messages[-2][field] == {"effort": "high"}
    assert ("output-config" in second.headers.get("anthropic-beta", "")) == (field == "output_config")
    assert last.body[field]["effort"] == "high" and not any(field in item for item in last.messages)
