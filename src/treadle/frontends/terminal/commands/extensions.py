"""Reviews, skills and MCP servers."""

from treadle import ConfigError, Mcp, Skills
from treadle.frontends.mcp_prompts import fill_prompt
from treadle.frontends.terminal.command_context import CommandContext
from treadle.frontends.terminal.input.menu import Option

STATUS_WAIT = 5


def review_changes(desk: CommandContext, target: str) -> None:
    from treadle import review

    review(desk.thread, target)


def init(desk: CommandContext, words: str) -> None:
    desk.send(f"/init {words}".strip())  # a built-in skill, which the user's own can replace


def skills(desk: CommandContext, _: str) -> None:
    options = [Option(skill.name, skill.name, skill.description) for skill in desk.thread.feature(Skills).list()]
    desk.draft(f"${desk.pick('Use which skill?', options)} ")


def mcp(desk: CommandContext, words: str) -> None:
    feature = desk.thread.feature(Mcp)
    match words.split():
        case ["login", server]:
            status = feature.login(server, desk.cancel, lambda url: desk.say(f"Sign in at this address:\n{url}"))
            desk.say(status.summary)
        case []:
            servers = feature.status(desk.cancel, wait=STATUS_WAIT)
            desk.say("" if servers else "No MCP server is set up. Add one with: treadle mcp add NAME -- COMMAND")
            for status in servers:
                desk.say("\n  ".join([status.summary, *status.warnings]))
                desk.table([(f"/{prompt.server}:{prompt.name}", prompt.description) for prompt in status.prompts])
        case _:
            raise ConfigError("Write /mcp, or /mcp login SERVER.")


def mcp_prompt(desk: CommandContext, name: str, words: str) -> None:
    desk.send(*fill_prompt(desk.thread.feature(Mcp), name, words, desk.ask, desk.cancel))
