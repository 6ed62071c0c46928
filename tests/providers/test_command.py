import json

from treadle.kernel.events import ReasoningDelta
from treadle.kernel.messages import Usage
from treadle.kernel.provider import ReplyEnd
from treadle.testing import call

from support.server import HANG_UP, Status


def test_exec_answers_a_call_over_one_connection(project, server):
    server.replies(["Looking.", call("nonesuch", x=1)], "done")

    run = project.treadle("exec", "go")

    assert (run.returncode, run.stdout) == (0, "done\n"), run.stderr
    assert "no tool `nonesuch`" in server.results[0]
    assert len({request.port for request in server.requests}) == 1


def test_a_stored_key_is_private_and_is_used(project, server):
    assert project.treadle("login", "Anthropic", input="made-up-key\r\n").returncode == 0
    server.replies("hello")

    assert project.treadle("exec", "--model", "anthropic", "go").stdout == "hello\n"
    assert server.requests[0].headers["x-api-key"] == "made-up-key"
    assert (project.home / "keys.json").stat().st_mode & 0o777 == 0o600

    project.treadle("login", "anthropic", "--remove")
    assert project.treadle("exec", "--model", "anthropic", "go").returncode == 2


def test_login_refuses_what_is_not_a_key(project):
    run = project.treadle("login", "openai", input="two\nlines")

    assert (run.returncode, (project.home / "keys.json").exists()) == (2, False)


def test_exec_says_what_to_pass_when_several_models_are_available(project, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    monkeypatch.setenv("XAI_API_KEY", "made-up-key")

    run = project.treadle("exec", "go")

    assert run.returncode == 2
    assert "--model openai/gpt-6.2-sol\n  --model xai/grok-4.7" in run.stderr


def test_models_lists_what_is_usable(project, server, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "made-up-key")
    server.pages["/vllm/v1/models"] = {"data": [{"id": "small", "max_model_len": 5000}]}

    rows = {name: rest for name, *rest in map(str.split, project.treadle("models").stdout.splitlines()[1:])}

    assert {name.partition("/")[0] for name in rows} - {"local"} == {"test", "deepseek", "vllm"}
    assert (rows["vllm/small"][:3], rows["test/m"][:3]) == (["5,000", "0", "0"], ["128,000", "?", "?"])


def test_the_catalogue_is_imported_once_ever_and_only_the_protocol_in_use(project, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    monkeypatch.setenv("PYTHONVERBOSE", "1")
    server.script = lambda _: "hello"

    own, first, second = (project.treadle("exec", "-m", name, "go").stderr for name in ("test/m", "openai", "openai"))

    assert ["import 'genai_prices'" in imports for imports in (own, first, second)] == [False, True, False]
    assert ["protocols.responses'" in imports for imports in (own, second)] == [False, True]


def test_usage_adds_up_by_thread_model_and_tool_and_counts_a_fork_once(project, server):
    server.configure(window=1_000_000, model="input_price = 2, output_price = 10, cached_price = 1")
    end = ReplyEnd(usage=Usage(100_000, 1000, 50_000))
    server.replies([call("glob", pattern="*"), end], ["done", end])
    project.treadle("exec", "go")
    project.treadle("threads", "fork")

    rows = [line.split() for line in project.treadle("usage").stdout.splitlines()]

    assert ["glob", "1", "100,000", "1,000", "50%", "$0.1600"] in rows
    assert [row[-5:] for row in rows].count(["2", "200,000", "2,000", "50%", "$0.3200"]) == 3


def test_usage_counts_each_request_of_nested_sub_agents_once(project, server):
    end = ReplyEnd(usage=Usage(5000, 10))
    server.replies([call("agent", task="a"), end], [call("agent", task="b"), end], *[["done", end]] * 3)
    project.treadle("exec", "go")

    total = json.loads(project.treadle("usage", "--all", "--json").stdout)["total"]

    assert (total["requests"], total["usage"]["input_tokens"]) == (5, 25_000)


def test_usage_refuses_a_span_that_is_no_time(project):
    assert project.treadle("usage", "--days", "-1").returncode == 2


def test_usage_gives_a_broken_reply_to_its_own_tool(project, server):
    server.replies([call("glob", pattern="*"), HANG_UP], "done")
    project.treadle("exec", "go")

    tools = json.loads(project.treadle("usage", "--json").stdout)["tools"]

    assert {name: tally["requests"] for name, tally in tools.items()} == {"glob": 1, "(answers)": 1}


def test_check_tries_a_call_its_reasoning_the_cache_and_an_image(project, server, keys):
    cached = ReplyEnd(usage=Usage(5000, 5, 4900))
    server.replies([ReasoningDelta("hm"), call("look_up", number=120)], ["Heron", cached], "Green.")

    done = project.treadle("models", "--check", "anthropic")

    assert (done.returncode, done.stdout.count(" ok "), server.refused) == (0, 4, [])
    assert all(part in done.stdout for part in ("claude-sonnet-5-6", "4,900 of 5,000", "$0.0"))
    assert '"signature":"anthropic"' in server.requests[1].text


def test_check_reports_each_failure_and_no_key(project, server, keys):
    server.replies(call("look_up"), Status(400, {"error": {"message": "No: made-up-OPENAI_API_KEY"}}), "Blue")

    done = project.treadle("models", "--check", "--json", "openai")

    outcomes = [each["outcome"] for each in json.loads(done.stdout)["checks"]]
    assert (done.returncode, outcomes) == (1, ["ok", "FAILED", "unknown", "FAILED"])
    assert "No: [key]" in done.stdout
