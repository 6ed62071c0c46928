import pytest

from support.undo import Session, fill


@pytest.fixture
def session(project):
    return Session(project)


@pytest.fixture(params=["walked", "watched"])
def either(request, project):
    """Once in a workspace that is small enough to walk at each call, and once in one that is watched."""
    fill(project, 70 if request.param == "watched" else 0)
    return Session(project)
