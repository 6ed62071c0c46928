from treadle.kernel.messages import Image
from treadle.kernel.tool import Call
from treadle.runtime.function import tool
from treadle.runtime.thread import ThreadContext


@tool(kind="fetch", read_only=True, deferred=True)
def fetch(call: Call, scope: ThreadContext, url: str) -> str | Image:
    """Download a web page from a URL (HTTP GET) and read it as Markdown. Also reads text, JSON and images."""
    from treadle.tools.web.download import download
    from treadle.tools.web.page import content_of

    return content_of(download(call, scope, url))
