"""Commands that move between threads or back in one, or take one elsewhere."""

import base64
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle import ConfigError, TreadleError
from treadle.base.config.folders import write_private
from treadle.base.display import plain_text
from treadle.errors import ThreadBusy
from treadle.events import Diff, MessageAdded
from treadle.frontends.commands import Option, undo
from treadle.frontends.export import export, format_of
from treadle.frontends.phrases import counted
from treadle.frontends.terminal import clipboard
from treadle.frontends.terminal.command_context import TerminalContext

MAX_LISTED_THREADS = 500
MIN_ID_CHARS = 6
"""The fewest letters that can name an id. Fewer are a word to search for."""
OF_THE_RUN = ("sandbox", "approval", "max_cost", "max_tokens", "max_steps")
"""The settings whose changes hold in every thread that this run opens."""
OF_THE_THREAD = ("model", "effort", "profile")


def new(context: TerminalContext, _: str) -> None:
    changed = changed_settings(context, OF_THE_RUN + OF_THE_THREAD)
    context.switch(context.app.opener.new(**changed), None, "New thread", stop_jobs=True)


def resume(context: TerminalContext, words: str) -> None:
    changed, saved = changed_settings(context, OF_THE_RUN), context.agent.threads
    thread_id = ""
    with suppress(ConfigError):
        thread_id = saved.get(words).id if len(words) >= MIN_ID_CHARS else ""
    if not thread_id:
        found = saved.search(words, MAX_LISTED_THREADS) if words else saved.list(MAX_LISTED_THREADS)
        options = [Option(t.id, t.title, f"{_ago(t.updated)} · {t.id}") for t in found if t.id != context.view.id]
        if not options:
            missing = f"No other thread in this folder mentions {words}." if words else "There is no other thread here."
            raise TreadleError(missing)
        thread_id = context.pick("Resume which thread?", options)
    thread, found_as = context.app.opener.resume(thread_id, **changed)
    context.switch(thread, found_as, found_as.title, stop_jobs=True)


def detach(context: TerminalContext, _: str) -> None:
    if not context.view.journal_path:
        raise ConfigError("This thread is ephemeral, so it cannot go on without this window.")
    context.later(context.app.loop.quit)


def fork(context: TerminalContext, _: str) -> None:
    changed = changed_settings(context, OF_THE_RUN + OF_THE_THREAD)
    original = _journal(context).stem
    if context.session.running:
        raise ThreadBusy("A turn is running. Wait for it, or press esc to cancel it.")
    copy, _found = context.app.opener.resume(context.agent.threads.fork(original), **changed)
    context.switch(copy, None, shown=context.session.shown, stop_jobs=True)
    context.say(f"You are now in a copy. The original stays as it is: /resume {original}")


def export_thread(context: TerminalContext, name: str) -> None:
    journal, changes = _journal(context), []
    file = context.view.cwd / Path(name.strip("'\"") or f"treadle-{context.view.id}.html").expanduser()
    if not file.parent.is_dir():
        raise ConfigError(f"There is no folder {file.parent}.")
    if file.exists() and (not file.is_file() or file.samefile(journal)):
        raise ConfigError(f"{file} cannot be replaced by an export. Name another file.")
    if file.exists() and not context.pick(f"{file} exists", [Option(False, "Keep it"), Option(True, "Replace it")]):
        return
    with suppress(TreadleError):  # without checkpoints, the journal still has the file tools' changes
        changes = [Diff(diff.path, context.thread.redact(diff.unified)) for diff in context.thread.diff()]
    with context.agent.thread(ephemeral=True, cwd=context.view.cwd) as blank:  # the host is too far for each string
        document = export(journal, format_of(file), changes, blank.redact)
    write_private(file.resolve(), document.encode())
    context.say(f"Wrote {file}")


def copy(context: TerminalContext, _: str) -> None:
    messages = (event.message for event in reversed(context.thread.history()) if isinstance(event, MessageAdded))
    answers = (message.text for message in messages if message.role == "assistant" and message.text.strip())
    if not (answer := plain_text(next(answers, ""))):
        raise TreadleError("There is no answer to copy yet.")
    encoded = base64.b64encode(answer.encode(errors="replace")).decode()
    context.later(lambda: context.app.tty.write(f"\x1b]52;c;{encoded}\x1b\\"))  # this also works over SSH
    clipboard.copy(answer)
    context.say("Sent the last answer to the clipboard, as Markdown.")


def changed_settings(context: TerminalContext, keys: Iterable[str]) -> dict[str, Any]:
    """What the user has set since the launch, to take along."""
    if context.session.running and not context.view.journal_path:
        raise ThreadBusy("An ephemeral thread cannot run on by itself. Wait for its turn, or press esc to cancel it.")
    now, at_launch = context.view.settings, context.agent.settings
    return {key: getattr(now, key) for key in keys if getattr(now, key) != getattr(at_launch, key)}


def _journal(context: TerminalContext) -> Path:
    if not (path := context.view.journal_path):
        raise ConfigError("This thread is ephemeral, so nothing of it is saved.")
    if not context.thread.view().turns:
        raise ConfigError("This thread is still empty.")
    return path


def _ago(when: float) -> str:
    seconds = time.time() - when
    units = (("d", 86_400), ("h", 3_600), ("m", 60))
    return next((f"{seconds // size:.0f}{unit} ago" for unit, size in units if seconds >= size), "just now")


def rewind(context: TerminalContext, _: str) -> None:
    points = sorted(context.thread.points(), key=lambda point: (-point.turn, point.step))
    options = [
        Option(p, f"{'↳ ' if p.step else ''}{p.name} {p.label}", counted(len(p.changes), "file") if p.changes else "")
        for p in points
        if p.changes or not p.step
    ]
    if not options:
        raise TreadleError("There is nothing to go back to yet.")
    undo(context, context.pick("Go back to just before…", options).name)
