import pytest

from treadle.context.memory import Memory
from treadle.events import PlanStep, PlanUpdated
from treadle.testing import call


def test_a_plan_is_shown_and_outlives_a_resume(project):
    events, steps = [], (PlanStep("Read", "completed"), PlanStep("Fix"))
    project.thread.listen(events.append)

    project.call(call("plan", steps=[{"step": "Read", "status": "completed"}, {"step": "Fix"}]))
    project.thread.close()

    assert PlanUpdated(steps) in events
    assert project.agent().resume().plan == steps


def test_the_users_answer_reaches_the_model(project):
    thread = project.agent(on_question=lambda asked: f"{asked.question} {asked.options[1]}").thread()
    result = project.call(call("ask_user", question="Which?", options=["red", "blue"]), thread=thread)
    assert result.output == "The user answered: Which? blue"


def test_with_nobody_to_answer_the_model_is_told_at_once(project):
    assert "No answer" in project.call(call("ask_user", question="Which?")).output


@pytest.mark.parametrize(("answer", "confirmed"), [("Yes", True), ("No", False), (None, False), ("yes, but", False)])
def test_only_a_plain_yes_confirms(project, answer, confirmed):
    thread = project.agent(on_question=lambda _: answer).thread()
    assert (
        project.call(call("confirm", question="Drop it?"), thread=thread).output == "The user confirmed."
    ) == confirmed


def test_memory_reaches_later_threads_and_the_user_can_edit_it(project, told):
    thread = project.agent(personal=True).thread()
    project.call(*(call("memory", action="add", text=text) for text in ("Use pnpm", "Port 81")), thread=thread)
    file = thread.feature(Memory).path
    assert (file.read_text(), file.stat().st_mode & 0o077) == ("- Use pnpm\n- Port 81\n", 0)

    file.write_text(file.read_text() + "Written by hand")
    project.call(call("memory", action="remove", text="Port"), thread=thread)

    assert told(personal=True).system.count("- Use pnpm\nWritten by hand") == 1
    assert "pnpm" not in told().system


def test_memory_refuses_an_unclear_removal_and_an_overlong_note(project):
    thread = project.agent(personal=True).thread()
    for text in ("port 81", "port 82"):
        thread.feature(Memory).add(text)

    assert "2 notes" in project.call(call("memory", action="remove", text="port"), thread=thread).output
    assert "8,000 bytes" in project.call(call("memory", action="add", text="x" * 9_000), thread=thread).output
    assert thread.feature(Memory).text == "- port 81\n- port 82"


@pytest.mark.parametrize(
    ("personal", "options"), [(False, {}), (True, {"ephemeral": True}), (True, {"profile": "plan"})]
)
def test_memory_is_not_written_by_a_thread_that_must_leave_no_trace(project, personal, options):
    thread = project.agent(personal=personal).thread(**options)
    assert project.call(call("memory", action="add", text="x"), thread=thread).status != "success"
    assert not thread.feature(Memory).path.exists()
