import os
import select
import signal

import pytest


@pytest.fixture
def kill(threads):
    """Ends a thread's process as `kill -9` does, and waits until it is gone."""

    def kill(thread_id):
        with threads.attach(thread_id) as client:
            process = os.pidfd_open(pid := client.view().pid)
            os.kill(pid, signal.SIGKILL)
            select.select([process], [], [])
            os.close(process)
        threads.wait(thread_id)  # a child that it was just starting still has its socket and its journal

    if not hasattr(os, "pidfd_open"):
        pytest.skip("This system cannot wait for another's child")
    return kill
