"""Notes that last from one thread to the next: a Markdown file for each project, which the user may edit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from treadle.base.config.folders import folder_key, private_folder, write_private
from treadle.base.descriptors import locked
from treadle.base.tokens import byte_length, first_bytes
from treadle.context.section import PromptSection, read_source
from treadle.kernel.errors import ConfigError, ToolError
from treadle.runtime.function import tool

MAX_MEMORY_BYTES = 8_000


class Memory(PromptSection):
    @property
    def path(self) -> Path:
        return self.thread.folders.data / "memory" / f"{folder_key(self.thread.root.checkout)}.md"

    @property
    def text(self) -> str:
        return read_source(self.path, self.thread.warn_once) if self.thread.agent.personal else ""

    def add(self, note: str) -> None:
        line = "- " + self.thread.redact(" ".join(note.split()).removeprefix("- "))
        if not note.strip():
            raise ConfigError("There is nothing to remember: the note is empty.")
        with self._editing() as lines:
            if line.encode() in map(bytes.strip, lines):
                return
            if sum(map(len, lines)) + len(lines) + byte_length(line) > MAX_MEMORY_BYTES:
                advice = "Shorten the note, or remove another first."
                raise ConfigError(f"Memory holds {MAX_MEMORY_BYTES:,} bytes. {advice}")
            lines.append(line.encode())

    def remove(self, words: str) -> None:
        """Remove the one note that is, or contains, `words`."""
        wanted = words.strip().removeprefix("- ").encode()
        with self._editing() as lines:
            matching = [line for line in lines if wanted and wanted in line]
            matching = [line for line in matching if line.strip().removeprefix(b"- ") == wanted] or matching
            if len(set(matching)) != 1:
                raise ConfigError(f"{len(matching)} notes contain those words. Quote enough to pick out one.")
            lines[:] = [line for line in lines if line != matching[0]]

    @tool(kind="think", reach="thread", deferred=True)
    def memory(
        self,
        action: Literal["add", "remove", "list"],
        text: Annotated[str, "The note to add, or words from the one to remove"] = "",
    ) -> str:
        """Remember a lasting fact or preference for later threads in this project, or forget one."""
        if action == "list":
            return self.text or "Memory is empty."
        if self.thread.read_only:
            raise ToolError("This thread is read-only, so memory cannot change.")
        try:
            (self.add if action == "add" else self.remove)(text)
        except ConfigError as error:
            raise ToolError(str(error)) from None
        return f"{'Added to' if action == 'add' else 'Removed from'} {self.path}"

    def sections(self) -> dict[str, str]:
        return {"Memory: your notes from earlier threads, which may be out of date": self.text}

    def fitted(self, sections: dict[str, str]) -> dict[str, str]:
        most = min(MAX_MEMORY_BYTES, self.thread.model.window // 4)
        if any(byte_length(text) > most for text in sections.values()):
            self.thread.warn_once(f"The model is given only the first {most:,} bytes of {self.path}.")
        return {heading: first_bytes(text, most) for heading, text in sections.items()}

    @contextmanager
    def _editing(self) -> Iterator[list[bytes]]:
        """The file's lines, to change under a lock. They stay bytes, so that what the user wrote is kept as it is."""
        if not self.thread.agent.personal or not self.thread.journal_path:
            raise ConfigError("Memory is not kept here: the thread is ephemeral, or runs without personal settings.")
        with locked(private_folder(self.path.parent)):
            yield (lines := self.path.read_bytes().splitlines() if self.path.exists() else [])
            write_private(self.path.resolve(), b"".join(line + b"\n" for line in lines))
