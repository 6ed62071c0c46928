"""The variables that make a command in a copy of the workspace find the copy's code, and not the original's."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from glob import escape, glob
from itertools import product
from pathlib import Path

VARIABLES = {"PATH", "PYTHONPATH", "NODE_PATH", "VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT"}
SITES = ("../lib/python*/site-packages", "../versions/*/lib/python*/site-packages")
"""Where Python's packages lie, from a folder in `PATH` that holds its programs or pyenv's shims."""


def in_copy(environment: dict[str, str], original: str, copy: str) -> dict[str, str]:
    """The search paths, pointing into a copy. An active virtual environment would otherwise test the original."""

    def twin(path: str) -> str:
        there = copy + path.removeprefix(original)
        return there if f"{path}/".startswith(f"{original}/") and os.path.exists(there) else path

    paths = {name: [*map(twin, environment[name].split(os.pathsep))] for name in environment.keys() & VARIABLES}
    installed = _editable_installs(tuple(paths.get("PATH", ())), original)
    if twins := [twin(folder) for folder in installed if twin(folder) != folder]:
        paths["PYTHONPATH"] = [*paths.get("PYTHONPATH", ()), *twins]
    return {name: os.pathsep.join(folders) for name, folders in paths.items()}


@lru_cache(maxsize=64)
def _editable_installs(programs: tuple[str, ...], original: str) -> list[str]:
    """The folders of the original from which a Python in `programs` imports, such as a conda environment's."""
    found: list[str] = []
    for folder, site in product(filter(os.path.isabs, programs), SITES):
        for packages in glob(os.path.normpath(f"{escape(folder)}/{site}")):
            with suppress(OSError):
                found += _linked_from(Path(packages), original)
    return [*dict.fromkeys(found)]


def _linked_from(packages: Path, original: str) -> Iterator[str]:
    inside = rf"{re.escape(original)}(?:/[^'\n]*)?"
    for file in filter(Path.is_file, sorted(packages.glob("*.pth"))):
        yield from re.findall(rf"(?m)^{inside}$", file.read_text(errors="replace"))
    for file in filter(Path.is_file, sorted(packages.glob("__editable__*_finder.py"))):  # setuptools names each package
        yield from map(os.path.dirname, re.findall(rf": '({inside})'", file.read_text(errors="replace")))
