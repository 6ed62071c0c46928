"""Commands for a thread that works in a copy of the workspace."""

from collections.abc import Iterator
from contextlib import contextmanager

from treadle import ConfigError
from treadle.errors import LandConflict
from treadle.frontends import phrases
from treadle.frontends.commands import Option
from treadle.frontends.terminal.command_context import TerminalContext
from treadle.host import Background


def land(context: TerminalContext, words: str) -> None:
    first, _, name = words.removeprefix("--").partition(" ")
    if first not in ("", "branch"):
        raise ConfigError("Write /land, or /land branch [NAME].")
    try:
        _land(context, name.strip() or bool(first))
    except LandConflict as conflict:
        context.say(str(conflict))
        options = [Option(True, "Let the thread resolve it, in its copy")]
        if conflict.can_branch:
            options.append(Option(False, "Put its work on a branch"))
        if context.pick("What now?", options):
            with _reopening(context) as threads:
                threads.resolve(context.view.id)
            context.say("Your changes are merged into the copy. When the thread has finished, /land again.")
        else:
            _land(context, True)


def discard(context: TerminalContext, _: str) -> None:
    status = context.app.opener.background.status(context.view.id)
    question = f"Delete the copy for good, with its changes to {phrases.counted(status.changed, 'file')}?"
    if not status.copy or context.pick(question, [Option(False, "Keep it"), Option(True, "Delete it")]):
        with _reopening(context) as threads:
            threads.discard(status.id)
        context.say(phrases.COPY_GONE)


def _land(context: TerminalContext, branch: str | bool) -> None:
    with _reopening(context) as threads:
        landing = threads.land(context.view.id, branch=branch)
    context.say("\n".join(phrases.landed(landing, "/undo")))


@contextmanager
def _reopening(context: TerminalContext) -> Iterator[Background]:
    """A block that may end the thread's host, after which the thread is opened again, wherever it now works."""
    if not (session := context.session).view.journal_path:
        raise ConfigError("This thread is ephemeral, so it has no copy.")
    session.ended = True
    try:
        yield context.app.opener.background
    finally:
        context.switch(context.app.opener.join(session.view.id)[0], None, shown=session.shown)
