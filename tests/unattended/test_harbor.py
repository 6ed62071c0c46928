"""Against the real `harbor` package, which needs Python 3.12. The container is played by a local shell."""

import asyncio
import os
import subprocess
from pathlib import Path, PurePosixPath

import pytest

from treadle.events import ReasoningDelta
from treadle.frontends.export import export
from treadle.testing import call, shell

from support.project import TREADLE


@pytest.fixture
def trajectories(monkeypatch, home):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or importing Harbor would download a price list
    return pytest.importorskip("harbor.models.trajectories", reason="needs the harbor package")


def test_an_export_is_valid_atif(trajectories, project, model):
    model.replies([ReasoningDelta("Hm."), shell("echo a"), call("nothing")], "done", "again")
    project.thread.run("go")
    project.thread.run("more")
    project.thread.undo()

    trajectory = trajectories.Trajectory.model_validate_json(export(project.thread.journal_path, "atif"))

    assert [step.source for step in trajectory.steps[:4]] == ["system", "user", "agent", "agent"]
    assert len(trajectory.steps[2].observation.results) == 2


def test_the_adapter_runs_a_task_and_reports_its_trajectory(trajectories, project, bare_server, tmp_path):
    from harbor.environments.base import ExecResult
    from harbor.models.agent.context import AgentContext

    from treadle.frontends.harbor import Treadle

    class LocalShell:
        async def exec(self, command, env=None, **_):
            whole = {**os.environ, **(env or {}), "PATH": f"{Path(TREADLE).parent}:{os.environ['PATH']}"}
            done = subprocess.run(["bash", "-c", command], cwd=project.root, env=whole, capture_output=True, text=True)
            return ExecResult(stdout=done.stdout, stderr=done.stderr, return_code=done.returncode)

    (logs := tmp_path / "logs").mkdir()
    agent = Treadle(logs, model_name="openai/gpt-5", wheel="unused.whl", extra_env={"OPENAI_API_KEY": "made-up-key"})
    agent.environment_logs_dir, context = PurePosixPath(logs), AgentContext()
    bare_server.replies(shell("echo hi > made.txt"), "done")

    asyncio.run(agent.run("-- it's a $TASK", LocalShell(), context))
    agent.populate_context_post_run(context)

    trajectory = trajectories.Trajectory.model_validate_json((logs / "trajectory.json").read_text())
    assert project.files() == {"made.txt": "hi\n"}
    assert "-- it's a $TASK" in [step.message for step in trajectory.steps]
    assert context.n_input_tokens == trajectory.final_metrics.total_prompt_tokens > 0
