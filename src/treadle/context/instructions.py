"""The user's and the project's instruction files, and the personality."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from treadle.base.tokens import byte_length, fair_share, first_bytes
from treadle.context.section import PromptSection, read_source, with_imports
from treadle.context.skill_file import front_matter, listed, value_of
from treadle.kernel.state import Slot
from treadle.kernel.step import Step
from treadle.kernel.turn import Turn
from treadle.policy.rules import Rule
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call

KINDS = (("AGENTS.override", "AGENTS", "CLAUDE", ".claude/CLAUDE"), ("CLAUDE.local",), ("CONTEXT",))
"""From each group, a folder supplies the first file that has any text."""
OF_OTHER_AGENTS = (".agents/AGENTS.md", ".codex/AGENTS.md", ".claude/CLAUDE.md")
THIRD_PARTY = frozenset(("node_modules", "site-packages", ".git"))
MAX_COMMAND_WORDS = 40
PERSONALITIES = {
    "none": "",
    "concise": "Be terse: give the result, with no preamble or recap.",
    "friendly": "Be warm and encouraging, and explain your reasoning as to a teammate.",
    "pragmatic": "Be direct and practical: say what matters, name the trade-offs, and leave out pleasantries.",
}
REACHED = Slot[list[str]]("instructed_folders", list[str], [])
"""The folders below the working one whose instructions the work has reached."""
MATCHED = Slot[list[str]]("matched_rules", list[str], [])
"""The patterns of the files in `.claude/rules` that the work has matched."""


class Instructions(PromptSection):
    def __init__(self, thread: ThreadContext) -> None:
        super().__init__(thread)
        self._seen: set[str] = set()
        self._touched: list[str] = []
        self._awaited: set[str] = set()  # the patterns that would bring in another rule

    def sections(self) -> dict[str, str]:
        """The instructions, from the most general to the most particular."""
        thread = self.thread
        sections = dict(self._personal()) if thread.agent.personal else {}
        reached = (thread.workspace / name for name in thread.get(REACHED))
        for folder in dict.fromkeys((*project_folders(thread), *reached)):
            below = folder.relative_to(thread.workspace)
            where = f", for the files under {below}/" if below.parts else ""
            for file in self._files_in(folder):
                for path, text in with_imports(*file, self.thread.warn_once, thread.workspace):
                    name = path.relative_to(thread.workspace) if path.is_relative_to(thread.workspace) else path
                    sections[f"Instructions from {name}{where}"] = text
        return sections | dict(self._rules())

    def fitted(self, sections: dict[str, str]) -> dict[str, str]:
        # As many bytes as the window has tokens are about a quarter of it.
        setting, window = self.thread.settings.instructions_budget, self.thread.model.window
        cap = fair_share(map(byte_length, sections.values()), min(setting, window))
        remedy = "Raise `instructions_budget` to keep more." if setting < window else "The model's window is small."
        return {heading: self._cut(heading, text, cap, remedy) for heading, text in sections.items()}

    def instructions(self) -> str:
        personality = self.thread.settings.personality.strip()
        tone = PERSONALITIES.get(personality.lower(), personality)
        return "\n\n".join(filter(None, (tone and f"Your tone: {tone}", super().instructions())))

    def before_turn(self, turn: Turn) -> None:
        self._seen.clear()  # a file may have appeared, or an undo taken back the step that reached it
        super().before_turn(turn)

    def after_step(self, turn: Turn, step: Step) -> None:
        ran = (call for call in step.calls if call.began and isinstance(call, Call))
        self._touched += (path for call in ran for path in _places(call) if path not in self._seen)

    def before_step(self, turn: Turn) -> None:
        touched, self._touched = self._touched, []
        known = self.thread.get(REACHED)
        if found := [name for path in touched for name in self._new_folders(path) if name not in known]:
            self.thread.set(REACHED, sorted({*known, *found}))
        paths = [Path(os.path.normpath(self.thread.cwd / path)) for path in touched if self._awaited]
        if matched := [it for it in self._awaited if any(_matches(it, path, self.thread.workspace) for path in paths)]:
            self.thread.set(MATCHED, sorted({*self.thread.get(MATCHED), *matched}))
        if found or matched:
            self.announce(turn)

    def _rules(self) -> Iterator[tuple[str, str]]:
        """Claude Code's rules. One that has `paths` waits until the work names such a file."""
        self._awaited, warn = set(), self.thread.warn_once
        for place in (place for place in reversed(self.thread.project.setup.places) if place.kind == "rules"):
            for file in place.files(warn):
                fields, body = front_matter(read_source(file, warn, place.project))
                patterns = listed(value_of(fields.get("paths", "")))
                if patterns and {*patterns}.isdisjoint(self.thread.get(MATCHED)):
                    self._awaited.update(patterns)
                    continue
                where = f", for {', '.join(patterns)}" if patterns else ""
                for path, text in with_imports(file, body, warn, place.project):
                    yield f"Instructions from {str(path).removeprefix(f'{place.project}/')}{where}", text

    def _new_folders(self, touched: str) -> Iterator[str]:
        """The folders with instructions on the way to a path, that work had not reached."""
        self._seen.add(touched)
        place = os.path.normpath(os.path.join(self.thread.cwd, touched))
        if os.path.dirname(place) == str(self.thread.workspace) and not os.path.isdir(place):
            return  # as for most words of a command
        folder, path = self.thread.workspace, Path(place)
        for name in path.relative_to(folder).parts if path.is_relative_to(folder) else ():
            folder /= name
            if name in THIRD_PARTY or not os.path.isdir(folder):
                return
            if (key := f"{folder}/") not in self._seen:
                self._seen.add(key)
                if any(self._files_in(folder)):
                    yield str(folder.relative_to(self.thread.workspace))

    def _personal(self) -> Iterator[tuple[str, str]]:
        own = [self.thread.folders.config / name for name in ("AGENTS.md", "agents.md", "CLAUDE.md")]
        for path in (*own, *(Path.home() / name for name in OF_OTHER_AGENTS)):
            if text := read_source(path, self.thread.warn_once):
                for source, words in with_imports(path, text, self.thread.warn_once):
                    yield f"The user's own instructions, from {source}", words
                return

    def _files_in(self, folder: Path) -> Iterator[tuple[Path, str]]:
        # Below the root, `agents.md` and `context.md` are more likely pages of a manual.
        spellings = (str, str.lower, str.title) if folder == self.thread.workspace else (str,)
        for stems in KINDS:
            names = (name for stem in stems for name in (*(f"{spell(stem)}.md" for spell in spellings), f"{stem}.MD"))
            for name in names:
                if text := read_source(folder / name, self.thread.warn_once, self.thread.workspace):
                    yield folder / name, text
                    break

    def _cut(self, heading: str, text: str, cap: int, remedy: str) -> str:
        if byte_length(text) <= cap:
            return text
        start = first_bytes(text, cap)
        kept = start[: start.rfind("\n", len(start) // 2) + 1] or start
        line = kept.count("\n") + 1
        loss = f"{byte_length(text) - byte_length(kept):,} bytes were cut, from line {line} on"
        self.thread.warn_once(f"{heading}: {loss}. {remedy}")
        return f"{kept}\n[Over the size budget: {loss}. Read the file for the rest.]"


def project_folders(thread: ThreadContext) -> list[Path]:
    """The folders from the root of the project down to the working folder."""
    return [folder for folder in (*reversed(thread.cwd.parents), thread.cwd) if folder.is_relative_to(thread.workspace)]


def _matches(pattern: str, path: Path, workspace: Path) -> bool:
    if braces := re.fullmatch(r"(.*)\{([^{}]*)\}(.*)", pattern) if pattern.count("{") < 5 else None:
        return any(_matches(braces[1] + choice + braces[3], path, workspace) for choice in braces[2].split(","))
    return Rule(pattern, "read", re.sub("^/", "./", pattern)).allows_path(path, workspace)


def _places(call: Call) -> Iterator[str]:
    """The paths that a call names. For a command, any word may be one."""
    yield from (effects := call.effects).paths
    if script := effects.script:
        commands = (*script.commands, *script.reads, *script.writes)
        words = (os.path.join(effects.workdir, word[:500]) for command in commands for word in command.words)
        yield from islice(words, MAX_COMMAND_WORDS)
