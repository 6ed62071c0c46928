"""Choosing a model, on the first run or later."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import tomli

from treadle import ConfigError
from treadle.base.config.folders import write_private
from treadle.features import NoModel
from treadle.frontends.commands import Option

if TYPE_CHECKING:
    from treadle.frontends.terminal.command_context import TerminalContext

ADD_KEY, BY_NAME = "add a key", "by name"


def model(context: TerminalContext, name: str) -> None:
    models = context.agent.models
    _use(context, name or context.pick("Switch to which model?", _options(context, models.usable(every=True))))


def login(context: TerminalContext, provider: str) -> str:
    models = context.agent.models
    if not provider:
        hosted = (name for name in models.providers() if _needs_key(context, name))
        provider = context.pick("A key for which provider?", [Option(name, name) for name in hosted])
    provider = models.endpoint(provider).name
    if account := models.browser_account(provider):
        email = account.log_in(
            lambda url: context.say(f"Continue with ChatGPT at this address:\n{url}"), context.cancel
        )
        context.say(f"Signed in as {email}.")
        return provider
    models.login(provider, context.ask(f"Paste your key for {provider}", secret=True))
    context.say(f"Stored the key for {provider}, where only you can read it.")
    return provider


def choose_first(context: TerminalContext) -> None:
    try:
        return context.thread.check()
    except NoModel as missing:
        problem = missing
    context.say("Several models can be used." if problem.choices else "No key and no local model server were found.")
    return _use(context, context.prompt("Which model should Treadle use?", _options(context, problem.choices)))


def _needs_key(context: TerminalContext, provider: str) -> bool:
    try:
        return context.agent.models.endpoint(provider).needs_key
    except ConfigError:  # it runs inside Treadle, and has no endpoint
        return False


def _options(context: TerminalContext, names: Sequence[str]) -> list[Option[str]]:
    options = []
    for card in map(context.agent.models.describe, names):
        price = f" · ${card.input_price:g} in, ${card.output_price:g} out per million" if card.input_price else ""
        options.append(Option(card.id, card.id, f"{card.window // 1000:,}k window{price}"))
    return [
        *options,
        Option(ADD_KEY, "Add a provider's key", "Anthropic, OpenAI, Google and others"),
        Option(BY_NAME, "Name a model", "ollama/qwen3, or local to download a small one"),
    ]


def _use(context: TerminalContext, choice: str) -> None:
    if choice == ADD_KEY:
        choice = login(context, "")
    elif choice == BY_NAME and not (choice := context.ask("Which model? Write it as PROVIDER/MODEL")):
        raise ConfigError("No model was named.")
    name = context.agent.models.resolve(choice).id
    context.thread.configure(model=name)
    context.say(f"The model is now {name}.")
    if not context.agent.settings.model:
        _remember(context, name)


def _remember(context: TerminalContext, name: str) -> None:
    """Save the first choice as the default. A key at the very top is valid TOML whatever follows it."""
    file = (context.agent.folders.config / "config.toml").resolve()
    text = file.read_bytes().decode("utf-8-sig") if file.exists() else ""
    if "model" not in tomli.loads(text):
        write_private(file, f"model = {json.dumps(name, ensure_ascii=False)}\n{text}".encode())
        context.say(f"It is saved as your default in {file}.")
