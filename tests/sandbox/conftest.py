import sys

import pytest

from treadle.sandbox.backends import candidates, landlock

from support.sandbox import Box, Site, resolve_to_loopback


@pytest.fixture(params=candidates("auto"))
def box(request, project):
    return Box(project, request.param)


@pytest.fixture(params=[*candidates("auto"), *(["landlock-1", "landlock-2"] if sys.platform == "linux" else [])])
def any_kernel(request, project, monkeypatch):
    """Also as on Linux 5.13 and 5.19, whose Landlock covers much less."""
    backend, _, abi = request.param.partition("-")
    if abi:
        monkeypatch.setattr(landlock, "NEWEST_ABI", int(abi))
    return Box(project, backend)


@pytest.fixture
def repository(project, home):
    (home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    project.write("a.txt", "a\n")
    project.git("init", "-q")
    project.git("add", "-A")
    project.git("commit", "-qm", "first")
    return project


@pytest.fixture
def site(monkeypatch):
    resolve_to_loopback(monkeypatch)
    with Site() as site:
        yield site
