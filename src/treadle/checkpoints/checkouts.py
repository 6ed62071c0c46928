"""Keeps an undo in step with git. Undo never moves HEAD, so what a checkout, pull or reset wrote has to stay."""

import os
import re
import shlex
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from itertools import groupby

from msgspec.structs import replace

from treadle.checkpoints.git import Blob, Git
from treadle.checkpoints.reflog import GitStep
from treadle.checkpoints.revert import RevertPlan, merged
from treadle.checkpoints.store import CheckpointStore
from treadle.checkpoints.values import listed
from treadle.checkpoints.versions import Edit, Version, folders_of, is_folder, net_changes, shown
from treadle.kernel.errors import TreadleError

FILTERED = "git checked it out through a filter, and undo cannot tell that from an edit"
DIVERGED = "git checked out another version, and what it held before does not fit on that"
_UNKNOWN = Version(0, b"")
_Checkout = tuple[Version | None, Version | None, bool]
"""A file's old and new version, and whether a reset brought that about."""


class Checkouts:
    """What git has done since the first of the windows that an undo takes back."""

    def __init__(self, store: CheckpointStore, windows: Sequence[int], edits: Sequence[Edit]) -> None:
        self._store, self._git, self._windows = store, store.git, windows
        self._steps = store.git_log.since(windows)
        self._moves = [(step, own) for step, own in self._steps if step.kind == "head"]
        self._own = [step for step, own in self._moves if own]
        self._now = store.git_log.position
        self._start = self._moves[0][0].old if self._moves else self._now.commit
        self._repositories = [edit.path for edit in edits if edit.makes_repository]
        self._edits: dict[str, list[Edit]] = {}
        for edit in edits:
            if not edit.makes_repository:
                self._edits.setdefault(edit.path, []).append(edit)

    def own_edits(self, since: float) -> list[Edit]:
        """The edits, which began at that time, without the part that the agent's checkouts made."""
        for path, doubt in self._nested_checkouts(int(since)):
            self._edits[path] = [replace(edit, doubt=doubt) for edit in self._edits[path]]
        # Where the agent's own moves ended as they began, as with a commit and its revert, nothing has to stay.
        moved = self._git.changes(self._own[0].old, self._own[-1].new) if self._own else {}
        checkouts = {path: each for path, each in self._checkouts().items() if path in moved}
        folders = folders_of(checkouts) - checkouts.keys()
        differing = self._git.changes(self._start, self._now.commit) if checkouts else {}
        edits = dict(self._edits)
        for path, (committed, _) in self._versions({path: moved[path] for path in checkouts}).items():
            edits[path] = self._carried(path, checkouts[path], committed, path not in differing)
        return [edit for path, own in edits.items() for edit in own if not (path in folders and edit.only_folders)]

    def check(self, edits: Sequence[Edit], plan: RevertPlan) -> None:
        """Raise if the agent's work is not what lies in the workspace now."""
        paths, git = {change.path for change in net_changes(edits)} - set(plan.kept), self._git
        if paths and (name := self._now.operation) and any(step.kind == "unfinished" for step, _ in self._steps):
            raise _refusal(f"A {name} has begun since, and is not finished", f"Finish it or run `git {name} --abort`")
        for step, own in self._steps:
            if not own and step.kind == "stash" and step.new in self._now.stashes:
                stashed = [*git.changes(f"{step.new}^1", step.new), *git.changes("", f"{step.new}^3")]
                if away := sorted(paths.intersection(shown(path) for path in stashed if path not in plan.moves)):
                    entry = f"stash@{{{self._now.stashes.index(step.new)}}}"
                    raise _refusal(f"The work on {listed(away)} is stashed", f"Run `git stash pop {entry}`, or drop it")
        left = _departure(step for step, own in self._moves if not own)
        is_back = any(step.branches for step in self._own) and self._first_branch == self._branch
        if left and git.commit(branch := left.branches[0]) and not is_back:
            differing = [*git.changes(self._start, left.old), *git.changes(self._start, self._now.commit)]
            if away := sorted(paths.intersection(map(shown, differing))):
                cause = f"The work on {listed(away)} was done on {branch}, and {self._branch} is checked out now"
                raise _refusal(cause, f"Run `git checkout {shlex.quote(branch)}`")

    def remains(self, plan: RevertPlan) -> list[str]:
        found = (path for path in self._repositories if (self._store.workspace / path).exists())
        made = (f"the repository that the agent made: {shown(path)}" for path in found)
        stashes = {step.new or step.old: step for step, own in self._steps[::-1] if own and step.kind == "stash"}
        lasting = (step.describe() for id, step in stashes.items() if bool(step.new) == (id in self._now.stashes))
        later = [f"{step.describe()}, which is not part of this" for step, own in self._moves if not own]
        return [*made, *lasting, *later[-5:], *self._still_staged(plan), *self._way_back(plan)]

    def _nested_checkouts(self, since: int) -> Iterator[tuple[str, str]]:
        """Each edited file that a move of HEAD changed in a submodule or other nested repository, with its doubt."""
        for top in folders_of(self._edits):
            is_old = (mark := f"{top}/.git") not in self._edits and mark not in self._repositories
            if is_old and os.path.lexists(self._store.workspace / mark):
                git = Git(self._store.workspace / top)
                moves = git.run("log", "-g", "--no-show-signature", "--format=%gs", f"--max-age={since}") or b""
                if re.search(b"^(?!commit|$)", moves, re.MULTILINE) and (old := git.commit(f"HEAD@{{{since - 1}}}")):
                    doubt = f"git checked it out. To go back: git -C {shlex.quote(shown(top))} checkout {old[:12]}"
                    changed = {f"{top}/{path}" for path in git.changes(old, "HEAD")}
                    yield from ((path, doubt) for path in changed & self._edits.keys())

    def _way_back(self, plan: RevertPlan) -> list[str]:
        """The command that takes back the agent's moves of HEAD. There is none if it would drop someone else's too."""
        if not (self._own and self._start) or len(self._own) < len(self._moves):
            return []
        start, branch, now = self._start[:12], self._first_branch, self._branch
        if (branch, self._start) == (now, self._now.commit):
            return []
        tip, target = self._git.commit(branch), start if branch == "HEAD" else shlex.quote(branch)
        if branch != "HEAD" and tip != self._start and tip in ("", *(step.new for step in self._own)):
            target = f"-B {target} {start}"  # it was the agent that moved or deleted the branch
        command, how = f"git checkout --merge {target}", ""
        if all(step.is_plain_commit for step in self._own) or self._may_hold_users_work(plan):
            reset, how = f"git reset {start}", ", keeping what is in the files"
            command = reset if branch == now else f"git checkout --detach && {reset} && {command}"
        return [f"HEAD, on {'no branch' if now == 'HEAD' else now}. To take that back too{how}: {command}"]

    def _may_hold_users_work(self, plan: RevertPlan) -> bool:
        """Whether a commit of the agent's may have taken along work that a checkout would remove from the files."""
        if not any(re.match(r"commit|[^:]*\(continue\)", step.how) for step in self._own):
            return False
        if plan.merged or plan.kept or plan.uncertain or plan.conflicts or plan.lost:
            return True
        edited = self._versions(moved := self._git.changes(self._start, self._now.commit))
        return any(path not in edited or self._edits[path][0].before != edited[path][0] for path in moved)

    def _still_staged(self, plan: RevertPlan) -> list[str]:
        """A notice of the reverted changes that git's index holds, which the user's next commit would take."""
        staged = self._versions(self._git.changes(self._now.commit, None) if self._now.branch and plan.moves else {})
        own = (path for path, (_, new) in staged.items() if new in (edit.after for edit in self._edits[path]))
        undone = {path for path in own if path in plan.moves and staged[path][1] != plan.moves[path].after}
        # The agent may only have checked out what the user had staged.
        undone -= {effect.path for effect in self._store.changelog.effects(self._windows)}
        paths = [f":/{shown(path)}" for path in sorted(undone)]
        return [f"undone work in the index. To unstage it: git reset -q -- {shlex.join(paths)}"] if paths else []

    @property
    def _branch(self) -> str:
        return (self._git.run("rev-parse", "--abbrev-ref", "HEAD") or b"HEAD").decode(errors="replace").strip()

    @property
    def _first_branch(self) -> str:
        return next((step.branches[0] for step, _ in self._moves if step.branches), None) or self._branch

    def _checkouts(self) -> dict[str, list[_Checkout]]:
        """What the agent's moves of HEAD did to each file. A commit counts only on a branch that it left unmerged."""
        left = _departure(self._own)
        is_left = left and self._git.run("merge-base", "--is-ancestor", left.old, self._own[-1].new) is None
        behind = self._own[: self._own.index(left)] if left and is_left else []

        def kind(move: tuple[GitStep, bool]) -> str:
            step, own = move
            if not own or (step.is_plain_commit and step not in behind):
                return ""
            return "reset" if step.how.startswith("reset:") else "checkout"

        found = defaultdict(list)
        for name, group in groupby(self._moves, kind):
            steps = [step for step, _ in group]
            versions = self._versions(changes := self._git.changes(steps[0].old, steps[-1].new) if name else {})
            written = [path for path, (_, new) in versions.items() if new in (e.after for e in self._edits[path])]
            # The reflog does not say whether a reset was hard. Only the files show that.
            for path in versions if name != "reset" or (written and len(versions) == len(changes)) else written:
                found[path].append((versions[path][0], versions[path][1], name == "reset"))
        return dict(found)

    def _carried(self, path: str, checkouts: list[_Checkout], start: Version | None, is_back: bool) -> list[Edit]:
        """A file's edits, starting from its work since the commit `start`, on top of what git checked out."""
        first, *rest = edits = self._edits[path]
        if is_back and checkouts[0][0] != checkouts[-1][1]:  # the user has gone back
            return [*edits, Edit(path, edits[-1].after, checkouts[0][0])]
        before, doubt = (mine := None if is_folder(first.before) else first.before), first.doubt
        for old, new, is_reset in checkouts:
            old, before = (start, mine) if is_reset else (old, before)  # It drops the agent's commits too.
            if _UNKNOWN in (start, old, new):
                return [replace(first, doubt=FILTERED), *rest]
            if before in (old, new):
                before = new
            elif before and (combined := merged(self._store.contents, old, before, new)):
                before = combined
            elif not is_reset:  # after a reset, the uncommitted work is nowhere else, and so it comes back whole
                doubt = DIVERGED
        if mine not in (start, before):  # The user's work may have gone with a commit that the agent dropped.
            combined = before and merged(self._store.contents, start, before, mine)
            before, doubt = (combined, doubt) if combined else (mine, DIVERGED)
        return [replace(first, before=before, doubt=doubt), *rest]

    def _versions(self, changes: dict[str, tuple[Blob | None, Blob | None]]) -> dict[str, list[Version | None]]:
        edited = {path: blobs for path, blobs in changes.items() if path in self._edits}
        stored = self._store.copy_blobs(blob.id for blobs in edited.values() for blob in blobs if blob)
        return {path: [self._version(path, blob, stored) for blob in blobs] for path, blobs in edited.items()}

    def _version(self, path: str, blob: Blob | None, stored: dict[bytes, bytes]) -> Version | None:
        """The working file that a blob gives. Git knows only part of its mode, and a version that was seen the rest."""
        if not blob:
            return None
        contents, content = self._store.contents, stored.get(blob.id)
        seen = [version for edit in self._edits[path] for version in (edit.before, edit.after) if version]
        if content and stat.S_ISREG(blob.mode) and all(version.content != content for version in seen):
            if (data := self._git.checked_out(path, blob.id)) is not None:
                content = contents.put(data)
            else:  # Git LFS names the working file by its hash
                pointer, copies = contents.read(content), (v.content for v in seen if v.copied and v.is_file)
                hashes = {b"\noid sha256:" + sha256(contents.read(copy)).hexdigest().encode(): copy for copy in copies}
                content = next((copy for line, copy in hashes.items() if line in pointer), None)
        alike = sorted((v for v in seen if not (v.mode ^ blob.mode) & 0o170100), key=lambda v: v.content != content)
        return Version(alike[0].mode if alike else blob.mode, content) if content else _UNKNOWN


def _departure(steps: Iterable[GitStep]) -> GitStep | None:
    """The first switch to another commit, unless a later one came back to that branch."""
    left = None
    for step in (step for step in steps if step.branches):
        if left and step.branches[1] == left.branches[0]:
            left = None
        elif not left and step.old != step.new:
            left = step
    return left


def _refusal(cause: str, remedy: str) -> TreadleError:
    otherwise = "`treadle undo --conversation` goes back without the files."
    return TreadleError(f"Nothing was undone. {cause}. {remedy}, then undo again. {otherwise}")
