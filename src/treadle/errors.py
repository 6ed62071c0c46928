"""Every exception that Treadle raises on purpose. All but `Cancelled` derive from `TreadleError`."""

from treadle.kernel.errors import (
    Cancelled,
    ConfigError,
    HostGone,
    JournalError,
    LandConflict,
    PromptClosedError,
    ProviderError,
    SteerRefused,
    ThreadBusy,
    ToolError,
    TreadleError,
    TurnStopped,
)

__all__ = [
    "Cancelled", "ConfigError", "HostGone", "JournalError", "LandConflict", "PromptClosedError", "ProviderError",
    "SteerRefused", "ThreadBusy", "ToolError", "TreadleError", "TurnStopped",
]  # fmt: skip
