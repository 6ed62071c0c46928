"""Stands in for ripgrep where that is not installed. It is run as a script, inside the sandbox.

It takes the command line that ripgrep would get. That ends in `--files ROOT`, to list files, or in `--regexp PATTERN
ROOT`, to print `path NUL number:column:line` for each matching line. It exits with 2 for a bad pattern. Unlike ripgrep,
it finds links to files too, and with `--links` before `--files` it lists only those.
"""

import os
import re
import sys
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import TextIOWrapper
from itertools import filterfalse
from pathlib import Path
from typing import Any

MAX_LINE_CHARS = 2000
BLOCK_CHARS = 1 << 20


def in_repository(root: str) -> bool:
    """Whether git knows `root`. A walk must require git there, or it would obey a `.gitignore` above the top too."""
    marks = (folder / ".git" for folder in (Path(root), *Path(root).parents))
    return any(os.path.isfile(mark) or os.path.exists(mark / "HEAD") for mark in marks)


def walk_files(root: str, wanted: Callable[[Path], bool] | None = None) -> Iterator[str]:
    """Every regular file under `root` that git does not ignore, or all that is `wanted`. It follows no link."""
    if not os.path.isdir(root):
        return iter([root])
    return map(
        str, filter(wanted or is_regular, walk(Path(root), require_git=in_repository(root), overrides=["!.git"]))
    )


def walk(root: Path, leave_out: Callable[[Path], bool] | None = None, **rules: Any) -> Iterator[Path]:
    """What rignore finds with these `rules`. They cannot judge a path that is not UTF-8: only `leave_out` does."""
    import rignore  # noqa: PLC0415 - slow, and the file tools load this module before the first request

    if not _is_utf8(str(root)):
        yield from walk_all(root, leave_out)
        return
    walker = rignore.walk(root, ignore_hidden=False, should_exclude_entry=leave_out, **rules)
    while True:
        try:
            path = next(walker)
        except StopIteration:
            return
        except Exception:  # such a name, or a folder that may not be read: the walker goes on with the next
            continue
        if path:
            yield path
            for name in filterfalse(_is_utf8, names_in(path)):
                yield from walk_all(path / name, leave_out)


def walk_all(path: Path, leave_out: Callable[[Path], bool] | None = None) -> Iterator[Path]:
    """The path and all below it, ignored or not, except `.git`. It follows no link."""
    if not (leave_out and leave_out(path)):
        yield path
        for name in sorted({*names_in(path)} - {".git"}):
            yield from walk_all(path / name, leave_out)


def names_in(path: Path) -> list[str]:
    try:
        return os.listdir(path) if os.path.isdir(path) and not os.path.islink(path) else []
    except OSError:
        return []


def is_leaf(path: Path) -> bool:
    """Whether it is a regular file or a link."""
    return os.path.islink(path) or os.path.isfile(path)


def is_regular(path: Path) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)


def _is_linked_file(path: Path) -> bool:
    return os.path.islink(path) and os.path.isfile(path)


def _is_utf8(name: str) -> bool:
    return name == os.fsencode(name).decode(errors="replace")


def matches(path: str, pattern: re.Pattern[str], *, binary: bool) -> Iterator[tuple[int, re.Match[str]]]:
    with suppress(OSError), open(path, "rb") as data:
        encoding = "utf-16" if data.peek(2).startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig"
        file, number = TextIOWrapper(data, encoding, "replace", newline="\n"), 1
        while block := file.read(BLOCK_CHARS):
            if "\0" in block and not binary:
                return
            text = (block + file.readline(BLOCK_CHARS)).replace("\r\n", "\n")
            if pattern.search(text):
                lines = text.removesuffix("\n").split("\n")
                yield from ((at, found) for at, line in enumerate(lines, number) if (found := pattern.search(line)))
            number += text.count("\n")


def main(arguments: list[str]) -> int:
    *options, expression, root = arguments
    paths = walk_files(root, _is_linked_file if "--links" in options else os.path.isfile)
    if "--regexp" not in options:
        sys.stdout.buffer.writelines(os.fsencode(path) + b"\0" for path in paths)
        return 0
    try:
        pattern = re.compile(expression, re.MULTILINE | (re.IGNORECASE if "--ignore-case" in options else 0))
    except re.error as error:
        print(f"regex parse error: {error}", file=sys.stderr)
        return 2
    for path in paths:
        for number, found in matches(path, pattern, binary="--text" in options):
            column, line = len(found.string[: found.start()].encode()) + 1, found.string[:MAX_LINE_CHARS].encode()
            sys.stdout.buffer.write(b"%b\0%d:%d:%b\n" % (os.fsencode(path), number, column, line))
            if "--max-count=1" in options:
                break
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
