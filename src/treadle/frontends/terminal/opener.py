"""Opens the app's threads: each in a host process, or if it is ephemeral, in the app's own."""

import argparse
from collections.abc import Collection
from typing import Any

from treadle.frontends.cli import shared
from treadle.host import Background, ThreadClient, ThreadStatus


class ThreadOpener:
    def __init__(self, options: argparse.Namespace) -> None:
        self.agent = shared.open_agent(options, "terminal", interactive=True)
        """It knows the models and the saved threads."""
        self.background = Background(options.cwd)
        self.background.spare = options.host
        self._ephemeral = options.ephemeral
        given = shared.given_settings(options).items()
        self._given = {key: value for key, value in given if value is not None and key != "theme"}
        self._given["worktree"] = options.worktree

    def new(self, **changed: Any) -> ThreadClient:
        if self._ephemeral:
            return ThreadClient.of(self.agent.thread(ephemeral=True, worktree=self._given["worktree"], **changed))
        return self.background.open(face="terminal", **self._given | changed)

    def resume(
        self, id: str | None, *, lift: Collection[str] = (), **changed: Any
    ) -> tuple[ThreadClient, ThreadStatus]:
        """A saved thread under this run's settings, and how it stood."""
        found = self.background.status(id)
        return self.background.attach(found.id, face="terminal", lift=lift, **self._given | changed), found

    def join(self, id: str | None) -> tuple[ThreadClient, ThreadStatus]:
        """A saved thread under its own settings, and how it stood."""
        found = self.background.status(id)
        return self.background.attach(found.id, face="terminal"), found
