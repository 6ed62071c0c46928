import os
import signal
from contextlib import suppress
from functools import partial

import pytest

from treadle import Background

from support.terminal import HASTY, Terminal

SLOW = pytest.mark.skipif(not os.environ.get("TREADLE_SLOW_TESTS"), reason="TREADLE_SLOW_TESTS=1 runs it")


@pytest.fixture
def launch(project):
    opened = []

    def launch(*words, **options):
        opened.append(Terminal(project.root, *words, **options))
        return opened[-1]

    yield launch
    for terminal in opened:
        terminal.close()
    for status in Background(project.root).active(everywhere=True):
        if status.pid not in (None, os.getpid()):
            with suppress(ProcessLookupError):
                os.kill(status.pid, signal.SIGKILL)


@pytest.fixture
def app(launch, server):
    app = launch()
    app.at_rest()
    return app


@pytest.fixture(params=[60, pytest.param(200, marks=SLOW)])
def window(request, launch, server):
    """`launch`, in a narrow window and in a wide one, with prompts that listen at once."""
    return partial(launch, columns=request.param, rows=30, command=HASTY)
