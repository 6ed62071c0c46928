"""Seatbelt, the sandbox of macOS."""

import os
import re
import shlex

from treadle.base.access import SandboxUnavailable
from treadle.base.secret_files import is_git_config
from treadle.sandbox.backends import Backend
from treadle.sandbox.runner.rules import READ, STAND_IN, WRITE, Rules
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
  "com.apple.system.notification_center" "com.apple.bsd.dirhelper" "com.apple.FSEvents" "com.apple.logd"
  "com.apple.system.logger" "com.apple.PowerManagement.control" "com.apple.SystemConfiguration.configd"))
; Checking a certificate takes the keychain's services. The user's own keychains are files, and those are hidden.
(allow mach-lookup (global-name "com.apple.trustd.agent" "com.apple.SecurityServer" "com.apple.ocspd"))
; The JVM and V8 learn about the processor by calls that count as writes.
(allow sysctl-write (sysctl-name "kern.grade_cputype" "kern.tcsm_enable"))
(allow iokit-open (iokit-registry-entry-class "RootDomainUserClient"))
(allow iokit-get-properties)
; /bin/sh is bash 3.2, which writes here-documents there whatever TMPDIR says.
(allow file-write* (regex #"^/private/(var/)?tmp/sh-thd[^/]*$"))
(allow system-socket (socket-domain AF_UNIX) (require-all (socket-domain AF_SYSTEM) (socket-protocol 2)))
(allow network-bind network-inbound (local ip "localhost:*"))
(allow network-outbound (remote ip "localhost:*"))
"""
_USER_TEMP = 65537  # _CS_DARWIN_USER_TEMP_DIR
_MADE_BY_MKTEMP = r"/([^/]+\." + "[A-Za-z0-9]" * 8 + "[A-Za-z0-9]*|TemporaryItems)(/|$)"
"""The entries of that folder which commands may make. The rest are other programs' sockets and state."""


def profile(rules: Rules, user_temp: str) -> tuple[str, dict[str, str]]:
    """The profile and its parameters. Paths travel as parameters, so that none can be read as part of the profile.

    The last rule that matches decides, so the deepest paths come last.
    """
    lines, parameters = [], dict[str, str]()

    def parameter(path: str) -> str:
        parameters[name := f"PATH_{len(parameters)}"] = path
        return f'(param "{name}")'

    lines.append(f"(allow file-write* file-link (regex {parameter(f'^{_quoted(user_temp)}{_MADE_BY_MKTEMP}')}))")
    for path, mode in sorted(rules.modes.items()):
        tree = f"(subpath {parameter(path)})"
        # Nothing can stand in for a file here, and git stops at a config that it cannot read.
        readable = mode in (READ, WRITE) or (mode == STAND_IN and is_git_config(path))
        writing = "allow" if mode == WRITE else "deny"
        lines += [
            f"({'allow' if readable else 'deny'} file-read-data {tree})",
            f"({writing} file-write* file-link {tree})",
            f"({writing} network-bind (local unix-socket {tree}))",
            f"({writing} network-outbound (remote unix-socket {tree}))",
        ]
        if mode != WRITE and rules.mode(os.path.dirname(path)) == WRITE:  # on most disks `.GIT` is `.git`
            lines.append(f"(deny file-write* file-link (regex {parameter(_in_any_case(path))}))")
    lines.append(f"(deny file-read-data (subpath {parameter(os.path.expanduser('~/Library/Keychains'))}))")
    lines += (f"(allow file-read-data (literal {parameter(folder)}))" for folder in sorted(rules.passages()))
    fixed = sorted(folder for folder in rules.protected_ancestors() if rules.mode(folder) == WRITE)
    lines += (f"(deny file-write-unlink (literal {parameter(folder)}))" for folder in fixed)
    return _BASE + "\n".join(lines) + "\n", parameters


def _quoted(text: str) -> str:
    return re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", text)


def _in_any_case(path: str) -> str:
    """A pattern for the tree at `path`, however its last name is spelt."""
    folder, name = os.path.split(path)
    letters = re.sub("[A-Za-z]", lambda letter: f"[{letter[0].lower()}{letter[0].upper()}]", _quoted(name))
    return f"^{_quoted(folder)}/{letters}(/|$)"


def own_folders(tmp: str, caches: str) -> dict[str, str]:
    """The variables for programs that ignore `TMPDIR`. The user's own programs trust what `xcrun` has cached."""
    java = f"-Djava.io.tmpdir={shlex.quote(tmp)} -Djava.net.preferIPv4Stack=true"  # ::ffff:127.0.0.1 is no localhost
    return {
        "xcrun_db": f"{caches}/xcrun_db",
        "CLANG_MODULE_CACHE_PATH": f"{caches}/clang",
        "TMPPREFIX": f"{tmp}/zsh",
        "JAVA_TOOL_OPTIONS": f"{os.environ.get('JAVA_TOOL_OPTIONS', '')} {java}".strip(),
    }


class Seatbelt(Backend):
    name = "seatbelt"

    def _start(self, rules: Rules) -> Runner:
        if not os.path.exists(PROGRAM):
            raise SandboxUnavailable("it is part of macOS")
        self.variables = own_folders(f"{rules.scratch}/tmp", self.caches.substitute)
        text, parameters = profile(rules, os.path.realpath(os.confstr(_USER_TEMP) or "/tmp"))
        definitions = [f"-D{name}={path}" for name, path in parameters.items()]
        return Runner([PROGRAM, "-p", text, *definitions, "--"])
