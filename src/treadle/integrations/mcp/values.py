"""What the rest of Treadle knows about an MCP server, without the SDK."""

from typing import Literal

from msgspec import Struct

ServerState = Literal["starting", "ready", "failed", "needs_login", "disabled"]


class McpPrompt(Struct, frozen=True):
    """A message that a server can write for the user."""

    server: str
    name: str
    description: str = ""
    arguments: tuple[str, ...] = ()
    required: tuple[str, ...] = ()


class ServerStatus(Struct, frozen=True):
    name: str
    state: ServerState
    problem: str = ""
    """Why it is not ready."""
    tools: tuple[str, ...] = ()
    prompts: tuple[McpPrompt, ...] = ()
    instructions: str = ""
    warnings: tuple[str, ...] = ()
    """One for each tool that was set aside."""

    @property
    def summary(self) -> str:
        """One sentence for a person or a model."""
        said = {
            "starting": "is still starting.",
            "ready": f"is ready, with {len(self.tools)} tool{'s' * (len(self.tools) != 1)}.",
            "failed": f"failed: {self.problem}",
            "needs_login": f"needs a sign-in. Run: treadle mcp login {self.name}",
            "disabled": "is disabled.",
        }
        return f"The MCP server `{self.name}` {said[self.state]}"
