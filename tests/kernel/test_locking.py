"""Commands that meet one another: from listeners, from other workers, and during an undo."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from treadle import CancelToken, ConfigError, Feature, SteerRefused, TreadleError, tool
from treadle.errors import ThreadBusy
from treadle.extend import Turn
from treadle.journal.file import read_state
from treadle.testing import call

from support.gate import Gate


@tool
def quick():
    return "done"


def finishes(action):
    worker = threading.Thread(target=action, daemon=True)
    worker.start()
    worker.join(20)
    return not worker.is_alive()


@pytest.mark.parametrize("event_type", ["tool_finished", "status_changed", "settings_changed", "turn_finished"])
@pytest.mark.parametrize("command", ["cancel", "send"])
def test_a_busy_listener_holds_up_no_command(long_grace, project, model, event_type, command):
    thread, outcomes = project.agent(tools=[quick]).thread(), []
    give = {"cancel": thread.cancel, "send": lambda: thread.send("more").cancel.cancel()}[command]

    def listener(event):
        if event.type == event_type and getattr(event, "status", "") not in ("thinking", "running_tools"):
            stop_listening()
            outcomes.append(finishes(give))

    stop_listening = thread.listen(listener)
    model.replies(call("quick"), "done", "more")
    thread.send("go").wait()
    thread.configure(max_steps=9)

    assert outcomes == [True]


def test_a_cancel_does_not_wait_for_another_and_wakes_once():
    token, outcomes = CancelToken(), []

    with token.on_cancel(lambda: outcomes.append(finishes(token.cancel))):
        token.cancel()

    assert outcomes == [True]


@pytest.mark.parametrize("event_type", ["text_delta", "tool_finished", "turn_finished"])
def test_a_listener_may_close_its_thread(project, model, event_type):
    model.replies(["text", call("quick")], "done")
    thread = project.agent(tools=[quick]).thread()
    thread.listen(lambda event: event.type == event_type and thread.close())
    events = thread.events()

    thread.send("go")

    assert list(events)[-1].status == "closed"
    assert project.agent().resume(thread.id).id == thread.id


def test_every_close_returns_only_once_the_thread_is_closed(project):
    closing, release, seen = threading.Event(), threading.Event(), []

    class Slow(Feature):
        def close(self):
            closing.set()
            release.wait()

    thread = project.agent(features=[Slow]).thread()
    closers = [threading.Thread(target=lambda: (thread.close(), seen.append(thread.status))) for _ in range(2)]
    closers[0].start()
    closing.wait()
    closers[1].start()
    release.set()
    for closer in closers:
        closer.join()

    assert seen == ["closed", "closed"]


def test_commands_given_during_an_undo_return_at_once_and_take_effect_after_it(project, model):
    model.replies("done")
    thread, turns = project.thread, []

    with thread._context.engine.at_rest():
        assert finishes(lambda: (thread.configure(max_steps=3), turns.append(thread.send("go")), thread.steer("also")))
        assert (thread.settings.max_steps, model.requests) == (None, [])
        with pytest.raises(ThreadBusy):
            thread.undo()

    assert (turns[0].wait().text, thread.settings.max_steps) == ("done", 3)


def test_a_closed_thread_refuses_commands_and_has_no_events(project):
    thread = project.thread
    thread.close()

    for command in (lambda: thread.run("go"), lambda: thread.configure(max_steps=1), thread.undo):
        with pytest.raises(TreadleError, match="closed"):
            command()
    assert list(thread.events()) == []


def test_an_exit_in_a_hook_or_a_listener_leaves_the_thread_working(project, model):
    class Quits(Feature):
        def before_step(self, turn):
            if self.thread.engine.state.turns == 1:
                sys.exit(1)

    model.replies("fine")
    thread = project.agent(features=[Quits]).thread()
    thread.listen(lambda event: event.type == "text_delta" and sys.exit(1))

    assert [thread.run("go").stop for _ in range(2)] == ["error", "end_turn"]


def test_a_running_turn_is_not_one_to_go_on_with(project, model):
    gate = Gate()
    model.replies(call("gate"))
    thread = project.agent(tools=[gate.tool]).thread()
    thread.send("go")
    gate.entered.wait()

    with pytest.raises(ConfigError, match="no interrupted turn"):
        thread.send()


def test_an_interrupted_turn_can_go_on_after_a_compaction(project, model):
    thread, engine = project.thread, project.thread._context.engine
    assert thread.run("go").stop == "error"
    engine.submit(Turn(engine, kind="compaction", work=lambda _: "end_turn")).wait()
    model.replies("done")

    assert thread.run().text == "done"


@pytest.mark.parametrize("seed", range(3))
def test_commands_from_many_workers_end_every_turn_and_leave_a_sound_journal(project, model, seed):
    model.replies(*[["text", call("quick"), call("quick")], "done"] * 200)
    thread, turns = project.agent(tools=[quick], sandbox="off", checkpoints=False).thread(), []
    commands = [
        lambda: turns.append(thread.send("go")),
        lambda: turns.append(thread.send("now", interrupt=True)),
        lambda: thread.run("wait"),
        lambda: thread.steer("also"),
        lambda: thread.configure(effort="low"),
        thread.cancel,
    ]

    def give(dice):
        for command in dice.choices(commands, k=15):
            with suppress(SteerRefused):
                command()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(give, [random.Random(4 * seed + worker) for worker in range(4)]))
    thread.close()

    assert [turn.wait().error for turn in turns if turn.wait().stop == "error"] == []
    state = read_state(thread.journal_path)
    assert (state, state.turn_id) == (thread.state, None)
    calls = sorted(each.id for message in state.messages for each in message.calls)
    assert calls == sorted(result.call_id for message in state.messages for result in message.results)
