"""Where no open folder holds a hidden file, Landlock decides reading without the broker, and just as strictly."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from support.sandbox import Box, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def tmp_path():
    """Outside `/tmp`, which is open, and would hold the hidden home."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


@pytest.fixture(params=["Landlock", "the broker"])
def box(request, project, home):
    (home / ".ssh").mkdir()
    (home / ".ssh/id_ed25519").write_text("canary")
    if request.param == "the broker":
        project.write(".env", "API_KEY=a-made-up-value-0123456789\n")
    box = Box(project, "landlock")
    # The broker answers for a descriptor of its own, which knows no `O_NOFOLLOW`.
    probe = "import fcntl, os; print(fcntl.fcntl(os.open('/etc/passwd', os.O_NOFOLLOW), fcntl.F_GETFL) & os.O_NOFOLLOW)"
    assert bool(int(box.out(python(probe)))) == (request.param == "Landlock")
    return box


def test_a_hidden_folder_can_be_neither_read_nor_listed(box, home):
    for attempt in (f"open('{home}/.ssh/id_ed25519')", f"os.listdir(os.open('{home}/.ssh', os.O_RDONLY))"):
        assert "PermissionError" in box.run(python(f"import os; {attempt}")).text
    assert "id_ed25519" not in box.run(f"ls {home}/.ssh; ln -s {home}/.ssh link; ls link/").text


def test_what_is_made_later_can_be_read_and_the_root_can_be_listed(box):
    box.out("true")
    box.project.write("later/mine.txt", "a")

    made = "for f in new $TMPDIR/new $(TMPDIR=/tmp mktemp); do printf b > $f; cat $f; done"
    assert box.out(f"cat later/mine.txt; {made}; ls / | grep -x etc") == "abbbetc\n"


def test_a_command_has_terminals_of_its_own_and_cannot_read_the_users(box):
    master, terminal = os.openpty()
    try:
        opened = box.run(python(f"import os; os.open('{os.ttyname(terminal)}', os.O_RDONLY)"))
    finally:
        os.close(master)
        os.close(terminal)

    assert "PermissionError" in opened.text
    assert box.out(python("import os; print(os.isatty(os.openpty()[1]))")) == "True\n"
    assert "yes" in box.out("test -t 3 3</dev/tty && echo yes", tty=True)
