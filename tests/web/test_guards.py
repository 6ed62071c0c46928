import http.client
import os
import signal
import socket
import subprocess
import sys
from http.cookies import SimpleCookie

import pytest

from treadle.base.config.folders import Folders
from treadle.base.web_ports import is_reserved
from treadle.testing import call, shell


def ask(site, path, method="GET", body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", site.port)
    connection.request(method, path, body, headers)
    with (response := connection.getresponse()):
        response.text = response.read().decode()
    connection.close()
    return response


def sign_in(site, **headers):
    traded = ask(site, f"/?secret={site.secret}", **headers)
    assert traded.status == 303
    return traded.headers["Location"], SimpleCookie(traded.headers["Set-Cookie"])["treadle"]


def test_only_the_owner_gets_in_and_only_from_the_page_until_the_secret_is_revoked(serve, project):
    site = serve()
    root, cookie = sign_in(site)
    own = {"Cookie": f"treadle={cookie.value}"}

    assert (cookie["httponly"], cookie["samesite"], cookie["path"] + "/") == (True, "lax", root)
    assert site.secret not in root + cookie.value
    assert "default-src 'none'; script-src 'self'" in ask(site, root, **own).headers["Content-Security-Policy"]
    assert ask(site, root, **own).status == 200
    for path, headers in ((root, {}), ("/", own), ("/?secret=%C3%A9", {}), (root, {"Cookie": "treadle=x"})):
        assert ask(site, path, **headers).status == 401
    for headers in ({"Host": f"rebound.example:{site.port}"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}):
        assert ask(site, root, **own, **headers).status == 403
        assert ask(site, f"/?secret={site.secret}", **headers).status == 403
    assert ask(site, f"{root}new", "POST", "text=go", **own).status == 403
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2" if sys.platform == "linux" else "::1", site.port))

    for path, said in (("threads/nosuch", "There is no thread"), ("x", "no such page"), ("cost?days=x", "cannot be x")):
        assert said in ask(site, root + path, **own).text
    for body, said in (("text=+", "The text is empty"), ("text=go&folder=/", "not a known project")):
        assert said in ask(site, f"{root}new", "POST", body, **own, Origin=site.origin).text
    assert "Choose another with --port" in project.treadle("web", "--no-open", "--port", site.port).stderr

    assert project.treadle("web", "--revoke").returncode == 0
    assert (ask(site, root, **own).status, ask(site, f"/?secret={site.secret}").status) == (401, 401)


def test_the_browser_that_is_opened_gets_a_ticket_that_works_once_and_ctrl_c_ends_the_server(serve, monkeypatch):
    monkeypatch.setenv("BROWSER", "echo")
    site = serve(options=())

    opened = site.process.stdout.readline().strip().removeprefix(site.origin)

    assert site.secret not in opened
    assert (ask(site, opened).status, ask(site, opened).status) == (303, 401)
    site.process.send_signal(signal.SIGINT)
    assert (site.process.wait(), "Traceback" in site.process.stderr.read()) == (130, False)


def test_a_public_address_is_served_and_printed_as_a_qr_code(serve, server, project):
    server.configure('web_address = "https://Box.example/"')
    site = serve()

    assert site.process.stdout.readline() == f"https://box.example/?secret={site.secret}\n"
    root, cookie = sign_in(site, Host="box.example")
    assert cookie["secure"]
    assert is_reserved(Folders.find(), "box.example", 443)
    proxied = {"Host": "box.example", "Origin": "https://box.example", "Cookie": f"treadle={cookie.value}"}
    assert ask(site, root, **proxied).status == 200
    site.kill()
    assert "█" in site.process.stderr.read()

    server.configure('web_address = "http://box.example"')
    assert "must be an HTTPS address" in project.treadle("web", "--no-open", "--port", 0).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="Seatbelt leaves the loopback open")
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_a_thread_reaches_neither_the_port_nor_the_secret_though_localhost_is_granted(serve, project, server, backend):
    server.pages["/open"] = "the user's own server"
    agent = project.agent(allow_hosts=["localhost"], sandbox_backend=backend, writable_roots=[project.home])
    thread = agent.thread()
    if "own server" not in (first := project.call(shell(f"curl -sS {server.root}/open"), thread=thread)).output:
        assert backend in first.output.lower()
        pytest.skip(first.output)
    site = serve()  # after the sandbox has started

    for how in (f"--noproxy '*' {site.origin}", f"--noproxy '' http://localhost:{site.port}"):
        output = project.call(shell(f"curl -sS {how}/static/page.js"), thread=thread).output
        assert "that host is denied" in output
    fetched = project.call(call("fetch", url=f"{site.origin}/static/page.js"), thread=thread)
    assert (fetched.status, "Treadle's own page" in fetched.output) == ("denied", True)
    file = project.home / "sockets/web/secret"
    assert file.read_text() == site.secret
    for reading in (shell(f"rev {file}"), call("read", path=str(file))):
        assert project.call(reading, thread=thread).status != "success"

    site.kill()
    assert not is_reserved(agent.folders, "localhost", site.port)
    listen = f"import socket; s = socket.create_server(('127.0.0.1', {site.port})); open('up', 'w'); s.accept()"
    os.mkfifo(project.root / "up")
    project.call(shell(f'{sys.executable} -c "{listen}"', background=True), thread=thread)
    project.read("up")
    with pytest.raises(ConnectionRefusedError):  # an open tab would have sent it the cookie
        ask(site, "/")


def test_no_other_command_loads_the_server():
    code = (
        "import sys; from treadle.frontends.cli import main\n"
        "for name in main.COMMANDS: main.subcommand(name, 'parser')()\n"
        "print({'jinja2', 'starlette', 'uvicorn', 'segno'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
