"""Between the protocol's content blocks and Treadle's text, images and diffs."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from treadle import ConfigError, Image
from treadle.base.display import plain_text
from treadle.base.images import image_from_bytes
from treadle.events import Diff
from treadle.frontends.acp import schema
from treadle.frontends.phrases import fenced, longer_run_of_backticks

MAX_TITLE_CHARS = 500


class PromptContent:
    """The text and images of a prompt. A file is named where the user mentioned it, and its text follows."""

    def __init__(self, blocks: Sequence[schema.Block], cwd: Path) -> None:
        self.images: list[Image] = []
        self._cwd = cwd
        self._attached: list[str] = []
        parts: list[str] = []
        for part in filter(None, map(self._take, blocks)):
            touching = parts and not (parts[-1][-1].isspace() or part[0].isspace())
            parts.append(f"\n{part}" if touching else part)
        self.words = "".join(parts)

    def text(self, words: str) -> str:
        return "\n\n".join([words, *self._attached])

    def _take(self, block: schema.Block) -> str:
        match block:
            case schema.TextBlock():
                return block.text
            case schema.LinkBlock():
                return self._mention(block.uri)
            case schema.ImageBlock():
                self.images.append(image_from_bytes(block.data))
                return ""
            case schema.ResourceBlock(resource=resource):
                mention = self._mention(resource.uri)
                if resource.text is not None:
                    self._attached.append(f"{mention} holds:\n{fenced(resource.text)}")
                elif (resource.mime_type or "").startswith("image/") and "svg" not in (resource.mime_type or ""):
                    self.images.append(image_from_bytes(resource.blob, mention))
                elif b"\0" in resource.blob:
                    self._attached.append(f"{mention} is binary, so its contents are not shown.")
                else:
                    self._attached.append(f"{mention} holds:\n{fenced(resource.blob.decode('utf-8-sig', 'replace'))}")
                return mention

    def _mention(self, uri: str) -> str:
        try:
            parts = urlsplit(uri)
        except ValueError as error:
            raise ConfigError(f"{uri!r:.200} is not a URI: {error}.") from None
        if parts.scheme != "file":
            return uri
        lines = f"#{parts.fragment}" if parts.fragment else ""
        return f"@{unquote(parts.path).removeprefix(f'{self._cwd}/')}{lines}"


def verbatim(text: str) -> schema.BlockContent:
    return schema.BlockContent(schema.TextBlock(fenced(plain_text(text))))


def label(tool: str, subject: str, kind: str) -> str:
    """A call's title. Unless it is a command or an edit, Zed draws it as Markdown, and shows only its first line."""
    subject = plain_text(subject if len(subject) <= MAX_TITLE_CHARS else f"{subject[:MAX_TITLE_CHARS]}…")
    if kind not in ("execute", "edit"):
        subject = " ".join(subject.split())
        if re.search(r"[*_`~<&\[\\]", subject):
            ticks, gap = longer_run_of_backticks(subject), " " if "`" in subject else ""
            subject = f"{ticks}{gap}{subject}{gap}{ticks}"
    return f"{tool} {subject}".strip()


def hunks(diff: Diff, cwd: Path) -> Iterator[tuple[int, schema.DiffContent]]:
    """Each changed stretch before and after, with the number of the first line that differs."""
    head, *rest = re.split(r"(?m)^@@ -\S+ \+(\d+).*\n", diff.unified)
    for start, body in zip(rest[::2], rest[1::2], strict=True):
        lines = re.findall(r"(?m)^([ +-])(.*\n)(\\ No newline)?", body)
        old, new = (
            "".join(text[:-1] if unended else text for mark, text, unended in lines if mark != other) for other in "+-"
        )
        unchanged = next((index for index, (mark, _, _) in enumerate(lines) if mark != " "), 0)
        created = head.startswith("--- /dev/null")
        yield max(1, int(start) + unchanged), schema.DiffContent(str(cwd / diff.path), None if created else old, new)
