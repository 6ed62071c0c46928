"""A thread in a host, and the clients that attach to it, answer it and carry it on after a kill."""

import os
import random
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice

from treadle import Background, TreadleError
from treadle.errors import HostGone, PromptClosedError
from treadle.host import ThreadSnapshot

from faults.checks import require
from support.editor import PATIENCE


class Watcher:
    """A client that reads so many updates and detaches, or else stays until the turn is over."""

    def __init__(self, run, updates):
        self._client = Background(run.project.root).attach(run.thread)
        self._pool = ThreadPoolExecutor(1)
        self._reading = self._pool.submit(self._read, updates)

    def _read(self, updates):
        last = None
        with suppress(HostGone), self._client:
            for number, update in islice(self._client.watch(), updates):
                follows = isinstance(update, ThreadSnapshot) or number - 1 == last
                require(follows, "lost event", f"{number} came after {last}")
                last = number

    def close(self):
        self._client.close()
        with self._pool:
            self._reading.result(PATIENCE)


class Owner:
    """The person who comes back to a hosted thread. It notes what Treadle said that it had taken."""

    def __init__(self, run):
        self.run, self.dice = run, random.Random(run.dice.random())
        self.threads = Background(run.project.root)
        self.messages = []
        """Those that must reach the model."""
        self._walks_away = self.dice.random() < 0.15

    @property
    def status(self):
        return self.threads.status(self.run.thread)

    def signal(self, number):
        """Returns whether there was a host."""
        with suppress(ProcessLookupError):
            if pid := self.run.thread and self.status.pid:
                os.kill(pid, number)
                self.run.count("host ended by a signal")
                return True
        return False

    def send(self, text):
        with self.excused():
            steered = self.threads.send(self.run.thread, text)
            self.messages.append(text)
            return "steer" if steered else "queued prompt"
        return False

    def stop(self):
        self.messages.clear()
        with self.excused():
            self.threads.stop(self.run.thread)

    def see_through(self):
        """Answer and resume until the thread has ended, or now and then walk away from it."""
        while self.run.thread:
            status = self.threads.wait(self.run.thread, PATIENCE)
            require(status.state not in ("working", "paused"), "hang", status)
            if status.state not in ("waiting", "interrupted"):
                return
            if self._walks_away and not any(map(self._is_a_sub_agents, status.prompts)):
                if self.run.story[-1] != (left := f"left {status.state}"):
                    self.run.count(left)
                self.messages.clear()
                return
            with self.excused():
                if status.prompts:
                    self._meet(status.prompts[0])
                else:
                    self.run.count("resume in the background")
                    self.threads.start(resume=status.id)
                    self.run.disk.free()

    @contextmanager
    def excused(self):
        """A command may fail only for a fault that was dealt."""
        try:
            yield
        except (TreadleError, OSError) as error:
            self.run.outputs.append(str(error))
            require(self.run.upset(), "refused", repr(error))
            self.run.disk.free()

    def _meet(self, prompt):
        dice, run = self.dice, self.run
        require(prompt.id not in run.answers, "lost answer", f"{prompt} is open again")
        run.count("prompt waited" + ("" if self.status.pid else " with no host"))
        if dice.random() < 0.2:
            self.send(run.plot.mark("prompt"))
        if dice.random() < 0.25:
            with self.threads.attach(run.thread):
                run.count("kill at a prompt")
                self.signal(signal.SIGKILL)
            kept = prompt in self.threads.wait(run.thread, PATIENCE).prompts
            require(
                kept or self._is_a_sub_agents(prompt) or {"cancel", "full", "file"} & run.verbs, "lost prompt", prompt
            )
        if dice.random() < 0.05:
            run.count("cancel at a prompt")
            self.stop()
        else:
            self._answer_twice(prompt)

    def _is_a_sub_agents(self, prompt):
        """Such a prompt keeps its host, and ends with it."""
        return any(_mark_of(prompt) in path.read_text() for path in self.run.journals if path != self.run.journal)

    def _answer_twice(self, prompt):
        """From the command and the library, or from the library twice, which lands closer together."""
        dice, run = self.dice, self.run
        words = ["once", dice.choice(("once", "deny"))] if prompt.tool else [run.plot.mark("answer") for _ in "ab"]
        dice.shuffle(words)
        first = dice.choice((self._by_command, self._by_library))
        run.count("two answers at once")
        moment = len(run.story)
        killing = threading.Timer(dice.uniform(0, 0.5), self._kill_while_answering)
        if dice.random() < 0.2:
            killing.start()
        with ThreadPoolExecutor() as pool:
            tries = [pool.submit(way, prompt, word) for way, word in zip((first, self._by_library), words, strict=True)]
        killing.cancel()
        if killing.ident:
            killing.join()
        taken = [word for word, each in zip(words, tries, strict=True) if each.result()]
        require(len(taken) == 1 or (not taken and run.upset()), "not one answer won", f"{taken} of {words}")
        if taken:
            run.answers[prompt.id] = _mark_of(prompt), taken[0], moment
            run.losers |= set(words) - set(taken)

    def _kill_while_answering(self):
        self.run.count("kill during an answer")
        for client in self.run.project.clients:
            client.kill()
        self.signal(signal.SIGKILL)

    def _by_command(self, prompt, word):
        return not self.run.project.treadle("answer", self.run.thread, "--prompt", prompt.id, word).returncode

    def _by_library(self, prompt, word):
        with self.excused(), suppress(PromptClosedError):
            return self.threads.answer(self.run.thread, word, prompt_id=prompt.id)
        return False


def _mark_of(prompt):
    return re.search(r"call-\d+", prompt.subject)[0]
