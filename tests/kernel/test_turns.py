import threading
from typing import Annotated

import pytest

from treadle import ConfigError, Image, ReplyEnd, SteerRefused, ToolError, tool
from treadle.errors import ProviderError
from treadle.events import Reasoning, ToolCall
from treadle.extend import ArgumentsDelta, Turn
from treadle.testing import ScriptedModel, call

from support.gate import Gate


@tool
def ticket(number: Annotated[int, "Its number"], verbose: bool = False) -> str:
    """Fetch a ticket."""
    return f"ticket {number}"


def test_a_turn_runs_tools_until_the_model_answers(project, model):
    model.replies(["Looking.", call("ticket", number=12)], "Fixed.")

    events = list(project.agent(tools=[ticket]).thread().stream("Fix ticket 12"))

    types = [event.type for event in events]
    assert types[:2] == ["thread_started", "turn_started"]
    assert types.index("tool_started") < types.index("tool_finished") < types.index("turn_finished") == len(types) - 1
    assert (events[-1].stop, events[-1].text, events[-1].usage.output_tokens) == ("end_turn", "Fixed.", 20)
    assert [result.output for result in model.results] == ["ticket 12"]


def test_a_signature_gives_the_schema():
    assert ticket.spec.description == "Fetch a ticket."
    assert ticket.spec.schema == {
        "type": "object",
        "properties": {"number": {"type": "integer", "description": "Its number"}, "verbose": {"type": "boolean"}},
        "required": ["number"],
    }


@pytest.mark.parametrize(
    ("wrong", "advice"),
    [
        (call("tickets", number=1), "no tool `tickets` here. Use one of: skill, shell"),
        (call("ticket", number="twelve"), "ticket(number: integer, verbose?: boolean)"),
        (call("ticket"), "missing required field `number`"),
        (call("ticket", number=1, colour="red"), "unknown field `colour`"),
        (ToolCall("1", "ticket", '{"number": 1'), "valid JSON"),
        (ToolCall("1", "ticket", "[1]"), "one JSON object"),
        (ToolCall("1", "", "{}"), "no tool"),
    ],
)
def test_a_bad_call_goes_back_to_the_model_with_advice(project, model, wrong, advice):
    result = project.call(wrong, thread=project.agent(tools=[ticket]).thread())

    assert (result.status, result.ran) == ("error", False)
    assert advice in result.output
    [kept] = model.requests[-1].messages[-2].calls
    assert kept.name
    assert kept.arguments.endswith("}")


@pytest.mark.parametrize("failure", [ValueError("no such ticket"), SystemExit("no such ticket")])
def test_a_tool_that_raises_ran_and_failed(project, failure):
    @tool
    def broken():
        raise failure

    result = project.call(call("broken"), thread=project.agent(tools=[broken]).thread())

    assert (result.status, result.ran) == ("error", True)
    assert "no such ticket" in result.output


def test_a_tool_may_be_async_and_return_any_json_or_an_image(project, model):
    @tool
    async def lookup(key: str):
        return {key: [1, 2]}

    @tool
    def picture():
        return Image("image/png", b"bytes")

    @tool
    def file_name():
        return b"caf\xe9".decode(errors="surrogateescape")

    thread = project.agent(tools=[lookup, picture, file_name]).thread()
    project.call(call("lookup", key="a"), call("picture"), call("file_name"), thread=thread)

    assert model.results[0].output == '{"a":[1,2]}'
    assert model.results[1].images == (Image("image/png", b"bytes"),)
    assert model.results[2].output == "caf?"


def test_missing_and_repeated_call_ids_are_replaced(project, model):
    calls = [ToolCall(id, "ticket", '{"number": 1}') for id in ("", "same", "same")]
    thread = project.agent(tools=[ticket]).thread()

    project.call(*calls, thread=thread)
    project.call(*calls, thread=thread)

    ids = [each.id for message in model.requests[-1].messages for each in message.calls]
    assert all(ids)
    assert len(set(ids)) == 6
    assert [result.call_id for result in model.results] == ids


def test_a_call_starts_while_the_reply_is_still_streaming(project, model):
    gate = Gate()
    gate.release.set()
    model.replies([call("gate"), gate.entered, "and more text"], "done")

    assert project.agent(tools=[gate.tool]).thread().run("go").text == "done"
    assert model.requests[-1].messages[-2].text == "and more text"


def test_reads_run_together_and_a_write_keeps_its_place(project, model):
    both, log = threading.Barrier(2, timeout=30), []

    @tool(read_only=True)
    def look(name: str):
        both.wait()
        log.append(name)
        return name

    @tool
    def change():
        log.append("change")

    first, second = [call("look", name="before")] * 2, [call("look", name="after")] * 2
    project.call(*first, call("change"), *second, thread=project.agent(tools=[look, change]).thread())

    assert log == ["before", "before", "change", "after", "after"]
    assert [result.output for result in model.results] == ["before", "before", "Done.", "after", "after"]


def test_without_parallel_tools_reads_wait_too(project, model):
    first, second, streamed = Gate("first", read_only=True), Gate("second", read_only=True), threading.Event()
    model.replies([call("first"), call("second")], "done")
    thread = project.agent(tools=[first.tool, second.tool], parallel_tools=False).thread()
    thread.listen(lambda event: event.type == "status_changed" and event.status == "running_tools" and streamed.set())

    turn = thread.send("go")
    streamed.wait()
    first.entered.wait()
    thread.cancel()
    turn.wait()

    assert [result.ran for message in thread.state.messages for result in message.results] == [True, False]


def test_a_tool_that_opts_in_can_fail_on_partial_arguments(project, model):
    def preview(call):
        if call.arguments.get("name") == "bad":
            raise ToolError("That name is bad.")

    @tool(preview=preview)
    def save(name: str, content: str):
        raise AssertionError("it must not run")

    never = threading.Event()
    model.replies([ArgumentsDelta("1", "save", '{"name": "bad", "content": "lo'), never], "sorry")

    events = list(project.agent(tools=[save]).thread().stream("go"))

    assert [e.arguments for e in events if e.type == "tool_drafted"] == [{"name": "bad", "content": "lo"}]
    assert [(result.output, result.ran) for result in model.results] == [("That name is bad.", False)]


def test_a_reply_of_endless_calls_is_cut_off_and_the_model_is_told(project, model, monkeypatch):
    monkeypatch.setattr("treadle.kernel.step.MAX_CALLS", 3)
    model.replies((call("ticket", number=number) for number in range(100)), "done")

    assert project.agent(tools=[ticket]).thread().run("go").text == "done"
    assert [result.ran for result in model.results] == [True, True, True, False]
    assert "3 calls" in model.results[-1].output


def test_when_the_system_has_no_worker_to_spare_the_turn_fails_and_the_next_one_works(project, model, monkeypatch):
    def start(worker, really=threading.Thread.start):
        if worker.name.startswith("tool "):
            raise RuntimeError("can't start new thread")
        really(worker)

    model.replies([call("ticket", number=1), call("ticket", number=2)], "done")
    thread = project.agent(tools=[ticket]).thread()

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start)
        assert "limit on processes" in thread.run("go").error

    assert thread.run().text == "done"
    assert [result.ran for result in model.results] == [False, False]


def test_a_started_call_is_kept_when_its_stream_then_fails(project, model):
    model.replies(["One moment.", call("ticket", number=1), ProviderError("broken")], "done")
    thread = project.agent(tools=[ticket]).thread()

    failed = thread.run("go")
    continued = thread.run()

    assert (failed.stop, failed.error, continued.text) == ("error", "broken", "done")
    assert [message.role for message in model.requests[-1].messages] == ["user", "assistant", "tool"]


def test_there_is_nothing_to_continue_after_a_finished_turn(project, model):
    model.replies("done")
    project.thread.run("go")

    with pytest.raises(ConfigError, match="no interrupted turn"):
        project.thread.run(" ")


def test_a_cut_reply_is_the_turns_stop(project, model):
    model.replies(["half", ReplyEnd("max_tokens")])

    assert project.thread.run("go").stop == "max_tokens"


def test_steering_reaches_the_next_step(project, model):
    gate = Gate()
    model.replies(call("gate"), "done")
    thread = project.agent(tools=[gate.tool]).thread()
    turn = thread.send("go")
    gate.entered.wait()

    thread.steer("use tabs", turn_id=turn.id)
    gate.release.set()
    turn.wait()

    assert [(m.role, m.text) for m in model.requests[-1].messages[-2:]] == [("tool", ""), ("user", "use tabs")]


def test_steering_during_the_final_answer_adds_a_step(project, model):
    model.replies(lambda _: project.thread.steer("one more thing") or "done", "and that too")

    assert project.thread.run("go").text == "and that too"


def test_each_refusal_to_steer_has_its_own_reason(project, model):
    thread, hold = project.thread, threading.Event()

    def refusal(text, **options):
        with pytest.raises(SteerRefused) as refused:
            thread.steer(text, **options)
        return refused.value.reason

    assert refusal("hello") == "idle"
    model.replies(["So", hold, "done"], "done")
    events = thread.events()
    turn = thread.send("go")
    assert refusal(" ") == "empty"
    assert refusal("hello", turn_id="another") == "other_turn"
    while not model.requests:
        next(events)
    for _ in range(100):
        thread.steer("more")
    assert refusal("too much") == "full"
    events.close()
    hold.set()
    turn.wait()
    thread._context.engine.submit(
        Turn(thread._context.engine, kind="compaction", work=lambda turn: turn.cancel.sleep(60))
    )
    assert refusal("hello") == "not_steerable"


def test_an_interrupting_message_ends_the_turn_at_the_next_boundary(project, model):
    gate = Gate()
    model.replies(call("gate"), "second answer")
    thread = project.agent(tools=[gate.tool]).thread()
    first = thread.send("first")
    gate.entered.wait()

    second = thread.send("second", interrupt=True)
    gate.release.set()

    assert (first.wait().stop, second.wait().text) == ("end_turn", "second answer")
    assert [result.status for result in model.results] == ["success"]


def test_a_new_model_and_tools_take_effect_at_the_next_step(project):
    gate, signed = Gate(), Reasoning("hmm", {"signature": "A"})
    a, b = ScriptedModel([signed, "Checking.", call("gate")], "from a"), ScriptedModel("from b")
    thread = project.agent(model="a/m", custom_providers={"a": a, "b": b}, tools=[gate.tool]).thread()
    turn = thread.send("go")
    gate.entered.wait()

    thread.configure(model="b/m", tools=[ticket])
    assert thread.settings.model == "a/m"
    gate.release.set()

    assert turn.wait().text == "from b"
    assert b.requests[0].tools[-1].name == "ticket"
    assert [type(item).__name__ for item in b.requests[0].messages[1].items] == ["Text", "ToolCall"]
    thread.configure(model="a/m")
    assert thread.run("back").text == "from a"
    assert [result.output for result in a.results] == ["gate"]


def test_the_prompt_only_grows_across_steps_and_resumes(project, model):
    model.replies([Reasoning("hmm", {"signature": "A"}), call("ticket", number=1)], "one", "two")
    with project.agent(tools=[ticket]) as agent:
        agent.thread().run("first")

    project.agent(tools=[ticket]).resume().run("second")

    for before, after in zip(model.requests, model.requests[1:], strict=False):
        assert (after.system, after.tools) == (before.system, before.tools)
        assert after.messages[: len(before.messages)] == before.messages
    assert model.requests[-1].messages[1].items[0].native == {"signature": "A"}


def test_a_listener_that_fails_does_not_stop_the_thread(project, model, caplog):
    model.replies("done")
    project.thread.listen(lambda event: 1 / 0)

    assert project.thread.run("go").text == "done"
    assert "ZeroDivisionError" in caplog.text


def test_the_workers_of_a_turns_calls_end_with_it(project, model):
    workers = []

    @tool
    def note_worker(step: int) -> str:
        """Say nothing."""
        workers.append(threading.current_thread())
        return ""

    model.replies(*(call("note_worker", step=step) for step in range(20)), "done")
    project.agent(tools=[note_worker]).thread().run("go")

    for worker in workers:
        worker.join(30)
    assert len(workers) == 20 and not any(worker.is_alive() for worker in workers)
