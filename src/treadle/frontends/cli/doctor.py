"""`treadle doctor`: test what the sandbox really enforces."""

import argparse

from treadle import Agent
from treadle.automation import examine_sandbox
from treadle.base.config.folders import windows_drive_warning
from treadle.base.display import plain_text
from treadle.frontends.cli import options


def parser() -> argparse.ArgumentParser:
    return options.parser("doctor", "Test what the sandbox really enforces, against canaries in a scratch folder.")


def main(argv: list[str]) -> int:
    """Print each backend's checks. The code is 0 only if commands will run confined, and every check holds."""
    with Agent(parser().parse_args(argv).cwd, personal=True, face="doctor") as agent:
        settings, workspace = agent.settings, agent.workspace
    print(plain_text(f"Workspace: {workspace}\nMode: {settings.sandbox}"))
    chosen = None
    for found in examine_sandbox(settings.sandbox_backend):
        in_use = not found.failure and not chosen
        chosen = found if in_use else chosen
        state = f"does not work here: {found.failure}" if found.failure else "in use" if in_use else "the fallback"
        print(plain_text(f"\n{found.backend}: {'works' if in_use and settings.sandbox == 'off' else state}"))
        for promise, held in found.checks:
            print(f"  {'yes' if held else 'NO ':3}  {promise}")
        if found.failure or in_use:
            for note in found.notes:
                print(f"  {note}")
    if warning := windows_drive_warning(workspace):
        print(plain_text(f"\n{warning}"))
    if settings.sandbox == "off":
        print('\nThe sandbox is off, so none of this is enforced. Remove sandbox = "off" from your settings.')
    elif not chosen:
        print("\nNo sandbox works here. Commands run only if you approve that, or with --sandbox off.")
    return 0 if chosen and settings.sandbox != "off" and all(held for _, held in chosen.checks) else 1
