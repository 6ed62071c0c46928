import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the campaign finds stray processes through /proc")
@pytest.mark.parametrize(
    "words",
    [
        "--runs 5 --seed 10",
        "--runs 2 --seed 100 --face start",
        "--runs 1 --seed 37 --disk limit",
        "--runs 1 --seed 3 --face page --with import --with second-writer",
    ],
)
def test_a_slice_of_the_campaign_breaks_no_promise(words, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "tests")
    command = [sys.executable, "-m", "faults", "--workers", "2", *words.split()]

    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{words.split()[1]} runs, 0 failed" in done.stdout
