"""What the sub-commands share: their common options, and their ways to print."""

import argparse
import os
import sys
from functools import partial
from typing import Any, BinaryIO, NoReturn

import treadle  # its names load when used, so a front end can parse its options and draw before the agent is imported
from treadle.base.display import plain_text


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        from difflib import get_close_matches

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


def add_other_settings(parser: argparse.ArgumentParser) -> None:
    """Add an option for each setting that has none yet. One sentence of the help stands for them all."""
    from msgspec.structs import asdict

    from treadle.base.config.settings import Settings

    parser.epilog = "Any other setting is an option too: --until-rounds 3, --checkpoints false, --env '{CI = \"1\"}'."
    for name, default in asdict(Settings()).items():
        if (flag := f"--{name.replace('_', '-')}") not in parser._option_string_actions:
            action = "append" if isinstance(default, tuple) else "store"
            kind = _table if isinstance(default, dict) or name == "web_search" else str
            parser.add_argument(flag, action=action, type=kind, help=argparse.SUPPRESS)


def _table(given: str) -> Any:
    import tomli

    try:
        return dict(**tomli.loads(f"table = {given}")["table"])
    except (ValueError, TypeError, RecursionError):
        raise argparse.ArgumentTypeError("give a TOML table, such as '{key = \"text\"}'") from None


def add_thread_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that choose a thread, set it up, and go with its first message."""
    add = parser.add_mutually_exclusive_group().add_argument
    add("--continue", "-c", action="store_true", dest="latest", help="go on with this folder's latest thread")
    add("--resume", metavar="ID", help="go on with this thread")
    add("--ephemeral", action="store_true", help="save nothing of this thread")
    lift = "drop a restriction that the thread has kept, such as deny, sandbox or max_cost, or all"
    parser.add_argument("--lift", action="append", default=[], metavar="SETTING", help=lift)
    add_settings(parser)
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="show the model this image")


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


def require_no_prompt(thread: "treadle.Thread") -> None:
    """Refuse what would drop a waiting call, and the rest of its turn."""
    if thread.prompts:
        ways = f"`treadle ps` shows the prompt, `treadle answer {thread.id} ANSWER` goes on"
        raise treadle.ConfigError(f"Thread {thread.id} waits for you. {ways}, and `treadle stop {thread.id}` drops it.")


def say(text: str) -> None:
    print(plain_text(text))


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
