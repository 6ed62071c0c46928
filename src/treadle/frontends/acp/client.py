"""The editor as one session sees it: what it can be told and asked, and its buffers."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from treadle import Answer, ApprovalRequested, CancelToken, Event, QuestionAsked, SubAgentEvent, Thread, TreadleError
from treadle.base.display import plain_text
from treadle.base.jsonrpc import RpcError
from treadle.events import Choice, Diff, PendingAnswer, ToolFinished, TurnStarted
from treadle.frontends.acp import schema
from treadle.frontends.acp.rpc import ClientPeer
from treadle.frontends.acp.schema import CallUpdate, Capabilities, PermissionOption
from treadle.frontends.phrases import CHOICES, fenced, longer_run_of_backticks, shortened

MAX_TITLE_CHARS = 500
KINDS: dict[Choice, schema.OptionKind] = {
    "once": "allow_once", "thread": "allow_always", "deny": "reject_once", "never": "reject_always",
}  # fmt: skip
"""The narrowest choice of each kind. Some editors drop an option's name, and bind one key to each kind."""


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

    def __init__(self, peer: ClientPeer, offers: Capabilities, session_id: str, *, joined: bool = False) -> None:
        """In a `joined` thread a prompt outlasts the editor, so there only a clear choice answers it."""
        self.offers, self.joined = offers, joined
        self.drain = peer.drain
        self._peer, self._session_id = peer, session_id
        self._asked: dict[int, PendingAnswer[Any]] = {}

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
        def chosen(result: object) -> None:
            self.reply(request.reply, answers.get(_selected(result)), Answer("deny"))

        answers: dict[str, Answer] = {choice: Answer(choice) for choice in request.choices if choice in KINDS}
        options = [PermissionOption(id, CHOICES[id], KINDS[answer.choice]) for id, answer in answers.items()]
        self._ask("session/request_permission", {"toolCall": about, "options": options}, chosen, request.reply)

    def form(self, asked: QuestionAsked) -> None:
        """Ask a question in a form where, as in the terminal, the user may pick an option or write their own."""
        choice = {"type": "string", "title": "Choose", "enum": [*dict.fromkeys(asked.options)]}
        answer = {"type": "string", "title": "Or write" if asked.options else "Answer"}
        fields = {"choice": choice, "answer": answer} if asked.options else {"answer": answer}
        form = {"mode": "form", "message": asked.question, "requestedSchema": {"type": "object", "properties": fields}}
        self._ask("elicitation/create", form, lambda result: self.reply(asked.reply, _filled_in(result)), asked.reply)

    def buttons(self, asked: QuestionAsked, call_id: str, at: int = 0) -> None:
        """Ask a question as requests for permission, a yes or no to each option, since only the title surely shows."""
        option, later = asked.options[at], asked.options[at + 1 :]

        def chosen(result: object) -> None:
            if _selected(result) == "no" and later and asked.reply.open:
                self.buttons(asked, call_id, at + 1)
            else:
                self.reply(asked.reply, option if _selected(result) == "yes" else None)

        title = f"{shortened(asked.question, 200)} → {option}" + (f" (reject for: {', '.join(later)})" if later else "")
        whole = verbatim("\n- ".join([asked.question, *asked.options]))
        about = CallUpdate(call_id, title=label("", title, "other"), kind="other", content=[whole])
        no = PermissionOption("no", "Another answer" if later else "None of these", "reject_once")
        options = [PermissionOption("yes", option, "allow_once"), no]
        self._ask("session/request_permission", {"toolCall": about, "options": options}, chosen, asked.reply)

    def reply(self, reply: PendingAnswer[Any], answer: object, otherwise: object = None) -> None:
        if answer or not self.joined:
            with suppress(TreadleError, OSError):  # a joined thread's process may have ended, which the session reports
                reply.send(answer or otherwise)

    def withdraw(self) -> None:
        """Take back the prompts that nothing waits for any longer."""
        for id, reply in self._asked.copy().items():
            if not reply.open and self._asked.pop(id, None) is not None:
                self._peer.abandon(id)

    def _ask(self, method: str, params: dict[str, Any], take: Callable[..., None], reply: PendingAnswer[Any]) -> None:
        params = {"sessionId": self._session_id, **params}
        self._asked[self._peer.ask(method, params, lambda it: take(None if it.error else it.result))] = reply


def _selected(result: object) -> str:
    match result:
        case {"outcome": {"outcome": "selected", "optionId": str(id)}}:
            return id
    return ""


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
