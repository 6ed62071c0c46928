import pytest

from treadle.base.config.folders import Folders
from treadle.events import Warned
from treadle.policy.trust import is_trusted, trust

CONFIG = 'max_steps = 7\n[[hooks.stop]]\ncommand = "sh scripts/check.sh; true"\n'


def test_a_projects_settings_apply_from_trust_until_it_is_revoked(project):
    project.write(".treadle/config.toml", "max_steps = 7")
    assert project.agent().settings.max_steps is None
    assert project.treadle("trust", "--check").returncode == 1

    assert ".treadle/config.toml" in project.treadle("trust").stdout
    assert project.agent().settings.max_steps == 7

    project.treadle("trust", "--revoke")
    assert project.agent().settings.max_steps is None


@pytest.mark.parametrize(
    ("changed", "still_trusted"),
    [
        (".treadle/config.toml", False),
        (".mcp.json", False),
        (".treadle/hooks/new.sh", False),
        ("scripts/check.sh", False),
        ("server.py", False),
        ("app.py", True),
    ],
)
def test_trust_ends_when_the_settings_or_what_they_run_changes(project, changed, still_trusted):
    project.write(".treadle/config.toml", CONFIG)
    project.write(".mcp.json", '{"mcpServers": {"s": {"command": "python", "args": ["server.py"]}}}')
    for name in ("scripts/check.sh", "server.py", "app.py"):
        project.write(name, "")
    trust(Folders.find(), project.root)

    project.write(changed, "# changed")

    assert is_trusted(Folders.find(), project.root) == still_trusted


def test_ignored_settings_are_warned_of_once(project, model):
    project.write(".treadle/config.toml", CONFIG)
    project.write(".mcp.json", "{}")
    model.replies("one", "two")

    events = [*project.thread.stream("a"), *project.thread.stream("b")]

    (warning,) = (event.message for event in events if isinstance(event, Warned))
    assert ".treadle/config.toml and .mcp.json" in warning
    assert "treadle trust" in warning
