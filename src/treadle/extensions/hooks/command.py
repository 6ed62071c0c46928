"""Runs a hook's command, outside the sandbox."""

import os

from treadle.config.settings import HookCommand
from treadle.extensions.hooks import wire
from treadle.extensions.hooks.values import HookInput, HookResult
from treadle.extensions.project import ProjectSettings
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TreadleError
from treadle.sandbox.unconfined import Unconfined
from treadle.scope import Scope

LARGEST_OUTPUT = 16 << 20


def run_command(hook: HookCommand, scope: Scope, cancel: CancelToken, given: HookInput) -> HookResult | None:
    if (name := wire.matched_name(hook.matcher, given)) is None:
        return None
    agent, folder = scope.agent, scope.root.workspace
    if hook in (project := agent.service(ProjectSettings)).settings.hooks.get(given.event, ()):
        project.check_trust()
        folder = agent.workspace  # its scripts must be the ones that were trusted, not those in a copy
    env = {**os.environ, "TREADLE_PROJECT_DIR": str(folder), "CLAUDE_PROJECT_DIR": str(folder)}
    process = agent.service(Unconfined).spawn(hook.command, cwd=folder, env=env, stdin=True, stderr=True)
    done = process.finish(cancel, hook.timeout, input=wire.encode(given, name, scope), limit=LARGEST_OUTPUT)
    if done.code is None:
        raise TreadleError(f"`{hook.command}` did not finish in {hook.timeout:g} s.")
    return wire.decode(given, scope, done.code, done.text.strip(), done.errors.decode(errors="replace").strip())
