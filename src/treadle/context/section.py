"""The parts of the system prompt that can change while a thread runs, and the files that people write for them."""

import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

from treadle.base.secrets import is_secret_path
from treadle.kernel.state import Slot
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature

MAX_FILE_BYTES = 1_000_000
MAX_IMPORTS = 100
MAX_MENTIONS = 1_000
FENCED = r"(?ms:^[ \t]*(?P<fence>`{3,}|~{3,}).*?(?:^[ \t]*(?P=fence)|\Z))"
"""A block of code in Markdown. As a pattern's first alternative, it makes the rest pass over such blocks."""
IMPORT = FENCED + r"|`[^`\n]*`|(?<![^\s(*])@(?P<path>(?:\\ |[^\s`])+)"
SHAREABLE = ("agents.md", "claude.md", "context.md", "skill.md")
"""The only files outside a project to which its links and imports may lead."""


def read_source(path: Path, warn: Callable[[str], None], project: Path | None = None) -> str:
    """The file's text, or nothing if it is absent or must not be read. `project` is the folder that supplied it."""
    if not os.access(path, os.F_OK, follow_symlinks=False):
        return ""
    target = Path(os.path.realpath(path))
    if project and target != path and not _may_follow(target, project):
        warn(f"Ignored {path}: it is a link to {target}, which may be private.")
        return ""
    try:
        # Not blocking, because the path may be a pipe. Not following, because it may have become a link just now.
        flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
        with open(target, "rb", opener=lambda name, _: os.open(name, flags)) as file:
            data = file.read(MAX_FILE_BYTES + 1) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else b""
    except OSError as error:
        warn(f"Ignored {path}: {error.strerror}.")
        return ""
    if len(data) > MAX_FILE_BYTES:
        warn(f"Read only the first {MAX_FILE_BYTES:,} bytes of {path}.")
    text = data[:MAX_FILE_BYTES].decode("utf-8-sig", "replace")
    if "\0" in text:
        warn(f"Ignored {path}: it is not UTF-8 text. Save it as UTF-8.")
        return ""
    if "\ufffd" in text:
        warn(f"Some characters of {path} could not be read. Save it as UTF-8.")
    return "\n".join(text.splitlines()).strip()


def with_imports(
    path: Path, text: str, warn: Callable[[str], None], project: Path | None = None
) -> Iterator[tuple[Path, str]]:
    """A file, then each that it names as `@path` and so on, once each."""
    found, seen = [(path, text)], {Path(os.path.realpath(path))}
    for importer, words in found:
        yield importer, words
        for target in _imports(importer, words):
            if target in seen:
                continue
            seen.add(target)
            if len(found) > MAX_IMPORTS:
                warn(f"Read only the first {MAX_IMPORTS} files that {path} imports.")
            elif not _may_follow(target, project or Path("/")):
                warn(f"Ignored {target}, which {importer} imports: it may be private.")
            elif imported := read_source(target, warn, project):
                found.append((target, imported))


def _imports(path: Path, text: str) -> Iterator[Path]:
    """What names no file, such as `@someone` or `@scope/package`, is only a word."""
    mentions = dict.fromkeys(m["path"] for m in re.finditer(IMPORT, text) if m["path"]) if "@" in text else {}
    for mention in islice(mentions, MAX_MENTIONS):
        name = mention.replace("\\ ", " ").partition("#")[0].rstrip(".,;:!?)*")
        if os.path.isfile(target := os.path.realpath(path.parent / os.path.expanduser(name))):
            yield Path(target)


def _may_follow(target: Path, project: Path) -> bool:
    if is_secret_path(target) or ".git" in target.parts:
        return False
    return target.is_relative_to(project) or target.name.lower() in SHAREABLE


class PromptSection(Feature):
    """A part of the system prompt. It enters that when an epoch begins, so it survives compaction word for word.

    A change during an epoch is appended as a note, which keeps the provider's cache warm.
    """

    @cached_property
    def _told(self) -> Slot[dict[str, int]]:
        """A digest of each section as the model was last told it."""
        return Slot(f"told.{type(self).__name__.lower()}", dict[str, int], {})

    def sections(self) -> dict[str, str]:
        """The text as it is now, by heading."""
        raise NotImplementedError

    def fitted(self, sections: dict[str, str]) -> dict[str, str]:
        """The sections, cut to a budget."""
        return sections

    def instructions(self) -> str:
        sections = self._redacted()
        self._mark_told(sections)
        return "\n\n".join(f"# {heading}\n{text}" for heading, text in self.fitted(sections).items())

    def before_turn(self, turn: Turn) -> None:
        self.announce(turn)

    def announce(self, turn: Turn) -> None:
        """Tell the model what has changed since it was last told."""
        if not turn.engine.state.epoch:
            return
        sections, told = self._redacted(), self.thread.get(self._told)
        for heading, text in self.fitted(sections).items():
            if told.get(heading) != _digest(sections[heading]):
                turn.note(f"# {heading}{' (replaces the earlier text)' if heading in told else ''}\n{text}")
        for heading in sorted(told.keys() - sections.keys()):
            turn.note(f"# {heading}\nThis was removed, and no longer applies.")
        self._mark_told(sections)

    def _redacted(self) -> dict[str, str]:
        """The sections, redacted before any cut, which could leave half a secret that no pattern knows."""
        return {heading: self.thread.redact(text) for heading, text in self.sections().items() if text}

    def _mark_told(self, sections: dict[str, str]) -> None:
        self.thread.set(self._told, {heading: _digest(text) for heading, text in sections.items()})


def _digest(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
