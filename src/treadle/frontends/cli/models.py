"""`treadle models`: what can be used from here."""

import argparse

import msgspec

from treadle import ModelCard, NoModel
from treadle.frontends.cli import options as shared
from treadle.frontends.cli.columns import print_columns


def parser() -> argparse.ArgumentParser:
    made = shared.parser(
        "models", "List configured models, those of running local servers, and those you have keys for."
    )
    made.add_argument("word", nargs="?", default="", help="list only the models whose name holds this")
    made.add_argument("--json", action="store_true", help="print each model as a line of JSON")
    return made


def main(argv: list[str]) -> int:
    options = parser().parse_args(argv)
    with shared.open_agent(options, "exec") as agent:
        names = agent.models.usable(every=True)
        cards = [agent.models.describe(name) for name in names if options.word.lower() in name.lower()]
    if options.json:
        for card in cards:
            print(msgspec.json.encode(card).decode())
    elif cards:
        print_columns([("MODEL", "WINDOW", "$/M IN", "$/M OUT", "IMAGES", "REASONS"), *map(_row, cards)])
    else:
        print(f"No usable model's name holds `{options.word}`." if names else NoModel([]))
    return 0


def _row(card: ModelCard) -> tuple[str, ...]:
    prices = ("?" if usd is None else f"{usd:g}" for usd in (card.input_price, card.output_price))
    abilities = ({True: "yes", False: "no", None: "?"}[able] for able in (card.images, card.reasoning))
    return card.id, f"{card.window:,}", *prices, *abilities
