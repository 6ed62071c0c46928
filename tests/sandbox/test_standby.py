"""The shell that starts ahead of its command must not be told from `bash -c`."""

import os
import sys

import pytest

from treadle.base.access import Access
from treadle.sandbox.process import shell
from treadle.sandbox.standby import WaitingShell

from support.sandbox import PATIENCE, Box

QUICK = [
    "echo $0 $_ $? $- $# $LINENO; umask; ls /dev/fd/",
    "no-such-program",
    "echo $(no-such-program) # and a comment",
    "if",
    'echo "open',
    "sh -c 'kill -KILL $$'",
    "cd . && sh -c 'kill -KILL $$'",
    "printenv SHLVL _",
    "set -x; echo traced",
    "set -e; false; echo unreached",
    "trap 'echo once' ERR; trap 'echo last' EXIT; false",
    "echo ${unset?}; echo unreached",
    "return",
]
OTHERS = [
    "echo a\necho )",
    "cat <<END\ntext\nEND",
    "echo \\",
    "cat <placeholder>",
    "echo a 2>&",
    "x=((1 + 2))",
    'x=(a; "',
    "echo \udce2",
    "alias; shopt expand_aliases",
    "printf 'alia''s true=false\\ntrue' > script; . ./script",
]


@pytest.mark.parametrize("line", QUICK + OTHERS)
def test_a_line_gives_what_it_would_as_the_argument_of_a_new_shell(project, line):
    box = Box(project, "auto")
    box.out("true")

    process = box.sandbox.spawn(line)

    assert process.finish(timeout=PATIENCE) == box.run([shell(), "-c", line])
    assert isinstance(process, WaitingShell) or line in OTHERS or sys.platform == "darwin"


@pytest.mark.parametrize("line", ["echo ) a", "echo a)", "echo a;;", "true; done", "(:) b"])
def test_a_syntax_error_quotes_the_whole_line(project, line):
    box = Box(project, "auto")
    box.out("true")

    finished = box.run(line)

    assert finished.code == 2
    assert f"`{line}" in finished.text.splitlines()[-1]


def test_a_start_up_file_is_read_once_for_each_command_and_as_it_is_then(box, monkeypatch):
    monkeypatch.setenv("BASH_ENV", str(box.project.write("start", "WORD=old")))
    box.out("true")
    box.out("echo 'WORD=new; echo >> starts' > start")

    assert box.out("echo $WORD") == "new\n"
    assert box.project.read("starts") == "\n"


def test_a_command_runs_in_the_folder_that_now_has_the_name(box):
    box.out("mkdir build")
    box.out("cd ..; mv build old; mkdir build; touch build/new", cwd="build")

    assert box.out("ls", cwd="build") == "new\n"


def test_a_command_gets_the_environment_as_it_now_is(box, monkeypatch):
    box.out("true")
    monkeypatch.setenv("COLOUR", "green")

    assert box.out("echo $COLOUR") == "green\n"


def test_a_shell_that_was_started_under_a_grant_is_not_given_to_a_command_without_it(box, home):
    box.out("touch ~/granted", access=Access(write=frozenset({str(home)})))

    assert box.run("touch ~/refused").code
    assert {"granted", "refused"} & {*os.listdir(home)} == {"granted"}


def test_a_waiting_shell_does_not_keep_the_package_caches_from_a_renewed_sandbox(box):
    box.out('cd "${XDG_CACHE_HOME:-$HOME/.cache}" && echo kept > download')
    box.project.write(".env", "KEY=1\n")

    assert box.out('cat "${XDG_CACHE_HOME:-$HOME/.cache}/download"') == "kept\n"
