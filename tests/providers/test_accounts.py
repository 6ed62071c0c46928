"""Each way to be let in, against a stand-in on the loopback."""

import json
import os
import sys
import threading
from urllib.parse import parse_qsl

import pytest

from treadle import ConfigError
from treadle.kernel.events import ReasoningDelta
from treadle.testing import call, shell

from support.hosted import Hosted
from support.sdk import assert_valid
from support.server import Status

EXPIRED = Status(401, {"error": {"message": "expired"}})
CLAUDE = "claude-sonnet-5-6"


@pytest.fixture
def env(monkeypatch):
    return lambda **variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


def sent(server, header="authorization"):
    return [request.headers.get(header) for request in server.requests]


def works(project, server, model):
    """Run a turn with reasoning and a call, and return its last request."""
    server.replies([ReasoningDelta("hm"), call("mark", label="a")], "done")
    hosted = Hosted(project, model=model)
    result = hosted.run("go")
    assert (result.error, result.text, hosted.marks, server.refused) == ("", "done", ["a"], [])
    assert_valid(server.requests[-1].path, server.requests[-1].body)
    assert result.usage.cost
    return server.requests[-1]


def test_a_key_command_runs_when_first_needed_and_again_after_a_401(project, server, home):
    server.configure('providers.test.api_key_command = "echo . >> runs; echo made-up-key-$(grep -c . runs)"')
    hosted = Hosted(project)
    assert not (home / "runs").exists()
    server.replies(call("mark", label="a"), EXPIRED, "done", EXPIRED, EXPIRED)

    assert hosted.run("go").text == "done"
    assert "api_key_command" in hosted.run("again").error
    assert [header[-1] for header in sent(server)] == ["1", "1", "2", "2", "3"]


def test_a_key_from_a_command_is_redacted(project, server):
    server.configure('providers.test.api_key_command = "echo made-up-key-0123"')
    project.write("notes.txt", "made-up-key-0123")
    server.replies(call("read", path="notes.txt"), "done")

    Hosted(project).run("go")

    assert "made-up-key-0123" not in server.requests[-1].text


@pytest.mark.parametrize(
    ("command", "said"),
    [("echo locked >&2; exit 3", "exited with 3. locked"), ("true", "one word"), ("ls /", "one word")],
)
def test_a_key_command_that_fails_says_why(project, server, command, said):
    server.configure(f'providers.test.api_key_command = "{command}"')

    assert (said in Hosted(project).run("go").error, server.requests) == (True, [])


def test_a_cancel_does_not_wait_for_a_key_command(project, server, home):
    os.mkfifo(fifo := home / "key")
    server.configure('providers.test.api_key_command = "cat key"')
    hosted, results = Hosted(project), []
    (worker := threading.Thread(target=lambda: results.append(hosted.run("go")))).start()

    with open(fifo, "w"):
        hosted.thread.cancel()
        worker.join()

    assert results[0].stop == "cancelled"


def test_a_header_takes_a_variable_which_commands_then_do_not_get(project, server, env):
    server.configure('providers.test.headers = {Authorization = "Bearer ${GATE}", X-Team = "${TEAM:-tools}"}')
    assert "${GATE}, which is not set" in Hosted(project).run("go").error
    env(GATE="made-up-0123456789")
    server.replies(shell("echo [$GATE]"), "done")

    Hosted(project).run("go")

    assert (sent(server)[0], sent(server, "x-team")[0]) == ("Bearer made-up-0123456789", "tools")
    assert "[]" in server.results[0]


def test_claude_codes_gateway_variables_are_enough(project, bare_server, env, monkeypatch):
    monkeypatch.delenv("TREADLE_ANTHROPIC_URL")
    env(ANTHROPIC_BASE_URL=f"{bare_server.root}/gate", ANTHROPIC_AUTH_TOKEN="made-up-token", ANTHROPIC_MODEL="opus")
    env(ANTHROPIC_DEFAULT_OPUS_MODEL="claude-opus-5-6[1m]", ANTHROPIC_CUSTOM_HEADERS="X-A: b: c\r\nX-Team:tools")

    request = works(project, bare_server, None)

    assert (request.path, request.body["model"]) == ("/gate/v1/messages", "claude-opus-5-6")
    wanted = {"authorization": "Bearer made-up-token", "x-api-key": None, "x-a": "b: c", "x-team": "tools"}
    assert {name: request.headers.get(name) for name in wanted} == wanted


def test_a_server_that_borrows_anthropics_dialect_gets_none_of_those(project, server, env):
    server.configure(f'providers.mine = {{preset = "anthropic", base_url = "{server.url}"}}')
    env(ANTHROPIC_AUTH_TOKEN="made-up-token", ANTHROPIC_CUSTOM_HEADERS="X-Team: tools")

    assert not {"authorization", "x-team"} & set(works(project, server, f"mine/{CLAUDE}").headers)


@pytest.mark.parametrize(
    ("name", "route"),
    [
        (None, f"/model/global.anthropic.{CLAUDE}/invoke-with-response-stream"),
        (
            "bedrock/us.anthropic.claude-haiku-4-5-20251001-v1:0",
            "/model/us.anthropic.claude-haiku-4-5-20251001-v1:0/invoke-with-response-stream",
        ),
        ("bedrock/global.openai.gpt-6.2-sol", "/openai/v1/responses"),
    ],
)
def test_bedrock_is_signed_with_the_users_profile(project, bare_server, home, env, name, route):
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    (home / ".aws").mkdir()
    (home / ".aws/config").write_text("[profile work]\nregion = eu-west-1\n")
    (home / ".aws/credentials").write_text("[work]\naws_access_key_id = MADEUP\naws_secret_access_key = made-up\n")
    env(AWS_PROFILE="work")
    assert project.agent(custom_providers={}, model=None).models.usable() == []
    env(CLAUDE_CODE_USE_BEDROCK=1)

    request = works(project, bare_server, name)

    assert request.path == f"/bedrock/v1{route}"
    arrived = AWSRequest(
        "POST", bare_server.root + request.path, {"X-Amz-Date": request.headers["x-amz-date"]}, request.raw
    )
    arrived.context["timestamp"] = request.headers["x-amz-date"]
    signer = SigV4Auth(Credentials("MADEUP", "made-up"), "bedrock", "eu-west-1")
    signature = signer.signature(signer.string_to_sign(arrived, signer.canonical_request(arrived)), arrived)
    assert request.headers["authorization"].endswith(f"Signature={signature}")


def test_bedrock_takes_a_key_marks_the_cache_and_is_retried_when_throttled(project, bare_server, env):
    env(AWS_BEARER_TOKEN_BEDROCK="made-up-key", AWS_REGION="us-east-1")
    bare_server.replies(["Hal", Status(429, {"message": "Too many tokens, please wait."})])

    request = works(project, bare_server, "bedrock")

    assert (sent(bare_server), request.body["max_tokens"]) == (["Bearer made-up-key"] * 3, 128_000)
    assert ["cache_control" in message["content"][-1] for message in request.messages][-3:] == [False, False, True]


@pytest.mark.parametrize("cloud", ["bedrock", "vertex"])
def test_a_gateway_that_holds_the_clouds_credentials_gets_its_own_token(project, bare_server, env, cloud):
    env(**{f"CLAUDE_CODE_USE_{cloud.upper()}": "true", f"CLAUDE_CODE_SKIP_{cloud.upper()}_AUTH": 1})
    env(ANTHROPIC_AUTH_TOKEN="made-up-token", ANTHROPIC_VERTEX_PROJECT_ID="p", AWS_REGION="us-east-1")

    request = works(project, bare_server, None)

    assert (request.path.startswith(f"/{cloud}/"), request.headers["authorization"]) == (True, "Bearer made-up-token")


@pytest.mark.parametrize(
    ("name", "route"),
    [
        (CLAUDE, f"us-east5/publishers/anthropic/models/{CLAUDE}:streamRawPredict"),
        ("gemini-3.8-flash", "global/publishers/google/models/gemini-3.8-flash:streamGenerateContent?alt=sse"),
    ],
)
def test_vertex_uses_googles_default_credentials(project, bare_server, home, env, name, route):
    def exchange(request):
        assert dict(parse_qsl(request.text))["subject_token"] == "made-up-identity"
        return Status(200, {"access_token": f"made-up-{next(numbers)}", "expires_in": 3600})

    numbers, bare_server.pages["/token"] = iter(range(9)), exchange
    (home / "identity").write_text("made-up-identity")
    federated = {"type": "external_account", "audience": "a", "subject_token_type": "jwt"}
    federated |= {"token_url": f"{bare_server.root}/token", "credential_source": {"file": str(home / "identity")}}
    (home / "google.json").write_text(json.dumps(federated))
    env(GOOGLE_APPLICATION_CREDENTIALS=home / "google.json", GOOGLE_CLOUD_PROJECT="p")
    env(CLOUD_ML_REGION="us-east5", GOOGLE_CLOUD_LOCATION="global")
    bare_server.replies(EXPIRED)

    assert works(project, bare_server, f"vertex/{name}").path == f"/vertex/v1/projects/p/locations/{route}"
    assert sent(bare_server) == ["Bearer made-up-0", "Bearer made-up-1", "Bearer made-up-1"]


@pytest.mark.parametrize(
    ("provider", "variable", "route", "scope"),
    [
        ("azure", "AZURE_OPENAI_ENDPOINT", "/openai/v1/responses", "https://cognitiveservices.azure.com"),
        ("foundry", "ANTHROPIC_FOUNDRY_BASE_URL", "/anthropic/v1/messages", "https://ai.azure.com"),
    ],
)
def test_azure_uses_the_sign_in_of_its_command(
    project, bare_server, home, env, monkeypatch, provider, variable, route, scope
):
    token = '{"accessToken": "for:%s", "expires_on": 9999999999}'
    (home / "az").write_text(f"#!/bin/sh\nfor last; do :; done; printf '{token}' $last\n")
    (home / "az").chmod(0o755)
    monkeypatch.setenv("PATH", str(home), prepend=":")
    monkeypatch.delenv(f"TREADLE_{provider.upper()}_URL")
    env(AZURE_TOKEN_CREDENTIALS="AzureCliCredential", **{variable: f"{bare_server.root}/"})

    assert works(project, bare_server, provider).path == route
    assert sent(bare_server) == [f"Bearer for:{scope}"] * 2


def test_a_cloud_that_is_half_set_up_says_what_it_lacks_and_hides_no_other_model(project, server, env, monkeypatch):
    monkeypatch.delenv("TREADLE_AZURE_URL")
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    monkeypatch.setitem(sys.modules, "llama_cpp", None)  # `./demo` installs it, and its model is then listed too
    env(AZURE_OPENAI_API_KEY="made-up-key", CLAUDE_CODE_USE_VERTEX=1)
    models = project.agent(custom_providers={}, model=None).models

    assert models.usable(every=True) == ["test/m"]
    for name, lack in {"azure": "AZURE_OPENAI_ENDPOINT", "vertex": "needs a project", "bedrock": "extra"}.items():
        with pytest.raises(ConfigError, match=lack):
            models.resolve(name)


def test_a_users_own_server_may_be_named_after_a_cloud(project, server):
    server.configure(f'providers.azure = {{api = "chat", base_url = "{server.url}"}}')
    server.replies("ok")

    assert (Hosted(project, model="azure/x").run("go").text, sent(server)) == ("ok", [None])


@pytest.mark.parametrize(("cloud", "advice"), [("bedrock", "aws sso"), ("vertex", "gcloud"), ("azure", "az login")])
def test_missing_credentials_get_one_line_with_the_remedy(project, bare_server, home, env, cloud, advice):
    # Each library is held to one source, so that it looks for no metadata service.
    env(GOOGLE_APPLICATION_CREDENTIALS=home / "absent.json", GOOGLE_CLOUD_PROJECT="p")
    env(AZURE_TOKEN_CREDENTIALS="EnvironmentCredential")

    done = project.treadle("exec", "--model", cloud, "go")

    assert (done.returncode, bare_server.requests) == (1, [])
    (line,) = done.stderr.splitlines()
    assert f"no credentials for {cloud}" in line
    assert advice in line
