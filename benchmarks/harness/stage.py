"""Where a benchmark runs: an empty project, a scratch home, a clean environment and a scripted model."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from harness.model import Model
from treadle.models.endpoint import PRESETS, url_override


class Stage(NamedTuple):
    project: Path
    home: Path
    model: Model

    def run(self, *command):
        """Run a command in the project, and return its output. A failure ends the benchmark."""
        done = subprocess.run(command, cwd=self.project, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{command[0]} exited with {done.returncode}:\n{done.stderr[-2000:]}")
        return done.stdout


@contextmanager
def staged():
    """Inside, neither this process nor its children can meet the user's keys, settings or servers."""
    # Not in /tmp, which Landlock shares: to hide a home there, the broker would have to open every file.
    with tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True) as scratch, Model() as model:
        root = Path(scratch).resolve()
        stage = Stage(root / "project", root / "home", model)
        stage.project.mkdir()
        stage.home.mkdir()
        clean = {
            "PATH": os.environ["PATH"],
            "HOME": str(stage.home),
            "TREADLE_HOME": str(stage.home / "treadle"),
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
            **{url_override(name): f"{model.url}/{name}" for name in PRESETS},
        }
        with patch.dict(os.environ, clean, clear=True):
            yield stage
