"""What a command line can be seen to need, so that one prompt comes before it and no retry after it."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from treadle.base import hosts
from treadle.base.shell import hazards
from treadle.base.shell.script import Command, after_options, path_of
from treadle.policy.action import Action, Need, Policy
from treadle.policy.decide import implied
from treadle.policy.git import in_repository
from treadle.policy.rules import HARMLESS

RemoteUrl = Callable[[Path, Sequence[str], bool], str]
"""Gives the URL that git would use in a folder, for the remote if one is named, to push or else to fetch."""
_VALUED = ("-b", "-B", "-c", "-j", "-o", "-s", "-X", "--branch", "--depth", "--origin", "--push-option", "--reason")
"""The options that take a value, of the sub-commands whose operands are read here."""
_INSTALLS_HOOKS = r"(npx |pnpm exec |uvx |uv run )?(husky|(pre-commit|lefthook|git lfs) (un)?install)( |$)"


def foreseen(action: Action, policy: Policy, remote_url: RemoteUrl) -> Iterator[Need]:
    """The hosts, paths and more that it will use. The sandbox may well allow a path already."""
    if policy.planning or policy.mode == "off" or Need("unsandboxed") in implied(action, policy):
        return
    for command in action.commands:
        key, words = hazards.git_key_set(command), " ".join(hazards.git_words(command) or command.words)
        plants = re.match(_INSTALLS_HOOKS, words) or (key and not re.fullmatch(hazards.INERT_KEYS, key))
        if plants and os.path.isdir(hazards.git_folder(command, action.cwd)) and in_repository(command, action, policy):
            yield Need("unsandboxed")
        elif command.plain:
            yield from _of_git(command, action, remote_url)
    # With nobody to ask there is no retry either, so the line may as well do what it can.
    for command in (*action.commands, *action.script.writes) if action.script and policy.attended else ():
        operands = [word for word in command.words[1:] if not word.startswith("-")]
        if command.plain and command.program in (">", ">>", "&>", "cp", "mkdir", "tee", "touch"):
            copies = command.program == "cp"
            paths = (command.path(word, action.cwd) for word in (operands[-1:] if copies else operands))
            yield from (Need("writable", str(path)) for path in paths if copies or not os.path.isdir(path))


def safe_to_retry(action: Action) -> bool:
    """Whether to run the line again repeats nothing but its last command."""
    if not action.script:
        return True
    idle = (*HARMLESS - {"tee"}, ".", "source", "[", "export", "set")
    earlier = [each for each in action.commands[:-1] if each.program not in idle and not hazards.git_reads(each)]
    appends = any(">>" in write.program for write in action.script.writes)
    return action.script.understood and not (action.script.loops or earlier or appends)


def _of_git(command: Command, action: Action, remote_url: RemoteUrl) -> Iterator[Need]:
    (name, arguments), folder = hazards.git_subcommand(command), hazards.git_folder(command, action.cwd)
    if name == "worktree" and arguments[:1] in (("add",), ("remove",)):
        paths = (path_of(word, folder) for word in after_options(arguments[1:], _VALUED)[:1])
        yield from (Need("writable", str(path if arguments[0] == "add" else path.parent)) for path in paths)
    if name not in ("clone", "fetch", "ls-remote", "pull", "push"):
        return
    url = remote_url(folder, after_options(arguments, _VALUED)[:1], name == "push")
    if address := hosts.remote_address(url):
        scheme, host, port = address
        need = Need("host", hosts.join(hosts.canonical(host), port))
        if scheme == "ssh":
            yield from (Need("git"), need)
        elif not need.local:  # which could be the sandbox's own server
            yield need
    elif name == "push" and url and os.path.isdir(path := path_of(url.removeprefix("file://"), folder)):
        yield Need("writable", str(path))
