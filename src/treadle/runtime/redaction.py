"""Keeps known secret values out of everything that enters a thread, and their placeholders out of the user's files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from treadle.base.redactor import PLACEHOLDER, RedactedStream, Redactor
from treadle.base.secrets import dotenv_secrets, is_dotenv, secret_values
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError, ToolError
from treadle.kernel.events import TurnFinished
from treadle.kernel.hooks import Failure, Proceed
from treadle.kernel.messages import Diff, Message, Text, ToolResult
from treadle.kernel.provider import Request
from treadle.kernel.tool import Call
from treadle.kernel.turn import Turn
from treadle.runtime.confinement import Sandbox
from treadle.runtime.replies import RedactedReply
from treadle.runtime.thread import Feature, ThreadContext

WRITTEN_BACK = (
    "Not run: {placeholder} stands for a secret that you cannot see, and using it here would put the placeholder in "
    "the secret's place. Leave that text as it is: make a small edit that does not include it."
)


class Redaction(Feature):
    def __init__(self, scope: ThreadContext) -> None:
        super().__init__(scope)
        self._secrets: dict[tuple[str, str], None] = {}
        """It only grows: a secret that was deleted may still be in some output."""
        self._redactor = Redactor()
        self._dotenvs: dict[Path, object] = {}
        self._looked = False
        self._reply: RedactedReply | None = None

    @property
    def redactor(self) -> Redactor:
        if not self._looked:
            self._look()
        return self._redactor

    def redact(self, text: str) -> str:
        """`text` with a placeholder for each known secret value."""
        return self.redactor.redact(text)

    def redact_diff(self, diff: Diff) -> Diff:
        return replace(diff, unified=self.redact(diff.unified))

    def before_turn(self, turn: Turn) -> None:
        self._look()

    def on_input(self, turn: Turn, message: Message) -> Message:
        clean = self._message(message)
        self._note_placeholders(clean.text)
        return clean

    def before_request(self, request: Request, cancel: CancelToken) -> Request:
        """A step's messages were redacted as they entered. A request on the side may carry anything."""
        if request.purpose == "step":
            self._reply = RedactedReply(request.model.provider, self.redactor)
            return replace(request, model=replace(request.model, provider=self._reply))
        return replace(request, system=self.redact(request.system), messages=[*map(self._message, request.messages)])

    def recover(self, failure: Failure) -> bool:
        failure.error.args = (self.redact(str(failure.error)),)  # some servers echo the key that they reject
        return False

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        self._learn(map(Path, self.scope.feature(Sandbox).dotenv_files))
        if self._reply:
            call.arguments = self._reply.restored(call.arguments)
        if not call.tool.traits.read_only and call.tool.traits.kind != "think":
            self._refuse_placeholders(call)
        live, show = RedactedStream(self.redactor), call.update
        call.update = lambda text: show(safe) if (safe := live.feed(text)) else None
        result = proceed(call)
        if rest := live.end():
            show(rest)
        result = replace(result, output=self.redact(result.output), diffs=tuple(map(self.redact_diff, result.diffs)))
        self._note_placeholders(result.output)
        return result

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        return replace(result, error=self.redact(result.error))

    def _message(self, message: Message) -> Message:
        items = (replace(it, text=self.redact(it.text)) if isinstance(it, Text) else it for it in message.items)
        return replace(message, items=tuple(items))

    def _note_placeholders(self, text: str) -> None:
        """The thread keeps them, because after a resume the secrets that they stand for may be unknown."""
        if "[redacted:" in text:
            shown = set(self.scope.engine.state.facts.get("redacted", ()))
            if new := self._redactor.names.intersection(re.findall(PLACEHOLDER, text)) - shown:
                self.scope.engine.remember("redacted", sorted(shown | new))

    def _refuse_placeholders(self, call: Call) -> None:
        if "[redacted:" in (arguments := msgspec.json.encode(call.arguments, enc_hook=str).decode()):
            ours = self.redactor.names.union(self.scope.engine.state.facts.get("redacted", ()))
            if found := next((found for found in re.finditer(PLACEHOLDER, arguments) if found[1] in ours), None):
                raise ToolError(WRITTEN_BACK.format(placeholder=found[0]))

    def _look(self) -> None:
        self.add(self._configured())
        for folder in {self.scope.cwd, self.scope.workspace, self.scope.root.workspace}:
            with suppress(OSError):
                self._learn(folder / name for name in os.listdir(folder) if is_dotenv(name))
        self._looked = True

    def _learn(self, dotenvs: Iterable[Path]) -> None:
        """Take in the secrets of these `.env` files, if they are new or have changed."""
        for file in dotenvs:
            with suppress(OSError):
                status = file.stat()
                if self._dotenvs.get(file) != (stamp := (status.st_ino, status.st_mtime_ns, status.st_size)):
                    self.add(dotenv_secrets(file))
                    self._dotenvs[file] = stamp

    def _configured(self) -> Iterator[tuple[str, str]]:
        settings = self.scope.settings
        yield from secret_values(os.environ)
        for section in (*settings.providers.values(), settings.web_search):
            if section and section.api_key_env:
                yield section.api_key_env, os.environ.get(section.api_key_env, "")
        for server in settings.mcp_servers.values():
            yield from secret_values(server.env)
        for headers in (
            *(provider.headers for provider in settings.providers.values()),
            *(server.headers for server in settings.mcp_servers.values()),
        ):
            yield from ((name, value.rpartition(" ")[2]) for name, value in secret_values(headers))
        with suppress(ConfigError):  # whoever needs a key reports that their file is damaged
            yield from self.scope.agent.models.keys.stored().items()

    def add(self, secrets: Iterable[tuple[str, str]]) -> None:
        """Take in more secrets, each with its name."""
        if len(known := self._secrets | dict.fromkeys(secrets)) > len(self._secrets):
            self._secrets, self._redactor = known, Redactor(known)
