import tempfile

import pytest


@pytest.fixture
def repository(project):
    project.write("value.txt", "wrong\n")
    project.git("init", "-q")
    project.git("add", ".")
    project.git("commit", "-qm", "Start")
    return project


@pytest.fixture
def temporary(tmp_path, monkeypatch, home):
    """The folder in which Treadle makes its copies."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder
