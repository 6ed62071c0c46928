"""A host: the process that keeps one thread open for as long as it has work, jobs or clients.

Its standard input is a connection from the client that started it. No signal is handled: whatever ends the host leaves
the journal as it is, and the sandbox's runner then ends every process of the thread.
"""

import gc
import os
import socket
import threading
from pathlib import Path

from treadle.api.agent import Agent
from treadle.api.preflight import TurnInput
from treadle.api.serving.listener import Listener
from treadle.api.serving.protocol import Connection
from treadle.api.serving.server import Server
from treadle.api.thread import Thread
from treadle.base.config.layers import FROM_ENVIRONMENT, Layer
from treadle.journal import presence


def main() -> None:
    if os.fork():  # the launcher may live long, and must not be left with a child to reap
        os._exit(0)
    gc.freeze()
    gc.enable()
    os.setsid()
    for key in FROM_ENVIRONMENT:  # these travel with the thread, so that whoever answers it cannot change them unawares
        os.environ.pop(f"TREADLE_{key.upper()}", None)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # such as a lock or a pipe of the script that started it
    launcher, nothing = Connection(socket.socket(fileno=os.dup(0))), os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nothing, stream)
    try:
        if not (request := launcher.receive()):
            return
        request.require_same_version()
        thread = _open(**request.kwargs)
    except Exception as error:
        launcher.fail(error)
        return
    os.chdir("/")  # so as not to keep the launcher's folder from being unmounted
    with thread.agent:
        server = thread.feature(Listener).server
        threading.Thread(target=_stay, args=(server, launcher, thread.journal_path), name="host", daemon=True).start()
        server.wait_until_closed()
    os._exit(0)


def _open(cwd: str, home: str | None, face: str, id: str | None, options: Layer, turn: TurnInput | None) -> Thread:
    agent = Agent(cwd, interactive=True, personal=True, hosted=True, home=home, face=face)
    if not id:
        return agent.thread(for_turn=turn, **options)
    thread = agent.resume(id, for_turn=turn, **options)
    try:
        if not turn:  # only its `send` takes a turn up, or that could be over before the command came
            thread.go_on()
    except BaseException:
        agent.close()
        raise
    return thread


def _stay(server: Server, launcher: Connection, journal: Path) -> None:
    server.attach(launcher)
    while True:
        server.wait_until_unneeded()
        with presence.handover(journal):
            if server.release():
                return
