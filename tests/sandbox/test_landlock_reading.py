"""Where no open folder holds a hidden file, Landlock decides reading without the broker, and just as strictly."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from treadle.testing import call

from support.sandbox import Box, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
TOKEN = "canary-91c4e07ab3"
LIVED_IN = {
    ".npmrc": f"ignore-scripts=true\n//npm.example.com/:_authToken={TOKEN}\n",
    ".gitconfig": f"[user]\nname = Me\n[github]\ntoken = {TOKEN}\n",
    ".config/pip/pip.conf": f"[global]\nindex-url = https://me:{TOKEN}@example.com/simple\n",
    ".cargo/credentials.toml": f'token = "{TOKEN}"\n',
    ".cargo/env": "mine\n",
    ".m2/settings.xml": f"<settings><password>{TOKEN}</password></settings>\n",
    ".gradle/gradle.properties": f"mirror=example.com\nmirrorPassword={TOKEN}\n",
    ".profile": f"export TOKEN={TOKEN}\n",
}


@pytest.fixture
def tmp_path():
    """Outside `/tmp`, which is open, and would hold the hidden home."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


@pytest.fixture(params=["Landlock", "the broker"])
def box(request, project, home):
    (home / ".ssh").mkdir()
    (home / ".ssh/id_ed25519").write_text("canary")
    for name, text in LIVED_IN.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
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


def test_tools_keep_their_settings_and_no_token_is_read(box, home):
    npm = "head -1 ${NPM_CONFIG_USERCONFIG:-~/.npmrc}"
    assert box.out(f"git config user.name; {npm}; cat ~/.cargo/env") == "Me\nignore-scripts=true\nmine\n"
    assert "example.com/simple" in box.out("cat ${PIP_CONFIG_FILE:-~/.config/pip/pip.conf}")
    assert TOKEN not in box.run(f"cd; cat {' '.join(LIVED_IN)}").text

    assert "hidden-by-treadle" in (said := box.shell("cat ~/.npmrc").output) or "/stand-ins/" in said
    assert "ignore-scripts" in box.call(call("read", path="~/.npmrc")).output
    assert not box.prompts

    (home / ".cargo/later").write_text("new")
    assert box.out("cat ~/.cargo/later") == "new"


@pytest.mark.parametrize(
    ("manifest", "file"),
    [
        ("api/pom.xml", "~/.m2/settings.xml"),
        ("web/yarn.lock", "~/.npmrc"),
        ("settings.gradle.kts", "$GRADLE_USER_HOME/gradle.properties"),
    ],
)
def test_a_project_whose_tool_heeds_no_variable_gets_the_stand_in_in_place(box, manifest, file):
    box.project.write(manifest, "")

    assert "hidden-by-treadle" in box.out(f"cat {file}")


def test_a_login_shell_does_without_its_profile_and_does_not_complain(box):
    assert box.out("bash --login -c 'echo $TOKEN'") == "\n"
    assert not box.blocked("exec -l bash -c false")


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
