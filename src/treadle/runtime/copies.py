"""Brings the changes of an isolated copy into a thread's workspace."""

from typing import Protocol

from treadle.checkpoints.versions import shown
from treadle.kernel.events import Change
from treadle.runtime.permissions import Permissions
from treadle.runtime.sandbox import ThreadSandbox
from treadle.runtime.thread import Part
from treadle.runtime.undo.checkpoints import Checkpoints
from treadle.workspace.baseline import WorktreeError
from treadle.workspace.worktree import Worktree


class HasFeatures(Protocol):
    """A thread, as the library or a feature sees it."""

    def feature(self, kind: type[Part]) -> Part: ...


def apply_copy(copy: Worktree, thread: HasFeatures, label: str) -> tuple[Change, ...]:
    """Apply the copy's changes with no more rights than the thread has, and as a step that it can undo."""
    denied = [rule for rule in thread.feature(Permissions).policy().deny if rule.kind == "edit"]
    for name in copy.changed_files():
        path = copy.source / name
        if thread.feature(ThreadSandbox).open().check(path, write=True):
            raise WorktreeError(f"It changed {shown(name)}, which the sandbox protects.")
        for rule in denied:
            if rule.allows_path(path, copy.source):
                raise WorktreeError(f"It changed {shown(name)}, which the rule `{rule.text}` denies.")
    with thread.feature(Checkpoints).recording(label):
        return copy.apply()


def keep_commits(copy: Worktree, thread_id: str) -> str:
    """Put the commits that a thread made in its copy on a branch of the original. Returns what to tell the user."""
    branches = ", ".join(map(shown, copy.branch(f"treadle-{thread_id}")))
    return branches and f"The commits made in the copy are kept on the branch {branches}. Yours has not moved."
