"""Loaded by each process of a run. A host has no standard error, so its workers' crashes would go unseen."""

import os
import threading


def _report(crash):
    import traceback

    with open(os.path.join(os.environ["TMPDIR"], "../stderr"), "a") as stderr:
        traceback.print_exception(crash.exc_value, file=stderr)


threading.excepthook = _report
