"""Opt-in, since each needs a real model. `docs/local-model.md` says how to run them."""

import os

import pytest

from treadle import tool

ENVIRONMENT = dict(os.environ)
"""As it was before the tests' own clean one took its place."""
TRIES = 3
pytestmark = pytest.mark.timeout(1800)


def opted_in(variable):
    return ENVIRONMENT.get(variable) or pytest.skip(f"{variable} is not set")


def assert_a_call_round_trips(project, **options):
    asked = []

    @tool
    def locker_code(owner: str) -> str:
        """Look up the code of a person's locker."""
        asked.append(owner)
        return "The code is 7291."

    profile = {"tools": ["locker_code"], "brief": True}
    agent = project.agent(tools=[locker_code], profile="one", profiles={"one": profile}, max_steps=3, **options)
    # A small model may answer without calling. A fault in the protocol shows as an error, which is never retried.
    for _ in range(TRIES):
        result = agent.thread().run("Use locker_code to look up Ada's locker code, and tell me the code.")
        assert result.stop != "error", result.error
        if "7291" in result.text:
            break
    assert "7291" in result.text
    assert "ada" in asked[-1].lower()


def served(api, url, model):
    limits = {"max_output": 100, "context_window": 2048}
    section = {"api": api, "base_url": url, "models": {model: limits}}
    return {"model": f"real/{model}", "providers": {"real": section}}


@pytest.fixture
def no_text_calls(monkeypatch):
    """A call must arrive as a call here, so one that is written as text is not recovered."""
    monkeypatch.setattr("treadle.models.text_calls.read_calls", lambda text, tools: ([], text))


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
def test_a_call_round_trips_through_llama_cpp(project, no_text_calls, api):
    assert_a_call_round_trips(project, **served(api, opted_in("TREADLE_TEST_LLAMACPP"), "local"))


def test_a_call_round_trips_through_ollama(project, no_text_calls):
    url, _, model = opted_in("TREADLE_TEST_OLLAMA").partition(" ")
    assert_a_call_round_trips(project, **served("ollama", url, model))


def test_a_call_round_trips_through_the_local_engine(project):
    assert_a_call_round_trips(project, model=f"local/{opted_in('TREADLE_TEST_GGUF')}")


def test_a_model_is_fetched_and_converted_once_and_then_answers(project, monkeypatch):
    model = f"local/{opted_in('TREADLE_TEST_HUB_MODEL')}"
    for name, value in ENVIRONMENT.items():
        if name.startswith(("HF_", "SSL_")) or name.upper().endswith(("_PROXY", "_CA_BUNDLE")):
            monkeypatch.setenv(name, value)
    question = ("exec", "--model", model, "--max-steps", "3", "What is the capital of France?")

    first = project.treadle(*question)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    second = project.treadle(*question)

    assert "Downloading" in first.stderr and "Downloading" not in second.stderr
    assert "Paris" in first.stdout and "Paris" in second.stdout
