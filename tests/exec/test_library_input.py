"""What a program passes to the library, as people write it."""

import pytest
from PIL import Image

from treadle import Batch, ConfigError, Transcript, TreadleError, read_tasks, replay, run_attempts
from treadle.testing import shell


def test_one_image_may_stand_for_a_list_of_one(project, model):
    Image.new("RGB", (2, 2)).save(project.root / "shot.png")
    model.replies("done")

    project.thread.run("look", images="shot.png")

    assert len(model.requests[0].messages[-1].items) == 2


def test_one_model_may_stand_for_a_list_of_one(project, model):
    model.replies("done")

    assert run_attempts(project.agent(until="true"), "go", models="scripted/model").stop == "end_turn"


def test_a_journal_may_be_named_by_a_string_and_one_pattern_is_not_taken_letter_by_letter(project):
    project.call(shell("echo order $(od -An -N8 -tu8 /dev/urandom)"))
    journal = str(project.thread.journal_path)
    project.thread.close()

    assert Transcript(journal).id == project.thread.id
    assert replay(journal, files=str(project.root), ignore=r"order \d+").differences == ()
    assert len(replay(journal, ignore="no.*such").differences) == 1


def test_a_batch_takes_its_paths_as_strings(project, model, tmp_path):
    (tmp_path / "tasks.csv").write_text(f"prompt,repository\ngo,{project.root}\n")
    model.replies("done")

    outcomes = Batch(read_tasks(f"{tmp_path}/tasks.csv"), **model.options).run(f"{tmp_path}/results")

    assert [outcome.status for outcome in outcomes] == ["done"]


def test_a_hook_that_is_not_in_a_list_is_refused_at_the_start(project):
    with pytest.raises(ConfigError, match="list of functions"):
        project.agent(callbacks={"before_tool": print}).thread()


def test_a_closed_agent_opens_no_thread(project):
    (agent := project.agent()).close()

    with pytest.raises(TreadleError, match="closed"):
        agent.thread()
