"""What follows from a thread's jobs outside its turns: the end of one wakes the model, and `ps` shows their ports."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from treadle.journal.status import AWAITED, PORTS
from treadle.kernel.errors import TreadleError
from treadle.kernel.messages import new_id, note
from treadle.kernel.state import TurnBegan
from treadle.kernel.turn import Turn
from treadle.runtime.thread import ThreadContext

if TYPE_CHECKING:
    from treadle.tools.commands.jobs import Job


class JobWatcher:
    def __init__(self, thread: ThreadContext, jobs: Callable[[], list[Job]]) -> None:
        self._thread, self._jobs = thread, jobs
        self._lock = threading.RLock()
        if (lost := thread.get(AWAITED)) and not thread.state.turn_id:  # recovery marks this turn as interrupted
            thread.engine.record(TurnBegan(turn_id=new_id()))
            thread.engine.add(note(f"Treadle was ended, and with it what you were waiting for: {lost}"))
        self.record()

    def await_later(self, job: Job) -> bool:
        """Have the job's end wake the model. False if it has ended, or if no turn could start by itself here."""
        with self._lock:
            job.awaited = job.code is None and self._thread.agent.hosted and not self._thread.parent
            return job.awaited

    def job_ended(self) -> None:
        engine = self._thread.engine
        with self._lock, suppress(TreadleError):  # the thread is closing
            for job in (job for job in self._jobs() if job.awaited and job.code is not None):
                job.awaited = False
                news, turn = take_news(job), engine.turn
                if news and not (turn and turn.kind == "chat" and turn.offer(note(news))):
                    engine.submit(Turn(engine, [note(news)], continues=True))  # under the same caps and goal
                    return
            self.record()

    def port_opened(self, port: int, outside: int) -> None:
        if port != outside:
            self._thread.warn(f"Port {port} is taken on your machine. This thread's is at http://localhost:{outside}")
        self.record()

    def record(self, *, anew: bool = False) -> None:
        """Put the awaited jobs and the open ports in the journal. `ps` reads only its latest turn, hence `anew`."""
        with self._lock, suppress(TreadleError):  # the turn's own next record reports it
            jobs = [job for job in self._jobs() if job.running]
            if anew:
                self._thread.set(AWAITED, "")
                self._thread.set(PORTS, [])
            self._thread.set(AWAITED, ", ".join(f"job {job.id} ({job.command[:200]})" for job in jobs if job.awaited))
            self._thread.set(PORTS, [pair for job in jobs for pair in job.process.ports.copy().items()])


def take_news(job: Job) -> str:
    """What to tell the model of a job that has ended unseen, once."""
    if job.code is None or job.reported:
        return ""
    job.reported = True
    return f"Job {job.id} has ended: {job.status}. The job tool can read its output."
