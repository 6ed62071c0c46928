import tempfile
import threading
import time

import pytest

from support.batch import obey, prompt_of, write_tasks
from support.server import Status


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


@pytest.fixture
def wait_after_anothers_rate_limit(repository, server, at_startup):
    """Runs a batch, and returns the seconds from one task's 429, which asks for three, to another's next request."""
    second_began, first_waits, times = threading.Event(), threading.Event(), {}
    # A task that waits sends nothing, so it has to be made to say that it has taken the 429 in.
    server.pages["/waits"] = lambda _: first_waits.set() or Status(200)
    at_startup(f"""
        from urllib.request import urlopen
        from treadle.kernel.cancel import CancelToken

        def sleep(self, seconds, sleep=CancelToken.sleep):
            urlopen("{server.root}/waits").close()
            sleep(self, seconds)

        CancelToken.sleep = sleep
    """)

    def script(request):
        if prompt_of(request) == "echo second":
            times["second"] = time.monotonic()
            second_began.set()
            return [first_waits, obey(request)]
        if "limited" not in times:
            second_began.wait()
            times["limited"] = time.monotonic()
            return Status(429, {"error": {"message": "slow down"}}, {"Retry-After": "3"})
        return obey(request)

    def run(*flags):
        server.script = script
        done = repository.treadle("batch", write_tasks(repository, "echo first", "echo second"), *flags)
        assert done.returncode == 0, done.stderr
        return times["second"] - times["limited"]

    return run
