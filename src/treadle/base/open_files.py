"""The system's limit on open files, which a process with many threads outgrows."""

import resource
from contextlib import suppress


def allow_open_files(wanted: int) -> None:
    """Raise the limit as near to `wanted` as the system lets a process go."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
