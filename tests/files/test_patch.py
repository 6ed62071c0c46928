import errno
import os

import pytest

from treadle.sandbox.runner_client import SandboxFiles
from treadle.testing import call

TWO_CLASSES = "class A:\n  def run(self):\n    go()\nclass B:\n  def run(self):\n    go()\n"


def patch(body):
    return call("apply_patch", patch=f"*** Begin Patch\n{body}\n*** End Patch")


UPDATES = {
    "CRLF": ("a\r\nb\r\n", " a\n-b\n+X\n+Y", "a\r\nX\r\nY\r\n"),
    "mixed endings": ("a\nb\r\nc\n", " a\n-b\n+X\n c", "a\nX\r\nc\n"),
    "no last newline": ("a\nb", "-b\n+c", "a\nc"),
    "added after no last newline": ("a\r\nb", " b\n+c", "a\r\nb\r\nc"),
    "last line removed": ("a\nb", "-b", "a"),
    "into an empty file": ("", "+a", "a\n"),
    "end of file": ("x\ny\nx\n", "-x\n+z\n*** End of File", "x\ny\nz\n"),
    "anchor": (TWO_CLASSES, "@@ class A\n-    go()\n+    stop()", TWO_CLASSES.replace("go", "stop", 1)),
    "two anchors": (TWO_CLASSES, "@@ class B:\n@@ def run\n-    go()\n+    x", TWO_CLASSES[:-5] + "x\n"),
    "one anchor twice": ("def f():\na\nb\nc\n", "@@ def f():\n-a\n+A\n@@ def f():\n-c\n+C", "def f():\nA\nb\nC\n"),
    "after an anchor": ("a\nb\n", "@@ a\n+new", "a\nnew\nb\n"),
    "the same hunk twice": ("x\ny\nx\n", "@@\n-x\n+1\n@@\n-x\n+2", "1\ny\n2\n"),
    "shared context": ("a\nb\nc\n", "@@\n-a\n+A\n b\n@@\n b\n-c\n+C", "A\nb\nC\n"),
    "a unified header": ("a\n\nb\n", "@@ -1,3 +1,3 @@\n a\n\n-b\n+c", "a\n\nc\n"),
    "spaces for tabs": ("all:\n\tcc\n", " all:\n     cc\n+    ld", "all:\n\tcc\n\tld\n"),
    "a blank line after the end": ("a\nb\n", " a\n-b\n+c\n ", "a\nc\n"),
    "a blank line that tells two places apart": ("a\nb\na\n\n", "-a\n+c\n ", "a\nb\nc\n\n"),
    "loose context": ("“a” \nb\n", ' "a"\n-b\n+c', "“a” \nc\n"),
}
REFUSALS = {
    "a miss": ("*** Update File: f\n-    gone()\n+x", "line 3:\n    go()"),
    "twice": ("*** Update File: f\n-    go()\n+x", "lines 3, 6"),
    "an anchor twice": ("*** Update File: f\n@@ def run\n-    go()\n+x", "lines 3, 6"),
    "no such anchor": ("*** Update File: f\n@@ class C:\n-    go()\n+x", "after `@@`"),
    "out of order": ("*** Update File: f\n-class B:\n+b\n@@\n-class A:\n+a", "file's order"),
    "no such file": ("*** Delete File: absent", "does not exist"),
    "a move onto a file": ("*** Update File: f\n*** Move to: new/a", "exists already"),
    "a bare line": ("*** Update File: f\nclass A:", "Line 6 of the patch"),
    "a file for a folder": ("*** Add File: new/a/b\n+x", "No file was changed"),
}


@pytest.mark.parametrize(("before", "hunks", "after"), UPDATES.values(), ids=UPDATES)
def test_an_update_changes_only_its_lines(project, before, hunks, after):
    project.write("f", before)

    result = project.call(patch(f"*** Update File: f\n{hunks}"))

    assert project.read("f") == after, result.output


@pytest.mark.parametrize(("section", "advice"), REFUSALS.values(), ids=REFUSALS)
def test_one_bad_section_leaves_every_file_as_it_was(project, section, advice):
    project.write("f", TWO_CLASSES)
    project.write("old", "x")

    result = project.call(patch(f"*** Add File: new/a\n+a\n*** Delete File: old\n{section}"))

    assert result.status == "error"
    assert advice in result.output
    assert project.files() == {"f": TWO_CLASSES, "old": "x"}
    assert not (project.root / "new").exists()


def test_a_patch_adds_moves_and_deletes(project):
    script = project.write("run", "a\n")
    script.chmod(0o755)
    inode = script.stat().st_ino
    project.write("kept", "kept\n")
    (project.root / "link").symlink_to("kept")
    sections = (
        "*** Update File: run\n*** Move to: bin/run\n-a\n+b\n*** Update File: bin/run\n+c\n"
        "*** Delete File: link\n*** Add File: link\n+own\n*** Add File: run\n+new"
    )

    result = project.call(call("apply_patch", patch=f"```\n*** Begin Patch\n{sections}\n*** End Patch\n```\n"))

    assert project.files() == {"bin/run": "b\nc\n", "kept": "kept\n", "link": "own\n", "run": "new\n"}, result.output
    assert os.stat(project.root / "bin/run")[:2] == (0o100755, inode)


def test_a_file_that_changed_since_it_was_read_is_not_deleted(project):
    project.write("f", "a")
    project.call(call("read", path="f"))
    project.write("f", "mine")

    assert project.call(patch("*** Delete File: f")).status == "error"
    assert project.files() == {"f": "mine"}


def test_a_move_between_file_systems_keeps_the_bytes_and_the_mode(project, monkeypatch):
    def rename(disk, source, target, really=SandboxFiles.rename):
        if os.path.dirname(source) != os.path.dirname(target):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        really(disk, source, target)

    monkeypatch.setattr(SandboxFiles, "rename", rename)
    project.write("run", "a\r\nb\r\n").chmod(0o750)
    moving = "*** Begin Patch\n*** Update File: run\n*** Move to: bin/run\n-a\n+c\n*** End Patch"

    project.call(call("apply_patch", patch=moving))

    assert project.files() == {"bin/run": "c\r\nb\r\n"}
    assert (project.root / "bin/run").stat().st_mode & 0o777 == 0o750
