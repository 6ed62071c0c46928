"""The slash commands that the terminal and editors share, with those that skills and MCP servers add."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from msgspec import Struct

from treadle import CancelToken, ConfigError, Image
from treadle.events import MessageAdded, Text
from treadle.frontends.phrases import counted, dollars, hit_rate, shortened

if TYPE_CHECKING:
    from treadle import Undo
    from treadle.features import McpPrompt
    from treadle.host import Commands, ThreadView

T = TypeVar("T")
C = TypeVar("C", bound="CommandContext", contravariant=True)
PROMPT_WAIT = 60
"""Seconds to wait for an MCP server that is starting."""
LIMITS = {"cost": "max_cost", "tokens": "max_tokens", "steps": "max_steps"}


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

    @property
    def view(self) -> ThreadView:
        return self.thread.view()

    def say(self, text: str) -> None: ...

    def table(self, rows: Sequence[tuple[str, str]]) -> None:
        self.say("\n".join(f"{name}: {meaning}" for name, meaning in rows))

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
    run: Callable[[C, str], str | None]
    """The function of the context and the words after the name. It returns the id of a turn, if it queues one."""


def undo(context: CommandContext, to: str) -> None:
    thread = context.thread
    plan = thread.undo(to or None, preview=True)
    context.say(f"Going back to before: {shortened(plan.point.label, 200)}\n{plan.describe()}")
    scope = context.choose_undo_scope(plan)
    choices = [Option(False, "Leave it"), Option(True, "Revert it")]
    agreed = [c.path for c in plan.uncertain if scope.files and context.pick(f"{c.path}: {c.reason}", choices)]
    before = user_prompts(thread)
    done = thread.undo(
        plan.point, files=scope.files, conversation=scope.conversation, keep=scope.keep, uncertain=agreed
    )
    if scope.files and done.describe() != plan.describe():
        context.say(f"\nWhat was done:\n{done.describe()}")
    context.say(f"Went back: {_outcome(done)}. /redo reverses this.")
    kept = user_prompts(thread)
    context.after_undo("" if plan.point.step else next((text for id, text in before.items() if id not in kept), ""))


def user_prompts(thread: Commands) -> dict[str, str]:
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


def _budget(context: CommandContext, words: str) -> None:
    changes: dict[str, str | None] = {}
    match words.lower().replace(",", "").split():
        case ["off"]:
            changes = dict.fromkeys(LIMITS.values())
        case [kind, amount] if kind in LIMITS:
            changes = {LIMITS[kind]: None if amount == "off" else amount.removeprefix("$")}
        case [_, *_]:
            raise ConfigError("Write /budget cost 2.50, /budget tokens 500000, /budget steps 40, or /budget off.")
    context.thread.configure(**changes)
    limits = {kind: changes.get(key, getattr(context.view.settings, key)) for kind, key in LIMITS.items()}
    units = {"cost": "${}", "tokens": "{}", "steps": "{} a turn"}
    context.table([(kind, units[kind].format(limit) if limit else "no limit") for kind, limit in limits.items()])


def _pin(context: CommandContext, note: str) -> None:
    if note or not (pins := context.thread.context()[1]):
        context.thread.pin(note or context.ask("What should the model never lose?"))
        context.say("Pinned. The model keeps it word for word, through every compaction.")
    elif chosen := context.pick("Unpin which note?", [Option(pin, pin) for pin in pins]):
        context.thread.pin(chosen, pinned=False)
        context.say("Unpinned.")


def _usage(context: CommandContext, _: str) -> None:
    state = context.thread.view()
    used = state.usage
    rows = [
        ("turns", f"{state.turns:,}, in {state.steps:,} steps"),
        ("input", f"{used.input_tokens:,} tokens, {hit_rate(used):.0%} cached"),
        ("output", f"{used.output_tokens:,} tokens, {used.reasoning_tokens:,} of them reasoning"),
        ("cost", dollars(used.cost)),
    ]
    context.table(rows)


def _memory(context: CommandContext, note: str) -> None:
    notes, file = context.thread.memory(note)
    context.say(f"{notes.strip() or 'Nothing is remembered yet.'}\n\nThe notes are in {file}")


def _until(context: CommandContext, command: str) -> None:
    if command:
        context.thread.configure(until=None if command == "off" else command)
    if (goal := command or context.view.settings.until or "off") == "off":
        context.say("There is no check. Set one with /until COMMAND, such as: /until pytest -q")
    else:
        context.say(f"The model now works on until this passes: {goal}\n/until off ends that.")


def _add_dir(context: CommandContext, name: str) -> None:
    name = name or context.ask("Which folder may commands write to?")
    if not (folder := (context.view.cwd / os.path.expanduser(name.strip("'\""))).resolve()).is_dir():
        raise ConfigError(f"There is no folder {folder}.")
    context.thread.configure(writable_roots=[str(folder)])
    context.say(f"This thread may now write to {folder}. Undo does not reach there.")


def _rename(context: CommandContext, title: str) -> None:
    context.thread.rename(title or context.ask("What should this thread be called?"))
    context.say(f"This thread is now called: {context.thread.view().title}")


SHARED_COMMANDS: dict[str, SlashCommand[CommandContext]] = {
    "undo": SlashCommand("[TURN[.STEP]]", "Revert the last turn, or go back further", undo),
    "redo": SlashCommand("", "Reverse the last undo", _redo),
    "diff": SlashCommand("[TURN[.STEP]]", "Show what the thread changed", lambda it, of: it.show_diffs(of)),
    "compact": SlashCommand("[FOCUS]", "Summarise the history to free the window", _compact),
    "review": SlashCommand("[COMMIT|BRANCH]", "Review uncommitted work, or the one named", _review),
    "until": SlashCommand("[COMMAND|off]", "Keep the model working until a command passes", _until),
    "add-dir": SlashCommand("[FOLDER]", "Let this thread write to another folder", _add_dir),
    "pin": SlashCommand("[NOTE]", "Keep a note through compaction, or unpin one", _pin),
    "memory": SlashCommand("[NOTE]", "Show or add notes that last across threads", _memory),
    "usage": SlashCommand("", "Show tokens, cache hits and cost", _usage),
    "budget": SlashCommand("[cost|tokens|steps N]", "Show or set a limit; `off` lifts it", _budget),
    "rename": SlashCommand("[TITLE]", "Give this thread a title", _rename),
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
