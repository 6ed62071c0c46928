"""Edits the message in the user's own editor."""

import os
import subprocess
import tempfile
from pathlib import Path

from treadle import TreadleError


def edited(text: str) -> str:
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
        file = Path(folder, "message.md")
        file.write_text(text, "utf-8")
        # Through the shell, as git does it, since the variable may hold arguments.
        if code := subprocess.call(["/bin/sh", "-c", f'{editor} "$1"', "sh", file]):
            raise TreadleError(f"`{editor}` exited with {code}, so the message is unchanged. $EDITOR names the editor.")
        return file.read_text("utf-8-sig", "replace").rstrip("\n")
