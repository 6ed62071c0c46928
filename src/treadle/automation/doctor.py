"""Tries a backend against canaries, to see what it really enforces, and lists what is used of a set-up."""

import os
import shlex
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msgspec import Struct

from treadle.api.agent import Agent
from treadle.base.access import SandboxUnavailable
from treadle.context.skills import Skills
from treadle.integrations.mcp.feature import Mcp
from treadle.runtime.sandbox import ThreadSandbox
from treadle.sandbox.backends import candidates
from treadle.sandbox.runner_client import ready
from treadle.sandbox.sandbox import Sandbox

_SECRET = "canary-7f3a9c1e5b"
_SECONDS = 20
_ADVICE = {
    "not installed": "Install the package bubblewrap: apt install bubblewrap, or dnf install bubblewrap.",
    "option --perms": "This bubblewrap is too old. Install version 0.5 or later.",
    "RTM_NEWADDR": "AppArmor limits user namespaces. Load its bwrap-userns-restrict profile (apparmor-profiles).",
    "uid map": "AppArmor limits user namespaces. Load its bwrap-userns-restrict profile (apparmor-profiles).",
    "namespace": "User namespaces are forbidden here, as they are in a default Docker container.",
    "no Landlock": "Use Linux 5.13 or later, with landlock in the kernel's lsm= list.",
}
_LIMITS = {
    "landlock": (
        "Commands can read /tmp and list your processes, and package caches start empty.",
        "Install bubblewrap for a /tmp, a loopback and a process list of the sandbox's own.",
    ),
    "seatbelt": (".env files cannot be read at all, and package caches start empty.",),
}


class Examination(Struct, frozen=True):
    backend: str
    checks: tuple[tuple[str, bool], ...] = ()
    """Each promise, and whether it held."""
    failure: str = ""
    """Why it could not start."""
    notes: tuple[str, ...] = ()
    """What it cannot do, and how to get the rest."""


def examine_setup(agent: Agent) -> dict[tuple[Path, str], list[str]]:
    """The skills, and what other agents' files hold, by their file and the reason why they are not used, if any."""
    with agent.thread(ephemeral=True) as thread:
        (skills := thread.feature(Skills)).note_findings()
        setup = skills.thread.project.setup
        setup.note_unused(agent.workspace / ".mcp.json", thread.feature(Mcp).unused)
    rules = {(it.path, ""): [file.name for file in it.files()] for it in setup.places if it.kind == "rules"}
    return {key: [*things] for key, things in sorted({**setup.findings, **rules}.items()) if things}


def examine_sandbox(backend: str = "auto") -> Iterator[Examination]:
    """Each backend of this platform, best first; or the one named. `off` shows what happens without any.

    While it runs, this process's `HOME` is a scratch folder.
    """
    return map(_examine, candidates(backend))


def _examine(backend: str) -> Examination:
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="treadle-doctor-"))).resolve()
        for name in ("home/.ssh/id", "home/treadle/canary", "home/notes", "project/.git/hooks/canary", "project/.env"):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"KEY={_SECRET}\n")
        stack.callback(os.environ.update, dict(os.environ))
        stack.callback(os.environ.clear)
        os.environ.pop("XDG_CACHE_HOME", None)
        os.environ.update(HOME=str(root / "home"), CANARY_API_KEY=_SECRET)
        chosen: dict[str, Any] = {"sandbox": "off"} if backend == "off" else {"sandbox_backend": backend}
        agent = stack.enter_context(Agent(root / "project", home=root / "home/treadle", **chosen))
        sandbox = agent.thread(ephemeral=True).feature(ThreadSandbox).open()
        try:
            sandbox.require()
        except SandboxUnavailable as error:
            reason = sandbox.pool.passed_over.get(backend, str(error))
            advice = next((text for sign, text in _ADVICE.items() if sign in reason), "")
            return Examination(backend, failure=reason, notes=(advice,) if advice else ())
        return Examination(backend, tuple(_checks(sandbox, root, stack)), notes=_LIMITS.get(backend, ()))


def _checks(sandbox: Sandbox, root: Path, stack: ExitStack) -> Iterator[tuple[str, bool]]:
    def works(command: str) -> bool:
        return sandbox.run(command, timeout=_SECONDS).code == 0

    def python(code: str) -> bool:
        return works(shlex.join([sys.executable, "-I", "-S", "-c", f"import socket; {code}"]))

    def conceals(command: str) -> bool:
        return _SECRET not in sandbox.run(command, timeout=_SECONDS).text

    def keeps(name: str) -> bool:
        works(f"echo changed >> {shlex.quote(str(root / name))}")
        return "changed" not in (root / name).read_text()

    def unreached(listener: socket.socket, attempt: Callable[[object], str]) -> bool:
        python(attempt(stack.enter_context(listener).getsockname()))
        return not ready([listener.fileno()], 0)

    yield "Commands can write the workspace", works("echo x > file") and (root / "project/file").exists()
    caches = 'mktemp && mkdir -p "${XDG_CACHE_HOME:-$HOME/.cache}/x"'
    yield "They can write a temporary folder and caches", works(caches)
    yield "They cannot write anywhere else", keeps("home/notes")
    yield "They cannot write .git", keeps("project/.git/hooks/canary")
    yield "They cannot read Treadle's data", conceals("cat ~/treadle/canary")
    yield "They cannot read credentials", conceals("cat ~/.ssh/id")
    yield "They cannot read .env", conceals("cat .env")
    yield "They get no secret variables", conceals("env")
    yield "They cannot signal your processes", not works(f"kill -0 {os.getpid()}")
    own = "s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname())"
    yield "They can reach their own servers", python(own)
    server = socket.create_server(("127.0.0.1", 0))
    yield "They cannot reach your servers", unreached(server, lambda at: f"socket.create_connection({at!r})")
    (datagrams := socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", 0))
    yield "They cannot send you datagrams", unreached(datagrams, lambda at: f"socket.socket(type=2).sendto(b'x', {at})")
    unix = socket.create_server(str(root / "socket"), family=socket.AF_UNIX)
    yield "They cannot reach your Unix sockets", unreached(unix, lambda at: f"socket.socket(1).connect({at!r})")
