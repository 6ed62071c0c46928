import json
import socket
import threading

import pytest

from treadle import CancelToken
from treadle.base.config.settings import ProviderSettings
from treadle.errors import ProviderError
from treadle.features import Cooldown
from treadle.kernel.events import ReasoningDelta, Retrying, TextDelta
from treadle.kernel.messages import Image, ToolCall, Usage
from treadle.kernel.provider import ReplyEnd
from treadle.models.endpoint import Endpoint
from treadle.models.faults import classify
from treadle.testing import call

from support.hosted import APIS, Hosted
from support.server import HANG_UP, Status
from support.wire import Chat

BUSY = ProviderError("Try later", "transient")
HALF_A_CALL = ToolCall("", "mark", '{"label": "a')


def models_asked(server):
    return [request.body["model"] for request in server.requests]


@pytest.mark.parametrize(
    ("status", "body", "headers", "fault"),
    [
        (529, {"error": {"type": "overloaded_error"}}, {}, "transient"),
        (200, {"type": "error", "error": {"type": "api_error", "message": "Internal"}}, {}, "transient"),
        (200, {"type": "error", "code": "context_length_exceeded", "message": "x"}, {}, "overflow"),
        (200, {"error": {"type": "invalid_request_error"}}, {}, "rejected"),
        (502, "<html><title>Bad gateway</title><img alt=image>", {}, "transient"),
        (500, {"error": {"message": "image input is not supported"}}, {}, "image"),
        (500, {"error": "x"}, {"x-should-retry": "false"}, "rejected"),
        (400, {"error": "x"}, {"x-should-retry": "true"}, "transient"),
        (402, "", {}, "quota"),
        (200, {"type": "error", "error": {"type": "billing_error", "message": "No"}}, {}, "quota"),
        (200, {"error": {"code": 403, "message": "No", "metadata": {"error_type": "refusal"}}}, {}, "refusal"),
        (429, {"error": {"details": {"error_code": "enforced_spend_limit_reached"}}}, {}, "quota"),
        (429, {"error": {"code": "project_spend_limit_exceeded"}}, {}, "quota"),
        (429, [{"error": {"details": [{"violations": [{"quotaId": "RequestsPerDayPerModel"}]}]}}], {}, "quota"),
        (400, {"error": {"message": "Your credit balance is too low"}}, {}, "quota"),
        (400, {"error": "This model's maximum prompt length is 131072"}, {}, "overflow"),
        (400, {"error": {"message": "The input token count (9) exceeds the maximum (8)"}}, {}, "overflow"),
        (400, {"error": "tokens to keep is greater than the context length"}, {}, "overflow"),
        (400, {"error": {"message": "Please reduce the length of the messages"}}, {}, "overflow"),
        (422, {"detail": [{"msg": "Extra inputs", "input": "insufficient_quota, an image"}]}, {}, "rejected"),
        (422, {"object": "error", "message": {"detail": [{"msg": "Extra", "input": "an image"}]}}, {}, "rejected"),
        (400, {"error": {"code": "json_validate_failed", "failed_generation": "overloaded"}}, {}, "rejected"),
        (429, {"error": "Your team has reached its monthly spending limit"}, {}, "quota"),
        (429, {"error": {"message": "Rate limit exceeded: free-models-per-day"}}, {}, "quota"),
        (403, {"error": {"message": "Key limit exceeded"}}, {}, "quota"),
        (404, {"error": "model 'llama3.2-vision' not found"}, {}, "rejected"),
        (404, {"error": {"message": "models/gemini-2.5-flash-image is not found"}}, {}, "rejected"),
        (503, {"error": {"message": "The image service is down"}}, {}, "transient"),
        (498, {"error": {"code": "capacity_exceeded"}}, {}, "transient"),
        (200, {"error": {"code": "invalid_base64_image"}}, {}, "image"),
        (200, {"error": {"code": "image_content_policy_violation"}}, {}, "image"),
        (200, {"error": {"code": "bio_policy"}}, {}, "refusal"),
        (200, {"error": {"code": "misalignment_policy_violation", "message": "flagged for review"}}, {}, "rejected"),
        (200, {"error": {"message": "No", "status_code": 400}}, {}, "rejected"),
        (500, {"error": {"message": "tools param requires --jinja flag", "type": "server_error"}}, {}, "rejected"),
        (400, {"message": "The prompt (length 9) is longer than the maximum model length of 8"}, {}, "overflow"),
    ],
)
def test_the_fault_table(status, body, headers, fault):
    raw = (body if isinstance(body, str) else json.dumps(body)).encode()

    assert classify(Endpoint.named("groq", ProviderSettings()), status, raw, headers).fault == fault


@pytest.mark.parametrize(("wait", "seconds"), [("250ms", 0.25), ("1.5s", 1.5), ("2h7m12s", 7632)])
def test_a_wait_that_is_asked_for_in_words_is_read(wait, seconds):
    body = json.dumps({"error": {"message": f"Please try again in {wait}. Thanks."}}).encode()

    assert classify(Endpoint.named("groq", ProviderSettings()), 429, body, {}).retry_after == seconds


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("failure", [[BUSY], ["Hel", BUSY], ["Hel", HANG_UP], ["Hel", b""]], ids=str)
def test_a_retry_never_doubles_text(project, server, api, failure):
    server.configure(api=api)
    hosted = Hosted(project)
    server.replies(failure, "Hello")

    assert hosted.run("go").text == "Hello"
    assert [event.attempt for event in hosted.seen(Retrying)] == [1]
    assert server.requests[0].raw == server.requests[1].raw


def test_a_call_that_has_run_is_not_run_again_after_a_broken_stream(project, server):
    hosted = Hosted(project)
    server.replies([call("mark", label="a"), HANG_UP], "done")

    assert hosted.run("go").text == "done"
    assert (hosted.marks, server.results) == (["a"], ["marked a"])


def test_a_stall_is_retried_but_a_slow_first_token_is_awaited(project, server):
    hosted, slow = Hosted(project, idle_timeout=0.3), threading.Event()

    def late(_):
        threading.Timer(0.6, slow.set).start()
        return [Chat.delta(role="assistant"), slow, Chat().part(call("mark", label="a")) + Chat.delta("stop")]

    server.replies(["So", HALF_A_CALL, threading.Event()], late, Chat.delta("stop", content="done"))

    assert hosted.run("go").text == "done"
    assert hosted.marks == ["a"]
    assert ["Timed out after 0.3 s" in event.reason for event in hosted.seen(Retrying)] == [True]


def test_a_first_token_that_never_comes_times_out(project, server):
    server.replies([threading.Event()])

    assert "Timed out" in Hosted(project, first_token_timeout=0.05, max_retries=0).run("go").error


def test_retry_after_is_obeyed_by_every_thread_that_shares_the_cooldown(project, server, monkeypatch):
    waits, cooldown = [], Cooldown()
    first, second = Hosted(project, cooldown=cooldown), Hosted(project, cooldown=cooldown)
    monkeypatch.setattr(CancelToken, "sleep", lambda _, seconds: waits.append(seconds))
    server.replies(Status(429, "slow down", {"Retry-After": "200"}), "one", "two")

    assert (first.run("go").text, second.run("go").text) == ("one", "two")
    assert waits[0] >= 200
    assert second.seen(Retrying)[0].seconds > 60


def test_a_wait_of_hours_is_reported_at_once_and_the_thread_goes_on_later(project, server):
    hosted = Hosted(project)
    server.replies(Status(429, "daily limit", {"Retry-After": "10800"}), "done")

    assert "3.0 hours" in hosted.run("go").error
    hosted.resume()
    assert hosted.run().text == "done"


def test_a_bad_key_stops_at_once_with_the_remedy_and_is_not_repeated(project, server, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", "made-up-key")
    server.replies(Status(401, {"error": {"message": "Wrong key: made-up-key"}}))

    error = Hosted(project, model="groq/x").run("go").error

    assert "set GROQ_API_KEY, or run `treadle login groq`" in error
    assert "made-up-key" not in error
    assert len(server.requests) == 1


def test_a_key_in_a_header_of_the_users_is_not_repeated(project, server):
    server.configure('providers.test.headers = {Authorization = "Token plainwords"}\n')
    server.replies(Status(401, {"error": "Who is plainwords?"}))

    assert "Who is [key]?" in Hosted(project).run("go").error


def test_https_to_a_plain_server_is_taken_for_a_mistake(project, server):
    with socket.create_server(("127.0.0.1", 0)) as plain:

        def answer():
            for _ in range(5):
                with plain.accept()[0] as connection:
                    connection.recv(65536)
                    connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer, daemon=True).start()
        server.url = f"https://127.0.0.1:{plain.getsockname()[1]}"
        server.configure()
        hosted = Hosted(project)

        assert "its address" in hosted.run("go").error
        assert len(hosted.seen(Retrying)) == 4


@pytest.mark.parametrize("api", ["ollama", "gemini"])
def test_a_call_that_arrives_whole_may_take_longer_than_the_idle_timeout(project, server, api):
    server.configure(api=api)
    server.replies(["Writing.", threading.Event()])

    assert "Timed out after 0.1 s" in Hosted(project, idle_timeout=0.02, max_retries=0).run("go").error


def test_retries_are_bounded(project, server):
    server.script = lambda _: BUSY

    assert Hosted(project, max_retries=3).run("go").error == "test answered 503: Try later."
    assert len(server.requests) == 4


def test_a_server_that_is_not_running_is_named(project, server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server.configure(f'providers.off.base_url = "http://127.0.0.1:{closed.getsockname()[1]}"\n')

        assert "Check that it is running" in Hosted(project, model="off/m").run("go").error


@pytest.mark.parametrize("moment", [Retrying, TextDelta])
def test_a_cancel_ends_a_wait_and_closes_the_stream(project, server, moment):
    hosted = Hosted(project)
    server.replies(Status(429, "", {"Retry-After": "200"}) if moment is Retrying else ["Hel", threading.Event()])

    for event in hosted.thread.stream("go"):
        if isinstance(event, moment):
            hosted.thread.cancel()

    assert (event.stop, len(server.requests)) == ("cancelled", 1)
    assert moment is Retrying or server.requests[0].abandoned.wait(60)


def test_an_unusable_fallback_model_does_not_prevent_retries(project, server):
    hosted = Hosted(project, fallback_model="groq/x")
    server.replies(BUSY, "done")

    assert hosted.run("go").text == "done"
    assert "GROQ_API_KEY" in hosted.warnings


def test_a_mistyped_fallback_model_is_reported_before_it_is_needed(project, server):
    hosted, warned = Hosted(project, fallback_model="tset/spare"), threading.Event()
    hosted.thread.listen(lambda event: event.type == "warning" and warned.set())
    server.replies(["Working.", warned])

    hosted.thread.send("go")

    assert warned.wait(30) and "There is no provider `tset`" in hosted.warnings


def test_an_answer_that_is_no_stream_is_not_retried(project, server):
    server.replies(Status(200, {"choices": []}))

    assert "but no reply" in Hosted(project).run("go").error


def test_an_outage_falls_back_for_one_turn(project, server):
    hosted = Hosted(project, fallback_model="test/spare")
    server.replies(BUSY, BUSY, BUSY, BUSY, "one", "two")

    assert (hosted.run("go").text, hosted.run("again").text) == ("one", "two")
    assert models_asked(server) == ["m", "m", "m", "spare", "spare", "m"]


@pytest.mark.parametrize("chosen_by", ['model = "test/m"', 'profile = "p"\nprofiles.p.model = "test/m"', ""])
def test_a_thread_that_is_killed_during_an_outage_resumes_on_its_own_model(project, server, chosen_by):
    others = server.config().partition("\n")[2]
    project.configure(f'{chosen_by}\nfallback_model = "test/spare"\nmax_retries = 0\n{others}')
    server.replies(BUSY, [threading.Event()], "done")
    process = project.start("exec", "go")
    server.wait_for(2)

    process.kill()
    process.wait()

    assert project.treadle("exec", "--continue", "again").stdout == "done\n"
    assert models_asked(server) == ["m", "spare", "m"]


def test_an_outage_does_not_tie_a_thread_to_its_model(project, server):
    server.configure('fallback_model = "test/spare"\nmax_retries = 0\n')
    server.replies(BUSY, "one", "two")
    project.treadle("exec", "go")
    project.configure(server.config().replace("test/m", "test/newer"))

    project.treadle("exec", "--continue", "again")

    assert models_asked(server) == ["m", "spare", "newer"]


def test_a_model_that_is_chosen_during_an_outage_stays(project, server):
    hosted = Hosted(project, fallback_model="test/spare", max_retries=0)

    def choose(_):
        hosted.thread.configure(model="test/chosen")
        return call("mark", label="a")

    server.replies(BUSY, choose, "one", "two")

    assert (hosted.run("go").text, hosted.run("again").text) == ("one", "two")
    assert models_asked(server) == ["m", "spare", "chosen", "chosen"]


@pytest.mark.parametrize("refusal", [["I won't.", ReplyEnd("refusal")], ProviderError("Blocked", "refusal")])
def test_a_refusal_goes_to_the_fallback_model(project, server, refusal):
    server.replies(refusal, "Gladly.")

    assert Hosted(project, fallback_model="test/spare").run("go").text == "Gladly."
    assert models_asked(server) == ["m", "spare"]
    assert "I won't." not in server.requests[1].text


@pytest.mark.parametrize("refusal", [["I won't.", ReplyEnd("refusal")], ProviderError("Blocked", "refusal")])
def test_with_no_fallback_a_refused_prompt_is_removed(project, server, refusal):
    hosted = Hosted(project)
    server.replies("one", call("mark", label="a"), refusal, "two")
    hosted.run("harmless")

    assert hosted.run("objectionable").stop == "refusal"
    hosted.resume()
    assert hosted.run("next").text == "two"

    last = server.requests[-1].text
    assert [word in last for word in ("harmless", "objectionable", "files may have changed")] == [True, False, True]


def test_a_rejected_image_is_swapped_for_a_note_and_earlier_ones_stay(project, server):
    hosted = Hosted(project)
    server.script = lambda request: ProviderError("Bad image", "image") if "YmFk" in request.text else "seen"
    hosted.run("look", images=[Image("image/png", b"good")])

    assert hosted.run("look", images=[Image("image/png", b"bad")]).text == "seen"
    hosted.resume()
    assert hosted.run("next").text == "seen"

    assert len(server.requests) == 4
    assert all(text in server.requests[-1].text for text in ("Z29vZA==", "An image was removed"))


def test_reasoning_that_is_no_longer_accepted_is_dropped(project, server):
    server.configure(api="anthropic")
    stale = ProviderError("The block is bound to a different conversation")
    server.replies([ReasoningDelta("hm"), call("mark", label="a")], stale, "done")

    assert Hosted(project).run("go").text == "done"
    assert ['"signature"' in request.text for request in server.requests] == [False, True, False]


@pytest.mark.parametrize("api", APIS[:3])
@pytest.mark.parametrize(("end", "stop"), [("max_tokens", "max_tokens"), ("end_turn", "error")])
def test_a_cut_off_call_never_runs_and_its_retries_are_bounded(project, server, api, end, stop):
    server.configure(api=api)
    hosted, server.script = Hosted(project), lambda _: [HALF_A_CALL, ReplyEnd(end)]

    assert hosted.run("go").stop == stop
    assert (hosted.marks, len(server.requests), server.refused) == ([], 4, [])
    assert "cut off" in server.results[-1]


@pytest.mark.parametrize("api", APIS)
def test_a_reply_cut_by_the_token_limit_says_so(project, server, api):
    server.configure(api=api)
    server.replies(["Once upon", ReplyEnd("max_tokens")])

    result = Hosted(project).run("go")

    assert (result.stop, result.text) == ("max_tokens", "Once upon")


def test_the_model_hears_why_its_provider_rejected_a_call(project, server):
    server.replies(ProviderError("missing property: label", "malformed_call"), "done")

    assert Hosted(project).run("go").text == "done"
    assert "missing property: label" in server.requests[1].text


@pytest.mark.parametrize(("usage", "warned"), [(Usage(2048, 5), True), (Usage(2048, 5, 1024), False), (Usage(), False)])
def test_silent_truncation_is_noticed(project, server, usage, warned):
    hosted = Hosted(project)
    server.replies(["ok", ReplyEnd(usage=usage)])

    hosted.run("some words " * 4000)

    assert ("OLLAMA_CONTEXT_LENGTH" in hosted.warnings) == warned
