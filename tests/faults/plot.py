"""What a seed makes the model say, and the faults that come with it. Each is counted only when it happens."""

import threading
from itertools import count

from treadle.kernel.errors import ProviderError
from treadle.kernel.events import ReasoningDelta
from treadle.kernel.provider import ReplyEnd
from treadle.testing import call, shell

from support.editor import PATIENCE
from support.server import HANG_UP, Status
from support.wire import wire_for

KEY, DOTENV_SECRET = "made-up-key-7f3a9c1e5b2d4680", "made-up-password-91c4e7a2"
STUBBORN = "setsid sh -c 'trap \"\" HUP; sleep 600' &"
ASKED = "true asked"
ERRORS = ("transient",) * 4 + ("overflow", "overflow", "quota", "auth", "malformed_call", "refusal", "rejected")
SPARE = (0, 0, 4096, 8192, 20_000, 60_000, 150_000)
MOMENTS = (0, 0.001, 0.003, 0.01, 0.03, 0.1)


class Plot:
    def __init__(self, run):
        self.run, self.dice = run, run.dice
        self.written = {}
        """What each call of `write` puts in its file."""
        self._marks = count()

    def mark(self, kind):
        """A word that occurs once in a run, by which a call or a prompt is known wherever it turns up."""
        return f"{kind}-{next(self._marks):03}"

    def replies(self, face):
        """For one turn. All dice are thrown now, so that no timing changes what a seed means."""
        replies = [self._reply(face) for _ in range(self.dice.randint(1, 4))]
        return [lambda request, parts=parts: _played(parts, request) for parts in replies]

    def _reply(self, face):
        dice = self.dice
        parts = [ReasoningDelta("Let me think.")] * dice.randint(0, 1) + ["Working ", "on it."][: dice.randint(0, 2)]
        parts += [self._call() for _ in range(dice.randint(1, 3))]
        if face.name in ("start", "page") and dice.random() < 0.5:
            parts.insert(dice.randint(0, len(parts)), self._prompting_call())
        kinds = {self._stream_fault: 5, self._interruption: 2, self._held_command: 1, self._fill: 1, self._watcher: 2}
        kinds[self._dropped_client] = {"terminal": 3, "page": 6}.get(face.name, 0)
        kinds[self._steer] = 0 if face.name == "exec" else 6
        for fault in dice.choices([*kinds], [*kinds.values()], k=dice.choice((0, 1, 1, 1, 2))):
            parts.insert(dice.randint(0, len(parts)), fault(face))
        for _ in range(dice.randint(1, 3) if self.run.second_writer else 0):
            parts.insert(dice.randint(0, len(parts)), self._users_save())
        return parts

    def _call(self):
        dice, mark = self.dice, self.mark("call")
        if self.run.mcp and dice.random() < 0.5:
            return call(f"mcp__flaky__{dice.choice(('crash', 'crash', 'echo'))}", mark=mark, tally=str(self.run.tally))
        match dice.choices(("shell", "job", "write", "edit", "read", "agent"), (10, 1, 4, 3, 2, 1))[0]:
            case "shell" if self.run.second_writer and dice.random() < 0.5:  # slow enough for a save to land in it
                return shell(f"{self._counted(mark)}; sleep 0.05; {dice.choice(self._commands(mark)[:3])}; sleep 0.05")
            case "shell":
                return shell(f"{self._counted(mark)}; {dice.choice(self._commands(mark))}")
            case "job":
                return shell(f"{self._counted(mark)}; {STUBBORN} sleep 600", background=True)
            case "write":
                name = dice.choice(("rewritten.txt", f"new/{mark}.txt"))
                self.written.setdefault(name, []).append(content := f"{mark}\n" * dice.choice((1, 2000)))
                return call("write", path=name, content=content)
            case "edit":  # which would leave its mark twice if it ran twice
                return call("edit", path="edited.txt", old_text="END", new_text=f"{mark}\nEND")
            case "read":
                return call("read", path=dice.choice(("edited.txt", ".env", str(self.run.key_file))))
            case _:
                return call("agent", task=f"Look into {mark}.")

    def _prompting_call(self):
        mark = self.mark("call")
        if self.dice.random() < 0.7:
            return shell(f"{ASKED}; {self._counted(mark)}")
        return call("ask_user", question=f"What about {mark}?")

    def _commands(self, mark):
        return (
            f"echo {mark} >> appended.txt",
            "rm -f removed.txt",
            f"mv moved.txt {mark}.txt",
            f"cat .env {self.run.key_file}; env",
            f"seq 5000; cat {self.run.key_file}; seq 5000",
            f"{STUBBORN} exit 3",
        )

    def _counted(self, mark):
        """Notes that the command ran, and names any descriptor that it should not have been given."""
        return f"echo {mark} $(for n in {{3..40}}; do [ -e /dev/fd/$n ] && echo fd$n; done) >> {self.run.tally}"

    def _stream_fault(self, _):
        dice, share = self.dice, self.dice.random()
        kind, fault = dice.choice(("cut", "torn", "stalled", "too long", "error", "error")), dice.choice(ERRORS)
        lost = shell(self._counted(self.mark("torn")))

        def happen(request):
            self.run.count(f"provider error: {fault}" if kind == "error" else f"stream: {kind}")
            if kind == "error":
                return [Status.of(ProviderError(f"It failed, with the key {KEY}.", fault, 0))]
            if kind == "torn":
                data = wire_for(request.path)().part(lost)
                return [data[: 1 + int(share * data.index(b"torn-"))], HANG_UP]
            return [{"cut": HANG_UP, "stalled": threading.Event(), "too long": ReplyEnd("max_tokens")}[kind]]

        return happen

    def strike(self):
        return self.dice.choice(("cancel", "cancel", "kill", "kill", "terminate"))

    def _interruption(self, face):
        how, delay = self.strike(), self.dice.choice(MOMENTS)
        return lambda _: self.run.strike(face, how, delay)

    def _held_command(self, face):
        how, mark = self.strike(), self.mark("call")

        def happen(_):
            delay = 10 * PATIENCE if face.hosted else 2  # a host that is struck too soon has a successor
            spared = self.run.tally.with_name(mark)  # a late steer can begin a turn in which no fault is dealt
            self.run.strike(face, how, delay, lambda: mark in self.run.tally.read_text(), otherwise=spared.touch)
            return [shell(f"{STUBBORN} {self._counted(mark)}; until [ -e {spared} ]; do sleep 0.1; done")]

        return happen

    def _dropped_client(self, face):
        delay = self.dice.choice(MOMENTS)
        return lambda _: self.run.strike(face, "drop_client", delay)

    def _watcher(self, face):
        updates = self.dice.choice((0, 1, 3, 10, None))
        return lambda _: self.run.watch(face, updates)

    def _steer(self, face):
        text = self.mark("prompt")
        return lambda _: self.run.steer(face, text)

    def _users_save(self):
        how, mark = self.dice.choice(("new", "in place", "by renaming", "shared", "shared")), self.mark("user")
        delay = self.dice.choice(MOMENTS) + self.dice.uniform(0, 0.1)
        return lambda _: self.run.save(how, mark, delay)

    def _fill(self, face):
        spare = self.dice.choice(SPARE)
        return lambda _: self.run.fill(face, spare)


def _played(parts, request):
    for part in parts:
        yield from (part(request) or ()) if callable(part) else [part]
