"""Changes a history that a provider rejects, since every later request would hold it and be rejected too."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from msgspec.structs import replace

from treadle.kernel.errors import InvalidRequest, ProviderError
from treadle.kernel.history import unsigned, without_images
from treadle.kernel.hooks import Failure
from treadle.kernel.messages import Message, Text, note
from treadle.kernel.provider import Sent
from treadle.runtime.feature import Feature

IMAGE_REJECTED = "[An image was removed: the model's provider rejected it.]"
STALE_REASONING = r"(?i)signature|bound to a different conversation|encrypted.content|of type 'reasoning'|`thinking`"
PROBE = "This only tests the connection. Reply with OK."


class HistoryRepair(Feature):
    def recover(self, failure: Failure) -> bool:
        error, messages = failure.error, self.thread.engine.state.messages
        if failure.request.purpose == "summary" and isinstance(error, InvalidRequest) and self._accepts(failure, ()):
            raise ProviderError(str(error), "overflow")  # its transcript is then sent in smaller pieces
        if failure.request.purpose != "step":
            return False
        if error.fault == "image":
            # At first only those that the model has not yet answered, since it took the others.
            return any(self._remove_images(error, start) for start in (last_reply(messages), 0))
        if error.fault == "rejected" and re.search(STALE_REASONING, str(error)):
            plain = tuple(filter(None, map(unsigned, messages)))
            if plain != messages:
                self.thread.engine.rewrite(plain, "reasoning")
                return True
        return isinstance(error, InvalidRequest) and self._repair(failure)

    def _repair(self, failure: Failure) -> bool:
        """Find by trial whether the cause lies in the latest step, in what came before, or not in the history."""
        messages, sent = self.thread.engine.state.messages, failure.request.messages
        first_prompt = sum(message.kind != "note" for message in messages) < 2
        if (first_prompt and tuple(_as_text(messages)) == messages) or not self._accepts(failure, ()):
            return False
        latest_is_fine = not first_prompt and self._accepts(failure, sent[last_reply(sent) :])
        if not latest_is_fine and self._flatten(failure.error, last_reply(messages)):
            return True
        with suppress(ProviderError):  # most likely it is too long, in words that no table knows
            self.thread.engine.retry(replace(failure, error=ProviderError(str(failure.error), "overflow")))
            return True
        return self._flatten(failure.error, 0)

    def _accepts(self, failure: Failure, messages: Sequence[Message]) -> bool:
        """Whether a reply begins to the same request with only these messages."""
        probe = replace(failure.request, purpose="probe", messages=(note(PROBE), *messages))
        with suppress(InvalidRequest), closing(self.thread.engine.send_request(probe, failure.cancel)) as chunks:
            return any(not isinstance(chunk, Sent) for chunk in chunks)
        return False

    def _remove_images(self, error: ProviderError, start: int) -> bool:
        cleared = [without_images(message, IMAGE_REJECTED) for message in self.thread.engine.state.messages[start:]]
        return self._rewrite(start, cleared, "image", f"{error} Going on without the image.")

    def _flatten(self, error: ProviderError, start: int) -> bool:
        plain = list(_as_text(self.thread.engine.state.messages[start:]))
        what = "the latest step" if start else "the history"
        return self._rewrite(start, plain, "rejected", f"{error} Going on with {what} as plain text.")

    def _rewrite(self, start: int, changed: list[Message], reason: str, warning: str) -> bool:
        messages = self.thread.engine.state.messages
        if differs := tuple(changed) != messages[start:]:
            self.thread.warn(warning)
            self.thread.engine.rewrite([*messages[:start], *changed], reason)
        return differs


def _as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """The messages without images or reasoning, and with each call and its result told in a note."""
    calls = {call.id: f"{call.name} {call.arguments}" for message in messages for call in message.calls}
    for message in (without_images(each, IMAGE_REJECTED) for each in messages):
        if message.role == "user":
            yield message
        elif message.text.strip():
            yield replace(message, items=(Text(message.text),))
        for result in message.results:
            told = f"You called {calls.get(result.call_id, 'a tool')}\nIts result ({result.status}):\n{result.output}"
            yield Message(message.id, "user", (Text(told),), "note")


def last_reply(messages: Sequence[Message]) -> int:
    return max((at for at, message in enumerate(messages) if message.role == "assistant"), default=0)
