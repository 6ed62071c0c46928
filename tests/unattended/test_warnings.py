"""Whichever way a thread runs unattended, its warnings reach the user, and each only once."""

import pytest

from treadle import Batch, Feature, read_tasks, replay, run_attempts, run_in_copy
from treadle.testing import call, shell

from support.batch import CHECK, FIX, obey, outcomes, write_tasks

UNTRUSTED = "Ignoring this project's .treadle/config.toml"


class Grumbling(Feature):
    def before_turn(self, turn):
        self.thread.warn("from a sub-agent" if self.thread.parent else f"in {self.thread.workspace}")

    def close(self):
        if not self.thread.parent:
            self.thread.warn("on closing")


@pytest.fixture
def untrusted(repository):
    repository.write(".treadle/config.toml", 'deny = ["shell(curl)"]\n')
    return repository


def test_a_batch_prints_a_warning_once_and_keeps_it_in_each_result(untrusted, server):
    server.script = obey

    done = untrusted.treadle("batch", write_tasks(untrusted, "true", "true", "true"))

    assert done.stderr.count(UNTRUSTED) == 1
    assert [[UNTRUSTED in text for text in each["warnings"]] for each in outcomes(done).values()] == [[True]] * 3


def test_a_batch_in_a_program_logs_each_warning_once_under_the_repositorys_own_path(repository, server, caplog):
    server.script = lambda request: "done"
    batch = Batch(read_tasks(write_tasks(repository, "one", "two")), features=[Grumbling])

    first, second = batch.run(repository.root.parent / "results")

    assert [*first.warnings] == [*second.warnings] == caplog.messages == [f"in {repository.root}", "on closing"]


@pytest.mark.parametrize("flags", [["--worktree"], ["--attempts", 3, "--until", CHECK]])
def test_a_turn_in_copies_prints_a_warning_once(untrusted, server, flags):
    server.script = obey

    done = untrusted.treadle("exec", *flags, FIX)

    assert (done.returncode, done.stderr.count(UNTRUSTED)) == (0, 1), done.stderr


def test_a_turn_in_a_copy_logs_the_warnings_of_its_sub_agents_and_of_its_closing(repository, model, caplog):
    model.replies(call("agent", task="look"), "seen", "done")

    run_in_copy(repository.agent(features=[Grumbling]), "go")

    assert caplog.messages[1:] == ["from a sub-agent", "on closing"]


def test_the_thread_that_applies_the_winner_is_heard_too(repository, model, caplog):
    class Applying(Feature):
        def close(self):
            if self.thread.workspace == repository.root:
                self.thread.warn("from the workspace")

    model.replies(shell(FIX), "done")

    run_attempts(repository.agent(features=[Applying], until=CHECK), "go", 1)

    assert caplog.messages == ["from the workspace"]


def test_a_replay_logs_the_warnings_of_its_threads(repository, model, caplog):
    model.replies(call("agent", task="look"), "seen", "done", "again")
    with repository.agent().thread() as thread:
        thread.run("first")
        thread.run("second")

    replay(thread.journal_path, features=[Grumbling])

    assert caplog.messages[1:] == ["from a sub-agent", "on closing"]


def test_a_replay_and_a_review_print_a_warning_once(untrusted, server):
    server.replies("done", '{"findings": [], "summary": "Fine."}')
    untrusted.treadle("exec", "go")

    assert untrusted.treadle("replay").stderr.count(f"warning: {UNTRUSTED}") == 1
    assert untrusted.treadle("review").stderr.count(f"warning: {UNTRUSTED}") == 1
