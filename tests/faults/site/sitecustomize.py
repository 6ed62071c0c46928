"""Loaded by each process of a run. It reports crashes, since a host has no standard error, and lights the fuse."""

import os
import sys
import threading
from itertools import count

RUN = os.path.join(os.environ["TMPDIR"], "..")
CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.chmod", "os.link", "os.symlink"}


def _report(crash):
    import traceback

    with open(f"{RUN}/stderr", "a") as stderr:
        traceback.print_exception(crash.exc_value, file=stderr)


def _die_after(changes, seconds, paths):
    """So long after so many changes to such paths, an alarm that nothing handles ends this process, as a kill would."""
    import re
    import signal

    made = count(1)

    def notice(event, arguments):
        is_change = event in CHANGES or (event == "open" and arguments[2] & os.O_CREAT)
        if is_change and re.search(paths, str(arguments[0])) and next(made) == int(changes):
            signal.setitimer(signal.ITIMER_REAL, float(seconds))

    sys.addaudithook(notice)


threading.excepthook = _report
if os.path.exists(f"{RUN}/fuse"):
    with open(f"{RUN}/fuse") as fuse:
        _die_after(*fuse.read().split())
