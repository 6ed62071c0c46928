"""What a prompt asks for: a command of Treadle's, an MCP server's prompt, or a turn. Skills need no help here."""

from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

import treadle
from treadle import Cancelled, CancelToken, Compaction, ConfigError, Mcp, NoModel, Skills, Turn
from treadle.frontends.acp.content import Draft
from treadle.frontends.acp.outbound import CommandInfo, CommandsUpdate, Hint
from treadle.frontends.acp.session import Session
from treadle.frontends.mcp_prompts import PROMPT_WAIT, fill_prompt
from treadle.frontends.phrases import fenced


class Command(Struct, frozen=True):
    summary: str
    hint: str
    run: Callable[[Session, str, CancelToken], Turn | None]


def _undo(session: Session, to: str, cancel: CancelToken) -> None:
    plan = session.thread.undo(to or None, preview=True)
    agreed = [
        caveat.path
        for caveat in plan.uncertain
        if session.ask(f"{caveat.path}: {caveat.reason}", ["Leave it", "Revert it"], cancel) == "Revert it"
    ]
    done = session.thread.undo(plan.point, uncertain=agreed)
    session.say(fenced(f"Went back to before: {done.point.label[:200]}\n{done.describe()}"))
    session.say("The model has forgotten what followed, though it may still show above. /redo reverses this.")
    session.show_usage()


def _redo(session: Session, _: str, cancel: CancelToken) -> None:
    session.say(fenced(f"Redone.\n{session.thread.redo().describe()}"))
    session.show_usage()


def _diff(session: Session, of: str, cancel: CancelToken) -> None:
    text = "".join(diff.unified for diff in session.thread.diff(of or None))
    session.say(fenced(text, "diff") if text else "No file has changed.")


def _compact(session: Session, focus: str, cancel: CancelToken) -> Turn:
    _ensure_model(session, cancel)
    return session.thread.feature(Compaction).compact(focus)


def _review(session: Session, target: str, cancel: CancelToken) -> Turn:
    _ensure_model(session, cancel)
    return treadle.review(session.thread, target)


COMMANDS = {
    "undo": Command("Revert the last turn, or go back further", "TURN or TURN.STEP (optional)", _undo),
    "redo": Command("Reverse the last undo", "", _redo),
    "diff": Command("Show what the thread changed", "TURN or TURN.STEP (optional)", _diff),
    "compact": Command("Summarise the history to free the window", "what to keep (optional)", _compact),
    "review": Command("Review uncommitted work, or the one named", "COMMIT or BRANCH (optional)", _review),
}


def begin(session: Session, draft: Draft, cancel: CancelToken) -> Turn | None:
    """The turn that was queued, or None for a command that is done already."""
    thread, words, images = session.thread, draft.words, draft.images
    if words.startswith("/") and (parts := words[1:].split(maxsplit=1)):
        name, rest = parts[0], "".join(parts[1:]).strip()
        if command := COMMANDS.get(name.lower()):
            return command.run(session, rest, cancel)
        if ":" in name and name.partition(":")[0] in (mcp := thread.feature(Mcp)).configured:
            words, more = fill_prompt(mcp, name, rest, lambda question: _needed(session, question, cancel), cancel)
            images = [*more, *images]
    _ensure_model(session, cancel)
    return thread.send(draft.text(words), images=images)


def announce(session: Session, *, wait: float = 0) -> None:
    """Send the list of commands if it has changed, after up to `wait` seconds for MCP servers that are starting."""
    thread = session.thread
    known = {name: (command.summary, command.hint) for name, command in COMMANDS.items()}
    for skill in thread.feature(Skills).list():
        known.setdefault(skill.name, (skill.description, "instructions (optional)"))
    for status in thread.feature(Mcp).status(session.closing, wait=wait):
        known |= {f"{each.server}:{each.name}": (each.description, " ".join(each.arguments)) for each in status.prompts}
    commands = [CommandInfo(name, summary, Hint(hint) if hint else None) for name, (summary, hint) in known.items()]
    if commands != session.commands:
        session.commands = commands
        session.client.update(CommandsUpdate(commands))


def introduce(session: Session) -> None:
    """The commands at once, and again with the prompts of the MCP servers when those have started."""
    with suppress(Cancelled):
        announce(session)
        announce(session, wait=PROMPT_WAIT)


def _needed(session: Session, question: str, cancel: CancelToken) -> str:
    if session.client.offers.forms and (answer := session.ask(question, (), cancel)):
        return answer
    raise ConfigError(f"{question}. Write it after the command.")


def _ensure_model(session: Session, cancel: CancelToken) -> None:
    """Ask, unless the thread has a model that can be used."""
    agent = session.thread.agent
    try:
        agent.models.resolve(session.thread.model.id)
    except ConfigError as problem:
        cause = "Several models can be used." if isinstance(problem, NoModel) else str(problem)
        choices = agent.models.usable()
        if not (chosen := choices and session.ask(f"{cause} Which should Treadle use?", choices, cancel)):
            raise
        session.menus.set("model", chosen)
