"""`treadle web` as a thread's client, by the requests that its page makes. The server is killed and restarted."""

import html
import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlencode, urlsplit

from treadle import Background, TreadleError
from treadle.errors import PromptClosedError

from faults.checks import require
from faults.faces import Hosted
from support.editor import PATIENCE


class Site:
    """A server and a browser's cookie, which it gets once and which must outlast the server."""

    def __init__(self, run):
        self.run, self._starting = run, threading.Lock()
        self._start()
        response, _ = self._exchange(self._port, "GET", f"/?{self._query}", None, {})
        self._root, self._cookie = response.headers["Location"], response.headers["Set-Cookie"].partition(";")[0]

    def get(self, path):
        """The page, or None if it says that it cannot be shown."""
        status, text = self._request("GET", path, None)
        return text if status == 200 else self.run.outputs.append(text)

    def post(self, path, **fields):
        status, text = self._request("POST", path, urlencode(fields, doseq=True))
        notice = json.loads(text)["notice"]
        if status != 200:
            raise (PromptClosedError if re.search("no such open prompt|is not open", notice) else TreadleError)(notice)
        return notice

    def close(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(PATIENCE)

    def _start(self):
        self.process = self.run.project.start("web", "--no-open", "--port", 0)
        address = urlsplit(self.process.stdout.readline().strip())
        self._port, self._query = address.port, address.query

    def _request(self, method, path, body):
        with self._starting:
            if self.process.poll() is not None:
                require(self.run.verbs & {"kill", "terminate", "drop"}, "crash", "the server ended by itself")
                self.run.count("page restarted")
                self.run.disk.free()
                self._start()
            process, port = self.process, self._port
        headers = {"Cookie": self._cookie, "Origin": f"http://127.0.0.1:{port}"}
        try:
            require(port or process.wait(PATIENCE) < 0, "crash", "the server did not start")
            if not port:
                raise ConnectionRefusedError("The server was killed as it started.")
            response, text = self._exchange(port, method, self._root + path, body, headers)
        except (ConnectionError, HTTPException) as error:
            process.wait(PATIENCE)
            if method == "POST":
                self.run.count("kill of the page during an action")
            raise ConnectionResetError(repr(error)) from None
        require(response.status in (200, 400), "crash", f"{method} {path} got {response.status}: {text}")
        return response.status, text

    def _exchange(self, port, method, path, body, headers):
        with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
            connection.request(method, path, body, headers)
            with connection.getresponse() as response:
                return response, response.read().decode()


class ThroughPage(Background):
    """Does by the page's forms all that they can do."""

    def __init__(self, site):
        super().__init__(site.run.project.root)
        self._post = site.post

    def start(self, prompt="", *, resume=None):
        return self._post(f"threads/{resume}/resume") if resume else self._post("new", text=prompt, folder=self.cwd)

    def send(self, thread_id, text):
        return bool(self._post(f"threads/{thread_id}/send", text=text))

    def answer(self, thread_id, answer, *, prompt_id):
        self._post(f"threads/{thread_id}/answer", prompt=prompt_id, choice=answer)
        return answer

    def stop(self, thread_id):
        self._post(f"threads/{thread_id}/stop")


class Page(Hosted):
    name = "page"

    def drive(self, prompt, started):
        with closing(Site(self.run)) as self.site, ThreadPoolExecutor(1) as pool:
            self.owner.threads, over = ThroughPage(self.site), threading.Event()
            looking = pool.submit(self._look, over)
            try:
                super().drive(prompt, started)
            finally:
                over.set()
            looking.result()

    @property
    def process(self):
        return self.site.process

    def run_client(self, prompt, started):
        started()
        if self.thread:
            self.owner.send(prompt)
        else:
            with self.owner.excused():
                self.owner.threads.start(prompt)
                self.owner.messages.append(prompt)

    def _look(self, over):
        """Keep an open tab current, as its script does, and at the end see every screen."""
        while not over.wait(0.3):
            self._see("")
        for tab in ("", "/changes", "/cost"):
            self._see(tab)

    def _see(self, tab):
        with suppress(ConnectionResetError):
            if thread := self.run.thread:
                page = self.site.get(f"threads/{thread}{tab}")
                require(page or self.run.upset(), "refused", self.run.outputs[-1:] and self.run.outputs[-1][-600:])
                self.output += page or ""


def undo_form(site, point):
    """The hidden field of an undo's preview, and the uncertain paths that it offers to revert."""
    page = site.get(f"threads/{site.run.thread}/undo?to={point}")
    require(page, "refused", "the preview of an undo")
    shown, offered = (re.findall(f'name="{name}" value="(.*?)"', page) for name in ("shown", "uncertain"))
    return html.unescape(shown[0]), [*map(html.unescape, offered)]
