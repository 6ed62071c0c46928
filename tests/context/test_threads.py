import json
import os
import signal
import threading

import pytest

from treadle import ConfigError
from treadle.context.titles import Titles
from treadle.errors import ProviderError, ThreadBusy
from treadle.events import TitleChanged
from treadle.journal.file import read_records
from treadle.kernel.state import Added

from support.project import sub_agent

LONG = "Please look into why the nightly export job drops the last row whenever the file has no final newline"


def converse(project, *prompts, **options):
    """A closed thread that is newer than all before it."""
    with project.agent(**options).thread() as thread:
        for prompt in prompts:
            project.model.replies(f"Answer to {prompt[:20]}")
            thread.run(prompt)
    age = len(project.model.requests)
    os.utime(thread.journal_path, (age, age))
    return thread.id


def titles(project, *words):
    listed = project.treadle("threads", *words, "--json")
    assert listed.returncode == 0, listed.stderr
    return [json.loads(line)["title"] for line in listed.stdout.splitlines()]


def test_threads_are_listed_latest_first_under_their_first_prompt(project, tmp_path):
    converse(project, "older", "more")
    newer = converse(project, "newer\n\x1b[2Jline")
    converse(project)
    converse(project, "elsewhere", cwd=tmp_path)

    rows = project.treadle("threads").stdout.splitlines()

    assert [row.split("  ")[-1].strip() for row in rows] == ["newer \ufffd[2Jline", "older"]
    assert rows[0].startswith(newer)
    assert titles(project, "--all", "--limit", "1") == ["elsewhere"]
    assert len(titles(project, "--limit", "9" * 30)) == 2


def test_listing_the_latest_threads_reads_only_the_heads_of_their_journals(project, monkeypatch):
    ids, read = [converse(project, f"thread {number}", "more") for number in range(4)], []

    def watched(path):
        for record in read_records(path):
            read.append((path.stem, record))
            yield record

    monkeypatch.setattr("treadle.journal.threads.read_records", watched)

    assert [thread.title for thread in project.agent().threads.list(2)] == ["thread 3", "thread 2"]
    assert {id for id, _ in read} == set(ids[2:])
    assert [record.message.text for _, record in read if isinstance(record, Added)] == ["thread 3", "thread 2"]


def test_a_resumed_thread_is_listed_first_and_a_deleted_one_not_at_all(project, model):
    agent = project.agent(checkpoints=False)
    ids = [converse(project, f"thread {number}", checkpoints=False) for number in range(8)]
    with agent.resume(ids[0]) as revived:
        model.replies("ok")
        revived.run("again")
    agent.threads.delete(ids[-1])
    expected = [ids[0], *reversed(ids[1:-1])]

    assert [thread.id for thread in agent.threads.list()] == expected


def test_a_long_turn_that_ends_last_is_the_latest_however_many_ran_meanwhile(project, model):
    model.replies(lambda _: [converse(project, "short") for _ in range(3)] and "done")
    project.thread.run("long")
    assert project.agent().threads.get().id == project.thread.id


def test_a_damaged_journal_does_not_spoil_the_list(project):
    journal = project.agent().threads.path(converse(project, "hello"))
    journal.write_bytes(b"\xff[\n[1]\n" + journal.read_bytes())
    assert titles(project) == ["hello"]


def test_search_finds_words_in_titles_and_in_any_message(project):
    converse(project, "one", "the Élan parser crashes")
    renamed = converse(project, "two")
    project.treadle("threads", "rename", renamed[:6], "Billing", "fix")

    assert titles(project, "search", "PARSER", "élan") == ["one"]
    assert titles(project, "search", "billing") == ["Billing fix"]
    assert titles(project, "search", "parser", "billing") == []


def test_a_thread_that_another_process_holds_can_be_forked_at_any_turn(project, model):
    original = project.agent().resume(converse(project, "one", "two", "three"))
    before = original.journal_path.read_bytes()
    assert project.treadle("threads", "turns").stdout.split() == ["1", "one", "2", "two", "3", "three"]

    forked = project.treadle("threads", "fork", original.id, "--turn", "2")

    copy = project.agent().resume(forked.stdout.strip())
    assert copy.state.usage.total_tokens == 0
    model.replies("ok")
    copy.run("other")
    assert [m.text for m in model.requests[-1].messages] == ["one", "Answer to one", "two", "Answer to two", "other"]
    assert original.journal_path.read_bytes() == before
    assert copy.journal_path.stat().st_mode & 0o077 == 0


def test_a_fork_taken_in_the_middle_of_a_turn_works(project, model):
    agent, forks = project.agent(), []
    thread = agent.thread()
    model.replies(lambda _: forks.append(agent.threads.fork(thread.id)) or "first", "second")
    thread.run("go")

    assert agent.resume(forks[0]).run().text == "second"


@pytest.mark.parametrize("turn", [-1, 0, 2])
def test_a_fork_at_a_turn_that_does_not_exist_leaves_nothing(project, turn):
    thread_id, threads = converse(project, "one"), project.agent().threads
    before = set((project.home / "threads").rglob("*"))
    with pytest.raises(ConfigError, match="the thread has 1"):
        threads.fork(thread_id, turn)
    assert set((project.home / "threads").rglob("*")) == before


@pytest.mark.parametrize("afterwards", ["fork", "delete"])
def test_what_a_killed_fork_left_goes_with_the_next_fork_or_deletion(project, at_startup, afterwards):
    thread_id = converse(project, "one")
    at_startup("import os, pathlib; pathlib.Path.rename = lambda *_: os.kill(os.getpid(), 9)")
    assert project.treadle("threads", "fork", thread_id).returncode == -signal.SIGKILL
    (draft,) = project.home.rglob("*.draft")

    getattr(project.agent().threads, afterwards)(thread_id)

    assert not draft.exists()


def test_delete_refuses_an_open_thread_and_then_removes_it_with_its_sub_agents(project):
    kept, agent = converse(project, "keep me"), project.agent()
    doomed = agent.resume(converse(project, "doomed"))
    child = sub_agent(doomed)
    grandchild = sub_agent(child)
    doomed.feature(Titles).rename("Gone soon")
    with pytest.raises(ThreadBusy):
        agent.threads.delete(doomed.id)
    agent.close()

    assert project.treadle("threads", "delete", doomed.id).returncode == 0

    left = {path.name.partition(".")[0] for path in project.home.rglob("*")}
    assert left & {kept, doomed.id, child.id, grandchild.id} == {kept}


@pytest.mark.parametrize("words", [["delete"], ["delete", "nope"], ["delete", "*"], ["rename", "x"], ["search"]])
def test_bad_usage_is_explained(project, words):
    converse(project, "one")
    result = project.treadle("threads", *words)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert titles(project) == ["one"]


def test_a_title_is_generated_without_holding_up_the_turn(project, model):
    agent, release, named = project.agent(face="terminal"), threading.Event(), threading.Event()
    thread = agent.thread()
    thread.listen(lambda event: event == TitleChanged("Export drops last row") and named.set())
    model.replies("answer", [release, '"Export drops last row."'])

    assert thread.run(LONG).text == "answer"
    release.set()

    assert named.wait(30)
    assert agent.threads.get(thread.id).title == "Export drops last row"


@pytest.mark.parametrize("reply", [threading.Event(), ProviderError("no")])
def test_a_title_request_that_hangs_or_fails_leaves_the_first_prompt(project, model, reply):
    agent, asked = project.agent(face="acp"), threading.Event()
    model.replies("answer", lambda _: asked.set() or reply)
    with agent.thread() as thread:
        thread.run(LONG)
        assert asked.wait(30)
    assert agent.threads.get(thread.id).title == LONG[:79] + "…"


@pytest.mark.parametrize("face", ["exec", "library", "batch"])
def test_other_faces_ask_for_no_title(project, model, face):
    converse(project, LONG, "and more", face=face)
    assert [request.purpose for request in model.requests] == ["step", "step"]
