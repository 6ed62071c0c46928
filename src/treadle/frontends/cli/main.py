"""Picks the sub-command, and imports only that."""

import gc
import io
import os
import signal
import sys
from importlib import import_module

import treadle
from treadle.base.display import plain_text

TYPE_CHECKING = False  # every import here comes before the signal handlers
if TYPE_CHECKING:
    from collections.abc import Callable

    from treadle.frontends.cli.options import Command, Parser

COMMANDS = {
    "exec": ("exec", "Run one turn: the answer on stdout, progress on stderr"),
    "start": ("start", "Run a turn in the background"),
    "ps": ("start", "List the threads that are active or need you"),
    "attach": ("terminal", "Open a thread in the terminal app, even one that is running"),
    "send": ("start", "Steer a thread, or start its next turn"),
    "answer": ("start", "Answer a thread's approval or question"),
    "wait": ("start", "Wait for a thread, and print its answer"),
    "stop": ("start", "Cancel a thread, and end its processes"),
    "land": ("start", "Bring the changes of a thread's copy into the workspace"),
    "discard": ("start", "Delete a thread's copy, with its changes"),
    "web": ("web", "Serve a private page to watch, answer, review and undo from a browser"),
    "undo": ("undo", "Revert the last turn's changes, or go back further"),
    "redo": ("undo", "Reverse the last undo"),
    "diff": ("undo", "Show what a step, a turn or the thread changed"),
    "threads": ("threads", "List, search, rename, fork or delete threads"),
    "review": ("review", "Review uncommitted work, a commit or a branch"),
    "batch": ("batch", "Run many tasks, across repositories"),
    "export": ("export", "Write a thread as HTML, Markdown or ATIF"),
    "replay": ("export", "Run a saved thread again without a model"),
    "models": ("models", "List the models that you can use"),
    "login": ("models", "Store a provider's key"),
    "usage": ("export", "Show tokens, cache hits and cost"),
    "mcp": ("mcp", "Add, list or remove MCP servers"),
    "trust": ("trust", "Let this project's own settings take effect"),
    "doctor": ("trust", "Test what the sandbox really enforces"),
    "acp": ("acp", "Serve an editor over the Agent Client Protocol"),
    "completions": ("completions", "Print completions for your shell"),
}
"""Each sub-command's module, in which its function is `NAME_command`, and its summary."""


def subcommand(name: str) -> "tuple[Parser, Command]":
    """The parser and the function of a sub-command, or of the app, which is `terminal`."""
    module = import_module(f"treadle.frontends.cli.{COMMANDS[name][0] if name in COMMANDS else name}")
    command = getattr(module, f"{name}_command")
    return import_module("treadle.frontends.cli.options").parser_of(name, command), command


def main() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed, and the next file to be opened would take its place
            setattr(sys, name, open(os.devnull, "r" if name == "stdin" else "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a character that the locale lacks is no reason to fail
    code = _dispatch(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            code = code or 1
    # Everything is closed by now, and tearing the interpreter down would take longer than a step.
    os._exit(code)


def handle_endings(handler: "Callable[[], None]") -> list[int]:
    """Handle the signals that cancel a command, and return their numbers. Under `nohup`, a hangup is not one."""
    hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    endings: list[int] = [signal.SIGINT, signal.SIGTERM, *hangup]
    for number in endings:
        signal.signal(number, lambda *_: handler())
    return endings


def _dispatch(argv: list[str]) -> int:
    if argv[:1] in (["--version"], ["-V"]):
        print(f"treadle {treadle.__version__}")
        return 0
    name, arguments = (argv[0], argv[1:]) if argv and argv[0] in COMMANDS else ("terminal", argv)
    try:
        if name == "exec":  # until its turn is about to begin, it has nothing to finish or to stop
            handle_endings(lambda: os._exit(130))
            gc.disable()  # until it has its agent, since imports leave no garbage
        parser, command = subcommand(name)
        return command(parser.parse(arguments)) or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except (treadle.TreadleError, OSError) as error:
        said = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else str(error)
        print(f"treadle: {plain_text(said)}", file=sys.stderr)
        return 2 if isinstance(error, treadle.ConfigError) else 1
