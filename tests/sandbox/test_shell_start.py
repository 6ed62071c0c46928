"""Each command gets a new shell, in the folder, environment and policy of that moment."""

import os

from treadle.base.access import Access


def test_a_shell_shows_its_command_to_ps(box):
    box.out("true")
    line = "ps -ww -o args= -p $$ 2>/dev/null || tr '\\0' ' ' < /proc/$$/cmdline; : a-word-to-find"

    assert "a-word-to-find" in box.out(line)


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


def test_a_grant_ends_with_its_command(box, home):
    box.out("touch ~/granted", access=Access(write=frozenset({str(home)})))

    assert box.run("touch ~/refused").code
    assert {"granted", "refused"} & {*os.listdir(home)} == {"granted"}


def test_a_renewed_sandbox_keeps_the_package_caches(box):
    box.out('cd "${XDG_CACHE_HOME:-$HOME/.cache}" && echo kept > download')
    box.project.write(".env", "KEY=1\n")

    assert box.out('cat "${XDG_CACHE_HOME:-$HOME/.cache}/download"') == "kept\n"
