"""`treadle trust` lets a project's own settings take effect, and `treadle doctor` tests what the sandbox enforces."""

import argparse
from pathlib import Path

from treadle import Agent, ConfigError
from treadle.automation import examine_sandbox, examine_setup
from treadle.base.config.folders import Folders, windows_drive_warning, workspace_of
from treadle.features import distrust, is_trusted, needs_trust, trust
from treadle.frontends.cli import shared
from treadle.frontends.cli.options import flag, one_of


@one_of(
    flag("--check", help="only list the files; exit with 1 if they are not trusted"),
    flag("--revoke", help="withdraw your trust"),
)
def trust_command(options: argparse.Namespace) -> int:
    """Let this project's settings, hooks and MCP servers take effect, as they are now."""
    if not (cwd := Path(options.cwd)).is_dir():
        raise ConfigError(f"{cwd} is not a folder.")
    folders, workspace = Folders.find(), workspace_of(cwd)
    if options.revoke:
        distrust(folders, workspace)
    if not (files := needs_trust(workspace)):
        shared.say(f"{workspace} has no settings of its own, so there is nothing to trust.")
        return 0
    if not (options.check or options.revoke):
        trust(folders, workspace)
    trusted = is_trusted(folders, workspace)
    heading = "Trusted, until one of these changes" if trusted else "Not trusted"
    shared.say("\n  ".join([f"{heading}:", *map(str, files)]))
    return 1 if options.check and not trusted else 0


def doctor_command(options: argparse.Namespace) -> int:
    """List what is used of other agents' files, and test the sandbox. The exit code is 0 only if all of it holds."""
    with Agent(options.cwd, personal=True, face="doctor") as agent:
        settings, workspace, setup = agent.settings, agent.workspace, examine_setup(agent)
    shared.say(f"Workspace: {workspace}\nMode: {settings.sandbox}")
    for (file, reason), whats in setup.items():
        shared.say(f"\n{file}\n  {f'Not used, because {reason}' if reason else 'Used'}:\n    {', '.join(whats)}")
    chosen = None
    for found in examine_sandbox(settings.sandbox_backend):
        in_use = not found.failure and not chosen
        chosen = found if in_use else chosen
        state = f"does not work here: {found.failure}" if found.failure else "in use" if in_use else "the fallback"
        shared.say(f"\n{found.backend}: {'works' if in_use and settings.sandbox == 'off' else state}")
        for promise, held in found.checks:
            print(f"  {'yes' if held else 'NO ':3}  {promise}")
        if found.failure or in_use:
            for note in found.notes:
                print(f"  {note}")
    if warning := windows_drive_warning(workspace):
        shared.say(f"\n{warning}")
    if settings.sandbox == "off":
        print('\nThe sandbox is off, so none of this is enforced. Remove sandbox = "off" from your settings.')
    elif not chosen:
        print("\nNo sandbox works here. Commands run only if you approve that, or with --sandbox off.")
    return 0 if chosen and settings.sandbox != "off" and all(held for _, held in chosen.checks) else 1
