"""OpenAI's "Sign in with ChatGPT" for open-source tools, from developers.openai.com/siwc/token-sharing-open-source."""

import fcntl
import os
import threading
import time
from base64 import urlsafe_b64encode
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from hashlib import sha256
from pathlib import Path
from secrets import token_urlsafe
from typing import Any
from urllib.parse import parse_qsl, urlencode
from uuid import uuid4

import msgspec
from msgspec.structs import replace

from treadle.base.config.folders import private_folder, write_private
from treadle.base.http import TransferFailed, Transport
from treadle.kernel.cancel import CancelToken, PendingAnswer
from treadle.kernel.errors import ConfigError, ProviderError
from treadle.models.accounts.account import Account, Headers, bearer
from treadle.models.protocols.reader import Json, at, count

RESOURCE = "https://api.openai.com/v1"
PLAN_SCOPE = "chatgpt.tokens.use.direct"
SCOPE = f"openid profile email offline_access resource.invoke {PLAN_SCOPE}"
_NEW_CLIENT = {"client_id": "dynamic_agent_client", "agent_name_hint": "Treadle"}
PORT = 1455
RENEW_EARLY_SECONDS = 180


class _Stored(msgspec.Struct, frozen=True):
    host_id: str
    """Names this installation to OpenAI. It outlives a sign-out."""
    client_id: str = ""
    access_token: str = ""
    refresh_token: str = ""
    expires: float = 0


class ChatGpt(Account):
    @property
    def file(self) -> Path:
        return self._keys.file.with_name(f"{self.endpoint.name}.v1.json")

    @property
    def set_up(self) -> bool:
        return self.file.exists() and bool(self._stored().refresh_token)

    def log_in(self, show: Callable[[str], None], cancel: CancelToken) -> str:
        """Sign in through the browser, and return the account's email address. `show` gets the address to open."""
        import jwt  # noqa: PLC0415

        with self._locked() as stored:
            self._store(stored)
        verifier, state, nonce = token_urlsafe(48), token_urlsafe(), token_urlsafe()
        challenge = urlsafe_b64encode(sha256(verifier.encode()).digest()).rstrip(b"=").decode()
        client = {"client_id": stored.client_id} if stored.client_id else _NEW_CLIENT
        client = client | {"ext_agent_host_id": stored.host_id, "resource": RESOURCE, "scope": SCOPE}
        proofs = {"state": state, "nonce": nonce, "code_challenge": challenge, "code_challenge_method": "S256"}
        with _callback(state) as (address, came_back):
            query = urlencode({"response_type": "code", "redirect_uri": address, **client, **proofs})
            show(f"{_issuer()}/api/accounts/authorize?{query}")
            answer = came_back.wait(cancel)
        stored = replace(stored, client_id=stored.client_id or answer.get("client_id", ""))
        if "code" not in answer or not stored.client_id:
            raise ConfigError(f"The sign-in failed: {answer.get('error', 'OpenAI registered no client')}.")
        tokens = _tokens(
            stored, "authorization_code", code=answer["code"], code_verifier=verifier, redirect_uri=address
        )
        try:
            id_token, published = str(tokens.get("id_token")), jwt.PyJWKSet.from_dict(_ask(_discovered("jwks_uri")))
            key = published[jwt.get_unverified_header(id_token)["kid"]]
            claims = jwt.decode(id_token, key, ["RS256"], audience=stored.client_id, issuer=_issuer(), leeway=300)
            if claims["nonce"] != nonce:
                raise jwt.InvalidTokenError("it is for another sign-in")
        except (jwt.PyJWTError, KeyError) as error:
            raise ConfigError(f"The sign-in failed, because its ID token is not valid: {error}.") from None
        if PLAN_SCOPE not in str(tokens.get("scope")).split():
            raise ConfigError("Treadle was not allowed to use the ChatGPT plan. Sign in again, and allow it.")
        with self._locked():
            self._store(_with_tokens(stored, tokens))
        return str(claims.get("email", "your account"))

    def log_out(self) -> None:
        with self._locked() as stored:
            if not stored.refresh_token:
                raise ConfigError(f"You are not signed in to {self.endpoint.name}.")
            self._store(_Stored(stored.host_id))
        form = {"token": stored.refresh_token, "token_type_hint": "refresh_token", "client_id": stored.client_id}
        try:
            _ask(_discovered("revocation_endpoint"), form)
        except ProviderError as error:
            raise ConfigError(
                f"The tokens are deleted, but not revoked: do that in ChatGPT's settings. {error}"
            ) from None

    def _sign_in(self, url: str, body: bytes, *, renew: bool) -> Headers:
        with self._locked() as stored:
            rejected = renew and bearer(stored.access_token) == self._latest
            if rejected or time.time() > stored.expires - RENEW_EARLY_SECONDS:
                tokens = _tokens(stored, "refresh_token", refresh_token=stored.refresh_token)
                self._store(stored := _with_tokens(stored, tokens))
        return bearer(stored.access_token)

    @contextmanager
    def _locked(self) -> Iterator[_Stored]:
        """What is stored, held against other processes, since a refresh token works only once."""
        with open(private_folder(self.file.parent) / f".{self.file.name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield self._stored()

    def _stored(self) -> _Stored:
        """What is stored. A file that cannot be read counts as none, since a sign-in makes it again."""
        try:
            return msgspec.json.decode(self.file.read_bytes(), type=_Stored)
        except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return _Stored(uuid4().urn)

    def _store(self, stored: _Stored) -> None:
        write_private(self.file, msgspec.json.encode(stored))


def _issuer() -> str:
    return os.environ.get("TREADLE_CHATGPT_ISSUER") or "https://auth.openai.com"


def _discovered(name: str) -> str:
    return str(_ask(f"{_issuer()}/.well-known/openid-configuration").get(name))


def _tokens(stored: _Stored, grant: str, **fields: str) -> Json:
    form = {"grant_type": grant, "client_id": stored.client_id, "resource": RESOURCE, **fields}
    return _ask(f"{_issuer()}/api/accounts/oauth/token", form)


def _with_tokens(stored: _Stored, tokens: Json) -> _Stored:
    refresh, expires = tokens.get("refresh_token") or stored.refresh_token, time.time() + count(tokens, "expires_in")
    return replace(stored, access_token=tokens.get("access_token") or "", refresh_token=refresh, expires=expires)


def _ask(url: str, form: dict[str, str] | None = None) -> Json:
    body = urlencode(form or {}).encode()
    try:
        with closing(Transport()) as transport, transport.open(url, CancelToken(), body=body) as response:
            status, data = response.status(), response.read(1 << 20)
        answer = msgspec.json.decode(data or b"{}", type=Json) if status < 429 else {}
    except (TransferFailed, msgspec.DecodeError) as error:
        raise ProviderError(f"OpenAI's sign-in service failed: {error}.", "transient") from None
    if status >= 429:
        raise ProviderError(f"OpenAI's sign-in service answered {status}.", "transient")
    if status != 200:
        reason = at(answer, "error", "code") or answer.get("error")
        raise ProviderError(f"OpenAI refused the sign-in ({reason}). Run `treadle login chatgpt`.", "auth")
    return answer


@contextmanager
def _callback(state: str) -> Iterator[tuple[str, PendingAnswer[dict[str, str]]]]:
    """A loopback address for the browser to come back to, and the query with which it does."""
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer  # noqa: PLC0415

    answer = PendingAnswer[dict[str, str]]()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            query = dict(parse_qsl(self.path.partition("?")[2]))
            self.send_response(200 if (ours := query.get("state") == state) else 404)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            if ours:
                self.wfile.write(b"You can close this page, and go back to Treadle.")
                answer.send(query)

        def log_message(self, *_: Any) -> None:
            """The address holds the code, so nothing is logged."""

    try:
        server = ThreadingHTTPServer(("127.0.0.1", PORT), Handler)
    except OSError:
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    with server, ExitStack() as stack:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        stack.callback(server.shutdown)
        yield f"http://127.0.0.1:{server.server_port}/auth/callback", answer
