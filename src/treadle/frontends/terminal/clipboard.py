"""The desktop's clipboard."""

import io
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from treadle import Image, TreadleError
from treadle.base.images import image_from_bytes, load_image

PATIENCE_SECONDS = 5


def pasted_image() -> Image:
    from PIL import ImageGrab  # noqa: PLC0415

    try:
        found = ImageGrab.grabclipboard()
    except (NotImplementedError, ChildProcessError) as error:
        advice = "Drop the image's file on the window instead, or write its path."
        raise TreadleError(f"The clipboard is out of reach ({str(error).strip()}). {advice}") from None
    if not found:
        raise TreadleError("The clipboard holds no image.")
    if isinstance(found, list):
        return load_image(Path(found[0]))
    found.save(png := io.BytesIO(), "PNG")
    return image_from_bytes(png.getvalue())


def copy(text: str) -> None:
    """Copy with the desktop's own program, since some terminals ignore the sequence that asks them to."""
    programs = (
        (sys.platform == "darwin", ["pbcopy"]),
        ("WAYLAND_DISPLAY" in os.environ, ["wl-copy"]),
        ("DISPLAY" in os.environ, ["xclip", "-selection", "clipboard"]),
    )
    if command := next((words for usable, words in programs if usable and shutil.which(words[0])), None):
        data, quiet = text.encode(errors="replace"), subprocess.DEVNULL
        with suppress(subprocess.TimeoutExpired):  # as when the display is out of reach
            subprocess.run(command, input=data, stdout=quiet, stderr=quiet, timeout=PATIENCE_SECONDS, check=False)
