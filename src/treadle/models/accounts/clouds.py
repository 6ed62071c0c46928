"""Amazon Bedrock, Google Vertex and Azure. Each signs in through its own library, which an extra installs."""

import os
from binascii import a2b_base64
from importlib import import_module
from typing import Any

import msgspec

from treadle.base.config.settings import ProviderSettings
from treadle.base.logs import mute_library_logs
from treadle.kernel.errors import ConfigError, ProviderError
from treadle.models.accounts.account import Account, Headers, bearer
from treadle.models.endpoint import Api, Endpoint, claude_code_provider


def _library(module: str) -> Any:
    mute_library_logs(own_process=False)
    try:
        return import_module(module)
    except ImportError:
        extra = {"botocore": "bedrock", "google": "vertex", "azure": "azure"}[module.partition(".")[0]]
        raise ProviderError(f"Install Treadle's `{extra}` extra. In its checkout: pip install '.[{extra}]'") from None


def _variable(*names: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


class _Cloud(Account):
    _credentials: Any = None

    @property
    def set_up(self) -> bool:
        """Credentials alone do not count: many have them for other work."""
        chosen = self.endpoint.section != ProviderSettings() or self.endpoint.name == claude_code_provider()
        return chosen or bool(self.key)


class Bedrock(_Cloud):
    _region = ""

    def endpoint_for(self, model: str) -> Endpoint:
        try:
            region, session = self.endpoint.section.region, _library("botocore.session").Session()
            self._region = region or _variable("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
        except Exception as error:  # such as for a profile that does not exist
            raise ConfigError(f"{self.endpoint.name} cannot be used. {error}") from None
        url = self.endpoint.preset.url or f"https://bedrock-runtime.{self._region}.amazonaws.com"
        if "anthropic." in model or model.startswith("arn:"):
            return self.endpoint.at("anthropic", url)
        api: Api = "responses" if "gpt-" in model and "gpt-oss" not in model else "chat"
        return self.endpoint.at(api, f"{url}/openai/v1")

    def _sign_in(self, url: str, body: bytes, *, renew: bool) -> Headers:
        if renew or not self._credentials:
            self._credentials = _library("botocore.session").Session().get_credentials()
        request = _library("botocore.awsrequest").AWSRequest("POST", url, data=body)
        frozen = self._credentials and self._credentials.get_frozen_credentials()
        _library("botocore.auth").SigV4Auth(frozen, "bedrock", self._region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}


class AwsEventStream:
    """Cuts Bedrock's binary stream into the JSON of each event."""

    def __init__(self) -> None:
        self._library = _library("botocore.eventstream")
        self._buffer = self._library.EventStreamBuffer()

    def feed(self, data: bytes) -> list[bytes]:
        self._buffer.add_data(data)
        try:
            return [self._payload(message.headers, message.payload) for message in self._buffer]
        except (self._library.ParserError, ValueError, LookupError) as error:
            raise ProviderError(f"The model's stream cannot be read: {error}.", "transient") from None

    def _payload(self, headers: dict[str, str], payload: bytes) -> bytes:
        if headers.get(":message-type") == "event":
            return a2b_base64(msgspec.json.decode(payload)["bytes"])
        said = msgspec.json.decode(payload).get("message") if payload else headers.get(":error-message")
        return msgspec.json.encode({"error": {"type": headers.get(":exception-type"), "message": said}})


class Vertex(_Cloud):
    def endpoint_for(self, model: str) -> Endpoint:
        section, claude = self.endpoint.section, model.startswith("claude")
        order = 1 if claude else -1  # a model's own maker's variable comes first
        region = section.region or _variable(*("CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION")[::order]) or "global"
        project = section.project or _variable(*("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT")[::order])
        if not project:
            raise ConfigError("Vertex needs a project. Set GOOGLE_CLOUD_PROJECT, or `project` in the provider's table.")
        hosts = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
        base = self.endpoint.preset.url or f"https://{hosts.get(region, f'{region}-aiplatform')}.googleapis.com/v1"
        url = f"{base}/projects/{project}/locations/{region}/publishers/{'anthropic' if claude else 'google'}"
        return self.endpoint.at("anthropic" if claude else "gemini", url)

    def _sign_in(self, url: str, body: bytes, *, renew: bool) -> Headers:
        if renew or not self._credentials:
            self._credentials, _ = _library("google.auth").default(["https://www.googleapis.com/auth/cloud-platform"])
        headers: Headers = {}
        self._credentials.before_request(_library("google.auth.transport.requests").Request(), "POST", url, headers)
        return headers


class Azure(_Cloud):
    """Azure OpenAI, and Claude in Microsoft Foundry."""

    def endpoint_for(self, model: str) -> Endpoint:
        preset, resource = self.endpoint.preset, _variable("ANTHROPIC_FOUNDRY_RESOURCE")
        claude = preset.api == "anthropic"
        if not (url := preset.url or (claude and resource and f"https://{resource}.services.ai.azure.com/anthropic")):
            variable = "ANTHROPIC_FOUNDRY_RESOURCE" if claude else "AZURE_OPENAI_ENDPOINT"
            raise ConfigError(f"Azure needs a resource. Set {variable}, or providers.{self.endpoint.name}.base_url.")
        only_host = "/" not in url.removesuffix("/openai").partition("://")[2]
        route = "/anthropic" if claude else "/openai/v1"
        return self.endpoint.at(preset.api, url.removesuffix("/openai") + route if only_host else url)

    def _sign_in(self, url: str, body: bytes, *, renew: bool) -> Headers:
        if renew or not self._credentials:
            identity, host = _library("azure.identity"), "ai" if "/anthropic" in url else "cognitiveservices"
            scope = f"https://{host}.azure.com/.default"
            self._credentials = identity.get_bearer_token_provider(identity.DefaultAzureCredential(), scope)
        return bearer(self._credentials())


ACCOUNTS: dict[str, type[Account]] = {"bedrock": Bedrock, "vertex": Vertex, "azure": Azure}
