import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TASKS = {
    name: task
    for file in sorted((ROOT / "benchmarks/tasks").glob("*.toml"))
    for name, task in tomllib.loads(file.read_text()).items()
}


@pytest.mark.parametrize("name", TASKS)
def test_a_task_fails_its_check_until_it_is_solved(project, name):
    task = TASKS[name]
    for path, text in task.get("files", {}).items():
        project.write(path, text)

    def check():
        return subprocess.run([sys.executable, "-B", "-c", task["check"]], cwd=project.root, capture_output=True)

    assert check().returncode != 0
    subprocess.run(task["solution"], shell=True, cwd=project.root, check=True)
    assert check().returncode == 0


def test_the_example_has_its_bug():
    tests = [sys.executable, "-B", "-m", "unittest"]
    assert "failures=1" in subprocess.run(tests, cwd=ROOT / "examples/basket", capture_output=True, text=True).stderr
