"""The table of commands, and those that run a skill, an MCP server or a program."""

from contextlib import suppress
from typing import Any

from treadle import ConfigError, TreadleError
from treadle.frontends.commands import SHARED_COMMANDS, Option, SlashCommand, message_for, offered, split_command
from treadle.frontends.terminal.command_context import TerminalContext
from treadle.frontends.terminal.commands import board, copies, models, planning, reading, settings, threads
from treadle.frontends.terminal.layout import dim
from treadle.frontends.terminal.render.calls import output_lines
from treadle.host import ThreadClient

STATUS_WAIT = 5


def init(context: TerminalContext, words: str) -> None:
    context.send(f"/init {words}".strip())  # a built-in skill, which the user's own can replace


def skills(context: TerminalContext, _: str) -> None:
    options = [Option(skill.name, skill.name, skill.description) for skill in context.thread.skills()]
    context.draft(f"${context.pick('Use which skill?', options)} ")


def mcp(context: TerminalContext, words: str) -> None:
    thread, cancel = context.thread, context.cancel
    match words.split():
        case ["login", server]:
            status = thread.mcp_login(
                server, cancel=cancel, show=lambda url: context.say(f"Sign in at this address:\n{url}")
            )
            context.say(status.summary)
        case []:
            servers = thread.mcp_status(cancel=cancel, wait=STATUS_WAIT)
            context.say("" if servers else "No MCP server is set up. Add one with: treadle mcp add NAME -- COMMAND")
            for status in servers:
                context.say("\n  ".join([status.summary, *status.warnings]))
                context.table([(f"/{prompt.server}:{prompt.name}", prompt.description) for prompt in status.prompts])
        case _:
            raise ConfigError("Write /mcp, or /mcp login SERVER.")


def run_shell(context: TerminalContext, command: str) -> None:
    if not command:
        raise ConfigError("Write a command after the !, as in: !git status")
    output = context.thread.run_shell(command, cancel=context.cancel, show=context.app.commands.add_output)
    context.show(output_lines(output) or [dim("No output.")])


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
    "plan": SlashCommand("[TASK]", "Enter or leave plan mode", planning.plan),
    "btw": SlashCommand("[QUESTION]", "Ask on the side, without it entering the thread", reading.aside),
    "status": SlashCommand("", "Show how this thread is set up", settings.status),
    **SHARED_COMMANDS,
    "transcript": SlashCommand("", "Read and search all output and reasoning", reading.transcript),
    "rewind": SlashCommand("", "Pick a turn or a step to go back to", threads.rewind),
    "context": SlashCommand("", "Show what fills the window", settings.show_context),
    "board": SlashCommand("", "Show the active threads; answer one, or go to it", board.board),
    "new": SlashCommand("", "Start a new thread", threads.new),
    "resume": SlashCommand("[ID|WORDS]", "Find a saved thread and go on with it", threads.resume),
    "fork": SlashCommand("", "Go on in a copy of this thread", threads.fork),
    "land": SlashCommand("[branch [NAME]]", "Bring this thread's --worktree changes into yours", copies.land),
    "discard": SlashCommand("", "Delete this thread's --worktree, with its changes", copies.discard),
    "init": SlashCommand("", "Write an AGENTS.md for this project", init),
    "skills": SlashCommand("", "Pick a skill to use", skills),
    "mcp": SlashCommand("[login SERVER]", "Show the MCP servers and their prompts", mcp),
    "jobs": SlashCommand("", "Show the background jobs' output, or stop one", reading.jobs),
    "login": SlashCommand("[PROVIDER]", "Store a provider's key", models.login),
    "export": SlashCommand("[FILE]", "Write this thread as .html, .md or .json", threads.export_thread),
    "copy": SlashCommand("", "Copy the last answer", threads.copy),
    "detach": SlashCommand("", "Leave, and let the turn and the jobs run on", threads.detach),
    "quit": SlashCommand("", "Leave; the thread is saved", lambda context, _: context.later(context.app.quit)),
}
ALIASES = {"exit": "quit", "clear": "new", "ps": "board", "threads": "board", "side": "btw"}
KEYS = (
    ("enter", "Send; during a turn, steer it"),
    ("tab", "Queue for the next turn; ↑ edits what is queued"),
    ("ctrl+j, alt+enter", "New line"),
    ("esc", "Cancel; twice, rewind"),
    ("↑ ↓, ctrl+r", "Recall or search earlier messages"),
    ("ctrl+g", "Write in $EDITOR"),
    ("ctrl+o", "Open the transcript"),
    ("ctrl+t", "Open the board of threads"),
    ("ctrl+b", "Send the running command to the background"),
    ("shift+tab", "Enter or leave plan mode"),
    ("ctrl+v", "Paste an image"),
    ("@", "Attach a file"),
    ("!COMMAND", "Run it yourself, unsandboxed; the model sees the output"),
    ("ctrl+c twice, ctrl+d", "Quit"),
)


def run(context: TerminalContext, line: str, *, echo: bool) -> None:
    name, words = split_command(line)
    command = COMMANDS.get(ALIASES.get(name.lower(), name.lower()))
    if line.startswith("!"):
        command, words = SlashCommand("", "", run_shell), line[1:].strip()
    if command:
        if echo and command.run is not init:  # that one is echoed as a message
            context.later(lambda: context.app.scrollback.echo(line))
        command.run(context, words)
    elif message := message_for(context, line):
        context.send(*message)
    else:
        context.draft(line)
        raise ConfigError(f"There is no command /{name}. /help lists them. To send it as text, start with a space.")


def completions(thread: ThreadClient) -> list[Option[str]]:
    known = {name: (command.summary, "") for name, command in COMMANDS.items()}
    with suppress(TreadleError, OSError):  # its process has ended
        known = offered(COMMANDS, thread)
    return [Option(f"/{name}", f"/{name}", summary) for name, (summary, _) in known.items()]
