"""The changes that one call means to make. They are all worked out before the first is made."""

from __future__ import annotations

import errno
import json
import os
import re
import stat
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from treadle.base.access import SandboxUnavailable
from treadle.base.diff import unified
from treadle.kernel.errors import ToolError
from treadle.kernel.messages import Diff, Message, ToolResult
from treadle.runtime.tool import Call
from treadle.tools.files import notebook
from treadle.tools.files.document import Finder, readable
from treadle.tools.files.files import Files
from treadle.tools.files.matching import replacements
from treadle.tools.files.patch import FilePatch, hunk_replacements, parse
from treadle.tools.files.transaction import MAX_FILE_BYTES, MakeFolder, Move, Write, contents, missing, status

if TYPE_CHECKING:
    from treadle.sandbox.runner_client import SandboxFiles

Planner = Callable[["Changes"], str]
"""Adds a call's changes, and describes them for the model."""

_DEFINITION = rb"(?m)^[ \t]*(?:async def|def|class) (\w+)"
MAX_CHECKED_BYTES = 1 << 18


class Changes:
    """The steps and diffs of one call. The parameters of `write`, `edit` and `patch` are those of their tools."""

    def __init__(self, files: Files, disk: SandboxFiles, *, copying: bool = False) -> None:
        self.files, self.disk = files, disk
        self._copying = copying
        """Whether a move is a copy and a deletion, as it must be between file systems."""
        self.steps: list[MakeFolder | Write | Move] = []
        self.diffs: list[Diff] = []
        self.found: dict[str, bytes] = {}
        """What is on the disk, by real path."""
        self.planned: dict[str, bytes | None] = {}
        """What will be."""
        self.edited: dict[str, bytes] = {}
        """What the editor holds, where that has not been saved. An edit starts from it, and so saves it."""
        self._folders: set[str] = set()

    def write(self, path: str, content: str, encoding: str | None = None) -> str:
        if path.endswith("/"):
            raise ToolError(f"{path} names a folder. Write a file in it, and the folder is made too.")
        if (before := self._contents(real := self._real(path))) is None:
            self._write(real, None, self.files.document(real, b"", encoding).rewritten(content))
            return f"Created {path}"
        self._require_fresh(path, real)
        document = self.files.document(real, before, encoding)
        if self.files.thread.profile.brief and document.text.endswith("\n") and content[-1:] not in ("", "\n"):
            content += "\n"  # `read` does not show the last newline, so a small model leaves it out
        after = document.rewritten(content)
        del document  # the diff needs its memory
        self._write(real, before, after)
        unseen = before and real in self.found and not self.files.has_stamp(real)
        return f"Wrote {path}" + (f", in place of {len(before):,} bytes that you had not read" if unseen else "")

    def edit(self, path: str, old_text: str, new_text: str, replace_all: bool, encoding: str | None) -> str:
        if not old_text and self._contents(self._real(path)) is None:
            return self.write(path, new_text, encoding)
        count = self.replace(path, lambda text: replacements(text, old_text, new_text, every=replace_all), encoding)
        return f"Edited {path}" + (f" in {count} places" if count > 1 else "")

    def patch(self, patch: str) -> str:
        done = []
        for section in parse(patch):
            try:
                done.append(self._section(section))
            except ToolError as error:
                raise ToolError(f"No file was changed. In {section.path}: {error}") from None
        return "\n".join(done)

    def replace(self, name: str, find: Finder, encoding: str | None = None) -> int:
        """Change parts of a file. That is safe though it changed since it was read, as all else in it is kept."""
        if (before := self._contents(path := self._real(name))) is None:
            raise missing(self.disk, name, path)
        data = before if path in self.planned else self.edited.get(path, before)
        if (document := self.files.document(path, data, encoding)).binary:
            raise ToolError(f"{name} is not a text file. Change it with a program in the shell.")
        found = notebook.in_cells(document.text, find) if name.endswith(notebook.SUFFIX) else find(document.text)
        if len(before) + sum(len(new) - (end - start) for start, end, new in found) > MAX_FILE_BYTES:
            raise ToolError(f"{name} would grow beyond {MAX_FILE_BYTES >> 20} MB. Change it in the shell.")
        after, count = document.replaced(found), len(found)
        del document, found  # the diff needs their memory
        self._write(path, before, after)
        return count

    def _section(self, section: FilePatch) -> str:
        name = section.path
        if section.action == "add":
            return self.write(name, section.content)
        if section.action == "delete":
            self._move(name, None)
            return f"Deleted {name}"
        if section.hunks:
            self.replace(name, lambda text: hunk_replacements(text, section.hunks))
        if section.move_to is None or self._entry(section.move_to) == self._entry(name):
            return f"Edited {name}"
        self._move(name, section.move_to)
        return f"Moved {name} to {section.move_to}"

    def _move(self, name: str, new_name: str | None) -> None:
        """Move a file or link, or with no `new_name` delete it."""
        path = self._entry(name)
        entry = None if path in self.planned else status(self.disk, path, follow=False)
        is_link = entry and stat.S_ISLNK(entry.st_mode)
        if (data := b"" if is_link else self._contents(path)) is None:
            raise missing(self.disk, name, path)
        if new_name is None:
            if not is_link:
                self._require_fresh(name, path)
            self._discard(path)
            self._show(path, data, None)
        else:
            target = self._entry(new_name)
            if self.planned.get(target, status(self.disk, target, follow=False)) is not None:
                raise ToolError(f"{new_name} exists already. Delete it earlier in the patch, or choose another name.")
            self._make_folder(os.path.dirname(target))
            if self._copying and not is_link:
                found = status(self.disk, path)
                self.steps.append(Write(target, None, data, stat.S_IMODE(found.st_mode) if found else None))
                self._discard(path)
            else:
                self.steps.append(Move(path, target))
            self.planned[target] = self._contents(self._real(name)) if is_link else data
            source, shown = self.files.shown(path), self.files.shown(target)
            self.diffs.append(Diff(shown, unified(f"a/{source}", f"b/{shown}", "", "")))
        self.planned[path] = None

    def _discard(self, path: str) -> None:
        aside = os.path.join(os.path.dirname(path), f".deleted-{os.urandom(6).hex()}")
        self.steps.append(Move(path, aside, discard=True))

    def _write(self, path: str, before: bytes | None, after: bytes) -> None:
        if len(after) > MAX_FILE_BYTES:
            raise ToolError(f"A file that a tool writes may hold {MAX_FILE_BYTES >> 20} MB. Make it in the shell.")
        if before is None:
            self._make_folder(os.path.dirname(path))
        if before != after:
            self.steps.append(Write(path, before, after))
            self._show(path, before, after)
        self.planned[path] = after

    def _make_folder(self, path: str) -> None:
        if self.planned.get(path) is not None:
            raise ToolError(f"{self.files.shown(path)} cannot be both a file and a folder.")
        if path not in self._folders:
            self._folders.add(path)
            if not status(self.disk, path):
                self._make_folder(os.path.dirname(path))
                self.steps.append(MakeFolder(path))

    def _show(self, path: str, before: bytes | None, after: bytes | None) -> None:
        name = self.files.shown(path)
        sides = ("/dev/null" if before is None else f"a/{name}", "/dev/null" if after is None else f"b/{name}")
        documents = (self.files.document(path, data or b"") for data in (before, after))
        old, new = ("(binary)\n" if document.binary else document.text for document in documents)
        self.diffs.append(Diff(name, readable(unified(*sides, old, new))))

    def _require_fresh(self, name: str, path: str) -> None:
        if path in self.found and self.files.is_stale(path, self.found[path]):
            raise ToolError(f"{name} has changed since you last saw it. Read it again, and keep what is new in it.")

    def _contents(self, path: str) -> bytes | None:
        if path in self.planned:
            return self.planned[path]
        if (data := contents(self.disk, path)) is not None:
            self.found[path] = data
            if (edited := self.files.as_edited(path, data)) != data:
                self.edited[path] = edited
        return data

    def _real(self, name: str) -> str:
        """Where a write to `name` lands. A link that the call has removed leads nowhere."""
        if self.planned and (entry := self._entry(name)) in self.planned:
            return entry
        return self.disk.resolve(self.files.absolute(name))

    def _entry(self, name: str) -> str:
        """As `_real`, but of a link it is the link itself."""
        folder, last = os.path.split(self.files.absolute(name))
        return os.path.join(self.disk.resolve(folder), last)


def apply_changes(files: Files, call: Call, plan: Planner) -> ToolResult:
    """Make a call's changes, all or none."""
    with files.disk(call) as disk:
        summary = plan(changes := Changes(files, disk))
        if changes.edited:
            reason = f"The editor has unsaved changes in {', '.join(map(files.shown, changes.edited))}."
            files.permissions.confirm(call, reason, changes.diffs)
            summary = plan(changes := Changes(files, disk))  # the user may have saved them before answering
        call.cancel.check()
        try:
            if changes.steps:
                files.commit(disk, changes.steps)
        except OSError as error:
            if error.errno != errno.EXDEV:  # only trying tells, since two mounts of one device count as two
                raise
            summary = plan(changes := Changes(files, disk, copying=True))
            files.commit(disk, changes.steps)
    for path, data in changes.planned.items():
        if path in changes.found and files.is_stale(path, changes.found[path]):
            summary += f"\n{files.shown(path)} has other changes too, made since you last saw it."
        elif data is not None:
            files.stamp(path, data)
    return call.result(summary if changes.steps else "Nothing changed: the file was like that.", diffs=changes.diffs)


def propose(plan: Callable[..., str], call: Call) -> list[Diff]:
    """The diffs for a prompt. What they were made from is stamped, so that approval covers no later contents."""
    files = call.thread.feature(Files)
    with suppress(ToolError, SandboxUnavailable), files.disk(call) as disk:
        plan(changes := Changes(files, disk), **call.arguments)
        for path, data in changes.found.items():
            if not files.has_stamp(path):
                files.stamp(path, data)
        return changes.diffs
    return []


def precheck(call: Call, name: str, plan: Callable[[Changes], object]) -> None:
    """Raise now what a streaming call is sure to raise. No rule has judged it, so only a file that was seen is read."""
    files = call.thread.feature(Files)
    if files.previewed == (key := f"{call.thread.state.steps} {call.id}"):
        return
    files.previewed = key
    # A file that is out of reach now may yet be granted to the whole call.
    with suppress(SandboxUnavailable), files.disk(call) as disk, suppress(OSError):
        if files.has_stamp(path := disk.resolve(files.absolute(name))) and disk.stat(path):
            plan(Changes(files, disk))


def checked(plan: Planner, name: str, changes: Changes, *, whole: bool) -> str:
    """The plan, refused if it replaces the `whole` of an unread file or breaks one, as a small model's often does."""
    summary = plan(changes)
    for path, after in changes.planned.items():
        before = changes.found.get(path, b"")
        if whole and before and not changes.files.has_stamp(path):
            raise ToolError(f"Not written: {name} exists already. Read it first.")
        if whole and name.endswith(".py"):
            _keep_definitions(name, before, after or b"", changes.files.thread.state.messages)
        # A file that did not parse before may be in a dialect that is unknown here.
        if (error := _syntax_error(name, after or b"")) and not _syntax_error(name, before):
            advice = "Call write with the complete, corrected file."
            raise ToolError(f"Not written: that would break {name} ({error}). {advice}")
    return summary


def _keep_definitions(name: str, before: bytes, after: bytes, messages: Sequence[Message]) -> None:
    """Refuse, once, to lose functions and classes that the user has not spoken of."""
    old, new = ({each.decode() for each in re.findall(_DEFINITION, data)} for data in (before, after))
    said = (word for message in messages if message.role == "user" for word in re.findall(r"\w+", message.text))
    if old - new and (lost := ", ".join(sorted(old.difference(new, said)))):
        refusal = f"Not written: that would delete {lost} from {name}. Call write with the complete file: old and new."
        if not any(refusal in result.output for message in messages for result in message.results):
            raise ToolError(refusal)


def _syntax_error(name: str, data: bytes) -> str | None:
    if not data or len(data) > MAX_CHECKED_BYTES:
        return None
    try:
        if name.endswith(".py"):
            with warnings.catch_warnings(action="ignore"):
                compile(data, name, "exec", dont_inherit=True)
        elif name.endswith(".json"):
            json.loads(data)
    except (SyntaxError, json.JSONDecodeError) as error:
        return f"{error.msg} in line {error.lineno}"
    except (ValueError, RecursionError, MemoryError):
        pass
    return None
