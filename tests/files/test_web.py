import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from treadle.testing import call

PAGE = """<meta charset="windows-1252"><title>Docs</title><script>track()</script><nav>Menu</nav>
<h1>Café</h1><p>See <a href="../more">my_name</a>.</p><pre><code>a < b</code></pre>"""


class Site(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Visit)
        self.pages, self.visits = {}, []
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Visit(BaseHTTPRequestHandler):
    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.visits.append(f"{self.path}\n{self.headers}{sent}")
        status, headers, body = self.server.pages.get(self.path.partition("?")[0], (404, {}, b"No such page"))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def serving():
    with Site() as site:
        yield site
        site.shutdown()


@pytest.fixture
def site():
    yield from serving()


@pytest.fixture
def other():
    yield from serving()


def fetch(project, url, *allowed, **options):
    return project.call(call("fetch", url=url), thread=project.agent(allow_hosts=allowed, **options).thread())


def test_a_page_is_read_as_markdown(project, site):
    site.pages["/"] = (302, {"Location": "/a/b/c"}, b"")
    site.pages["/a/b/c"] = (200, {"Content-Type": "text/html"}, PAGE.encode("cp1252"))

    output = fetch(project, site.url, site.host).output

    assert output.endswith(f":\n\nDocs\n\n# Café\n\nSee [my_name]({site.url}/a/more).\n\n```\na < b\n```")


@pytest.mark.parametrize(
    ("headers", "body", "text"),
    [
        ({"Content-Type": "text/html"}, b"<table><tr><th>a<th>b<tr><td>1<td>2</table>", "| --- | --- |\n| 1 | 2 |"),
        ({"Content-Type": "text/html"}, b"<ul><li>one<li>two</ul>", "* one\n* two"),
        ({"Content-Type": "application/xhtml+xml"}, b'<?xml version="1.0"?><html><p>one</p></html>', ":\n\none"),
        ({}, b"a < b\n  indented", "a < b\n  indented"),
    ],
)
def test_a_page_need_not_close_its_tags_or_name_its_type(project, site, headers, body, text):
    site.pages["/"] = (200, headers, body)

    assert fetch(project, site.url, site.host).output.endswith(text)


def test_each_redirect_is_judged_before_it_is_followed(project, site, other):
    site.pages["/"] = (302, {"Location": f"{other.url}/"}, b"")
    other.pages["/"] = (200, {"Content-Type": "application/json"}, '{"a": "<é>"}'.encode())

    assert (fetch(project, site.url).status, site.visits) == ("denied", [])
    assert (fetch(project, site.url, site.host).status, other.visits) == ("denied", [])
    assert fetch(project, site.url, site.host, other.host).output.endswith('{"a": "<é>"}')


def test_a_name_that_leads_to_a_private_address_needs_that_address_listed(project, site, monkeypatch):
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **more: look_up("127.0.0.1", *rest, **more))
    site.pages["/"] = (200, {}, b"inside")
    host = f"wiki.example.test:{site.server_port}"

    assert "private address" in fetch(project, f"http://{host}", "*.example.test").output
    assert fetch(project, site.url, "*").status == "denied"
    assert site.visits == []
    assert fetch(project, f"http://{host}", host, site.host).output.endswith("inside")


def test_what_cannot_be_fetched_gets_a_plain_error(project, site):
    site.pages["/loop"] = (301, {"Location": "/loop"}, b"")
    site.pages["/file"] = (301, {"Location": project.write("f", "mine").as_uri()}, b"")
    site.pages["/zip"] = (200, {"Content-Type": "application/zip"}, b"PK\3\4\0\0")
    site.pages["/png"] = (200, {"Content-Type": "image/png"}, b"<html>")
    advice = {
        "loop": "more than 10",
        "file": "http or https",
        "zip": "not text",
        "png": "not an image",
        "x": "HTTP 404",
    }

    for path, words in advice.items():
        result = fetch(project, f"{site.url}/{path}", site.host)
        assert result.status == "error"
        assert words in result.output


@pytest.mark.parametrize(
    ("service", "answer", "sent"),
    [
        ("brave", {"web": {"results": [{"title": "T", "url": "u", "description": "<b>a</b> &amp; b"}]}}, "Token: k-1"),
        ("tavily", {"results": [{"title": "T", "url": "u", "content": "a & b"}]}, '"query":"x y"'),
        ("searxng", {"results": [{"title": "T", "url": "u", "content": "a & b"}]}, "q=x+y&format=json"),
    ],
)
def test_a_search_goes_to_the_configured_service(project, site, monkeypatch, service, answer, sent):
    monkeypatch.setenv("SEARCH_KEY", "k-1")
    site.pages["/search"] = (200, {}, json.dumps(answer).encode())
    agent = project.agent(web_search={"service": service, "url": f"{site.url}/search", "api_key_env": "SEARCH_KEY"})

    assert project.call(call("web_search", query="x y"), thread=agent.thread()).output == "T\nu\na & b"
    assert sent in site.visits[0]


def test_a_search_without_a_service_says_how_to_set_one_up(project):
    assert "[web_search]" in project.call(call("web_search", query="x")).output
