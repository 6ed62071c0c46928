"""Answers a `session/prompt`, which is a turn or a slash command, and lists the commands."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from treadle import CancelToken, ConfigError, Image
from treadle.base.images import image_from_bytes
from treadle.base.jsonrpc import INTERNAL_ERROR, RpcError
from treadle.errors import Cancelled, HostGone
from treadle.features import NoModel
from treadle.frontends import commands
from treadle.frontends.acp import schema
from treadle.frontends.acp.rpc import RpcRequest
from treadle.frontends.acp.session import Session
from treadle.frontends.commands import CommandContext, Option
from treadle.frontends.phrases import fenced
from treadle.host import Commands

T = TypeVar("T")


class PromptContent:
    """The text and images of a prompt. A file is named where the user mentioned it, and its text follows."""

    def __init__(self, blocks: Sequence[schema.Block], cwd: Path) -> None:
        self.images: list[Image] = []
        self._cwd = cwd
        self.attached: list[str] = []
        parts: list[str] = []
        for part in filter(None, map(self._take, blocks)):
            touching = parts and not (parts[-1][-1].isspace() or part[0].isspace())
            parts.append(f"\n{part}" if touching else part)
        self.words = "".join(parts)

    def _take(self, block: schema.Block) -> str:
        match block:
            case schema.TextBlock():
                return block.text
            case schema.LinkBlock():
                return self._mention(block.uri)
            case schema.ImageBlock():
                self.images.append(image_from_bytes(block.data))
                return ""
            case schema.ResourceBlock(resource=resource):
                mention = self._mention(resource.uri)
                if resource.text is not None:
                    self.attached.append(f"{mention} holds:\n{fenced(resource.text)}")
                elif (resource.mime_type or "").startswith("image/") and "svg" not in (resource.mime_type or ""):
                    self.images.append(image_from_bytes(resource.blob, mention))
                elif b"\0" in resource.blob:
                    self.attached.append(f"{mention} is binary, so its contents are not shown.")
                else:
                    self.attached.append(f"{mention} holds:\n{fenced(resource.blob.decode('utf-8-sig', 'replace'))}")
                return mention

    def _mention(self, uri: str) -> str:
        try:
            parts = urlsplit(uri)
        except ValueError as error:
            raise ConfigError(f"{uri!r:.200} is not a URI: {error}.") from None
        if parts.scheme != "file":
            return uri
        lines = f"#{parts.fragment}" if parts.fragment else ""
        return f"@{unquote(parts.path).removeprefix(f'{self._cwd}/')}{lines}"


class EditorContext(CommandContext):
    def __init__(self, session: Session, cancel: CancelToken) -> None:
        self._session, self.cancel, self._models = session, cancel, session.shared_agent.agent.models

    @property
    def thread(self) -> Commands:
        return self._session.thread

    def say(self, text: str) -> None:
        self._session.say(fenced(text.strip()))

    def show_diffs(self, of: str) -> None:
        patch = "".join(diff.unified for diff in self.thread.diff(of or None))
        self._session.say(fenced(patch, "diff") if patch else fenced("No file has changed."))

    def ask(self, question: str) -> str:
        if self._session.client.offers.forms and (answer := self._session.ask(question, (), self.cancel)):
            return answer
        raise ConfigError(f"{question}. Write it after the command.")

    def pick(self, question: str, options: Sequence[Option[T]]) -> T | None:
        label = self._session.ask(question, [option.label for option in options], self.cancel)
        return next((option.value for option in options if option.label == label), None)

    def ensure_model(self) -> None:
        try:
            if not self._session.client.joined:  # its own process has the keys
                self._models.resolve((view := self.view).model or view.settings.model)
        except ConfigError as problem:
            cause = "Several models can be used." if isinstance(problem, NoModel) else str(problem)
            question, choices = f"{cause} Which should Treadle use?", self._models.usable()
            if not (chosen := choices and self._session.ask(question, choices, self.cancel)):
                raise
            self._session.config.set("model", chosen)

    def after_undo(self, prompt: str) -> None:
        self._session.say("The model has forgotten what followed, though it may still show above.")


def announce(session: Session, *, wait: float = 0) -> None:
    """Send the list of commands if it has changed, after up to `wait` seconds for MCP servers that are starting."""
    known = commands.offered(commands.SHARED_COMMANDS, session.thread, wait, session.closing)
    listed: list[dict[str, object]] = [
        {"name": name, "description": summary, "input": {"hint": hint} if hint else None}
        for name, (summary, hint) in known.items()
    ]
    if listed != session.commands:
        session.commands = listed
        session.client.update("available_commands_update", availableCommands=listed)


def introduce(session: Session) -> None:
    """Announce the commands at once, and again with the prompts of the MCP servers when those have started."""
    with suppress(Cancelled, HostGone):
        announce(session)
        announce(session, wait=commands.PROMPT_WAIT)


def answer(session: Session, request: RpcRequest) -> str:
    """Run a prompt, send all its updates, and return its stop reason. A cancelled one never ends in an error."""
    try:
        return _run(session, request)
    except (Cancelled, Exception) as error:
        if isinstance(error, Cancelled) or request.cancel.cancelled:
            return "cancelled"
        raise
    finally:
        session.flush()
        request.afterwards = lambda: announce(session)


def _run(session: Session, request: RpcRequest) -> str:
    content = PromptContent(request.param("prompt", list[schema.Block]), session.cwd)
    session.queuing = request.cancel
    request.cancel.check()
    if not (turn := _begin(session, EditorContext(session, request.cancel), content)):
        session.show_usage()
        return "end_turn"
    result = session.outcome(turn, request.cancel, request.under_way.set)
    request.cancel.check()
    if result.stop == "error":
        raise RpcError(INTERNAL_ERROR, result.error)
    if result.stop == "refusal" and turn in commands.user_prompts(session.thread):
        return "end_turn"  # a client takes `refusal` to mean that the prompt has left the history
    return "max_turn_requests" if result.stop == "limit" else result.stop


def _begin(session: Session, context: EditorContext, content: PromptContent) -> str | None:
    """The id of the turn that was queued, or None for a command that is done already."""
    name, words = commands.split_command(content.words)
    if command := commands.SHARED_COMMANDS.get(name.lower()):
        return command.run(context, words)
    text, images = commands.message_for(context, content.words) or (content.words, [])
    context.ensure_model()
    return session.send("\n\n".join([text, *content.attached]), [*images, *content.images])
