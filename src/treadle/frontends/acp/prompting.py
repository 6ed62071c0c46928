"""Answers a `session/prompt`, which is a turn or a slash command, and lists the commands."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

from treadle import CancelToken, ConfigError, Mcp, Thread, TurnFinished, Undo
from treadle.base.jsonrpc import INTERNAL_ERROR, RpcError
from treadle.errors import Cancelled
from treadle.events import Diff
from treadle.extend import Turn
from treadle.features import NoModel
from treadle.frontends.acp.client import PromptContent
from treadle.frontends.acp.rpc import RpcRequest
from treadle.frontends.acp.schema import Block, CommandsUpdate
from treadle.frontends.acp.session import Session
from treadle.frontends.command_context import CommandContext, Option, UndoScope
from treadle.frontends.commands import PROMPT_WAIT, SHARED_COMMANDS, message_for, offered, split_command
from treadle.frontends.phrases import fenced

T = TypeVar("T")


class EditorContext(CommandContext):
    def __init__(self, session: Session, cancel: CancelToken) -> None:
        self._session, self.cancel = session, cancel

    @property
    def thread(self) -> Thread:
        return self._session.thread

    def say(self, text: str) -> None:
        self._session.say(fenced(text.strip()))

    def show_diffs(self, diffs: Sequence[Diff]) -> None:
        self._session.say(fenced("".join(diff.unified for diff in diffs), "diff"))

    def ask(self, question: str) -> str:
        if self._session.client.offers.forms and (answer := self._session.ask(question, (), self.cancel)):
            return answer
        raise ConfigError(f"{question}. Write it after the command.")

    def pick(self, question: str, options: Sequence[Option[T]]) -> T | None:
        label = self._session.ask(question, [option.label for option in options], self.cancel)
        return next((option.value for option in options if option.label == label), None)

    def choose_model(self, problem: ConfigError) -> None:
        cause = "Several models can be used." if isinstance(problem, NoModel) else str(problem)
        choices = self.thread.agent.models.usable()
        if not (chosen := choices and self._session.ask(f"{cause} Which should Treadle use?", choices, self.cancel)):
            raise problem
        self._session.config.set("model", chosen)

    def choose_undo_scope(self, plan: Undo) -> UndoScope:
        return UndoScope()

    def after_undo(self, prompt: str) -> None:
        self._session.say("The model has forgotten what followed, though it may still show above.")


def announce(session: Session, *, wait: float = 0) -> None:
    """Send the list of commands if it has changed, after up to `wait` seconds for MCP servers that are starting."""
    servers = session.thread.feature(Mcp).status(session.closing, wait=wait)
    known = offered(SHARED_COMMANDS, session.thread, [prompt for server in servers for prompt in server.prompts])
    commands: list[dict[str, object]] = [
        {"name": name, "description": summary, "input": {"hint": hint} if hint else None}
        for name, (summary, hint) in known.items()
    ]
    if commands != session.commands:
        session.commands = commands
        session.client.update(CommandsUpdate(commands))


def introduce(session: Session) -> None:
    """Announce the commands at once, and again with the prompts of the MCP servers when those have started."""
    with suppress(Cancelled):
        announce(session)
        announce(session, wait=PROMPT_WAIT)


def answer(session: Session, request: RpcRequest) -> str:
    """Run a prompt, send all its updates, and return its stop reason. A cancelled one never ends in an error."""
    try:
        return _run(session, request)
    except Cancelled:
        return "cancelled"
    except Exception:
        if request.cancel.cancelled:
            return "cancelled"
        raise
    finally:
        session.flush()
        request.afterwards = lambda: announce(session)


def _run(session: Session, request: RpcRequest) -> str:
    content = PromptContent(request.param("prompt", list[Block]), session.thread.cwd)
    request.cancel.check()
    latest = _latest_prompt(session.thread)
    if not (turn := _begin(EditorContext(session, request.cancel), content)):
        session.show_usage()
        return "end_turn"
    with request.cancel.on_cancel(turn.cancel.cancel):
        request.under_way.set()
        result = turn.wait()
    request.cancel.check()
    return _reason(result, kept=_latest_prompt(session.thread) != latest)


def _begin(context: EditorContext, content: PromptContent) -> Turn | None:
    """The turn that was queued, or None for a command that is done already."""
    name, words = split_command(content.words)
    if command := SHARED_COMMANDS.get(name.lower()):
        return turn if isinstance(turn := command.run(context, words), Turn) else None
    text, images = message_for(context, content.words) or (content.words, [])
    context.ensure_model()
    return context.thread.send(content.text(text), images=[*images, *content.images])


def _reason(result: TurnFinished, *, kept: bool) -> str:
    match result.stop:
        case "error":
            raise RpcError(INTERNAL_ERROR, result.error)
        case "limit":
            return "max_turn_requests"
        case "refusal" if kept:  # a client takes `refusal` to mean that the prompt has left the history
            return "end_turn"
    return result.stop


def _latest_prompt(thread: Thread) -> str | None:
    return next((m.id for m in reversed(thread.state.messages) if (m.role, m.kind) == ("user", "said")), None)
