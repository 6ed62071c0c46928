from treadle.kernel.tool import Call
from treadle.scope import Scope
from treadle.tools.function import tool


@tool(kind="fetch", read_only=True, deferred=True)
def web_search(call: Call, scope: Scope, query: str) -> str:
    """Search the web (internet) for pages. Gives titles, URLs and excerpts; read a page with fetch."""
    from treadle.tools.web.services import search

    return search(scope, query, call.cancel)
