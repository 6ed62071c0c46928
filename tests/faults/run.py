"""One run: a turn or two full of faults, a calm turn that must succeed, and sometimes an undo."""

import json
import os
import random
import shutil
import tempfile
import threading
import time
import traceback
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

from treadle import Background, TreadleError
from treadle.models.endpoint import PRESETS, url_override

from faults import checks, undoing
from faults.faces import Acp, App, Exec, Start
from faults.hosts import Watcher
from faults.imports import begin_with_an_import
from faults.machine import Disk, adopt_orphans, survivors
from faults.page import Page
from faults.plot import ASKED, DOTENV_SECRET, KEY, Plot
from support.editor import PATIENCE
from support.mcp import raw_server
from support.project import Project
from support.server import Server

APIS = ("chat", "responses", "anthropic", "gemini", "ollama")
FACES = {Exec: 19, Start: 6, Acp: 5, App: 4, Page: 1}
SCENARIOS = {"import": 0.04, "second-writer": 0.1, "undo": 0.17}
"""The share of runs that each is part of."""
FILES = {
    ".env": f"DB_PASSWORD={DOTENV_SECRET}\n",
    "untouched.txt": "mine\n",
    "notes.txt": "mine too\n",
    "edited.txt": "start\nEND\n",
    **{f"{name}.txt": f"{name}\n" * 500 for name in ("rewritten", "appended", "removed", "moved")},
}
IMPATIENT = "idle_timeout = 0.2\nfirst_token_timeout = 0.5\n"
UPSETS = {"kill", "terminate", "cancel", "full", "file"}
"""The first words of the faults that can cut a turn or a command short."""
SCRATCH = tempfile.gettempdir()


def attempt(seed, backends, tmpfs, face, forced):
    """What happened, and what went wrong if anything did. A failed run's files are kept."""
    adopt_orphans()
    folder = Path(tempfile.mkdtemp(prefix=f"treadle-faults-{seed}-", dir=SCRATCH))
    disk, failure = Disk(folder / "disk", tmpfs), None
    with disk.mounted(), Server() as server, closing(Run(seed, backends, folder, disk, server)) as run:
        try:
            run.play({kind: weight for kind, weight in FACES.items() if face in (None, kind.name)}, forced)
        except Exception as error:
            reason = error if isinstance(error, checks.Broken) else traceback.format_exc(-3)
            failure = f"{str(reason)[:1500]}\n  after: {', '.join(run.story)}\n  files: {folder}"
            disk.free()
            shutil.copytree(disk.folder, folder / "kept", symlinks=True, ignore=shutil.ignore_patterns("sockets"))
            (folder / "output").write_text("\n".join(run.outputs))
    if not failure:
        shutil.rmtree(folder)
    return Counter(run.story), failure


class _Project(Project):
    @property
    def clients(self):
        return self._processes

    def start(self, *words, **options):
        with (self.root.parents[1] / "stderr").open("a") as stderr:
            return super().start(*words, **options | {"stderr": stderr})


class Run:
    def __init__(self, seed, backends, folder, disk, server):
        self.dice, self.backends, self.folder, self.disk, self.server = (
            random.Random(seed),
            backends,
            folder,
            disk,
            server,
        )
        self.story, self.outputs = [], []
        self.answers = {}
        """By prompt, the mark of its call, the answer that won, and the story's length by then."""
        self.losers = set()
        """The answers that came second."""
        self.imported = []
        """The prompts of the conversation that the thread began with."""
        self.second_writer = False
        self.striking = threading.Lock()
        self._watchers, self._replies, self._failures, self._saves = [], [], [], []
        self._began = 0
        self._over = threading.Event()
        self._face = None
        self.mcp = self.dice.random() < 0.05
        for name in ("tmp", "tally"):
            (folder / name).mkdir()
        self.tally, self.key_file = folder / "tally/calls", folder / "tally/key"
        self.tally.touch()
        (folder / "stderr").touch()
        self.key_file.write_text(f"{KEY}\n")
        self._set_environment()
        self.project = _Project(disk.folder / "project", None)
        self.files = dict(FILES)
        for name, text in FILES.items():
            self.project.write(name, text)
        self.plot = Plot(self)

    def play(self, faces, forced):
        dice = self.dice
        scenarios = {name for name, share in SCENARIOS.items() if dice.random() < share or name in forced}
        self.second_writer = "second-writer" in scenarios
        if "import" in scenarios:
            begin_with_an_import(self)
        for _ in range(dice.choice((1, 1, 1, 2))):
            face = dice.choices([*faces], [*faces.values()])[0](self)
            early = (self.plot.strike(), dice.uniform(0, 0.25)) if dice.random() < 0.1 else None
            self._turn(face, self.plot.replies(face), IMPATIENT, early)
        self.project.write("later.txt", self.files.setdefault("later.txt", "the user's, from after the faults\n"))
        if self.mcp:
            self.story += ["MCP server crashed"] * self.tally.read_text().count("crash")
            self.mcp = False
        earlier = self.server.requests.copy()
        self._turn(face := Exec(self), [])
        checks.resumed(self, face, earlier)
        checks.files_and_calls(self)
        checks.answers(self)
        self.story += ["shell or MCP call run"] * self.tally.read_text().count("call-")
        if scenarios & {"undo", "second-writer"} or ("face: page" in self.story and dice.random() < 0.5):
            undoing.undo_everything(self)
        checks.no_secret(self)

    @property
    def journals(self):
        return [*self.project.home.rglob("*.jsonl")]

    @property
    def thread(self):
        """The run's one thread, once it exists. The other journals are its sub-agents'."""
        headers = (path.read_text().partition("\n") for path in self.journals)
        whole = [json.loads(line) for line, ended, _ in headers if ended]
        return next((header["id"] for header in whole if not header.get("parent")), None)

    @property
    def journal(self):
        thread = self.thread
        return next(path for path in self.journals if path.stem == thread)

    def count(self, what):
        self.story.append(what)

    @property
    def verbs(self):
        return {what.split()[0] for what in self.story}

    def upset(self, since=None):
        """Whether a fault of that kind has been dealt, by default in this turn."""
        return any(what.split()[0] in UPSETS for what in self.story[self._began if since is None else since :])

    def strike(self, face, how, delay, sooner=None, otherwise=None):
        def wait_and_strike(over):
            deadline = time.monotonic() + delay
            while not over.wait(min(delay, 0.005)) and time.monotonic() < deadline and not (sooner and sooner()):
                pass
            with self._dealing(face) as possible:
                if possible:
                    self.count(f"{how.replace('_', ' ')}{' during a command' if sooner and sooner() else ''}")
                    getattr(face, how)()
                elif otherwise:
                    otherwise()

        threading.Thread(target=wait_and_strike, args=(self._over,), daemon=True).start()

    def steer(self, face, text):
        with self._dealing(face) as possible:
            if possible and (how := face.steer(text)):
                self.count(how)

    def fill(self, face, spare):
        with self._dealing(face) as possible:
            if possible and (pid := face.pid):
                self.count("full disk" if self.disk.tmpfs else "file size limit")
                self.disk.fill(spare, pid)

    def watch(self, face, updates):
        with self._dealing(face) as possible:
            try:
                if possible:
                    self._watchers.append(Watcher(self, updates))
                    self.count("client attached")
            except (TreadleError, OSError) as error:
                checks.require(self.upset(), "refused", repr(error))

    def save(self, how, mark, delay):
        self.count(f"user saved: {how}")
        (saving := threading.Timer(delay, undoing.save, (self.project.root, how, mark))).start()
        self._saves.append(saving)

    @contextmanager
    def fuse(self, changes, paths):
        """A process that starts in the block dies a moment after so many changes to such paths, unless that is 0."""
        seconds = self.dice.choice((1e-6, 1e-4, 3e-4, 0.001, 0.003))
        if changes:
            (self.folder / "fuse").write_text(f"{changes} {seconds} {paths}")
        yield
        (self.folder / "fuse").unlink(missing_ok=True)

    def calm_down(self):
        """Deal no more faults in this turn, and detach the watchers."""
        with self.striking:
            self._face = None
            self._replies.clear()
        self._over.set()
        while self._saves:
            self._saves.pop().join()
        self.disk.free()
        while self._watchers:
            self._watchers.pop().close()

    def close(self):
        self.project.close()
        survivors(0)

    @contextmanager
    def _dealing(self, face):
        """Says whether the face can still be dealt a fault. Other workers deal them, so a failure is kept."""
        with self.striking:
            try:
                yield face is self._face and face.running
            except Exception:
                self._failures.append(traceback.format_exc(-3))

    def _turn(self, face, replies, settings="", early=None):
        threads = Background(self.project.root)
        if face.name in ("exec", "terminal") and self.thread and threads.status(self.thread).prompts:
            threads.stop(self.thread)  # one refuses a thread that waits, and the other would wait with it
        self._configure(settings)
        self.count(f"face: {face.name}")
        self.server.script = lambda request: replies.pop(0)(request) if replies else "done"
        self._face, self._over = face, threading.Event()
        self._replies, self._began = replies, len(self.story)
        try:
            with checks.no_hang():
                face.drive(self.plot.mark("prompt"), lambda: early and self.strike(face, *early))
        finally:
            self.outputs.append(face.output)
            self.calm_down()
        checks.require(not self._failures, "failed while dealing a fault", "".join(self._failures))
        checks.after_turn(self, face, survivors(PATIENCE / 4), interrupted_at_launch=bool(early))

    def _configure(self, settings):
        api, backend = self.dice.choice(APIS), self.dice.choice(("bubblewrap", "landlock"))
        backend = backend if backend in self.backends else self.backends[0]
        self.story += [f"protocol: {api}", f"backend: {backend}"]
        settings += f'providers.test.api_key_env = "TEST_KEY"\nsandbox_backend = "{backend}"\n'
        settings += f'writable_roots = ["{self.tally.parent}"]\nallow = ["mcp__flaky__*"]\nask = ["{ASKED}"]\n'
        if self.mcp:
            server = raw_server(self.folder, "crash", "echo")
            settings += "".join(f"mcp_servers.flaky.{key} = {json.dumps(value)}\n" for key, value in server.items())
        self.server.configure(settings, api=api, window=400_000)

    def _set_environment(self):
        for name in set(os.environ) - {"PATH"}:
            del os.environ[name]
        (home := self.disk.folder / "home").mkdir()
        os.environ.update(HOME=str(home), TREADLE_HOME=str(home / "treadle"), TMPDIR=str(self.folder / "tmp"))
        os.environ.update({url_override(name): f"{self.server.root}/{name}/v1" for name in PRESETS})
        os.environ.update(LANG="C.UTF-8", TEST_KEY=KEY, PYTHONPATH=str(Path(__file__).with_name("site")))
        if not self.disk.tmpfs:  # under a limit on size, Python can install half a `.pyc`, which no import survives
            os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
