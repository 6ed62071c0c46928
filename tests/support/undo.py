"""A workspace whose agent has one tool, which runs any script that the test gives it."""

import os
import re
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

from treadle import Checkpoints, tool
from treadle.base.inotify import MODIFY
from treadle.testing import call


def script_tool(root):
    @tool
    def script(text: str) -> str:
        """Run a shell script."""
        return subprocess.run(["bash", "-ec", text], cwd=root, check=True, capture_output=True, text=True).stdout

    return script


class Session:
    """A thread, with its checkpoints' methods as its own."""

    def __init__(self, project, *, resume=False, ephemeral=False, tools=(), **options):
        self.project = project
        self.agent = project.agent(tools=[script_tool(options.get("cwd", project.root)), *tools], **options)
        self.thread = self.agent.resume() if resume else self.agent.thread(ephemeral=ephemeral)
        self.warnings = []
        self.thread.listen(lambda event: event.type == "warning" and self.warnings.append(event.message))

    def __getattr__(self, name):
        return getattr(self.thread.feature(Checkpoints), name)

    def turn(self, *steps, prompt="go"):
        """Each step is a script or a call, and must succeed."""
        model = self.project.model
        model.replies(*(call("script", text=step) if isinstance(step, str) else step for step in steps), "done")
        finished = self.thread.run(prompt)
        assert finished.stop == "end_turn", finished.error
        for result in model.results[-len(steps) :] if steps else ():
            assert result.status == "success", result.output
        return finished

    @property
    def prompts(self):
        return [m.text for m in self.thread.state.messages if m.role == "user" and m.kind == "said"]

    def close(self):
        self.agent.close()


def tree(root, *, git=False):
    """Every path, with its mode and its bytes or target."""
    found = {}
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if git or name != ".git"]
        for path in (Path(folder, name) for name in (*folders, *files)):
            mode = path.lstat().st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else path.read_bytes() if stat.S_ISREG(mode) else None
            found[str(path.relative_to(root))] = (mode, content)
    return found


def paths(items):
    return [item.path for item in items]


def commit(project):
    if not (project.root / ".git").exists():
        project.git("init", "-q")
    project.git("add", "-A")
    project.git("commit", "-qm", "start")


def fill(project, count):
    """Enough files, and a watcher is started. More still, and git's index stands in for copies."""
    for number in range(count):
        project.write(f"bulk/{number // 50}/{number}.txt", f"file {number}\n")


def commit_many(project, index_version="2", count=520):
    """With an index that is plainly younger than its files, so that it vouches for them all."""
    fill(project, count)
    commit(project)
    project.git("update-index", "--index-version", index_version)
    index = project.root / ".git/index"
    os.utime(index, (index.stat().st_mtime + 1,) * 2)


def watched(project):
    """The project's folders in which this process watches for writes."""
    inodes = set()
    for descriptor in Path("/proc/self/fdinfo").iterdir():
        with suppress(OSError):
            watches = re.findall(r"inotify wd:\w+ ino:(\w+) sdev:\w+ mask:(\w+)", descriptor.read_text())
            inodes.update(inode for inode, mask in watches if int(mask, 16) & MODIFY)
    folders = (path for path in (project.root, *project.root.rglob("*")) if path.is_dir())
    return {str(path.relative_to(project.root)) for path in folders if f"{path.stat().st_ino:x}" in inodes}


def sparse(project, name, size):
    with project.write(name, "start").open("r+b") as stream:
        stream.truncate(size)
    return project.root / name


def store_size(project):
    return sum(file.stat().st_size for file in project.home.glob("checkpoints/*/store.sqlite*"))
