"""The server behind `git_client`, and the gateway that adds the user's login to git's own HTTP requests."""

import os
import re
import shutil
import ssl
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socket import socket
from tempfile import TemporaryDirectory, TemporaryFile
from urllib import request
from urllib.parse import urljoin

from treadle.base import hosts
from treadle.base.access import Access
from treadle.sandbox.git.identity import Identity
from treadle.sandbox.network.command_network import CommandNetwork, Refused
from treadle.sandbox.runner.git_client import INLINE, ORIGIN
from treadle.sandbox.runner_client import in_background

_ENDPOINT = r"(https?://[^?#\s]+)/(?:info/refs\?service=)?git-(upload|receive)-pack"
_FORWARDED = ("Accept", "Content-Encoding", "Content-Length", "Content-Type", "Git-Protocol", "User-Agent")
_SIGNED = (b"tree ", b"objec", b"certi")
"""How a commit, a tag and a push certificate begin. Nothing else is signed."""


class GitService(BaseHTTPRequestHandler):
    """Serves one connection of a command."""

    def __init__(self, client: socket, network: CommandNetwork, access: Access, identity: Identity) -> None:
        self._network, self._access, self._identity = network, access, identity
        super().__init__(client, ("", 0), None)  # type: ignore[arg-type]

    def do_RUN(self) -> None:
        with TemporaryDirectory() as folder:
            given = self.path.removeprefix(ORIGIN).split("/")
            kind, *words = (INLINE if word[:1] == INLINE else os.fsdecode(bytes.fromhex(word)) for word in given)
            files = {at: Path(folder, str(at)) for at, word in enumerate(given[1:]) if word[:1] == INLINE}
            for at, file in files.items():
                file.write_bytes(bytes.fromhex(given[at + 1][1:]))
            try:
                code = self._serve(kind, words, [str(files.get(at, word)) for at, word in enumerate(words)])
            except (Refused, FileNotFoundError) as error:
                self._send("2", f"{error}\n".encode())
                code = 255
            for signature in Path(folder).glob("*.sig"):
                self._send("sig", signature.read_bytes())
        self.wfile.write(b"exit %d\n" % code)

    def _serve(self, kind: str, words: list[str], arguments: list[str]) -> int:
        if kind == "login" and (address := hosts.remote_address(words[0])):
            self._network.admit(hosts.canonical(address[1]), address[2])
            return not self._identity.login(words[0])
        if kind == "credential":  # Git has been asked for a login, and has not gone through the gateway.
            if words == ["get"] and self._identity.has_helper:
                self._require("log in with the user's credential helper", push=False)
                raise self._network.refusal("The sandbox gives no command the user's logins.", Access(unsandboxed=True))
            return 0
        if kind == "shell" and (found := self._identity.ssh(words)):
            command, host, port = found
            self._require("use the user's SSH key", push=bool(re.search("^git-receive| upload$", command[-1])))
            self._network.admit(hosts.canonical(host), port)
            return self._run(command, env={"GIT_PROTOCOL": "version=2"} if "SendEnv=GIT_PROTOCOL" in words else {})
        if kind != "shell" and (program := self._identity.signer(kind, words)):
            if words[1] in ("sign", "-bsau"):
                self._require("sign as the user", push=False)
            if words[1] != "-bsau" or (start := self.rfile.read(5)) in _SIGNED:
                return self._run(program + arguments, start if words[1] == "-bsau" else b"")
        raise Refused("The sandbox lets git use the user's keys only to sign, verify, fetch and push.")

    def _require(self, what: str, *, push: bool) -> None:
        if not (self._access.push or (self._access.git and not push)):
            cause = f"The sandbox lets a command {'push' if push else what} only once that is granted."
            raise self._network.refusal(cause, Access(git=True, push=push))

    def _run(self, command: list[str], start: bytes = b"", env: dict[str, str] | None = None) -> int:
        """Run a program on the client's input, and send back what it prints."""
        pipe, env = subprocess.PIPE, self._identity.env | (env or {})
        with TemporaryFile() as errors:
            child = subprocess.Popen(command, 0, None, pipe, pipe, errors, cwd="/", env=env, start_new_session=True)
            assert child.stdout
            with self._network.ended.on_cancel(child.kill), child.stdout:
                in_background(self._feed, child, start)
                while data := child.stdout.read(1 << 16):
                    self._send("1", data)
                code = child.wait()
            errors.seek(0)
            self._send("2", errors.read())
        if code and (ignored := ", ".join(self._identity.ignored)):
            cause = f"The sandbox takes {ignored} only from the user's own git config, not from the repository's."
            self._network.refusal(cause, Access(unsandboxed=True))
        return code % 256

    def _feed(self, child: subprocess.Popen[bytes], start: bytes) -> None:
        assert child.stdin
        with suppress(OSError, ValueError), child.stdin:
            child.stdin.write(start)
            while data := self.rfile.read1(1 << 16):
                child.stdin.write(data)

    def _send(self, target: str, data: bytes) -> None:
        self.wfile.write(f"{target} {data.hex()}\n".encode())

    def do_GET(self) -> None:
        """Forward a request with the user's login. The proxy answers for one that is refused or fails."""
        url = self.path.removeprefix(ORIGIN)
        if not ((found := re.fullmatch(_ENDPOINT, url)) and (address := hosts.remote_address(url))):
            raise Refused("The sandbox lets git use the user's logins only to fetch and push.")
        host, port = hosts.canonical(address[1]), address[2]
        self._require("log in as the user", push=found[2] == "receive")
        self._network.admit(host, port)
        self._network.resolve(host, port, missing_ok=True)
        login, settings = self._identity.login(found[1]), self._identity.http_settings(found[1])
        headers = {name: self.headers[name] for name in _FORWARDED if name in self.headers}
        if login:
            headers["Authorization"] = login
        authorities = os.path.expanduser(os.environ.get("GIT_SSL_CAINFO") or settings.get("http.sslcainfo", ""))
        opener = request.OpenerDirector()  # which follows no redirect, since the next host must be admitted too
        opener.add_handler(request.ProxyHandler({} if host == hosts.LOCALHOST else None))
        opener.add_handler(request.HTTPHandler())
        opener.add_handler(request.HTTPSHandler(context=ssl.create_default_context(cafile=authorities or None)))
        url, body = re.sub("//[^/]*@", "//", url, count=1), self._body() if self.command == "POST" else None
        with opener.open(request.Request(url, body, headers)) as reply:
            if reply.status == 401:
                raise Refused(f"{host} refused the user's saved login.")
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.headers["Content-Type"] or "text/plain")
            if location := reply.headers["Location"]:
                self.send_header("Location", ORIGIN + urljoin(url, location))
            self.end_headers()
            shutil.copyfileobj(reply, self.wfile)

    do_POST = do_GET

    def _body(self) -> Iterator[bytes]:
        if length := self.headers["Content-Length"]:
            yield self.rfile.read(int(length))
        while not length and (size := int(self.rfile.readline(), 16)):
            yield self.rfile.read(size + 2)[:size]
        if not length:
            self.rfile.readline()

    def log_message(self, *_: object) -> None:
        pass
