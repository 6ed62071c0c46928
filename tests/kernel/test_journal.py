import fcntl
import json
import os
import random
import stat
import subprocess
from unittest.mock import patch

import pytest

from treadle import ConfigError, Feature, tool
from treadle.errors import JournalError, ThreadBusy
from treadle.events import Reasoning
from treadle.journal.file import FileJournal, read_state
from treadle.kernel.state import Added
from treadle.testing import ScriptedModel, call


def assert_valid(messages):
    """The rule of every provider: each call is directly followed by its one result."""
    owed, seen = [], set()
    for message in messages:
        if message.role == "tool":
            assert message.results[0].call_id == owed.pop(0)
            continue
        assert not owed
        owed = [each.id for each in message.calls]
        assert seen.isdisjoint(owed)
        seen.update(owed)
    assert not owed


class Run:
    """A finished thread of seeded random turns, and the calls that took effect."""

    def __init__(self, project, seed):
        self.project, self.effects = project, []
        dice, numbers = random.Random(seed), iter(range(1000))

        def effect(number: int):
            self.effects.append(number)
            return f"did {number}"

        self.tools = [tool(name="change")(effect), tool(name="look", read_only=True)(effect)]
        with self.agent(project.model) as agent:
            thread = agent.thread()
            for turn in range(2):
                for _ in range(dice.randint(1, 2)):
                    names = dice.choices(["change", "look", "unknown"], k=dice.randint(1, 3))
                    parts = [call(name, number=next(numbers)) for name in names]
                    parts.insert(dice.randint(0, len(parts)), dice.choice(["é text", Reasoning("hm", {"s": 1})]))
                    project.model.replies(parts)
                project.model.replies("done")
                thread.run(f"prompt {turn}")
                if dice.random() < 0.5:
                    thread._context.engine.rewrite(thread.state.messages, "test")
            self.path, self.state = thread.journal_path, thread.state
        self.lines = self.path.read_bytes().splitlines(keepends=True)

    def agent(self, model):
        return self.project.agent(tools=self.tools, sandbox="off", checkpoints=False, **model.options)

    def resume_from(self, data):
        self.path.write_bytes(data)
        self.effects.clear()
        model = ScriptedModel("resumed")
        with self.agent(model) as agent:
            events = list(agent.resume(self.path.stem).stream("go on"))
        assert events[-1].text == "resumed"
        assert not self.effects
        assert_valid(model.requests[0].messages)
        return model, [event.message for event in events if event.type == "warning" and "damaged" in event.message]


@pytest.mark.parametrize("seed", range(3))
def test_a_journal_cut_at_any_point_resumes_and_runs_nothing_twice(project, seed):
    run = Run(project, seed)
    assert read_state(run.path) == run.state

    for count, line in enumerate(run.lines):
        # Whatever byte a line is cut at, it is absent, torn, or whole but for its newline.
        for kept in (0, random.Random(count).randrange(1, len(line) - 1), len(line) - 1):
            whole = run.lines[:count] + [line] * (kept == len(line) - 1)
            model, damage = run.resume_from(b"".join(run.lines[:count]) + line[:kept])

            records = [json.loads(each) for each in whole]
            began = {record["call_id"] for record in records if record["type"] == "call_began"}
            items = [item for record in records if record["type"] == "message" for item in record["message"]["items"]]
            answered = {item["call_id"]: item["output"] for item in items if item["type"] == "tool_result"}
            assert len(model.results) == sum(item["type"] == "tool_call" for item in items)
            for result in model.results:
                unfinished = "Outcome unknown" if result.call_id in began else "never started"
                assert answered.get(result.call_id, unfinished) in result.output
            assert bool(damage) == (0 < kept < len(line) - 1 or not whole)
            assert read_state(run.path).messages[-1].text == "resumed"


@pytest.mark.parametrize(
    "junk", [b"{oops\n", b"\x00\xff\xfe\n", b'{"type":"message","message":{"id":"1","role":"user","items":[]}}\n']
)
def test_a_damaged_record_costs_only_itself(project, junk):
    run = Run(project, 1)
    wanted = {text for message in run.state.messages for text in (message.text, *(r.output for r in message.results))}

    for index in range(len(run.lines)):
        model, damage = run.resume_from(b"".join([*run.lines[:index], junk, *run.lines[index + 1 :]]))

        sent = "\n".join([*(m.text for m in model.requests[0].messages), *(r.output for r in model.results)])
        assert sum(text not in sent for text in wanted) <= 1
        assert damage or any(b'"snapshot"' in line for line in run.lines[index + 1 :])


def test_a_torn_last_record_is_reported_once(project):
    run = Run(project, 0)

    assert run.resume_from(b"".join(run.lines)[:-9])[1]
    assert not run.resume_from(run.path.read_bytes())[1]


def test_a_journal_is_private_and_versioned(project):
    path = project.thread.journal_path

    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
    assert json.loads(path.read_text())["version"] == 2


def test_a_journal_of_a_newer_format_is_refused_untouched(project):
    path = project.thread.journal_path
    project.thread.close()
    path.write_text('{"version": 3}')

    with pytest.raises(JournalError, match="newer Treadle"):
        project.agent().resume(path.stem)
    assert path.read_text() == '{"version": 3}'


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="a writer cannot sign the journal here")
def test_a_resume_outwaits_a_child_that_a_killed_writer_was_just_starting(project):
    """Until such a child has become its own program, it shares the journal's lock."""
    project.thread.close()
    killed = subprocess.Popen(["true"])
    killed.wait()
    with project.thread.journal_path.open() as shared:
        fcntl.flock(shared, fcntl.LOCK_EX)
        os.setxattr(shared.fileno(), "user.treadle.owner", b"%d" % killed.pid)

        with patch("time.sleep", lambda _: shared.close()):
            assert project.agent().resume(project.thread.id).id == project.thread.id


def test_a_thread_has_one_writer(project):
    thread = project.thread

    with pytest.raises(ThreadBusy, match="fork"):
        project.agent().resume(thread.id)
    thread.close()
    assert project.agent().resume(thread.id).id == thread.id


def test_an_ephemeral_thread_leaves_no_journal(project, model):
    model.replies("done")

    project.agent().thread(ephemeral=True).run("go")

    assert not list(project.home.rglob("*.jsonl"))
    with pytest.raises(ConfigError, match="no thread"):
        project.agent().resume()


def test_a_resumed_thread_keeps_the_profile_that_was_chosen_in_it(project, model):
    model.replies("done")
    project.thread.configure(profile="plan")
    project.thread.run("go")
    project.thread.close()

    resumed = project.agent().resume()

    assert (resumed.settings.profile, resumed.face) == ("plan", "library")


def test_a_turn_that_a_snapshot_caught_midway_is_ended_once_and_can_go_on(project, model):
    class Rewrites(Feature):
        def before_step(self, turn):
            turn.engine.rewrite(turn.engine.state.messages, "test")

    model.replies("lost", "done")
    with project.agent(features=[Rewrites]).thread() as thread:
        thread.run("go")
    lines = (path := thread.journal_path).read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[: 1 + [b'"snapshot"' in line for line in lines].index(True)]))

    project.agent().resume(thread.id).close()

    assert project.agent().resume(thread.id).run().text == "done"
    assert (path.read_text().count('"resumed"'), [m.text for m in model.requests[-1].messages]) == (1, ["go"])


def test_a_child_that_shares_the_open_file_does_not_keep_a_closed_thread_locked(project):
    thread = project.thread
    shared = os.dup(thread._context.engine._journal._file)

    thread.close()

    assert project.agent().resume(thread.id).id == thread.id
    os.close(shared)


def test_a_call_that_never_started_is_said_so_though_its_result_did_not_fit_on_the_disk(project, model):
    append = FileJournal.append

    def all_but_results(journal, record, **options):
        if isinstance(record, Added) and record.message.results:
            raise JournalError("The disk is full.")
        append(journal, record, **options)

    model.replies(call("no_such_tool"), "done")
    with patch.object(FileJournal, "append", all_but_results):
        assert project.thread.run("go").stop == "error"

    project.thread.run("go on")

    assert "never started" in model.results[-1].output
