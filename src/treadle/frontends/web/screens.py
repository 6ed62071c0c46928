"""What the page shows. Each screen is a template, and the values for it.

Reading a thread starts no host: all comes from its journal and checkpoints, but for what is still streaming. The page
asks again every moment and holds no connection, so a sleep or a restart has nothing to lose.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any

from treadle import Agent, Checkpoints, ConfigError, SubAgentEvent, TextDelta, Transcript, TreadleError
from treadle.automation import Spending, Tally
from treadle.base.config.folders import workspace_of
from treadle.events import Event, MessageAdded, MessageRemoved, Retrying, ToolStarted, ToolUpdated
from treadle.frontends.web.branch import branch_changes
from treadle.host import Background
from treadle.journal import tail
from treadle.journal.conversation import prompts
from treadle.journal.copies import LANDED
from treadle.journal.file import read_records
from treadle.journal.threads import descendants

Values = dict[str, Any]
MESSAGES, FILES, THREADS = 20, 10, 20
"""How many are sent at a time."""


class Progress:
    """What a running step has shown that is not in the journal yet."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.text = self.notice = ""
        self.outputs = defaultdict[str, str](str)
        for event in events:
            match event:
                case TextDelta():
                    self.text, self.notice = self.text + event.text, ""
                case ToolStarted() | MessageAdded() | MessageRemoved():
                    self.text = ""
                case ToolUpdated():
                    self.outputs[event.id] += event.text
                case SubAgentEvent(event=ToolStarted() as call):
                    self.outputs[event.call_id] += f"{call.name} {call.title}\n"
                case Retrying():
                    self.notice = f"Trying again: {event.reason}"


def projects(agent: Agent) -> list[str]:
    """The folders in which a task can start: the server's own, and those of recent threads."""
    known = dict.fromkeys([str(agent.cwd), *(thread.cwd for thread in agent.threads.list(500, everywhere=True))])
    return [*filter(os.path.isdir, known)]


class Screens:
    def __init__(self, agent: Agent, background: Background) -> None:
        self._agent, self._background = agent, background

    def board(self, ended: int = THREADS) -> Values:
        active, found = self._background.active(everywhere=True), self._background.ended(ended + 1, everywhere=True)
        return {"threads": [*active, *found[:ended]], "more": len(found) > ended and ended + 5 * THREADS}

    def attention(self) -> Values:
        return {"threads": self._background.active(everywhere=True)}

    def new(self) -> Values:
        return {"projects": projects(self._agent), "models": self._agent.models.usable()}

    def thread(self, id: str) -> Values:
        status, progress = self._background.status(id), Progress()
        if status.state == "working":
            with suppress(TreadleError), self._background.attach(status.id) as client:  # it may have just ended
                progress = Progress(client.step())
        journal = self._agent.threads.path(status.id)
        children = descendants(status.id, journal.parent.glob("agents/*.jsonl"))
        tasks = {child.stem: next((text for _, text in prompts(read_records(child))), "") for child in children}
        plan = tail.latest_value(journal, "plan") or []
        return self.earlier(id) | {"status": status, "progress": progress, "plan": plan, "sub_agents": tasks}

    def earlier(self, id: str, before: int | None = None) -> Values:
        start = tail.start_of_last(journal := self._agent.threads.path(id), MESSAGES, before)
        return {"transcript": Transcript(journal, start, before), "start": start}

    def changes(self, id: str, of: str = "", first: int = 0) -> Values:
        """`of` is a turn, a step, or `branch`, which is the default if the thread has changed nothing else."""
        status = self._background.status(id)
        points, undone = Checkpoints.read_saved(self._agent, id, lambda it: (it.points(), it.can_redo(status.id)))
        branch, _ = self._landed(id)
        if branch and not of and not any(point.changes for point in points):
            of = "branch"
        try:
            files = self.files(id, of, first) | {"problem": ""}
        except TreadleError as error:  # such as pruned checkpoints, which leave later turns to be seen
            files = {"of": of, "paths": [], "diffs": [], "end": 0, "problem": str(error)}
        return files | {"status": status, "points": points, "branch": branch, "undone": undone}

    def files(self, id: str, of: str = "", first: int = 0) -> Values:
        where, part = of or None, slice(first, first + FILES)
        if of == "branch":
            workspace = workspace_of(Path(self._agent.threads.get(id).cwd))
            paths, diffs = branch_changes(workspace, *self._landed(id), part)
        else:
            paths, diffs = Checkpoints.read_saved(self._agent, id, lambda it: (it.paths(where), it.diffs(where, part)))
        return {"id": id, "of": of, "first": first, "end": first + FILES, "paths": paths, "diffs": diffs}

    def _landed(self, id: str) -> tuple[str, str]:
        branch, base = tail.latest_value(self._agent.threads.path(id), LANDED.key) or ("", "")
        return branch, base

    def undo(self, id: str, to: str = "") -> Values:
        """The preview of an undo, or with no point of a redo."""
        with self._background.attach(id) as client:
            preview = client.undo(to, preview=True) if to else client.redo(preview=True)
        return {"status": self._background.status(id), "to": to, "preview": preview}

    def thread_cost(self, id: str) -> Values:
        return {"status": self._background.status(id), "transcript": Transcript(self._agent.threads.path(id))}

    def cost(self, days: int = 30) -> Values:
        if not 0 < days <= 366:
            raise ConfigError("Choose between 1 and 366 days.")
        dates = [str(date.today() - timedelta(back)) for back in reversed(range(days))]
        since, saved = datetime.fromisoformat(dates[0]).timestamp(), self._agent.threads
        threads = {thread.id: thread for thread in saved.list(everywhere=True) if thread.updated >= since}
        spending = Spending.of(saved, threads.values(), since, self._agent.folders.batch_logs.glob("*.log"))
        ranked = sorted(spending.threads.items(), key=lambda row: (-(row[1].usage.cost or 0), -row[1].requests))
        by_day = {day: spending.days.get(day, Tally()) for day in dates}
        return {"days": by_day, "total": spending.total, "ranked": ranked, "threads": threads}
