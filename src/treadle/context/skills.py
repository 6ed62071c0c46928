"""Finds skills, names them to the model, and loads one when it is wanted."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from treadle.base.config.folders import stamp_of
from treadle.base.tokens import byte_length, fair_share, first_bytes
from treadle.context.instructions import project_folders
from treadle.context.section import FENCED, PromptSection, read_source
from treadle.context.skill_file import SKILL_OPENING, Skill, built_in_skill, parse_skill, skill_name
from treadle.kernel.errors import ToolError
from treadle.kernel.messages import Message, note
from treadle.kernel.turn import Turn
from treadle.runtime.function import tool
from treadle.runtime.thread import ThreadContext
from treadle.runtime.toolbox import Toolbox

BUILT_IN = ("init", "review", "commit")
PLACES = (".treadle/skills", ".agents/skills", ".claude/skills", "skills")
MAX_DEPTH = 3
MAX_FOLDERS = 2_000
MAX_LOADED_SKILLS = 50
LIST_BUDGET = 8_000
MENTION = FENCED + r"|(?<![\w/$.~:<\\-])[/$](?P<name>\w[\w.:-]*+)(?!/)"


class Skills(PromptSection):
    def __init__(self, thread: ThreadContext, toolbox: Toolbox, servers: Callable[[], Sequence[str]]) -> None:
        """`servers` gives the names of the MCP servers that a skill may need."""
        super().__init__(thread)
        self._toolbox, self._servers = toolbox, servers
        self._parsed: dict[Path, tuple[object, Skill | None]] = {}

    def list(self) -> Sequence[Skill]:
        """Every skill, as it is on the disk now. For one name, the nearest wins: project, then user, then built in."""
        return [*self._by_name().values()]

    @tool(kind="think", reach="thread", read_only=True, safe=True)
    def skill(self, name: str) -> str:
        """Load a skill: instructions for one kind of task, with the skills that it depends on."""
        known = self._by_name()
        if not (skill := known.get(skill_name(name))):
            raise ToolError(f"There is no skill `{name}`. Choose from: {', '.join(known)}.")
        if skill.user_only:
            raise ToolError(f"The skill `{skill.name}` loads only when the user writes /{skill.name}.")
        return self._render({skill.name: ""}, known)

    def sections(self) -> dict[str, str]:
        has_tool = self._toolbox.permits(self.skill)
        how = "load it first with the `skill` tool" if has_tool else "read its file first"
        entries = {
            f"- {skill.name}: " if has_tool else f"- {skill.name} ({skill.path}): ": skill.description
            for skill in self.list()
            if not skill.user_only and (has_tool or skill.path)
        }
        return {f"Skills. When one fits the task, {how}": self._within_budget(entries)}

    def on_input(self, turn: Turn, message: Message) -> Message:
        text = message.text
        if message.kind != "note" and ("/" in text or "$" in text):
            known, wanted = self._by_name(), dict[str, str]()
            for mention in re.finditer(MENTION, text):
                word = mention["name"] or ""
                variable = mention[0].startswith("$") and word.isupper()
                if (name := word.rstrip(".:-").lower()) in known and not variable:
                    wanted.setdefault(name, text[mention.end() : mention.end() + 2_000].strip())
            if wanted:
                turn.offer(note(f"The user mentioned a skill. Follow it.\n{self._render(wanted, known)}"))
        return message

    def _render(self, wanted: dict[str, str], known: dict[str, Skill]) -> str:
        """The skills that are `wanted`, with their arguments, each after those that it depends on."""
        loaded: dict[str, Skill] = {}
        problems: list[str] = []

        def visit(skill: Skill, trail: tuple[str, ...]) -> None:
            if skill.name in trail:
                problems.append(f"Skills depend on each other in a cycle: {' -> '.join((*trail, skill.name))}.")
            elif len(loaded) + len(trail) >= MAX_LOADED_SKILLS:
                problems.append(f"The skill `{skill.name}` was not loaded: {MAX_LOADED_SKILLS} is the most at once.")
            elif skill.name not in loaded:
                problems.extend(self._problems(skill, known))
                for name in filter(known.__contains__, skill.skills):
                    visit(known[name], (*trail, skill.name))
                loaded[skill.name] = skill

        for name in wanted:
            visit(known[name], ())
        for problem in problems:
            self.thread.warn_once(problem)
        return "\n".join((*(_block(skill, wanted.get(name, "")) for name, skill in loaded.items()), *problems))

    def _problems(self, skill: Skill, known: dict[str, Skill]) -> Iterator[str]:
        if reason := skill.deprecated:
            yield f"The skill `{skill.name}` is deprecated{'.' if reason.lower() in ('true', 'yes') else f': {reason}'}"
        for name in skill.skills:
            if name not in known:
                yield f"The skill `{skill.name}` needs the skill `{name}`, which is missing."
        for name in skill.servers:
            if name not in self._servers():
                yield f"The skill `{skill.name}` needs the MCP server `{name}`, which is not configured."

    def _within_budget(self, entries: dict[str, str]) -> str:
        """The list of skills, cut to fit. Descriptions are shortened first, and only then are names left out."""
        budget, labels = min(LIST_BUDGET, self.thread.model.window // 4), []
        for label in entries:
            if budget < byte_length(label) + 1:
                break
            budget -= byte_length(label) + 1
            labels.append(label)
        cap = fair_share((byte_length(entries[label]) for label in labels), budget)
        lines = [label + first_bytes(entries[label], cap) for label in labels]
        if left_out := len(entries) - len(labels):
            self.thread.warn_once(f"{left_out} skills do not fit in the prompt. They still load when you mention them.")
            lines.append(f"({left_out} more are not listed.)")
        return "\n".join(lines)

    def _by_name(self) -> dict[str, Skill]:
        found: dict[str, Skill] = {}
        for root, project in self._roots():
            for path in self._files_under(root):
                if skill := self._read(path, project):
                    found.setdefault(skill.name, skill)
        return found | {name: built_in_skill(name) for name in BUILT_IN if name not in found}

    def _roots(self) -> Iterator[tuple[str, Path | None]]:
        thread = self.thread
        for folder in reversed(project_folders(thread)):
            yield from ((f"{folder}/{place}", thread.workspace) for place in PLACES)
        if thread.agent.personal:
            yield f"{thread.folders.config}/skills", None
            yield from ((os.path.expanduser(f"~/{place}"), None) for place in PLACES)

    def _files_under(self, root: str) -> Iterator[Path]:
        folders = [(root, 0)]
        for visited, (folder, depth) in enumerate(folders):
            if visited == MAX_FOLDERS:
                self.thread.warn_once(f"Looked for skills in only the first {MAX_FOLDERS:,} folders of {root}.")
                return
            with suppress(OSError), os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
                if depth and (file := next((e for e in entries if e.name.lower() == "skill.md"), None)):
                    yield Path(file)
                elif depth < MAX_DEPTH:
                    inner = (e.path for e in entries if e.name != "node_modules" and not e.name.startswith("."))
                    folders.extend((path, depth + 1) for path in inner if os.path.isdir(path))

    def _read(self, path: Path, project: Path | None) -> Skill | None:
        stamp = stamp_of(path)
        if path not in self._parsed or self._parsed[path][0] != stamp:
            text = read_source(path, self.thread.warn_once, project)
            self._parsed[path] = stamp, parse_skill(path, text) if text else None
        return self._parsed[path][1]


def _block(skill: Skill, arguments: str) -> str:
    folder = f"Paths in this skill are relative to {skill.path.parent}\n" if skill.path else ""
    servers = f"`find_tools` finds the tools of its MCP servers: {', '.join(skill.servers)}\n" if skill.servers else ""
    return f'{SKILL_OPENING}"{skill.name}">\n{folder}{servers}{skill.body.replace("$ARGUMENTS", arguments)}\n</skill>'
