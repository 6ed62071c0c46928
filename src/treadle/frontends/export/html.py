"""A thread as one page with no script, which loads nothing. It is drawn as `treadle web` draws one."""

from collections.abc import Sequence

from treadle import Transcript
from treadle.events import Diff


def render(transcript: Transcript, changes: Sequence[Diff]) -> str:
    from treadle.frontends.web.rendering import document

    return document("export.html", title=transcript.title, transcript=transcript, changes=changes)
