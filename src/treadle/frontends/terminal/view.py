"""Lays out the live area, from the top: what is streaming, what waits, and what takes the keys."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.frontends.terminal.device.cells import unstyled
from treadle.frontends.terminal.device.layout import fit, flowed
from treadle.frontends.terminal.device.screen import Panel, stack
from treadle.frontends.terminal.device.style import dim, one_line
from treadle.frontends.terminal.input.field import INVITATION
from treadle.frontends.terminal.render.calls import TAIL_ROWS, output_lines

if TYPE_CHECKING:
    from treadle.frontends.terminal.app import App

MOST_WAITING = 4


def live_area(app: App) -> Panel:
    columns, height = app.screen.columns, app.screen.height
    if app.dialog:
        below = stack([""], app.dialog.panel(columns))
    else:
        notices = [*_doing(app, columns), *_waiting(app)]
        placeholder = unstyled(flowed(_placeholder(app).split(" · "), columns - 2)[0])
        message = app.composer.panel(columns, max(1, min(10, height // 3)), placeholder)
        below = stack(notices, message, _footer(app, columns))
    tail = [dim(line) for line in output_lines(app.errands.tail)[-2 * TAIL_ROWS :]]
    above = app.transcript.live(max(2, height - len(below.rows) - 2), with_calls=not app.prompts.current)
    rows, caret = stack(above, tail, below)
    return Panel([fit(row, columns) for row in rows], caret)


def _doing(app: App, columns: int) -> list[str]:
    if prompt := app.prompts.current:  # its title is needed only if other output has come between
        return app.prompts.rows(columns, titled=not app.transcript.ends_with(prompt.reply))
    return ["", app.activity.row(columns)] if app.working else []


def _waiting(app: App) -> list[str]:
    steering = app.session.steering if app.session else []
    rows = [dim(f"  ↳ at the next step: {one_line(text)}") for text in steering[-MOST_WAITING:]]
    return rows + [dim(f"  ↳ queued: {one_line(text)}") for text in app.outbox.queued[-MOST_WAITING:]]


def _placeholder(app: App) -> str:
    if app.prompts.current:
        return "Answer above, or write a message"
    if app.outbox.queued:
        return "↑ edits the queued message"
    if app.session and app.session.running:
        return "Enter steers this turn · tab queues a message for the next"
    return INVITATION


def _footer(app: App, columns: int) -> list[str]:
    if menu := app.composer.completion.menu.rows(columns):
        return menu
    if hint := app.controls.hint:
        return [f"  {hint}"]
    return app.session.status.rows(columns) if app.session else [""]
