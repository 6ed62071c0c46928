"""Threads in the background: each in a host process of its own, with any number of clients."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.api.serving.commands import Commands, JobInfo, ThreadSnapshot, ThreadView
    from treadle.host.background import Background
    from treadle.host.client import ThreadClient
    from treadle.journal.status import OpenPrompt, ThreadState, ThreadStatus

__all__ = [
    "Background", "Commands", "JobInfo", "OpenPrompt", "ThreadClient", "ThreadSnapshot", "ThreadState",
    "ThreadStatus", "ThreadView",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Each name loads when first used, since starting or listing threads needs nothing of the agent."""
        if name not in __all__:
            raise AttributeError(f"module 'treadle.host' has no attribute {name!r}")
        modules = ("journal.status", "host.background", "api.serving.commands", "host.client")
        loaded = (vars(import_module(f"treadle.{module}")) for module in modules)
        return next(names[name] for names in loaded if name in names)
