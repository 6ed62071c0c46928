"""Runs a hook's command, outside the sandbox."""

import os
from collections.abc import Callable, Iterator
from functools import partial

from treadle.base.config.settings import HookCommand
from treadle.integrations.hooks.wire import decode, encode, matched_name
from treadle.integrations.hooks.values import HookInput, HookResult
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TreadleError
from treadle.policy.trust import trusted_folder
from treadle.runtime.thread import ThreadContext
from treadle.sandbox.unconfined import Unconfined

MAX_OUTPUT_BYTES = 16 << 20


def runs_of(
    hook: HookCommand, thread: ThreadContext, cancel: CancelToken, given: HookInput
) -> Iterator[Callable[[HookInput], HookResult]]:
    """One run, if the matcher matches. A script that expects `Edit` knows one file, so a patch runs it for each."""
    if (name := matched_name(hook.matcher, given)) is not None:
        files = given.paths if name != given.tool and "path" not in given.arguments else ()
        for file in files or (None,):
            yield partial(_run, hook, thread, cancel, name, file)


def _run(
    hook: HookCommand, thread: ThreadContext, cancel: CancelToken, name: str, file: str | None, given: HookInput
) -> HookResult:
    agent, folder = thread.agent, thread.workspace
    if hook in thread.project.settings.hooks.get(given.event, ()):
        folder = trusted_folder(thread.folders, thread.project.workspace, folder)
    env = {**os.environ, "TREADLE_PROJECT_DIR": str(folder), "CLAUDE_PROJECT_DIR": str(folder)}
    process = agent.service(Unconfined, agent.cwd).spawn(hook.command, cwd=folder, env=env, stdin=True, stderr=True)
    done = process.finish(cancel, hook.timeout, input=encode(given, name, file, thread), limit=MAX_OUTPUT_BYTES)
    if done.code is None:
        raise TreadleError(f"`{hook.command}` did not finish in {hook.timeout:g} s.")
    stderr = done.errors.decode(errors="replace").strip()
    return decode(given, thread, done.code, done.text.strip(), stderr)
