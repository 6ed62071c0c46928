import os
import signal
from contextlib import suppress
from textwrap import dedent

import pytest
from hypothesis import HealthCheck, settings

from treadle import Background
from treadle.base.config import managed
from treadle.models.endpoint import PRESETS, url_override
from treadle.sandbox.backends import candidates
from treadle.testing import ScriptedModel

from support.lifeline import PATIENCE
from support.project import Project
from support.sandbox import sandboxed
from support.server import Server

pytest.register_assert_rewrite("support.sdk")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# Under `nohup` or in the background these are ignored, and the programs that tests start would inherit that.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def bare_server():
    """Where every preset's URL leads, under the preset's name. No settings mention it."""
    with Server() as server:
        yield server


@pytest.fixture
def server(bare_server, home):
    """A scripted HTTP model, which the user's `config.toml` names as `test/m`."""
    bare_server.configure()
    return bare_server


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, bare_server):
    """A scratch home and a clean environment, so that no test meets the user's keys, settings or servers."""
    for name in set(os.environ) - {"PATH", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TREADLE_HOME", str(home / "treadle"))
    monkeypatch.setenv("LANG", "C.UTF-8")
    monkeypatch.setattr(managed, "FILE", tmp_path / "etc/treadle/config.toml")
    for name in PRESETS:
        monkeypatch.setenv(url_override(name), f"{bare_server.root}/{name}/v1")
    monkeypatch.setenv("TREADLE_CHATGPT_ISSUER", f"{bare_server.root}/issuer")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return home


@pytest.fixture
def at_startup(tmp_path, monkeypatch, home):
    """Takes code that each Python process which starts from then on runs first."""

    def add(code):
        (folder := tmp_path / "startup").mkdir(exist_ok=True)
        with (folder / "sitecustomize.py").open("a") as file:
            print(dedent(code), file=file)
        monkeypatch.setenv("PYTHONPATH", str(folder))

    return add


@pytest.fixture
def long_grace(at_startup, monkeypatch):
    """Treadle waits for a cancelled call however busy the machine is: here, and in processes that start after this."""
    monkeypatch.setattr("treadle.kernel.scheduler.CANCEL_GRACE", PATIENCE)
    at_startup(f"from treadle.kernel import scheduler; scheduler.CANCEL_GRACE = {PATIENCE}")


@pytest.fixture
def model():
    return ScriptedModel()


@pytest.fixture
def project(tmp_path, model):
    project = Project(tmp_path / "project", model)
    yield project
    project.close()


@pytest.fixture(params=candidates("auto"))
def backend(request, project):
    """The name of each sandbox backend that works here."""
    sandboxed(project.agent(sandbox_backend=request.param).thread(ephemeral=True)).close()
    return request.param


@pytest.fixture
def threads(project, server):
    """The project's threads in the background. No host outlives the test."""
    yield (background := Background(project.root))
    for status in background.active(everywhere=True):
        if status.pid not in (None, os.getpid()):
            with suppress(ProcessLookupError):
                os.kill(status.pid, signal.SIGKILL)
