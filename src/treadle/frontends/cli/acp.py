"""`treadle acp`: serve an editor on stdin and stdout."""

import argparse
from functools import partial

import treadle
from treadle.frontends.cli import options as shared


def parser() -> argparse.ArgumentParser:
    made = shared.parser("acp", "Serve an editor over the Agent Client Protocol, on stdin and stdout.")
    shared.add_settings(made)
    made.add_argument("--login", action="store_true", help="store a provider's key and exit; editors pass this")
    return made


def main(argv: list[str]) -> int:
    from treadle.frontends.acp.stdio import serve
    from treadle.frontends.cli import login

    options = parser().parse_args(argv)
    if options.login:
        return login.main(["--cwd", options.cwd])
    settings = shared.given_settings(options)
    serve(partial(treadle.Agent, interactive=True, personal=True, face="acp", **settings), options.cwd)
    return 0
