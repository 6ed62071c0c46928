"""The tools that read the web. Their libraries load only when one runs."""

from treadle.kernel.messages import Image
from treadle.runtime.feature import Feature
from treadle.runtime.function import tool
from treadle.runtime.permissions import Permissions
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Effects


class Web(Feature):
    def __init__(self, thread: ThreadContext, permissions: Permissions) -> None:
        super().__init__(thread)
        self._permissions = permissions

    @tool(kind="fetch", read_only=True, effects=lambda call: Effects(title=call.arguments["url"]))
    def fetch(self, call: Call, url: str) -> str | Image:
        """Download a web page from a URL (HTTP GET) and read it as Markdown. Also reads text, JSON and images."""
        from treadle.tools.web.download import download

        return download(call, self._permissions, url)

    @tool(kind="fetch", read_only=True, deferred=True, effects=lambda call: Effects(title=call.arguments["query"]))
    def web_search(self, call: Call, query: str) -> str:
        """Search the web (internet) for pages. Gives titles, URLs and excerpts; read a page with fetch."""
        from treadle.tools.web.services import search

        return search(self.thread, query, call.cancel)
