from treadle.testing import call


def test_exec_answers_a_call_over_one_connection(project, server):
    server.replies(["Looking.", call("nonesuch", x=1)], "done")

    run = project.treadle("exec", "go")

    assert (run.returncode, run.stdout) == (0, "done\n"), run.stderr
    assert "no tool `nonesuch`" in server.results[0]
    assert len({request.port for request in server.requests}) == 1
