"""Lets only the page's owner in. The page is a remote control for a shell, so every request passes through here."""

import hmac
import secrets
from pathlib import Path
from urllib.parse import urlsplit

from starlette.middleware.base import RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response

from treadle.base.config.folders import write_private
from treadle.frontends.web.rendering import TEMPLATES

COOKIE, COOKIE_SECONDS = "treadle", 365 * 86_400
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Secret:
    """The secret in the printed address. It is read at each use, so that another process can revoke it."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def read(self) -> str:
        if not (self._file.exists() and self._file.stat().st_size):
            self.renew()
        return self._file.read_text()

    def renew(self) -> None:
        write_private(self._file, secrets.token_urlsafe(24).encode())

    def derived(self, purpose: str) -> str:
        return hmac.digest(self.read().encode(), purpose.encode(), "sha256").hex()


class Guard:
    """Checks Host and Origin, trades the secret for a cookie, and requires that cookie.

    A browser sends a cookie to every port of its host, a sandboxed command's dev server included. So the page lies
    under a path that cannot be guessed, and the cookie is for that path alone.
    """

    def __init__(self, secret: Secret, origins: list[str]) -> None:
        self._secret, self._origins = secret, origins
        self.ticket = secrets.token_urlsafe(24)
        """Stands for the secret once. It is for a browser's command line, which other processes can read."""

    async def __call__(self, request: Request, serve: RequestResponseEndpoint) -> Response:
        response = self._refusal(request) or await serve(request)
        response.headers.update(HEADERS)
        return response

    def _refusal(self, request: Request) -> Response | None:
        """The response to a request that is not to be served."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if host not in (urlsplit(known).netloc for known in self._origins):
            return PlainTextResponse("Treadle is not served under this name. For a proxy, set `web_address`.", 403)
        if origin not in self._origins and (origin or request.method != "GET"):
            return PlainTextResponse("This request did not come from Treadle's own page.", 403)
        root, cookie = f"/{self._secret.derived('path')[:16]}", self._secret.derived("cookie")
        if (path := request.scope["path"]).startswith("/static/"):
            return None
        if path.startswith(f"{root}/") and _same(request.cookies.get(COOKIE, ""), cookie):
            request.scope["root_path"] = root
            return None
        if _same(given := request.query_params.get("secret", ""), self.ticket):
            self.ticket = secrets.token_urlsafe(24)
        elif not _same(given, self._secret.read()):
            return HTMLResponse(TEMPLATES.get_template("locked.html").render(), 401)
        secure = f"http://{host}" not in self._origins or request.url.scheme == "https"
        response = RedirectResponse(f"{root}/", 303)
        response.set_cookie(COOKIE, cookie, COOKIE_SECONDS, path=root, secure=secure, httponly=True, samesite="lax")
        return response


def _same(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(), wanted.encode())
