import json
import os
import threading
from contextlib import suppress
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from treadle import ReplyEnd
from treadle.events import ReasoningDelta, Usage
from treadle.frontends.export import FORMATS, export
from treadle.testing import call, shell

MARKUP = '</pre></title><script>alert(1)</script><img src="//example.com/a" onerror="x">\n```\n![a](b) \x1b[2J'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.text += text


def exported(project, format):
    return export(project.thread.journal_path, format)


def test_export_writes_the_latest_thread_with_what_its_commands_changed(repository, server, threads):
    server.replies(shell("echo right > value.txt"), "Fixed it.")
    threads.wait(threads.start("fix the value"))

    markdown = repository.treadle("export").stdout
    repository.treadle("export", "-o", "../page.html")

    page = Page(repository.read("../page.html"))
    for text in (markdown, page.text):
        assert all(part in text for part in ("fix the value", "echo right > value.txt", "Fixed it.", "-wrong\n+right"))
    assert (page.tags.count("svg"), page.tags.count("rect") >= 2, page.tags.count("circle")) == (4, True, 6)
    assert "Outcomedone" in page.text
    (journal,) = repository.home.rglob("*.jsonl")  # alone, as on another machine
    assert "-wrong\n+right" in export(journal, "markdown")


@pytest.mark.parametrize("format", ["html", "markdown"])
def test_everything_from_the_thread_stays_text(project, model, format):
    calls = call("write", path="<b>.txt", content=MARKUP), call("read", path="<b>.txt"), call(MARKUP, **{MARKUP: 1})
    model.replies([ReasoningDelta(MARKUP), MARKUP, *calls], MARKUP)
    project.thread.run(MARKUP)

    document = exported(project, format)

    page = Page(document if format == "html" else MarkdownIt().render(document))
    assert not {"script", "img", "b", "a"} & {*page.tags}
    assert not {"src", "href", "onerror"} & page.attributes
    assert "<script>alert(1)</script>" in page.text
    assert "\x1b" not in document


@pytest.mark.parametrize("format", FORMATS)
def test_secret_files_are_left_out(project, format):
    project.call(call("write", path="site.pem", content="hush hush"), shell("cat ./site.pem"))

    assert "hush" not in exported(project, format)
    assert "site.pem" in exported(project, format)


def test_atif_gives_each_reply_its_calls_results_and_usage(project, model):
    first = ["Two things.", shell("echo a"), shell("exit 1"), ReplyEnd(usage=Usage(100, 7, 60, cost=0.5))]
    model.replies(first, ["done", ReplyEnd(usage=Usage(200, 3, cost=0.25))])
    project.thread.run("go")

    trajectory = json.loads(exported(project, "atif"))

    system, user, working, answer = trajectory["steps"]
    assert (system["message"], user["message"], answer["message"]) == (model.requests[0].system, "go", "done")
    assert [call["arguments"]["command"] for call in working["tool_calls"]] == ["echo a", "exit 1"]
    assert [result["extra"]["status"] for result in working["observation"]["results"]] == ["success", "error"]
    assert [step["metrics"]["prompt_tokens"] for step in (working, answer)] == [100, 200]
    assert trajectory["final_metrics"]["total_cost_usd"] == 0.75


def test_an_undone_turn_is_marked(project, model):
    model.replies("one", "two")
    project.thread.run("first")
    project.thread.run("second")
    project.thread.undo()

    assert "## User\n\nfirst" in exported(project, "markdown")
    assert "## User (undone)\n\nsecond" in exported(project, "markdown")


def test_a_file_that_is_no_journal_is_refused(project):
    done = project.treadle("export", project.write("a.jsonl", "{}\n"))

    assert (done.returncode, "not a thread's journal" in done.stderr) == (2, True)


def test_an_endless_first_line_is_refused_without_being_read_to_its_end(project):
    os.mkfifo(endless := project.root / "endless")
    process = project.start("export", endless)

    with suppress(BrokenPipeError), endless.open("wb", buffering=0) as stream:
        for _ in range(100):
            stream.write(b"x" * 10_000)
        pytest.fail("It read on.")

    assert process.wait() == 2


@pytest.mark.parametrize(
    "command", ["grep -r hush .", "grep -rnC1 two .", "head -1 *.key", "head -1 site.key*", "git diff"]
)
def test_a_secret_file_is_left_out_however_a_command_came_by_it(repository, command):
    repository.write("site.key", "hush one\n")
    repository.git("add", ".")
    repository.write("site.key", "hush one\nhush two\n")
    repository.thread.configure(sandbox="off")

    assert "hush one" in repository.call(call("grep", pattern="hush"), shell(command)).output
    assert "hush one" not in exported(repository, "markdown")


@pytest.mark.parametrize("format", FORMATS)
def test_a_known_secret_is_redacted_in_what_commands_changed_and_the_model_wrote(repository, server, format):
    secret = "abcdef0123456789abcdef"
    repository.write(".env", f"API_KEY={secret}\n")
    server.replies(shell(f"echo {secret} > value.txt"), f"It is {secret}.")
    repository.treadle("exec", "go")

    document = repository.treadle("export", "--format", format).stdout

    assert (secret in document, "+[redacted:API_KEY]" in document.replace("</span>", "")) == (False, True)


@pytest.mark.parametrize("text", ["See __init__.py", "2*3*4", r"a\.b", "&lt;", "> x", "7. Seven", "a_b and c_d"])
def test_markdown_shows_the_characters_that_were_written(project, model, text):
    model.replies(text)
    project.thread.run("go")

    assert text in Page(MarkdownIt().render(exported(project, "markdown"))).text


def test_a_running_thread_exports_with_what_its_commands_changed(repository, server):
    server.replies(shell("echo right > value.txt"), threading.Event())
    repository.start("exec", "go")
    server.wait_for(2)

    assert "-wrong\n+right" in repository.treadle("export", "--format", "md").stdout
