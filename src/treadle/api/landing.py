"""What becomes of a thread's copy: its changes come into the workspace or onto a branch, or it is dropped."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from msgspec import Struct

from treadle.api.agent import Agent
from treadle.api.thread import Thread
from treadle.checkpoints.versions import shown
from treadle.journal.copies import LANDED
from treadle.kernel.errors import ConfigError, ThreadBusy
from treadle.kernel.events import Change
from treadle.kernel.messages import note
from treadle.runtime.copies import apply_copy, keep_commits
from treadle.runtime.thread_copy import ThreadCopy

GONE = "The copy is gone, and you now work in the user's own workspace."
RESOLVE = (
    "The project has changed since your copy was made, and those changes are now merged into it. Resolve the conflicts "
    "in: {names}. Keep the intent of both sides, remove every conflict marker, and check the result. Where a file has "
    "no marker it is still your version, and the user's, unless they deleted it, is in {source}."
)


class Landing(Struct, frozen=True):
    """The changes that a copy brought into the workspace, or onto `branch`. `notices` are for the user."""

    changes: tuple[Change, ...]
    branch: str
    notices: tuple[str, ...]


def land(agent: Agent, thread_id: str, *, branch: str | bool = False) -> Landing:
    """Merge a saved thread's copy into the workspace as a turn that it can undo, or commit it to a new branch.

    The copy is then deleted. A conflict raises `LandConflict`, and changes nothing.
    """
    with _in_workspace(agent, thread_id) as thread:
        copy = thread.feature(ThreadCopy).open()
        copy.require_no_conflict(thread.state, branch=bool(branch))
        free = (f"treadle-{thread.id}{f'-{number}' if number > 1 else ''}" for number in count(1))
        name = branch if branch and isinstance(branch, str) else next(n for n in free if not copy.has_branch(n))
        notices = [copy.warning(), copy.replacement_warning()]
        if branch:
            if copy.has_branch(name):
                raise ConfigError(f"There is already a branch {name}, so nothing was changed. Name another.")
            changes = copy.committable_changes()
            notices += copy.commit(name, thread.title), copy.set_aside(branch=True)
            if mixed := copy.mixed_files(name):
                notices.append(f"The branch also has your uncommitted work in {mixed}.")
            thread._context.set(LANDED, [name, copy.base])
            thread._engine.add(note(f"The user put your changes on the branch {name}, and not in their files. {GONE}"))
        else:
            notices += copy.set_aside(branch=False), keep_commits(copy, name.removeprefix("treadle-"))
            changes = apply_copy(copy, thread, f"Landed the changes of: {thread.title}")
            thread._engine.add(note(GONE))
        thread.feature(ThreadCopy).delete()
    return Landing(changes, name if branch else "", tuple(filter(None, notices)))


def update_copy(agent: Agent, thread_id: str) -> str:
    """Merge the workspace's changes into a saved thread's copy. Returns the prompt that has it resolve any conflict."""
    with _in_workspace(agent, thread_id) as thread:
        names = (copy := thread.feature(ThreadCopy).open()).update(thread.state)
        copy.count_changes()
    return RESOLVE.format(names=", ".join(map(shown, names)), source=copy.source) if names else ""


def discard(agent: Agent, thread_id: str) -> None:
    """Delete a saved thread's copy for good, with its changes and commits. The conversation stays."""
    with agent.resume(thread_id, cwd=agent.cwd) as thread:  # its own folder may be gone
        thread.feature(ThreadCopy).delete()
        thread._engine.recover()
        thread._engine.add(note(f"The user discarded all that you changed in your copy. {GONE}"))


@contextmanager
def _in_workspace(agent: Agent, thread_id: str) -> Iterator[Thread]:
    """A thread at rest, open in the workspace itself rather than in its copy."""
    with agent.resume(thread_id, cwd=agent.threads.get(thread_id).cwd, checkpoints=True) as thread:
        if thread.prompts:
            raise ThreadBusy(f"Thread {thread.id} waits for an answer. Give it, or run: treadle stop {thread.id}")
        thread._engine.recover()
        yield thread
