"""`treadle trust`: let a project's own settings take effect."""

import argparse
from pathlib import Path

from treadle import ConfigError
from treadle.base.config.folders import Folders, workspace_of
from treadle.base.display import plain_text
from treadle.features import distrust, is_trusted, needs_trust, trust
from treadle.frontends.cli import options as shared


def parser() -> argparse.ArgumentParser:
    made = shared.parser("trust", "Let this project's settings, hooks and MCP servers take effect, as they are now.")
    add = made.add_mutually_exclusive_group().add_argument
    add("--check", action="store_true", help="only list the files; exit with 1 if they are not trusted")
    add("--revoke", action="store_true", help="withdraw your trust")
    return made


def main(argv: list[str]) -> int:
    options = parser().parse_args(argv)
    if not (cwd := Path(options.cwd)).is_dir():
        raise ConfigError(f"{cwd} is not a folder.")
    folders, workspace = Folders.find(), workspace_of(cwd)
    if options.revoke:
        distrust(folders, workspace)
    if not (files := needs_trust(workspace)):
        print(plain_text(f"{workspace} has no settings of its own, so there is nothing to trust."))
        return 0
    if not (options.check or options.revoke):
        trust(folders, workspace)
    trusted = is_trusted(folders, workspace)
    heading = "Trusted, until one of these changes" if trusted else "Not trusted"
    print(plain_text("\n  ".join([f"{heading}:", *map(str, files)])))
    return 1 if options.check and not trusted else 0
