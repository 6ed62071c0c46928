"""`treadle models` lists what can be used from here, and `treadle login` stores a key so that more can."""

import argparse
import getpass
import os
import sys
import webbrowser

from treadle import Agent, CancelToken, ConfigError
from treadle.automation import ModelCheck
from treadle.base.version import __version__
from treadle.features import ModelCard, NoModel
from treadle.frontends.cli import shared
from treadle.frontends.cli.options import flag, option
from treadle.frontends.phrases import as_columns

HEADINGS = ("MODEL", "WINDOW", "$/M IN", "$/M OUT", "IMAGES", "REASONS")
MAX_KEY_BYTES = 1 << 16


@option("word", nargs="?", default="", help="list only the models whose name holds this")
@flag("--json", help="print each model as a line of JSON")
@flag("--check", help="try the model, or the one named, for a few cents")
def models_command(options: argparse.Namespace) -> int:
    """List configured models, those of local servers, and those you have keys for."""
    with shared.open_agent(options, "exec") as agent:
        if options.check:
            return _check(agent, options)
        names = agent.models.usable(every=True)
        cards = [agent.models.describe(name) for name in names if options.word.lower() in name.lower()]
    if options.json:
        for card in cards:
            shared.print_json(card)
    elif cards:
        shared.say(as_columns([HEADINGS, *map(_row, cards)]))
    else:
        print(f"No usable model's name holds `{options.word}`." if names else NoModel([]))
    return 0


def _check(agent: Agent, options: argparse.Namespace) -> int:
    """Print a report for a bug ticket. It holds no key and nothing of the user's project."""
    model = agent.models.resolve(options.word or agent.settings.model)
    card, check = agent.models.describe(model.id), ModelCheck(model, agent.settings.effort)
    python, protocol = sys.version.split()[0], model.protocol or "none"
    about = f"treadle {__version__}, Python {python}, {sys.platform}, protocol {protocol}"
    findings, used = list(check.run()), check.usage
    if options.json:
        shared.print_json({"about": about, "model": card, "checks": [f._asdict() for f in findings], "usage": used})
    else:
        cost = "an unknown cost" if used.cost is None else f"${used.cost:.4f}"
        total = f"{used.input_tokens:,} tokens in, {used.output_tokens:,} out, {cost}"
        shared.say("\n\n".join([about, as_columns([HEADINGS, _row(card)]), as_columns(findings), total]))
    return int(any(finding.outcome == "FAILED" for finding in findings))


def _row(card: ModelCard) -> tuple[str, ...]:
    prices = ("?" if usd is None else f"{usd:g}" for usd in (card.input_price, card.output_price))
    abilities = ({True: "yes", False: "no", None: "?"}[able] for able in (card.images, card.reasoning))
    return card.id, f"{card.window:,}", *prices, *abilities


@option("provider", nargs="?", help="such as anthropic, openai, google, or one from config.toml")
@flag("--remove", help="delete the stored key")
def login_command(options: argparse.Namespace) -> None:
    """Store a provider's key, which is typed unseen or piped in, or sign in to `chatgpt`."""
    with shared.open_agent(options, "exec") as agent:
        models = agent.models
        name = options.provider or _ask_provider(models.providers())
        if options.remove:
            models.logout(name)
            print(f"Removed the key for {name}.")
            return
        if account := models.browser_account(name):
            shared.say(f"Signed in as {account.log_in(_open, CancelToken())}. Use it with --model {name}.")
            return
        endpoint = models.endpoint(name)
        models.login(name, _ask_key(endpoint.name))
        print(f"Stored the key for {endpoint.name} in {models.keys.file}.")
        if variable := next(filter(os.environ.get, (endpoint.preset.token, *endpoint.preset.keys)), None):
            print(f"{variable} is set, and is used instead until you unset it.")


def _open(url: str) -> None:
    print(f"Continue with ChatGPT, in a browser on this machine:\n{url}", flush=True)
    webbrowser.open(url)


def _ask_provider(names: list[str]) -> str:
    if not sys.stdin.isatty():
        raise ConfigError(f"Name the provider, as in `treadle login anthropic`. Choose from: {', '.join(names)}.")
    print(f"Providers: {', '.join(names)}\nWhich one? ", end="", flush=True)
    return sys.stdin.readline().strip()


def _ask_key(provider: str) -> str:
    if not sys.stdin.isatty():
        return sys.stdin.buffer.read(MAX_KEY_BYTES).decode("utf-8-sig", "replace")
    try:
        return getpass.getpass(f"Key for {provider}: ")
    except EOFError:
        return ""
