import select
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import closing, suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest

from treadle import Agent, CancelToken
from treadle.base.http import TransferFailed, Transport
from treadle.errors import Cancelled

from support.hosted import Hosted
from support.server import HANG_UP, Server, Status


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    folder = tmp_path_factory.mktemp("tls")
    words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test -keyout key -out cert"
    names = "subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *words.split(), "-addext", names], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def secure(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(authority / "cert", authority / "key")
    server = Server()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.url, server.script = server.url.replace("http", "https"), lambda _: "hello"
    with server:
        yield server


@pytest.fixture
def proxy(secure):
    """Tunnels to `secure`, whatever is asked for, and keeps each request's first line."""

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    class Tunnel(StreamRequestHandler):
        def handle(self):
            proxy.asked.append(self.rfile.readline().decode().strip())
            while self.rfile.readline().strip():
                pass
            with socket.create_connection(("127.0.0.1", secure.server_port)) as onward:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=pump, args=(onward, self.connection), daemon=True).start()
                pump(self.connection, onward)

    with ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.asked, proxy.daemon_threads, proxy.url = [], True, f"http://127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy
        proxy.shutdown()


def test_an_unknown_authority_is_refused_until_it_is_named(project, secure, authority, monkeypatch):
    secure.configure()

    assert "set SSL_CERT_FILE" in Hosted(project).run("go").error
    assert secure.requests == []

    monkeypatch.setenv("SSL_CERT_FILE", str(authority / "cert"))
    assert Hosted(project).run("go").text == "hello"


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy", "ALL_PROXY"])
def test_https_goes_through_the_proxy(project, secure, proxy, authority, monkeypatch, variable):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority / "cert"))
    monkeypatch.setenv(variable, proxy.url)
    secure.configure()

    assert Hosted(project).run("go").text == "hello"
    assert proxy.asked == [f"CONNECT 127.0.0.1:{secure.server_port} HTTP/1.1"]

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert Hosted(project).run("go").text == "hello"
    assert len(proxy.asked) == 1


def test_plain_http_goes_through_the_proxy_but_not_to_a_local_server(project, server, monkeypatch):
    with Server() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.root)
        proxy.replies("by proxy")
        server.replies("directly")

        assert Hosted(project).run("go").text == "by proxy"
        assert Hosted(project, model="llamacpp/m").run("go").text == "directly"


def test_a_redirect_does_not_take_the_key_elsewhere(project, server):
    server.replies(Status(308, "", {"Location": f"{server.url}/other/chat/completions"}), "followed")

    assert "base_url" in Hosted(project).run("go").error


def test_a_header_cannot_smuggle_another(server):
    with pytest.raises(TransferFailed), Transport().open(server.url, CancelToken(), headers={"a": "b\r\nc: d"}):
        pass


def test_a_cancel_ends_an_upload_that_the_server_does_not_read():
    cancel, body = CancelToken(), bytes(100 << 20)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        threading.Thread(target=lambda: (select.select([deaf], [], [], 30), cancel.cancel())).start()

        with pytest.raises(Cancelled), Transport().open(url, cancel, body=body) as response:
            response.wait_until_sent()


def test_a_refusal_is_heard_before_the_upload_has_ended():
    def refuse():
        with deaf.accept()[0] as connection:
            connection.recv(1)
            connection.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno")
            heard.wait(30)

    heard, body = threading.Event(), bytes(100 << 20)
    with socket.create_server(("127.0.0.1", 0)) as deaf, closing(Transport()) as transport:
        threading.Thread(target=refuse).start()

        with transport.open(f"http://127.0.0.1:{deaf.getsockname()[1]}", CancelToken(), body=body) as response:
            response.wait_until_sent()
            assert (response.status(), response.read(9)) == (413, b"no")
    heard.set()


def test_a_long_request_is_sent_again_whole_if_the_kept_connection_was_closed(project, server):
    server.window = 10_000_000
    server.configure()
    server.replies("one", "two", HANG_UP, "three")
    events, prompts = [], [f"{number} " * 400_000 for number in range(3)]

    with Agent(project.root, working_window=server.window).thread() as thread:
        thread.listen(events.append)
        answers = [thread.run(prompt).text for prompt in prompts]

    lost, again = server.requests[2:]
    assert answers == ["one", "two", "three"] and not any(event.type == "retrying" for event in events)
    assert again.raw == lost.raw and all(prompt in again.text for prompt in prompts)
