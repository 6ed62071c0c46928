"""What undo restores, and what it leaves alone."""

import os
import sqlite3
import sys
import threading
from contextlib import closing

import pytest

from treadle import tool
from treadle.events import Change
from treadle.testing import call, shell

from support.undo import Session, fill, paths, tree

LINES = "".join(f"line {number}\n" for number in range(12))


@pytest.mark.parametrize(
    "script",
    [
        "sed -i s/line/LINE/ a.txt; mv run.sh go.sh; rm private; cat > new.txt <<END\nhello\nEND",
        "chmod 600 run.sh; chmod 700 src; chmod 644 private",
        "rm link; ln -s run.sh link; ln -s /nowhere dangling",
        "rm link a.txt; echo plain > link; ln -s run.sh a.txt",
        "mkdir locked; touch locked/x src/x; chmod 555 locked src",
        "mv src lib; echo more >> lib/deep/data.bin",
        "rm -r src empty",
        "rm -r src a.txt; echo file > src; mkdir -p a.txt/inner; touch a.txt/inner/x",
        "mkdir -p x/y/z; : > x/y/z/zero; : > a.txt",
        "touch $'caf\\xe9' $'two\\nlines' -- -dash",
        "cp -p a.txt ../old; printf LINE | dd of=a.txt conv=notrunc; touch -r ../old a.txt",
        "head -c 2500000 /dev/urandom > src/deep/data.bin",
    ],
)
def test_undo_and_redo_restore_the_exact_tree(project, either, script):
    project.write("a.txt", LINES)
    project.write("run.sh", "#!/bin/sh\r\n").chmod(0o755)
    project.write("private", "\ufeffmine").chmod(0o600)
    project.write("src/deep/data.bin", bytes(range(256)))
    (project.root / "link").symlink_to("a.txt")
    (project.root / "empty").mkdir(0o750)
    before = tree(project.root)
    finished = either.turn(script)
    after = tree(project.root)
    assert finished.changes and after != before

    assert either.undo().complete
    assert tree(project.root) == before
    assert either.redo().complete
    assert tree(project.root) == after


def test_a_turn_reports_its_net_changes(project, either):
    for name in ("changed", "gone", "touched", "put-back"):
        project.write(name, "old")

    finished = either.turn(
        "echo new | tee changed put-back passing; rm gone; touch touched",
        "mkdir d; echo > d/new; rm passing; printf old > put-back",
    )

    assert finished.changes == (Change("changed", "modified"), Change("d/new", "added"), Change("gone", "deleted"))


def test_the_users_edits_before_between_and_after_steps_survive(project, either):
    project.write("a.txt", LINES)
    either.turn()
    project.write("a.txt", LINES.replace("line 0", "before"))

    def user_edits(_):
        project.write("a.txt", project.read("a.txt").replace("line 4", "between"))
        project.write("notes", "mine")
        return call("script", text="sed -i 's/line 7/agent/' a.txt")

    either.turn("sed -i 's/line 2/agent/' a.txt", user_edits)
    project.write("a.txt", project.read("a.txt").replace("line 10", "after")).chmod(0o600)

    result = either.undo()

    assert result.merged == ("a.txt",)
    expected = LINES.replace("line 0", "before").replace("line 4", "between").replace("line 10", "after")
    assert (project.read("a.txt"), project.read("notes")) == (expected, "mine")
    assert (project.root / "a.txt").stat().st_mode & 0o777 == 0o600


def test_an_edit_of_the_users_that_the_agent_wiped_out_comes_back(project, session):
    project.write("a.txt", LINES)
    session.turn("cp a.txt ../first; sed -i 's/line 2/agent/' a.txt")
    project.write("a.txt", project.read("a.txt").replace("line 9", "mine"))
    session.turn("cp ../first a.txt")

    session.undo(1)

    assert project.read("a.txt") == LINES.replace("line 9", "mine")


def test_a_merge_keeps_line_endings_and_encoding(project, session):
    original = b"caf\xe9\r\none\r\ntwo\r\nthree\r\nfour"
    file = project.write("a.txt", original)
    session.turn("LC_ALL=C sed -i s/one/ONE/ a.txt")
    file.write_bytes(file.read_bytes().replace(b"four", b"\xff"))

    session.undo()

    assert file.read_bytes() == original.replace(b"four", b"\xff")


@pytest.mark.parametrize("destroy", ["rm new", "echo again > new"])
def test_a_conflict_still_brings_back_the_users_text_that_the_agent_destroyed(project, session, destroy):
    session.turn("echo agent > new")
    project.write("new", "agent\nmine\n")
    session.turn(destroy)
    after = tree(project.root)

    assert paths(session.undo(1).conflicts) == ["new"]
    assert project.read("new") == "agent\nmine\n"
    assert session.redo().complete and tree(project.root) == after


def test_a_conflict_changes_nothing_in_that_file_and_is_named(project, session):
    for name in ("same-line", "deleted", "plain"):
        project.write(name, LINES + name)
    session.turn("sed -i 's/line [19]$/agent/' same-line deleted plain; mkdir made; echo agent > made/new")
    mine = {"same-line": project.read("same-line").replace("agent", "mine", 1), "made/new": "mine"}
    for name, text in mine.items():
        project.write(name, text)
    (project.root / "deleted").unlink()

    result = session.undo()

    assert paths(result.conflicts) == ["deleted", "made/new", "same-line"]
    assert project.files() == mine | {"plain": LINES + "plain"}


def test_a_renamed_file_stays_if_its_old_name_has_been_taken(project, session):
    project.write("a", "precious\n")
    session.turn("mv a b", "echo more >> b", "mv b c")
    project.write("a", "a new file")

    assert paths(session.undo().conflicts) == ["a", "c"]
    assert project.files() == {"a": "a new file", "c": "precious\nmore\n"}


def test_a_folder_that_undo_has_to_make_goes_again_with_redo(project, session):
    project.write("d/a", "old")
    session.turn("rm d/a")
    (project.root / "d").rmdir()

    session.undo()
    assert project.files() == {"d/a": "old"}
    session.redo()
    assert tree(project.root) == {}


def test_paths_can_be_left_out_and_a_preview_changes_nothing(project, session):
    session.turn("mkdir d; touch a b d/c")

    preview = session.undo(keep=["d", "./b"], preview=True)
    assert len(project.files()) == 3 and session.prompts == ["go"]

    assert session.undo(keep=["d", "./b"]) == preview
    assert (paths(preview.changes), set(project.files())) == (["a"], {"b", "d/c"})


def test_ignored_files_are_covered_and_rebuildable_folders_are_not(project, either):
    project.write(".gitignore", ".env\n/dist/\ndata/\n")
    precious = (".env", "data/results.csv", "build/by-hand.sh", "mixed/pyvenv.cfg", "mixed/main.py", "dist/a")
    for name in (*precious, "node_modules/x/index.js", "env/pyvenv.cfg"):
        project.write(name, name)
    either.turn("rm -r .env data build mixed dist node_modules; mkdir __pycache__; touch __pycache__/a env/bin")

    result = either.undo()

    left = {name for name in project.files() if not name.startswith("bulk")}
    assert left == {*precious, ".gitignore", "__pycache__/a", "env/pyvenv.cfg", "env/bin"}
    assert "node_modules/ is gone, and can be rebuilt" in result.remains


def test_a_file_tool_is_undone_even_in_a_folder_that_is_left_out(project, either):
    project.write("node_modules/x/index.js", "old")
    before = tree(project.root)
    either.turn(
        call("read", path="node_modules/x/index.js"),
        call("edit", path="node_modules/x/index.js", old_text="old", new_text="new"),
        call("write", path="node_modules/y/new.js", content="new"),
    )

    either.undo()

    assert tree(project.root) == before


def test_file_tools_and_undo_keep_modes(project, session):
    project.write("run.sh", "old").chmod(0o755)
    project.write("private", "old").chmod(0o600)
    before = tree(project.root)
    session.turn(
        *(call("read", path=name) for name in before),
        call("edit", path="run.sh", old_text="old", new_text="new"),
        call("write", path="private", content="new"),
    )

    session.undo()

    assert tree(project.root) == before


def test_undo_does_not_write_through_a_link_that_leads_out(project, either, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "config").write_text("outside")
    project.write("d/config", "inside")
    project.write("file", "file")
    either.turn(f"rm -r d file; ln -s {outside} d; ln -s {outside}/config file")

    assert paths(either.undo(preview=True).changes) == ["d", "d/config", "file"]
    (project.root / "d").unlink()
    (project.root / "d").symlink_to(f"{outside}/.")
    result = either.undo()

    assert paths(result.conflicts) == ["d", "d/config"]
    assert project.read("file") == "file"
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("config", "outside")]


def test_a_write_through_mmap_is_seen(project, either):
    project.write("mapped", "old")
    code = "import mmap; f = open('mapped', 'r+b'); mmap.mmap(f.fileno(), 0)[:] = b'new'"
    either.turn(f'{sys.executable} -c "{code}"')

    either.undo()

    assert project.read("mapped") == "old"


def test_a_change_through_another_hard_link_is_seen(project, either):
    (project.root / "twin").hardlink_to(project.write("d/file", "old"))

    assert paths(either.turn("echo new > twin").changes) == ["d/file", "twin"]


def test_undo_says_that_a_hard_link_outside_the_workspace_keeps_the_change(project, session, tmp_path):
    os.link(project.write("linked", "old"), tmp_path / "outside")
    project.write("plain", "old")
    session.turn("echo new | tee linked plain")

    named = [text for text in session.undo().remains if "hard link" in text]

    assert len(named) == 1 and "to linked " in named[0]
    assert (project.read("linked"), (tmp_path / "outside").read_text()) == ("old", "new\n")


def test_more_events_than_the_watcher_can_queue_lose_nothing(project):
    fill(project, 70)

    @tool
    def flood() -> None:
        files = [project.write(name, "") for name in "ab"]
        for number in range(20_000):
            os.utime(files[number % 2])
        project.write("bulk/0/0.txt", "after the flood")

    session = Session(project, tools=[flood])
    before = tree(project.root)
    session.turn(call("flood"))

    session.undo()

    assert tree(project.root) == before


def test_a_file_dated_centuries_away_is_covered(project, session):
    os.utime(project.write("a", "old"), (14e9, 14e9))
    session.turn("echo new > a; touch -d 2400-01-01 a")

    assert session.undo().complete
    assert project.read("a") == "old"


@pytest.mark.parametrize("sign", ["env/CACHEDIR.TAG", "node_modules/x"])
def test_the_users_edit_in_a_folder_that_is_left_out_is_merged(project, session, sign):
    project.write(sign, "")
    project.write(name := f"{os.path.dirname(sign)}/a", LINES)
    session.turn(call("read", path=name), call("edit", path=name, old_text="line 2", new_text="agent"))
    project.write(name, project.read(name) + "mine\n")

    assert session.undo().complete
    assert project.read(name) == LINES + "mine\n"


@pytest.mark.parametrize("mode", ["644", "000"])
def test_a_folder_that_was_barred_is_not_taken_to_be_empty(project, either, mode):
    """No mode bars root, so this shows most when another user runs it."""
    project.write("src/a", "a")
    before = tree(project.root)

    assert paths(either.turn(f"chmod {mode} src").changes) == ["src/"]
    assert either.undo().complete
    assert tree(project.root) == before


def test_a_pipe_in_the_workspace_blocks_nothing(project, session):
    os.mkfifo(project.root / "pipe")

    assert paths(session.turn("mkfifo another; touch a").changes) == ["a"]


def test_an_open_database_is_reverted_only_on_request(project, session):
    with closing(sqlite3.connect(project.root / "app.db", isolation_level=None, check_same_thread=False)) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (x)")

        @tool
        def insert() -> None:
            database.executescript("INSERT INTO t VALUES (1); PRAGMA wal_checkpoint")

        session.thread.configure(tools=[insert])
        session.turn(call("insert"))

        result = session.undo()

        assert {"app.db", "app.db-wal"} <= set(paths(result.uncertain))
        assert result.changes == ()
        assert database.execute("SELECT x FROM t").fetchall() == [(1,)]


def test_outside_the_sandbox_a_change_that_a_command_does_not_name_is_uncertain(project):
    project.write("d/old", "old")
    project.write("script", "echo > unnamed")
    session = Session(project, sandbox="off")
    session.turn(shell("sh script; echo > named; mkdir -p x/y; sed -i s/o/n/ d/*"))

    assert paths(session.undo().uncertain) == ["unnamed"]
    assert project.files() == {"d/old": "old", "script": "echo > unnamed", "unnamed": "\n"}


def test_changes_made_while_two_threads_work_are_uncertain_for_both(project, session):
    inside, go_on = threading.Event(), threading.Event()

    @tool
    def wait() -> None:
        inside.set()
        go_on.wait()

    other = Session(project, tools=[wait])
    project.model.replies(call("wait"))
    waiting = other.thread.send("wait")
    inside.wait()
    session.turn("touch whose")
    project.model.replies("done")
    go_on.set()
    waiting.result.wait(waiting.cancel)

    assert paths(other.undo().uncertain) == paths(session.undo().uncertain) == ["whose"]
    assert set(project.files()) == {"whose"}


def test_threads_that_take_turns_undo_only_their_own_work(project, either):
    other = Session(project)
    either.turn("touch first")
    other.turn("touch second")
    either.turn("touch third")

    either.undo(1)

    assert {name for name in project.files() if "/" not in name} == {"second"}


def test_what_a_hook_does_after_a_call_is_undone_with_it(project):
    def formatter(*_):
        project.write("a.py", project.read("a.py").upper())

    session = Session(project, callbacks={"after_tool": [formatter]})
    session.turn(call("write", path="a.py", content="x = 1"))
    assert project.read("a.py") == "X = 1"

    assert session.undo().complete
    assert project.files() == {}
