"""What differs from one machine to the next: devices, limits, and disks that ignore letter case."""

import os
import resource
import stat

import pytest

from treadle.testing import call, shell


def test_a_device_can_be_granted(box, tmp_path):
    granted, other = tmp_path / "gpu0", tmp_path / "gpu1"
    try:
        for node in (granted, other):
            os.mknod(node, stat.S_IFCHR | 0o666, os.stat("/dev/zero").st_rdev)
        granted.open("rb").close()
    except PermissionError:
        pytest.skip("needs the right to make a device")
    box.settings["writable_roots"] = [granted]

    assert box.out(f"head -c 3 0<>{granted} | wc -c").strip() == "3"
    assert box.run(f"head -c 3 0<>{other}").code


def test_commands_may_open_more_files_than_a_low_default_allows(project, server):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    server.replies(shell("ulimit -n"), "done")

    project.treadle("exec", "go", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard)))

    assert str(10_240 if hard < 0 else min(10_240, hard)) in server.results[-1]


def test_a_deny_rule_ignores_letter_case_where_the_disk_does(project):
    project.write("Payroll/march.txt", "figures")
    thread = project.agent(deny=["read(payroll/**)"]).thread()
    if not (twin := project.root.with_name(project.root.name.swapcase())).exists():
        assert project.call(call("read", path="Payroll/march.txt"), thread=thread).status == "success"
        twin.symlink_to(project.root)  # as such a disk would answer

    assert project.call(call("read", path="Payroll/march.txt"), thread=thread).status == "denied"


def test_no_cache_has_a_space_in_its_path(box):
    box.project.root /= "My Project"
    box.project.write("go.mod", "")

    assert "/package-caches/My-Project" in box.out("echo $GOPATH")
