import os

from treadle import CancelToken, tool
from treadle.events import ToolStarted
from treadle.testing import call, shell
from treadle.tools.commands.jobs import Jobs

from support.lifeline import Lifeline


def job(action, **more):
    return call("job", id=1, action=action, **more)


def test_waiting_for_a_job_costs_no_request_and_one_result_has_its_exit_code(project, model):
    os.mkfifo(project.root / "go")
    model.replies(shell("cat go; exit 7", background=True), job("wait"), "done")

    for event in project.thread.stream("go"):
        if isinstance(event, ToolStarted) and event.name == "job":
            (project.root / "go").write_text("built\n")

    assert [result.output.split(".")[0] for result in model.results] == [
        "[Job 1: running",
        "built\n[Job 1: exit code 7]",
    ]
    assert len(model.requests) == 3


def test_a_wait_can_end_on_some_output_or_a_timeout_and_the_job_goes_on(project):
    project.call(shell("read; echo listening; cat", background=True))

    assert project.call(job("write", text="\n", until="listening")).output.startswith("listening\n[Job 1: running")
    assert project.call(job("wait", timeout=0.01)).output.startswith("[Job 1: running")


def test_a_job_takes_input_until_it_is_ended(project):
    result = project.call(shell("sort", background=True), job("write", text="b\na\n\x04", timeout=60))

    assert result.output == "a\nb\n[Job 1: exit code 0]"
    assert "takes no input" in project.call(job("write", text="more")).output


def test_a_tty_job_has_a_terminal_and_ctrl_c(project, model):
    project.call(shell('test -t 0 && read -p "Name? " name && echo "Hi $name" && cat', tty=True, timeout=0.01))

    assert "Hi Ada" in project.call(job("write", text="Ada\n", until="Hi Ada")).output
    assert "running" not in project.call(job("write", text="\x03", timeout=60)).output


def test_killing_a_job_ends_its_detached_children(project):
    with Lifeline(project.root) as child:
        project.call(shell(f"setsid sh -c '{child.hold}' & wait", background=True))
        child.wait_until_held()

        assert project.call(job("kill")).output.endswith("[Job 1: killed]")
        assert child.released()


def test_what_a_command_leaves_running_hangs_nothing_and_ends_with_the_thread(project):
    with Lifeline(project.root) as child:
        result = project.call(shell(f"({child.hold}) & echo started"))
        child.wait_until_held()

        assert result.output.startswith("started\n[What it left running goes on as job 1.")
        assert not child.released()
        project.thread.close()
        assert child.released()


def test_a_cancel_ends_the_wait_and_not_the_job(project, model):
    model.replies(shell("cat", background=True), job("wait"))

    for event in project.thread.stream("go"):
        if isinstance(event, ToolStarted) and event.name == "job":
            project.thread.cancel()

    assert event.stop == "cancelled"
    assert [it.status for it in project.thread.feature(Jobs).list()] == ["running"]


def test_the_model_is_told_once_of_a_job_that_ended_unseen(project, model):
    project.call(shell("cat", background=True))
    project.thread.feature(Jobs).kill(1)

    project.call(call("job"))

    assert model.results[-1].output == "1 (killed): cat"
    assert sum("Job 1 has ended: killed" in message.text for message in model.requests[-1].messages) == 1


def test_after_a_resume_an_old_number_names_no_new_job(project):
    project.call(shell("cat", background=True))
    project.thread.close()

    result = project.call(shell("cat", background=True), job("kill"), thread=project.agent().resume())

    assert result.output.startswith("There is no job 1.")


def test_the_users_own_command_is_unconfined_and_the_model_sees_it(project, model, home):
    thread = project.agent(deny=["touch"]).thread()
    model.replies("ok")

    assert thread.feature(Jobs).run_for_user("touch ~/mine; echo made", CancelToken()) == "made\n"
    thread.run("now what?")

    assert (home / "mine").exists()
    assert ["made" in message.text for message in model.requests[0].messages] == [True, False]


def test_any_tools_long_result_is_cut_and_kept(project):
    @tool
    def report() -> str:
        """Report."""
        return "start\udcff" + "x" * 1_000_000 + "end"

    thread = project.agent(tools=[report]).thread()

    text = project.call(call("report"), thread=thread).output

    assert (text[:7], text[-4:]) == ("start?x", "xend")
    assert len(text) <= thread._context.output_limit
    assert os.path.getsize(text.split(" is in ")[1].split("]")[0]) == 1_000_009
