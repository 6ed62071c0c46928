import pytest

from treadle.models import discovery
from treadle.models.endpoint import PRESETS
from treadle.runtime import recovery


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(recovery, "FIRST_WAIT", 0)


@pytest.fixture(autouse=True)
def patient_discovery(monkeypatch):
    monkeypatch.setattr(discovery, "DISCOVERY_SECONDS", 30)


@pytest.fixture
def keys(monkeypatch):
    for preset in PRESETS.values():
        for variable in () if preset.account else preset.keys:
            monkeypatch.setenv(variable, f"made-up-{variable}")
