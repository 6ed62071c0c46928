"""Stands in for ripgrep where that is not installed. It is run as a script, inside the sandbox.

`finder.py ROOT` lists files as `rg --files` does, and `finder.py ROOT PATTERN` prints `path NUL number:line` for each
matching line. It exits with 2 for a bad pattern.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import rignore

WIDEST = 2000
BLOCK = 1 << 20


def walk_files(root: str) -> Iterator[str]:
    """Every file under `root` that git does not ignore, hidden ones too. It follows no link."""
    if not os.path.isdir(root):
        yield root
        return
    walker = rignore.walk(Path(root), ignore_hidden=False, require_git=False, overrides=["!.git"])
    while True:
        try:
            path = next(walker)
        except StopIteration:
            return
        except Exception:  # a folder that may not be read: the walker goes on with the next
            continue
        if path and os.path.isfile(path) and not os.path.islink(path):
            yield str(path)


def matches(path: str, pattern: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    with suppress(OSError), open(path, "rb") as file:
        number = 1
        while block := file.read(BLOCK):
            if b"\0" in block:
                return
            text = (block + file.readline(BLOCK)).decode("utf-8-sig", "replace").replace("\r\n", "\n")
            if pattern.search(text):
                lines = text.removesuffix("\n").split("\n")
                yield from ((at, line) for at, line in enumerate(lines, number) if pattern.search(line))
            number += text.count("\n")


def main(root: str, expression: str | None = None) -> int:
    write = sys.stdout.buffer.write
    if expression is None:
        for path in walk_files(root):
            write(os.fsencode(path) + b"\0")
        return 0
    try:
        pattern = re.compile(expression, re.MULTILINE)
    except re.error as error:
        print(f"regex parse error: {error}", file=sys.stderr)
        return 2
    for path in walk_files(root):
        for number, line in matches(path, pattern):
            write(b"%b\0%d:%b\n" % (os.fsencode(path), number, line[:WIDEST].encode()))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
