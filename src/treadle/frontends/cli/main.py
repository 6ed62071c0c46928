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
    from typing import Any

COMMANDS = {
    "exec": "Run one turn: the answer on stdout, progress on stderr",
    "start": "Run a turn in the background",
    "ps": "List the threads that are active or need you",
    "attach": "Open a thread in the terminal app, even one that is running",
    "send": "Steer a thread, or start its next turn",
    "answer": "Answer a thread's approval or question",
    "wait": "Wait for a thread, and print its answer",
    "stop": "Cancel a thread, and end its processes",
    "land": "Bring the changes of a thread's copy into the workspace",
    "discard": "Delete a thread's copy, with its changes",
    "web": "Serve a private page to watch, answer, review and undo from a browser",
    "undo": "Revert the last turn's changes, or go back further",
    "redo": "Reverse the last undo",
    "diff": "Show what a step, a turn or the thread changed",
    "threads": "List, search, rename, fork or delete threads",
    "review": "Review uncommitted work, a commit or a branch",
    "batch": "Run many tasks, across repositories",
    "export": "Write a thread as HTML, Markdown or ATIF",
    "replay": "Run a saved thread again without a model",
    "models": "List the models that you can use",
    "login": "Store a provider's key",
    "usage": "Show tokens, cache hits and cost",
    "mcp": "Add, list or remove MCP servers",
    "trust": "Let this project's own settings take effect",
    "doctor": "Test what the sandbox really enforces",
    "acp": "Serve an editor over the Agent Client Protocol",
    "completions": "Print completions for your shell",
}
SHARED_MODULES = {
    "terminal": ("attach",),
    "start": ("ps", "send", "answer", "wait", "stop", "land", "discard"),
    "undo": ("redo", "diff"),
    "export": ("replay", "usage"),
    "models": ("login",),
    "trust": ("doctor",),
}


def subcommand(name: str, part: str) -> "Any":
    """A sub-command's function `parser` or `main`. In another's module, its name leads theirs, as in `redo_main`."""
    home = next((module for module, others in SHARED_MODULES.items() if name in others), name)
    return getattr(import_module(f"treadle.frontends.cli.{home}"), part if home == name else f"{name}_{part}")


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
        return int(subcommand(name, "main")(arguments))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except (treadle.TreadleError, OSError) as error:
        said = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else str(error)
        print(f"treadle: {plain_text(said)}", file=sys.stderr)
        return 2 if isinstance(error, treadle.ConfigError) else 1
