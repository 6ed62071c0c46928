"""The options that every sub-command which runs a thread shares."""

from __future__ import annotations

import argparse
import os
from functools import partial
from typing import Any, NoReturn

import treadle  # its names load when used, so a front end can parse its options and draw before the agent is imported
from treadle.base.config.settings import Settings


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        from difflib import get_close_matches  # noqa: PLC0415

        unknown = message.partition("unrecognized arguments: ")[2].replace("=", " ").split()
        flags = (word for word in unknown if word.startswith("-"))
        meant = get_close_matches(next(flags, ""), self._option_string_actions, cutoff=0.75)
        super().error(f"{message}. Did you mean {meant[0]}?" if meant else message)


def parser(command: str, description: str) -> argparse.ArgumentParser:
    # With no width given, argparse imports shutil and three compressors at every start, to measure the terminal.
    formatter = partial(argparse.HelpFormatter, width=80)
    name = f"treadle {command}".strip()
    made = _Parser(name, description=description, formatter_class=formatter, allow_abbrev=False)
    made.add_argument("--cwd", type=_folder, default=".", metavar="DIR", help="work in this folder")
    return made


def _folder(given: str) -> str:
    return os.path.realpath(os.path.expanduser(given))


def add_settings(parser: argparse.ArgumentParser) -> None:
    """Add the options for settings. Each sets the one that its `dest` names."""
    add = parser.add_argument
    add("--model", "-m", metavar="PROVIDER/MODEL", help="`treadle models` lists those that you can use")
    add("--effort", metavar="LEVEL", help="how hard the model reasons: none, minimal, low, medium, high, xhigh, max")
    add("--profile", metavar="NAME", help="default, plan, minimal, or one of your own")
    add("--sandbox", metavar="MODE", help="read-only, workspace-write (the default) or off")
    add("--approval", metavar="POLICY", help="on-request (the default), always or never")
    add("--allow", action="append", metavar="RULE", help="allow without asking, such as 'git commit'")
    add("--deny", action="append", metavar="RULE", help="never allow")
    add("--allow-host", action="append", dest="allow_hosts", metavar="HOST", help="let commands reach this host")
    add("--add-dir", action="append", dest="writable_roots", metavar="DIR", help="let commands write here too")
    add("--restricted", action="store_const", const=True, help="offer only the tools that are marked safe")
    add("--max-cost", metavar="USD", help="stop before spending more than this")
    add("--max-tokens", metavar="N", help="stop before using more tokens, in and out together")
    add("--max-steps", metavar="N", help="stop a turn after this many requests to the model")
    add("--until", metavar="COMMAND", help="keep working until this command passes")


def add_thread_choice(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--continue", "-c", action="store_true", dest="latest", help="go on with this folder's latest thread")
    add("--resume", metavar="ID", help="go on with this thread")
    add("--ephemeral", action="store_true", help="save nothing of this thread")
    lift = "drop a restriction that the thread has kept, such as deny, sandbox or max_cost, or all"
    parser.add_argument("--lift", action="append", default=[], metavar="SETTING", help=lift)


def given_settings(options: argparse.Namespace) -> dict[str, Any]:
    given = {key: value for key, value in vars(options).items() if key in Settings.__struct_fields__}
    if roots := given.get("writable_roots"):
        given["writable_roots"] = [_existing(root, options.cwd) for root in roots]
    return given


def _existing(given: str, cwd: str) -> str:
    """The path as the shell would find it. In a settings file, a relative one starts at the workspace instead."""
    if not os.path.exists(path := os.path.realpath(os.path.join(cwd, os.path.expanduser(given)))):
        raise treadle.ConfigError(f"--add-dir: {path} does not exist. Create it first.")
    return path


def open_agent(options: argparse.Namespace, frontend: str, **more: Any) -> treadle.Agent:
    return treadle.Agent(options.cwd, personal=True, face=frontend, **given_settings(options), **more)


def open_thread(agent: treadle.Agent, options: argparse.Namespace) -> treadle.Thread:
    if options.latest or options.resume is not None:
        return agent.resume(options.resume, lift=options.lift)
    return agent.thread(ephemeral=options.ephemeral)
