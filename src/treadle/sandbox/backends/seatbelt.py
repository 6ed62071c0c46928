"""Seatbelt, the sandbox of macOS."""

import os

from treadle.base.access import SandboxUnavailable
from treadle.sandbox.backends import Backend
from treadle.sandbox.runner.rules import READ, WRITE, Rules
from treadle.sandbox.runner_client import Runner

PROGRAM = "/usr/bin/sandbox-exec"
_BASE = """\
(version 1)
(deny default)
(allow process-exec process-fork sysctl-read pseudo-tty ipc-posix-sem ipc-posix-shm user-preference-read)
; Unless both are denied by name, a command can read the variables of the user's processes, Treadle's keys among them.
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(deny process-info*)
(allow signal process-info* (target same-sandbox))
(allow file-read*)
(allow file-write-data file-ioctl
  (literal "/dev/null" "/dev/zero" "/dev/tty" "/dev/ptmx" "/dev/dtracehelper") (subpath "/dev/fd"))
(deny file-read-data (regex #"^/dev/ttys[0-9]+$"))
(allow file-read-data file-write* file-ioctl
  (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(allow mach-lookup (global-name
  "com.apple.system.opendirectoryd.libinfo" "com.apple.system.opendirectoryd.membership"
  "com.apple.system.notification_center" "com.apple.bsd.dirhelper" "com.apple.trustd.agent" "com.apple.FSEvents"))
(allow system-socket (socket-domain AF_UNIX))
(allow network-bind network-inbound (local ip "localhost:*"))
(allow network-outbound (remote ip "localhost:*"))
"""


def profile(rules: Rules) -> tuple[str, dict[str, str]]:
    """The profile and its parameters. Paths travel as parameters, so that none can be read as part of the profile.

    The last rule that matches decides, so the deepest paths come last.
    """
    lines, parameters = [], dict[str, str]()

    def parameter(path: str) -> str:
        parameters[name := f"PATH_{len(parameters)}"] = path
        return f'(param "{name}")'

    for path, mode in rules.outermost_first():
        tree = f"(subpath {parameter(path)})"
        writing = "allow" if mode == WRITE else "deny"
        lines += [
            f"({'allow' if mode in (READ, WRITE) else 'deny'} file-read-data {tree})",
            f"({writing} file-write* file-link {tree})",
            f"({writing} network-bind (local unix-socket {tree}))",
            f"({writing} network-outbound (remote unix-socket {tree}))",
        ]
    fixed = sorted(folder for folder in rules.protected_ancestors() if rules.mode(folder) == WRITE)
    lines += (f"(deny file-write-unlink (literal {parameter(folder)}))" for folder in fixed)
    return _BASE + "\n".join(lines) + "\n", parameters


class Seatbelt(Backend):
    name = "seatbelt"

    def _start(self, rules: Rules) -> Runner:
        if not os.path.exists(PROGRAM):
            raise SandboxUnavailable("it is part of macOS")
        text, parameters = profile(rules)
        definitions = [f"-D{name}={path}" for name, path in parameters.items()]
        return Runner([PROGRAM, "-p", text, *definitions, "--"])
