"""Lists the commands, and finds the one that a line names."""

from collections.abc import Callable

from msgspec import Struct

from treadle import ConfigError, Mcp, Skills, Thread
from treadle.frontends.terminal.command_context import CommandContext
from treadle.frontends.terminal.commands import extensions, models, rewinding, settings, shell, threads, window
from treadle.frontends.terminal.input.menu import Option


class Command(Struct, frozen=True):
    name: str
    arguments: str
    summary: str
    run: Callable[[CommandContext, str], object]


def _help(desk: CommandContext, _: str) -> None:
    desk.table([(f"/{command.name} {command.arguments}", command.summary) for command in COMMANDS])
    desk.show([""])
    desk.table(KEYS)


COMMANDS = (
    Command("help", "", "List the commands and keys", _help),
    Command("model", "[NAME]", "Switch the model", models.model),
    Command("effort", "[LEVEL]", "Set how hard the model reasons", settings.effort),
    Command("profile", "[NAME]", "Switch profile: default, plan, minimal", settings.profile),
    Command("permissions", "", "Sandbox, approvals and remembered answers", settings.permissions),
    Command("undo", "[TURN[.STEP]]", "Revert the last turn, or go back further", rewinding.undo),
    Command("redo", "", "Reverse the last undo", rewinding.redo),
    Command("rewind", "", "Pick a turn or a step to go back to", rewinding.rewind),
    Command("diff", "[TURN[.STEP]]", "Show what the thread changed", rewinding.diff),
    Command("compact", "[FOCUS]", "Summarise the history to free the window", window.compact),
    Command("context", "", "Show what fills the window", window.context),
    Command("pin", "[NOTE]", "Keep a note through compaction, or unpin one", window.pin),
    Command("memory", "[NOTE]", "Show or add notes that last across threads", window.memory),
    Command("usage", "", "Show tokens, cache hits and cost", window.usage),
    Command("budget", "[cost|tokens|steps N]", "Show or set a limit; `off` lifts it", settings.budget),
    Command("new", "", "Start a new thread", threads.new),
    Command("resume", "[ID|WORDS]", "Find a saved thread and go on with it", threads.resume),
    Command("fork", "", "Go on in a copy of this thread", threads.fork),
    Command("rename", "[TITLE]", "Give this thread a title", threads.rename),
    Command("review", "[COMMIT|BRANCH]", "Review uncommitted work, or the one named", extensions.review_changes),
    Command("init", "", "Write an AGENTS.md for this project", extensions.init),
    Command("skills", "", "Pick a skill to use", extensions.skills),
    Command("mcp", "[login SERVER]", "Show the MCP servers and their prompts", extensions.mcp),
    Command("jobs", "", "List background jobs, or stop one", shell.jobs),
    Command("login", "[PROVIDER]", "Store a provider's key", models.login),
    Command("export", "[FILE]", "Write this thread as .html, .md or .json", threads.export_thread),
    Command("copy", "", "Copy the last answer", threads.copy),
    Command("quit", "", "Leave; the thread is saved", lambda desk, _: desk.later(lambda: desk.app.quit(0))),
)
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


def run(desk: CommandContext, line: str) -> None:
    if line.startswith("!"):
        desk.echo(line)
        shell.run(desk, line[1:].strip())
        return
    name, *rest = line[1:].split(maxsplit=1)
    words, known = "".join(rest), ALIASES.get(name.lower(), name.lower())
    if command := next((command for command in COMMANDS if command.name == known), None):
        if command.run is not extensions.init:  # that one is echoed as a message
            desk.echo(line)
        command.run(desk, words)
    elif any(skill.name == known for skill in desk.thread.feature(Skills).list()):
        desk.send(line)
    elif name.partition(":")[0] in desk.thread.feature(Mcp).configured:
        extensions.mcp_prompt(desk, name, words)
    else:
        desk.draft(line)
        raise ConfigError(f"There is no command /{name}. /help lists them. To send it as text, start with a space.")


def completions(thread: Thread) -> list[Option[str]]:
    summaries = {command.name: command.summary for command in COMMANDS}
    for skill in thread.feature(Skills).list():
        summaries.setdefault(skill.name, skill.description)
    for prompt in thread.feature(Mcp).prompts():
        summaries[f"{prompt.server}:{prompt.name}"] = prompt.description
    return [Option(f"/{name}", f"/{name}", summary) for name, summary in summaries.items()]
