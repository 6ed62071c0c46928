import asyncio
import itertools
import threading

import pytest

from treadle import Answer, ApprovalRequested, AsyncAgent, Call, CancelToken, tool
from treadle.errors import ThreadBusy
from treadle.events import PendingAnswer
from treadle.kernel.bus import BACKLOG, MAX_MERGED_CHARACTERS
from treadle.kernel.cancel import WorkClock
from treadle.testing import ScriptedModel, call

from support.gate import Gate


def test_a_cancel_leaves_every_call_with_a_result(project, model):
    quick, slow, queued = Gate("quick"), Gate("slow"), Gate("queued")
    quick.release.set()
    streamed = threading.Event()

    def three_calls(_):
        yield from (call("quick"), call("slow"), call("queued"))
        streamed.set()

    model.replies(three_calls, "hello")
    thread = project.agent(tools=[quick.tool, slow.tool, queued.tool]).thread()
    turn = thread.send("go")
    streamed.wait()
    slow.entered.wait()

    thread.cancel()

    assert turn.wait().stop == "cancelled"
    assert (thread.status, len(model.requests), queued.entered.is_set()) == ("idle", 1, False)
    assert thread.run("hi").text == "hello"
    assert [(r.status, r.ran) for r in model.results] == [("success", True), ("cancelled", True), ("cancelled", False)]


def test_a_cancel_keeps_the_text_so_far_and_the_turn_can_go_on(project, model):
    model.replies(["Half of", threading.Event()], "the answer")

    for event in project.thread.stream("go"):
        if event.type == "text_delta":
            project.thread.cancel()

    assert (event.stop, event.text) == ("cancelled", "Half of")
    assert project.thread.run().text == "the answer"
    assert [message.role for message in model.requests[-1].messages] == ["user", "assistant", "user"]


def test_a_cancel_drops_queued_turns_but_keeps_steering(project, model):
    gate = Gate()
    model.replies(call("gate"))
    thread = project.agent(tools=[gate.tool]).thread()
    turns = [thread.send("first"), thread.send("second")]
    gate.entered.wait()
    thread.steer("remember this")

    thread.cancel()

    assert [turn.wait().stop for turn in turns] == ["cancelled", "cancelled"]
    assert [m.text for m in thread.state.messages if m.role == "user"] == ["first", "remember this"]


def test_a_tool_that_ignores_the_cancel_never_touches_the_next_turn(project, model):
    entered, release, workers = threading.Event(), threading.Event(), []

    @tool
    def stubborn(call: Call):
        workers.append(threading.current_thread())
        entered.set()
        release.wait()
        call.update("late")
        return "late"

    def let_it_finish(_):
        release.set()
        workers[0].join()
        return "fresh"

    model.replies(call("stubborn"), let_it_finish)
    thread = project.agent(tools=[stubborn]).thread()
    turn = thread.send("go")
    entered.wait()
    thread.cancel()
    turn.wait()

    events = list(thread.stream("next"))

    assert not [event for event in events if event.type.startswith("tool_")]
    assert [r.status for message in thread.state.messages for r in message.results] == ["cancelled"]


def test_a_cancel_interrupts_an_async_tool(project, model):
    entered, cleaned = threading.Event(), threading.Event()

    @tool
    async def forever():
        try:
            entered.set()
            await asyncio.Event().wait()
        finally:
            cleaned.set()

    model.replies(call("forever"))
    thread = project.agent(tools=[forever]).thread()
    turn = thread.send("go")
    entered.wait()

    thread.cancel()

    assert turn.wait().stop == "cancelled"
    assert cleaned.wait(30)


def test_an_unread_flood_is_merged_bounded_and_does_not_hold_a_cancel(project, model):
    piece, full = "x" * MAX_MERGED_CHARACTERS, threading.Event()
    model.replies(lambda _: itertools.repeat(piece[:4096]))
    events = project.thread.events()
    project.thread.listen(lambda _: events.unread >= BACKLOG and full.set())
    turn = project.thread.send("go")
    full.wait()

    project.thread.cancel()
    result = turn.wait()

    assert events.unread < BACKLOG + 10
    events.close()
    deltas = [event.text for event in events if event.type == "text_delta"]
    assert deltas[0] == piece
    assert "".join(deltas) == result.text


def test_leaving_a_stream_early_cancels_its_turn(project, model):
    model.replies(["text", threading.Event()])

    for event in project.thread.stream("go"):
        if event.type == "text_delta":
            break

    assert (project.thread.status, project.thread.state.last_stop) == ("idle", "cancelled")


def test_the_queue_of_messages_is_bounded(project, model):
    model.replies(threading.Event())

    with pytest.raises(ThreadBusy, match="already waiting"):
        for _ in range(200):
            project.thread.send("more")


def asking_tool(project):
    @tool
    def asks(call: Call):
        request = ApprovalRequested(PendingAnswer(), call.id, "asks", "something", "to test")
        answer = call.thread.approve(request, call.cancel)
        return answer.choice if answer else "nobody"

    project.model.replies(call("asks"), "done")
    return [asks]


def test_an_answer_travels_inside_its_event(project, model):
    thread = project.agent(tools=asking_tool(project), interactive=True).thread()

    for event in thread.stream("go"):
        if event.type == "approval_requested":
            assert thread.status == "waiting_for_user"
            event.reply.send(Answer("thread"))
            event.reply.send(Answer("deny"))

    assert model.results[0].output == "thread"


def test_a_cancel_resolves_an_open_prompt(long_grace, project):
    thread = project.agent(tools=asking_tool(project), interactive=True).thread()

    for event in thread.stream("go"):
        if event.type == "approval_requested":
            reply = event.reply
            thread.cancel()

    assert (event.stop, reply.open, thread._context.engine.clock.open_prompts) == ("cancelled", False, 0)


def test_the_clock_stands_still_while_a_prompt_is_open():
    clock = WorkClock()
    with clock.paused():
        before = clock.now()
        CancelToken().wait(threading.Event(), 0.001)
        assert clock.now() == before
    assert not clock.wait(threading.Event(), 0.001, CancelToken())


def test_asyncio_runs_more_turns_at_once_than_it_has_executors(project):
    everyone = threading.Barrier(50, timeout=60)
    model = ScriptedModel(*[lambda request: (everyone.wait(), request.messages[-1].text)[1]] * 50)

    async def main():
        async with AsyncAgent(project.root, sandbox="off", **model.options) as agent:
            threads = [await agent.thread(ephemeral=True) for _ in range(50)]
            return await asyncio.gather(*(thread.run(f"n{n}") for n, thread in enumerate(threads)))

    assert [result.text for result in asyncio.run(main())] == [f"n{n}" for n in range(50)]


def test_cancelling_an_asyncio_task_cancels_its_turn(project, model):
    gate = Gate()
    model.replies(call("gate"))

    async def main():
        async with AsyncAgent(project.root, tools=[gate.tool], **model.options) as agent:
            thread = await agent.thread()
            task = asyncio.create_task(thread.run("go"))
            await asyncio.to_thread(gate.entered.wait)
            task.cancel()
            await asyncio.wait([task])
            return thread.sync.state.last_stop

    assert asyncio.run(main()) == "cancelled"
