"""The file tools get no further than a command would."""

import shutil

import pytest

from treadle.base.access import SandboxUnavailable
from treadle.runtime.sandbox import ThreadSandbox
from treadle.testing import call

CANARY = "canary-4f1c9e27b8d3"


@pytest.fixture(params=["bubblewrap", "landlock"])
def ask(request, project, home):
    (home / ".ssh").mkdir()
    (home / ".ssh/id_rsa").write_text(CANARY)
    project.git("init", "-q")
    project.write(".env", f"COLOUR={CANARY}\n")
    project.write("a", "plain\n")
    (project.root / "link").symlink_to(home / ".ssh/id_rsa")
    thread = project.agent(sandbox_backend=request.param).thread()
    try:
        thread.feature(ThreadSandbox).open().require()
    except SandboxUnavailable as error:
        pytest.skip(str(error))
    return lambda name, **arguments: project.call(call(name, **arguments), thread=thread)


@pytest.mark.parametrize("ripgrep", [True, False])
def test_no_tool_reads_a_secret(ask, home, monkeypatch, ripgrep):
    if not ripgrep:
        monkeypatch.setattr(
            "shutil.which", lambda name, which=shutil.which, **more: name != "rg" and which(name, **more)
        )

    assert ask("grep", pattern="plain|canary").output == "a:1:plain"
    assert "id_rsa:" not in ask("grep", pattern="canary", path=str(home)).output
    assert ask("read", path="link").status != "success"
    assert CANARY not in ask("read", path=".env").output


def test_no_tool_changes_what_is_protected(ask, project, home):
    config = project.read(".git/config")
    patch = "*** Begin Patch\n*** Delete File: a\n*** Add File: .git/hooks/pre-commit\n+x\n*** End Patch"

    ask("write", path="link", content="x")
    ask("write", path=".git/config", content="x")
    ask("edit", path=".env", old_text="COLOUR", new_text="COLOR")
    ask("apply_patch", patch=patch)

    assert project.read(".git/config") == config
    assert project.files() == {".env": f"COLOUR={CANARY}\n", "a": "plain\n", "link": CANARY}
    assert not (project.root / ".git/hooks/pre-commit").exists()


@pytest.mark.parametrize("mode", [0o755, 0o600])
def test_undo_brings_back_the_bytes_and_the_mode(project, mode):
    file = project.write("f", "a\r\n")
    file.chmod(mode)
    project.call(call("edit", path="f", old_text="a", new_text="b"), call("write", path="f", content="c\n"))

    project.thread.undo()

    assert (project.files(), file.stat().st_mode & 0o777) == ({"f": "a\r\n"}, mode)
