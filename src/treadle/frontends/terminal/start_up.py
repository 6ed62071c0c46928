"""What happens behind the first prompt: settle trust and the model, and open the thread."""

import argparse
from contextlib import suppress
from pathlib import Path

from treadle import ConfigError
from treadle.base.config.folders import Folders, folder_key, workspace_of
from treadle.base.images import load_image
from treadle.frontends.commands import Option
from treadle.frontends.terminal.command_context import TerminalContext
from treadle.frontends.terminal.layout import wrapped, yellow
from treadle.frontends.terminal.opener import ThreadOpener
from treadle.frontends.terminal.surroundings import Surroundings
from treadle.policy.trust import decline, is_declined, is_trusted, needs_trust, trust


def start_up(context: TerminalContext, options: argparse.Namespace) -> None:
    app, folders, workspace = context.app, Folders.find(), workspace_of(Path(options.cwd))
    _settle_trust(context, folders, workspace)
    app.outbox.images += (load_image(Path(image).expanduser()) for image in options.image)
    app.opener = opener = ThreadOpener(options)
    app.surroundings = Surroundings(opener.background, folders.data / "sockets", app.hear)
    history = folders.data / "history" / f"{folder_key(workspace)}.v1"
    context.later(lambda: app.at_exit.callback(opener.agent.close))
    context.later(lambda: setattr(app.screen.theme, "setting", opener.agent.settings.theme))
    context.later(lambda: app.composer.history.open(history, save=not options.ephemeral))
    if options.attach is not None:
        pressing = (status.id for status in opener.background.active() if status.state not in ("done", "stopped"))
        thread, found = opener.join(options.attach or next(pressing, None))
        context.switch(thread, found, found.title)
    elif options.latest or options.resume is not None:
        context.switch(*opener.resume(options.resume, lift=options.lift))
    else:
        context.switch(opener.new(), None)
    context.ensure_model()


def _settle_trust(context: TerminalContext, folders: Folders, workspace: Path) -> None:
    if not (files := needs_trust(workspace)) or is_trusted(folders, workspace) or is_declined(folders, workspace):
        return
    warning = "This project has settings of its own, which can run programs outside the sandbox."
    context.show([yellow(row) for row in wrapped(warning, context.columns, "? ")])
    context.say("\n".join(f"  {file.relative_to(workspace)}" for file in files))
    choices = [Option(False, "No", "go on without them"), Option(True, "Yes", "use them")]
    if context.prompt("Trust these files?", choices, "Either answer holds until one of them changes."):
        trust(folders, workspace)
    else:
        with suppress(ConfigError, OSError):  # then it is asked again
            decline(folders, workspace)
