"""What happens behind the first prompt: load the agent, settle trust and the model, and open the thread."""

import argparse
from pathlib import Path
from typing import Any

from treadle import Agent, Thread
from treadle.base.config.folders import Folders, folder_key, workspace_of
from treadle.base.images import load_image
from treadle.errors import Cancelled, ThreadBusy
from treadle.frontends.cli.shared import open_agent
from treadle.frontends.commands import Option
from treadle.frontends.terminal.command_context import TerminalContext
from treadle.frontends.terminal.layout import wrapped, yellow
from treadle.policy.trust import is_trusted, needs_trust, trust


def start_up(context: TerminalContext, options: argparse.Namespace) -> None:
    app = context.app
    thread = _open_thread(context, options)
    history = thread.agent.folders.data / "history" / f"{folder_key(thread.workspace)}.v1"
    context.later(lambda: app.composer.history.open(history, thread.redact, save=not options.ephemeral))
    context.switch(thread)
    context.ensure_model()


def _open_thread(context: TerminalContext, options: argparse.Namespace) -> Thread:
    _settle_trust(context, workspace_of(Path(options.cwd)))
    agent = open_agent(options, "terminal", interactive=True)
    context.later(lambda: context.app.at_exit.callback(agent.close))
    context.app.outbox.images += (load_image(Path(image).expanduser()) for image in options.image)
    if options.latest or options.resume is not None:
        return resume_or_fork(context, agent, options.resume, lift=options.lift)
    return agent.thread(ephemeral=options.ephemeral)


def _settle_trust(context: TerminalContext, workspace: Path) -> None:
    folders = Folders.find()
    if not (files := needs_trust(workspace)) or is_trusted(folders, workspace):
        return
    warning = "This project has settings of its own, which can run programs outside the sandbox."
    context.show([yellow(row) for row in wrapped(warning, context.columns, "? ")])
    context.say("\n".join(f"  {file.relative_to(workspace)}" for file in files))
    choices = [Option(False, "No", "go on without them"), Option(True, "Yes", "until one of these files changes")]
    if context.prompt("Trust these files?", choices):
        trust(folders, workspace)


def resume_or_fork(context: TerminalContext, agent: Agent, thread_id: str | None, **settings: Any) -> Thread:
    try:
        return agent.resume(thread_id, **settings)
    except ThreadBusy as busy:
        context.say(str(busy))
        if not context.prompt("Go on in a copy of it?", [Option(True, "Yes"), Option(False, "No")]):
            raise Cancelled from None
        return agent.resume(agent.threads.fork(thread_id), **settings)
