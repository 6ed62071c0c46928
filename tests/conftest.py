import os

import pytest
from hypothesis import settings

from treadle.testing import ScriptedModel

from support.project import Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A scratch home and a clean environment, so that no test meets the user's keys, settings or servers."""
    for name in set(os.environ) - {"PATH", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TREADLE_HOME", str(home / "treadle"))
    monkeypatch.setenv("LANG", "C.UTF-8")
    return home


@pytest.fixture
def model():
    return ScriptedModel()


@pytest.fixture
def project(tmp_path, model):
    project = Project(tmp_path / "project", model)
    yield project
    project.close()
