import random
import re
import threading
from itertools import product

import pytest

from treadle import CancelToken, ConfigError, ReplyEnd, tool
from treadle.context.compaction import Compaction
from treadle.errors import ProviderError
from treadle.events import Compacted, Usage
from treadle.integrations.hooks.feature import HookResult
from treadle.journal.file import read_state
from treadle.testing import call

from support.server import Server


@tool(read_only=True)
def emit(marker: str, size: int) -> str:
    """Print a marker, and some padding."""
    return f"{marker} {'lorem ' * (size // 6)} end-of-{marker}"


class CommandContext:
    """A strict model over HTTP that works through `steps`, and answers summary requests whenever they come."""

    def __init__(self, project, server):
        self.project, self.server = project, server
        self.steps, self.events = [], []
        self.summary = "Work was done."
        server.script = lambda request: self.summary if is_summary(request) else self.steps.pop(0)

    def open(self, window, resume=None, **options):
        self.server.configure(window=window)
        self.agent = self.project.agent(model="test/m", tools=[emit], **{"checkpoints": False} | options)
        self.thread = self.agent.resume(resume) if resume else self.agent.thread()
        self.thread.listen(self.events.append)
        self.compaction = self.thread.feature(Compaction)

    def reopen(self, window):
        self.thread.close()
        self.open(window, self.thread.id)

    def run(self, prompt, *steps):
        self.steps = [*steps, "done"]
        result = self.thread.run(prompt)
        assert (result.stop, result.error, self.steps) == ("end_turn", "", [])

    def compact(self, focus=""):
        return self.compaction.compact(focus).result.wait(CancelToken())

    @property
    def compactions(self):
        return [event for event in self.events if isinstance(event, Compacted)]

    @property
    def warnings(self):
        return "\n".join(event.message for event in self.events if event.type == "warning")

    @property
    def summarised(self):
        return "\n".join(request.text for request in self.server.requests if is_summary(request))

    @property
    def last(self):
        return self.server.requests[-1].text


def is_summary(request):
    return "<transcript>" in request.text


def talk(marker, size=1_200):
    """A step whose bulk is the model's own words, which cannot be elided."""
    return [f"{marker} {'ipsum ' * (size // 6)}", call("emit", marker=f"out-{marker}", size=10)]


@pytest.fixture
def desk(project):
    with Server() as server:
        yield CommandContext(project, server)


def test_old_tool_output_is_elided_in_one_batch_with_no_request(desk):
    desk.open(8_000)
    desk.run("go", *(call("emit", marker=f"m{n}", size=2_400) for n in range(10)))

    [compacted] = desk.compactions
    assert compacted.tokens_after < 8_000 * 0.5 < 8_000 * 0.65 <= compacted.tokens_before
    assert not desk.summarised
    assert "end-of-m0" not in desk.last
    assert "end-of-m9" in desk.last


def test_the_threshold_is_a_setting(desk):
    desk.open(8_000, compact_at=0.95)
    desk.run("go", *(call("emit", marker=f"m{n}", size=2_400) for n in range(8)))
    assert not desk.compactions


@pytest.mark.parametrize("window", range(3_000, 5_400, 300))
def test_no_cut_parts_a_call_from_its_result(desk, window):
    desk.open(window)
    batches = [
        [*talk(f"a{n}", 900), *(call("emit", marker=f"b{n}.{i}", size=90) for i in range(n % 3))] for n in range(20)
    ]
    desk.run("go", *batches)
    desk.reopen(window)
    desk.run("again")

    assert len([event for event in desk.compactions if event.summary]) >= 2
    assert desk.server.refused == []


def test_a_batch_larger_than_the_window_is_trimmed_and_the_turn_finishes(desk):
    desk.open(8_000)
    desk.run("go", [call("emit", marker=f"m{n}", size=2_900) for n in range(27)])

    assert desk.server.refused == []
    assert len(desk.server.results) == 27
    assert all(f"end-of-m{n}" in desk.summarised for n in range(27))


def test_a_switch_to_a_smaller_model_summarises_in_pieces(desk):
    desk.open(128_000)
    desk.run("first", *(talk(f"m{n}", 24_000) for n in range(10)))
    desk.reopen(8_000)
    desk.run("second")

    assert desk.server.refused == []
    assert all(f"m{n} ipsum" in desk.summarised for n in range(10))


def test_an_overflow_inside_the_stream_shrinks_the_request_though_the_window_was_misstated(desk):
    desk.open(128_000)
    desk.run("first", *(talk(f"m{n}", 24_000) for n in range(10)))
    already, usual = len(desk.server.requests), desk.server.script
    overflow = ["", ProviderError("This model's maximum context length is 8000 tokens.", "overflow")]
    desk.server.script = lambda request: overflow if len(request.raw) > 32_000 else usual(request)

    desk.run("second")

    bodies = [request.raw for request in desk.server.requests[already:]]
    assert len(set(bodies)) == len(bodies)
    assert "second" in desk.last


def test_a_prompt_that_can_never_fit_fails_clearly_and_the_thread_lives_on(desk):
    desk.open(8_000)
    assert desk.thread.run("huge " * 10_000).stop == "error"
    assert "too large for this model" in desk.warnings
    assert len(desk.server.requests) == 1

    desk.run("something short")


def test_the_request_instructions_plan_and_pins_survive_word_for_word(desk, project):
    project.write("AGENTS.md", "Root rule: tabs only.")
    project.write("api/AGENTS.md", "Api rule: no globals.")
    project.write("api/a.py", "")
    desk.open(9_000, profile="default")
    desk.run("Task A: paint the shed")
    desk.compaction.pin("Never touch vendor/")
    opening = [call("plan", steps=[{"step": "Sand the fence"}]), call("read", path="api/a.py")]

    desk.run("Task B: mend the fence", opening, *(talk(f"m{n}") for n in range(30)))

    assert len(desk.compactions) >= 2
    assert "Task A" not in desk.last
    for words in ("Task B: mend the fence", "Root rule: tabs only.", "Api rule: no globals.", "Never touch vendor/"):
        assert desk.last.count(words) == 1
    assert "[pending] Sand the fence" in desk.last


def test_a_skill_that_the_prompt_mentioned_survives_with_it(desk):
    desk.open(8_000)
    desk.run("/commit now", *(talk(f"m{n}") for n in range(16)))
    assert desk.compaction.summary
    assert "Stage by path" in desk.last


def test_what_one_compaction_spares_is_summarised_by_the_next(desk):
    desk.open(8_000)
    for n in range(30):
        desk.run(f"prompt-{n}.", talk(f"reply-{n}."))

    assert len(desk.compactions) >= 2
    seen = desk.summarised + desk.last
    assert [n for n in range(30) for kind in ("prompt", "reply", "out-reply") if f"{kind}-{n}." not in seen] == []


def test_an_empty_summary_keeps_the_history_and_is_not_asked_for_at_every_step(desk):
    desk.open(20_000, profile="minimal")
    desk.summary = " "
    desk.run("go", talk("first", 50_000), *(talk(f"m{n}", 300) for n in range(8)))

    assert "first ipsum" in desk.last
    assert "empty summary" in desk.warnings
    assert desk.summarised.count("first ipsum") == 1


def test_the_user_compacts_with_a_focus_and_sees_the_summary_and_the_window(desk):
    desk.open(32_000)
    desk.run("go", talk("m", 8_000), call("emit", marker="big", size=4_000))
    before = desk.compaction.usage()

    assert desk.compact("the parser").stop == "end_turn"

    assert "the parser" in desk.last
    assert "tools" not in desk.server.requests[-1].body
    assert "Work was done." in desk.compaction.summary
    assert (before.window, before.compact_at) == (32_000, 20_800)
    assert before.parts["replies"] > before.parts["tool output"] > before.parts["your messages"]
    assert desk.compaction.usage().tokens < before.tokens - 2_500


def test_a_separate_model_can_write_the_summary(desk):
    desk.open(32_000, summary_model="test/cheap")
    desk.run("go", talk("m"))
    desk.compact()
    assert [request.body["model"] for request in desk.server.requests] == ["m", "m", "cheap"]


def test_a_cancel_during_compaction_leaves_the_history_alone(desk):
    desk.open(32_000)
    desk.run("go", talk("m"))
    history, desk.summary = desk.thread.state.messages, ["Half a", threading.Event()]
    turn = desk.compaction.compact()
    desk.server.wait_for(3)

    desk.thread.cancel()

    assert turn.result.wait(CancelToken()).stop == "cancelled"
    assert desk.thread.state.messages == history


def test_a_hook_can_block_a_compaction_or_add_to_its_focus(desk):
    answers = [HookResult(block="not now"), HookResult(context="keep the ticket number")]
    desk.open(32_000, callbacks={"before_compaction": [lambda _: answers.pop(0)]})
    desk.run("go", talk("m"))

    assert "not now" in desk.compact().error
    assert not desk.summarised
    desk.compact()
    assert "keep the ticket number" in desk.summarised


def test_the_providers_count_starts_a_compaction_when_text_is_dense(project, model):
    model.replies(talk("a"), [*talk("b"), ReplyEnd(usage=Usage(100_000, 10))], "summary", "done")
    project.agent(tools=[emit]).thread().run("go")
    assert [request.purpose for request in model.requests] == ["step", "step", "summary", "step"]


def test_a_pin_is_appended_and_can_be_removed(project, model):
    model.replies("one", "two", "three")
    project.thread.run("first")
    compaction = project.thread.feature(Compaction)

    compaction.pin("Use port 81")
    project.thread.run("second")
    assert model.requests[1].system == model.requests[0].system
    assert sum("Use port 81" in message.text for message in model.requests[1].messages) == 1

    compaction.unpin("Use port 81")
    project.thread.run("third")
    assert "no longer applies" in model.requests[2].messages[-2].text
    with pytest.raises(ConfigError, match="Pinned notes may hold"):
        compaction.pin("x" * 60_000)


@pytest.mark.parametrize("ephemeral", [False, True])
def test_recall_finds_and_returns_what_compaction_dropped(project, model, ephemeral):
    thread = project.agent(tools=[emit]).thread(ephemeral=ephemeral)
    project.call(call("emit", marker="Zebra-7", size=3_000), thread=thread)
    model.replies("Nothing of note.")
    thread.feature(Compaction).compact().result.wait(CancelToken())

    found = project.call(call("recall", query="END-OF-zebra-7 lorem"), thread=thread).output
    [message_id] = re.findall(r"\[tool id=(\w+)]", found)

    assert project.call(call("recall", id=message_id), thread=thread).output == emit("Zebra-7", 3_000)
    assert project.call(call("recall", query="END-OF-zebra-7 lorem"), thread=thread).output == found
    assert project.call(call("recall", id="nothing"), thread=thread).status == "error"


def test_a_journal_grows_with_new_content_and_a_resume_reads_only_its_end(project, model, monkeypatch):
    monkeypatch.setattr("treadle.journal.file.sync", lambda _: None)
    small = {"scripted": {"models": {"model": {"context_window": 8_000}}}}
    thread = project.agent(providers=small, checkpoints=False).thread()
    model.replies(*[lambda request: "summary" if request.purpose == "summary" else "word " * 60] * 2_200)
    journal, sizes = thread.journal_path, []
    for _ in range(2):
        for n in range(1_000):
            thread.send(f"turn {n}").result.wait(CancelToken())
        sizes.append(journal.stat().st_size)

    assert sum(request.purpose == "summary" for request in model.requests) >= 50
    assert sizes[1] < sizes[0] * 2.05 < 2_000 * 2_000
    with journal.open("r+b") as file:
        file.write(b"?" * sizes[0])
    damage = []
    assert read_state(journal, damage.append) == thread.state
    assert damage == []


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_sizes_finishes_even_in_a_window_smaller_than_stated(desk, seed):
    chance = random.Random(seed)
    desk.open(chance.choice([8_000, 8_000, 16_000, 128_000]))
    desk.server.window = 8_000
    desk.summary = "A wordy summary. " * chance.choice([1, 2_000])

    def step():
        words = chance.choice(["word ", "字", '"\\\n']) * chance.choice([1, 300, 9_000])
        sizes = chance.choices([10, 2_500, 30_000], k=chance.choice([1, 1, 12]))
        return [words, *(call("emit", marker=chance.randbytes(4).hex(), size=size) for size in sizes)]

    for turn in range(3):
        desk.run(f"Request {turn}", *(step() for _ in range(chance.randrange(5))))
        assert f"Request {turn}" in desk.last
    assert all("maximum context length" in reason for reason in desk.server.refused)


def test_undo_and_redo_reach_every_point_on_either_side_of_compactions(project, desk):
    desk.open(8_000, checkpoints=True)
    for turn in range(3):
        writes = (call("write", path=f"{turn}.{step}", content="words " * 500) for step in range(1, 5))
        desk.run(f"task {turn}", *writes)
    assert len(desk.compactions) >= 2
    thread, files, end = desk.thread, sorted(project.files()), desk.thread.state.messages

    for turn, step in product(range(3), range(1, 5)):
        thread.undo(f"{turn + 1}.{step}")
        assert sorted(project.files()) == files[: turn * 4 + step - 1]
        texts = [message.text for message in thread.state.messages]
        assert f"task {turn}" in texts and f"task {turn + 1}" not in texts
        thread.redo()
        assert (sorted(project.files()), thread.state.messages) == (files, end)

    thread.undo("2.3")
    desk.run("go on")
    assert read_state(thread.journal_path) == thread.state
