"""The board: every active thread, with the ways to answer it, stop it or go to it."""

from contextlib import suppress
from functools import partial
from typing import cast

from treadle import ApprovalRequested, QuestionAsked, TreadleError
from treadle.errors import Cancelled
from treadle.events import Choice, PendingAnswer
from treadle.frontends.commands import Option
from treadle.frontends.phrases import counted, dollars
from treadle.frontends.terminal.command_context import TerminalContext
from treadle.frontends.terminal.input.prompts import prompt_for
from treadle.host import ThreadStatus

OPEN, IN_WORDS, STOP = object(), object(), object()


def board(context: TerminalContext, _: str) -> None:
    threads = context.app.opener.background
    while (id := context.pick_live("Threads", partial(_options, context))) and id != context.view.id:
        with suppress(Cancelled):  # back to the board
            if not (status := threads.status(id)).prompts or _answer(context, status):
                _open(context, id)
                return


def _options(context: TerminalContext) -> list[Option[str]]:
    active = {status.id: status for status in context.app.opener.background.active(everywhere=True)}
    ended = (status for id, status in context.app.surroundings.others.items() if id not in active)
    return [Option(it.id, f"{it.state}: {it.title}", _detail(context, it)) for it in (*active.values(), *ended)]


def _detail(context: TerminalContext, status: ThreadStatus) -> str:
    facts = (
        "this one" if status.id == context.view.id else "",
        status.prompts[0].subject if status.prompts else status.doing,
        dollars(status.cost) if status.cost else "",
        counted(status.changed, "file") if status.changed else "",
        "" if status.folder == str(context.agent.cwd) else status.folder,
    )
    return " · ".join(filter(None, facts))


def _answer(context: TerminalContext, status: ThreadStatus) -> bool:
    """Show a thread's oldest prompt in full, and answer it. True if the user wants the thread itself instead."""
    threads, id, it = context.app.opener.background, status.id, status.prompts[0]
    asked: ApprovalRequested | QuestionAsked = QuestionAsked(PendingAnswer(), "", it.subject, it.choices)
    if it.tool:
        choices = cast(tuple[Choice, ...], it.choices)
        asked = ApprovalRequested(PendingAnswer(), "", it.tool, it.subject, it.reason, it.rules, choices, it.diffs)
    context.say(f"In the thread: {status.title}")
    context.later(lambda: context.app.scrollback.show(asked))
    prompt = prompt_for(asked, str)
    answers = [Option(option.value, label) for option, label in zip(prompt.menu.options, prompt.labels, strict=True)]
    others = [Option(IN_WORDS, prompt.invitation.capitalize()), Option(STOP, "Stop the thread")]
    context.say("\n".join(prompt.notes))
    options = [Option(OPEN, "Open the thread"), *(answer for answer in answers if answer.value), *others]
    if (chosen := context.pick(prompt.title, options)) is STOP:
        threads.stop(id)
    elif chosen is not OPEN:
        words = context.ask(prompt.title) if chosen is IN_WORDS else getattr(chosen, "choice", chosen)
        threads.answer(id, str(words), prompt_id=it.id)
        context.say(f"  Answered: {words}")
    return chosen is OPEN


def _open(context: TerminalContext, id: str) -> None:
    if not context.view.journal_path and context.view.turns:
        raise TreadleError("This thread is ephemeral, so leaving it would end it. Use /resume if you mean that.")
    thread, found = context.app.opener.join(id)
    context.switch(thread, found, found.title)
