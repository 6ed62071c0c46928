"""Runs a saved thread's replies again, with no model, and finds the tool results that differ."""

import difflib
import re
from collections import deque
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from treadle.api.agent import Agent, StrPath
from treadle.automation.replay_workspace import ReplayWorkspace, set_stage
from treadle.base.config.folders import Folders
from treadle.base.config.profiles import profiles
from treadle.base.scratch import Scratch
from treadle.journal.transcript import ToolUse, Transcript, TranscriptEntry
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError, TreadleError
from treadle.kernel.events import Event, SubAgentEvent, TextDelta, ToolFinished
from treadle.kernel.hooks import Proceed
from treadle.kernel.messages import ToolResult
from treadle.kernel.provider import Chunk, Model, ReplyEnd, Request
from treadle.kernel.step import BROKEN_JSON
from treadle.kernel.tool import Call
from treadle.runtime.thread import Feature

MODEL = "replay/recording"
ALWAYS_DIFFERENT = (r"\b\d+\.\d+ ?m?s\b", r'resume="\w+"', r"\S*/output-\w+\.txt")
"""Durations, a sub-agent's id, and the temporary file that holds a long output."""
_GARBLED = BROKEN_JSON.partition("{")[0]


class Difference(Struct, frozen=True):
    step: int
    call: str
    recorded: str
    replayed: str

    def describe(self) -> str:
        lines = difflib.unified_diff(
            self.recorded.splitlines(), self.replayed.splitlines(), "recorded", "replayed", lineterm=""
        )
        return "\n".join((f"Step {self.step}: {self.call}", *lines))


class Replayed(Struct, frozen=True):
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


def replay(saved: StrPath, *, files: StrPath | None = None, ignore: Sequence[str] = (), **options: Any) -> Replayed:
    """`saved` is a journal or a saved folder. `files` takes the place of its starting files. `options` go to `Agent`.

    Nobody is asked anything, so what the user approved the first time is now denied, unless `options` allow it.
    """
    ignore = [ignore] if isinstance(ignore, str) else ignore
    try:
        patterns = [re.compile(pattern) for pattern in (*ALWAYS_DIFFERENT, *ignore)]
    except re.error as error:
        raise ConfigError(f"`{error.pattern!s}` is not a regular expression: {error}.") from None
    with Scratch(Folders.find(options.get("home"))) as scratch:
        stage = set_stage(Path(saved), scratch.readable, Path(files) if files else None, options.get("home"))
        transcripts = [stage.transcript, *stage.transcript.sub_agents()]
        results = _run_again(stage, transcripts, options | {"threads_home": scratch.private})

    def comparable(result: ToolResult | ToolFinished | None) -> str:
        text = f"{result.status}\n{result.output}" if result else "It was not run."
        text = text.replace(str(stage.root), str(stage.workspace))
        for pattern in patterns:
            text = pattern.sub("…", text)
        return text

    uses = [
        (step, use)
        for transcript in transcripts
        for step, reply in enumerate(_replies(transcript), 1)
        for use in reply.uses
    ]
    pairs = [
        Difference(step, use.title, comparable(use.result), comparable(results.get(use.call.id)))
        for step, use in uses
        if _repeatable(use)
    ]
    differences = tuple(pair for pair in pairs if pair.recorded != pair.replayed)
    return Replayed(len(pairs), differences, len(uses) - len(pairs), stage.missing)


def _run_again(
    stage: ReplayWorkspace, transcripts: list[Transcript], options: dict[str, Any]
) -> dict[str, ToolFinished]:
    recording, results = _Recording(stage, transcripts), {}

    def collect(event: Event) -> None:
        if isinstance(event, SubAgentEvent):
            collect(event.event)
        elif isinstance(event, ToolFinished):
            results[event.id] = event

    fixed: dict[str, Any] = {"model": MODEL, "custom_providers": {"replay": recording}, "checkpoints": False}
    fixed |= {"face": "replay", "features": [*options.get("features", ()), _AsRecorded]}
    fixed |= {"providers": {"replay": {"models": {"recording": {"context_window": 1 << 30}}}}}
    with Agent(stage.cwd, **options | fixed) as agent:
        profile = stage.transcript.profile if stage.transcript.profile in profiles(agent.settings) else None
        thread = agent.thread(profile=agent.settings.profile or profile)
        thread.listen(collect)
        replies = recording.replies_left[thread.id] = deque(_replies(stage.transcript))
        while left := len(replies):
            result = thread.run("Go on.")
            if len(replies) == left:
                raise TreadleError(f"The replay could not go on. {result.error}")
    return results


class _Recording:
    """The provider. A sub-agent gets the replies of the saved one that had the same first prompt."""

    def __init__(self, stage: ReplayWorkspace, transcripts: list[Transcript]) -> None:
        self.replies_left: dict[str, deque[TranscriptEntry]] = {}
        self.uses = {use.call.id: use for transcript in transcripts for use in transcript.uses}
        self._stage, self._waiting = stage, transcripts[1:]

    def stream(self, request: Request, cancel: CancelToken) -> Generator[Chunk, None, None]:
        replies = self._replies_for(request) if request.purpose == "step" else None
        reply = replies.popleft() if replies else TranscriptEntry("model", 0, "The recording ends here.")
        yield TextDelta(reply.text or "…")
        for use in reply.uses:
            yield replace(use.call, arguments=self._stage.moved(use.call.arguments), native=None)
        yield ReplyEnd()

    def _replies_for(self, request: Request) -> deque[TranscriptEntry]:
        if request.cache_key not in self.replies_left:
            said = {message.text for message in request.messages}
            transcript = next((s for s in self._waiting if self._stage.moved(_first_prompt(s)) in said), None)
            self._waiting = [other for other in self._waiting if other is not transcript]
            self.replies_left[request.cache_key] = deque(_replies(transcript) if transcript else ())
        return self.replies_left[request.cache_key]


class _AsRecorded(Feature):
    """Keeps every request from a real model, and does not run now what did not run then."""

    @property
    def _model(self) -> Model:
        return self.scope.agent.models.resolve(MODEL)

    def before_request(self, request: Request, cancel: CancelToken) -> Request:
        return replace(request, model=self._model)

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        recording = self._model.provider
        assert isinstance(recording, _Recording)
        if (use := recording.uses.get(call.id)) and not _repeatable(use):
            return call.result("Not run in the replay.", "cancelled")
        if call.tool.name == "agent":
            call.arguments = {name: value for name, value in call.arguments.items() if name != "model"}
        return proceed(call)


def _replies(transcript: Transcript) -> list[TranscriptEntry]:
    return [entry for entry in transcript.entries if entry.speaker == "model" and not entry.undone]


def _first_prompt(transcript: Transcript) -> str:
    return next((entry.text for entry in transcript.entries if entry.speaker == "user"), "")


def _repeatable(use: ToolUse) -> bool:
    """A journal does not keep arguments that were no JSON object, so such a call cannot be made again."""
    return use.result is not None and use.status in ("success", "error") and not use.result.output.startswith(_GARBLED)
