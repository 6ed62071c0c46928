"""What happens behind the first prompt: load the agent, settle trust and the model, and open the thread."""

import argparse
from functools import partial
from pathlib import Path

from treadle import Folders
from treadle.config.folders import folder_key, workspace_of
from treadle.frontends.cli.options import open_agent, open_thread
from treadle.frontends.terminal.commands import command_options
from treadle.frontends.terminal.desk import Desk
from treadle.frontends.terminal.device.style import yellow
from treadle.frontends.terminal.reading.inline import parser
from treadle.frontends.terminal.writing.menu import Option
from treadle.policy.redaction import Redaction
from treadle.policy.trust import is_trusted, needs_trust, trust
from treadle.tools.images import load_image


def start_up(desk: Desk, options: argparse.Namespace) -> None:
    app = desk.app
    try:
        _settle_trust(desk, workspace_of(Path(options.cwd).expanduser().resolve()))
        agent = open_agent(options, "terminal", interactive=True)
        desk.later(lambda: app.at_exit.enter_context(agent))
        app.outbox.images += (load_image(Path(image).expanduser()) for image in options.image)
        thread = open_thread(agent, options)
    except BaseException as error:  # with no thread there is no app
        desk.later(partial(app.fail, error))
        return
    history = agent.folders.data / "history" / f"{folder_key(agent.workspace)}.v1"
    redact = thread.feature(Redaction).redact
    desk.later(lambda: app.composer.history.open(history, redact, save=not options.ephemeral))
    desk.switch(thread)
    app.composer.completion.commands = command_options(desk)
    if options.prompt:
        desk.send(" ".join(options.prompt))
    parser()


def _settle_trust(desk: Desk, workspace: Path) -> None:
    folders = Folders.find()
    if not (files := needs_trust(workspace)) or is_trusted(folders, workspace):
        return
    desk.show([yellow("? This project has settings of its own. They can run programs outside the sandbox.")])
    desk.say("\n".join(f"  {file.relative_to(workspace)}" for file in files))
    choices = [Option(False, "No", "go on without them"), Option(True, "Yes", "until one of these files changes")]
    if desk.prompt("Trust these files?", choices):
        trust(folders, workspace)
