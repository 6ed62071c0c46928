"""Turns a thread's events into a session's updates and prompts."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from treadle import Event, Image, events
from treadle.events import Diff, PendingAnswer, Text
from treadle.frontends import phrases
from treadle.frontends.acp import schema
from treadle.frontends.acp.client import Client, hunks, label, verbatim
from treadle.frontends.acp.schema import BlockContent, CallLocation, CallUpdate, DiffContent, TextBlock
from treadle.host import ThreadView

LIVE_TAIL = 4_000
"""The characters of live output that are sent, since each update replaces a call's content."""


def up_to_date(burst: Sequence[Event]) -> Iterator[Event]:
    """The events without the live output of calls that have ended, and with only the latest usage."""
    ended = {event.id for event in burst if isinstance(event, events.ToolFinished)}
    usage = next((event for event in reversed(burst) if isinstance(event, events.UsageUpdated)), None)
    for event in burst:
        overtaken = isinstance(event, events.UsageUpdated) and event is not usage
        if not (overtaken or (isinstance(event, events.ToolUpdated) and event.id in ended)):
            yield event


class EventTranslator:
    def __init__(self, client: Client, cwd: Path) -> None:
        self._client, self._cwd = client, cwd
        self._running: dict[str, events.ToolStarted] = {}
        self._tails: dict[str, str] = {}
        self._stand_ins: dict[str, PendingAnswer[Any]] = {}
        self._streaming = self._preparing = False
        self._after_text = False
        """Whether a new message must begin with a break, since clients join chunks that follow each other."""

    def tell(self, event: Event) -> None:
        update = self._client.update
        self._end_stand_ins()
        match event:
            case events.TextDelta():
                self._write(event.text, anew=not self._streaming)
                self._streaming = True
            case events.ReasoningDelta():
                update("agent_thought_chunk", content=TextBlock(event.text))
            case events.MessageAdded():
                self._streaming = False
            case events.MessageRemoved() if self._streaming:
                self.say(f"*{phrases.BROKE_OFF}*")
            case events.ToolStarted() | events.ToolUpdated() | events.ToolFinished() | events.SubAgentEvent():
                self._follow_call(event)
            case events.ApprovalRequested() if event.reply.open:
                self._approve(event)
            case events.QuestionAsked() if event.reply.open:
                self._question(event)
            case events.PromptClosed():  # perhaps by another client
                self._client.withdraw()
            case events.PlanUpdated():
                steps = [{"content": step.step, "status": step.status, "priority": "medium"} for step in event.steps]
                update("plan", entries=steps)
            case events.UsageUpdated():
                self._client.usage(event.context_tokens, event.window, event.total.cost)
            case events.TitleChanged():
                update("session_info_update", title=event.title)
            case events.Warned():
                self._notice("warning", event.message)
            case events.Retrying():
                self._notice("warning", f"{event.reason} Trying again in {event.seconds:.0f} s.")
            case events.Preparing() if not self._preparing:
                self._preparing = True
                self._notice("info", event.message)
            case events.Compacted():
                self._notice("info", phrases.compacted(event))
            case events.TurnFinished():
                self._conclude(event)

    def replay(self, history: Iterable[Event], view: ThreadView) -> None:
        """Show a saved thread again."""
        said, after_prompt = partial(self._client.update, "user_message_chunk"), False
        for event in history:
            if not (isinstance(event, events.MessageAdded) and (message := event.message).role == "user"):
                self.tell(event)
                after_prompt = False
            elif message.kind in ("said", "steer"):
                self.settle()
                if after_prompt:  # one that got no answer, to which a client would join this one
                    said(content=TextBlock("\n\n"))
                for item in message.items:
                    if isinstance(item, Text):
                        said(content=TextBlock(item.text))
                    elif isinstance(item, Image):
                        said(content=schema.ImageBlock(item.data, item.media_type))
                after_prompt = True
        if view.turns:
            self.tell(events.TitleChanged(view.title))
        if view.plan:
            self.tell(events.PlanUpdated(view.plan))

    def settle(self) -> None:
        """Reset, once a prompt has had its whole answer."""
        self._end_stand_ins()
        self._client.withdraw()
        self._after_text = self._streaming = self._preparing = False

    def _conclude(self, result: events.TurnFinished) -> None:
        for id in self._running.keys() - self._stand_ins.keys():
            self._end_call(id, "failed", None)
        if result.stop != "error" and (problem := result.error or phrases.STOPS.get(result.stop)):
            self.say(problem)

    def _follow_call(self, event: Event, agent: str = "") -> None:
        """Relay a call's event. A sub-agent's appear beside the thread's own, under ids that cannot clash with them."""
        match event:
            case events.SubAgentEvent():
                self._follow_call(event.event, f"{event.thread_id}/")
            case events.ToolStarted() if agent + event.id not in self._running:  # a new host carries a call on
                self._start_call(agent + event.id, event)
            case events.ToolUpdated() if (id := agent + event.id) in self._running:
                self._tails[id] = tail = (self._tails.get(id, "") + event.text)[-LIVE_TAIL:]
                self._client.update("tool_call_update", CallUpdate(id, content=[verbatim(tail)]))
            case events.ToolFinished() if (id := agent + event.id) in self._running:
                self._client.withdraw()
                self._end_call(id, "completed" if event.status == "success" else "failed", event)

    def _start_call(self, id: str, call: events.ToolStarted) -> None:
        self._running[id], self._after_text = call, False
        title = label("" if call.kind == "execute" and call.title else call.name, call.title, call.kind)
        paths = (os.path.join(self._cwd, os.path.expanduser(path.replace("\0", ""))) for path in call.paths)
        places = [CallLocation(os.path.normpath(path)) for path in paths]
        about = CallUpdate(id, "in_progress", title, call.name, call.kind, None, places, call.arguments)
        self._client.update("tool_call", about)

    def _end_call(self, id: str, status: schema.CallStatus, result: events.ToolFinished | None) -> None:
        del self._running[id]
        self._tails.pop(id, None)
        content, places = self._changes(result.diffs if result else ())
        if result and result.output:
            content.append(verbatim(result.output))
        self._client.update("tool_call_update", CallUpdate(id, status, content=content, locations=places or None))

    def _changes(self, diffs: Sequence[Diff]) -> tuple[list[BlockContent | DiffContent], list[CallLocation]]:
        found = [each for diff in diffs for each in hunks(diff, self._cwd)]
        return [hunk for _, hunk in found], [CallLocation(hunk.path, line) for line, hunk in found]

    def _approve(self, request: events.ApprovalRequested) -> None:
        id = self._call_for(request.call_id, request.reply, request.tool)
        content, places = self._changes(request.diffs)
        call = self._running[id]
        title = label(f"{request.tool}:", request.subject, call.kind)
        cut = "\n" in request.subject or request.subject not in title  # nobody should approve what they cannot see
        reason = f"{request.subject}\n{request.reason}" if cut else request.reason
        words = "\n".join([reason, *phrases.what_is_saved(request)])
        about = CallUpdate(id, None, title, call.name, call.kind, [verbatim(words), *content], places or None)
        self._client.approve(request, about)

    def _question(self, asked: events.QuestionAsked) -> None:
        if self._client.offers.forms:
            self._client.form(asked)
        elif asked.options:
            self._client.buttons(asked, self._call_for(asked.call_id, asked.reply))
        else:
            self.say(f"{asked.question}\n\n*This editor cannot ask mid-turn. Answer in your next message.*")
            self._client.reply(asked.reply, None)

    def _call_for(self, call_id: str, reply: PendingAnswer[Any], tool: str = "") -> str:
        """The id of the call that a prompt appears on: a stand-in if its own has ended, as a background job's has."""
        for id, call in reversed(self._running.items()):
            if call.id == call_id and tool in ("", call.name):
                return id
        id = f"prompt/{os.urandom(6).hex()}"
        self._start_call(id, events.ToolStarted(id, tool or "question", {}))
        self._stand_ins[id] = reply
        return id

    def _end_stand_ins(self) -> None:
        for id in [id for id, reply in self._stand_ins.items() if not reply.open]:
            self._client.withdraw()
            self._end_call(id, "completed", None)
            del self._stand_ins[id]

    def _notice(self, severity: str, text: str) -> None:
        if self._client.offers.notices:
            self._client.update("notice", severity=severity, title=text)
        else:
            self.say("\n".join(f"> {line}" for line in text.splitlines()))

    def say(self, markdown: str) -> None:
        self._write(markdown, anew=True)
        self._streaming = False

    def _write(self, text: str, *, anew: bool) -> None:
        gap = "\n\n" if anew and self._after_text else ""
        self._client.update("agent_message_chunk", content=TextBlock(gap + text))
        self._after_text = True
