"""The store's limits, and what happens at them."""

import fcntl
import os
import re
import sqlite3
import subprocess
import threading
from contextlib import closing
from hashlib import sha256

import pytest

from treadle import Checkpoints, TreadleError
from treadle.base.config.folders import folder_key
from treadle.checkpoints.store import folder_of
from treadle.testing import call, shell

from support.project import Project
from support.undo import Session, paths, sparse, store_size, tree

HUGE = 5_000_000_000
slow = pytest.mark.skipif(not os.environ.get("TREADLE_SLOW_TESTS"), reason="slow: set TREADLE_SLOW_TESTS=1")


def test_a_large_file_is_copied_before_a_call_that_no_observer_sees_and_a_huge_one_asks_once(project):
    large, huge = project.write("large", os.urandom(300_000)), sparse(project, "huge", HUGE)
    old, asked = large.read_bytes(), []
    session = Session(project, checkpoint_file_mb=0.1, on_approval=lambda request: not asked.append(request.reason))
    session.turn("mv large moved", "echo >> moved", "rm moved")

    assert ["huge" in reason and "large" not in reason for reason in asked] == [True]
    assert store_size(project) < 2_000_000 and huge.stat().st_nlink == 1
    session.undo("1.2")
    assert session.undo().complete
    assert large.read_bytes() == old and not (project.root / "moved").exists()


@pytest.mark.parametrize("count", [2_000, pytest.param(50_000, marks=slow)])
def test_a_huge_file_among_many_small_ones_neither_delays_the_turn_nor_fills_the_store(project, count):
    cap = count * 400  # about what the small ones hold
    for folder in range(count // 500):
        (project.root / str(folder)).mkdir()
        for number in range(500):
            (project.root / f"{folder}/{number}").write_text(f"{folder} {number}".ljust(400))
    huge = sparse(project, "huge", HUGE)
    (store := project.home / "checkpoints" / folder_key(project.root)).mkdir(parents=True)
    with (store / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the baseline cannot even begin, and the model is asked all the same
        asked = []
        session = Session(project, checkpoint_store_mb=cap / 1e6, on_approval=lambda r: not asked.append(r.reason))
        session.turn()

    session.turn(f"echo new > 0/0; truncate -s {HUGE} made")
    result = session.undo()
    session.close()

    assert re.search(r"could not bring back .* and [\d,]+ more", asked[0])
    assert (paths(result.changes), paths(result.lost)) == (["0/0"], ["made"])
    assert huge.stat().st_size == (project.root / "made").stat().st_size == HUGE
    assert sum(len(files) for _, _, files in os.walk(project.root)) == count + 2
    assert store_size(project) < cap


def test_undo_lists_a_huge_file_that_it_cannot_restore_and_never_deletes_one(project):
    session = Session(project, on_approval=lambda _: True)
    spoiled = sparse(project, "spoiled", HUGE)
    session.turn(f"truncate -s {HUGE} made; truncate -s {HUGE - 1} spoiled")

    result = session.undo()

    assert (project.root / "made").exists() and spoiled.exists()
    assert paths(result.lost) == ["made", "spoiled"]


@pytest.mark.parametrize(
    ("command", "doomed"),
    [
        ("echo > data/huge", "data/huge"),
        ("cd data && truncate -s 0 hu*", "data/huge"),
        ("cp small data/huge", "data/huge"),
        ("rm -rf vendor", "vendor/lib/.git"),
        ("rm -rf data", "data/huge"),
        ("sed -i s/a/b/ data/huge", "data/huge"),
        ("rm -rf node_modules env small", None),
        ("find . -name '*.pyc' -delete; mv vendor third", None),
        ("head -c 1 data/huge > small", None),
    ],
)
def test_a_command_that_would_plainly_destroy_something_for_good_asks_first(project, command, doomed):
    huge = sparse(project, "data/huge", HUGE)
    for name in ("small", "vendor/lib/.git/HEAD", "node_modules/x", "env/pyvenv.cfg"):
        project.write(name, "x")
    asked = []
    session = Session(project, sandbox="off", on_approval=lambda r: asked.append(r.reason) or len(asked) == 1)
    project.call(shell("touch first"), thread=session.thread)  # The user agrees to work beside the huge file.

    result = project.call(shell(command), thread=session.thread)

    assert [reason.split(". ")[0] for reason in asked[1:]] == [f"Undo could not bring back {doomed}"] * bool(doomed)
    assert result.status == ("denied" if doomed else "success")
    assert not doomed or (huge.stat().st_size == HUGE and (project.root / "vendor").exists())


def test_an_unobserved_call_does_not_run_unasked_beside_data_that_has_no_copy(project):
    huge, session = sparse(project, "data/huge", HUGE), Session(project)
    wipe = call("script", text="find data -type f -exec rm {} +")

    refused = project.call(wipe, thread=session.thread)

    assert refused.status == "denied" and huge.stat().st_size == HUGE
    huge.unlink()
    assert project.call(wipe, thread=session.thread).status == "success"


def test_a_change_made_while_only_an_unconfined_job_runs_is_uncertain(project):
    session = Session(project, sandbox="off")

    def meanwhile(_):
        project.write("whose", "x")
        return call("write", path="certain", content="x")

    session.turn(shell("sleep 600", background=True), meanwhile)

    result = session.undo()

    assert (paths(result.changes), paths(result.uncertain)) == (["certain"], ["whose"])


def test_a_file_that_the_first_release_held_by_a_link_comes_back_and_the_links_go(project, session):
    files = [project.write(name, name * 100_000) for name in ("deleted", "stays")]
    store, ids = folder_of(session.agent.folders, project.root), []
    session.turn("true")
    (store / "large").mkdir()
    for file in files:
        status, data = file.stat(), file.read_bytes()
        ids.append(b"l" + sha256(b"%d %d " % (len(data), status.st_mtime_ns) + data[:65_536] + data[-65_536:]).digest())
        (store / "large" / ids[-1].hex()).hardlink_to(file)
    session.turn("rm deleted")
    session.close()
    with closing(sqlite3.connect(store / "store.sqlite", isolation_level=None)) as database:
        database.execute("UPDATE edits SET old = ?", ((0o100644).to_bytes(4) + ids[0],))

    assert Session(project, resume=True).undo().complete
    assert project.read("deleted") == "deleted" * 100_000
    assert [file.stat().st_nlink for file in files] == [1, 1]


def test_effects_outside_the_workspace_are_said_to_remain(session):
    session.turn("touch ../outside")

    assert session.undo().remains == ("whatever the tool script did outside the workspace",)


def test_the_store_is_private_and_holds_equal_files_once(project, session):
    project.write("a", os.urandom(1_000_000))
    session.turn("for n in 1 2 3 4 5; do cp a $n; done")
    made = list((project.home / "checkpoints").rglob("*"))
    assert made and not [path for path in made if path.stat().st_mode & 0o077]

    session.close()

    assert 1_000_000 < store_size(project) < 1_500_000


def test_the_oldest_turns_are_pruned_and_undo_then_refuses_them(project):
    session = Session(project, checkpoint_store_mb=3)
    versions = []
    for _ in range(12):
        session.turn("head -c 400000 /dev/urandom > a")
        versions.append(tree(project.root))

    with pytest.raises(TreadleError, match="pruned"):
        session.undo(2)
    assert tree(project.root) == versions[-1]
    session.undo(11)
    assert tree(project.root) == versions[9]
    session.close()
    assert store_size(project) < 3_000_000


@pytest.mark.parametrize("settled", [True, False], ids=["old files", "files written just now"])
def test_a_workspace_larger_than_the_store_leaves_room_for_history(project, monkeypatch, settled):
    monkeypatch.setattr("treadle.checkpoints.scan.surely_before", lambda *_: settled)
    for number in range(20):
        project.write(f"data/{number:02}", os.urandom(300_000))
    project.write("main.py", "old")
    session = Session(project, checkpoint_store_mb=3, allow=["confirmed(*)"])
    session.turn("echo new > main.py; rm data/19")

    assert paths(session.undo().lost) == ["data/19"]
    assert project.read("main.py") == "old"
    session.close()
    assert store_size(project) < 3_000_000


def test_a_forked_thread_can_undo_the_turns_that_it_inherited(project, session):
    session.turn("touch a")
    fork = session.agent.resume(session.agent.threads.fork(session.thread.id))

    fork.feature(Checkpoints).undo()

    assert project.files() == {}


@pytest.mark.parametrize("log_stays", [False, True], ids=["closed", "with its log left behind"])
def test_the_cap_holds_for_all_workspaces_together_and_each_keeps_its_latest_turn(project, model, tmp_path, log_stays):
    old = Project(tmp_path / "old", model)
    old.write("wip", "uncommitted")
    old.write("node_modules/patched", "original")
    for place in (old, project):
        session = Session(place, checkpoint_store_mb=3)
        session.turn("head -c 1300000 /dev/urandom > a")
        session.turn("rm -f wip", call("write", path="node_modules/patched", content="changed"))
        left = {file: file.read_bytes() for file in folder_of(session.agent.folders, place.root).glob("store.sqlite*")}
        session.close()
        if log_stays and place is old:  # as after a kill
            for path, data in left.items():
                path.write_bytes(data)

    assert store_size(project) < 2_000_000
    evicted = Session(old, resume=True)
    assert evicted.undo().complete
    assert (old.read("wip"), old.read("node_modules/patched")) == ("uncommitted", "original")
    with pytest.raises(TreadleError, match="pruned, removed"):
        evicted.undo()
    assert Session(project, resume=True).undo(1).complete
    old.close()


def test_turns_run_with_checkpoints_off_are_not_passed_off_as_undone(project):
    session = Session(project, checkpoints=False)
    session.turn("touch a")

    with pytest.raises(TreadleError, match="switched off"):
        session.undo()
    session.undo(files=False)
    assert session.prompts == []


@pytest.mark.parametrize("damage", ["newer", "garbage"])
def test_a_call_does_not_run_when_its_checkpoint_cannot_be_taken(project, session, damage):
    session.turn("touch a")
    session.close()
    (file,) = project.home.glob("checkpoints/*/store.sqlite")
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA user_version = 99")
    if damage == "garbage":
        file.write_bytes(b"garbage" * 1000)

    result = project.call(call("script", text="rm a"), thread=Session(project).thread)

    assert "could not have been undone" in result.output and str(file.parent.parent) in result.output
    assert set(project.files()) == {"a"}
    file.parent.rename(project.root.parent / "set aside")  # at one stroke, since that thread may be trying it again
    assert paths(Session(project).turn("rm a").changes) == ["a"]


def test_only_a_call_that_may_write_waits_for_the_baseline(project, model, session):
    (store := project.home / "checkpoints" / folder_key(project.root)).mkdir(parents=True)
    project.write("a", "x")
    with (store / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        session.turn(call("read", path="a"))

        started = threading.Event()
        session.thread.listen(lambda event: event.type == "tool_started" and started.set())
        model.replies(call("script", text="rm a"))
        turn = session.thread.send("go")
        started.wait()
        session.thread.cancel()
        session.close()

    assert not turn.result.open and set(project.files()) == {"a"}


def test_in_a_home_folder_only_the_folders_that_calls_name_are_copied(model, home):
    project = Project(home, model)
    project.write("Videos/film", os.urandom(3_000_000))
    for name in ("notes", "Documents/tax/form", "Documents/letter", "code/main.py"):
        project.write(name, name)
    asked = []
    session = Session(project, sandbox="off", on_approval=lambda request: not asked.append(request.reason))
    session.turn(
        shell("rm -r notes Documents/tax; mkdir new Documents/new; touch new/a Documents/new/a"),
        shell("cd code && bash -c 'echo $RANDOM > $(echo main.py)'"),
    )

    assert store_size(project) < 2_000_000
    assert session.undo(uncertain=["code"]).complete
    assert [project.read(name) for name in ("notes", "Documents/tax/form", "code/main.py")] == [
        "notes",
        "Documents/tax/form",
        "code/main.py",
    ]
    assert not (home / "new").exists() and not (home / "Documents/new").exists()
    project.close()


def stored(project):
    """Read by another process, since closing one of SQLite's files here would drop this one's locks on it."""
    return subprocess.check_output(["cat", *filter(os.path.isfile, project.home.rglob("*"))])


@pytest.mark.parametrize("in_use", [False, True], ids=["alone", "while another thread has the store open"])
def test_deleting_a_thread_removes_the_contents_that_only_it_needed(project, session, in_use):
    project.write("old", "deleted-by-the-agent")
    if in_use:
        Session(project).points()
    session.turn("rm old; echo draft-one > new", "echo draft-two > new")
    session.turn("rm new")
    session.undo()
    session.redo()
    session.close()
    assert b"deleted-by-the-agent" in stored(project)

    assert project.treadle("threads", "delete", session.thread.id).returncode == 0

    assert not re.search(b"deleted-by-the-agent|draft-", stored(project))


def test_deleting_a_thread_spoils_neither_its_fork_nor_an_older_thread(project, session, tmp_path):
    project.write("a", "first")
    session.turn("touch by-the-older")
    doomed = Session(project)
    doomed.turn("touch shared")
    fork = doomed.agent.threads.fork(doomed.thread.id)
    doomed.turn("printf second > a", "printf third > a")
    doomed.close()

    session.agent.threads.delete(doomed.thread.id)

    assert paths(session.agent.resume(fork).undo().changes) == ["shared"]
    assert session.restore_start(tmp_path / "start") == []
    assert [file.read_text() for file in (tmp_path / "start").iterdir()] == ["first"]
