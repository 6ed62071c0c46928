"""Time and memory."""

import statistics
import sys
import time

RSS_UNITS_A_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10
# A child's peak memory starts at its parent's, so a bare interpreter stands between.
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def timed(work, *arguments):
    """The seconds that `work` took, and what it returned."""
    began = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - began, result


def median_ms(seconds):
    return statistics.median(seconds) * 1000


def milliseconds(work, rounds=1):
    """The median time of `work`."""
    return median_ms(timed(work)[0] for _ in range(rounds))


def peak_megabytes(stage, *command):
    """The peak memory of a command's largest process, and the lines that it printed."""
    *lines, peak = stage.run(sys.executable, "-c", _PEAK, *command).splitlines()
    return int(peak) / RSS_UNITS_A_MEGABYTE, lines
