"""How a text field looks."""

from treadle.frontends.terminal.device.screen import Panel, stack
from treadle.frontends.terminal.device.style import BAND, cyan, dim, shaded

INVITATION = "Describe a task · / commands · @ files · ! shell"


def field(typed: Panel, placeholder: str = "") -> Panel:
    """An editor's rows, on the band that marks what the user writes."""
    rows = typed.rows if typed.rows != [""] else [dim(placeholder)]
    marked = [shaded(BAND, f"{' ' if number else cyan('›')} {row}") for number, row in enumerate(rows)]
    return Panel(marked, typed.caret and (typed.caret[0], typed.caret[1] + 2))


def message_box(typed: Panel, placeholder: str) -> Panel:
    margin = [shaded(BAND, "")]
    return stack([""], margin, field(typed, placeholder), margin)
