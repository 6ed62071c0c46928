"""Finds skills, names them to the model, and loads one when it is wanted."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

from treadle.base.config.folders import stamp_of
from treadle.base.config.foreign.setup import SHADOWED, Place
from treadle.base.shell.parser import parse
from treadle.base.tokens import byte_length, clipped, fair_share, first_bytes
from treadle.context.instructions import project_folders
from treadle.context.section import FENCED, PromptSection, read_source
from treadle.context.skill_file import (
    SKILL_OPENING,
    USED_KEYS,
    Skill,
    built_in_skill,
    is_guard,
    parse_skill,
    skill_name,
)
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ToolError
from treadle.kernel.messages import Message, note
from treadle.kernel.turn import Turn
from treadle.policy.action import Action
from treadle.policy.decide import Verdict, decide
from treadle.runtime.function import tool
from treadle.runtime.permissions import Permissions
from treadle.runtime.sandbox import ThreadSandbox
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call
from treadle.runtime.toolbox import Toolbox
from treadle.runtime.undo.checkpoints import Checkpoints

BUILT_IN = ("init", "review", "commit")
PLACES = (".treadle/skills", ".agents/skills", ".claude/skills", "skills")
INLINE_SECONDS = 120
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

    def note_findings(self) -> None:
        """Add to the set-up's findings each skill, and what of it is not used."""
        known, setup = self._by_name(), self.thread.project.setup
        for skill in self._all():
            setup.note(skill.place.path, f"/{skill.name}", "" if known[skill.name] is skill else SHADOWED)
            for key in sorted(skill.front_matter.keys() - USED_KEYS):
                setup.note(skill.place.path, f"the key `{key}`")

    @tool(kind="think", reach="thread", read_only=True, safe=True, advanced=("args",))
    def skill(self, call: Call, name: str, args: str = "") -> str:
        """Load a skill: instructions for one kind of task, with the skills that it depends on."""
        known = self._by_name()
        if not (skill := known.get(skill_name(name))):
            raise ToolError(f"There is no skill `{name}`. Choose from: {', '.join(known)}.")
        if skill.user_only:
            raise ToolError(f"The skill `{skill.name}` loads only when the user writes /{skill.name}.")
        return self._render({skill.name: args}, known, call.cancel, skill.name)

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
                if (name := word.rstrip(".:-").lower()) in known and name not in wanted and not variable:
                    wanted[name] = text[mention.end() :].strip()
            if wanted:
                rendered = self._render(wanted, known, turn.cancel, text.split()[0].removeprefix("/").lower())
                turn.offer(note(f"The user mentioned a skill. Follow it.\n{rendered}"))
        return message

    def _render(self, wanted: dict[str, str], known: dict[str, Skill], cancel: CancelToken, called: str) -> str:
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
        blocks = (self._block(it, wanted.get(name, ""), cancel, called=name == called) for name, it in loaded.items())
        return "\n".join((*blocks, *problems))

    def _block(self, skill: Skill, arguments: str, cancel: CancelToken, *, called: bool) -> str:
        folder, thread, servers = skill.path and skill.path.parent, self.thread, ", ".join(skill.servers)
        variables: dict[str, object] = {"PROJECT_DIR": thread.workspace, "SESSION_ID": thread.header.id}
        variables |= {"SKILL_DIR": folder, "PLUGIN_ROOT": skill.place.plugin}
        body = skill.filled(arguments, variables, partial(self._output, cancel), called=called)
        paths = f"Paths in this skill are relative to {folder}\n" if folder and skill.place.kind == "skills" else ""
        needs = servers and f"`find_tools` finds the tools of its MCP servers: {servers}\n"
        return f'{SKILL_OPENING}"{skill.name}">\n{paths}{needs}{body}\n</skill>'

    def _output(self, cancel: CancelToken, command: str) -> str:
        """What an inline command prints in the sandbox. One that the shell could not run unasked does not run."""
        thread, action = self.thread, Action("shell", command, self.thread.cwd, parse(command), starts_command=True)
        if decide(action, thread.feature(Permissions).policy()) != Verdict() or not self._toolbox.find(action.tool):
            thread.warn(refusal := f"[`{command}` was not run: it is denied, or needs approval.]")
            return refusal
        with thread.feature(Checkpoints).recording("A skill", sandboxed=True):
            done = thread.feature(ThreadSandbox).open().run(command, cancel, INLINE_SECONDS)
        text = thread.redact(done.text).strip()  # before the cut, which could leave half a secret
        return clipped(text, text, len(text), thread.output_limit) + ("" if done.code == 0 else "\n[It failed.]")

    def _problems(self, skill: Skill, known: dict[str, Skill]) -> Iterator[str]:
        if reason := skill.deprecated:
            yield f"The skill `{skill.name}` is deprecated{'.' if reason.lower() in ('true', 'yes') else f': {reason}'}"
        for key in (key for key, value in skill.front_matter.items() if is_guard(key, value)):
            yield f"The skill `{skill.name}` sets `{key}`, which Treadle does not enforce."
        for name in (name for name in skill.skills if name not in known):
            yield f"The skill `{skill.name}` needs the skill `{name}`, which is missing."
        for name in (name for name in skill.servers if name not in self._servers()):
            yield f"The skill `{skill.name}` needs the MCP server `{name}`, which is not configured."

    def _within_budget(self, entries: dict[str, str]) -> str:
        """The list of skills, cut to fit. Descriptions are shortened first, and only then are names left out."""
        budget, sizes = min(LIST_BUDGET, self.thread.model.window // 4), [byte_length(label) + 1 for label in entries]
        labels = [label for label, total in zip(entries, accumulate(sizes), strict=True) if total <= budget]
        budget -= sum(sizes[: len(labels)])
        cap = fair_share((byte_length(entries[label]) for label in labels), budget)
        lines = [label + first_bytes(entries[label], cap) for label in labels]
        if left_out := len(entries) - len(labels):
            self.thread.warn_once(f"{left_out} skills do not fit in the prompt. They still load when you mention them.")
            lines.append(f"({left_out} more are not listed.)")
        return "\n".join(lines)

    def _by_name(self) -> dict[str, Skill]:
        found: dict[str, Skill] = {}
        for skill in self._all():
            found.setdefault(skill.name, skill)
        return found | {name: built_in_skill(name) for name in BUILT_IN if name not in found}

    def _all(self) -> Iterator[Skill]:
        """The project's come first, and within each scope a skill comes before a command."""
        for place in sorted(dict.fromkeys(self._places()), key=lambda it: (not it.project, it.kind != "skills")):
            yield from filter(None, (self._read(path, place) for path in place.files(self.thread.warn_once)))

    def _places(self) -> Iterator[Place]:
        for folder in reversed(project_folders(thread := self.thread)):
            yield from (Place("skills", folder / name, thread.workspace) for name in PLACES)
        if thread.agent.personal:
            yield Place("skills", thread.folders.config / "skills")
            yield from (Place("skills", Path.home() / name) for name in PLACES)
        yield from (place for place in thread.project.setup.places if place.kind not in ("agents", "rules"))

    def _read(self, path: Path, place: Place) -> Skill | None:
        stamp = stamp_of(path)
        if path not in self._parsed or self._parsed[path][0] != stamp:
            text = read_source(path, self.thread.warn_once, place.project)
            self._parsed[path] = stamp, parse_skill(path, text, place) if text else None
        return self._parsed[path][1]
