"""The scratch copy in which a thread is replayed, and the folder that keeps a thread with its starting files."""

import os
import re
import shutil
from pathlib import Path

import msgspec

from treadle.api.agent import Agent, StrPath
from treadle.base.config.folders import Folders, private_folder, workspace_of
from treadle.base.git import run_git
from treadle.base.scratch import Scratch
from treadle.base.secrets import is_secret_path
from treadle.journal.transcript import Transcript
from treadle.kernel.errors import ConfigError
from treadle.runtime.undo.checkpoints import Checkpoints
from treadle.workspace.finder import walk
from treadle.workspace.worktree import Worktree


class Origin(msgspec.Struct, frozen=True):
    """`origin.json` in a saved folder."""

    workspace: str
    version: int = 1


class ReplayWorkspace(msgspec.Struct, frozen=True):
    transcript: Transcript
    workspace: Path
    """Where the thread ran."""
    root: Path
    """What stands for that now."""
    missing: tuple[str, ...] = ()

    @property
    def cwd(self) -> Path:
        return self.root / self.transcript.cwd.relative_to(self.workspace)

    def moved(self, text: str) -> str:
        """The text with the workspace's paths pointing into the copy."""
        return re.sub(rf"(?<![\w.]){re.escape(str(self.workspace))}(?![\w.-])", lambda _: str(self.root), text)


def set_stage(saved: Path, scratch: Path, files: Path | None = None, home: StrPath | None = None) -> ReplayWorkspace:
    """Fill `scratch` with the thread's starting files: those given, those saved with it, or its checkpoints."""
    transcript = Transcript(saved)
    workspace = _workspace(saved, transcript)
    root = scratch / (workspace.name or "root")
    if files or (saved / "files").is_dir():
        if not (source := files or saved / "files").is_dir():
            raise ConfigError(f"{source} is not a folder.")
        shutil.copytree(source, root, symlinks=True, ignore=shutil.ignore_patterns(".git"))
        stage = ReplayWorkspace(transcript, workspace, root)
    else:
        stage = ReplayWorkspace(transcript, workspace, root, _restore(transcript, root, home))
    stage.cwd.mkdir(parents=True, exist_ok=True)
    if ((source := files or workspace) / ".git").exists() and not (saved / "files").is_dir():
        with Worktree(source.resolve(), Folders.find(home)) as copy:  # for a repository with the same history
            shutil.move(copy.root / ".git", root / ".git")
    elif stage.cwd != root:  # only a repository makes a folder above the working one the workspace
        run_git("--git-dir=.git", "--work-tree=.", "init", "--template=", cwd=root, writable=[root]).check_returncode()
    return stage


def save_replay(journal: StrPath, folder: StrPath, files: StrPath | None = None) -> None:
    """Keep a thread with its starting files, so that it replays anywhere. Secret and ignored files are left out."""
    journal, folder, files = Path(journal), Path(folder), Path(files) if files else None
    if folder.exists() and any(folder.iterdir()):
        raise ConfigError(f"{folder} is not empty.")
    with Scratch(Folders.find()) as scratch:
        stage = set_stage(journal, scratch.readable, files)
        private_folder(folder / "files")
        for path in walk(stage.root, require_git=False, read_parents_ignores=False):
            name = path.relative_to(stage.root)
            if ".git" not in name.parts and (path.is_symlink() or path.is_file()) and not is_secret_path(name):
                private_folder((folder / "files" / name).parent)
                shutil.copy2(path, folder / "files" / name, follow_symlinks=False)
    shutil.copy(stage.transcript.journal, folder / "journal.jsonl")
    for transcript in stage.transcript.sub_agents():
        shutil.copy(transcript.journal, private_folder(folder / "agents"))
    (folder / "origin.json").write_bytes(msgspec.json.encode(Origin(str(stage.workspace))) + b"\n")


def _workspace(saved: Path, transcript: Transcript) -> Path:
    if not (origin := saved / "origin.json").exists():
        return workspace_of(transcript.cwd)
    try:
        workspace = Path(msgspec.json.decode(origin.read_text("utf-8-sig"), type=Origin).workspace)
    except msgspec.DecodeError as error:
        raise ConfigError(f"{origin}: {error}") from None
    return workspace if transcript.cwd.is_relative_to(workspace) else transcript.cwd


def _restore(transcript: Transcript, root: Path, home: StrPath | None) -> tuple[str, ...]:
    if not os.path.isdir(transcript.cwd):
        raise ConfigError(f"The thread's folder {transcript.cwd} is gone. Name its starting files with --files DIR.")
    with Agent(transcript.cwd, home=home) as agent, agent.resume(transcript.id) as thread:
        return tuple(caveat.path for caveat in thread.feature(Checkpoints).restore_start(root))
