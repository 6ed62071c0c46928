"""The headers that let a request in."""

import os
import threading
from pathlib import Path

from treadle.base.config.variables import filled
from treadle.base.secrets import secret_values
from treadle.kernel.cancel import CancelToken, PendingAnswer
from treadle.kernel.errors import ConfigError, ProviderError
from treadle.models.accounts.keys import Keys, is_key
from treadle.models.endpoint import Endpoint

Headers = dict[str, str]
COMMAND_SECONDS = 120
_KEY_HEADERS = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}
_CREDENTIALS = ("authorization", *_KEY_HEADERS.values())


def bearer(token: str) -> Headers:
    return {"authorization": f"Bearer {token}"}


class Account:
    """The credentials for one endpoint: from a command, a variable or the stored keys. A subclass can also sign in."""

    def __init__(self, endpoint: Endpoint, keys: Keys) -> None:
        self.endpoint, self._keys = endpoint, keys
        self._given = keys.given.get(endpoint.name, "")
        self._lock = threading.Lock()
        self._latest: Headers = {}
        self._stale = False

    @property
    def key(self) -> str:
        """The key or token that is to be had without running anything."""
        preset = self.endpoint.preset
        variables = (os.environ.get(variable, "").strip() for variable in (preset.token, *preset.keys))
        return self._given or next(filter(None, variables), "") or self._keys.stored().get(self.endpoint.name, "")

    @property
    def set_up(self) -> bool:
        """Whether the user has given what it needs, so that its models are worth offering."""
        endpoint = self.endpoint
        return bool(not endpoint.needs_key or self.key or endpoint.section.api_key_command)

    def endpoint_for(self, model: str) -> Endpoint:
        """Where and how that model is reached. Raises `ConfigError` if it cannot be."""
        if not self.set_up:
            raise ConfigError(f"There is no key for {self.endpoint.name}. {self.endpoint.key_advice}")
        return self.endpoint

    def headers(self, url: str, body: bytes, cancel: CancelToken) -> Headers:
        """The credentials for a request, and the user's own headers."""
        endpoint = self.endpoint
        try:
            own = {name.lower(): filled(value, os.environ) for name, value in endpoint.section.headers.items()}
        except ConfigError as error:
            raise ProviderError(f"{endpoint.name} cannot be used. {error}", "auth") from None
        if self._given:
            return {name: own[name] for name in own if name not in _CREDENTIALS} | self._as_key(self._given)
        headers = (self._fetched(url, body, cancel) if self._renewable else self._as_key(self.key)) | own
        secrets = ((name, value.rpartition(" ")[2]) for name, value in secret_values(headers))
        self._keys.sent.update(pair for pair in secrets if not pair[1].startswith("Signature="))  # AWS's, used once
        return headers

    def renew(self, rejected: Headers) -> bool:
        """Get new credentials for the next request, unless another has done so. False if there can be none."""
        self._stale |= any(rejected.get(name) == self._latest.get(name, "") for name in _CREDENTIALS)
        return self._renewable

    @property
    def _renewable(self) -> bool:
        signs_in = self.endpoint.preset.account and self.endpoint.signs_in and not self.key
        return bool(signs_in or self.endpoint.section.api_key_command) and not self._given

    def _as_key(self, key: str) -> Headers:
        preset = self.endpoint.preset
        is_token = key == os.environ.get(preset.token, "").strip() or preset.account in ("bedrock", "vertex")
        name = None if is_token else _KEY_HEADERS.get(preset.api)
        return ({name: key} if name else bearer(key)) if key else {}

    def _sign_in(self, url: str, body: bytes, *, renew: bool) -> Headers:
        """The headers from the account's own sign-in. It may block, and raise anything."""
        raise NotImplementedError

    def _fetched(self, url: str, body: bytes, cancel: CancelToken) -> Headers:
        """Fetch on a worker of its own. A cancel then neither waits for it, nor cuts a token's renewal in half."""
        outcome = PendingAnswer[Headers | Exception]()

        def fetch() -> None:
            with self._lock:
                try:
                    command, renew = self.endpoint.section.api_key_command, self._stale
                    self._latest = self._run(command, renew=renew) if command else self._sign_in(url, body, renew=renew)
                    self._stale = False
                    outcome.send(self._latest)
                except Exception as error:  # each library has errors of its own, and lets its HTTP client's through
                    outcome.send(error)

        threading.Thread(target=fetch, name="credentials", daemon=True).start()
        if isinstance(result := outcome.wait(cancel), dict):
            return result
        reason = str(result).strip().partition("\n")[0].rstrip(".")
        message = f"There are no credentials for {self.endpoint.name}: {reason}. {self.endpoint.key_advice}"
        raise result if isinstance(result, ProviderError) else ProviderError(message, "auth")

    def _run(self, command: str, *, renew: bool) -> Headers:
        import subprocess  # noqa: PLC0415

        if self._latest and not renew:
            return self._latest
        # Not in the workspace, where the agent could put a file in the place of one that the command runs or imports.
        done = subprocess.run(
            command, shell=True, input=b"", capture_output=True, cwd=Path.home(), timeout=COMMAND_SECONDS
        )
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split())[-300:]
            raise ConfigError(f"api_key_command exited with {done.returncode}. {said}")
        if not is_key(key := done.stdout.decode("utf-8-sig", "replace").strip()):
            raise ConfigError("api_key_command must print the key as one word, and nothing else")
        # A gateway for Claude may look in either header.
        return self._as_key(key) | (bearer(key) if self.endpoint.preset.api == "anthropic" else {})
