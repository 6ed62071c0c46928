"""The editor, as one session sees it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from treadle import Answer, ApprovalRequested, CancelToken, PendingAnswer, QuestionAsked
from treadle.base.jsonrpc import Frame, RpcError
from treadle.frontends.acp.connection import Connection
from treadle.frontends.acp.content import label, verbatim
from treadle.frontends.acp.inbound import BufferText, Capabilities, FormAnswer, PermissionAnswer
from treadle.frontends.acp.outbound import (
    AskForm,
    AskPermission,
    CallUpdate,
    Cost,
    OptionKind,
    PermissionOption,
    ReadBuffer,
    SessionUpdate,
    Update,
    UsageUpdate,
)
from treadle.frontends.phrases import CHOICES

T = TypeVar("T")
KINDS: dict[str, OptionKind] = {"once": "allow_once", "deny": "reject_once", "never": "reject_always"}


class Client:
    """Any answer that is not a clear choice, an error included, counts as a no."""

    def __init__(self, peer: Connection, offers: Capabilities, session_id: str) -> None:
        self.offers = offers
        self.wait_for_room = peer.wait_for_room
        self._peer, self._session_id = peer, session_id
        self._asked: dict[PendingAnswer[Any], int] = {}
        self._answered: set[PendingAnswer[Any]] = set()

    def update(self, update: Update) -> None:
        self._peer.notify("session/update", SessionUpdate(self._session_id, update))

    def usage(self, tokens: int, window: int, dollars: float | None) -> None:
        self.update(UsageUpdate(tokens, window, None if dollars is None else Cost(dollars, "USD")))

    def buffer(self, path: str, cancel: CancelToken) -> str | None:
        try:
            result = self._peer.request("fs/read_text_file", ReadBuffer(self._session_id, path), cancel)
        except RpcError:  # editors refuse files outside the project
            return None
        return text.content if (text := _read(result, BufferText)) else None

    def approve(self, request: ApprovalRequested, about: CallUpdate) -> None:
        options = [PermissionOption(each, CHOICES[each], KINDS.get(each, "allow_always")) for each in request.choices]
        self._pick(about, options, {each: Answer(each) for each in request.choices}, Answer("deny"), request.reply)

    def form(self, asked: QuestionAsked) -> None:
        form = AskForm(self._session_id, asked.question, _form(asked.options))
        self._ask("elicitation/create", form, _filled_in, asked.reply)

    def buttons(self, asked: QuestionAsked, call_id: str) -> None:
        """For a client without forms, a question's options are dressed as permissions."""
        numbered = {str(number): option for number, option in enumerate(asked.options, 1)}
        buttons = [PermissionOption(number, option, "allow_once") for number, option in numbered.items()]
        about = CallUpdate(
            call_id, title=label("", asked.question, "other"), kind="other", content=[verbatim(asked.question)]
        )
        self._pick(about, [*buttons, PermissionOption("skip", "Skip", "reject_once")], numbered, None, asked.reply)

    def withdraw(self) -> None:
        """Take back the prompts that nothing waits for any longer."""
        for reply in self._asked.copy():
            if not reply.open and (id := self._asked.pop(reply, None)):
                if reply not in self._answered:
                    self._peer.withdraw(id)
                self._answered.discard(reply)

    def _pick(
        self,
        about: CallUpdate,
        options: list[PermissionOption],
        answers: Mapping[str, T],
        otherwise: T,
        reply: PendingAnswer[T],
    ) -> None:
        def chosen(result: object) -> T:
            answer = _read(result, PermissionAnswer)
            selected = answer and answer.outcome.outcome == "selected" and answer.outcome.option_id
            return answers.get(selected or "", otherwise)

        call = msgspec.to_builtins(about)
        del call["sessionUpdate"]
        self._ask("session/request_permission", AskPermission(self._session_id, call, options), chosen, reply)

    def _ask(self, method: str, params: object, meaning: Callable[[object], T], reply: PendingAnswer[T]) -> None:
        def answered(response: Frame) -> None:
            if reply.open:
                self._answered.add(reply)
                reply.send(meaning(None if response.error else response.result))

        self._asked[reply] = self._peer.ask(method, params, answered)


def _form(options: Sequence[str]) -> dict[str, Any]:
    """As in the terminal, the user may pick an option or write their own."""
    if not options:
        return {"type": "object", "properties": {"answer": {"type": "string", "title": "Answer"}}}
    choice = {"type": "string", "title": "Choose", "enum": [*dict.fromkeys(options)]}
    return {"type": "object", "properties": {"choice": choice, "answer": {"type": "string", "title": "Or write"}}}


def _filled_in(result: object) -> str | None:
    form = _read(result, FormAnswer)
    fields = form.content if form and form.action == "accept" and form.content else {}
    return (fields.get("answer") or "").strip() or fields.get("choice")


def _read(result: object, kind: type[T]) -> T | None:
    with suppress(msgspec.ValidationError):
        return msgspec.convert(result, kind)
    return None
