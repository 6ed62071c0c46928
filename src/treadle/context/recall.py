"""Searches the thread's whole journal, so that compaction forgets nothing."""

import heapq
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from msgspec import Meta

from treadle.journal.conversation import Query, all_messages, arguments_of, as_text, speaker, undone_ids
from treadle.kernel.errors import ConfigError, ToolError
from treadle.kernel.messages import Message, ToolCall
from treadle.runtime.feature import Feature
from treadle.runtime.function import tool
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call
from treadle.runtime.toolbox import Toolbox

MAX_MATCHES = 10


class Recall(Feature):
    def __init__(self, thread: ThreadContext, toolbox: Toolbox) -> None:
        super().__init__(thread)
        self._toolbox = toolbox

    @tool(kind="search", reach="thread", read_only=True, safe=True)
    def recall(
        self,
        call: Call,
        query: Annotated[str, "Words to find"] = "",
        id: Annotated[str, "A message to return in full"] = "",
        offset: Annotated[int, Meta(ge=0), "The character of that message to start from"] = 0,
    ) -> str:
        """Search this thread's full history, including messages and tool output that compaction removed."""
        messages, room = self._history(call), self.thread.output_limit * 3 // 4
        if id:
            return _page("\n".join(as_text(message) for message in messages if message.id == id), offset, room)
        try:
            words = Query(query)
        except ConfigError as error:
            raise ToolError(str(error)) from None
        scored = ((len(words.found(as_text(message))), order, message) for order, message in enumerate(messages))
        best = heapq.nlargest(MAX_MATCHES, (match for match in scored if match[0]))
        if not best:
            return "Nothing in this thread's history has any of those words."
        best = [match for match in best if match[0] == len(words.words)] or best
        width = min(1_000, room // len(best))
        undone = dict.fromkeys(undone_ids(self.thread.records()), ", undone by the user")
        labelled = ((f"[{speaker(m)} id={m.id}{undone.get(m.id, '')}]", as_text(m)) for _, _, m in best)
        found = (f"{label}\n{words.excerpt(text, width)}" for label, text in labelled)
        return "The best matches, latest first. Pass an id for the whole message.\n" + "\n".join(found)

    def _history(self, call: Call) -> Iterator[Message]:
        """The messages without earlier searches, or each would find the last."""
        searches = set()
        for message in all_messages(self.thread.records()):
            call.cancel.check()
            own = {item.id for item in message.calls if self._is_recall(item)}
            searches |= own
            if not own and not any(result.call_id in searches for result in message.results):
                yield message

    def _is_recall(self, saved: ToolCall) -> bool:
        with suppress(ToolError):
            mentioned = self.recall.name in saved.name + saved.arguments  # which spares resolving most calls
            return mentioned and self._toolbox.resolve(saved.name, arguments_of(saved))[0] == self.recall
        return False


def _page(text: str, offset: int, room: int) -> str:
    if offset >= len(text):
        raise ToolError(f"That message has {len(text)} characters." if text else "No message has that id. Use `query`.")
    more = f"\n[{len(text):,} characters in all. Go on with offset={offset + room}.]"
    return text[offset : offset + room] + (more if offset + room < len(text) else "")
