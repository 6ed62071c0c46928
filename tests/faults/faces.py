"""One turn through the real command. While `drive` waits for it, other workers may strike."""

import json
import os
import re
import signal
import time
from contextlib import closing, suppress

from faults.hosts import Owner
from faults.machine import descriptors
from support.editor import PATIENCE, Editor, Failed, selected
from support.terminal import ENTER, ESC, Terminal

OUTLIVES_A_THREAD = (
    r"/checkpoints/[^/]+/(lock|owners/|store\.sqlite)|^(pipe|socket):|/dev/null|/stderr$|\[event(fd|poll)\]"
)
"""The workspace's store, the standard streams, and the connections that threads share."""


class Face:
    process = None
    hosted = False
    output = ""
    held = ()
    """The descriptors that stayed open once the thread was closed."""

    def __init__(self, run):
        self.project, self.thread, self.requests = run.project, run.thread, run.server.requests
        self.resuming = ["--resume", self.thread] if self.thread else []

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def pid(self):
        """Of the process that writes the journal."""
        return self.process.pid

    def kill(self):
        self.process.kill()

    def terminate(self):
        self.process.terminate()

    def steer(self, text):
        """Returns the name under which it is counted, if this face can."""
        return False


class Exec(Face):
    name = "exec"

    def drive(self, prompt, started):
        self.process = self.project.start("exec", "--json", *self.resuming, prompt)
        started()
        self.output, _ = self.process.communicate(timeout=PATIENCE)
        if self.process.returncode >= 0 and self.output:
            assert json.loads(self.output.splitlines()[-1])["type"] == "turn_finished", "the events have no end"

    def cancel(self):
        self.process.send_signal(signal.SIGINT)


class Gone(Exception):
    pass


class _Editor(Editor):
    """Stops waiting for an answer when the agent dies."""

    def result(self, id):
        if self.wait_for(lambda frame: "method" not in frame and frame["id"] in (id, Gone))["id"] is Gone:
            raise Gone
        return super().result(id)

    def write(self, data):
        with suppress(OSError, ValueError):
            super().write(data)

    def _read(self):
        super()._read()
        with self._arrived:
            self.frames.append({"id": Gone})
            self._arrived.notify_all()


class Acp(Face):
    name = "acp"
    session = None

    def __init__(self, run):
        super().__init__(run)
        self.run = run

    def drive(self, prompt, started):
        editor = self.editor = _Editor(self.project)
        editor.answers["session/request_permission"] = lambda asked: selected(asked["options"][0]["optionId"])
        self.process = editor.process
        if self.thread:
            editor.load(self.thread)
        self.session = self.thread or editor.new()
        self.prompts = [editor.begin(self.session, prompt)]
        started()
        with suppress(Gone):
            for id in self.prompts:
                with suppress(Failed):
                    editor.result(id)
            with suppress(Failed):
                editor.call("session/close", sessionId=self.session)
            with suppress(OSError):
                self.held = self._held()
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.wait(PATIENCE)
        editor.wait_for(lambda frame: frame.get("id") is Gone)
        self.output = repr(editor.frames)
        if self.thread and (owner := Owner(self.run)).status.pid:  # it was waiting, so the editor was a host's client
            owner.see_through()
            if '"last_job"' in self.run.journal.read_text():
                owner.threads.stop(self.thread)

    def _held(self):
        """Closing a thread does not wait for its warm-up, which may have a file open for a moment longer."""
        deadline = time.monotonic() + PATIENCE / 4
        while True:
            held = [name for name in descriptors(self.process.pid) if not re.search(OUTLIVES_A_THREAD, name)]
            if not held or time.monotonic() > deadline:
                return held
            time.sleep(0.01)

    def cancel(self):
        self.editor.cancel(self.session)

    def steer(self, text):
        """The protocol has no steering: a prompt that is sent during a turn waits for it."""
        self.prompts.append(self.editor.begin(self.session, text))
        return "queued prompt"


class Hosted(Face):
    """Its process is only a client. A signal goes to the host if there is one, and the turn outlives the client."""

    hosted = True
    running = False

    def __init__(self, run):
        super().__init__(run)
        self.run, self.owner = run, Owner(run)

    def drive(self, prompt, started):
        self.running = True
        self.run_client(prompt, started)
        self.owner.see_through()
        self.run.calm_down()
        self.owner.see_through()  # a last fault may have begun another turn
        if self.run.thread and '"last_job"' in self.run.journal.read_text():  # otherwise the host must leave by itself
            self.owner.threads.stop(self.run.thread)

    @property
    def pid(self):
        return self.owner.status.pid

    def kill(self):
        if not self.owner.signal(signal.SIGKILL):
            super().kill()

    def terminate(self):
        if not self.owner.signal(signal.SIGTERM):
            super().terminate()

    def cancel(self):
        if self.run.thread:
            self.owner.stop()

    def steer(self, text):
        return self.owner.send(text)

    def drop_client(self):
        self.process.kill()


class Start(Hosted):
    name = "start"

    def run_client(self, prompt, started):
        self.process = self.project.start("start", *self.resuming, prompt)
        started()
        self.output, _ = self.process.communicate(timeout=PATIENCE)
        if not self.process.returncode:
            self.owner.messages.append(prompt)


class App(Hosted):
    name = "terminal"
    cancelled = False
    open = True

    def run_client(self, prompt, started):
        before = len(self.requests)
        self.terminal = Terminal(self.project.root, *self.resuming, prompt)
        self.process = self.terminal.process
        with closing(self.terminal):
            self.terminal.until(lambda: len(self.requests) > before or self.process.poll() is not None)
            started()
            self.terminal.until(lambda: self._at_rest(prompt))
            with self.run.striking:
                self.open = False
            self.process.terminate()
            self.terminal.exit_code()
            self.output = self.terminal.raw.decode(errors="replace")
        if self.cancelled:  # it may have ended before it read the key
            self.owner.stop()

    def cancel(self):
        if not self.open:
            return super().cancel()
        self.cancelled = True
        return os.write(self.terminal.master, ESC.encode())

    def drop_client(self):
        self.process.send_signal(self.owner.dice.choice((signal.SIGKILL, signal.SIGHUP)))

    def steer(self, text):
        if not self.open:
            return super().steer(text)
        if not self.cancelled:  # a second Esc opens the rewind picker, where Enter would undo
            os.write(self.terminal.master, f"{text}{ENTER}".encode())
            return "steer"
        return False

    def _at_rest(self, prompt):
        busy = any("esc to cancel" in row for row in self.terminal.rows)
        shown = prompt in self.terminal.text or "process has ended" in self.terminal.text  # it is then still queued
        return self.process.poll() is not None or (shown and not busy)
