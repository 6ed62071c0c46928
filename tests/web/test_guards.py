"""The guards that no browser can show. `test_page.py` has the rest."""

import http.client
import signal
import socket
import subprocess
import sys
from http.cookies import SimpleCookie

import pytest

from treadle.base.config.folders import Folders
from treadle.base.web_ports import is_reserved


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


def test_the_browser_that_is_opened_gets_a_ticket_that_works_once_and_ctrl_c_ends_the_server(serve, monkeypatch):
    monkeypatch.setenv("BROWSER", "echo")
    site = serve(options=())

    opened = site.process.stdout.readline().strip().removeprefix(site.origin)

    assert site.secret not in opened
    assert (ask(site, opened).status, ask(site, opened).status) == (303, 401)
    site.process.send_signal(signal.SIGINT)
    assert (site.process.wait(), "Traceback" in site.process.stderr.read()) == (130, False)


def test_a_public_address_is_served_on_the_loopback_and_printed_as_a_qr_code(serve, server, project):
    server.configure('web_address = "https://Box.example/"')
    site = serve()

    assert site.process.stdout.readline() == f"https://box.example/?secret={site.secret}\n"
    root, cookie = sign_in(site, Host="box.example")
    assert cookie["secure"]
    assert is_reserved(Folders.find(), "box.example", 443)
    proxied = {"Host": "box.example", "Origin": "https://box.example", "Cookie": f"treadle={cookie.value}"}
    assert ask(site, root, **proxied).status == 200
    assert ask(site, f"{root}new", "POST", "text=go", Cookie=proxied["Cookie"]).status == 403  # it has no Origin
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2" if sys.platform == "linux" else "::1", site.port))
    assert "Choose another with --port" in project.treadle("web", "--no-open", "--port", site.port).stderr
    site.kill()
    assert "█" in site.process.stderr.read()

    server.configure('web_address = "http://box.example"')
    assert "must be an HTTPS address" in project.treadle("web", "--no-open", "--port", 0).stderr


def test_no_other_command_loads_the_server():
    code = (
        "import sys; from treadle.frontends.cli import main\n"
        "for name in main.COMMANDS: main.subcommand(name)\n"
        "print({'jinja2', 'starlette', 'uvicorn', 'segno'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
