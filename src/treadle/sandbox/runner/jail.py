"""What a runner does to confine itself on Linux, before it starts anything."""

import _signal as signal  # type: ignore[import-not-found]
import _thread
import os

from . import broker, landlock, seccomp, tracing
from .libc import PR_SET_DUMPABLE, keep_only_capabilities, prctl
from .observer import Observer
from .referrals import ReferringFileCalls
from .rules import GUARDED, READ, WRITE, Rules
from .sockets import SocketCalls
from .wire import Wire


class Jail:
    """A runner's seccomp filter, Landlock rules and broker. The supervisor makes it before it forks."""

    def __init__(
        self, treadle: Wire, claims: Wire, backend: str, capabilities: str, newest_abi: str, *rules: str
    ) -> None:
        self._rules = Rules.parse(list(rules))
        self._abi = min(landlock.abi(), int(newest_abi)) if backend == "landlock" else 0
        keep_only_capabilities(int(capabilities))
        sockets = SocketCalls(self._rules, treadle, isolated=not self._abi)
        self._actions = seccomp.always_refused() | sockets.filter_actions() | tracing.FILTER_ACTIONS
        self._handlers = sockets.handlers() | tracing.handlers()
        self._observer, self._claims = Observer(self._rules), claims
        if self._abi:
            paths = ReferringFileCalls(self._rules, sockets.ask, self._observer.claims.refused)
            self._actions |= paths.filter_actions() | landlock.filter_actions(self._abi)
            if paths.kernel_decides_reading:
                # Landlock cannot let a folder be listed without those below it, so the broker opens every folder.
                self._actions |= broker.asking_opens(broker.CHANGES | os.O_DIRECTORY)
            self._handlers |= paths.handlers() | landlock.handlers()
            landlock.confine_broker(self._rules, self._abi)
        elif guarded := self._rules.having(GUARDED):
            # The broker is inside the same mounts, which hold the other rules for it.
            modes = dict.fromkeys(["/", *self._rules.having(WRITE)], WRITE) | dict.fromkeys(guarded, READ)
            paths = ReferringFileCalls(Rules(self._rules.scratch, modes), sockets.ask, self._observer.claims.refused)
            self._actions |= paths.filter_actions() | broker.asking_opens(broker.CHANGES)
            self._handlers |= paths.handlers()
        self._actions = self._observer.filter_actions() | self._actions
        self._handlers |= self._observer.around(self._handlers)
        self._handover, self._far = Wire.pair()

    def enter(self) -> list[int]:
        """Confine the fork server. Returns its network namespace, if it has one, for later runners to join."""
        self._handover.close()
        namespaces = [] if self._abi else [os.open("/proc/self/ns/net", os.O_RDONLY)]
        if self._abi:
            landlock.confine_commands(self._rules, self._abi)
        listener = seccomp.install(self._actions)
        Wire(self._far).send("", fds=[listener])
        os.close(listener)  # A command that held it could answer its own questions.
        return namespaces

    def start_broker(self) -> None:
        """Answer the fork server's filtered calls and its descendants', from the supervisor."""
        os.close(self._far)
        os.umask(0)  # The broker applies each caller's own.
        prctl(PR_SET_DUMPABLE, 0)  # so that no command can trace the one process that is not filtered
        _, (listener,) = self._handover.receive()
        signal.signal(signal.SIGIO, signal.SIG_IGN)  # It comes if a file is opened while a lease on it is tested.
        _thread.start_new_thread(self._observer.claims.serve, (self._claims,))
        _thread.start_new_thread(broker.serve, (listener, self._handlers))
