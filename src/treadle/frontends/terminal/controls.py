"""What each key does. A dialog is offered a key first, then a waiting prompt, the completion menu, and the message."""

from __future__ import annotations

import os
import threading
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from treadle import TreadleError
from treadle.frontends.commands import Option
from treadle.frontends.terminal.input.dialogs import Dialog
from treadle.frontends.terminal.input.prompts import PLAN
from treadle.frontends.terminal.screen import Key

if TYPE_CHECKING:
    from treadle.frontends.terminal.app import App

MAX_UNFOLDED_CHARS = 10_000
"""The longest message that comes back from the user's editor as text. A longer one becomes a label, like a paste."""
SHORTCUTS = {"c-o": "/transcript", "c-t": "/board", "s-tab": "/plan"}
HINTS = {"c-c": "Press ctrl+c again to quit", "escape": "Press esc again to rewind"}


class Controls:
    def __init__(self, app: App) -> None:
        self._app = app
        self._repeatable = ""
        """The last key, if pressing it again would do something more."""
        self._focused: bool | None = None

    @property
    def hint(self) -> str:
        return "" if self._app.busy else HINTS.get(self._repeatable, "")

    def call_user(self, reason: str) -> None:
        """Ring, unless the terminal has said that the user is looking at it."""
        if self._app.opener.agent.settings.notify and not self._focused:
            self._app.tty.notify(f"Treadle {reason}")

    def press(self, key: Key) -> None:
        app = self._app
        if key.name == "focus":
            self._focused = key.text == "I"
            if app.session and self._focused:
                app.surroundings.look()
        elif key.name == "background":
            app.screen.theme.learn_background(key.text)
        elif key.name == "c-z":
            app.suspend()
        elif dialog := app.dialog:
            app.prompts.hide()
            app.dialog = None
            if not dialog.press(key):
                app.dialog = dialog
        else:
            again, self._repeatable = key.name == self._repeatable, ""
            if key.name == "s-tab" and not app.composer.text:
                app.prompts.close(PLAN)
            if not (app.prompts.press(key) or app.composer.complete(key)):
                self._act(key, again=again)

    def _act(self, key: Key, *, again: bool) -> None:
        app, composer = self._app, self._app.composer
        written = composer.text.strip()
        match key.name:
            case "enter" if written and not composer.continues:
                app.outbox.enter(composer.take().rstrip())
            case "tab" if written and app.busy:
                app.outbox.enter(composer.take().rstrip(), next_turn=True)
            case "enter" if not written:
                if app.outbox.held and not app.prompts.current:
                    app.outbox.enter(app.outbox.held.pop(0), next_turn=True)
                elif app.session and app.session.ended and not app.busy:
                    app.start(lambda context: context.thread, "Opening")
            case "up" if not composer.text and app.outbox.edit_last():
                pass
            case "up" | "down" if app.prompts.current and not written:
                pass  # meant for a prompt that is not yet listening
            case "c-c" if composer.text:
                composer.take()
            case "escape" if app.prompts.current and not app.busy:
                app.prompts.dismiss()
            case "escape" if again:
                app.outbox.waiting.append(("/rewind", True))
            case "c-c" if again:
                app.leave(True)
            case "escape" | "c-c":
                self._repeatable = key.name
                app.interrupt()
            case "c-d" if not composer.text:
                app.quit()
            case "c-r":
                self._search_history()
            case "c-g":
                self.edit_outside(composer.pastes.expand(composer.text))
            case name if name in SHORTCUTS:
                app.shortcut(SHORTCUTS[name])
            case "c-b" if (session := app.session) and app.scrollback.calls.commanding and not composer.text:
                session.call(session.client.send_to_background, str, app.scrollback.complain)
            case "c-v" | "paste" if not key.text:
                threading.Thread(target=self._paste_image, name="clipboard", daemon=True).start()
            case "c-l":
                app.screen.clear()
            case _:
                composer.press(key)

    def _search_history(self) -> None:
        composer = self._app.composer

        def use(entry: str | None) -> None:
            composer.text = entry or composer.text

        options = [Option(entry, entry) for entry in dict.fromkeys(reversed(composer.history.entries))]
        self._app.dialog = Dialog("Search your earlier messages", options, use)

    def _paste_image(self) -> None:
        from treadle.frontends.terminal.clipboard import pasted_image

        composer = self._app.composer
        try:
            image = pasted_image()
            self._app.loop.post(lambda: composer.press(Key("text", f"{composer.pastes.add_image(image)} ")))
        except (TreadleError, OSError) as error:
            self._app.loop.post(partial(self._app.scrollback.complain, str(error)))

    def edit_outside(self, text: str) -> None:
        app, composer = self._app, self._app.composer
        app.screen.clear_live()
        try:
            with app.tty.lent():
                text = _edited(text)
        except (TreadleError, OSError) as error:
            app.scrollback.complain(str(error))
        composer.text = text if len(text) <= MAX_UNFOLDED_CHARS else composer.pastes.collapse(text)
        app.screen.invalidate()


def _edited(text: str) -> str:
    """The text as the user leaves it in their own editor."""
    import subprocess
    import tempfile

    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
        file = Path(folder, "message.md")
        file.write_text(text, "utf-8")
        # Through the shell, as git does it, since the variable may hold arguments.
        if code := subprocess.call(["/bin/sh", "-c", f'{editor} "$1"', "sh", file]):
            raise TreadleError(f"`{editor}` exited with {code}, so the message is unchanged. $EDITOR names the editor.")
        return file.read_text("utf-8-sig", "replace").rstrip("\n")
