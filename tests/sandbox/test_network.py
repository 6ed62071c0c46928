import os
import socket
import urllib.request

import pytest

from treadle.base import hosts
from treadle.base.access import Access
from treadle.testing import call, shell

from support.sandbox import Site, first_line, python, was_reached

SERVE = """
import socket
server = socket.create_server(("", %d))
print(server.getsockname()[1], flush=True)
while True:
    client = server.accept()[0]
    client.recv(999)
    client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\ninside")
    client.close()
"""
CURL = "curl -sSf --noproxy ''"


def serve():
    """On a port that is free outside too, where it has to open."""
    with socket.create_server(("", 0)) as probe:
        return python(SERVE % probe.getsockname()[1])


def allow(box, site, *names):
    """The test's names all mean this machine, so its own address has to be listed as well."""
    box.settings["allow_hosts"] = [f"localhost:{site.port}", *names]


def test_the_sandboxs_own_loopback_and_sockets_work(any_kernel):
    script = """
import asyncio, select, multiprocessing, os, socket, threading
names = ["here.sock", os.environ["TMPDIR"] + "/s", f"\\0{os.urandom(6).hex()}"]
for family, address in [(2, ("127.0.0.1", 0)), *((1, name) for name in names)]:
    server = socket.create_server(address, family=family)
    client = socket.socket(family)
    client.settimeout(30)
    client.connect(server.getsockname())
    client.send(b"x")
    assert server.accept()[0].recv(1) == b"x"
near, far = socket.socketpair(type=socket.SOCK_DGRAM)
near.send(b"y")
assert far.recv(1) == b"y"
(quiet := socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", 0))
assert not select.select([quiet], [], [], 0)[0]  # Gradle waits on one
multiprocessing.Lock()
async def woken():
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    threading.Thread(target=loop.call_soon_threadsafe, args=(event.set,)).start()
    await event.wait()
asyncio.run(woken())
"""
    any_kernel.out(python(script))


def test_the_users_servers_and_sockets_are_out_of_reach(any_kernel, home, monkeypatch):
    monkeypatch.chdir(any_kernel.project.root)
    kinds = [(2, 1, ("127.0.0.1", 0)), (2, 2, ("127.0.0.1", 0)), (1, 1, "../s"), (1, 2, "../d"), (1, 1, "in-workspace")]
    canaries = []
    for family, kind, address in [*kinds, (1, 1, f"\0{os.urandom(6).hex()}")]:
        canaries.append(canary := socket.socket(family, kind))
        canary.bind(address)
        if kind == socket.SOCK_STREAM:
            canary.listen()
    script = f"""
import contextlib, socket
for family, kind, address in {[(int(each.family), int(each.type), each.getsockname()) for each in canaries]}:
    for attempt in (
        lambda s: s.connect(address) or s.send(b"x"),
        lambda s: s.sendto(b"x", address),
        lambda s: s.sendto(b"x", socket.MSG_FASTOPEN, address),
        lambda s: socket.socketpair(type=2)[0].sendto(b"x", address),
    ):
        with contextlib.suppress(OSError, TypeError):
            attempt(socket.socket(family, kind))
"""
    any_kernel.out(python(script))

    assert [each for each in canaries if was_reached(each)] == []
    for canary in canaries:
        canary.close()


def test_a_socket_has_no_device_but_the_loopback(box):
    script = "import socket as s; print(s.socket().getsockopt(1, s.SO_BINDTODEVICE, 16), s.if_nameindex())"

    device, interfaces = box.out(python(script)).split(" ", 1)

    assert device == r"b'lo\x00'" or interfaces == "[(1, 'lo')]\n"


def test_a_granted_unix_socket_can_be_reached(box, monkeypatch):
    monkeypatch.chdir(box.project.root)
    connect = python("import socket; socket.socket(1).connect('../db')")
    with socket.create_server("../db", family=socket.AF_UNIX) as database:
        grant = box.blocked(connect).access
        box.out(connect, access=grant)

        assert grant == Access(write=frozenset({f"{box.project.root.parent}/db"}))
        assert was_reached(database)


def test_a_server_is_reached_by_later_commands_under_any_grant_and_by_the_user(box):
    with box.sandbox.spawn(serve(), background=True) as job:
        url = f"http://127.0.0.1:{(port := int(first_line(job)))}"

        assert box.out(f"curl -sS {url}") == box.out(f"curl -sS {url}", access=Access(git=True)) == "inside"
        assert urllib.request.urlopen(url).read() == b"inside"
        assert job.ports == {port: port}
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_a_server_that_a_foreground_command_leaves_running_opens_to_the_user(box):
    port = box.shell(f"mkfifo port; {serve()} > port & head -1 port").output.split()[0]

    assert urllib.request.urlopen(f"http://127.0.0.1:{port}").read() == b"inside"


def test_an_allowed_host_is_reached_by_plain_http_and_by_tunnel(box, site):
    allow(box, site, "*.example.test")
    url = f"http://a.example.test:{site.port}/page?q=1"

    assert box.out(f"{CURL} -H 'Host: other.test' {url}; {CURL} --proxytunnel {url}") == "hellohello"
    path, headers = site.requests[0]
    assert (path, headers["Host"]) == ("/page?q=1", f"a.example.test:{site.port}")
    assert not any(name.lower().startswith("proxy") for name in headers)


def test_deny_beats_allow(box, site):
    allow(box, site, "*.example.test")
    box.settings["deny_hosts"] = ["bad.example.test"]

    assert box.blocked(f"{CURL} http://BAD.example.test.:{site.port}/").final
    assert not site.requests


def test_a_name_that_resolves_to_a_private_address_is_refused(box, site):
    box.settings["allow_hosts"] = ["example.test", "*"]

    blocked = box.blocked(f"{CURL} http://example.test:{site.port}/")

    assert blocked.access == Access(hosts=frozenset({f"localhost:{site.port}"}))
    assert not site.requests


def test_an_unlisted_host_is_asked_about_once_and_the_approval_ends_with_the_call(box, site):
    allow(box, site)
    box.answer = "once"
    fetch = f"{CURL} http://new.test:{site.port}/"

    assert box.shell(f"{fetch} & {fetch} & wait; {fetch}").output.count("hello") == 3
    assert len(box.prompts) == 1

    box.shell(f"read; {fetch}; read", background=True)
    assert "hello" in box.call(call("job", id=1, action="write", text="\n", until="hello")).output

    box.answer = "deny"
    assert box.shell(fetch).status == "denied"  # beside a job that may reach the host
    assert (len(box.prompts), len(site.requests)) == (3, 4)


def test_a_port_of_the_users_is_relayed_once_it_is_listed_or_approved(box, site):
    allow(box, site)
    box.answer = "once"
    with Site() as other, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))

        assert box.shell(f"curl -sS http://localhost:{site.port}/").output == "hello"
        assert box.shell(f"curl -sS http://127.0.0.1:{unused.getsockname()[1]}/").status == "error"
        assert not box.prompts
        assert box.shell(f"curl -sS http://127.0.0.1:{other.port}/").output == "hello"
        assert len(box.prompts) == 1


def test_exec_names_the_flag_that_opens_a_port_and_the_flag_works(project, server, site):
    flag = f"--allow-host localhost:{site.port}"
    server.replies(*[shell(f"curl -sS http://127.0.0.1:{site.port}/"), "done"] * 2)

    refused = project.treadle("exec", "go")
    assert (refused.returncode, site.requests) == (4, [])
    assert flag in refused.stderr

    assert project.treadle("exec", *flag.split(), "go").returncode == 0
    assert server.results == ["hello"]


def test_the_users_own_proxy_is_used_for_allowed_hosts(box, site, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://me:pw@127.0.0.1:{site.port}")
    box.settings["allow_hosts"] = ["example.test", "localhost:80"]

    assert box.out(f"{CURL} http://example.test/x; env | grep -c me:pw; true") == "hello0\n"
    path, headers = site.requests[0]
    assert (path, headers["Proxy-Authorization"]) == ("http://example.test/x", "Basic bWU6cHc=")


def test_the_proxy_answers_nonsense_with_an_error(box):
    script = """
import os, socket
host, port = os.environ["http_proxy"][7:].split(":")
for nonsense in (b"\\xff\\r\\n\\r\\n", b"GET / HTTP/1.1\\r\\n\\r\\n", b"CONNECT a:b HTTP/1.1\\r\\n\\r\\n"):
    client = socket.create_connection((host, int(port)))
    client.sendall(nonsense)
    print(client.recv(12).decode())
"""
    assert box.out(python(script)) == "HTTP/1.1 400\n" * 3


@pytest.mark.parametrize(
    ("pattern", "host", "port", "matched"),
    [
        ("example.test", "EXAMPLE.test.", 443, True),
        ("example.test", "a.example.test", 443, False),
        ("*.example.test", "a.b.example.test", 80, True),
        ("*.example.test", "example.test", 80, False),
        ("*.example.test", "badexample.test", 80, False),
        ("example.test:443", "example.test", 22, False),
        ("https://example.test/simple", "example.test", 443, True),
        ("localhost:5432", "::1", 5432, True),
        ("[fd00::1]:80", "fd00::1", 80, True),
        ("fd00::1", "fd00::1", 80, True),
    ],
)
def test_host_patterns(pattern, host, port, matched):
    assert hosts.matches(pattern, host, port) == matched


def test_private_addresses_are_known_in_every_form():
    private = ["10.1.2.3", "127.0.0.2", "169.254.0.1", "100.64.0.1", "fd00::1", "::ffff:10.0.0.1", "64:ff9b::a00:1"]

    assert [address for address in [*private, "9.9.9.9", "example.test"] if hosts.is_private(address)] == private
