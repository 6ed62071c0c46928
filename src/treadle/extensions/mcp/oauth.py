"""Signing in to remote servers. A browser opens only when the user asks for it, never in the middle of a turn."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from mcp.client.oauth import FileOAuthStore, InMemoryOAuthStore, OAuthApp, OAuthError, UserAuth, authorize_in_browser

from treadle.config.folders import Folders, private_folder
from treadle.kernel.errors import TreadleError


def credentials(url: str, folders: Folders | None) -> UserAuth:
    """Adds the stored token to requests for `url`, and renews it. Without `folders` there is none."""
    store = FileOAuthStore(private_folder(folders.data / "mcp"), encryption_key=None) if folders else None
    return OAuthApp("Treadle", store=store or InMemoryOAuthStore()).auth(url, user_id="local")


def login(url: str, folders: Folders) -> None:
    _run(authorize_in_browser(credentials(url, folders)))


def logout(url: str, folders: Folders) -> None:
    _run(credentials(url, folders).delete_tokens())


def _run(flow: Coroutine[Any, Any, object]) -> None:
    try:
        asyncio.run(flow)
    except OAuthError as error:
        raise TreadleError(f"The sign-in failed: {error}") from None
