"""The language of rules. Settings, flags and remembered answers all speak it."""

import glob
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePath

from msgspec import Struct

from treadle.base import hosts
from treadle.base.config.folders import ignores_case
from treadle.base.shell import hazards
from treadle.base.shell.script import Command, Script, Unexpanded, has_option, is_standard
from treadle.kernel.errors import ConfigError

KINDS = (
    "shell", "line", "read", "edit", "host", "readable", "writable", "network", "dotenv", "unsandboxed", "confirmed",
)  # fmt: skip
END = "$"
"""The word that, at a rule's end, lets no further word follow."""
AT = "@"
"""The word in a `network` rule between the command and the one host that it may reach."""
LOCAL_GIT = "git(local)"
"""The rule for everyday git commands, which leaves out pushing and discarding work."""
_SYNONYMS = {"bash": "shell", "write": "edit", "apply_patch": "edit", "grep": "read", "glob": "read"}
_TOOLS = {"Bash": "shell", "WebFetch": "fetch", "WebSearch": "web_search", "Task": "agent"}
"""Claude Code's names. Letter case matters, since `bash` is a program."""
_OF_COMMANDS = ("shell", "network", "dotenv", "unsandboxed")
_RUN_ANYTHING = ("run", "exec", "x", "dlx", "tool", "api")
HARMLESS = frozenset((
    "cat", "cd", "cut", "date", "echo", "false", "grep", "head", "ls", "mkdir", "printf", "pwd", "tail", "tee", "test",
    "true", "wc", "which",
))  # fmt: skip
"""Programs that start no other program and open no connection, whatever their arguments."""
_INSTALLS = {
    "pip": "install download wheel",
    "pipx": "install",
    "uv": "add sync lock pip",
    "poetry": "add install lock update",
    "pdm": "add install lock update",
    "pipenv": "install sync lock",
    "conda": "install create",
    "npm": "install i ci add update",
    "pnpm": "install i add update",
    "yarn": "install add upgrade",
    "bun": "install i add update",
    "cargo": "add fetch install update build",
    "go": "get install mod",
    "gem": "install",
    "bundle": "install update",
    "composer": "install require update",
    "dotnet": "restore add",
}
"""The sub-commands that install packages. Which hosts they use is up to the user's own configuration."""
_WITH_SUBCOMMANDS = {*_INSTALLS, "apt", "brew", "docker", "gh", "git", "kubectl", "make", "terraform"}


class Rule(Struct, frozen=True):
    """`kind(pattern)`. A bare pattern is both a `shell` rule and a pattern for tools' names."""

    text: str
    kind: str
    pattern: str
    words: tuple[str, ...] = ()
    host: str = "*"
    """The pattern for the hosts of a `host` or `network` rule."""

    def names_tool(self, name: str) -> bool:
        name, pattern = name.lower(), _TOOLS.get(self.pattern, self.pattern).lower()
        substitute = (pattern, name) == ("edit", "apply_patch")  # some models are offered that in its place
        of_server = pattern.startswith("mcp__") and name.startswith(f"{pattern}__")
        return self.text == self.pattern and (substitute or of_server or fnmatchcase(name, pattern))

    def allows_command(self, command: Command) -> bool:
        """Whether the command certainly starts with the rule's words."""
        if self.text == LOCAL_GIT:
            return is_standard(command.words[0]) and hazards.is_local_git(command)
        if _starts_with(command.words, self.words):
            return True
        if not is_standard(command.words[0]):
            return False
        # Git's own options can name programs to run, so only inside the sandbox are they passed over.
        if self.kind != "unsandboxed" and (words := hazards.git_words(command)):
            staging = words[1:2] == ("add",) and self.words in (("git", "commit"), ("git", "commit", "*"))
            if staging or _starts_with(words, self.words):
                return True
        return _starts_with((command.program, *command.words[1:]), self.words)

    def denies_command(self, command: Command) -> bool:
        """Whether the command matches, wherever its program is and however its options are ordered or joined."""
        if self.words[-1:] == (END,) or self.text == LOCAL_GIT:
            return self.allows_command(command)
        program, *arguments = hazards.git_words(command) or (command.program, *command.words[1:])
        if not fnmatchcase(program, os.path.basename(self.words[0])):
            return False
        options = [word for word in self.words[1:] if word.startswith("-")]
        wanted = [word for word in self.words[1:] if word != "*" and word not in options]
        operands = [word for word in arguments if not word.startswith("-")]
        # Git's sub-command has a known place. Elsewhere an operand may be an option's value, so only order counts.
        pinned = program == "git" and wanted and "*" not in self.words[1:-1]
        if pinned and not (operands and fnmatchcase(operands[0], wanted[0])):
            return False
        rest = iter(operands)
        in_order = all(any(fnmatchcase(operand, word) for operand in rest) for word in wanted)
        return in_order and all(has_option(arguments, option) for option in options)

    def denies_script(self, script: Script | None) -> bool:
        return script is not None and any(map(self.denies_command, script.commands))

    def matches_host(self, target: str) -> bool:
        """Whether its hosts include `target`, which is `host` or `host:port`."""
        host, port = hosts.split(target)
        return hosts.matches(self.host, host, port or 0)

    def allows_path(self, path: Path, workspace: Path) -> bool:
        """Whether the pattern matches the path, or a folder above it."""
        return _leads_to(PurePath(self._absolute(workspace)).parts, path.parts)

    def across(self, originals: Sequence[Path], copy: Path) -> Iterator["Rule"]:
        """The rule and, if it is about files, its twins: one for each original, and one for that place in a copy."""
        yield self
        if self.kind not in ("read", "edit", "readable", "writable"):
            return
        for original in originals:
            there, top = self._absolute(original), glob.escape(str(original))
            yield Rule(self.text, self.kind, there)
            if f"{there}/".startswith(f"{top}/"):
                yield Rule(self.text, self.kind, glob.escape(str(copy)) + there.removeprefix(top))

    def denies_path(self, path: Path, workspace: Path) -> bool:
        """Whether the pattern matches, with or without following the links in the path and in the pattern."""
        patterns, paths = forms(Path(self._absolute(workspace))), forms(path)
        if ignores_case(workspace):
            patterns, paths = ({Path(str(form).casefold()) for form in each} for each in (patterns, paths))
        return any(_leads_to(pattern.parts, form.parts) for form in paths for pattern in patterns)

    def found(self, workspace: Path) -> list[str]:
        """The paths that it matches now."""
        return glob.glob(self._absolute(workspace), include_hidden=True)

    def _absolute(self, workspace: Path) -> str:
        """The absolute pattern. As in `.gitignore`, one to read or edit that has no slash matches at any depth."""
        pattern = os.path.expanduser(self.pattern).rstrip("/") or "/"
        if self.kind in ("read", "edit") and "/" not in pattern and pattern not in (".", ".."):
            pattern = f"**/{pattern}"
        return os.path.normpath(os.path.join(glob.escape(str(workspace)), pattern))


@lru_cache(maxsize=4096)
def rule_of(text: str) -> Rule:
    """The parsed rule. Raises `ConfigError` if it could match nothing, since an ignored `deny` is a hole."""
    kind, pattern = "shell", (text := text.strip())
    if text == LOCAL_GIT:
        pattern = "git *"
    elif found := re.fullmatch(r"(?s)([\w-]+)\((.*)\)", text):
        kind, pattern = _SYNONYMS.get(found[1].lower(), found[1].lower()), found[2].strip()
    elif re.match(r"[\w-]+\(", text):
        raise ConfigError(f"The rule `{text}` lacks its closing parenthesis.")
    if kind not in KINDS:
        raise ConfigError(f"The rule `{text}` is of no known kind. Use a command, a tool, or: {', '.join(KINDS)}.")
    if not pattern:
        raise ConfigError(f"The rule `{text}` is empty. `*` matches anything.")
    if "\0" in pattern:
        raise ConfigError(f"The rule {text!r} has a NUL character, which no command or path can have.")
    if kind == "host":
        return Rule(text, kind, pattern, host=pattern)
    if kind not in _OF_COMMANDS:
        quoted = kind not in ("confirmed", "line") and re.fullmatch(r"""(["'])(.+)\1""", pattern)
        return Rule(text, kind, quoted[2] if quoted else pattern)
    try:
        words = shlex.split(pattern.removesuffix(":*") or "*")
    except ValueError as error:
        raise ConfigError(f"The rule `{text}` cannot be split into words: {error}.") from None
    if kind != "network" or words[-2:-1] != [AT]:
        return Rule(text, kind, pattern, tuple(words))
    if not words[:-2]:
        raise ConfigError(f"The rule `{text}` names no command. For every command, use host({words[-1]}).")
    return Rule(text, kind, pattern, tuple(words[:-2]), host=words[-1])


def forms(path: Path) -> set[Path]:
    """The path as it is written, and where it leads."""
    return {Path(os.path.normpath(path)), Path(os.path.realpath(path))}


def subcommand(command: Command) -> tuple[str, tuple[str, ...]]:
    """The program, and the words up to its sub-command if it has one: `pip`, and `python -m pip install`."""
    words = (is_standard(command.words[0]) and hazards.git_words(command)) or command.words
    start = 2 if command.program.startswith("python") and words[1:3] == ("-m", "pip") else 0
    program, name = os.path.basename(words[start]).rstrip("0123456789."), (*words, "-")[start + 1]
    if program not in _WITH_SUBCOMMANDS or name.startswith("-") or name in _RUN_ANYTHING or type(name) is not str:
        return program, ()
    return program, words[: start + 2]


def narrow(command: Command) -> str:
    """The pattern worth remembering: a sub-command, a harmless program, or else these very words."""
    if words := subcommand(command)[1]:
        return "git commit" if words == ("git", "add") else spelled(words)
    return spelled(command.words[:1]) if command.program in HARMLESS else exact(command)


def exact(command: Command) -> str:
    return f"{spelled(command.words)} {END}"


def spelled(words: Sequence[str]) -> str:
    """The pattern for these words and no others. One that only the shell knows must be `*`."""
    return " ".join("*" if isinstance(word, Unexpanded) else shlex.quote(glob.escape(word)) for word in words)


def _starts_with(words: Sequence[str], patterns: Sequence[str]) -> bool:
    if patterns[-1] == END and len(words) >= len(patterns):
        return False
    patterns = patterns[:-1] if patterns[-1] in (END, "*") else patterns
    return len(words) >= len(patterns) and all(
        pattern == "*" or (not isinstance(word, Unexpanded) and fnmatchcase(word, pattern))
        for word, pattern in zip(words, patterns, strict=False)
    )


def _leads_to(patterns: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether the patterns match the first parts of a path. `reached` is how many parts they can have used so far."""
    reached = {0}
    for pattern in patterns:
        if pattern == "**":
            reached = set(range(min(reached, default=len(parts) + 1), len(parts) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(parts) and fnmatchcase(parts[at], pattern)}
    return bool(reached)


def is_install(command: Command) -> bool:
    program, words = subcommand(command)
    return bool(words) and words[-1] in _INSTALLS.get(program, "").split()


def prepares_install(command: Command) -> bool:
    """Whether it is the usual company of an install, which has no use for the network."""
    words = command.words
    activates = words[0] in (".", "source") and words[-1].endswith("bin/activate")
    makes_venv = command.program.startswith("python") and words[1:3] == ("-m", "venv")
    return command.program in HARMLESS or activates or makes_venv
