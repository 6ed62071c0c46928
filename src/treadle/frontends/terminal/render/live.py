"""What is in motion: the live area below the scrollback, and the window's title."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.frontends.terminal.input.dialogs import Dialog
from treadle.frontends.terminal.input.pager import Pager
from treadle.frontends.terminal.layout import dim, fit, flowed, one_line, unstyled
from treadle.frontends.terminal.render.calls import TAIL_ROWS, output_lines
from treadle.frontends.terminal.screen import INVITATION, Panel, stack

if TYPE_CHECKING:
    from treadle.frontends.terminal.app import App

MAX_WAITING_ROWS = 6
PLACES = {"steer": "at the next step", "said": "queued"}


class Painter:
    def __init__(self, app: App) -> None:
        self._app = app
        self._announced: set[tuple[object, str]] = set()
        """The rows of the last frame, each with the prompt that was open, since two prompts can read the same."""

    def paint(self) -> None:
        app, screen = self._app, self._app.screen
        screen.measure()
        if app.session:
            state = "needs you" if app.prompts.current else "working" if app.session.running else ""
            screen.entitle(" · ".join(filter(None, (state, one_line(app.session.view.title, 80), "Treadle"))))
        if isinstance(app.dialog, Pager):
            app.dialog.notice = app.dialog.notice or ("A prompt waits for you." if app.prompts.current else "")
            page = app.dialog.page(screen.columns, screen.height)
            screen.paint(self._read_out(page)) if screen.theme.plain else screen.paint_page(page)
        else:
            screen.paint(self._read_out(_still_area(app)) if screen.theme.plain else _live_area(app))

    def _read_out(self, panel: Panel) -> Panel:
        """The caret's row alone. Each other row is printed once, when it appears, for a screen reader to speak."""
        row, column = panel.caret or (-1, 0)
        others = [text for at, text in enumerate(panel.rows) if at != row and unstyled(text).strip(" …")]
        prompt = self._app.prompts.current
        self._app.screen.write(text for text in others if (prompt, unstyled(text)) not in self._announced)
        self._announced = {(prompt, unstyled(text)) for text in others}
        return Panel([panel.rows[row]], (0, column)) if panel.caret else Panel()


def _still_area(app: App) -> Panel:
    """The live area less all that moves by itself."""
    columns = app.screen.columns
    if isinstance(app.dialog, Dialog):
        return app.dialog.panel(columns)
    doing = _doing(app, columns) if app.prompts.current else ["Working. Esc cancels."] if app.working else []
    footer = _footer(app, columns) if app.composer.completion.menu.options or not (app.busy or doing) else []
    calls = [] if app.prompts.current else app.scrollback.calls.live(0)
    return stack(doing, calls, _waiting(app), footer, app.composer.panel(columns, 1, ""))


def _live_area(app: App) -> Panel:
    """The live area, from the top: what is streaming, what waits, and what takes the keys."""
    columns, height = app.screen.columns, app.screen.height
    if isinstance(app.dialog, Dialog):
        below = stack([""], app.dialog.panel(columns))
    else:
        notices = [*_doing(app, columns), *_waiting(app)]
        placeholder = unstyled(flowed(_placeholder(app).split(" · "), columns - 2)[0])
        message = app.composer.panel(columns, max(1, min(10, height // 3)), placeholder)
        below = stack(notices, message, _footer(app, columns))
    tail = [dim(line) for line in output_lines(app.commands.tail)[-2 * TAIL_ROWS :]]
    above = app.scrollback.live(max(2, height - len(below.rows) - 2), with_calls=not app.prompts.current)
    rows, caret = stack(above, tail, below)
    return Panel([fit(row, columns) for row in rows], caret)


def _doing(app: App, columns: int) -> list[str]:
    if prompt := app.prompts.current:  # its title is needed only if other output has come between
        return app.prompts.rows(columns, titled=not app.scrollback.ends_with(prompt.id))
    return ["", app.activity.row(columns, commanding=app.scrollback.calls.commanding)] if app.working else []


def _waiting(app: App) -> list[str]:
    """What the user has entered and the model has not yet seen."""
    queued = app.session.queued if app.session and app.session.turn else ()
    unseen = [(PLACES[it.kind], it.text) for it in queued if app.session and it.id != app.session.turn]
    unseen += [("queued", typed) for typed, _ in app.outbox.waiting] + [("held", typed) for typed in app.outbox.held]
    rows = [dim(f"  ↳ {place}: {one_line(text)}") for place, text in unseen[-MAX_WAITING_ROWS:]]
    return [dim(f"  ↳ {len(unseen) - len(rows)} more"), *rows] if len(unseen) > len(rows) else rows


def _placeholder(app: App) -> str:
    if app.prompts.current:
        return "Answer above, or write a message"
    if app.outbox.held:
        return "Enter sends the first held message · ↑ edits the last"
    if app.outbox.waiting or (app.session and app.session.turn and any(it.kind == "said" for it in app.session.queued)):
        return "↑ edits the queued message"
    if app.session and app.session.running:
        return "Enter steers this turn · tab queues a message for the next"
    return INVITATION


def _footer(app: App, columns: int) -> list[str]:
    if menu := app.composer.completion.menu.rows(columns):
        return menu
    if hint := app.controls.hint:
        return [f"  {hint}"]
    return app.session.status.rows(columns, len(app.session.jobs), app.surroundings.parts()) if app.session else [""]
