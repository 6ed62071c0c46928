"""Attaches the files that a user's message names with `@`."""

import os
import re

from treadle.base.images import SUFFIXES
from treadle.kernel.errors import ToolError, TreadleError
from treadle.kernel.messages import Message, new_id, note
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call
from treadle.tools.files.files import Files
from treadle.tools.files.paging import view

MENTION = r"""(?<!\S)@(?:"([^"\n\0]+)"|([^\s\0]+?)[,.;:!?)]*(?!\S))"""
MAX_ATTACHED_FILES = 5


class Mentions(Feature):
    """The model gets each file as `read` would give it: through the sandbox, and only if no rule stands in the way."""

    def __init__(self, thread: ThreadContext, files: Files) -> None:
        super().__init__(thread)
        self._files = files

    def on_input(self, turn: Turn, message: Message) -> Message:
        agent = self.thread.agent  # a program's prompt is only text, and an editor attaches files by itself
        if message.kind in ("said", "steer") and (agent.hosted or agent.face == "terminal") and not self.thread.parent:
            names = dict.fromkeys(quoted or bare for quoted, bare in re.findall(MENTION, message.text))
            found = (name for name in names if os.path.exists(os.path.join(self.thread.cwd, os.path.expanduser(name))))
            for count, name in enumerate(name for name in found if not name.lower().endswith(SUFFIXES)):
                try:
                    turn.offer(note(f"The user attached {name}:\n{self._text(turn, name, count)}"))
                except TreadleError as error:
                    self.thread.warn(f"{name} is named, but not attached. {error}")
        return message

    def _text(self, turn: Turn, name: str, earlier: int) -> str:
        hidden, path = self._files.permissions.hidden(), os.path.realpath(self._files.absolute(name))
        if earlier >= MAX_ATTACHED_FILES or (hidden and hidden(path)):
            raise ToolError("A rule covers it." if hidden and hidden(path) else f"At most {MAX_ATTACHED_FILES} are.")
        call = turn.engine.config.make_call(turn, new_id(), "read", {"path": name})
        assert isinstance(call, Call)
        return text if isinstance(text := view(call, self._files, name, None, None, None), str) else "[It is an image.]"
