"""Tells the model where and when it is."""

import sys
import time

from treadle.kernel.turn import Turn
from treadle.runtime.thread import Feature


class EnvironmentPrompt(Feature):
    def instructions(self) -> str:
        if self.scope.profile.brief:  # a small model would spell the folder out in every path
            return _today()
        return f"Working folder: {self.scope.cwd} ({sys.platform}). {_today()}"

    def before_turn(self, turn: Turn) -> None:
        state, today = turn.engine.state, _today()
        if state.epoch and today not in state.epoch.system and state.facts.get("date") != today:
            turn.note(today)
            turn.engine.remember("date", today)


def _today() -> str:
    return time.strftime("Today is %Y-%m-%d.")
