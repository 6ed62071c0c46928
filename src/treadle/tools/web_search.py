from treadle.kernel.tool import Call
from treadle.runtime.function import tool
from treadle.runtime.thread import ThreadContext


@tool(kind="fetch", read_only=True, deferred=True)
def web_search(call: Call, scope: ThreadContext, query: str) -> str:
    """Search the web (internet) for pages. Gives titles, URLs and excerpts; read a page with fetch."""
    from treadle.tools.web.services import search

    return search(scope, query, call.cancel)
