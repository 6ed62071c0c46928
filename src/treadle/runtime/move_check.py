"""The check that stops a thread whose workspace has moved, since all its parts hold the old path."""

from treadle.journal import moves
from treadle.kernel.errors import ConfigError
from treadle.kernel.messages import ToolResult
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Proceed


class MoveCheck(Feature):
    def __init__(self, thread: ThreadContext) -> None:
        super().__init__(thread)
        self._inode = str(thread.checkout.stat().st_ino)

    def require_unmoved(self) -> None:
        if not (folder := self.thread.checkout).is_dir() or moves.renamed(folder, self._inode):
            raise ConfigError(f"{folder} was moved or deleted while the thread was open. Resume it in the new place.")

    def before_turn(self, turn: Turn) -> None:
        self.require_unmoved()

    def before_step(self, turn: Turn) -> None:
        self.require_unmoved()

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        self.require_unmoved()
        return proceed(call)
