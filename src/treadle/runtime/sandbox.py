"""A thread's sandbox: opened when first needed, and checked after each call."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from treadle.base.config.folders import windows_drive_warning
from treadle.base.tokens import with_footer
from treadle.kernel.errors import TreadleError
from treadle.kernel.events import Event, Prompt, SandboxChanged, ToolFinished, TurnFinished
from treadle.kernel.hooks import TurnHooks
from treadle.kernel.state import SCRATCH
from treadle.kernel.turn import Turn
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Outcome

if TYPE_CHECKING:
    from treadle.sandbox.observation import Observers
    from treadle.sandbox.sandbox import Sandbox

TEMPORARY = "Only the sandbox keeps {}, and only until Treadle ends. Put what the user should open in the workspace."


class ThreadSandbox(TurnHooks):
    """The boundary behind which the sandbox engine loads, while the first request is in flight."""

    def __init__(
        self,
        thread: ThreadContext,
        denies_host: Callable[[str, int], bool],
        observers: Callable[[], Observers],
        parent: ThreadSandbox | None,
    ) -> None:
        self._thread, self._denies_host, self._observers, self._parent = thread, denies_host, observers, parent
        self._lock = threading.Lock()
        self._opened: Sandbox | None = None
        self._closed = False
        self._left = thread.get(SCRATCH) if thread.state.suspended else ""
        thread.engine.bus.listen(self._spare_scratch)
        self._temporary: set[str] = set()
        self._earlier: Sandbox | None = None
        self._kept: Path | None = None
        """While the thread is dormant, the link by which the agent's janitor knows of its scratch folder."""

    def open(self) -> Sandbox:
        """The sandbox. A sub-agent's shares the runners of the top thread."""
        if sandbox := self._opened:
            return sandbox
        from treadle.sandbox.sandbox import Sandbox  # before the lock is taken, so that `close` does not wait for it

        self._thread.engine.wake()
        thread, parent = self._thread, self._parent.open() if self._parent else None
        with self._lock:
            if self._closed:
                raise TreadleError("This thread is closed.")
            self._opened = self._opened or Sandbox(
                thread,
                parent,
                self._denies_host,
                self._observers,
                lambda mode, backend: thread.emit(SandboxChanged(mode, backend)),
                thread.engine.clock.now,
                ephemeral=not thread.journal_path,
                scratch=self._left,
                earlier=self._earlier,
            )
            if link := self._kept:
                self._kept = None
                link.unlink(missing_ok=True)
            self._opened.pool.scratch.spare(bool(thread.root.state.suspended))
            return self._opened

    def prepare(self, call: Call) -> None:
        """See that the call cannot get at a new secret file by way of a job."""
        for news in self.open().hide_new_secrets():
            self._thread.warn(news)
            call.turn.note(news)

    def checked(self, call: Call, outcome: Outcome) -> Outcome:
        """The outcome, once what the call did to protected paths is put right, where the backend could not stop it."""
        for root in self.open().pool.unfinished():
            self._thread.warn_once(f"{root} has too many folders to search. Secrets in the deepest are not hidden.")
        if call.tool.traits.read_only:
            return outcome
        if made := sorted({*self.open().temporary(f" {call.title}")} - self._temporary):
            self._temporary.update(made)
            output = with_footer(outcome.result.output, TEMPORARY.format(", ".join(made)))
            outcome = outcome._replace(result=replace(outcome.result, output=output))
        if not (news := call.resources.release()):
            return outcome
        self._thread.warn(news)
        result = replace(outcome.result, status="error", output=with_footer(outcome.result.output, news))
        return Outcome(result, outcome.blocked)

    def made(self, call: Call, outcome: Outcome, files: Collection[str]) -> set[str]:
        """Those of `files` whose contents are known to be the agent's own."""
        if call.tool.traits.kind == "edit" and outcome.result.status == "success":
            return {*map(os.path.realpath, call.places(call.effects)[1])}
        # With credentials, a command may have fetched or decrypted the user's own secrets.
        return set() if call.access.dotenv or call.access.read else self.open().pool.observers().made(files)

    def warm_up(self) -> None:
        self.open().warm_up()

    def before_turn(self, turn: Turn) -> None:
        husky = self._thread.workspace / ".husky"
        if not self._parent and self._thread.sandbox_mode != "off" and husky.is_dir() and not (husky / "_").exists():
            self._thread.warn_once("Husky's hooks are not set up, and a sandboxed install skips that. Run: npx husky")
        if sandbox := self._opened:
            sandbox.pool.mark_stale()
            threading.Thread(target=_scan, args=(sandbox,), name="protected paths", daemon=True).start()
        elif not self._parent and (warning := windows_drive_warning(self._thread.workspace)):
            self._thread.warn(warning)

    def _spare_scratch(self, event: Event) -> None:
        """Keep the sandbox's `/tmp` while a call waits for an answer, since the call may name a file there."""
        if isinstance(event, Prompt | ToolFinished | TurnFinished) and self._opened and not self._parent:
            scratch, waits = self._opened.pool.scratch, bool(self._thread.state.suspended)
            with suppress(TreadleError):
                self._thread.set(SCRATCH, scratch.root if waits else "")
            scratch.spare(waits)

    def release(self) -> None:
        """Close the sandbox, and keep its `/tmp` and saved outputs for the next one."""
        with self._lock:
            if not (sandbox := self._opened):
                return
            with closing(sandbox):
                self._opened, self._earlier, self._left = None, sandbox, (scratch := sandbox.pool.scratch).root
                if not self._thread.state.suspended:  # else it is spared already, for any process
                    self._kept = scratch.leave_to(self._thread.agent.service(type(scratch), None))

    def close(self) -> None:
        if self._kept:
            self.open()  # whose janitor removes the folder
        with self._lock:
            self._closed = True
        if self._opened:
            self._opened.close()


def _scan(sandbox: Sandbox) -> None:
    with suppress(TreadleError):
        sandbox.secrets()
