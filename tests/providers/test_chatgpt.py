"""Sign in with ChatGPT, against a stand-in for OpenAI's service that holds a client to the published rules."""

import json
import time
from base64 import urlsafe_b64encode
from hashlib import sha256
from urllib.parse import parse_qsl, urlencode
from urllib.request import urlopen

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from treadle import CancelToken, ConfigError
from treadle.kernel.messages import Usage
from treadle.kernel.provider import ReplyEnd
from treadle.testing import call

from support.hosted import Hosted
from support.sdk import assert_valid
from support.server import Status

KEY, OTHER_KEY = (rsa.generate_private_key(65537, 2048) for _ in range(2))


class Issuer:
    def __init__(self, server):
        self.url, self.issued, self.revoked = f"{server.root}/issuer", 0, []
        self.claims, self.answer, self.key, self.asked = {}, {}, KEY, []
        public = jwt.algorithms.RSAAlgorithm.to_jwk(KEY.public_key(), as_dict=True) | {"kid": "k"}
        pages = {
            ".well-known/openid-configuration": {
                "jwks_uri": f"{self.url}/keys",
                "revocation_endpoint": f"{self.url}/x",
            },
            "keys": {"keys": [public]},
            "x": lambda request: self.revoked.append(dict(parse_qsl(request.text))["token"]) or Status(200),
            "api/accounts/authorize": self.authorize,
            "api/accounts/oauth/token": self.token,
        }
        server.pages |= {f"/issuer/{path}": page for path, page in pages.items()}

    def authorize(self, request):
        self.asked.append(asked := dict(parse_qsl(request.path.partition("?")[2])))
        query = urlencode({"code": "code", "state": asked["state"], "client_id": "oaiapp_1"})
        return Status(302, headers={"Location": f"{asked['redirect_uri']}?{query}"})

    def token(self, request):
        form, asked = dict(parse_qsl(request.text)), self.asked[-1]
        if form["grant_type"] == "refresh_token":
            valid = form["refresh_token"] == f"refresh-{self.issued}"
        else:
            challenge = urlsafe_b64encode(sha256(form["code_verifier"].encode()).digest()).rstrip(b"=").decode()
            valid = (challenge, form["redirect_uri"]) == (asked["code_challenge"], asked["redirect_uri"])
        if not valid or (form["client_id"], form["resource"]) != ("oaiapp_1", "https://api.openai.com/v1"):
            return Status(400, {"error": "invalid_grant"})
        self.issued += 1
        claims = {"iss": self.url, "aud": "oaiapp_1", "exp": time.time() + 60, "nonce": asked["nonce"]}
        id_token = jwt.encode(claims | {"email": "a@example.com"} | self.claims, self.key, "RS256", {"kid": "k"})
        tokens = {"access_token": f"access-{self.issued}", "refresh_token": f"refresh-{self.issued}"}
        return Status(200, tokens | {"id_token": id_token, "scope": asked["scope"], "expires_in": 3600} | self.answer)


@pytest.fixture
def issuer(bare_server):
    return Issuer(bare_server)


def log_in(project):
    return project.agent().models.browser_account("chatgpt").log_in(lambda url: urlopen(url).close(), CancelToken())


def test_a_user_signs_in_works_on_their_plan_and_signs_out(project, bare_server, issuer, home, monkeypatch):
    monkeypatch.setenv("BROWSER", "true")
    process = project.start("login", "chatgpt")
    process.stdout.readline()
    urlopen(process.stdout.readline()).close()
    assert "Signed in as a@example.com" in process.communicate()[0]
    asked, file = issuer.asked[0], home / "treadle/chatgpt.v1.json"
    assert (asked["client_id"], asked["agent_name_hint"]) == ("dynamic_agent_client", "Treadle")
    assert file.stat().st_mode & 0o777 == 0o600
    bare_server.replies(call("mark", label="a"), "done")

    result = Hosted(project, model=None, max_tokens=200_000).run("go")

    request = bare_server.requests[-1]
    assert (result.text, result.usage.cost, request.headers["authorization"]) == ("done", 0, "Bearer access-1")
    assert ("max_output_tokens" in request.body, [tool["type"] for tool in request.body["tools"]]) == (
        False,
        ["namespace"],
    )
    assert request.headers["user-agent"].startswith("treadle/")
    assert_valid(request.path, request.body)

    assert project.treadle("login", "chatgpt", "--remove").returncode == 0
    assert (issuer.revoked, json.loads(file.read_text())["refresh_token"]) == (["refresh-1"], "")


@pytest.mark.parametrize(("cap", "requests"), [(90_000, 0), (200_000, 1), (400_000, 2)])
def test_a_token_cap_holds_though_a_plan_takes_no_output_limit(project, bare_server, issuer, cap, requests):
    log_in(project)
    bare_server.replies(*([call("mark", label=label), ReplyEnd(usage=Usage(2000, 128_000))] for label in "abc"))

    result = Hosted(project, model="chatgpt", max_tokens=cap).run("go")

    assert (result.stop, result.usage.total_tokens) == ("limit", 130_000 * requests)
    assert "reply 128,000" in result.error


def test_a_second_sign_in_keeps_the_client_and_the_host(project, issuer):
    log_in(project)
    log_in(project)

    first, second = issuer.asked
    assert (second["client_id"], second["ext_agent_host_id"]) == ("oaiapp_1", first["ext_agent_host_id"])


def test_a_token_is_renewed_when_it_is_old_or_rejected_by_whichever_agent_needs_it(project, bare_server, issuer):
    issuer.answer = {"expires_in": 5}
    log_in(project)
    issuer.answer = {}
    one, other = Hosted(project, model="chatgpt"), Hosted(project, model="chatgpt")
    bare_server.replies("ok", Status(401), "ok", "ok", Status(401))

    assert [hosted.run("go").text for hosted in (one, other, one)] == ["ok"] * 3
    assert [request.headers["authorization"][-1] for request in bare_server.requests] == ["2", "2", "3", "3"]
    issuer.issued = 99
    assert "invalid_grant). Run `treadle login chatgpt`" in one.run("go").error


@pytest.mark.parametrize(
    "fault",
    [{"claims": {"nonce": "x"}}, {"claims": {"aud": "x"}}, {"key": OTHER_KEY}, {"answer": {"scope": "openid email"}}],
)
def test_a_sign_in_that_does_not_hold_is_not_kept(project, issuer, fault):
    vars(issuer).update(fault)

    with pytest.raises(ConfigError, match=r"not valid|not allowed"):
        log_in(project)

    assert project.agent(custom_providers={}, model=None).models.usable() == []
