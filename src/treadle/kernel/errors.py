"""The failures that Treadle expects. Each message is written for its reader: a user, or the model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from treadle.kernel.messages import Status, Stop

Fault = Literal["transient", "overflow", "quota", "auth", "image", "malformed_call", "refusal", "rejected"]


class TreadleError(Exception):
    """A failure whose message says all that a user needs, so that no face prints a traceback for it."""


class ConfigError(TreadleError):
    """The settings, the flags or an input file are wrong."""


class JournalError(TreadleError):
    """A thread's file cannot be opened or written."""


class ThreadBusy(TreadleError):
    """The thread is in use: by another process, or by a running turn."""


class PromptClosedError(TreadleError):
    """An answer came too late: another was first, or the turn was cancelled."""


class HostGone(TreadleError):
    """The process that had a thread open has ended, so a client's command may or may not have been carried out."""


class LandConflict(TreadleError):
    """A copy's changes to `paths` conflict with those made in the workspace meanwhile. Nothing was changed."""

    def __init__(self, message: str, paths: tuple[str, ...], can_branch: bool = False) -> None:
        super().__init__(message)
        self.paths, self.can_branch = paths, can_branch


class SteerRefused(TreadleError):
    """Input could not be added to a running turn."""

    def __init__(self, reason: Literal["empty", "idle", "other_turn", "not_steerable", "full"], message: str) -> None:
        super().__init__(message)
        self.reason = reason


class ToolError(TreadleError):
    """A call could not be carried out. The message goes to the model, and says what to do next."""

    def __init__(self, message: str, status: Status = "error") -> None:
        super().__init__(message)
        self.status = status


class ProviderError(TreadleError):
    """A model request failed. `fault` decides what may be tried next."""

    def __init__(self, message: str, fault: Fault = "rejected", retry_after: float | None = None) -> None:
        super().__init__(message)
        self.fault = fault
        self.retry_after = retry_after
        self.billed = False
        """Whether the provider may have read the prompt before the request failed."""


class RateLimited(ProviderError):
    """A request met a rate limit, which other threads that use the model would meet too."""


class InvalidRequest(ProviderError):
    """A request was refused as invalid, for no known cause, before any of a reply came."""


class Unreachable(ProviderError):
    """A request found nothing that answers at the provider's address."""


class TurnStopped(TreadleError):
    """A hook ends the turn early, at a budget for example."""

    def __init__(self, message: str, stop: Stop = "limit") -> None:
        super().__init__(message)
        self.stop = stop


class Cancelled(BaseException):
    """The work was cancelled. As with `KeyboardInterrupt`, a tool's `except Exception` does not swallow it."""


def described(error: BaseException) -> str:
    """An expected failure's message, or any other's traceback."""
    if isinstance(error, TreadleError | OSError):
        return str(error)
    import traceback  # noqa: PLC0415

    return "Treadle failed unexpectedly. Please report this:\n" + "".join(traceback.format_exception(error))
