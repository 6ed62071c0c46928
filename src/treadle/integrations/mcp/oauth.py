"""Signing in to remote servers. A browser opens only when the user asks for it, never in the middle of a turn."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Coroutine
from subprocess import DEVNULL, Popen
from typing import TYPE_CHECKING, Any

import httpx2
from mcp.client.oauth import FileOAuthStore, InMemoryOAuthStore, OAuthApp, OAuthError, UserAuth, authorize_in_browser

from treadle.base.config.folders import Folders, private_folder
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TreadleError

if TYPE_CHECKING:
    from treadle.runtime.thread import AgentContext


def credentials(url: str, folders: Folders | None) -> UserAuth:
    """Adds the stored token to requests for `url`, and renews it. Without `folders` there is none."""
    store = FileOAuthStore(private_folder(folders.data / "mcp"), encryption_key=None) if folders else None
    return OAuthApp("Treadle", store=store or InMemoryOAuthStore()).auth(url, user_id="local")


def login(url: str, agent: AgentContext, cancel: CancelToken, show: Callable[[str], object]) -> None:
    async def open_url(address: str) -> None:
        show(address)
        _open_browser(address)

    _run(authorize_in_browser(credentials(url, agent.folders), open_url=open_url), agent, cancel)


def logout(url: str, agent: AgentContext) -> None:
    _run(credentials(url, agent.folders).delete_tokens(), agent, CancelToken())


def _open_browser(address: str) -> None:
    """In a process of its own, so that a browser cannot draw on the user's terminal."""
    argv = [sys.executable, "-I", "-m", "webbrowser", "-t", address]
    opener = Popen(argv, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
    threading.Thread(target=opener.wait, name="browser", daemon=True).start()


def _run(flow: Coroutine[Any, Any, object], agent: AgentContext, cancel: CancelToken) -> None:
    try:
        agent.awaited(flow, cancel)
    except (OAuthError, httpx2.HTTPError) as error:
        raise TreadleError(f"The sign-in failed: {error}") from None
