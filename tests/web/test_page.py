"""Each screen's jobs and the guards, in one headless Chromium, with real hosts. Every screen is also put to axe."""

import os
import re
import shutil
import sys
import threading
from pathlib import Path

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from treadle import ReplyEnd
from treadle.base.web_ports import is_reserved
from treadle.events import Usage
from treadle.testing import call, shell

from support.server import Status

AXE = Path(sys.prefix, "node/node_modules/axe-core/axe.min.js")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=/x onerror=alert(1)><script>alert(1)</script> ![a](/picture) [b](/link)"
BLOCKED_BY = """markup => new Promise(done => {
    addEventListener("securitypolicyviolation", event => done(event.effectiveDirective), {once: true});
    document.body.append(document.createRange().createContextualFragment(markup));
})"""

pytestmark = pytest.mark.skipif(not (CHROMIUM and AXE.exists()), reason="Needs Chromium, and axe-core in .venv/node")
expect.set_options(timeout=40_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        offline = [
            "--no-proxy-server",
            "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", *offline])


@pytest.fixture
def site(serve):
    return serve()


@pytest.fixture
def page(browser, site, threads):
    with browser.new_context(permissions=["notifications"]) as context:
        context.set_default_timeout(40_000)
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda said: "Content Security Policy" in said.text and problems.append(said.text))
        page.goto(site.address)
        page.root = page.url
        yield page
    assert not problems


def accessible(page, scheme="light", width=1440):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 844})
    page.evaluate(AXE.read_text())
    found = page.evaluate("axe.run({resultTypes: ['violations'], preload: false})")["violations"]
    serious = [(each["id"], each["nodes"][0]["html"]) for each in found if each["impact"] in ("serious", "critical")]
    assert not serious
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name, exact=True):
    """Follow a link, and wait until the next screen's script has run."""
    (link := page.get_by_role("link", name=name, exact=exact)).wait_for()
    with page.expect_navigation():
        link.click()


def shows(page, text):
    expect(page.locator("main")).to_contain_text(text)


def test_a_task_is_started_watched_steered_answered_and_stopped(page, server, project):
    other = "providers.test.models.other = {context_window = 128000, input_price = 1, output_price = 2}"
    server.configure(f'approval = "always"\nallow = ["echo", "sleep"]\n{other}')
    streamed, plan = threading.Event(), call("plan", steps=[{"step": "Look around", "status": "in_progress"}])
    server.replies(
        ["I will **look**.", streamed, plan, call("explore", task="Find the tests")],
        "They are in tests/.",
        [shell("touch made.txt"), shell("touch other.txt")],
        call("ask_user", question="Which colour?", options=["Red", "Blue"]),
        shell("echo still going; sleep 600"),
    )
    shows(page, "No threads yet")
    follow(page, "New task")
    page.get_by_role("textbox", name="Task").fill("Tidy up")
    page.get_by_label("Budget").fill("2")
    page.get_by_label("Model").fill("nowhere/m")
    press(page, "Start")
    expect(page.get_by_role("status")).to_contain_text("nowhere")
    expect(page.locator("#models option")).to_have_count(1)
    page.get_by_label("Model").fill("test/other")
    accessible(page)
    with page.expect_navigation():
        press(page, "Start")

    expect(page.locator("#draft strong")).to_have_text("look")
    page.get_by_label("Message").fill("Mind the docs")
    page.keyboard.press("Enter")
    expect(page.locator("#now")).to_contain_text("Mind the docs")
    streamed.set()

    shows(page, "A remembered answer saves")
    expect(page.locator(".prompt pre")).to_have_text("touch made.txt")
    expect(page.locator("#side")).to_contain_text(re.compile("Look around.*Find the tests", re.DOTALL))
    assert "Mind the docs" in server.requests[-1].text
    accessible(page, "dark", 390)
    press(page, "Yes")
    expect(page.locator(".prompt pre")).to_have_text("touch other.txt")
    page.get_by_label("Say what to do instead").fill("always")
    page.keyboard.press("Enter")
    press(page, "Blue")
    expect(page.locator("pre.running")).to_have_text("still going")
    assert project.files() == {"made.txt": ""}
    assert {request.body["model"] for request in server.requests} == {"other"}
    assert "always" in server.results[-2] and "Blue" in server.results[-1]
    press(page, "Stop")
    expect(page.locator("#state .badge")).to_have_text("stopped")
    expect(page.locator("#log .entry.user")).to_have_text([re.compile("Tidy up"), re.compile("Mind the docs")])
    follow(page, "Find the tests")
    shows(page, "They are in tests/.")


def test_the_board_is_live_and_notifies_and_a_restart_loses_nothing(page, site, serve, server, threads):
    server.replies("Done.", call("ask_user", question="Which colour?"), Status(404), "Blue it is.")
    page.wait_for_event("response", lambda response: response.url.endswith("/attention"))
    threads.wait(threads.start("First"))
    threads.start("Second")

    expect(page.locator("#board h2")).to_have_text(["Needs you", "Finished"])
    expect(page).to_have_title("(1) Board · Treadle")
    shown = "async () => (await (await navigator.serviceWorker.getRegistration('/static/')).getNotifications())"
    while "Needs you: Second" not in page.evaluate(f"{shown}.map(each => each.title)"):
        page.wait_for_event("response")
    accessible(page, "dark")

    follow(page, "Which colour?", exact=False)
    page.get_by_label("Message").fill("Half a thou")
    page.get_by_label("Answer in your own words").fill("Blue")
    site.kill()
    press(page, "Answer")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    serve(site.port)
    expect(page.get_by_role("alert")).to_be_hidden()
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("Half a thou")
    press(page, "Answer")
    press(page, "Carry on")
    shows(page, "Blue it is.")
    assert "Blue" in server.results[-1]

    page.goto(site.origin)  # with no secret and no path
    shows(page, "Finished")
    page.context.clear_cookies()
    assert page.reload().status == 401


def test_changes_are_reviewed_commented_on_undone_and_redone(page, server, project, threads):
    project.write("a.py", "def f():\n    return 1\n")
    server.replies(shell("sed -i s/1/2/ a.py"), call("write", path="<b>.txt", content=MARKUP), "Done.", "Noted.")
    threads.wait(id := threads.start("Change it"))

    with threads.attach(id):  # which spares each request the start of a host
        page.goto(f"{page.root}threads/{id}")
        follow(page, "Review 2 changed files")
        expect(page.locator(".added .k")).to_have_text("return")
        shows(page, MARKUP)
        page.locator("[data-path='a.py'] button").first.focus()
        for key in ("ArrowDown", "ArrowDown", "Enter", *"Why"):
            page.keyboard.press(key)
        page.reload()
        expect(page.get_by_label("Comment", exact=True)).to_have_value("Why")
        accessible(page)
        press(page, "Send to the agent")
        assert r"About a.py:2:\n>     return 2\n\nWhy" in server.wait_for(4).text
        threads.wait(id)

        follow(page, "Change it", exact=False)
        follow(page, "1.2", exact=False)
        expect(page.locator(".file summary code")).to_have_text(["<b>.txt"])
        follow(page, "Undo from here…")
        expect(page.locator(".fates li")).to_have_text(["remove <b>.txt"])
        accessible(page, width=390)
        assert "<b>.txt" in project.files()
        press(page, "Undo")
        shows(page, "Undid the changes to 1 file")
        assert project.files() == {"a.py": "def f():\n    return 2\n"}
        follow(page, "Conversation")
        expect(page.locator(".undone").last).to_contain_text("Noted.")

        follow(page, "Changes")
        follow(page, "Redo…")
        press(page, "Redo")
        shows(page, "Redid the changes to 1 file")
        assert project.read("<b>.txt") == MARKUP
        expect(page.get_by_role("link", name="Redo…")).to_be_hidden()

        follow(page, "Undo all…")
        project.write("a.py", "mine\n")
        press(page, "Undo")
        shows(page, "changed since this preview")
        assert "<b>.txt" in project.files()


@pytest.fixture
def repository(project):
    project.write("a.txt", "a\n")
    for words in ("init -q", "config user.name Test", "config user.email t@example.com", "add .", "commit -qm Start"):
        project.git(*words.split())


@pytest.mark.usefixtures("repository")
def test_a_copy_is_checked_and_landed_once_the_agent_has_resolved_a_conflict(page, server, project):
    server.replies("Nothing to do.", shell("echo theirs > a.txt"), "Done.", shell("echo both > a.txt"), "Resolved.")
    follow(page, "New task")
    page.get_by_role("textbox", name="Task").fill("Change a")
    page.get_by_role("textbox", name="Check").fill("grep -v '^a' a.txt")
    page.get_by_label("Work in a copy").check()
    press(page, "Start")

    follow(page, "Review 1 changed file")
    assert project.files() == {"a.txt": "a\n"}
    project.write("a.txt", "mine\n")
    press(page, "Land")
    expect(page.get_by_role("status")).to_contain_text(re.compile("conflict.*a.txt.*Update the copy"))
    press(page, "Update the copy")
    shows(page, "Resolved.")
    follow(page, "Review 1 changed file")
    assert project.files() == {"a.txt": "mine\n"}
    press(page, "Land")
    shows(page, "Landed 1 file in the project.")
    assert project.files() == {"a.txt": "both\n"}


@pytest.mark.usefixtures("repository")
def test_a_copy_is_landed_on_a_branch_or_discarded(page, server, project, threads):
    def finished_in_a_copy(*calls):
        server.replies(calls, "Done.")
        threads.wait(id := threads.start("Add more", worktree=True))
        page.goto(f"{page.root}threads/{id}/changes")
        return id

    id = finished_in_a_copy(shell("echo b > '*.txt'; echo c > c.txt; echo private > site.pem"))
    press(page, "Land on a branch")
    shows(page, f"Landed 3 files on the branch treadle-{id}.")
    follow(page, "Changes")
    expect(page.locator(".file summary code")).to_have_text(["*.txt", "c.txt", "site.pem"])
    expect(page.locator(".added code")).to_have_text(["+b", "+c"])
    project.git("branch", "-qD", f"treadle-{id}")
    page.reload()
    shows(page, "which the project no longer has")

    id = finished_in_a_copy(call("write", path="d.txt", content="d"))
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Discard")
    shows(page, "Discarded the copy.")
    assert (project.files(), threads.status(id).copy) == ({"a.txt": "a\n"}, "")


def test_long_lists_load_as_they_come_into_view_and_costs_add_up(page, project, model):
    cost = ReplyEnd(usage=Usage(1000, 10, 500, cost=0.25))
    steps = ([f"Step {number}.", call("glob", pattern=f"{number}*"), cost] for number in range(59))
    model.replies(*steps, [shell("for n in $(seq 10 49); do seq 9 > $n.txt; done"), cost], ["Done.", cost])
    with project.thread as thread:
        thread.run("Go")

    page.goto(f"{page.root}threads/{thread.id}")
    expect(page.get_by_text("Done.", exact=True)).to_be_in_viewport()
    assert page.locator(".entry.model").count() < 61
    while page.locator("#earlier").count():
        page.evaluate("scrollTo(0, 0); new Promise(requestAnimationFrame)")
    expect(page.locator(".prose")).to_have_text([*(f"Step {number}." for number in range(59)), "Done."])

    follow(page, "Changes")
    shows(page, "40 files")
    assert page.locator(".file").count() < 40
    while page.locator("[data-more]").count():
        page.evaluate("scrollTo(0, document.body.scrollHeight); new Promise(requestAnimationFrame)")
    expect(page.locator(".file summary code")).to_have_text([f"{number}.txt" for number in range(10, 50)])

    page.goto(f"{page.root}cost")
    expect(page.locator("dd")).to_have_text(["$15.25", "61", "61.6k", "50%"])
    expect(page.get_by_role("img", name="Spending: at most $15.25")).to_be_visible()
    accessible(page, width=390)
    follow(page, "Go")
    expect(page.get_by_role("img", name="Cost so far: at most $15.25")).to_be_visible()
    accessible(page, "dark")


def test_whatever_a_thread_holds_stays_text_and_loads_nothing(page, site, server, project, threads):
    asked, name, hostile = [], "<img src=x>.txt", MARKUP.replace("/picture", f"{server.root}/picture")
    page.on("request", lambda request: asked.append(request.url))
    server.configure('approval = "always"\nallow = ["echo"]')
    server.replies(
        [hostile, call("plan", steps=[{"step": hostile, "status": "pending"}]), shell(f"echo '{hostile}'")],
        call("write", path=name, content=f"{hostile}\n" * 300),
        call("ask_user", question=hostile, options=["<img src=x>", "<a href=x>"]),
        hostile,
    )

    def is_text():
        shows(page, "<script>alert(1)</script>")
        links = page.locator("a").evaluate_all("all => all.map(each => each.href)")
        assert page.locator("body :is(img, script)").count() == 0 and all(it.startswith(page.root) for it in links)

    threads.wait(id := threads.start(hostile))
    page.goto(here := f"{page.root}threads/{id}")
    expect(page.locator(".prompt .added")).to_have_count(300)
    expect(page.locator(".prompt .added").last).to_be_visible()
    is_text()
    press(page, "Yes")
    expect(page.locator(".prompt .prose")).to_contain_text(f"!a ({server.root}/picture) b (/link)")
    is_text()
    press(page, "<img src=x>")
    server.wait_for(4)
    threads.wait(id)
    for screen in (f"{here}/changes", f"{here}/undo?to=1", f"{page.root}cost", page.root):
        page.goto(screen)
        is_text()
    project.treadle("export", id, "-o", exported := project.home / "thread.html")
    page.goto(exported.as_uri())
    is_text()

    own = rf"{page.root}(attention|cost|threads/{id}(/\w+)?(\?to=1)?)?|{site.origin}/static/.*|file:.*thread.html"
    assert [url for url in asked if not re.fullmatch(own, url)] == []


def test_only_the_owner_gets_in_and_only_from_the_page_until_the_secret_is_revoked(page, site, server, project):
    (cookie,) = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"], f"{site.origin}{cookie['path']}/") == (True, "Lax", page.root)
    assert page.evaluate("document.cookie") == "" and site.secret not in page.url + cookie["value"]

    tab, visits = page.context.new_page(), []
    assert tab.goto(site.address.replace("127.0.0.1", "rebound.test")).status == 403
    assert tab.goto(f"{site.origin}/?secret=%C3%A9").status == 401

    fields = f"<input name=text value=go><input name=folder value='{project.root}'>"
    form = f"<form method=post action={page.root}new>{fields}<button>Go</button></form>"
    other_site = f'{form}<iframe src={page.root}></iframe><iframe sandbox=allow-forms srcdoc="{form}"></iframe>'
    server.pages["/"] = lambda it: visits.append(it.headers) or Status(200, other_site, {"Content-Type": "text/html"})
    tab.goto(server.root)  # another port of the same host, so SameSite is no help
    assert "cookie" not in visits[0] and "Board" not in tab.frames[1].content()
    with pytest.raises(Error, match="Failed to fetch"):
        tab.evaluate("root => fetch(root, {credentials: 'include'})", page.root)
    for sender in (tab.frames[2], tab):
        with tab.expect_response(f"{page.root}new") as refused:
            sender.locator("form").evaluate("form => form.submit()")
        assert refused.value.status == 403
    tab.wait_for_url(f"{page.root}new")
    assert not server.requests

    tab.goto(page.root)
    for markup, directive in (("<img src=/static/x>", "img-src"), ("<script>alert(1)</script>", "script-src-elem")):
        assert tab.evaluate(BLOCKED_BY, markup) == directive
    for path, said in (("threads/nosuch", "There is no thread"), ("x", "no such page"), ("cost?days=x", "cannot be x")):
        tab.goto(page.root + path)
        shows(tab, said)
    for body, said in (("text=+", "The text is empty"), ("text=go&folder=/", "not a known project")):
        assert said in page.evaluate("body => fetch('new', {method: 'POST', body}).then(it => it.text())", body)

    assert project.treadle("web", "--revoke").returncode == 0
    expect(page.get_by_role("alert")).to_contain_text("signed out")
    assert (tab.goto(page.root).status, tab.goto(site.address).status) == (401, 401)
    shows(tab, "This browser is not signed in")


@pytest.mark.skipif(sys.platform != "linux", reason="Seatbelt leaves the loopback open")
def test_a_thread_reaches_neither_the_port_nor_the_secret_though_localhost_is_granted(
    browser, serve, project, server, backend
):
    server.pages["/open"] = "the user's own server"
    thread = project.agent(sandbox_backend=backend, allow_hosts=["localhost"], writable_roots=[project.home]).thread()
    assert "own server" in project.call(shell(f"curl -sS {server.root}/open"), thread=thread).output
    site, file = serve(), project.home / "sockets/web/secret"  # after the sandbox has started
    assert file.read_text() == site.secret

    with browser.new_context() as context:
        (page := context.new_page()).goto(site.address)
        root = page.url
        ways = (f"--noproxy '*' {site.origin}", f"--noproxy '' http://localhost:{site.port}")
        tries = [shell(f"curl -sS {way}/static/page.js") for way in ways]
        tries += call("fetch", url=f"{site.origin}/static/page.js"), shell(f"rev {file}")
        project.call(*tries, call("read", path=str(file)), thread=thread)
        page.goto(f"{root}threads/{thread.id}")
        expect(page.locator(".call")).to_contain_text(["that host is denied"] * 2 + ["Treadle's own page"])
        expect(page.locator(".call:is(.error, .denied) summary")).to_contain_text(["fetch", "rev", "read"])

        site.kill()
        assert not is_reserved(thread.agent.folders, "localhost", site.port)
        listen = f"import socket; s = socket.create_server(('127.0.0.1', {site.port})); open('up', 'w'); s.accept()"
        os.mkfifo(project.root / "up")
        project.call(shell(f'{sys.executable} -c "{listen}"', background=True), thread=thread)
        project.read("up")
        with pytest.raises(Error, match="ERR_CONNECTION_REFUSED"):  # the tab would have sent it the cookie
            context.new_page().goto(root)
