"""Runs a hook's command, outside the sandbox."""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

from treadle.base.config.settings import HookCommand
from treadle.integrations.hooks import wire
from treadle.integrations.hooks.values import HookInput, HookResult
from treadle.integrations.project import project_settings, trusted_folder
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TreadleError
from treadle.runtime.thread import ThreadContext
from treadle.runtime.undo.checkpoints import Checkpoints
from treadle.sandbox.unconfined import Unconfined

LARGEST_OUTPUT = 16 << 20


def runs_of(
    hook: HookCommand, scope: ThreadContext, cancel: CancelToken, given: HookInput
) -> Iterator[Callable[[HookInput], HookResult]]:
    """One run, if the matcher matches. A script that expects `Edit` knows one file, so a patch runs it for each."""
    if (name := wire.matched_name(hook.matcher, given)) is not None:
        files = given.paths if given.tool == "apply_patch" and name != given.tool else ()
        for file in files or (None,):
            yield partial(_run, hook, scope, cancel, name, file)


def _run(
    hook: HookCommand, scope: ThreadContext, cancel: CancelToken, name: str, file: str | None, given: HookInput
) -> HookResult:
    agent, folder = scope.agent, scope.workspace
    if hook in project_settings(agent).hooks.get(given.event, ()):
        folder = trusted_folder(agent, folder)
    env = {**os.environ, "TREADLE_PROJECT_DIR": str(folder), "CLAUDE_PROJECT_DIR": str(folder)}
    # What a formatter does to the agent's work must be undone with it, not kept as the user's own edit.
    tidies = given.event in ("after_tool", "stop") and not scope.read_only
    with scope.feature(Checkpoints).recording("A hook") if tidies else nullcontext():
        launcher = agent.service(Unconfined, agent.cwd)
        process = launcher.spawn(hook.command, cwd=folder, env=env, stdin=True, stderr=True)
        done = process.finish(cancel, hook.timeout, input=wire.encode(given, name, file, scope), limit=LARGEST_OUTPUT)
    if done.code is None:
        raise TreadleError(f"`{hook.command}` did not finish in {hook.timeout:g} s.")
    stderr = scope.redact(done.errors.decode(errors="replace").strip())
    return wire.decode(given, scope, done.code, done.text.strip(), stderr)
