"""An isolated copy of a workspace, whose changes come back as one patch, and whose commits as a branch.

The copy of a git repository is a repository of its own that borrows the original's objects, so nothing is registered
in the user's `.git`. Changes are measured by a second repository, the `Baseline`.
"""

import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from msgspec import Struct

from treadle.base.config.folders import Folders, workspace_of
from treadle.base.descriptors import locked
from treadle.base.scratch import Scratch, delete_tree
from treadle.base.secrets import is_dotenv
from treadle.checkpoints.values import listed
from treadle.checkpoints.versions import folders_above, folders_of, shown
from treadle.kernel.cancel import CancelToken
from treadle.kernel.events import Change
from treadle.workspace import ignored
from treadle.workspace.baseline import ABSENT, Baseline, Entry, Merge, WorktreeError, is_file, names_of
from treadle.workspace.finder import is_leaf, walk

MAX_FILES = 500_000
MAX_BYTES = 10 << 30
REMOTE = "workspace"
"""Where the copy keeps the original's branches as they began, by which its own commits are told from those."""
COMMIT_SETTINGS = r"user\.\w+|(commit|tag)\.gpgsign|gpg\.(format|ssh\.\w+file)|core\.(autocrlf|eol|hookspath)"
"""The original may have its own, or get them from a config that is included for its folder alone."""
SIGNERS = ("gpg.program=gpg", "gpg.x509.program=gpgsm", "gpg.ssh.program=ssh-keygen", "gpg.ssh.defaultkeycommand=false")
"""Each setting by which signing runs a program, with what it is unless the user's own config says otherwise."""
LOG_NAMES = "log", "--no-show-signature", "--no-renames", "--name-only", "--format=", "-z"


class Origin(Struct):
    """What a copy began with. With its two folders, this is all that it takes to measure its changes."""

    time_ns: int
    copied: set[str] = set()
    tree: str = ""
    """The baseline's record of the files `copied`."""
    commit: str | None = None
    """None outside a repository, and empty in one without a commit."""
    sandboxed: bool = True
    extras: ignored.Stamps = {}
    """The other files that are not the agent's work: dependencies, and what checks made."""
    conflicts: list[str] = []
    """The files that the latest update could not merge."""
    unmarked: dict[str, Entry] = {}
    """The files that an update could neither merge nor mark, each as it left them in the copy."""
    merged: str = ""
    """The original's commit at the latest update, unless that is `commit`."""
    turns: int = 0
    """How many turns the thread had begun at the latest update."""


class Worktree(Scratch):
    """A copy of the workspace around `cwd`, with its uncommitted work and without what git ignores."""

    def __init__(self, cwd: Path, folders: Folders, cancel: CancelToken | None = None, parent: Path | None = None):
        self.source = workspace_of(cwd)
        super().__init__(folders, parent)
        self.root = self.readable / (self.source.name or "root")
        self.cwd = self.root / cwd.relative_to(self.source)
        """The place in the copy that matches the given `cwd`."""
        self._cancel = cancel or CancelToken()
        self._origin = Origin(time.time_ns())
        with self.filling():
            self._fill()

    @property
    def base(self) -> str:
        """The commit that the copy began with or was last updated to, if any."""
        return self._origin.merged or self._origin.commit or ""

    def add_dependencies(self, *, sandboxed: bool) -> None:
        """Add what the project needs to run, such as `node_modules`, `.venv`, `.env` and git's hooks."""
        self._origin.sandboxed = sandboxed
        with self.filling():
            self._bring(ignored.entries_beside(self.source, self._origin.copied))
            if self._origin.commit is not None:
                common = os.fsdecode(self._in_original("rev-parse", "--git-common-dir")).removesuffix("\n")
                for name in ("hooks", "info"):  # the second has what this checkout alone ignores
                    with suppress(FileNotFoundError):
                        shutil.copytree(self.source / common / name, self.root / ".git" / name, symlinks=True)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """A block in which a check runs. The files that it makes are not the agent's work."""
        before, extras = self._extras(), self._origin.extras
        try:
            yield
        finally:
            untouched = {name for name, stamp in before.items() if extras.get(name) == stamp}
            made = {name: stamp for name, stamp in self._extras().items() if name in untouched or name not in before}
            self._origin.extras = {name: stamp for name, stamp in extras.items() if name not in untouched} | made

    def left_behind(self) -> list[str]:
        """The ignored files and folders in which the agent's changes cannot come back, such as `node_modules`."""
        return self._sort()[2]

    def left_behind_warning(self) -> str:
        left = listed([*map(shown, self.left_behind())])
        return left and f"The agent's changes to {left} cannot be brought back from the copy."

    def warning(self) -> str:
        """What differs in the copy, and is not among its changes."""
        dropped = listed([*map(shown, sorted(self._dropped_work(*self._recorded())))])
        kept = dropped and f"Your uncommitted work in {dropped} stays, though the copy stashed or dropped it."
        return f"{self.left_behind_warning()} {kept}".strip()

    def reset(self, entries: Collection[str]) -> None:
        """Make these ignored files and folders as they were when the copy was made."""
        for path in map(self.root.joinpath, entries):
            delete_tree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
        self._bring([self.source / entry for entry in entries])

    def changes(self) -> tuple[Change, ...]:
        """The files that differ from when the copy was made."""
        return tuple(self.changed_files().values())

    def changed_files(self) -> dict[str, Change]:
        """Each change, by the file's real name."""
        return {
            name: Change(shown(name), "added" if old == ABSENT else "deleted" if new == ABSENT else "modified")
            for name, ((old, _), (new, _)) in self._baseline.entries(*self._trees()).items()
        }

    def patch(self) -> bytes:
        """The changes, in the form that `git apply` takes. Empty if there are none."""
        return self._baseline.patch(*self._trees())

    def apply(self) -> tuple[Change, ...]:
        """Merge the changes with those made in the original meanwhile. It does all or nothing."""
        changes = self.changes()
        with locked(self.source):  # another copy may be coming back
            if (merge := self._merge()).conflicts:
                raise WorktreeError(self._conflict(merge.conflicts))
            self._baseline.apply(self.source, merge.original, merge.result)
        return changes

    def commits(self) -> list[str]:
        """The messages of the commits that were made in the copy, oldest first."""
        if not self._is_clone:
            return []
        log = self._in_clone("log", "--no-show-signature", "--reverse", "--format=%B", "-z", *self._new_commits, "--")
        return [message.strip() for message in log.decode(errors="replace").split("\0")[:-1]]

    def bundle(self) -> bytes:
        """Those commits, in the form that `git fetch` takes."""
        return self._in_clone("bundle", "create", "--quiet", "-", *self._new_commits)

    def branch(self, name: str) -> list[str]:
        """Put the copy's commits on new branches in the original: `name` for its HEAD's. Returns the branches."""
        return self._name(name, self._fetch())

    def commit(self, branch: str, message: str) -> str:
        """Put the copy's commits on a new `branch` of the original, then its other changes as one more commit.

        Returns a warning if git ignores any changed files, which are then not on it.
        """
        if self._origin.commit is None:
            raise WorktreeError(f"{self.source} is no git repository, so it can have no branch.")
        self._in_original("check-ref-format", "--branch", branch)
        ignored, tips = self._sort()[1], self._fetch()
        head = tips.get("HEAD", self.base)
        start = self._origin.merged or head  # what the changes are measured from
        tree = self._baseline.record(start or "--empty", self.changed_files().keys() - ignored, self.root)
        if not head or head != start or self._baseline.entries(head, tree):
            wanted = f"{tree}\n^{start}^{{tree}}\n" if start else f"{tree}\n"
            pack = self._baseline.run("pack-objects", "--revs", "--stdout", "--local", input=wanted.encode())
            self._in_original("unpack-objects", "-q", input=pack)
            head = self._commit_tree(tree, dict.fromkeys(filter(None, (head, start))), message)
        self._name(branch, tips | {"HEAD": head})
        return f"Git ignores {listed([*map(shown, sorted(ignored))])}, so the branch lacks that." if ignored else ""

    def mixed_files(self, branch: str) -> str:
        """A list of the files that began with uncommitted work, which the commits on `branch` have taken along."""
        if not (base := self.base):
            return ""
        touched = names_of(self._in_original(*LOG_NAMES, "-c", f"{base}..refs/heads/{branch}", "--"))
        return listed([*map(shown, sorted(self._baseline.entries(base, self._origin.tree).keys() & touched))])

    @contextmanager
    def filling(self) -> Iterator[None]:
        """A block that prepares the copy, which is deleted if that fails."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise WorktreeError(f"{self.source} cannot be copied: {error}") from None
            raise

    def _commit_tree(self, tree: str, parents: Collection[str], message: str) -> str:
        """Make a commit in the original, signed if `git commit` would sign it."""
        words = ["commit-tree", tree, *(word for parent in parents for word in ("-p", parent))]
        if self._in_original("config", "--type=bool", "--default=false", "commit.gpgsign").strip() == b"true":
            # A command may have written the repository's config, so that cannot name the program.
            users = (f"{key}={value}" for scope, key, value in self._settings() if scope in ("system", "global"))
            signers = (*SIGNERS, *filter(re.compile(r"gpg\.(\w+\.)?(program|defaultkeycommand)=").match, users))
            words = [*(word for signer in signers for word in ("-c", signer)), *words, "--gpg-sign"]
        return self._in_original(*words, input=f"{message}\n".encode()).decode().strip()

    def _settings(self) -> Iterator[tuple[str, str, str]]:
        """The scope, key and value of each of the original's git settings."""
        listing = names_of(self._in_original("config", "-z", "--list", "--show-scope"))
        for scope, entry in zip(listing[::2], listing[1::2], strict=True):
            key, has_value, value = entry.partition("\n")
            yield scope, key, value if has_value else "true"

    def _fetch(self) -> dict[str, str]:
        """Give the original the copy's commits. Returns its HEAD's, and those of the branches that are elsewhere."""
        if not self.commits():
            return {}
        (file := self.private / "commits.bundle").write_bytes(self.bundle())
        words = os.fsdecode(self._in_original("bundle", "unbundle", str(file))).split()
        tips = dict(zip(words[1::2], words[::2], strict=True))
        return {ref: id for ref, id in tips.items() if ref == "HEAD" or id != tips.get("HEAD")}

    def _name(self, name: str, tips: dict[str, str]) -> list[str]:
        branches = {name if ref == "HEAD" else f"{name}-{ref.removeprefix('refs/heads/')}": tips[ref] for ref in tips}
        for branch, id in branches.items():
            self._in_original("branch", "--force", branch, id)
        return sorted(branches)

    def _fill(self) -> None:
        self._baseline.create()
        if (self.source / ".git").exists():
            self._clone()
        self.cwd.mkdir(parents=True, exist_ok=True)
        copied = self._origin.copied = self._originals()
        for name in copied:
            self._cancel.check()
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                shutil.copy2(self.source / name, self.root / name, follow_symlinks=False)
        self._origin.tree = self._baseline.add(_files(self.root, copied), self.root)

    def _originals(self) -> set[str]:
        """The original's files as they are now, less the untracked secrets, even if git does not ignore those."""
        tracked = [] if self._origin.commit is None else names_of(self._in_original("ls-files", "-z"))
        sizes = _files(self.source, known := self._origin.copied.union(tracked))
        if sum(sizes.values()) > MAX_BYTES:
            raise WorktreeError(f"{self.source} holds over 10 GiB that git does not ignore: too much to copy.")
        return {name for name in sizes if name in known or not is_dotenv(os.path.basename(name))}

    def _clone(self) -> None:
        """Give the copy the original's history and branches, and the settings by which it commits."""
        self._in_original("clone", "--shared", "--no-checkout", "--template=", "-o", REMOTE, ".", str(self.root))
        self._in_clone("config", "--remove-section", f"remote.{REMOTE}")
        form = "--format=update %(refname) %(objectname)"
        refs = self._in_original("for-each-ref", form, "refs/heads", "refs/remotes")
        self._in_clone("update-ref", "--no-deref", "--stdin", input=refs)
        self._in_clone("reset", "--quiet", "--no-refresh")
        self._origin.commit = self._in_clone("rev-list", "--ignore-missing", "-1", "HEAD", "--").decode().strip()
        for scope, key, value in self._settings():
            if scope != "command" and re.fullmatch(COMMIT_SETTINGS, key):
                self._in_clone("config", "--", key, value)
        with suppress(FileNotFoundError):  # so that the baseline stores only what the repository lacks
            shutil.copy(self.root / ".git/objects/info/alternates", self._baseline.folder / "objects/info")

    @cached_property
    def _baseline(self) -> Baseline:
        return Baseline(self.private, self.source, self.root)

    @property
    def _is_clone(self) -> bool:
        return self._origin.commit is not None and (self.root / ".git/HEAD").exists()

    @property
    def _new_commits(self) -> list[str]:
        return ["--ignore-missing", "HEAD", "--branches", "--not", "--remotes", *filter(None, [self._origin.commit])]

    def _bring(self, entries: Collection[Path]) -> None:
        origin, tops = self._origin, {str(entry.relative_to(self.source)) for entry in entries}
        for entry in entries:
            for _ in ignored.bring(entry, self.source, self.root, origin.copied, sandboxed=origin.sandboxed):
                self._cancel.check()

        def is_brought(name: str) -> bool:
            return not tops.isdisjoint((name, *folders_above(name)))

        origin.extras = {name: stamp for name, stamp in origin.extras.items() if not is_brought(name)}
        origin.extras |= {name: stamp for name, stamp in self._extras().items() if is_brought(name)}

    def _extras(self) -> ignored.Stamps:
        own = self._origin.copied.union(() if self._origin.commit is None else [".git"])
        return {name: stamp for name, stamp in ignored.stamps_below(self.root).items() if name not in own}

    def _sort(self) -> tuple[set[str], set[str], list[str]]:
        """The project's files, the ignored ones whose changes come back with them, and the entries that stay."""
        origin, extras, files = self._origin, self._extras(), _files(self.root, self._origin.copied).keys()
        changed = {name for name, _ in extras.items() ^ origin.extras.items()}
        new = {name for name in changed & files if not (name in origin.extras and os.path.lexists(self.source / name))}
        project = (files & origin.copied) | new
        folders, by_entry = folders_of(project), defaultdict(set)
        for name in changed - new:
            by_entry[min({name, *folders_above(name)} - folders, key=len, default=name)].add(name)
        places = self.source, self.root, origin.time_ns
        left = [entry for entry, names in by_entry.items() if not ignored.can_return(entry, names, *places)]
        return project, set().union(*(by_entry[entry] for entry in by_entry.keys() - left)), sorted(left)

    def _recorded(self) -> tuple[str, str]:
        """The trees of what the copy began with, and of what it holds now."""
        project, returning, _ = self._sort()
        start = self._baseline.record(self._origin.tree, returning, self.source)
        return start, self._baseline.record(start, project | returning | self._baseline.files(start), self.root)

    def _trees(self) -> tuple[str, str]:
        """The two sides of its changes. The loss of the user's dropped work is no change."""
        start, end = self._recorded()
        return self._baseline.replaced(start, dropped) if (dropped := self._dropped_work(start, end)) else start, end

    def _dropped_work(self, start: str, end: str) -> dict[str, Entry]:
        """The files whose uncommitted work went with a stash or a dropped commit, each as it was committed."""
        baseline, base = self._baseline, self._origin.commit
        if not (base and self._is_clone and (touched := self._in_dropped_commits(base))):
            return {}
        touched -= set(self._origin.conflicts)  # there the agent has since seen the work, and chosen
        merge = baseline.merge(base, start, end, ())  # it adds nothing where the work is still there
        lost = touched.intersection(baseline.entries(end, merge.result)).difference(merge.conflicts)
        # Where the agent's edit touches the user's, it was made on the version that it is nearer to.
        from_base, from_start = baseline.distances(base, end), baseline.distances(start, end)
        lost |= {name for name in touched.intersection(merge.conflicts) if not 0 < from_start[name] <= from_base[name]}
        return {name: old for name, (old, _) in baseline.entries(base, start).items() if name in lost}

    def _in_dropped_commits(self, base: str) -> set[str]:
        """The files of stashes, and of the commits that HEAD has left other than by an amend, which keeps the files."""
        unreachable = "--ignore-missing", "--reflog", "--not", "HEAD", "--remotes", base, "--"
        if not (commits := set(self._in_clone("rev-list", *unreachable).split())):
            return set()
        moves = self._in_clone("log", "-g", "--no-show-signature", "--ignore-missing", "--format=%gs %H", "HEAD", "--")
        commits -= {old.split()[-1] for new, old in pairwise(moves.splitlines()) if new.startswith(b"commit (amend)")}
        listing = b"".join(commit + b"\n" for commit in commits)  # a stash is a merge, and so needs `-m`
        return set(names_of(listing and self._in_clone(*LOG_NAMES, "-m", "--no-walk", "--stdin", input=listing)))

    def _merge(self, *, whole: bool = False) -> Merge:
        """The three-way merge of the files that the copy changed, or of the `whole` original."""
        baseline, (start, copy) = self._baseline, self._trees()
        changed = baseline.entries(start, copy)
        made = {name for name, (_, (mode, _)) in changed.items() if mode != ABSENT}
        folders, names = folders_of(made), self._originals()
        in_the_way = {name for name in names if name in folders or not made.isdisjoint(folders_above(name))}
        names = (names | self._origin.copied if whole else in_the_way).union(changed)
        return baseline.merge(start, baseline.record(start, names, self.source), copy, in_the_way)

    def _conflict(self, names: list[str]) -> str:
        return f"The changes conflict with newer ones in {self.source}, in {listed([*map(shown, names)])}."

    def _in_clone(self, *words: str, input: bytes = b"") -> bytes:
        return self._baseline.git(self.root, "--git-dir=.git", *words, input=input)

    def _in_original(self, *words: str, input: bytes = b"") -> bytes:
        return self._baseline.git(self.source, *words, input=input)


def _files(root: Path, also: Collection[str]) -> dict[str, int]:
    """The size of each file and link below `root` that git does not ignore, and of those in `also` that exist."""
    rules = {"read_ignore_files": False, "read_parents_ignores": False, "require_git": False}
    sizes = {}
    for path in walk(root, lambda path: path != root and _is_foreign(path), **rules):
        if is_leaf(path):
            sizes[str(path.relative_to(root))] = path.lstat().st_size
        if len(sizes) > MAX_FILES:
            raise WorktreeError(f"{root} holds over {MAX_FILES:,} files that git does not ignore: too many to copy.")
    for name in set(also) - sizes.keys():
        if is_file(path := root / name):
            sizes[name] = path.lstat().st_size
    return sizes


def _is_foreign(path: Path) -> bool:
    """Whether it is no part of the work, even if git does not ignore it. Only root reads a container's data."""
    closed = not os.access(path, os.R_OK | os.X_OK) and os.path.isdir(path) and not path.is_symlink()
    return closed or path.name in (".git", "node_modules") or ignored.is_environment(path)
