"""A thread as one page with no script, which loads nothing. It is drawn as `treadle web` draws one."""

from collections.abc import Sequence

from treadle import Transcript
from treadle.events import Diff


def render(transcript: Transcript, changes: Sequence[Diff]) -> str:
    from treadle.frontends.web.rendering import STATIC, TEMPLATES

    style = (STATIC / "thread.css").read_text()
    return TEMPLATES.get_template("export.html").render(transcript=transcript, changes=changes, style=style)
