"""What the command loads before its first request, which is most of the time to it."""

import subprocess
import sys

import pytest

from treadle.base.config.folders import Folders
from treadle.runtime.toolbox import Toolbox

from support.project import sub_agent

HEAVY = {"asyncio", "ctypes", "shutil", "socket", "sqlite3", "subprocess", "tempfile"}
UNTIL_THE_REQUEST = """
import os, sys, threading
from treadle.frontends.cli.main import main

def at_request(frame, event, argument):
    if frame.f_code.co_name == "wait_until_sent":
        print(*sys.modules, flush=True)
        os._exit(0)

threading.setprofile(at_request)
main()
"""


def python(program, *words, **options):
    return subprocess.run(
        [sys.executable, "-c", program, *words], capture_output=True, text=True, check=True, **options
    )


def test_the_first_request_waits_for_no_heavy_module_and_no_engine(project, server):
    loaded = set(python(UNTIL_THE_REQUEST, "exec", "go", cwd=project.root, stdin=subprocess.DEVNULL).stdout.split())

    assert "pycurl" in loaded
    assert not [name for name in loaded if name.startswith(("treadle.automation", "treadle.frontends.terminal"))]
    assert loaded & (HEAVY | {"treadle.sandbox.sandbox", "treadle.checkpoints.store", "tree_sitter", "mcp"}) == set()


@pytest.mark.parametrize(("word", "code", "said"), [("--help", 0, "--max-cost USD"), ("--image", 2, "expected one")])
def test_help_and_usage_errors_name_the_command(project, word, code, said):
    done = project.treadle("exec", word)

    assert done.returncode == code
    assert all(words in done.stdout + done.stderr for words in ("usage: treadle exec", said))


@pytest.mark.parametrize("profile", ["default", "plan", "minimal", "narrow"])
@pytest.mark.parametrize("restricted", [False, True])
def test_a_thread_and_its_sub_agent_are_offered_only_what_they_may_call(project, profile, restricted):
    def grep(words: str) -> str:
        """In place of the built-in one."""

    agent = project.agent(tools=[grep], profiles={"narrow": {"tools": ["read", "ag*"]}}, restricted=restricted)
    parent = agent.thread(profile=profile)

    for toolbox in (parent.feature(Toolbox), sub_agent(parent, profile="default").feature(Toolbox)):
        assert [spec for spec in toolbox.listed() if spec != toolbox.find(spec.name).spec] == []
        assert restricted or "read" in [spec.name for spec in toolbox.listed()]


@pytest.mark.parametrize(
    ("platform", "variables", "expected"),
    [
        ("linux", {}, [".config", ".local/share", ".cache"]),
        ("linux", {"XDG_DATA_HOME": "/data", "XDG_CACHE_HOME": "relative"}, [".config", "/data", ".cache"]),
        ("darwin", {}, ["Library/Application Support", "Library/Application Support", "Library/Caches"]),
    ],
)
def test_folders_follow_the_platform(monkeypatch, tmp_path, platform, variables, expected):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr("os.environ", {"HOME": str(tmp_path), **variables})

    assert list(Folders.find()) == [tmp_path / folder / "treadle" for folder in expected]
