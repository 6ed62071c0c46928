"""Runs a review as a turn. The reviewer starts with a clean context, and only its findings enter the history."""

from functools import partial
from typing import Annotated, ClassVar, Literal, get_args

from msgspec import Meta, Struct
from msgspec.structs import replace

from treadle.api.thread import Thread
from treadle.base.config.settings import Profile
from treadle.base.secrets import is_secret_path
from treadle.integrations.subagents import SubAgents
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError, TreadleError, TurnStopped
from treadle.kernel.events import TextDelta
from treadle.kernel.messages import Message, Stop, Text, new_id
from treadle.kernel.turn import Turn
from treadle.limits.output import OutputShape
from treadle.runtime.sandbox import ThreadSandbox
from treadle.runtime.thread import ThreadContext

Severity = Literal["critical", "high", "medium", "low"]

DIFF = ("diff", "--no-ext-diff", "--no-textconv", "--no-color", "--no-relative", "--find-renames")
MAX_NAMED_FILES = 500
MAX_OUTPUT_BYTES = 8 << 20
MAX_GIT_SECONDS = 120

PROFILE = Profile(
    "Find faults in a change",
    tools=("shell", "job", "read", "grep", "glob", "recall"),
    listed=("shell", "read", "grep", "glob"),
    read_only=True,
    prompt="""\
You are reviewing a change, and can alter nothing. Report faults that the change introduces and that its author would \
want to fix: wrong results, crashes, lost data, security holes, races, broken callers. Read the surrounding code to \
confirm each one. Leave out matters of taste, guesses, and faults that were there before. No findings is a good answer \
for a sound change.""",
)


class Finding(Struct, frozen=True):
    """One fault, and where it is."""

    SEVERITIES: ClassVar[tuple[Severity, ...]] = get_args(Severity)

    path: Annotated[str, Meta(description="Relative to the repository's root")]
    line: Annotated[int, Meta(ge=1, description="In the new version of the file")]
    severity: Severity
    title: str
    detail: Annotated[str, Meta(description="When it goes wrong, and how to fix it")]


class Review(Struct, frozen=True):
    """The findings, and one or two sentences on the change as a whole."""

    findings: tuple[Finding, ...]
    summary: str

    @property
    def text(self) -> str:
        findings = (
            f"{number}. {f.path}:{f.line} [{f.severity}] {f.title}\n   " + f.detail.strip().replace("\n", "\n   ")
            for number, f in enumerate(self.findings, 1)
        )
        return "\n\n".join(filter(None, (*findings, "" if self.findings else "No findings.", self.summary)))


class ReviewTarget:
    """The changes under review, as git in the reviewer's sandbox sees them."""

    def __init__(self, thread: ThreadContext, target: str, cancel: CancelToken) -> None:
        self._thread, self._cancel = thread, cancel
        if not (thread.workspace / ".git").exists():
            raise ConfigError(f"A review needs a git repository, and {thread.cwd} is not in one.")
        self.title, self._revisions = self._meaning(target)
        self._changed = self._names(*DIFF, "--no-renames", "--name-only", "-z", *self._revisions, "--")
        new = self._names("ls-files", "--others", "--exclude-standard", "-z") if len(self._revisions) == 1 else []
        self._new = [name for name in new if not is_secret_path(name)]
        self.files = [name for name in self._changed if not is_secret_path(name)] + self._new

    def text(self) -> str:
        """All that the reviewer is shown of them."""
        thread, revisions, changed = self._thread, self._revisions, self._changed
        secret = [f":(exclude,literal){name}" for name in changed if is_secret_path(name)]
        diff, command = thread.redact(self._git(*DIFF, *revisions, "--", ".", *secret)), " ".join(revisions)
        parts = [f"The repository's root is {thread.workspace}. The change is `git diff {command}`."]
        if len(revisions) == 2 and revisions[1] != self._commit("HEAD", "unborn"):
            parts.append(f"The files on disk are another version. Read them with `git show {revisions[1]}:PATH`.")
        if self._new:
            parts.append(f"These new files are part of it and not in the diff, so read them:\n{_listed(self._new)}")
        if len(diff) > (room := thread.model.window):  # a character is about a quarter of a token
            rest = f"Get the rest with `git diff {command} -- PATH`."
            parts.append(f"The diff is cut short. {rest} Its files:\n{_listed(changed)}")
        return "\n\n".join((*parts, diff[:room]))

    def located(self, path: str) -> str:
        """A path as the reviewer wrote it, relative to the repository's root."""
        path = path.removeprefix(f"{self._thread.workspace}/").removeprefix("./")
        return path[2:] if path not in self.files and path[:2] in ("a/", "b/") and path[2:] in self.files else path

    def _meaning(self, target: str) -> tuple[str, tuple[str, ...]]:
        """The target in words, and what to compare: two revisions, or one with the files on disk."""
        git, empty = self._git, self._git("hash-object", "-t", "tree", "/dev/null").strip()
        if not target:
            return "the uncommitted work", (self._commit("HEAD", empty),)
        if ".." in target:
            base, tip = (self._commit(name or "HEAD") for name in target.replace("...", "..").split("..", 1))
            return f"the changes in {target}", (git("merge-base", base, tip).strip(), tip)
        commit, ref = self._commit(target), git("rev-parse", "--verify", "--symbolic-full-name", target)
        if not ref.startswith(("refs/heads/", "refs/remotes/")):
            return f"the commit {target}", (self._commit(f"{commit}^", empty), commit)
        if commit == (head := self._commit("HEAD")) and target.startswith(("HEAD", "@")):
            return "the latest commit", (self._commit("HEAD^", empty), head)
        if (fork := git("merge-base", commit, head).strip()) == head != commit:
            return f"what the branch {target} adds", (fork, commit)
        return f"this branch's changes against {target}", (fork,)

    def _commit(self, name: str, default: str = "") -> str:
        found = self._git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}", may_fail=True)
        if not (commit := found.strip() or default):
            raise ConfigError(f"There is no commit or branch `{name}` to review.")
        return commit

    def _names(self, *words: str) -> list[str]:
        return [name for name in self._git(*words).split("\0") if name]

    def _git(self, *words: str, may_fail: bool = False) -> str:
        argv, thread = ["git", "--no-optional-locks", *words], self._thread
        process = thread.feature(ThreadSandbox).open().spawn(argv, cwd=thread.workspace, stderr=True)
        done = process.finish(self._cancel, MAX_GIT_SECONDS, limit=MAX_OUTPUT_BYTES)
        if done.code != 0 and not may_fail:
            problem = done.errors.decode(errors="replace").strip() or "It failed, or took too long."
            raise TreadleError(f"git {words[0]}: {problem}")
        return done.text


def _listed(names: list[str]) -> str:
    more = len(names) - MAX_NAMED_FILES
    return "\n".join(names[:MAX_NAMED_FILES]) + (f"\nand {more} more" if more > 0 else "")


def review(thread: Thread, target: str = "", focus: str = "") -> Turn[Review]:
    """Queue a review, and return its turn at once, as `Thread.send` does. The result's `value` is a `Review`.

    `target` is empty for uncommitted work, or names a commit, a range `A..B`, or a branch to compare this one with.
    """
    agents = thread.feature(SubAgents)
    engine = agents.thread.engine
    agents.thread.announce()
    return engine.submit(Turn(engine, kind="review", work=partial(_work, agents, target, focus)))


def _work(agents: SubAgents, target: str, focus: str, turn: Turn) -> Stop:
    thread = agents.thread
    turn.engine.show("thinking")
    profiles = {"review": PROFILE} | thread.settings.profiles
    with agents.open(None, thread.cwd, profile="review", profiles=profiles) as reviewer:
        changes = ReviewTarget(reviewer, target.strip(), turn.cancel)
        topic = f"{changes.title}. {focus}".strip()
        turn.value = Review((), f"There is nothing to review in {changes.title}.")
        if changes.files:
            task = f"Review {topic}\n\n{changes.text()}"
            result = agents.supervise(reviewer, turn, turn.id, task, OutputShape(Review))
            turn.cancel.check()
            if not isinstance(result.value, Review):
                stop: Stop = "error" if result.stop == "end_turn" else result.stop
                raise TurnStopped(f"The review did not finish. {result.error}".strip(), stop)
            located = (replace(f, path=changes.located(f.path)) for f in result.value.findings)
            ordered = sorted(located, key=lambda f: (f.SEVERITIES.index(f.severity), f.path, f.line))
            turn.value = replace(result.value, findings=tuple(ordered))
    turn.text = turn.value.text
    turn.note(f"The user asked for a review of {topic}")
    thread.emit(TextDelta(turn.text))
    turn.engine.add(Message(new_id(), "assistant", (Text(turn.text),)))
    return "end_turn"
