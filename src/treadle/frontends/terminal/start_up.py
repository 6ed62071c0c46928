"""What happens behind the first prompt: load the agent, settle trust and the model, and open the thread."""

import argparse
from pathlib import Path

from treadle import Thread, is_trusted, needs_trust, trust
from treadle.base.config.folders import Folders, folder_key, workspace_of
from treadle.frontends.cli.options import open_agent
from treadle.frontends.terminal.command_context import CommandContext
from treadle.frontends.terminal.commands.models import ensure_model
from treadle.frontends.terminal.device.layout import wrapped
from treadle.frontends.terminal.device.style import yellow
from treadle.frontends.terminal.input.menu import Option


def start_up(desk: CommandContext, options: argparse.Namespace) -> None:
    app = desk.app
    thread = _open_thread(desk, options)
    history = thread.agent.folders.data / "history" / f"{folder_key(thread.workspace)}.v1"
    desk.later(lambda: app.composer.history.open(history, thread.redact, save=not options.ephemeral))
    desk.switch(thread)
    ensure_model(desk)


def _open_thread(desk: CommandContext, options: argparse.Namespace) -> Thread:
    _settle_trust(desk, workspace_of(Path(options.cwd)))
    agent = open_agent(options, "terminal", interactive=True)
    desk.later(lambda: desk.app.at_exit.callback(agent.close))
    if options.image:
        from treadle.base.images import load_image

        desk.app.outbox.images += (load_image(Path(image).expanduser()) for image in options.image)
    if options.latest or options.resume is not None:
        from treadle.frontends.terminal.commands.threads import resume_or_fork

        return resume_or_fork(desk, agent, options.resume)
    return agent.thread(ephemeral=options.ephemeral)


def _settle_trust(desk: CommandContext, workspace: Path) -> None:
    folders = Folders.find()
    if not (files := needs_trust(workspace)) or is_trusted(folders, workspace):
        return
    warning = "This project has settings of its own, which can run programs outside the sandbox."
    desk.show([yellow(row) for row in wrapped(warning, desk.columns, "? ")])
    desk.say("\n".join(f"  {file.relative_to(workspace)}" for file in files))
    choices = [Option(False, "No", "go on without them"), Option(True, "Yes", "until one of these files changes")]
    if desk.prompt("Trust these files?", choices):
        trust(folders, workspace)
