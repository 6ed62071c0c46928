import os
import re
import subprocess
from pathlib import Path

import pytest

from treadle.testing import shell

from support.batch import CHECK
from support.project import TREADLE

MANUAL = Path(__file__).parents[2] / "docs/unattended.md"


@pytest.mark.parametrize(("value", "code"), [("right", 0), ("other", 3)])
def test_the_manuals_recipe_leaves_a_patch_and_a_page_and_tells_the_truth(repository, server, tmp_path, value, code):
    server.configure("until_rounds = 1")
    server.replies(shell(rf"echo {value} > value.txt; printf 'caf\351\n' > latin; printf '\0' > binary"), "done")
    repository.write("there before", "")
    script = re.search(r"## In CI.*?```sh\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    path = f"{Path(TREADLE).parent}:{os.environ['PATH']}"
    env = os.environ | {"MODEL": "test/m", "CHECK": CHECK, "OUT": str(tmp_path / "out"), "PATH": path}

    assert subprocess.run(["sh", "-c", script], cwd=repository.root, env=env).returncode == code

    repository.git("checkout", ".")
    repository.git("clean", "--force", "latin", "binary")
    repository.git("apply", tmp_path / "out/changes.patch")
    assert [(repository.root / name).read_bytes() for name in ("latin", "binary")] == [b"caf\xe9\n", b"\0"]
    assert repository.read("value.txt") == f"{value}\n"
    assert CHECK in (tmp_path / "out/thread.html").read_text()
