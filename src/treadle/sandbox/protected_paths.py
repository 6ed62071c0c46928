"""What is protected of a repository: its metadata, and the config and hooks that git would obey."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from treadle.base.git import git_folder, read_text, users_git_folder
from treadle.sandbox.runner.rules import within

CHECKED_CONFIG = "config.checked"
"""Where Treadle writes a new config before it takes the place of the old."""
_CONTROLS = ("hooks", "config", "config.worktree", "commondir", "gitdir", CHECKED_CONFIG)
_MAX_CONFIGS = 64


def metadata_of(dot_git: str, root: str) -> list[str]:
    """The folders that git writes for this `.git`, the common one last.

    A command can write a `.git` file that names any folder, so one outside `root` counts only if it points back.
    """
    top = os.path.dirname(dot_git)
    if not (named := git_folder(top)):
        return []
    folder = os.path.realpath(named)
    parent = os.path.dirname(folder)
    folders = [folder, os.path.dirname(parent)] if os.path.basename(parent) == "worktrees" else [folder]
    back = config_values(f"{folder}/config", "core", "worktree")
    back.append(os.path.dirname(read_text(f"{folder}/gitdir").strip()))
    points_back = any(path and os.path.realpath(os.path.join(folder, path)) == top for path in back)
    inside = all(within(path, root) for path in folders)
    if folder == dot_git or ((points_back or inside) and os.path.isfile(f"{folder}/HEAD")):
        return [path for path in folders if not within(top, path)]
    return []


def controls_of(folder: str) -> Iterator[str]:
    """The hooks and config of a metadata folder and of its submodules and worktrees, whether they exist or not."""
    yield from (f"{folder}/{name}" for name in _CONTROLS)
    yield from _with_includes(f"{folder}/config")
    for group in ("worktrees", "modules"):
        for inner, names, files in os.walk(f"{folder}/{group}"):
            if "HEAD" in files:
                names.clear()
                yield from controls_of(inner)


def controls_outside(folder: str, top: str) -> Iterator[str]:
    """The config files and hook folders that git uses for the working tree `top`, which may lie in that tree."""
    for config in (*users_configs(), *_with_includes(f"{folder}/config", f"{folder}/config.worktree")):
        yield config
        # Husky's hooks, in `.husky/_`, run those in the folder above.
        yield from (path.removesuffix("/_") for path in _paths(config_values(config, "core", "hookspath"), top))
    with suppress(OSError), os.scandir(f"{folder}/hooks") as hooks:
        yield from [os.path.realpath(hook) for hook in hooks if hook.is_symlink()]


def users_configs() -> list[str]:
    return _with_includes(f"{users_git_folder()}/config", os.path.expanduser("~/.gitconfig"))


def config_values(config: str, section: str, key: str) -> list[str]:
    """What the git config file `config` gives for `key`, in the sections whose names start with `section`."""
    sections = re.split(r"(?m)^[ \t\ufeff]*\[", read_text(config))
    body = "\n".join(text.partition("]")[2] for text in sections if text.lower().startswith(section))
    found = re.findall(rf'(?im)^[ \t]*{key}[ \t]*=[ \t]*(?:"([^"\n]+)"|([^"#;\n]*[^"#;\s]))', body)
    return [quoted or bare for quoted, bare in found]


def _paths(names: list[str], base: str) -> list[str]:
    return [os.path.join(base, os.path.expanduser(name)) for name in names]


def _with_includes(*configs: str) -> list[str]:
    found = list(configs)
    for config in found:
        included = _paths(config_values(config, "include", "path"), os.path.dirname(config))
        found += [path for path in included if path not in found][: _MAX_CONFIGS - len(found)]
    return found
