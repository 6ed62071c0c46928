"""The slash commands that the terminal and editors share, with those that skills and MCP servers add."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from msgspec import Struct

from treadle import CancelToken, ConfigError, Image
from treadle.events import MessageAdded, Text
from treadle.frontends.phrases import counted, shortened

if TYPE_CHECKING:
    from treadle import Undo
    from treadle.features import McpPrompt
    from treadle.host import Commands

T = TypeVar("T")
C = TypeVar("C", bound="CommandContext", contravariant=True)
PROMPT_WAIT = 60
"""Seconds to wait for an MCP server that is starting."""


class Option(Struct, Generic[T], frozen=True):
    value: T
    label: str
    detail: str = ""


class UndoScope(Struct, frozen=True):
    """What an undo takes back."""

    files: bool = True
    conversation: bool = True
    keep: tuple[str, ...] = ()


class CommandContext(Protocol):
    """A front end's ways to show and to ask. A command has a worker of its own, so asking simply blocks."""

    cancel: CancelToken

    @property
    def thread(self) -> Commands: ...

    def say(self, text: str) -> None: ...

    def show_diffs(self, of: str) -> None:
        """Show what the thread changed, or the turn or step that `of` names."""

    def ask(self, question: str) -> str: ...

    def pick(self, question: str, options: Sequence[Option[T]]) -> T | None: ...

    def ensure_model(self) -> None:
        """Have the user give the thread a model if it has none that can be used, or raise `ConfigError`."""

    def choose_undo_scope(self, plan: Undo) -> UndoScope:
        return UndoScope()

    def after_undo(self, prompt: str) -> None:
        """Follow up an undo. `prompt` is the user's message that it removed, if it went back to before a turn."""


class SlashCommand(Struct, Generic[C], frozen=True):
    arguments: str
    summary: str
    run: Callable[[C, str], object]
    """The function of the context and the words after the name. It returns the id of a turn, if it queues one."""


def undo(context: CommandContext, to: str) -> None:
    thread = context.thread
    plan = thread.undo(to or None, preview=True)
    context.say(f"Going back to before: {shortened(plan.point.label, 200)}\n{plan.describe()}")
    scope = context.choose_undo_scope(plan)
    choices = [Option(False, "Leave it"), Option(True, "Revert it")]
    agreed = [c.path for c in plan.uncertain if scope.files and context.pick(f"{c.path}: {c.reason}", choices)]
    before = _said(thread)
    done = thread.undo(
        plan.point, files=scope.files, conversation=scope.conversation, keep=scope.keep, uncertain=agreed
    )
    if scope.files and done.describe() != plan.describe():
        context.say(f"\nWhat was done:\n{done.describe()}")
    context.say(f"Went back: {_outcome(done)}. /redo reverses this.")
    kept = _said(thread)
    context.after_undo("" if plan.point.step else next((text for id, text in before.items() if id not in kept), ""))


def _said(thread: Commands) -> dict[str, str]:
    """The user's prompts in the history, by id."""
    messages = (event.message for event in thread.history() if isinstance(event, MessageAdded))
    return {message.id: message.text for message in messages if (message.role, message.kind) == ("user", "said")}


def _redo(context: CommandContext, _: str) -> None:
    done = context.thread.redo()
    context.say(f"{done.describe()}\nRedone: {_outcome(done)}.")


def _outcome(done: Undo) -> str:
    files = counted(len(done.changes), "file") if done.changes else ""
    return " and ".join(filter(None, (files, "the conversation" if done.conversation else ""))) or "nothing changed"


def _compact(context: CommandContext, focus: str) -> str:
    context.ensure_model()
    return context.thread.compact(focus)


def _review(context: CommandContext, target: str) -> str:
    context.ensure_model()
    return context.thread.review(target)


SHARED_COMMANDS: dict[str, SlashCommand[CommandContext]] = {
    "undo": SlashCommand("[TURN[.STEP]]", "Revert the last turn, or go back further", undo),
    "redo": SlashCommand("", "Reverse the last undo", _redo),
    "diff": SlashCommand("[TURN[.STEP]]", "Show what the thread changed", lambda it, of: it.show_diffs(of)),
    "compact": SlashCommand("[FOCUS]", "Summarise the history to free the window", _compact),
    "review": SlashCommand("[COMMIT|BRANCH]", "Review uncommitted work, or the one named", _review),
}


def split_command(line: str) -> tuple[str, str]:
    """The name and the words of `/NAME WORDS`. The name is empty if the line is no command."""
    name, *words = line[1:].split(maxsplit=1) or [""]
    return name if line.startswith("/") else "", "".join(words).strip()


def offered(
    table: dict[str, SlashCommand[Any]], thread: Commands, wait: float = 0, cancel: CancelToken | None = None
) -> dict[str, tuple[str, str]]:
    """The summary and arguments of each command, skill and MCP prompt, by name."""
    found = {name: (command.summary, command.arguments) for name, command in table.items()}
    for skill in thread.skills():
        found.setdefault(skill.name, (skill.description, "[INSTRUCTIONS]"))
    prompts = (prompt for server in thread.mcp_status(wait=wait, cancel=cancel) for prompt in server.prompts)
    return found | {f"{each.server}:{each.name}": (each.description, " ".join(each.arguments)) for each in prompts}


def message_for(context: CommandContext, line: str) -> tuple[str, list[Image]] | None:
    """The text and images to send for a line that names a skill or an MCP prompt, or None if it names neither."""
    name, words = split_command(line)
    if name and any(skill.name == name.lower() for skill in context.thread.skills()):
        return line, []  # the thread expands a skill itself
    if ":" in name and name.partition(":")[0] in (server.name for server in context.thread.mcp_status()):
        return _filled_prompt(context, name, words)
    return None


def _filled_prompt(context: CommandContext, name: str, words: str) -> tuple[str, list[Image]]:
    """An MCP prompt's text and images. The words fill its arguments in order, and the user is asked for the rest."""
    thread, cancel = context.thread, context.cancel

    def find(wait: float) -> McpPrompt | None:
        prompts = (prompt for status in thread.mcp_status(wait=wait, cancel=cancel) for prompt in status.prompts)
        return next((prompt for prompt in prompts if f"{prompt.server}:{prompt.name}" == name), None)

    if not (prompt := find(0) or find(PROMPT_WAIT)):
        raise ConfigError(f"There is no prompt /{name}. `treadle mcp list` shows the servers.")
    values = words.split(maxsplit=max(len(prompt.arguments) - 1, 0))
    arguments = dict(zip(prompt.arguments, values, strict=False))
    arguments |= {each: context.ask(f"{name} needs: {each}") for each in prompt.required if each not in arguments}
    items = thread.mcp_prompt(prompt.server, prompt.name, arguments, cancel=cancel)
    text = "\n\n".join(item.text for item in items if isinstance(item, Text))
    return text, [item for item in items if isinstance(item, Image)]
