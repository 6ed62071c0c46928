"""Each screen's jobs, in one headless Chromium, with real hosts. Every screen is also put to axe."""

import re
import shutil
import sys
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from treadle import ReplyEnd
from treadle.events import Usage
from treadle.testing import call, shell

from support.server import Status

AXE = Path(sys.prefix, "node/node_modules/axe-core/axe.min.js")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=/x onerror=alert(1)><script>alert(1)</script> ![a](/picture) [b](/link)"

pytestmark = pytest.mark.skipif(not (CHROMIUM and AXE.exists()), reason="Needs Chromium, and axe-core in .venv/node")
expect.set_options(timeout=40_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", *offline])


@pytest.fixture
def site(serve):
    return serve()


@pytest.fixture
def page(browser, site, threads):
    with browser.new_context(permissions=["notifications"]) as context:
        page, problems = context.new_page(), []
        page.set_default_timeout(40_000)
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


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def shows(page, text):
    expect(page.locator("main")).to_contain_text(text)


def test_a_task_is_started_watched_steered_answered_and_stopped(page, server, project):
    server.configure('approval = "always"\nallow = ["echo", "sleep"]', model="input_price = 1, output_price = 2")
    streamed, plan = threading.Event(), call("plan", steps=[{"step": "Look around", "status": "in_progress"}])
    server.replies(
        [f"I will **look**. {MARKUP}", streamed, plan, call("explore", task="Find the tests")],
        "They are in tests/.",
        [shell("touch made.txt"), shell("touch other.txt")],
        call("ask_user", question="Which colour?", options=["Red", "Blue"]),
        shell("echo still going; sleep 600"),
    )
    shows(page, "No threads yet")
    press(page, "New task", "link")
    page.get_by_role("textbox", name="Task").fill("Tidy up")
    page.get_by_label("Budget").fill("2")
    accessible(page)
    press(page, "Start")

    expect(page.locator("#draft strong")).to_have_text("look")
    shows(page, "<script>alert(1)</script> !a (/picture) b (/link)")
    assert page.locator("#now :is(a, img, script)").count() == 0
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
    assert "always" in server.results[-2] and "Blue" in server.results[-1]
    press(page, "Stop")
    expect(page.locator("#state .badge")).to_have_text("stopped")
    expect(page.locator("#log .entry.user")).to_have_text([re.compile("Tidy up"), re.compile("Mind the docs")])
    press(page, "Find the tests", "link")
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

    page.get_by_role("link", name="Which colour?").click()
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
    page.reload()
    shows(page, "This browser is not signed in")


def test_changes_are_reviewed_commented_on_undone_and_redone(page, server, project, threads):
    project.write("a.py", "def f():\n    return 1\n")
    server.replies(shell("sed -i s/1/2/ a.py"), call("write", path="<b>.txt", content=MARKUP), "Done.", "Noted.")
    threads.wait(id := threads.start("Change it"))

    with threads.attach(id):  # which spares each request the start of a host
        page.goto(f"{page.root}threads/{id}")
        press(page, "Review 2 changed files", "link")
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

        page.get_by_role("link", name="Change it").click()
        page.get_by_role("link", name="1.2").click()
        expect(page.locator(".file summary code")).to_have_text(["<b>.txt"])
        press(page, "Undo from here…", "link")
        expect(page.locator(".fates li")).to_have_text(["remove <b>.txt"])
        accessible(page, width=390)
        assert "<b>.txt" in project.files()
        press(page, "Undo")
        shows(page, "Undid the changes to 1 file")
        assert project.files() == {"a.py": "def f():\n    return 2\n"}
        press(page, "Conversation", "link")
        expect(page.locator(".undone").last).to_contain_text("Noted.")

        page.goto(f"{page.root}threads/{id}/undo")
        press(page, "Redo")
        shows(page, "Redid the changes to 1 file")
        assert project.read("<b>.txt") == MARKUP

        press(page, "Undo all…", "link")
        project.write("a.py", "mine\n")
        press(page, "Undo")
        shows(page, "changed since this preview")
        assert "<b>.txt" in project.files()


def test_an_approval_shows_the_whole_diff(page, server, project, threads):
    server.configure('approval = "always"')
    server.replies(call("write", path="long.txt", content="".join(f"line {n}\n" for n in range(300))), "Done.")
    threads.wait(id := threads.start("Write it"))

    page.goto(f"{page.root}threads/{id}")

    expect(page.locator(".prompt .added").last).to_be_visible()
    assert page.locator(".prompt .added").count() == 300
    press(page, "No")
    shows(page, "Done.")
    assert not project.files()


def test_a_copy_is_checked_and_landed_or_discarded(page, server, project, threads):
    project.write("a.txt", "a\n")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        project.git(*words)
    server.replies("Nothing to do.", shell("echo b > b.txt"), "Done.", shell("echo c > c.txt"), "Done.")
    press(page, "New task", "link")
    page.get_by_role("textbox", name="Task").fill("Add b")
    page.get_by_role("textbox", name="Check").fill("test -f b.txt")
    page.get_by_label("Work in a copy").check()
    press(page, "Start")

    press(page, "Review 1 changed file", "link")
    assert "b.txt" not in project.files()
    press(page, "Land")
    shows(page, "Landed 1 file in the project.")

    threads.wait(id := threads.start("Add c", worktree=True))
    page.goto(f"{page.root}threads/{id}/changes")
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Discard")
    shows(page, "Discarded the copy.")
    assert (project.files(), threads.status(id).copy) == ({"a.txt": "a\n", "b.txt": "b\n"}, "")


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

    press(page, "Changes", "link")
    shows(page, "40 files")
    assert page.locator(".file").count() < 40
    while page.locator("[data-more]").count():
        page.evaluate("scrollTo(0, document.body.scrollHeight); new Promise(requestAnimationFrame)")
    expect(page.locator(".file summary code")).to_have_text([f"{number}.txt" for number in range(10, 50)])

    page.goto(f"{page.root}cost")
    expect(page.locator("dd")).to_have_text(["$15.25", "61", "61.6k", "50%"])
    expect(page.get_by_role("img", name="Spending: at most $15.25")).to_be_visible()
    accessible(page, width=390)
    press(page, "Go", "link")
    expect(page.get_by_role("img", name="Cost so far: at most $15.25")).to_be_visible()
    accessible(page, "dark")
