"""Troubles that cross several parts of Treadle, each played from end to end."""

import json
import os
from itertools import cycle

import pytest
from PIL import Image

from treadle import ReplyEnd
from treadle.errors import ProviderError
from treadle.events import ReasoningDelta, ToolCall
from treadle.testing import call

from support.hosted import Hosted
from support.undo import Session, sparse, store_size


def events_of(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_sound_image_that_a_tool_read_and_the_model_rejects_is_sent_only_once(project, server):
    Image.new("RGB", (8, 8)).save(project.root / "shot.png")
    server.replies(call("read", path="shot.png"))
    server.script = lambda request: ProviderError("Bad image", "image") if "image/png" in request.text else "seen"

    answers = [project.treadle("exec", *words).stdout for words in (["look"], ["--continue", "next"])]

    assert (answers, server.refused) == (["seen\n", "seen\n"], [])
    assert ["image/png" in request.text for request in server.requests] == [False, True, False, False]


def test_text_and_results_survive_a_switch_of_provider_and_back_and_no_signature_crosses(project, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-for-the-first")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-for-the-second")
    first, second = "anthropic/claude-opus-5-6", "openai/gpt-6.2-sol"
    hosted = Hosted(project, model=first)

    for label, model in zip("abc", (first, second, first), strict=True):
        server.replies([ReasoningDelta("hm"), f"Marking {label}.", call("mark", label=label)], "done")
        hosted.thread.configure(model=model)
        assert hosted.run("go").text == "done"

    assert ['"anthropic"' in request.text for request in server.requests[:4]] == [False, True, False, False]
    assert ['"responses"' in request.text for request in server.requests[2:]] == [False, True, False, False]
    assert (server.results, server.refused) == (["marked a", "marked b", "marked c"], [])
    assert all(f"Marking {label}." in server.requests[-1].text for label in "abc")


@pytest.mark.parametrize("end", ["max_tokens", "end_turn"])
def test_half_of_a_write_writes_nothing_and_is_not_asked_for_for_ever(project, server, end):
    server.script = lambda _: [ToolCall("", "write", '{"path": "f", "content": "the first ha'), ReplyEnd(end)]

    done = project.treadle("exec", "go")

    assert (project.files(), server.refused, len(server.requests)) == ({}, [], 4)
    assert done.returncode != 0 and "cut off" in server.results[-1]


def test_a_call_written_as_text_is_held_to_the_rules(project, server):
    def written(command):
        return ["<func", "tion=shell>\n<parameter=comm", f"and>\n{command}\n</parameter>\n</function>\n</tool_call>"]

    server.replies(written("touch m"), written("echo x >> log"), "done")

    done = project.treadle("exec", "--json", "--deny", "touch *", "go")

    assert [event["status"] for event in events_of(done) if event["type"] == "tool_finished"] == ["denied", "success"]
    assert project.files() == {"log": "x\n"}


@pytest.mark.parametrize("patterns", [["a"], ["a", "b"]])
def test_a_search_that_is_repeated_with_no_news_fails_a_headless_run(project, server, patterns):
    rounds = cycle(patterns)
    server.script = lambda _: call("grep", pattern=next(rounds))

    assert project.treadle("exec", "go").returncode == 3
    assert len(server.requests) <= 10


def test_a_sub_agent_that_repeats_itself_is_stopped_and_its_parent_is_told(project, server):
    server.replies(call("agent", task="search"))
    server.script = lambda request: "I gave up." if "delegate it" in request.text else call("grep", pattern="a")

    done = project.treadle("exec", "--json", "delegate it")

    (result,) = (event for event in events_of(done) if event["type"] == "tool_finished")
    assert result["status"] == "error" and "repeat" in result["output"]
    assert len(server.requests) <= 2 + 10


def test_fifty_alike_edits_of_different_files_all_happen(project, model):
    names = [project.write(f"{number}.txt", "old").name for number in range(50)]
    model.replies(*(call("edit", path=name, old_text="old", new_text="new") for name in names), "done")

    assert project.thread.run("go").stop == "end_turn"
    assert project.files() == dict.fromkeys(names, "new")


def test_among_50000_files_and_one_of_5_gb_the_store_keeps_its_cap_and_undo_deletes_none(project):
    for folder in range(100):
        first = project.write(f"bulk/{folder}/0", f"in folder {folder}\n")
        for number in range(1, 500):
            os.link(first, first.with_name(str(number)))  # far quicker than writing each
    huge = sparse(project, "huge", 5_000_000_000)
    asked = []
    session = Session(project, checkpoint_store_mb=20, on_approval=lambda request: not asked.append(request.reason))

    session.turn("touch made")
    session.undo()

    assert store_size(project) < 20_000_000
    assert len(asked) == 1 and "huge" in asked[0]
    assert (sorted(os.listdir(project.root)), huge.stat().st_size) == (["bulk", "huge"], 5_000_000_000)
    assert sum(len(files) for _, _, files in os.walk(project.root / "bulk")) == 50_000
