import pytest

from support.undo import Session, fill


@pytest.fixture(autouse=True)
def patient_close(monkeypatch):
    """Tests look at a store once its thread is closed, however slow the disk is."""
    monkeypatch.setattr("treadle.checkpoints.recorder.CLOSING", 60)


@pytest.fixture
def session(project):
    return Session(project)


@pytest.fixture(params=["walked", "watched"])
def either(request, project):
    """Once in a workspace that is small enough to walk at each call, and once in one that is watched."""
    fill(project, 70 if request.param == "watched" else 0)
    return Session(project)
