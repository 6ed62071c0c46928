"""Writes the archive that `test_stored_data.py` opens: `python make_fixture.py ARCHIVE`.

Run it with the Python of the release whose data is to be kept readable. An archive is never made again by later code.
It holds a `project`, the `home` in which Treadle kept its data, and a thread that was `saved` for replay.
"""

import io
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from treadle import Agent, Answer, CancelToken, Compaction, tool
from treadle.kernel.messages import ToolCall
from treadle.testing import ScriptedModel, call, shell

ROOT, KEY = "/FIXTURE", "WORKSPACE-KEY"
"""What the archive has in place of the scratch folder's path, and of the name that the workspace is filed under."""
LEFT_OUT = {".git", ".cache", "cache", "package-caches", "scratch", "store.sqlite-shm"}
START = {"greeting.txt": "hello\nworld\n", "old.txt": "obsolete\n", "run.sh": "echo run\n"}
STEPS = [{"step": "Greet", "status": "completed"}, {"step": "Tidy", "status": "in_progress"}]


def run(thread, model, prompt, *replies):
    model.replies(*replies)
    finished = thread.run(prompt)
    assert finished.stop == "end_turn", finished.error


def write_long_thread(project):
    model = ScriptedModel()
    with Agent(project, **model.options) as agent:
        thread = agent.thread()
        edit = call("edit", path="greeting.txt", old_text="world", new_text="there")
        broken = ToolCall("", "write", '{"path": "never.txt", "content": ')
        read = call("read", path="greeting.txt")
        run(thread, model, "Change the greeting", call("plan", steps=STEPS), read, edit, broken, "Greeted.")
        tidy = shell("rm old.txt; chmod +x run.sh; mkdir out; echo built > out/log.txt")
        run(thread, model, "Tidy up", tidy, "Tidied. " + "So much to say. " * 600)
        delegated = call("agent", task="Write the notes"), call("write", path="notes.txt", content="delegated\n")
        run(thread, model, "Delegate the notes", *delegated, "Notes written.", "Delegated.")
        thread.close()
        treadle = Path(sys.executable).with_name("treadle")
        subprocess.run([treadle, "replay", thread.id, "--save", project.parent / "saved"], cwd=project, check=True)

        thread = agent.resume(thread.id)
        thread.feature(Compaction).pin("Never edit vendor/")
        model.replies("The greeting was changed, and the project tidied.")
        assert thread.feature(Compaction).compact().result.wait(CancelToken()).stop == "end_turn"
        run(thread, model, "Sign it", shell("echo signed >> greeting.txt; rm notes.txt"), "Signed.")
        assert thread.undo().complete
        thread.configure(profile="plan")
        agent.threads.rename(thread.id, "A long thread")


def write_killed_thread(project):
    @tool
    def crash() -> str:
        """Write half a file, and die."""
        (project / "half.txt").write_text("half\n")
        os.kill(os.getpid(), signal.SIGKILL)

    model = ScriptedModel()
    agent = Agent(project, tools=[crash], personal=True, on_approval=lambda _: Answer("project"), **model.options)
    thread = agent.thread()
    run(thread, model, "Stage the greeting", shell("git add greeting.txt"), "Staged.")
    run(thread, model, "Do something risky", call("crash"))


def pack(root, archive):
    from treadle import folder_key  # where the release has it

    key = folder_key(root / "project")
    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(root.rglob("*")):
            name = path.relative_to(root)
            if not LEFT_OUT.isdisjoint(name.parts):
                continue
            member = tar.gettarinfo(path, str(name).replace(key, KEY))
            member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
            data = path.read_bytes() if path.is_file() else b""
            if path.suffix in (".json", ".jsonl"):
                data = data.replace(bytes(root), ROOT.encode())
            assert root.name.encode() not in data, name
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


def main(archive):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve()
        project = root / "project"
        os.environ.clear()
        os.environ.update(PATH=os.defpath, HOME=str(root / "home"), TREADLE_HOME=str(root / "home"), LANG="C.UTF-8")
        os.umask(0o022)
        project.mkdir()
        for name, text in START.items():
            (project / name).write_text(text)
        subprocess.run(["git", "init", "-q"], cwd=project, check=True)
        write_long_thread(project)
        killed = subprocess.run([sys.executable, __file__, "--killed", project])
        assert killed.returncode == -signal.SIGKILL
        pack(root, archive)


if __name__ == "__main__":
    if sys.argv[1] == "--killed":
        write_killed_thread(Path(sys.argv[2]))
    else:
        main(sys.argv[1])
