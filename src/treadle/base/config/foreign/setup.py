"""`Setup`: where other agents keep their files, what came of reading them, and what was left unused."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from treadle.base.config import managed
from treadle.base.config.folders import real_path
from treadle.base.config.layers import Layer, checked, merged, parsed_file
from treadle.base.config.mcp import ServerLists
from treadle.base.config.settings import BUILT_IN, RULES
from treadle.kernel.errors import ConfigError

MAX_FOLDERS = 2_000
UNTRUSTED = "the project is not trusted as it is now. Look it over, then run: treadle trust"
UNKNOWN, SHADOWED = "Treadle has nothing like it", "another of that name comes first"


def home_of(agent: str) -> Path:
    return real_path(os.getenv("CLAUDE_CONFIG_DIR" if agent == "claude" else "CODEX_HOME") or f"~/.{agent}")


def machine_folder() -> Path:
    """The folder of an organisation's settings for Claude Code, which lies beside that of those for Treadle."""
    return managed.FILE.parents[1] / ("ClaudeCode" if sys.platform == "darwin" else "claude-code")


class Place(NamedTuple):
    """A folder of `skills`, `commands`, `prompts`, `agents` or `rules`, and the project or plugin that supplies it."""

    kind: str
    path: Path
    project: Path | None = None
    prefix: str = ""
    plugin: Path | None = None

    def files(self, warn: Callable[[str], object] = str) -> Iterator[Path]:
        """Its Markdown files. Of skills that is the `SKILL.md` of each folder, up to three levels down."""
        yield from filter(os.path.isfile, [self.path])
        for visited, (folder, inner, names) in enumerate(os.walk(self.path, followlinks=True)):
            if visited == MAX_FOLDERS:
                warn(f"Looked for {self.kind} in only the first {MAX_FOLDERS:,} folders of {self.path}.")
                return
            skills, depth = self.kind == "skills", folder.removeprefix(str(self.path)).count("/")
            wanted = (it for it in names if (it.lower() == "skill.md" and depth) or not skills)
            yield from (found := sorted(Path(folder, it) for it in wanted if it.lower().endswith(".md")))
            deeper = not (skills and (found or depth == 3))
            inner[:] = sorted(it for it in inner if deeper and it != "node_modules" and it[0] != ".")


class Setup(msgspec.Struct):
    """What Claude Code's and Codex's files say for one working folder. It is empty until they are read into it."""

    workspace: Path
    cwd: Path
    trusted: bool
    personal: bool = False
    own: Layer = {}
    managed: Layer = {}
    """Treadle's own settings, and the machine's. Both come before anything here."""
    layer: Layer = {}
    granted: dict[Path, Layer] = {}
    """The part of `layer` that needs trust, by the project's file that gives it."""
    of_project: set[Path] = set()
    places: list[Place] = []
    server_lists: ServerLists = msgspec.field(default_factory=ServerLists)
    findings: dict[tuple[Path, str], dict[str, bool]] = {}
    """By its file and the reason why it is not used, if any: each thing, and whether the user must hear of it."""

    def folders(self, agent: str) -> dict[Path, Path | None]:
        """An agent's folders, from the nearest to the user's. Each of the project's comes with the workspace."""
        above, home = (f for f in (self.cwd, *self.cwd.parents) if f.is_relative_to(self.workspace)), home_of(agent)
        found: dict[Path, Path | None] = {folder / f".{agent}": self.workspace for folder in above} | {home: None}
        self.of_project.update(filter(found.get, found))
        return {folder: own for folder, own in found.items() if (own or self.personal) and os.path.isdir(folder)}

    @contextmanager
    def reading(self, file: Path, what: str, *, guard: bool = False) -> Iterator[Callable[..., None]]:
        """A block that reads one thing, and is given `use`. What it raises is the reason why that is not used."""
        try:
            yield partial(self._use, file, what)
        except (ValueError, ConfigError, OSError, SyntaxError, RecursionError) as error:
            reason = str(error).removeprefix(f"{file}: ")
            self.note(file, what, reason, guard=reason == UNTRUSTED or (guard and reason != SHADOWED))

    def load(self, file: Path, parse: Callable[[str], Any], language: str) -> dict[str, Any]:
        """A settings file's table. One that cannot be read counts as a lost guard, since it may hold any."""
        with self.reading(file, "everything", guard=True):
            return msgspec.convert(parsed_file(file, parse, language) if os.path.isfile(file) else {}, dict[str, Any])
        return {}

    def note(self, file: Path, what: str, reason: str = UNKNOWN, *, guard: bool = False) -> None:
        self.findings.setdefault((file, reason.rstrip(".")), {})[what] = guard

    def note_unused(self, file: Path, unused: dict[str, bool]) -> None:
        """Note the unused keys of a server's entry."""
        for what, guard in unused.items():
            self.note(file, what, guard=guard)

    def warnings(self) -> Iterator[str]:
        """The guards that do not hold, and what waits for trust."""
        for (file, reason), things in self.findings.items():
            if lost := sorted(filter(things.get, things), key=lambda what: "hooks" not in what):
                yield f"Not used from {file}: {', '.join(lost[:8])}{' and more' if lost[8:] else ''}, because {reason}."

    def _use(self, file: Path, what: str, layer: Layer, *, restricts: bool = False) -> None:
        """Take settings. Of a project, those that do more than restrict need trust."""
        layer = checked(layer, "in Treadle's terms")
        if fixed := layer.keys() & self.managed.keys() - {*RULES, "hooks"}:
            raise ValueError(f"this machine's settings fix `{fixed.pop()}`")
        for table, built_in in (("mcp_servers", ()), ("profiles", (*BUILT_IN, "explore"))):
            if {*layer.get(table, ())} & {*built_in, *self.own.get(table, ()), *self.layer.get(table, ())}:
                raise ValueError(SHADOWED)
        if not restricts and file.parent in self.of_project:
            if (below := file.parent.parent != self.workspace) or not self.trusted:
                raise ValueError("only the settings at a project's root can be trusted" if below else UNTRUSTED)
            self.granted[file] = merged(self.granted.get(file, {}), layer)
        self.layer = merged(self.layer, layer)
        self.note(file, what, "")
