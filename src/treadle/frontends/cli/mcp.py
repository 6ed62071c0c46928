"""`treadle mcp`: add, list and remove MCP servers, and sign in to them."""

import argparse
import os
import shlex
from pathlib import Path

from treadle import Agent, ConfigError, Mcp, Thread
from treadle.automation import add_mcp_server, remove_mcp_server
from treadle.base.config.settings import McpServer
from treadle.events import Warned
from treadle.features import is_trusted, needs_trust, trust
from treadle.frontends.cli import shared
from treadle.frontends.cli.options import Options, Parser


@Options
def actions(parser: Parser) -> None:
    parser.set_defaults(action="list", json=False, wait=30.0, project=False)
    command = parser.add_subparsers(dest="action", metavar="ACTION").add_parser
    listing = command("list", help="start each server, and show its status (the default)")
    listing.add_argument("--json", action="store_true", help="print the status as JSON")
    listing.add_argument("--wait", type=float, default=30.0, metavar="SECONDS", help="how long a server may take")
    adding = command("add", help="add a server", usage="%(prog)s NAME [OPTIONS] (URL | -- COMMAND [ARGUMENT ...])")
    removing = command("remove", help="remove a server")
    signing = command("login", help="sign in to a server, in your browser"), command("logout", help="forget its tokens")
    for each in (adding, removing, *signing):
        each.add_argument("name", metavar="NAME")
    for each in (listing, adding, removing, *signing):
        each.add_argument("--cwd", default=argparse.SUPPRESS, metavar="DIR", help="work in this folder")
    for each in (adding, removing):
        each.add_argument("--project", action="store_true", help="use this project's .treadle/config.toml")
        each.add_argument("--scope", "-s", choices=("user", "project"), help=argparse.SUPPRESS)  # as in Claude Code
    adding.add_argument("--env", "-e", action="append", default=[], metavar="NAME=VALUE", help="for a command")
    adding.add_argument("--header", "-H", action="append", default=[], metavar="'NAME: VALUE'", help="for a URL")
    adding.add_argument("--url", help=argparse.SUPPRESS)  # as servers' own instructions spell it for Codex
    adding.add_argument("--transport", "-t", choices=("stdio", "http", "sse"), help="needed only for sse")


@actions
def mcp_command(options: argparse.Namespace) -> int:
    """Add, list or remove MCP servers."""
    if options.action == "add" and options.unknown[1:]:  # an option among them could be the command's, or this one's
        raise ConfigError("Put -- before a command that has arguments, as in: treadle mcp add docs -- npx -y docs")
    words = options.unknown + options.passed
    if words and (options.action != "add" or words[0].startswith("-")):
        raise ConfigError(f"`{words[0]}` is not understood here. See: treadle mcp --help")
    with Agent(options.cwd, personal=True, face="mcp") as agent:
        if options.action in ("add", "remove"):
            return _edit(agent, options, words)
        thread = agent.thread(ephemeral=True)
        with thread.events() as at_start:
            mcp = thread.feature(Mcp)
        for event in at_start:
            if isinstance(event, Warned):
                shared.note(f"warning: {event.message}")
        if options.action == "login":
            status = mcp.login(options.name, show=lambda address: shared.note(f"Sign in at: {address}"))
            shared.say(status.summary)
            return int(status.state != "ready")
        if options.action == "logout":
            mcp.logout(options.name)
            shared.say(f"Signed out of `{options.name}`.")
            return 0
        return _list(agent, thread, options)


def _list(agent: Agent, thread: Thread, options: argparse.Namespace) -> int:
    if needs_trust(agent.workspace) and not is_trusted(agent.folders, agent.workspace):
        shared.note("This project's own servers are left out until you run: treadle trust")
    mcp = thread.feature(Mcp)
    for warning in mcp.thread.project.setup.warnings():
        shared.note(f"warning: {thread.redact(warning)}")
    statuses = mcp.status(wait=options.wait)
    if options.json:
        shared.print_json(statuses)
    elif not statuses and mcp.written():
        print("None of the MCP servers may be used.")
    elif not statuses:
        print("There are no MCP servers. Add one with: treadle mcp add NAME -- COMMAND")
    else:
        for status in statuses:
            server = mcp.configured[status.name]
            place = thread.redact(server.url or shlex.join([server.command or "", *server.args]))
            shared.say("\n  ".join((status.summary, place.partition("?")[0], *status.warnings)))
    return int(any(status.state not in ("ready", "disabled") for status in statuses))


def _edit(agent: Agent, options: argparse.Namespace, words: list[str]) -> int:
    workspace, name = agent.workspace, options.name
    options.project |= options.scope == "project"
    file = workspace / ".treadle/config.toml" if options.project else agent.folders.config / "config.toml"
    # The user's own edit should not cost them their trust, nor extend it to what they have not seen.
    keep_trust = options.project and (not needs_trust(workspace) or is_trusted(agent.folders, workspace))
    if options.action == "add":
        add_mcp_server(file, name, server := _server(options, words, agent.cwd))
        refusal = agent.thread(ephemeral=True).feature(Mcp).refusal(name, server)
        shared.say(f"Added `{name}` to {file}. {refusal or '`treadle mcp list` tries it.'}")
    else:
        remove_mcp_server(file, name)
        shared.say(f"Removed `{name}` from {file}.")
    if keep_trust:
        trust(agent.folders, workspace)
    return 0


def _server(options: argparse.Namespace, words: list[str], cwd: Path) -> McpServer:
    if not (words := [options.url, *words] if options.url else words):
        raise ConfigError("Give a URL, or -- and a command, as in: treadle mcp add docs -- npx -y docs-server")
    env, headers = _pairs(options.env, "="), _pairs(options.header, ":")
    if words[0].lower().startswith(("http://", "https://")):
        if env or words[1:]:
            raise ConfigError("A server with a URL takes no arguments and no --env. Use --header.")
        return McpServer(url=words[0], headers=headers, transport=options.transport)
    if headers:
        raise ConfigError("A server with a command takes no --header. Use --env.")
    if not options.project:  # it starts in every project, where a relative path would name someone else's program
        words = [str(cwd / word) if {"/", "."} & set(word) and os.path.isfile(cwd / word) else word for word in words]
    return McpServer(words[0], tuple(words[1:]), env)


def _pairs(entries: list[str], separator: str) -> dict[str, str]:
    if wrong := [entry for entry in entries if separator not in entry]:
        raise ConfigError(f"`{wrong[0]}` must look like NAME{separator}VALUE.")
    return {name.strip(): value.strip() for name, _, value in (entry.partition(separator) for entry in entries)}
