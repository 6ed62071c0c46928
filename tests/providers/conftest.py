import pytest

from treadle.providers import recovery


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(recovery, "FIRST_WAIT", 0)
