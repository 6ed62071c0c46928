"""Turns what a server sends into text and images."""

import base64
import re
from collections.abc import Iterator

import mcp_types as types
import msgspec

from treadle.base.images import image_from_bytes
from treadle.kernel.errors import TreadleError
from treadle.kernel.messages import Content, Image, Status, Text, ToolResult
from treadle.runtime.tool import Call

MAX_IMAGES = 10


def of_result(result: types.CallToolResult, call: Call) -> ToolResult:
    parts = [of_block(block) for block in result.content]
    if result.structured_content is not None and not _repeats_its_data(result):
        parts.append(Text(msgspec.json.encode(result.structured_content).decode()))
    return as_result(parts, call, "error" if result.is_error else "success")


def _repeats_its_data(result: types.CallToolResult) -> bool:
    """Whether the content repeats the structured data, as it should. Some servers put only a summary there."""
    if any(block.type == "text" and block.text.lstrip().startswith(("{", "[")) for block in result.content):
        return True
    said = set(_words([block.model_dump() for block in result.content]))
    return bool(said) and said.issuperset(_words(result.structured_content))


def _words(data: object) -> Iterator[str]:
    if isinstance(data, dict | list):
        for value in data.values() if isinstance(data, dict) else data:
            yield from _words(value)
    elif data is not None:
        yield from re.findall(r"\w+", str(data).casefold())


def as_result(parts: list[Content], call: Call, status: Status = "success") -> ToolResult:
    images = [part for part in parts if isinstance(part, Image)]
    texts = [part.text for part in parts if isinstance(part, Text)]
    if len(images) > MAX_IMAGES:
        texts.append(f"[Only the first {MAX_IMAGES} of {len(images)} images are shown.]")
    output = "\n".join(texts) or ("Here is the image." if images else "The server sent nothing back.")
    return call.result(output, status, images=images[:MAX_IMAGES])


def of_block(block: types.ContentBlock) -> Content:
    match block:
        case types.TextContent():
            return Text(block.text)
        case types.ImageContent():
            return _image(block.data)
        case types.EmbeddedResource():
            return of_resource(block.resource)
        case types.ResourceLink():
            return Text(f"Resource {entry(block.uri, block)}")
    return Text(f"[Left out: {block.type}, which cannot be shown.]")


def of_resource(resource: types.TextResourceContents | types.BlobResourceContents) -> Content:
    if isinstance(resource, types.TextResourceContents):
        return Text(resource.text)
    kind = resource.mime_type or "binary data"
    if kind.startswith("image/"):
        return _image(resource.blob)
    if kind.startswith("text/") or kind.endswith(("json", "xml")):
        try:
            return Text(base64.b64decode(resource.blob).decode(errors="replace"))
        except ValueError:
            return Text(f"[Left out: {resource.uri}, whose encoding is broken.]")
    return Text(f"[Left out: {resource.uri} is {kind}, which cannot be shown.]")


def entry(uri: str, resource: types.Resource | types.ResourceTemplate) -> str:
    return f"{uri}: {resource.description or resource.name}"


def _image(encoded: str) -> Content:
    try:
        return image_from_bytes(base64.b64decode(encoded), "The server's image")
    except (ValueError, TreadleError) as error:
        return Text(f"[Left out: an image that cannot be read. {error}]")
