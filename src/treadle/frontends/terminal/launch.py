"""Shows the prompt and takes typing at once, while the rest of the app loads behind it.

Whatever this module imports delays the first prompt, so that must be next to nothing.
"""

import argparse
import gc
import os
import re
import threading
from importlib import import_module
from unicodedata import east_asian_width

from treadle import __version__
from treadle.frontends.terminal.layout import bold, dim, one_line
from treadle.frontends.terminal.loop import Loop
from treadle.frontends.terminal.screen import ASK_BACKGROUND, INVITATION, Panel, Screen, Tty, field, message_box, stack
from treadle.host.spawn import spawn_host


def launch(options: argparse.Namespace) -> int:
    gc.disable()  # until the thread has opened, since imports leave no garbage
    (tty := Tty()).take()
    try:
        screen, loop = Screen(tty), Loop(tty.input)
        screen.theme.setting = options.theme or "auto"
        screen.write(["", *_heading(options.cwd, screen.columns)])
        typed = _take_typing_while_loading(screen, loop, options)
        from treadle.frontends.terminal.app import App

        tty.write(ASK_BACKGROUND)
        return App(tty, screen, loop, options).run(typed)
    finally:
        tty.release()


def _take_typing_while_loading(screen: Screen, loop: Loop, options: argparse.Namespace) -> bytes:
    """The bytes typed while the app loads, for its editor. Meanwhile plain letters are shown, and other keys wait."""
    loaded = threading.Event()

    def load() -> None:
        try:
            if not options.ephemeral:  # the host loads the agent meanwhile, on another core
                options.host = spawn_host()
            import_module("treadle.frontends.terminal.app")
        finally:
            loaded.set()
            loop.wake()

    typed = loop.wait(0).replace(b"\n", b"\r")  # until we took the terminal, it turned Enter into a newline
    screen.paint(_prompt(typed, screen))
    threading.Thread(target=load, name="load", daemon=True).start()
    while not loaded.is_set():
        typed += loop.wait(None)
        screen.paint(_prompt(typed, screen))
    return typed


def _prompt(typed: bytes, screen: Screen) -> Panel:
    columns = screen.columns
    text = re.split(r"[\x00-\x1f\x7f-\x9f]", typed[: columns - 3].decode(errors="ignore"))[0]
    cells = sum(1 + (east_asian_width(character) in "WF") for character in text)
    if screen.theme.plain:
        return field(Panel([text], (0, cells)))
    return stack(message_box(Panel([text], (0, cells)), INVITATION[: columns - 3]), [""])


def _heading(cwd: str, columns: int) -> list[str]:
    home = os.path.expanduser("~")
    place = one_line("~" + cwd.removeprefix(home) if f"{cwd}/".startswith(f"{home}/") else cwd)
    name = f"{bold('Treadle')} {dim(__version__)}"
    return [f"{name}  {place}"] if len(f"Treadle {__version__}  {place}") <= columns else [name, place]
