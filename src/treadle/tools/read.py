from typing import Annotated

from treadle.kernel.messages import Image
from treadle.kernel.tool import Call
from treadle.runtime.function import tool
from treadle.tools.files.feature import Files


@tool(kind="read", read_only=True, safe=True)
def read(
    call: Call,
    files: Files,
    path: str,
    offset: Annotated[int | None, "First line"] = None,
    limit: Annotated[int | None, "Number of lines"] = None,
) -> str | Image:
    """Read a text file or an image, or list a folder."""
    from treadle.tools.files.paging import view

    return view(call, files, path, offset, limit)
