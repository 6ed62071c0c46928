"""`treadle login`: store a provider's key."""

import argparse
import getpass
import os
import sys

from treadle import ConfigError
from treadle.frontends.cli import options as shared

LONGEST_INPUT = 1 << 16


def parser() -> argparse.ArgumentParser:
    made = shared.parser("login", "Store a provider's key, which is typed unseen or piped in. Only you can read it.")
    made.add_argument("provider", nargs="?", help="such as anthropic, openai, google, or one from config.toml")
    made.add_argument("--remove", action="store_true", help="delete the stored key")
    return made


def main(argv: list[str]) -> int:
    options = parser().parse_args(argv)
    with shared.open_agent(options, "exec") as agent:
        models = agent.models
        name = options.provider or _ask_provider(models.providers())
        if options.remove:
            models.logout(name)
            print(f"Removed the key for {name}.")
            return 0
        endpoint = models.endpoint(name)
        models.login(name, _ask_key(endpoint.name))
        print(f"Stored the key for {endpoint.name} in {models.keys.file}.")
        if variable := next(filter(os.environ.get, endpoint.preset.keys), None):
            print(f"{variable} is set, and is used instead until you unset it.")
    return 0


def _ask_provider(names: list[str]) -> str:
    if not sys.stdin.isatty():
        raise ConfigError(f"Name the provider, as in `treadle login anthropic`. Choose from: {', '.join(names)}.")
    print(f"Providers: {', '.join(names)}\nWhich one? ", end="", flush=True)
    return sys.stdin.readline().strip()


def _ask_key(provider: str) -> str:
    if not sys.stdin.isatty():
        return sys.stdin.buffer.read(LONGEST_INPUT).decode("utf-8-sig", "replace")
    try:
        return getpass.getpass(f"Key for {provider}: ")
    except EOFError:
        return ""
