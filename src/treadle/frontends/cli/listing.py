"""Prints saved threads. With no options, this is all of `treadle threads`."""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from treadle.base.config.folders import Folders
from treadle.base.display import plain_text
from treadle.features import ThreadInfo, saved_threads

SHOWN = 20


def main(argv: list[str]) -> int:
    show(saved_threads(Folders.find(), Path.cwd()).list(SHOWN + 1), SHOWN)
    return 0


def show(found: Sequence[ThreadInfo], limit: int | None, *, folders: bool = False, as_json: bool = False) -> None:
    for thread in found[:limit]:
        print(json.dumps(thread._asdict()) if as_json else plain_text(_row(thread, folders)))
    if not found:
        print("No threads found." + ("" if folders else " --all looks in every folder."), file=sys.stderr)
    elif limit and len(found) > limit:
        print("There are more: --limit 0 shows all.", file=sys.stderr)


def _row(thread: ThreadInfo, folder: bool) -> str:
    row = f"{thread.id}  {time.strftime('%Y-%m-%d %H:%M', time.localtime(thread.updated))}  {thread.title}"
    return "\n    ".join(filter(None, (row, thread.cwd if folder else "", thread.excerpt)))
