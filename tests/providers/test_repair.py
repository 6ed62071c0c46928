"""No history that a provider rejects stays in a thread's way, and no other rejection costs it anything."""

import pytest

from treadle import Call, tool
from treadle.kernel.events import Compacted
from treadle.kernel.messages import Image
from treadle.testing import call

from support.hosted import APIS, Hosted
from support.server import Status

UNKNOWN = Status(400, {"error": {"message": "Code 1210: cannot do that"}})
PNG = Image("image/png", b"\x89PNG")


@tool
def screenshot(call: Call):
    """Fail, with a picture."""
    return call.result("It crashed.", "error", images=[PNG])


@tool
def numbers(start: int) -> str:
    """Count."""
    return " ".join(map(str, range(start, start + 1000)))


def is_probe(request):
    return "only tests the connection" in request.text


def test_a_failed_result_with_an_image_reaches_claude(project, server):
    server.configure(api="anthropic")
    server.replies(call("screenshot"), "seen")

    assert (Hosted(project, tools=[screenshot]).run("go").text, server.refused) == ("seen", [])
    assert "iVBORw==" in server.requests[-1].text


@pytest.mark.parametrize("api", APIS)
def test_a_step_that_is_rejected_in_unknown_words_goes_on_as_text(project, server, api):
    server.configure(api=api)
    server.replies(call("mark", label="a"), call("screenshot"))
    server.script = lambda request: UNKNOWN if "iVBORw==" in request.text else "done"
    hosted = Hosted(project, tools=[screenshot])

    assert (hosted.run("go").text, server.refused) == ("done", [])
    assert server.results == ["marked a"]
    assert "It crashed." in server.requests[-1].text
    assert "the latest step as plain text" in hosted.warnings


def test_a_request_that_is_too_long_in_unknown_words_is_compacted(project, server):
    def script(request):
        if len(request.raw) > 30_000:
            return UNKNOWN
        if is_probe(request) or "tools" not in request.body:
            return "A summary."
        return call("numbers", start=starts.pop()) if starts else "done"

    starts, server.script = list(range(10_000, 90_000, 10_000)), script
    hosted = Hosted(project, tools=[numbers])

    assert (hosted.run("go").text, server.refused) == ("done", [])
    assert hosted.seen(Compacted)
    assert "plain text" not in hosted.warnings


def test_a_rejection_that_has_nothing_to_do_with_the_history_leaves_it_alone(project, server):
    server.replies(call("numbers", start=1), call("numbers", start=2), "one")
    server.script = lambda _: UNKNOWN
    hosted = Hosted(project, tools=[numbers])
    hosted.run("go")
    before = hosted.thread.state.messages

    assert "cannot do that" in hosted.run("again").error
    assert hosted.thread.state.messages[: len(before)] == before
    assert len(server.requests) == 5
