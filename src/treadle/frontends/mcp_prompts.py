"""An MCP server's prompt as a command: `/SERVER:NAME WORDS`."""

from collections.abc import Callable

from treadle import CancelToken, ConfigError, Image, Mcp, McpPrompt, Text

PROMPT_WAIT = 60


def fill_prompt(
    mcp: Mcp, name: str, words: str, ask: Callable[[str], str], cancel: CancelToken
) -> tuple[str, list[Image]]:
    """The words fill the prompt's arguments in order, and the user is asked for required ones that are left."""

    def find(wait: float) -> McpPrompt | None:
        prompts = (prompt for status in mcp.status(cancel, wait=wait) for prompt in status.prompts)
        return next((prompt for prompt in prompts if f"{prompt.server}:{prompt.name}" == name), None)

    if not (prompt := find(0) or find(PROMPT_WAIT)):
        raise ConfigError(f"There is no prompt /{name}. `treadle mcp list` shows the servers.")
    values = words.split(maxsplit=max(len(prompt.arguments) - 1, 0))
    arguments = dict(zip(prompt.arguments, values, strict=False))
    arguments |= {needed: ask(f"{name} needs: {needed}") for needed in prompt.required if needed not in arguments}
    items = mcp.prompt(prompt.server, prompt.name, arguments, cancel)
    text = "\n\n".join(item.text for item in items if isinstance(item, Text))
    return text, [item for item in items if isinstance(item, Image)]
