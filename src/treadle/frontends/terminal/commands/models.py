"""Choosing a model, on the first run or later."""

from collections.abc import Sequence

from treadle import ConfigError, NoModel
from treadle.base.config.folders import write_private
from treadle.frontends.terminal.command_context import CommandContext
from treadle.frontends.terminal.input.menu import Option

ADD_KEY, BY_NAME = "add a key", "by name"


def model(desk: CommandContext, name: str) -> None:
    _use(desk, name or desk.pick("Switch to which model?", _options(desk, desk.agent.models.usable(every=True))))


def login(desk: CommandContext, provider: str) -> str:
    models = desk.agent.models
    if not provider:
        hosted = (name for name in models.providers() if _needs_key(desk, name))
        provider = desk.pick("A key for which provider?", [Option(name, name) for name in hosted])
    provider = models.endpoint(provider).name
    models.login(provider, desk.ask(f"Paste your key for {provider}", secret=True))
    desk.say(f"Stored the key for {provider}, where only you can read it.")
    return provider


def ensure_model(desk: CommandContext) -> None:
    """Ask, unless a model is set or exactly one can be used."""
    try:
        desk.agent.models.resolve(desk.thread.model.id)
    except NoModel as missing:
        found = "Several models can be used." if missing.choices else "No key and no local model server were found."
        desk.say(found)
        _use(desk, desk.prompt("Which model should Treadle use?", _options(desk, missing.choices)))


def _needs_key(desk: CommandContext, provider: str) -> bool:
    try:
        return desk.agent.models.endpoint(provider).needs_key
    except ConfigError:  # it runs inside Treadle, and has no endpoint
        return False


def _options(desk: CommandContext, names: Sequence[str]) -> list[Option[str]]:
    options = []
    for card in map(desk.agent.models.describe, names):
        price = f" · ${card.input_price:g} in, ${card.output_price:g} out per million" if card.input_price else ""
        options.append(Option(card.id, card.id, f"{card.window // 1000:,}k window{price}"))
    return [
        *options,
        Option(ADD_KEY, "Add a provider's key", "Anthropic, OpenAI, Google and others"),
        Option(BY_NAME, "Name a model", "ollama/qwen3, or local to download a small one"),
    ]


def _use(desk: CommandContext, choice: str) -> None:
    if choice == ADD_KEY:
        choice = login(desk, "")
    elif choice == BY_NAME and not (choice := desk.ask("Which model? Write it as PROVIDER/MODEL")):
        raise ConfigError("No model was named.")
    name = desk.agent.models.resolve(choice).id
    desk.thread.configure(model=name)
    desk.say(f"The model is now {name}.")
    if not desk.agent.settings.model:
        _remember(desk, name)


def _remember(desk: CommandContext, name: str) -> None:
    """The first choice becomes the default. A key at the very top is valid TOML whatever follows it."""
    import json

    import tomli

    file = (desk.agent.folders.config / "config.toml").resolve()
    text = file.read_bytes().decode("utf-8-sig") if file.exists() else ""
    if "model" not in tomli.loads(text):
        write_private(file, f"model = {json.dumps(name, ensure_ascii=False)}\n{text}".encode())
        desk.say(f"It is saved as your default in {file}.")
