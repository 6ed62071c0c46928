"""The one file policy: from a thread's place, mode and grants to the rules that a backend enforces."""

import os
from collections.abc import Sequence

from msgspec import Struct

import treadle
from treadle.policy.secrets import credential_paths
from treadle.sandbox.access import Access
from treadle.sandbox.repositories import controls_of, hook_folders, metadata_of
from treadle.sandbox.runner.rules import HIDE, READ, STAND_IN, WRITE, Rules, within
from treadle.sandbox.survey import Survey

PROJECT_SETTINGS = (".treadle", ".mcp.json")
_START_UP = (".bashrc", ".bash_profile", ".profile", ".zshrc", ".zshenv", ".zprofile", ".config/fish", ".gitconfig")
"""They run outside the sandbox, so a writable home folder does not cover them. A grant that names one does."""
_FOR_THE_MODEL = ("skills", "AGENTS.md")
"""What the user keeps among Treadle's settings for the model to read and run."""


class Plan(Struct, frozen=True):
    """All that decides the rules, except for what is on the disk."""

    workspace: str
    roots: tuple[str, ...]
    """The workspace and the extra roots."""
    read_only: bool
    access: Access
    originals: tuple[str, ...] = ()
    """The workspaces of which this one is a copy. Their `.env` files stay hidden, and no git grant opens them."""


def lay_out(plan: Plan, surveys: Sequence[Survey], private: Sequence[str], scratch: str) -> Rules:
    """`private` are Treadle's own folders. Each step overrules those before it."""
    rules = Rules(scratch, {})
    modes = rules.modes
    modes |= dict.fromkeys([*map(os.path.realpath, credential_paths()), *private], HIDE)
    modes |= {root: READ if plan.read_only else WRITE for root in plan.roots if root not in private}
    for path in (f"{folder}/{name}" for folder in private for name in _FOR_THE_MODEL):
        if os.path.exists(path) and not os.path.islink(path):
            modes[path] = READ
    modes |= {original: READ for original in plan.originals if rules.mode(original) == READ}
    for path in map(os.path.realpath, plan.access.read):
        if rules.mode(path) != WRITE and rules.governing(path) not in private:
            modes[path] = READ
    granted = [path for path in map(os.path.realpath, plan.access.write) if rules.mode(path) != HIDE]
    for path in sorted(granted):
        if rules.mode(path) != WRITE or not os.path.isfile(path):  # A rule of its own would fix a file in place.
            modes[path] = WRITE

    protected = [f"{root}/{name}" for root in (*plan.roots, *plan.originals) for name in PROJECT_SETTINGS]
    protected += (path for name in _START_UP if (path := os.path.expanduser(f"~/{name}")) not in plan.access.write)
    if "site-packages" in (package := os.path.dirname(treadle.__file__)):
        protected.append(package)
    for survey in surveys:
        for dot_git in survey.repositories:
            folders = metadata_of(dot_git, survey.root)
            if plan.access.git and (survey.root in plan.roots or survey.root not in plan.originals):
                modes |= dict.fromkeys(folders, WRITE)
                protected += (path for folder in folders for path in controls_of(folder))
            else:
                modes |= {folder: READ for folder in folders if rules.mode(folder) == HIDE}
                # A linked worktree's own git grant has opened the folder that it shares with its original.
                protected += (folder for folder in folders if not plan.access.git or modes.get(folder) != WRITE)
            protected += (path for folder in folders for path in hook_folders(folder, os.path.dirname(dot_git)))
            protected += [dot_git] if dot_git not in folders else []
    links = {_as_entry(path) for path in protected if os.path.islink(path)}
    for path in sorted({*map(os.path.realpath, protected), *links}.difference(plan.roots)):
        for below in [rule for rule in granted if within(rule, path) and modes.get(rule) == WRITE]:
            del modes[below]
        if rules.mode(path) == WRITE:
            modes[path] = READ

    for file in (os.path.realpath(path) for survey in surveys for path in survey.dotenvs):
        if rules.mode(file) != HIDE:
            # Under a git grant not even the stand-in can be read, so that nothing can stage it.
            modes[file] = READ if plan.access.dotenv else HIDE if plan.access.git else STAND_IN

    if rules.mode(scratch) != READ:
        modes[scratch] = READ
    modes[f"{scratch}/tmp"] = WRITE
    return rules


def _as_entry(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)
