"""Reviews, skills and MCP servers."""

from treadle import ConfigError, Image, Mcp, McpPrompt, Skills, Text
from treadle.frontends.terminal.desk import Desk
from treadle.frontends.terminal.writing.menu import Option

STATUS_WAIT, PROMPT_WAIT = 5, 60


def review_changes(desk: Desk, target: str) -> None:
    from treadle import review

    review(desk.thread, target)


def init(desk: Desk, words: str) -> None:
    desk.send(f"/init {words}".strip())  # a built-in skill, which the user's own can replace


def skills(desk: Desk, _: str) -> None:
    options = [Option(skill.name, skill.name, skill.description) for skill in desk.thread.feature(Skills).list()]
    desk.draft(f"${desk.pick('Use which skill?', options)} ")


def mcp(desk: Desk, words: str) -> None:
    feature = desk.thread.feature(Mcp)
    match words.split():
        case ["login", server]:
            desk.say(feature.login(server).summary)
        case []:
            servers = feature.status(desk.cancel, wait=STATUS_WAIT)
            desk.say("" if servers else "No MCP server is set up. Add one with: treadle mcp add NAME -- COMMAND")
            for status in servers:
                desk.say("\n  ".join([status.summary, *status.warnings]))
                desk.table([(f"/{prompt.server}:{prompt.name}", prompt.description) for prompt in status.prompts])
        case _:
            raise ConfigError("Write /mcp, or /mcp login SERVER.")


def mcp_prompt(desk: Desk, name: str, words: str) -> None:
    """The words fill the prompt's arguments in order, and the user is asked for required ones that are left."""
    feature = desk.thread.feature(Mcp)

    def find(wait: float) -> McpPrompt | None:
        prompts = (prompt for status in feature.status(desk.cancel, wait=wait) for prompt in status.prompts)
        return next((prompt for prompt in prompts if f"{prompt.server}:{prompt.name}" == name), None)

    if not (prompt := find(0) or find(PROMPT_WAIT)):
        raise ConfigError(f"There is no prompt /{name}. /mcp lists them.")
    values = words.split(maxsplit=max(len(prompt.arguments) - 1, 0))
    arguments = dict(zip(prompt.arguments, values, strict=False))
    arguments |= {needed: desk.ask(f"{name} needs: {needed}") for needed in prompt.required if needed not in arguments}
    items = feature.prompt(prompt.server, prompt.name, arguments, desk.cancel)
    text = "\n\n".join(item.text for item in items if isinstance(item, Text))
    desk.send(text, [item for item in items if isinstance(item, Image)])
