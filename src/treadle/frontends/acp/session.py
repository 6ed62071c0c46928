"""One open thread, and the worker that tells the client what happens in it."""

import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

from treadle import (
    Cancelled,
    CancelToken,
    Compacted,
    Compaction,
    ConfigError,
    Event,
    Files,
    PendingAnswer,
    QuestionAsked,
    SettingsChanged,
    Thread,
)
from treadle.frontends.acp.buffers import Buffers
from treadle.frontends.acp.client import Client
from treadle.frontends.acp.inbound import Place
from treadle.frontends.acp.menus import Menus
from treadle.frontends.acp.outbound import CommandInfo, MenusUpdate, ModeUpdate
from treadle.frontends.acp.places import SharedAgent
from treadle.frontends.acp.translator import EventTranslator, Said, up_to_date

PAUSE = 0.02
"""Seconds between bursts of updates. No eye sees it, and quick steps then cost few messages."""


class Marker(Event, frozen=True):
    reached: threading.Event


class Session:
    def __init__(self, thread: Thread, client: Client, menus: Menus, workplace: SharedAgent, place: Place) -> None:
        self.thread, self.client, self.workplace, self.place = thread, client, workplace, place
        self.menus = menus
        self.commands: list[CommandInfo] = []
        """As the client last heard of them."""
        self.closing = CancelToken()
        self._silent = CancelToken()
        self._hurry = threading.Event()
        self._introducer: threading.Thread | None = None
        self._events = thread.events()
        self._narrator = EventTranslator(client, thread.cwd)
        if client.offers.buffers:
            thread.feature(Files).unsaved = Buffers(thread, client).text

    def start(self, introduce: Callable[["Session"], None]) -> None:
        """Not before the client knows the session's id, or it would drop the first updates."""
        threading.Thread(target=self._relay, name=f"session {self.thread.id}", daemon=True).start()
        self._introducer = threading.Thread(target=introduce, args=(self,), name="introduction", daemon=True)
        self._introducer.start()

    def say(self, markdown: str) -> None:
        self._events.put(Said(markdown))

    def ask(self, question: str, options: Sequence[str], cancel: CancelToken) -> str | None:
        self._events.put(asked := QuestionAsked(PendingAnswer[str | None](), "", question, tuple(options)))
        return asked.reply.wait(cancel)

    def show_usage(self) -> None:
        """For when the history has changed, and no request has counted it yet."""
        with suppress(ConfigError):  # there may be no model
            context = self.thread.feature(Compaction).usage()
            self.client.usage(context.tokens, context.window, self.thread.state.usage.cost)

    def flush(self) -> None:
        """Wait until everything so far has been sent."""
        self._events.put(marker := Marker(threading.Event()))
        self._hurry.set()
        with suppress(Cancelled):
            self._silent.wait(marker.reached)

    def close(self) -> None:
        self.closing.cancel()
        if self._introducer:
            self._introducer.join()  # or it could start an MCP server that nothing would stop
        self.thread.close()

    def _relay(self) -> None:
        for first in self._events:
            self._hurry.clear()
            for event in up_to_date([first, *islice(self._events, self._events.unread)]):
                try:
                    self._tell(event)
                except Exception:  # one event that cannot be shown must not silence the session
                    traceback.print_exc()
            self.client.wait_for_room()
            self._hurry.wait(PAUSE)
        self._silent.cancel()

    def _tell(self, event: Event) -> None:
        match event:
            case Marker():
                self._narrator.settle()
                event.reached.set()
            case SettingsChanged():
                self.menus.settled()
                if {"profile", "model"}.intersection(event.keys):
                    self.client.update(ModeUpdate(self.menus.modes().current_mode_id))
                self.client.update(MenusUpdate(self.menus.all()))
            case Compacted():
                self._narrator.tell(event)
                self.show_usage()
            case _:
                self._narrator.tell(event)
