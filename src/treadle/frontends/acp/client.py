"""The editor as one session sees it: what it can be told and asked, and its buffers."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from treadle import Answer, ApprovalRequested, CancelToken, Event, QuestionAsked, SubAgentEvent, Thread
from treadle.base.display import plain_text
from treadle.base.jsonrpc import Frame, RpcError
from treadle.events import Diff, PendingAnswer, ToolFinished, TurnStarted
from treadle.frontends.acp import schema
from treadle.frontends.acp.rpc import ClientPeer
from treadle.frontends.acp.schema import CallUpdate, Capabilities, PermissionOption
from treadle.frontends.phrases import CHOICES, fenced, longer_run_of_backticks

MAX_TITLE_CHARS = 500
T = TypeVar("T")
KINDS: dict[str, schema.OptionKind] = {"once": "allow_once", "deny": "reject_once", "never": "reject_always"}


def verbatim(text: str) -> schema.BlockContent:
    return schema.BlockContent(schema.TextBlock(fenced(plain_text(text))))


def label(tool: str, subject: str, kind: str) -> str:
    """A call's title. Unless it is a command or an edit, Zed draws it as Markdown, and shows only its first line."""
    subject = plain_text(subject if len(subject) <= MAX_TITLE_CHARS else f"{subject[:MAX_TITLE_CHARS]}…")
    if kind not in ("execute", "edit"):
        subject = " ".join(subject.split())
        if re.search(r"[*_`~<&\[\\]", subject):
            ticks, gap = longer_run_of_backticks(subject), " " if "`" in subject else ""
            subject = f"{ticks}{gap}{subject}{gap}{ticks}"
    return f"{tool} {subject}".strip()


def hunks(diff: Diff, cwd: Path) -> Iterator[tuple[int, schema.DiffContent]]:
    """Each changed stretch before and after, with the number of the first line that differs."""
    head, *rest = re.split(r"(?m)^@@ -\S+ \+(\d+).*\n", diff.unified)
    for start, body in zip(rest[::2], rest[1::2], strict=True):
        lines = re.findall(r"(?m)^([ +-])(.*\n)(\\ No newline)?", body)
        signed = [(mark, text[:-1] if unended else text) for mark, text, unended in lines]
        old, new = ("".join(text for mark, text in signed if mark != other) for other in "+-")
        unchanged = next((index for index, (mark, _) in enumerate(signed) if mark != " "), 0)
        created = head.startswith("--- /dev/null")
        yield max(1, int(start) + unchanged), schema.DiffContent(str(cwd / diff.path), None if created else old, new)


class Client:
    """The editor's side of one session. Any answer that is not a clear choice, an error included, counts as a no."""

    def __init__(self, peer: ClientPeer, offers: Capabilities, session_id: str) -> None:
        self.offers = offers
        self.wait_for_room = peer.wait_for_room
        self._peer, self._session_id = peer, session_id
        self._asked: dict[PendingAnswer[Any], int] = {}
        self._answered: set[PendingAnswer[Any]] = set()

    def update(self, kind: str, call: CallUpdate | None = None, **fields: object) -> None:
        update = {"sessionUpdate": kind, **msgspec.to_builtins(call or {}), **fields}
        self._peer.notify("session/update", {"sessionId": self._session_id, "update": update})

    def usage(self, tokens: int, window: int, dollars: float | None) -> None:
        cost = {} if dollars is None else {"cost": {"amount": dollars, "currency": "USD"}}
        self.update("usage_update", None, used=tokens, size=window, **cost)

    def buffer(self, path: str, cancel: CancelToken) -> str | None:
        try:
            result = self._peer.request("fs/read_text_file", {"sessionId": self._session_id, "path": path}, cancel)
        except RpcError:  # editors refuse files outside the project
            return None
        return text if isinstance(result, dict) and isinstance(text := result.get("content"), str) else None

    def approve(self, request: ApprovalRequested, about: CallUpdate) -> None:
        options = {PermissionOption(c, CHOICES[c], KINDS.get(c, "allow_always")): Answer(c) for c in request.choices}
        self._pick(about, options, Answer("deny"), request.reply)

    def form(self, asked: QuestionAsked) -> None:
        """Ask a question in a form where, as in the terminal, the user may pick an option or write their own."""
        choice = {"type": "string", "title": "Choose", "enum": [*dict.fromkeys(asked.options)]}
        answer = {"type": "string", "title": "Or write" if asked.options else "Answer"}
        fields = {"choice": choice, "answer": answer} if asked.options else {"answer": answer}
        form = {"mode": "form", "message": asked.question, "requestedSchema": {"type": "object", "properties": fields}}
        self._ask("elicitation/create", form, _filled_in, asked.reply)

    def buttons(self, asked: QuestionAsked, call_id: str) -> None:
        """Ask a question as a request for permission, for a client without forms."""
        buttons = {PermissionOption(str(n), text, "allow_once"): text for n, text in enumerate(asked.options, 1)}
        title = label("", asked.question, "other")
        about = CallUpdate(call_id, title=title, kind="other", content=[verbatim(asked.question)])
        self._pick(about, {**buttons, PermissionOption("skip", "Skip", "reject_once"): None}, None, asked.reply)

    def withdraw(self) -> None:
        """Take back the prompts that nothing waits for any longer."""
        for reply in self._asked.copy():
            if not reply.open and (id := self._asked.pop(reply, None)):
                if reply not in self._answered:
                    self._peer.withdraw(id)
                self._answered.discard(reply)

    def _pick(
        self, about: CallUpdate, options: Mapping[PermissionOption, T], otherwise: T, reply: PendingAnswer[T]
    ) -> None:
        def chosen(result: object) -> T:
            match result:
                case {"outcome": {"outcome": "selected", "optionId": id}}:
                    return next((value for option, value in options.items() if option.option_id == id), otherwise)
            return otherwise

        self._ask("session/request_permission", {"toolCall": about, "options": [*options]}, chosen, reply)

    def _ask(self, method: str, params: dict[str, Any], read: Callable[[object], T], reply: PendingAnswer[T]) -> None:
        def answered(response: Frame) -> None:
            if reply.open:
                self._answered.add(reply)
                reply.send(read(None if response.error else response.result))

        self._asked[reply] = self._peer.ask(method, {"sessionId": self._session_id, **params}, answered)


def _filled_in(result: object) -> str | None:
    match result:
        case {"action": "accept", "content": {"answer": str(written)}} if written.strip():
            return written.strip()
        case {"action": "accept", "content": {"choice": str(choice)}}:
            return choice
    return None


class BufferState(Struct):
    """A buffer and its file, when they were last looked at."""

    buffer: int
    file: object
    expendable: bool
    """Whether the buffer held nothing that the file lacked, or the user has since approved a change over it."""


class Buffers:
    """Supplies the text of the editor's buffers.

    An editor reloads a changed file only after a while, and until then its buffer looks like an unsaved edit.
    So an expendable buffer that has stood still, while its file changed during the turn, is taken to be behind.
    """

    def __init__(self, thread: Thread, client: Client) -> None:
        self._thread, self._client = thread, client
        self._seen: dict[Path, BufferState] = {}
        thread.listen(self._follow)

    def text(self, path: Path) -> str | None:
        turn, file = self._thread.turn, _version(path)
        if (text := self._client.buffer(str(path), turn.cancel if turn else CancelToken())) is None:
            return None
        if (seen := self._seen.get(path)) and seen.expendable and seen.buffer == hash(text):
            return None
        self._seen[path] = BufferState(hash(text), file, _holds(path, text))
        return text

    def _follow(self, event: Event) -> None:
        match event:
            case TurnStarted():  # by now an old text in a buffer is the user's doing, such as taking an edit back
                self._seen = {path: seen for path, seen in self._seen.copy().items() if seen.file == _version(path)}
            case ToolFinished(status="success"):  # a file tool changes a file with unsaved text only if approved
                for path in (self._thread.cwd / diff.path for diff in event.diffs):
                    if (seen := self._seen.get(path)) and seen.file != _version(path):
                        seen.expendable = True
            case SubAgentEvent(event=ToolFinished() | SubAgentEvent()):
                self._follow(event.event)


def _holds(path: Path, text: str) -> bool:
    typed = text.removeprefix("\ufeff").replace("\r\n", "\n")
    with suppress(OSError):
        return path.is_file() and path.read_text("utf-8-sig", "replace") == typed
    return False


def _version(path: Path) -> object:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
