"""The search services, and the model's provider as one. The user chose it, so reaching it needs no approval."""

import html
import os
import re
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from treadle.base.config.settings import WebSearch
from treadle.base.http import TransferFailed
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ProviderError, ToolError
from treadle.kernel.messages import note
from treadle.kernel.provider import Request
from treadle.runtime.thread import ThreadContext

URLS = {"brave": "https://api.search.brave.com/res/v1/web/search", "tavily": "https://api.tavily.com/search"}
INSTRUCTION = "Search the web for the query. Report briefly what the best pages say, quoting exact details."
MAX_RESULTS = 8
MAX_QUERY_CHARACTERS = 400
MAX_ANSWER_BYTES = 5 << 20


class Hit(Struct):
    url: str
    title: str | None = None
    content: str | None = None
    description: str | None = None


class SearchResults(Struct):
    results: list[Hit] = []
    web: "SearchResults | None" = None
    """Brave puts its results in here."""


def search(thread: ThreadContext, query: str, cancel: CancelToken) -> str:
    if not ((settings := thread.settings.web_search) or thread.model.searches):
        raise ToolError("No search service is set up. The user can add [web_search] to config.toml. Use fetch for now.")
    if not 0 < len(query.strip()) <= MAX_QUERY_CHARACTERS:
        raise ToolError(f"Give a query of 1 to {MAX_QUERY_CHARACTERS} characters.")
    if not settings:
        request = Request(thread.model, INSTRUCTION, [note(query)], purpose="search", effort="low", web_search=True)
        try:
            return thread.engine.side_request(request, cancel).strip() or "No results. Try other words."
        except ProviderError as error:
            raise ToolError(f"The search failed: {error} The user can add [web_search] to config.toml.") from None
    url, headers, body = _request(settings, query)
    headers["Accept"] = "application/json"
    try:
        with thread.models.transport.open(url, cancel, headers=headers, body=body) as response:
            status, data = response.status(), response.read(MAX_ANSWER_BYTES)
        if status != 200:
            raise ToolError(f"{settings.service} answered HTTP {status}: {data[:300].decode(errors='replace')}")
        answer = msgspec.json.decode(data, type=SearchResults)
    except (TransferFailed, msgspec.DecodeError) as error:
        raise ToolError(f"The search with {settings.service} failed: {error}") from None
    hits = (answer.web or answer).results[:MAX_RESULTS]
    entries = (f"{_plain(hit.title)}\n{hit.url}\n{_plain(hit.content or hit.description)}".strip() for hit in hits)
    return "\n\n".join(entries) or "No results. Try other words."


def _request(settings: WebSearch, query: str) -> tuple[str, dict[str, str], bytes]:
    if not (url := settings.url or URLS.get(settings.service)):
        raise ToolError("The user must set web_search.url to the address of their SearXNG server.")
    if settings.service == "searxng":
        base = url.rstrip("/").removesuffix("/search")
        return f"{base}/search?{urlencode({'q': query, 'format': 'json'})}", {}, b""
    variable = settings.api_key_env or f"{settings.service.upper()}_API_KEY"
    if not (key := os.environ.get(variable, "").strip()):
        raise ToolError(f"The user must set {variable} to their {settings.service} key.")
    if settings.service == "brave":
        return f"{url}?{urlencode({'q': query, 'count': MAX_RESULTS})}", {"X-Subscription-Token": key}, b""
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    return url, headers, msgspec.json.encode({"query": query, "max_results": MAX_RESULTS})


def _plain(text: str | None) -> str:
    return " ".join(html.unescape(re.sub(r"</?(strong|b|em)>", "", text or "")).split())[:500]
