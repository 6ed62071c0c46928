"""Finds and calls deferred tools, so that the list of tools in a request never changes."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.integrations.mcp.feature import Mcp
from treadle.integrations.mcp.tools import ServerStatus
from treadle.kernel.messages import ToolResult
from treadle.kernel.provider import ToolSpec
from treadle.runtime.feature import Feature
from treadle.runtime.function import tool
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call
from treadle.runtime.toolbox import Toolbox

WAIT_SECONDS = 5
DESCRIBED = 5
NAMED = 40
NAME_WEIGHT = 4
MAX_DESCRIPTION_CHARACTERS = 2_000


class ToolSearch(Feature):
    def __init__(self, thread: ThreadContext, toolbox: Toolbox, mcp: Mcp) -> None:
        super().__init__(thread)
        self._toolbox, self._mcp = toolbox, mcp

    @tool(kind="search", reach="thread", read_only=True, safe=True)
    def find_tools(self, query: str, call: Call) -> ToolResult:
        """Search more tools: memory, web search, language servers (definition, references, rename), MCP servers. \
Use them with call_tool."""
        servers = self._mcp.status(call.cancel, wait=WAIT_SECONDS)
        specs = [each.spec for each in self._toolbox.searchable()]
        found = ranked(query, specs)
        described: list[str] = []
        for spec in found[:DESCRIBED]:
            schema = msgspec.json.encode(spec.schema).decode()
            text = f"{spec.name}: {spec.description[:MAX_DESCRIPTION_CHARACTERS]}\n{schema}"
            if described and sum(map(len, described)) + len(text) > self.thread.output_limit // 2:
                break
            described.append(text)
        if found:
            rest = _names("More matches (search for a name to see its arguments)", found[len(described) :])
        else:
            rest = f"No tool matches. {_names('There are', specs)}"
        shown = {spec.name for spec in found[: len(described)]}
        report = "\n\n".join(filter(None, (*described, rest, *(_about(server, shown) for server in servers))))
        loaded = (replace(s, description=s.description[:MAX_DESCRIPTION_CHARACTERS]) for s in found if s.name in shown)
        fits = len(report) <= self.thread.output_limit  # else one schema is huge, and the report is about to be cut
        return replace(call.result(report), tools=tuple(loaded) if fits else ())

    @tool(reach="thread", read_only=True, safe=True, forward=lambda given: (given["name"], given["arguments"] or {}))
    def call_tool(self, name: str, arguments: dict[str, Any] | None = None) -> str:
        """Call a tool that find_tools showed."""
        raise AssertionError("The toolbox forwards this call, so that features and rules see the tool that is meant.")


def ranked(query: str, specs: Sequence[ToolSpec]) -> list[ToolSpec]:
    """The tools that share a word with the query, by BM25. One whose whole name is in the query comes first."""
    texts = (" ".join([*[s.name] * NAME_WEIGHT, s.description, *s.schema.get("properties", ())]) for s in specs)
    documents = [Counter(_words(text)) for text in texts]
    usual_length = sum(document.total() for document in documents) / (len(documents) or 1)
    holders = {word: sum(word in document for document in documents) for word in set(_words(query))}
    rarity = {word: math.log(1 + (len(specs) - count + 0.5) / (count + 0.5)) for word, count in holders.items()}
    spelled = set(re.findall(r"[\w-]+", query))

    def score(spec: ToolSpec, document: Counter[str]) -> tuple[bool, float]:
        damping = 1.2 * (0.25 + 0.75 * document.total() / usual_length)
        fit = sum(weight * document[word] / (document[word] + damping) for word, weight in rarity.items())
        return spec.name in spelled and (len(spelled) == 1 or "_" in spec.name), fit

    scores = {spec.name: score(spec, document) for spec, document in zip(specs, documents, strict=True)}
    return sorted((s for s in specs if any(scores[s.name])), key=lambda spec: scores[spec.name], reverse=True)


def _words(text: str) -> list[str]:
    """Split at underscores and camel case too, and drop common endings so that "jobs" finds "job"."""
    words = re.findall(r"\d+|[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())
    return [re.sub(r"(?<=\w{3})(ing|ies|ed|es|e|y|(?<!s)s)$", "", word) for word in words]


def _names(heading: str, specs: Sequence[ToolSpec]) -> str:
    more = f", and {len(specs) - NAMED} more" if len(specs) > NAMED else ""
    return f"{heading}: {', '.join(spec.name for spec in specs[:NAMED])}{more}." if specs else ""


def _about(server: ServerStatus, shown: set[str]) -> str:
    if server.state not in ("ready", "disabled"):
        return server.summary
    if server.instructions and shown.intersection(server.tools):
        return f"The MCP server `{server.name}` describes itself:\n{server.instructions[:MAX_DESCRIPTION_CHARACTERS]}"
    return ""
