"""Turns a call of any tool into the `Action` that rules judge."""

import os

import msgspec

from treadle.base.shell.parser import parse, path_of
from treadle.kernel.tool import Call
from treadle.policy.action import Action, Need
from treadle.runtime.thread import ThreadContext
from treadle.runtime.toolbox import BUILT_IN
from treadle.tools.commands.jobs import Jobs


def describe(call: Call, scope: ThreadContext) -> Action:
    name, traits, arguments = call.tool.name, call.tool.traits, call.arguments
    replaced = name in scope.toolbox.own  # by a program's own tool of that name
    if name == "shell" and not replaced:
        line = arguments["command"]
        return Action(name, line, path_of(arguments["workdir"], scope.cwd), traits, parse(line))
    if name == "job" and not replaced and arguments["action"] == "write" and arguments["id"] is not None:
        job, text = scope.feature(Jobs).get(arguments["id"]), arguments["text"]
        # A job that is not understood may be a shell, and what is typed into one is a command line like any other.
        script = None if parse(job.command).understood else parse(text.replace("\r", "\n"))
        return Action(name, text, scope.cwd, traits, script, needs=(Need("unsandboxed"),) * job.access.unsandboxed)
    # A tool that Treadle knows nothing of is shown with all of its arguments.
    unknown = arguments and (traits.needs_approval or name not in BUILT_IN)
    subject = msgspec.json.encode(arguments, enc_hook=str).decode() if unknown else call.title
    paths = tuple(scope.cwd / os.path.expanduser(path.replace("\0", "")) for path in call.paths)
    return Action(name, subject, scope.cwd, traits, paths=paths)
