"""Moves bytes between connections."""

import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

from treadle.sandbox.network.command_network import CommandNetwork, shut
from treadle.sandbox.runner_client import ready


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    worker = threading.Thread(target=work, args=arguments, name="network", daemon=True)
    worker.start()
    return worker


def splice(near: socket.socket, far: socket.socket, visitor: CommandNetwork) -> None:
    """Until both directions have ended, or the command has. It closes both."""
    with near, far, ExitStack() as stack:
        visitor.while_running(stack, near, far)
        back = in_background(_pump, far, near)
        _pump(near, far)
        back.join()


def serve(listener: socket.socket, visitor: CommandNetwork, handle: Callable[[socket.socket], None]) -> None:
    """Hand each connection to `handle`, on a worker of its own, from now until the command ends."""
    stack = ExitStack()
    alarm, ring = map(stack.enter_context, socket.socketpair())
    # To shut the listener down frees its port at once on Linux, and the alarm wakes `accept` elsewhere.
    visitor.while_running(stack, stack.enter_context(listener), ring)

    def accept() -> None:
        with stack:
            while alarm.fileno() not in ready([listener.fileno(), alarm.fileno()]):
                with suppress(OSError):
                    in_background(handle, listener.accept()[0])

    in_background(accept)


def _pump(source: socket.socket, sink: socket.socket) -> None:
    try:
        with suppress(OSError):  # It is already closed, or is a Unix socket.
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 17):
            sink.sendall(data)
        shut(sink, socket.SHUT_WR)
    except OSError:
        shut(source)
        shut(sink)
