"""Plan mode, and the choice with which a plan ends."""

from collections.abc import Callable
from functools import partial
from typing import Any

from treadle import ConfigError
from treadle.frontends.commands import Option
from treadle.frontends.terminal.app import App
from treadle.frontends.terminal.command_context import TerminalContext
from treadle.frontends.terminal.commands import threads
from treadle.frontends.terminal.input.prompts import PLAN, Prompt

GO_AHEAD = "Carry out the plan."


def plan(context: TerminalContext, task: str) -> None:
    """Enter or leave plan mode. With a task, enter it and send that."""
    if context.view.profile == PLAN and not task:
        _leave(context)
    elif context.view.profile != PLAN:
        context.session.before_planning = context.view.settings.profile
        context.thread.configure(profile=PLAN)
    if task:
        context.send(task)
    elif context.session.running:
        context.say("The mode changes at the next step.")


def offer(app: App, text: str) -> None:
    """Ask what to do with the plan that a turn has ended in."""

    def answer(chosen: str | Callable[[TerminalContext], object]) -> None:
        if callable(chosen):
            app.start(chosen, "Starting")
        elif chosen:
            app.outbox.enter(chosen)

    options: list[Option[Any]] = [
        Option(_here, "Yes", "leave plan mode, and do it here"),
        Option(_in_background, "Yes, in the background", "and start a new thread here"),
        Option(partial(_edit, text), "Edit it first"),
        Option("", "No", "go on planning"),
    ]
    prompt = Prompt(PLAN, "Carry out this plan?", options, answer)
    prompt.from_words, prompt.invitation = str, "type what to change"
    app.prompts.add(prompt)


def _leave(context: TerminalContext) -> None:
    context.thread.configure(profile=context.session.before_planning)


def _here(context: TerminalContext) -> None:
    _leave(context)
    context.send(GO_AHEAD)


def _in_background(context: TerminalContext) -> None:
    if not context.view.journal_path:
        raise ConfigError("This thread is ephemeral, so it cannot go on without this window.")
    _leave(context)
    context.thread.send(GO_AHEAD)
    changed = threads.changed_settings(context, (*threads.OF_THE_RUN, "model", "effort"))
    context.switch(context.app.opener.new(**changed), None, "New thread")
    context.say("The plan is being carried out in the background. Ctrl+t shows it.")


def _edit(text: str, context: TerminalContext) -> None:
    _leave(context)
    context.later(lambda: context.app.controls.edit_outside(f"Carry out this plan:\n\n{text}"))
