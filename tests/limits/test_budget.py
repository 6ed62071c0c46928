import json
import re
import threading
from itertools import count

import PIL.Image
import pytest

from treadle.context.compaction import Compaction
from treadle.kernel.cancel import CancelToken
from treadle.kernel.messages import Usage
from treadle.kernel.provider import ReplyEnd
from treadle.runtime.budget import Budget, Ledger
from treadle.testing import call

from support.hosted import Hosted
from support.project import sub_agent
from support.server import HANG_UP
from support.wire import Chat

PRICES = "input_price = 10, output_price = 50"


def spendthrift(server, most=3000):
    """Never stops, and writes as much as it may. Returns the list of what it bills."""
    bills, labels = [], count()

    def script(request):
        bills.append(usage := Usage(len(request.raw) // 4, min(most, request.body.get("max_tokens", most))))
        return [call("mark", label=str(next(labels))), ReplyEnd(usage=usage)]

    server.script = script
    return bills


@pytest.mark.parametrize("cap", [100, 5000, 12_345, 40_000])
def test_max_tokens_is_never_passed(project, server, cap):
    bills = spendthrift(server)

    result = Hosted(project, max_tokens=cap).run("go")

    assert (result.stop, f"--max-tokens {cap}" in result.error) == ("limit", True)
    assert cap - 10_000 < sum(bill.total_tokens for bill in bills) <= cap


def test_a_cap_that_is_too_small_to_start_says_how_much_room_is_needed(project, server):
    project.write("AGENTS.md", "Use plain words.\n" * 1000)
    server.replies("ok")

    refused = project.treadle("exec", "--max-tokens", 20_000, "go")
    needed = int(re.search(r"prompt may take up to ([\d,]+) tokens", refused.stderr)[1].replace(",", ""))

    assert project.treadle("exec", "--max-tokens", needed + 100, "go").stdout == "ok\n"


@pytest.mark.parametrize("cap", [0.001, 0.2, 0.77])
def test_max_cost_is_never_passed(project, server, cap):
    server.configure(model=PRICES)
    bills = spendthrift(server)

    result = Hosted(project, max_cost=cap).run("go")

    billed = sum(bill.input_tokens * 10 + bill.output_tokens * 50 for bill in bills) / 1e6
    assert result.stop == "limit"
    assert cap - 0.2 < billed <= cap
    assert (result.usage.cost or 0) == pytest.approx(billed)


def token_a_byte(server, *replies):
    """The worst tokenizer there can be, and a last reply as long as it may be. Returns the list of what it bills."""
    bills, parts = [], iter(replies)

    def script(request):
        body, reply = request.body, next(parts, ["done"])
        texts = [message["content"] for message in body["messages"]] + [json.dumps(body["tools"], separators=",:")]
        usage = Usage(len("".join(texts).encode()), body.get("max_tokens", 0) if reply == ["done"] else 20)
        bills.append(usage.total_tokens)
        return [*reply, ReplyEnd(usage=usage)]

    server.script = script
    return bills


@pytest.mark.parametrize("cap", range(20_000, 60_000, 8000))
@pytest.mark.parametrize("source", ["prompt", "AGENTS.md", "result"])
def test_the_cap_holds_for_text_of_a_token_a_byte(project, server, source, cap):
    text = "qzxj " * 3000
    project.write("AGENTS.md", text if source == "AGENTS.md" else "")
    bills = token_a_byte(server, *[[call("mark", label=text)]] * (source == "result"))

    Hosted(project, max_tokens=cap).run(text if source == "prompt" else "go")

    assert sum(bills) <= cap
    assert bills or cap < 30_000


@pytest.mark.parametrize("resumed", [False, True])
def test_the_cap_holds_after_replies_that_nobody_counted(project, server, resumed):
    broken = ([call("mark", label=label), HANG_UP] for label in "bc")
    bills = token_a_byte(server, [call("mark", label="qzxj " * 3000)], *broken)
    hosted = Hosted(project, max_steps=3)
    hosted.run("go")
    if resumed:
        hosted.resume()
    hosted.thread.feature(Budget).join(Ledger(max_tokens=30_000))

    hosted.run()

    assert sum(bills[3:]) <= 30_000


@pytest.mark.parametrize(("name", "tokens"), [("m", 9764), ("gpt-4o-mini", 48_169)])
@pytest.mark.parametrize(("spare", "stop"), [(0, "limit"), (20_000, "end_turn")])
def test_the_cap_holds_for_the_dearest_images(project, server, name, tokens, spare, stop):
    PIL.Image.new("1", (2000, 2000)).save(project.root / "a.png")
    server.replies(["ok", ReplyEnd(usage=Usage(3 * tokens + 1000, 10))])
    thread = project.agent(model=f"test/{name}", max_tokens=(cap := 3 * tokens + spare)).thread()

    result = thread.run("look", images=["a.png"] * 3)

    assert (result.stop, result.usage.total_tokens <= cap) == (stop, True)


def test_what_a_provider_has_counted_is_not_taken_at_its_worst(project, server):
    server.script = lambda _: "ok"
    hosted = Hosted(project)
    for prompt in ("word " * 16_000, "and then?"):
        hosted.run(prompt)
    hosted.resume()
    hosted.thread.feature(Budget).join(Ledger(max_tokens=25_000))

    assert hosted.run("next").stop == "end_turn"


@pytest.mark.parametrize("more", [[], ["--worktree"]])
def test_a_cost_cap_on_an_unpriced_model_is_an_error_before_any_request(project, server, more):
    run = project.treadle("exec", "--max-cost", "1", *more, "go")

    assert (run.returncode, server.requests) == (2, [])
    assert "input_price" in run.stderr


def test_steps_count_for_one_turn_and_leave_the_output_alone(project, server):
    spendthrift(server)
    hosted = Hosted(project, max_steps=3)

    assert (hosted.run("go").stop, len(server.requests)) == ("limit", 3)
    assert (hosted.run().stop, len(server.requests)) == ("limit", 6)
    assert "max_tokens" not in server.requests[0].body


def test_a_reply_that_the_budget_cut_short_names_the_cap(project, server):
    server.replies(["Once upon", ReplyEnd("max_tokens")])
    hosted, ledger = Hosted(project), Ledger(max_tokens=9000)
    hosted.thread.feature(Budget).join(ledger)

    result = hosted.run("go")

    assert (result.stop, result.text, ledger.stopped) == ("limit", "Once upon", True)
    assert "--max-tokens 9000" in result.error


@pytest.mark.parametrize("ending", [Chat.delta("stop"), HANG_UP], ids=["no usage", "broken off"])
def test_requests_that_report_no_usage_still_count(project, server, ending):
    labels = count()
    server.script = lambda _: [call("mark", label=str(next(labels))), ending]

    assert Hosted(project, max_tokens=20_000, profile="minimal").run("words " * 800).stop == "limit"
    assert 0 < sum(len(request.raw) // 4 for request in server.requests) <= 20_000


def test_a_cost_cap_holds_on_a_server_that_counts_nothing(project, server):
    server.configure(model=PRICES)
    labels = count()
    server.script = lambda _: [call("mark", label=str(next(labels))), Chat.delta("stop")]

    result = Hosted(project, max_cost=0.1, max_steps=30).run("go")

    assert "--max-cost" in result.error
    assert 0 < sum(len(request.raw) // 4 for request in server.requests) * 10 / 1e6 <= 0.1


def test_a_sub_agent_and_a_summary_draw_on_the_same_budget(project, server):
    bills = spendthrift(server, most=10)
    hosted = Hosted(project, max_tokens=30_000)

    assert sub_agent(hosted.thread).run("go").stop == "limit"
    server.replies(*["words " * 3000] * 2)
    assert hosted.run("words " * 3000).stop == "limit"
    hosted.thread.feature(Compaction).compact().result.wait(CancelToken())

    assert len(server.requests) == len(bills)


def test_parallel_threads_cannot_overshoot_a_shared_ledger(project, server):
    bills, ledger, threads = spendthrift(server), Ledger(max_tokens=60_000), [Hosted(project) for _ in range(4)]
    workers = [threading.Thread(target=hosted.run, args=("go",)) for hosted in threads]
    for hosted, worker in zip(threads, workers, strict=True):
        hosted.thread.feature(Budget).join(ledger)
        worker.start()
    for worker in workers:
        worker.join()

    assert 50_000 < sum(bill.total_tokens for bill in bills) == ledger.spent.tokens <= 60_000
    assert (ledger.stopped, ledger.held) == (True, [])


def test_a_cancelled_reply_counts_in_the_threads_usage_and_cost(project, server):
    server.configure(model="input_price = 1, output_price = 2")
    server.replies(["word " * 400, threading.Event()])
    thread = project.agent(model="test/m").thread()

    for event in thread.stream("go"):
        if event.type == "text_delta":
            thread.cancel()

    assert event.usage == thread.state.usage
    assert min(event.usage.input_tokens, event.usage.output_tokens, event.usage.cost) > 0
