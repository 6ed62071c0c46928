"""The arguments that models learnt from other agents' tools. Taking them saves a failed step."""

import os
import re
import shlex
from contextlib import suppress
from functools import partial

from treadle.kernel.errors import ToolError
from treadle.kernel.messages import Arguments
from treadle.tools.files.patch import rooted

PATH = dict.fromkeys(("file_path", "filePath", "filename", "file", "target_file", "absolute_path", "dir_path"), "path")
REMARKS = ("description", "explanation", "justification", "instruction")
"""Words for the user, which change nothing about a call."""
SEARCH = PATH | {"query": "pattern", "regex": "pattern", "glob_pattern": "pattern", "directory": "path"}
TEXTS = {f"{age}{end}": f"{age}_text" for age in ("old", "new") for end in ("_string", "_str", "String", "Text")}
PATCHING = r"""\s*(?:cd +(?P<folder>[\w./-]+|'[^']*'|"[^"$`]*") *&& *)?apply_?patch\s+(?=<<|['"]\*\*\*)"""


def renamed(arguments: Arguments, names: dict[str, str], *unused: str) -> Arguments:
    """The arguments under the tool's own `names`. One that is given both ways is left for validation to refuse."""
    given = {name: value for name, value in arguments.items() if name not in (*REMARKS, *unused)}
    for alias in [name for name in given if name in names]:
        if given.get(names[alias]) in (None, given[alias]):
            given[names[alias]] = given.pop(alias)
    return given


for_write = partial(renamed, names=PATH | dict.fromkeys(("contents", "file_text", "text"), "content"))
for_edit = partial(renamed, names=PATH | TEXTS | {"replaceAll": "replace_all"})
for_patch = partial(renamed, names=dict.fromkeys(("input", "patchText", "patch_text"), "patch"))
for_glob = partial(renamed, names=SEARCH)


def for_read(arguments: Arguments) -> Arguments:
    given = renamed(arguments, PATH | {"start_line": "offset"})
    with suppress(KeyError, TypeError, ValueError):
        given["limit"] = max(1, int(given["end_line"]) - int(given.get("offset") or 1) + 1)
        del given["end_line"]
    if pages := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", str(given.get("pages"))):
        del given["pages"]
        given |= {"offset": int(pages[1]), "limit": int(pages[2] or pages[1]) - int(pages[1]) + 1}
    return given


def for_grep(arguments: Arguments) -> Arguments:
    cases = dict.fromkeys(("-i", "ignoreCase", "case_insensitive"), "ignore_case")
    given = renamed(arguments, SEARCH | cases | {"include": "glob", "head_limit": "limit", "-l": "files_only"}, "-n")
    for name in ("-A", "-B", "-C", "context_lines"):
        with suppress(KeyError, TypeError, ValueError):
            given["context"] = max(int(given[name] or 0), int(given.get("context") or 0))
            del given[name]
    if given.pop("files_only", None):
        given["output_mode"] = "files_with_matches"
    return given


def for_shell(arguments: Arguments) -> Arguments:
    backgrounds = dict.fromkeys(("run_in_background", "is_background"), "background")
    given = renamed(arguments, backgrounds | {"cmd": "command", "cwd": "workdir", "directory": "workdir"})
    match given.get("command"):
        case ["bash" | "sh", "-c" | "-lc", str(script)]:
            given["command"] = script
        case list(words):
            given["command"] = shlex.join(map(str, words))
    if isinstance(given.get("timeout_ms"), int | float):
        given["timeout"] = given.pop("timeout_ms") / 1000
    return given


def shell_as_patch(given: Arguments) -> tuple[str, Arguments] | None:
    """The call that is meant by a shell command that only runs `apply_patch`."""
    if not (call := re.match(PATCHING, command := given["command"])):
        return None
    folder, text = os.path.join(given["workdir"], (call["folder"] or "").strip("'\"")), command[call.end() :].strip()
    try:
        document = re.fullmatch(r"""(?s)<<-? *['"]?(\w+)['"]? *\r?\n(.*)\n\s*\1""", text)
        (patch,) = [document[2]] if document else shlex.split(text)
    except ValueError:
        raise ToolError("apply_patch is a tool, not a program. Send the patch alone, and the rest after it.") from None
    return ("apply_patch", {"patch": rooted(patch, folder)}) if patch else None
