"""The table of commands, and those that run a skill, an MCP server or a program."""

from typing import Any

from treadle import ConfigError, Jobs, Mcp, Skills, Thread
from treadle.frontends.commands import SHARED_COMMANDS, Option, SlashCommand, message_for, offered, split_command
from treadle.frontends.terminal.command_context import TerminalContext
from treadle.frontends.terminal.commands import models, settings, threads
from treadle.frontends.terminal.layout import dim
from treadle.frontends.terminal.render.calls import output_lines

STATUS_WAIT = 5


def init(context: TerminalContext, words: str) -> None:
    context.send(f"/init {words}".strip())  # a built-in skill, which the user's own can replace


def skills(context: TerminalContext, _: str) -> None:
    options = [Option(skill.name, skill.name, skill.description) for skill in context.thread.feature(Skills).list()]
    context.draft(f"${context.pick('Use which skill?', options)} ")


def mcp(context: TerminalContext, words: str) -> None:
    feature = context.thread.feature(Mcp)
    match words.split():
        case ["login", server]:
            status = feature.login(server, context.cancel, lambda url: context.say(f"Sign in at this address:\n{url}"))
            context.say(status.summary)
        case []:
            servers = feature.status(context.cancel, wait=STATUS_WAIT)
            context.say("" if servers else "No MCP server is set up. Add one with: treadle mcp add NAME -- COMMAND")
            for status in servers:
                context.say("\n  ".join([status.summary, *status.warnings]))
                context.table([(f"/{prompt.server}:{prompt.name}", prompt.description) for prompt in status.prompts])
        case _:
            raise ConfigError("Write /mcp, or /mcp login SERVER.")


def run_shell(context: TerminalContext, command: str) -> None:
    if not command:
        raise ConfigError("Write a command after the !, as in: !git status")
    output = context.thread.feature(Jobs).run_for_user(command, context.cancel, context.progress)
    context.show(output_lines(output) or [dim("No output.")])


def jobs(context: TerminalContext, _: str) -> None:
    feature = context.thread.feature(Jobs)
    if not (found := feature.list()):
        context.say("There are no background jobs.")
    context.table([(f"{job.id} {job.status}", job.command) for job in found])
    if running := [Option(job.id, f"{job.id} {job.command}") for job in found if job.running]:
        feature.kill(chosen := context.pick("Stop a job?", running))
        context.say(f"Stopped job {chosen}.")


def _help(context: TerminalContext, _: str) -> None:
    context.table([(f"/{name} {command.arguments}", command.summary) for name, command in COMMANDS.items()])
    context.show([""])
    context.table(KEYS)


COMMANDS: dict[str, SlashCommand[Any]] = {
    "help": SlashCommand("", "List the commands and keys", _help),
    "model": SlashCommand("[NAME]", "Switch the model", models.model),
    "effort": SlashCommand("[LEVEL]", "Set how hard the model reasons", settings.effort),
    "profile": SlashCommand("[NAME]", "Switch profile: default, plan, minimal", settings.profile),
    "permissions": SlashCommand("", "Sandbox, approvals and remembered answers", settings.permissions),
    **SHARED_COMMANDS,
    "rewind": SlashCommand("", "Pick a turn or a step to go back to", threads.rewind),
    "context": SlashCommand("", "Show what fills the window", settings.show_context),
    "pin": SlashCommand("[NOTE]", "Keep a note through compaction, or unpin one", settings.pin),
    "memory": SlashCommand("[NOTE]", "Show or add notes that last across threads", settings.memory),
    "usage": SlashCommand("", "Show tokens, cache hits and cost", settings.usage),
    "budget": SlashCommand("[cost|tokens|steps N]", "Show or set a limit; `off` lifts it", settings.budget),
    "new": SlashCommand("", "Start a new thread", threads.new),
    "resume": SlashCommand("[ID|WORDS]", "Find a saved thread and go on with it", threads.resume),
    "fork": SlashCommand("", "Go on in a copy of this thread", threads.fork),
    "rename": SlashCommand("[TITLE]", "Give this thread a title", threads.rename),
    "init": SlashCommand("", "Write an AGENTS.md for this project", init),
    "skills": SlashCommand("", "Pick a skill to use", skills),
    "mcp": SlashCommand("[login SERVER]", "Show the MCP servers and their prompts", mcp),
    "jobs": SlashCommand("", "List background jobs, or stop one", jobs),
    "login": SlashCommand("[PROVIDER]", "Store a provider's key", models.login),
    "export": SlashCommand("[FILE]", "Write this thread as .html, .md or .json", threads.export_thread),
    "copy": SlashCommand("", "Copy the last answer", threads.copy),
    "quit": SlashCommand("", "Leave; the thread is saved", lambda context, _: context.later(context.app.loop.quit)),
}
ALIASES = {"exit": "quit", "clear": "new"}
KEYS = (
    ("enter", "Send; during a turn, steer it"),
    ("tab", "Queue for the next turn; ↑ edits what is queued"),
    ("ctrl+j, alt+enter", "New line"),
    ("esc", "Cancel; twice, rewind"),
    ("↑ ↓, ctrl+r", "Recall or search earlier messages"),
    ("ctrl+g", "Write in $EDITOR"),
    ("ctrl+o", "Expand tool output"),
    ("@", "Name a file; an image's path attaches it"),
    ("!COMMAND", "Run it yourself, unsandboxed; the model sees the output"),
    ("ctrl+c twice, ctrl+d", "Quit"),
)


def run(context: TerminalContext, line: str) -> None:
    name, words = split_command(line)
    if line.startswith("!"):
        context.echo(line)
        run_shell(context, line[1:].strip())
    elif command := COMMANDS.get(ALIASES.get(name.lower(), name.lower())):
        if command.run is not init:  # that one is echoed as a message
            context.echo(line)
        command.run(context, words)
    elif message := message_for(context, line):
        context.send(*message)
    else:
        context.draft(line)
        raise ConfigError(f"There is no command /{name}. /help lists them. To send it as text, start with a space.")


def completions(thread: Thread) -> list[Option[str]]:
    known = offered(COMMANDS, thread, thread.feature(Mcp).prompts())
    return [Option(f"/{name}", f"/{name}", summary) for name, (summary, _) in known.items()]
