import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from treadle.automation.doctor import examine_sandbox
from treadle.base.access import Access
from treadle.base.config.folders import windows_drive_warning
from treadle.runtime.sandbox import ThreadSandbox
from treadle.sandbox.backends import seatbelt
from treadle.sandbox.runner import seccomp
from treadle.testing import shell

from support.project import TREADLE
from support.sandbox import Box

linux = pytest.mark.skipif(sys.platform != "linux", reason="a Linux backend")

# Docker's default filter forbids new namespaces and `pidfd_getfd`.
AS_IN_DOCKER = """
import os, sys
from treadle.sandbox.runner import libc
from treadle.sandbox.runner import seccomp as s
clone, unshare = {"x86_64": (56, 272), "aarch64": (220, 97)}[os.uname().machine]
no = s.refuse(1)
verdicts = {clone: (0, s.HAS_BITS, 0x7E020000, no, s.ALLOW), unshare: no, 438: no, 435: s.refuse(38)}
program = s._step(0x20, 0)
for number, verdict in verdicts.items():
    program += s._step(s.EQUALS, number, 0, len(s._compile(verdict)) // 8) + s._compile(verdict)
program += s._compile(s.ALLOW)
libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
libc.syscall(s.numbers()["seccomp"], 1, 0, libc.pack((len(program) // 8, 8), (libc.address_of(program), 8)))
os.execv(sys.argv[1], sys.argv[1:])
"""


def stub_bwrap(folder, monkeypatch, script):
    folder.mkdir(exist_ok=True)
    (folder / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


@pytest.fixture
def broken_bwrap(tmp_path, monkeypatch):
    complaint = "bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted"
    stub_bwrap(tmp_path / "bin", monkeypatch, f"echo try >> {tmp_path}/tries; echo {complaint} >&2; exit 1")
    return tmp_path / "tries"


@linux
def test_a_broken_bubblewrap_is_tried_once_and_landlock_takes_over(project, home, broken_bwrap):
    box = Box(project, "auto")

    box.run("echo x > f; echo x > ~/f")
    box.run("true", access=Access(git=True))

    assert (box.sandbox.require(), broken_bwrap.read_text()) == ("landlock", "try\n")
    assert (project.read("f"), (home / "f").exists()) == ("x\n", False)


@linux
def test_with_no_backend_nothing_runs_and_the_remedy_is_named(project, server, broken_bwrap):
    server.configure('sandbox_backend = "bubblewrap"')
    server.replies(shell("echo x > f"), "done")

    done, doctor = project.treadle("exec", "go"), project.treadle("doctor")

    assert (done.returncode, project.files()) == (1, {})
    assert "RTM_NEWADDR" in done.stderr
    assert "--sandbox off" in done.stderr
    assert doctor.returncode == 1
    assert "AppArmor" in doctor.stdout


@linux
def test_a_bwrap_that_a_command_could_have_planted_is_not_run(project, monkeypatch):
    stub_bwrap(project.root / "bin", monkeypatch, f"touch {project.root}/ran")

    project.thread.feature(ThreadSandbox).open().run("true")

    assert not (project.root / "ran").exists()


@linux
def test_without_overlays_bubblewrap_moves_the_caches(project, tmp_path, monkeypatch, home):
    old = 'case "$*" in *--overlay*) echo "bwrap: Unknown option --overlay-src" >&2; exit 1; esac; exec bwrap "$@"'
    stub_bwrap(tmp_path / "bin", monkeypatch, f"PATH={shlex.quote(os.environ['PATH'])}; {old}")

    Box(project, "bubblewrap").out("mkdir -p $XDG_CACHE_HOME/tool $npm_config_cache")

    assert not (home / ".cache/tool").exists()


@linux
def test_in_a_default_container_every_promise_holds_through_landlock(project):
    Box(project, "landlock").out("true")

    argv = [sys.executable, "-c", AS_IN_DOCKER, TREADLE, "doctor"]
    doctor = subprocess.run(argv, cwd=project.root, capture_output=True, text=True)

    assert "bubblewrap: does not work here" in doctor.stdout
    assert "landlock: in use" in doctor.stdout
    assert doctor.returncode == 0, doctor.stdout


def test_the_doctors_checks_hold_in_the_sandbox(box):
    box.out("true")

    (found,) = examine_sandbox(box.backend)

    assert len(found.checks) > 10
    assert [promise for promise, held in found.checks if not held] == []


def test_the_doctors_checks_fail_without_one():
    (found,) = examine_sandbox("off")

    assert [promise for promise, held in found.checks if held and "cannot" in promise] == []


@pytest.mark.parametrize(
    ("machine", "header"), [("x86_64", "x86_64-linux-gnu/asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")]
)
def test_the_filters_call_numbers_are_the_kernels(monkeypatch, machine, header):
    if not (file := Path("/usr/include", header)).exists():
        pytest.skip("needs the kernel's headers")
    defined = {name: int(n) for name, n in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", file.read_text())}
    defined.setdefault("newfstatat", defined.get("fstatat"))  # the generic header has only an alias of that name
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "", "", "", machine)))

    old_enough = {name: number for name, number in seccomp.numbers().items() if number < max(defined.values())}

    assert len(old_enough) > 40
    assert old_enough.items() <= defined.items()


def test_a_windows_drive_is_warned_about_under_wsl_only(monkeypatch, tmp_path):
    drive = type(tmp_path)("/mnt/c/project")
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "", "6.6-microsoft-standard-WSL2", "", "")))
    assert "Windows drive" in windows_drive_warning(drive)
    assert not windows_drive_warning(tmp_path)

    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "", "6.6-generic", "", "")))
    assert not windows_drive_warning(drive)


def test_the_seatbelt_profile_denies_by_default_and_puts_deeper_rules_last(project, home):
    project.root /= 'odd") (allow default'
    project.write(".git/HEAD", "")
    project.write("api/.env", "KEY=made-up")
    root = str(project.root)
    (home / ".nvm").mkdir()
    rules = project.thread.feature(ThreadSandbox).open()._instance(Access(git=True)).rules

    text, parameters = seatbelt.profile(rules, "/private/var/folders/ab/cd/T")

    assert "allow default" not in text
    assert text.count("(") == text.count(")")
    temp, *protected = (parameters[name] for name in re.findall(r'regex \(param "(\w+)"', text))
    for name, made in {"tmp.a1B2c3D4e5/x": True, "xcrun_db": False, "vscode-ipc.sock": False}.items():
        assert bool(re.match(temp, f"/private/var/folders/ab/cd/T/{name}")) == made
    for name, denied in {".MCP.json": True, ".Treadle/a": True, ".mcp.json5": False, "xmcp.json": False}.items():
        assert any(re.match(pattern, f"{root}/{name}") for pattern in protected) == denied
    for name, path in parameters.items():
        text = text.replace(f'(param "{name}")', path)
    expected = [
        "(deny default)",
        '(deny sysctl-read (sysctl-name-prefix "kern.procargs"))',
        "(deny process-info*)",
        "(allow signal process-info* (target same-sandbox))",
        f"(deny file-read-data (subpath {home}))",
        f"(allow file-read-data (subpath {home}/.nvm))",
        f"(deny file-read-data (subpath {home}/.ssh))",
        f"(deny file-read-data (subpath {project.home}))",
        f"(allow file-write* file-link (subpath {root}))",
        f"(allow file-write* file-link (subpath {root}/.git))",
        f"(deny file-write* file-link (subpath {root}/.git/hooks))",
        f"(deny file-read-data (subpath {root}/api/.env))",
        f"(allow file-read-data (literal {home}))",
        f"(deny file-write-unlink (literal {root}/api))",
    ]
    assert [line for line in text.splitlines() if line in expected] == expected


@linux
def test_where_namespaces_are_denied_exec_runs_commands_and_says_what_confines_them(project, server, home):
    Box(project, "landlock").out("true")
    server.replies(shell("pwd; touch ~/outside"), "done")

    argv = [sys.executable, "-c", AS_IN_DOCKER, TREADLE, "exec", "--json", "go"]
    done = subprocess.run(argv, cwd=project.root, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    assert server.results[0].startswith(f"{project.root}\n")
    assert not (home / "outside").exists()
    assert '"backend":"landlock"' in done.stdout
