"""What the sub-commands share: the agent that their options describe, and their ways to print."""

import argparse
import os
import sys
from typing import Any, BinaryIO

import treadle  # its names load when used, so a front end can parse its options and draw before the agent is imported
from treadle.base.display import plain_text


def given_settings(options: argparse.Namespace) -> dict[str, Any]:
    from treadle.base.config.settings import Settings

    given = {key: value for key, value in vars(options).items() if key in Settings.__struct_fields__}
    if roots := given.get("writable_roots"):
        given["writable_roots"] = [_existing(root, options.cwd) for root in roots]
    return given


def _existing(given: str, cwd: str) -> str:
    """The path as the shell would find it. In a settings file, a relative one starts at the workspace instead."""
    if not os.path.exists(path := os.path.realpath(os.path.join(cwd, os.path.expanduser(given)))):
        raise treadle.ConfigError(f"--add-dir: {path} does not exist. Create it first.")
    return path


def open_agent(options: argparse.Namespace, frontend: str, **more: Any) -> "treadle.Agent":
    if getattr(options, "lift", None) and not options.latest and options.resume is None:
        raise treadle.ConfigError("A new thread has no restriction to lift. Use --lift with --continue or --resume.")
    return treadle.Agent(options.cwd, personal=True, face=frontend, **given_settings(options), **more)


def say(text: str) -> None:
    print(plain_text(text))


def print_answer(text: str, value: object) -> None:
    """Print a turn's answer, or the JSON of its `value`. A pipe gets it unchanged."""
    import msgspec

    if answer := text if value is None else msgspec.json.encode(value).decode():
        print(plain_text(answer) if sys.stdout.isatty() else answer, flush=True)


def note(text: str) -> None:
    """Print a line that is no part of the result, on stderr."""
    print(plain_text(text), file=sys.stderr, flush=True)


def print_json(value: object, stream: BinaryIO | None = None) -> None:
    import msgspec

    stream = stream or sys.stdout.buffer
    stream.write(msgspec.json.encode(value) + b"\n")
    stream.flush()


def take_stdout() -> BinaryIO:
    """The real stdout. Whatever else is printed from here on goes to stderr."""
    stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return stream
