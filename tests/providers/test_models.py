import pytest

from treadle import ConfigError
from treadle.kernel.messages import Usage
from treadle.kernel.provider import ReplyEnd
from treadle.models.catalogue import Rate, rate_for
from treadle.models.endpoint import provider_variables
from treadle.models.registry import NoModel

from support.hosted import Hosted

SHOWN = {"model_info": {"general.architecture": "q", "q.context_length": 262144}, "capabilities": ["tools"]}
LOADED = {"key": "m", "max_context_length": 99999, "loaded_instances": [{"config": {"context_length": 6000}}]}
ROUTER = {"role": "router", "default_generation_settings": {"n_ctx": 0}}


def models(project):
    return project.agent(custom_providers={}, model=None).models


@pytest.mark.parametrize(
    ("name", "pages", "window"),
    [
        ("llamacpp", {"/props": {"default_generation_settings": {"n_ctx": 4096}}}, 4096),
        ("llamacpp", {"/props": ROUTER, "/v1/models": {"data": [{"id": "m", "meta": {"n_ctx": 65536}}]}}, 65536),
        ("vllm", {"/v1/models": {"data": [{"id": "m", "max_model_len": 5000}]}}, 5000),
        ("lmstudio", {"/api/v1/models": {"models": [LOADED]}}, 6000),
        ("ollama", {"/api/show": SHOWN}, 32768),
        ("ollama", {"/api/show": SHOWN | {"parameters": "stop x\nnum_ctx   7000"}}, 7000),
        ("ollama", {"/api/show": SHOWN, "/api/ps": {"models": [{"name": "m:latest", "context_length": 65536}]}}, 65536),
        ("vllm", {"/v1/models": {"data": "odd"}, "/props": [1], "/api/v1/models": "<html>"}, 8192),
    ],
)
def test_a_local_server_is_asked_for_its_real_window(project, bare_server, name, pages, window):
    bare_server.pages = {f"/{name}{path}": page for path, page in pages.items()}

    scope = Hosted(project, model=f"{name}/m").thread._context

    assert (scope.model.window, scope.profile_name) == (window, "minimal" if window < 16_000 else "default")


def test_a_small_hosted_model_has_its_profile_from_the_first_request(project, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "made-up-key")

    assert Hosted(project, model="openrouter/microsoft/phi-4").thread.profile == "minimal"


def test_a_model_that_is_switched_to_has_its_window_at_once(project, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-key")
    registry = models(project)
    registry.resolve("test/m")

    assert registry.resolve("anthropic/claude-opus-5-6").window == 1_000_000


def test_with_no_model_set_the_only_one_available_is_used(project, bare_server, monkeypatch):
    with pytest.raises(NoModel, match="treadle login"):
        models(project).resolve(None)

    bare_server.pages["/ollama/api/tags"] = {"models": [{"name": "qwen3:4b"}, {"name": "nomic-embed-text"}]}
    assert models(project).resolve(None).id == "ollama/qwen3:4b"

    monkeypatch.setenv("GEMINI_API_KEY", "made-up-key")
    with pytest.raises(NoModel) as several:
        models(project).resolve(None)
    assert several.value.choices == ["google/gemini-3.8-flash", "ollama/qwen3:4b"]

    bare_server.pages.clear()
    assert models(project).resolve(None).id == "google/gemini-3.8-flash"


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("gpt-6", "PROVIDER/MODEL"),
        ("/x", "names no provider"),
        ("Anthropic/x", "set ANTHROPIC_API_KEY"),
        ("a/b", "groq"),
        ("ollama", "that it is running"),
    ],
)
def test_a_model_that_cannot_be_used_says_why(project, name, problem):
    with pytest.raises(ConfigError, match=problem):
        models(project).resolve(name)


def test_cost_follows_the_cache_the_prompts_size_and_the_service_tier(project, server, monkeypatch):
    from genai_prices import Usage as Counted, calc_price

    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    costs = {}
    for size, tier in ((10_000, None), (300_000, None), (10_000, "priority")):
        server.replies(["ok", ReplyEnd(usage=Usage(size, 500, 4000))])
        costs[size, tier] = Hosted(project, model="openai/gpt-6.2-sol", service_tier=tier).run("go").usage.cost

    for size in (10_000, 300_000):
        counted = Counted(input_tokens=size, output_tokens=500, cache_read_tokens=4000)
        assert costs[size, None] == pytest.approx(float(calc_price(counted, "gpt-6.2-sol").total_price))
    assert costs[10_000, "priority"] == pytest.approx(2 * costs[10_000, None])


def test_a_rate_holds_only_from_its_date_and_in_its_hours(monkeypatch):
    rates = [Rate(1, 1), Rate(2, 2, since=100_000), Rate(3, 3, daily=(82_800, 3600))]
    for now, price in ((50_000, 1), (120_000, 2), (86_000, 3), (87_000, 3), (90_000, 1)):
        monkeypatch.setattr("time.time", lambda now=now: now)
        assert rate_for(rates).input == price


def test_the_users_own_facts_win(project, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    server.configure('[providers.openai.models."gpt-6.2-sol"]\ncontext_window = 9000\ninput_price = 0.25\n')

    card = models(project).describe("openai/gpt-6.2-sol")

    assert (card.window, card.input_price, card.output_price) == (9000, 0.25, 10)


def test_a_providers_variables_are_found_under_any_of_its_names():
    assert {"GEMINI_API_KEY", "TREADLE_GOOGLE_URL"} < set(provider_variables("Gemini"))
    assert provider_variables("mine") == []
