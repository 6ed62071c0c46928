"""On a disk that is really full: a small tmpfs, which holds both the workspace and Treadle's data."""

import os
import shutil
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from treadle import TreadleError
from treadle.testing import ScriptedModel, call

from support.project import Project
from support.undo import Session, tree

UNSHARE = ("unshare", "--map-root-user", "--mount")
SPARE = (0, 4_096, 16_384, *range(50_000, 800_000, 75_000))


@pytest.mark.parametrize("during", ["turn", "undo"])
def test_a_full_disk_loses_nothing_and_undo_works_once_there_is_room(tmp_path, during):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("this needs a mount namespace")
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=8m tmpfs "$1" && exec "$0" -m undo.test_full_disk "$1" "$2"'
    command = [*UNSHARE, "sh", "-c", script, sys.executable, disk, during]

    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr


def fill_up(disk, spare):
    with (disk / "ballast").open("wb", buffering=0) as ballast:
        ballast.truncate(ballast.write(bytes(8 << 20)) - spare)


def exercise(disk, during, spare):
    """Returns whether the full disk got in the way."""
    os.environ["TREADLE_HOME"] = str(disk / "home")
    with closing(Project(disk / "project", ScriptedModel())) as project:
        for name in ("edited", "deleted"):
            project.write(name, os.urandom(100_000))
        before, script = tree(project.root), "rm deleted; head -c 100000 /dev/urandom > edited || true"
        session = Session(project, sandbox="off")
        session.turn(prompt="one")
        session.points()
        if during == "turn":
            fill_up(disk, spare)
            project.model.replies(call("script", text=script), "done")
            finished = session.thread.run("go")
            assert "unexpectedly" not in finished.error
            hindered = bool(finished.error or not finished.changes)
        else:
            session.turn(script)
            fill_up(disk, spare)
            with suppress(TreadleError):
                session.undo()
            hindered = tree(project.root) != before
        (disk / "ballast").unlink()
        session.close()

        session = Session(project, resume=True, sandbox="off")
        if session.prompts != ["one"] or tree(project.root) != before:
            assert session.undo(uncertain=True).complete, spare
        assert (tree(project.root) == before, session.prompts) == (True, ["one"]), spare
    for name in ("home", "project"):
        shutil.rmtree(disk / name)
    return hindered


if __name__ == "__main__":
    assert {exercise(Path(sys.argv[1]), sys.argv[2], spare) for spare in SPARE} == {True, False}
