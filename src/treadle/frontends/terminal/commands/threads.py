"""Moving between threads, and taking one elsewhere."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle import Agent, Cancelled, Checkpoints, ConfigError, Thread, ThreadBusy, TreadleError
from treadle.base.config.folders import write_private
from treadle.base.display import plain_text
from treadle.frontends.terminal.command_context import CommandContext
from treadle.frontends.terminal.device.clipboard import copy_sequence, copy_with_desktop
from treadle.frontends.terminal.input.menu import Option

MOST_LISTED = 500
SHORTEST_ID = 6
"""Fewer letters are a word to search for, even if an id starts with them."""
OF_THE_RUN = ("sandbox", "approval", "max_cost", "max_tokens", "max_steps")
"""Changes to these hold in every thread that this run opens."""
OF_THE_THREAD = ("model", "effort", "profile")


def new(desk: CommandContext, _: str) -> None:
    changed = _changed(desk, OF_THE_RUN + OF_THE_THREAD)
    desk.switch(desk.agent.thread(ephemeral=not desk.thread.journal_path, **changed), "New thread")


def resume(desk: CommandContext, words: str) -> None:
    changed, saved = _changed(desk, OF_THE_RUN), desk.agent.threads
    try:
        thread_id = saved.get(words).id if len(words) >= SHORTEST_ID else ""
    except ConfigError:
        thread_id = ""
    if not thread_id:
        found = saved.search(words, MOST_LISTED) if words else saved.list(MOST_LISTED)
        options = [Option(t.id, t.title, f"{_ago(t.updated)} · {t.id}") for t in found if t.id != desk.thread.id]
        if not options:
            raise TreadleError(
                f"No other thread in this folder mentions {words}." if words else "There is no other thread here."
            )
        thread_id = desk.pick("Resume which thread?", options)
    thread = resume_or_fork(desk, desk.agent, thread_id, **changed)
    desk.switch(thread, thread.title)


def resume_or_fork(desk: CommandContext, agent: Agent, thread_id: str | None, **settings: Any) -> Thread:
    try:
        return agent.resume(thread_id, **settings)
    except ThreadBusy as busy:
        desk.say(str(busy))
        if not desk.prompt("Go on in a copy of it?", [Option(True, "Yes"), Option(False, "No")]):
            raise Cancelled from None
        return agent.resume(agent.threads.fork(thread_id), **settings)


def fork(desk: CommandContext, _: str) -> None:
    changed = _changed(desk, OF_THE_RUN + OF_THE_THREAD)
    original = _journal(desk).stem
    desk.switch(desk.agent.resume(desk.agent.threads.fork(original), **changed), recall=False)
    desk.say(f"You are now in a copy. The original stays as it is: /resume {original}")


def rename(desk: CommandContext, title: str) -> None:
    desk.thread.rename(title or desk.ask("What should this thread be called?"))
    desk.say(f"This thread is now called: {desk.thread.title}")


def export_thread(desk: CommandContext, name: str) -> None:
    from treadle.frontends.export import export, format_of

    journal, changes = _journal(desk), []
    file = desk.thread.cwd / Path(name.strip("'\"") or f"treadle-{desk.thread.id}.html").expanduser()
    if not file.parent.is_dir():
        raise ConfigError(f"There is no folder {file.parent}.")
    if file.exists() and (not file.is_file() or file.samefile(journal)):
        raise ConfigError(f"{file} cannot be replaced by an export. Name another file.")
    if file.exists() and not desk.pick(f"{file} exists", [Option(False, "Keep it"), Option(True, "Replace it")]):
        return
    with suppress(TreadleError):  # without checkpoints, the journal still has the file tools' changes
        changes = desk.thread.feature(Checkpoints).diff()
    document = export(journal, format_of(file), changes, desk.thread.redact)
    write_private(file.resolve(), document.encode())
    desk.say(f"Wrote {file}")


def copy(desk: CommandContext, _: str) -> None:
    answers = (m.text for m in reversed(desk.thread.state.messages) if m.role == "assistant" and m.text.strip())
    if not (answer := plain_text(next(answers, ""))):
        raise TreadleError("There is no answer to copy yet.")
    desk.later(lambda: desk.app.tty.write(copy_sequence(answer)))
    copy_with_desktop(answer)
    desk.say("Sent the last answer to the clipboard, as Markdown.")


def _changed(desk: CommandContext, keys: Iterable[str]) -> dict[str, Any]:
    """What the user has set since the launch, to take along. Leaving a thread closes it, so it must be at rest."""
    if desk.thread.status != "idle":
        raise ThreadBusy("A turn is running. Wait for it, or press esc to cancel it.")
    now, at_launch = desk.thread.settings, desk.agent.settings
    return {key: getattr(now, key) for key in keys if getattr(now, key) != getattr(at_launch, key)}


def _journal(desk: CommandContext) -> Path:
    if not (path := desk.thread.journal_path):
        raise ConfigError("This thread is ephemeral, so nothing of it is saved.")
    if not desk.thread.state.turns:
        raise ConfigError("This thread is still empty.")
    return path


def _ago(when: float) -> str:
    seconds = time.time() - when
    units = (("d", 86_400), ("h", 3_600), ("m", 60))
    return next((f"{seconds // size:.0f}{unit} ago" for unit, size in units if seconds >= size), "just now")
