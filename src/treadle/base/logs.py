"""Keeps libraries' logs off the user's screen. Whatever matters in them reaches the user as a result or a status."""

NOISY = ("mcp", "client", "pypdf", "azure", "botocore", "google.auth")
"""The loggers of libraries that log, with tracebacks, what they then recover from."""


def mute_library_logs(*, own_process: bool) -> None:
    """Mute every library if the process is Treadle's. In another program only `NOISY`, as the rest may be its own."""
    import logging  # noqa: PLC0415

    if own_process and logging.lastResort:
        logging.lastResort.filters = [logging.Filter("treadle")]
    for log in map(logging.getLogger, NOISY):
        if not log.handlers:
            log.addHandler(logging.NullHandler())
