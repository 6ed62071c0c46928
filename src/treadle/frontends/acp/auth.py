"""How a user without a model gets one. Keys are typed into a terminal, and never pass through the editor."""

import sys

from treadle import Agent, ConfigError
from treadle.base.jsonrpc import RpcError
from treadle.frontends.acp.dispatch import AUTH_REQUIRED
from treadle.frontends.acp.inbound import Capabilities
from treadle.frontends.acp.outbound import AuthMethod

LOGIN = "login", "Store a provider's key", "Anthropic, OpenAI, Google and others. It is typed in a terminal."
FOUND = AuthMethod(
    "found",
    "Use a key or a local model that is set up",
    "Run `treadle login` in a terminal, or start Ollama, LM Studio, llama.cpp or vLLM. Then choose this.",
)


def auth_methods(offers: Capabilities) -> list[AuthMethod]:
    if offers.auth and offers.auth.terminal:
        return [AuthMethod(*LOGIN, "terminal", ["--login"]), FOUND]
    if (offers.meta or {}).get("terminal-auth"):  # the older form, in which the agent names the whole command
        command = {"command": sys.executable, "args": ["-P", "-m", "treadle", "login"], "label": "Treadle login"}
        return [AuthMethod(*LOGIN, meta={"terminal-auth": command}), FOUND]
    return [FOUND]


def no_model(agent: Agent) -> RpcError:
    try:
        agent.models.resolve(agent.settings.model)
    except ConfigError as cause:
        return RpcError(AUTH_REQUIRED, str(cause))
    return RpcError(AUTH_REQUIRED, "No model can be used. Run `treadle login`.")
