"""Runs a saved thread's replies again, with no model, and finds the tool results that differ."""

import difflib
import os
import re
import shutil
from collections import deque
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from treadle.api.agent import Agent, StrPath
from treadle.automation.running import Show, warning_once
from treadle.base.config.folders import Folders, private_folder, workspace_of
from treadle.base.config.settings import profiles
from treadle.base.git import run_git
from treadle.base.scratch import Scratch
from treadle.base.secrets import is_secret_path
from treadle.integrations.subagents import SubAgents
from treadle.journal.transcript import ToolUse, Transcript, TranscriptEntry
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError, TreadleError
from treadle.kernel.events import Event, TextDelta, ToolFinished, Warned, unwrapped
from treadle.kernel.messages import ToolResult
from treadle.kernel.provider import Chunk, ReplyEnd, Request
from treadle.runtime.feature import Feature
from treadle.runtime.tool import Call, Proceed
from treadle.runtime.undo.checkpoints import Checkpoints
from treadle.workspace.finder import walk
from treadle.workspace.worktree import Worktree

MODEL = "replay/recording"
INIT = ("--git-dir=.git", "--work-tree=.", "init", "--template=")
ALWAYS_DIFFERENT = (r"\b\d+\.\d+ ?m?s\b", r'resume="\w+"', r"\S*/output-\w+\.txt")
"""Durations, a sub-agent's id, and the temporary file that holds a long output."""


class Difference(Struct, frozen=True):
    """A call whose result in the replay is not the recorded one."""

    step: int
    call: str
    recorded: str
    replayed: str

    def describe(self) -> str:
        old, new = self.recorded.splitlines(), self.replayed.splitlines()
        lines = difflib.unified_diff(old, new, "recorded", "replayed", lineterm="")
        return "\n".join((f"Step {self.step}: {self.call}", *lines))


class Replayed(Struct, frozen=True):
    """What a replay found."""

    compared: int
    differences: tuple[Difference, ...]
    skipped: int = 0
    """Calls that were denied, cancelled, garbled or cut short the first time, and so are not run now."""
    missing: tuple[str, ...] = ()
    """Starting files of which there is no copy."""

    def describe(self) -> str:
        lines = [f"{difference.describe()}\n" for difference in self.differences]
        lines += [f"No copy of {path}." for path in self.missing[:20]]
        skipped = f" {self.skipped} that were denied, cancelled or garbled were not run." if self.skipped else ""
        return "\n".join([*lines, f"{len(self.differences)} of {self.compared} tool results differ.{skipped}"])


class SavedFrom(Struct, frozen=True):
    """The `origin.json` of a saved folder: where its thread ran."""

    workspace: str
    version: int = 1


class ReplayWorkspace:
    """A copy in `scratch` of a thread's starting files: those given, those saved with it, or its checkpoints."""

    def __init__(self, saved: Path, scratch: Path, files: StrPath | None, home: StrPath | None = None) -> None:
        self.transcript = transcript = Transcript(saved)
        self.transcripts = [transcript, *transcript.sub_agents()]
        self.workspace = _workspace(saved, transcript)
        self.root = root = scratch / (self.workspace.name or "root")
        self.cwd = root / transcript.cwd.relative_to(self.workspace)
        self.missing: tuple[str, ...] = ()
        if files or (saved / "files").is_dir():
            if not (source := Path(files or saved / "files")).is_dir():
                raise ConfigError(f"{source} is not a folder.")
            shutil.copytree(source, root, symlinks=True, ignore=shutil.ignore_patterns(".git"))
        elif os.path.isdir(folder := transcript.cwd):
            with Agent(folder, home=home) as agent, agent.resume(transcript.id) as thread:
                self.missing = tuple(caveat.path for caveat in thread.feature(Checkpoints).restore_start(root))
        else:
            raise ConfigError(f"The thread's folder {folder} is gone. Name its starting files with --files DIR.")
        self.cwd.mkdir(parents=True, exist_ok=True)
        if ((source := Path(files or self.workspace)) / ".git").exists() and not (saved / "files").is_dir():
            with Worktree(source.resolve(), Folders.find(home)) as clone:  # for a repository with the same history
                shutil.move(clone.root / ".git", root / ".git")
        elif self.cwd != root:  # only a repository makes a folder above the working one the workspace
            run_git(*INIT, cwd=root, writable=[root]).check_returncode()

    def moved(self, text: str) -> str:
        """The text with the workspace's paths pointing into the copy."""
        return re.sub(rf"(?<![\w.]){re.escape(str(self.workspace))}(?![\w.-])", lambda _: str(self.root), text)


def replay(
    saved: StrPath,
    *,
    files: StrPath | None = None,
    ignore: Sequence[str] = (),
    on_warning: Show | None = None,
    **options: Any,
) -> Replayed:
    """Replay a journal or a saved folder. `files` takes the place of its starting files. `options` go to `Agent`.

    Nobody is asked anything, so what the user approved the first time is now denied, unless `options` allow it.
    Warnings go to `on_warning`, or else to the logger.
    """
    ignore = [ignore] if isinstance(ignore, str) else ignore
    try:
        patterns = [re.compile(pattern) for pattern in (*ALWAYS_DIFFERENT, *ignore)]
    except re.error as error:
        raise ConfigError(f"`{error.pattern!s}` is not a regular expression: {error}.") from None
    with Scratch(Folders.find(options.get("home"))) as scratch:
        copy = ReplayWorkspace(Path(saved), scratch.readable, files, options.get("home"))
        results = _run_again(copy, warning_once(on_warning), options | {"threads_home": scratch.private})

    def comparable(result: ToolResult | ToolFinished | None) -> str:
        text = f"{result.status}\n{result.output}" if result else "It was not run."
        text = text.replace(str(copy.root), str(copy.workspace))
        for pattern in patterns:
            text = pattern.sub("…", text)
        return text

    steps = [numbered for transcript in copy.transcripts for numbered in enumerate(_replies(transcript), 1)]
    uses = [(step, use) for step, reply in steps for use in reply.uses]
    pairs = [
        Difference(step, use.title, comparable(use.result), comparable(results.get(use.call.id)))
        for step, use in uses
        if _repeatable(use)
    ]
    differences = tuple(pair for pair in pairs if pair.recorded != pair.replayed)
    return Replayed(len(pairs), differences, len(uses) - len(pairs), copy.missing)


def save_replay(journal: StrPath, folder: StrPath, files: StrPath | None = None) -> None:
    """Keep a thread with its starting files, so that it replays anywhere. Secret and ignored files are left out."""
    if (folder := Path(folder)).exists() and any(folder.iterdir()):
        raise ConfigError(f"{folder} is not empty.")
    with Scratch(Folders.find()) as scratch:
        copy = ReplayWorkspace(Path(journal), scratch.readable, files)
        private_folder(folder / "files")
        for path in walk(copy.root, require_git=False, read_parents_ignores=False):
            name = path.relative_to(copy.root)
            if ".git" not in name.parts and (path.is_symlink() or path.is_file()) and not is_secret_path(name):
                private_folder((folder / "files" / name).parent)
                shutil.copy2(path, folder / "files" / name, follow_symlinks=False)
    shutil.copy(copy.transcript.journal, folder / "journal.jsonl")
    for transcript in copy.transcript.sub_agents():
        shutil.copy(transcript.journal, private_folder(folder / "agents"))
    (folder / "origin.json").write_bytes(msgspec.json.encode(SavedFrom(str(copy.workspace))) + b"\n")


def _run_again(copy: ReplayWorkspace, warn: Show, options: dict[str, Any]) -> dict[str, ToolFinished]:
    recording, results = _Recording(copy), {}

    def collect(event: Event) -> None:
        if isinstance(event := unwrapped(event), ToolFinished):
            results[event.id] = event
        elif isinstance(event, Warned):
            warn(event)

    fixed: dict[str, Any] = {"model": MODEL, "custom_providers": {"replay": recording}, "checkpoints": False}
    fixed |= {"face": "replay", "features": [*options.get("features", ()), _AsRecorded]}
    fixed |= {"providers": {"replay": {"models": {"recording": {"context_window": 1 << 30}}}}}
    with Agent(copy.cwd, **options | fixed) as agent:
        profile = copy.transcript.profile if copy.transcript.profile in profiles(agent.settings) else None
        thread = agent.thread(profile=agent.settings.profile or profile)
        thread.listen(collect)
        replies = recording.replies_left[thread.id] = deque(_replies(copy.transcript))
        while left := len(replies):
            result = thread.send("Go on.").wait()
            if len(replies) == left:
                raise TreadleError(f"The replay could not go on. {result.error}")
    return results


class _Recording:
    """The provider of saved replies. A sub-agent gets those of the saved one that had the same first prompt."""

    def __init__(self, copy: ReplayWorkspace) -> None:
        self.replies_left: dict[str, deque[TranscriptEntry]] = {}
        self.uses = {use.call.id: use for transcript in copy.transcripts for use in transcript.uses}
        self._copy, self._waiting = copy, copy.transcripts[1:]

    def stream(self, request: Request, cancel: CancelToken) -> Generator[Chunk, None, None]:
        replies = self._replies_for(request) if request.purpose == "step" else None
        reply = replies.popleft() if replies else TranscriptEntry("model", 0, "The recording ends here.")
        yield TextDelta(reply.text or "…")
        for use in reply.uses:
            yield replace(use.call, arguments=self._copy.moved(use.call.arguments), native=None)
        yield ReplyEnd()

    def _replies_for(self, request: Request) -> deque[TranscriptEntry]:
        if request.cache_key not in self.replies_left:
            said = {message.text for message in request.messages}
            transcript = next((each for each in self._waiting if self._first_prompt(each) in said), None)
            self._waiting = [other for other in self._waiting if other is not transcript]
            self.replies_left[request.cache_key] = deque(_replies(transcript) if transcript else ())
        return self.replies_left[request.cache_key]

    def _first_prompt(self, transcript: Transcript) -> str:
        return self._copy.moved(next((entry.text for entry in transcript.entries if entry.speaker == "user"), ""))


class _AsRecorded(Feature):
    """Keeps every request from a real model, and does not run now what did not run then."""

    def before_request(self, request: Request, cancel: CancelToken) -> Request:
        return replace(request, model=self.thread.models.resolve(MODEL))

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        recording = self.thread.agent.custom_providers["replay"]
        assert isinstance(recording, _Recording)
        if (use := recording.uses.get(call.id)) and not _repeatable(use):
            return call.result("Not run in the replay.", "cancelled")
        if call.tool == self.thread.feature(SubAgents).agent:
            call.arguments = {name: value for name, value in call.arguments.items() if name != "model"}
        return proceed(call)


def _replies(transcript: Transcript) -> list[TranscriptEntry]:
    return [entry for entry in transcript.entries if entry.speaker == "model" and not entry.undone]


def _repeatable(use: ToolUse) -> bool:
    """Whether the call ran, and can run again. A journal does not keep arguments that were no JSON object."""
    return use.result is not None and use.status in ("success", "error") and not use.result.malformed


def _workspace(saved: Path, transcript: Transcript) -> Path:
    if not (origin := saved / "origin.json").exists():
        return workspace_of(transcript.cwd)
    try:
        workspace = Path(msgspec.json.decode(origin.read_text("utf-8-sig"), type=SavedFrom).workspace)
    except msgspec.DecodeError as error:
        raise ConfigError(f"{origin}: {error}") from None
    return workspace if transcript.cwd.is_relative_to(workspace) else transcript.cwd
