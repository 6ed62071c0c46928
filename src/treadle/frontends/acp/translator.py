"""Turns a thread's events into a session's updates and prompts."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle import ApprovalRequested, Event, Image, QuestionAsked, SubAgentEvent, TextDelta, Thread, TurnFinished
from treadle.events import (
    BaseEvent,
    Compacted,
    Diff,
    MessageAdded,
    MessageRemoved,
    PendingAnswer,
    PlanUpdated,
    Preparing,
    ReasoningDelta,
    Retrying,
    Text,
    TitleChanged,
    ToolFinished,
    ToolStarted,
    ToolUpdated,
    UsageUpdated,
    Warned,
)
from treadle.features import conversation
from treadle.frontends import phrases
from treadle.frontends.acp import schema
from treadle.frontends.acp.client import Client, hunks, label, verbatim
from treadle.frontends.acp.schema import TextBlock
from treadle.frontends.recall import events_of

LIVE_TAIL = 4_000
"""The characters of live output that are sent, since each update replaces a call's content."""


class Said(BaseEvent, frozen=True):
    """Treadle's own answer, as to a command."""

    markdown: str


def up_to_date(events: Sequence[Event]) -> list[Event]:
    """The events without the live output of calls that have ended, and with only the latest usage."""
    ended = {event.id for event in events if isinstance(event, ToolFinished)}
    usage = next((event for event in reversed(events) if isinstance(event, UsageUpdated)), None)
    return [
        event
        for event in events
        if not (isinstance(event, ToolUpdated) and event.id in ended)
        and not (isinstance(event, UsageUpdated) and event is not usage)
    ]


class EventTranslator:
    def __init__(self, client: Client, cwd: Path) -> None:
        self._client, self._cwd = client, cwd
        self._running: dict[str, ToolStarted] = {}
        self._tails: dict[str, str] = {}
        self._stand_ins: dict[str, PendingAnswer[Any]] = {}
        self._streaming = self._preparing = False
        self._after_text = False
        """Whether a new message must begin with a break, since clients join chunks that follow each other."""

    def tell(self, event: Event) -> None:
        update = self._client.update
        self._end_stand_ins()
        match event:
            case TextDelta():
                self._write(event.text, anew=not self._streaming)
                self._streaming = True
            case ReasoningDelta():
                update(schema.ThoughtChunk(TextBlock(event.text)))
            case MessageAdded():
                self._streaming = False
            case MessageRemoved() if self._streaming:
                self._say(f"*{phrases.BROKE_OFF}*")
            case Said():
                self._say(event.markdown)
            case ToolStarted() | ToolUpdated() | ToolFinished() | SubAgentEvent():
                self._follow_call(event)
            case ApprovalRequested() if event.reply.open:
                self._approve(event)
            case QuestionAsked() if event.reply.open:
                self._question(event)
            case PlanUpdated():
                steps = [{"content": step.step, "status": step.status, "priority": "medium"} for step in event.steps]
                update(schema.PlanUpdate(steps))
            case UsageUpdated():
                self._client.usage(event.context_tokens, event.window, event.total.cost)
            case TitleChanged():
                update(schema.TitleUpdate(event.title))
            case Warned():
                self._notice("warning", event.message)
            case Retrying():
                self._notice("warning", f"{event.reason} Trying again in {event.seconds:.0f} s.")
            case Preparing() if not self._preparing:
                self._preparing = True
                self._notice("info", event.message)
            case Compacted():
                self._notice("info", phrases.compacted(event))
            case TurnFinished():
                self._conclude(event)

    def replay(self, thread: Thread) -> None:
        """Show a saved thread again."""
        update, after_prompt = self._client.update, False
        for message in conversation(thread.records()):
            if message.role != "user":
                for event in events_of(thread, [message]):
                    self.tell(event)
                after_prompt = False
            elif message.kind in ("said", "steer"):
                self.settle()
                if after_prompt:  # one that got no answer, to which a client would join this one
                    update(schema.UserChunk(TextBlock("\n\n")))
                for item in message.items:
                    if isinstance(item, Text):
                        update(schema.UserChunk(TextBlock(item.text)))
                    elif isinstance(item, Image):
                        update(schema.UserChunk(schema.ImageBlock(item.data, item.media_type)))
                after_prompt = True
        if thread.state.messages:
            self.tell(TitleChanged(thread.title))
        if plan := thread.plan:
            self.tell(PlanUpdated(plan))

    def settle(self) -> None:
        """Reset, once a prompt has had its whole answer."""
        self._end_stand_ins()
        self._client.withdraw()
        self._after_text = self._streaming = self._preparing = False

    def _conclude(self, result: TurnFinished) -> None:
        for id in self._running.keys() - self._stand_ins.keys():
            self._end_call(id, "failed", None)
        if result.stop != "error" and (problem := result.error or phrases.STOPS.get(result.stop)):
            self._say(problem)

    def _follow_call(self, event: Event, agent: str = "") -> None:
        """Relay a call's event. A sub-agent's appear beside the thread's own, under ids that cannot clash with them."""
        match event:
            case SubAgentEvent():
                self._follow_call(event.event, f"{event.thread_id}/")
            case ToolStarted():
                self._start_call(agent + event.id, event)
            case ToolUpdated() if (id := agent + event.id) in self._running:
                self._tails[id] = tail = (self._tails.get(id, "") + event.text)[-LIVE_TAIL:]
                self._client.update(schema.CallUpdate(id, content=[verbatim(tail)]))
            case ToolFinished() if (id := agent + event.id) in self._running:
                self._client.withdraw()
                self._end_call(id, "completed" if event.status == "success" else "failed", event)

    def _start_call(self, id: str, call: ToolStarted) -> None:
        self._running[id], self._after_text = call, False
        title = label("" if call.kind == "execute" and call.title else call.name, call.title, call.kind)
        places = [schema.CallLocation(self._absolute(path)) for path in call.paths]
        self._client.update(
            schema.CallStart(id, "in_progress", title, call.name, call.kind, None, places, call.arguments)
        )

    def _end_call(self, id: str, status: schema.CallStatus, result: ToolFinished | None) -> None:
        del self._running[id]
        self._tails.pop(id, None)
        content, places = self._changes(result.diffs if result else ())
        if result and result.output:
            content.append(verbatim(result.output))
        self._client.update(schema.CallUpdate(id, status, content=content, locations=places or None))

    def _changes(
        self, diffs: Sequence[Diff]
    ) -> tuple[list[schema.BlockContent | schema.DiffContent], list[schema.CallLocation]]:
        found = [each for diff in diffs for each in hunks(diff, self._cwd)]
        return [hunk for _, hunk in found], [schema.CallLocation(hunk.path, line) for line, hunk in found]

    def _approve(self, request: ApprovalRequested) -> None:
        id = self._call_for(request.call_id, request.reply, request.tool)
        content, places = self._changes(request.diffs)
        call = self._running[id]
        title = label(f"{request.tool}:", request.subject, call.kind)
        cut = "\n" in request.subject or request.subject not in title  # nobody should approve what they cannot see
        reason = f"{request.subject}\n{request.reason}" if cut else request.reason
        words = "\n".join([reason, *phrases.what_is_saved(request)])
        about = schema.CallUpdate(id, None, title, call.name, call.kind, [verbatim(words), *content], places or None)
        self._client.approve(request, about)

    def _question(self, asked: QuestionAsked) -> None:
        if self._client.offers.forms:
            self._client.form(asked)
        elif asked.options:
            self._client.buttons(asked, self._call_for(asked.call_id, asked.reply))
        else:
            self._say(f"{asked.question}\n\n*This editor cannot ask mid-turn. Answer in your next message.*")
            asked.reply.send(None)

    def _call_for(self, call_id: str, reply: PendingAnswer[Any], tool: str = "") -> str:
        """The id of the call that a prompt appears on: a stand-in if its own has ended, as a background job's has."""
        for id, call in reversed(self._running.items()):
            if call.id == call_id and tool in ("", call.name):
                return id
        id = f"prompt/{os.urandom(6).hex()}"
        self._start_call(id, ToolStarted(id, tool or "question", {}))
        self._stand_ins[id] = reply
        return id

    def _end_stand_ins(self) -> None:
        for id in [id for id, reply in self._stand_ins.items() if not reply.open]:
            self._client.withdraw()
            self._end_call(id, "completed", None)
            del self._stand_ins[id]

    def _notice(self, severity: str, text: str) -> None:
        if self._client.offers.notices:
            self._client.update(schema.Notice(severity, text))
        else:
            self._say("\n".join(f"> {line}" for line in text.splitlines()))

    def _say(self, markdown: str) -> None:
        self._write(markdown, anew=True)
        self._streaming = False

    def _write(self, text: str, *, anew: bool) -> None:
        self._client.update(schema.AgentChunk(TextBlock(f"\n\n{text}" if anew and self._after_text else text)))
        self._after_text = True

    def _absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._cwd, os.path.expanduser(path.replace("\0", ""))))
