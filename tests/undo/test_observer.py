"""In the sandbox on Linux, undo knows who wrote each file, and nothing is overwritten unsaved."""

import os
import random
import re
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial
from itertools import count

import pytest

from treadle.base.access import SandboxUnavailable
from treadle.errors import TreadleError
from treadle.runtime.sandbox import ThreadSandbox
from treadle.runtime.undo.tracking import Tracker
from treadle.testing import call, shell

from support.project import Project
from support.sandbox import python
from support.undo import Session, commit, commit_many, fill, paths, sparse, store_size, tree

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the observer")
LINES = "".join(f"line {number}\n" for number in range(12))


@pytest.fixture(params=["bubblewrap", "landlock"])
def start(request, project):
    def start(project=project, **options):
        session = Session(project, sandbox_backend=request.param, **options)
        try:
            session.thread.feature(ThreadSandbox).open().require()
        except SandboxUnavailable as error:
            pytest.skip(str(error))
        return session

    return start


class User:
    """Acts outside the sandbox at an exact point of a command, which waits meanwhile."""

    def __init__(self, project):
        self._root, self._numbers = project.root, count()

    def does(self, action):
        """The shell words at which it happens."""
        pipes = [self._root / f"{name}.{number}.pipe" for number in [next(self._numbers)] for name in ("go", "done")]
        for pipe in pipes:
            os.mkfifo(pipe)

        def act():
            pipes[0].read_bytes()
            try:
                action()
            finally:
                pipes[1].write_bytes(b"")

        threading.Thread(target=act, daemon=True).start()
        return f": > {pipes[0]}; cat {pipes[1]}"


@pytest.fixture
def user(project):
    return User(project)


def files(project):
    return {path: content.decode() for path, (_, content) in tree(project.root).items() if isinstance(content, bytes)}


def append(file, text):
    with file.open("a") as stream:
        stream.write(text)


@pytest.mark.parametrize("size", [0, 150], ids=["walked", "watched"])
def test_every_kind_of_change_by_a_command_is_undone_without_a_question(project, start, size):
    fill(project, size)
    for name in ("a", "b", "c", "d", "e", "f", "g", "src/deep/x", "src/y", "old/z", "linked/real"):
        project.write(name, LINES + name)
    (project.root / "link").symlink_to("linked")
    (project.root / "twin").hardlink_to(project.root / "g")
    mapping = "import mmap, os; f = open('e', 'r+b'); mmap.mmap(f.fileno(), 0)[:1] = b'!'; os.truncate('f', 3)"
    scripts = [
        "sed -i s/line/LINE/ a; echo 1 >> b; echo 2 >> b; chmod 600 c; echo > d 2> d; echo more >> twin",
        f"{python(mapping)}; echo new > link/real; cd src/deep; echo up > ../y; echo own > /proc/self/cwd/x",
        "mv src lib; echo more >> lib/deep/x; mkdir src; touch src/y; rm -r old; ln -s a s; ln c h; chmod 700 linked",
        "exec 3> open; mv open renamed; echo late >&3; echo x > $TMPDIR/t; mv $TMPDIR/t b; touch -m -d 2001-01-01 c",
        "mkdir -p x/y; tar cf x/t.tar lib s; tar xf x/t.tar -C x/y; cp -a lib x; mv x/lib x/y/lib2",
    ]
    before, session = tree(project.root), start()
    session.turn(*map(shell, scripts))
    after = tree(project.root)

    assert (result := session.undo()).complete, result.describe()
    assert tree(project.root) == before
    assert session.redo().complete
    assert tree(project.root) == after


def test_files_that_were_written_just_now_are_the_agents_alone_to_change(project, start, monkeypatch):
    """On a quick machine, a whole step fits in the tick in which a file's change time says nothing."""
    monkeypatch.setattr("treadle.checkpoints.scan.surely_before", lambda *_: False)
    for name in ("a", "b", "c"):
        project.write(name, LINES)
    before, session = tree(project.root), start()
    session.turn(shell("sed -i s/line/LINE/ a; mv b c"))

    assert (result := session.undo()).complete, result.describe()
    assert tree(project.root) == before


def test_what_the_user_does_during_a_command_is_kept(project, start, user):
    for name in ("saved", "deleted", "then-changed", "then-made-again"):
        project.write(name, LINES)

    def work():
        for name in ("saved", "new", "made/new", "then-changed"):
            project.write(name, "mine")
        for name in ("deleted", "then-made-again"):
            (project.root / name).unlink()

    session = start()
    finished = session.turn(
        shell(f"mkdir made; touch made/a; {user.does(work)}; echo | tee then-{{changed,made-again}}")
    )

    assert paths(finished.changes) == ["made/a", "then-changed", "then-made-again"]
    assert session.undo().complete
    assert files(project) == dict.fromkeys(("saved", "new", "made/new", "then-changed"), "mine")


@pytest.mark.parametrize(
    "script",
    ["echo agent >> a; USER", "exec 3>> a; USER", "sed -i s/line/agent/ a; USER", "mv d e; USER", "rm a; USER"],
)
def test_a_file_that_both_change_at_once_keeps_the_users_part(project, start, user, script):
    for name in ("a", "d/a"):
        project.write(name, LINES)
    file = project.root / ("e/a" if "mv" in script else "a")
    session = start()
    session.turn(shell(script.replace("USER", user.does(lambda: append(file, "mine\n")))))

    session.undo()

    assert file.read_text().endswith("mine\n")


def test_what_the_agent_wiped_out_of_a_file_that_both_were_writing_comes_back(project, start, user):
    file, session = project.write("a", "old\n"), start()
    session.turn(shell(f"exec 3>> a; echo agent >&3; {user.does(lambda: append(file, 'mine'))}; exec 3>&-; echo > a"))

    assert paths(session.undo().uncertain) == ["a"]
    assert file.read_text() == "old\nagent\nmine"
    assert session.undo(1, conversation=False, uncertain=True).complete
    assert file.read_text() == "old\n"


def test_a_turn_opens_each_folder_a_few_times_however_deep_it_lies(project, start, monkeypatch):
    monkeypatch.setattr(Tracker, "_after_lull", lambda _: None)  # Each stall of the command would add a scan.
    session, opened, depth = start(), [], 150
    real = os.open
    monkeypatch.setattr(os, "open", lambda path, *rest, **more: opened.append(path) or real(path, *rest, **more))

    session.turn(
        shell(f"mkdir -p {'d/' * depth}"), shell("find d -type d -exec sh -c 'for d; do : > $d/f; done' - {} +")
    )

    assert len(session.undo(preview=True).changes) == depth
    assert opened.count("d") < 30 * depth


def test_a_database_that_the_users_app_has_open_is_theirs_unless_the_agent_writes_it_too(project, start, user):
    with closing(sqlite3.connect(project.root / "app.db", isolation_level=None, check_same_thread=False)) as database:
        database.execute("CREATE TABLE t (x)")
        insert = "INSERT INTO t VALUES (1)"
        session = start()
        session.turn(shell(user.does(lambda: database.execute(insert))))
        assert (result := session.undo()).complete and not result.changes

        session.turn(
            shell(python(f"import sqlite3; sqlite3.connect('app.db', isolation_level=None).execute({insert!r})"))
        )
        assert paths(session.undo().uncertain) == ["app.db"]
        assert len(database.execute("SELECT x FROM t").fetchall()) == 2


@pytest.mark.parametrize("app", ["runs", "crashed"])
def test_a_database_is_not_reverted_under_the_log_of_the_users_later_writes(project, start, app):
    insert = "import os, sqlite3; c = sqlite3.connect('db', isolation_level=None); c.executescript('{}'); {}".format
    run = partial(subprocess.run, cwd=project.root, check=True)
    run([sys.executable, "-c", insert("PRAGMA journal_mode = WAL; CREATE TABLE t (x)", "c.close()")])
    session = start()
    session.turn(shell(python(insert("INSERT INTO t VALUES (zeroblob(30000))", "c.close()"))))
    code = insert("INSERT INTO t VALUES (1)", "print(flush=True); input(); os._exit(0)")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=project.root, **pipes) as process:
        process.stdout.readline()
        if app == "crashed":
            process.communicate(b"\n")

        result = session.undo(uncertain=True)

        assert paths(result.conflicts) == ["db"]
        with closing(sqlite3.connect(project.root / "db")) as database:
            assert database.execute("SELECT length(x) FROM t").fetchall() == [(30000,), (1,)]
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_undo_does_not_take_a_file_from_under_the_users_program_and_does_from_under_a_job(project, start):
    log, session = project.write("log", "old\n"), start()
    job = shell("exec 3> job.log; echo job >&3; mkdir began; sleep 600", background=True)
    session.turn(job, shell("echo agent >> log; until [ -e began ]; do sleep 0.01; done"))

    with log.open("a") as stream:
        result = session.undo()
        stream.write("user\n")

    assert paths(result.uncertain) == ["log"]
    assert files(project) == {"log": "old\nagent\nuser\n"}


def test_a_jobs_open_file_stays_its_own_if_a_lull_comes_just_as_its_call_ends(project, start, monkeypatch):
    follow = Tracker._follow_jobs
    monkeypatch.setattr(Tracker, "_follow_jobs", lambda self, *rest: (self._after_lull(), follow(self, *rest)))
    session = start()
    session.turn(shell("exec 3> job.log; sleep 600 &"))

    result = session.undo()

    assert result.complete and files(project) == {}
    assert result.remains == ("a job that still runs, and may change files again",)


def test_redo_does_not_take_a_file_from_under_the_users_program(project, session):
    log = project.write("log", "old")
    session.turn("echo new | tee log other")
    session.undo()

    with log.open("a"), pytest.raises(TreadleError, match="is writing to log"):
        session.redo()

    assert files(project) == {"log": "old"}
    assert session.redo().complete and files(project) == {"log": "new\n", "other": "new\n"}


def test_a_write_through_a_hard_link_is_undone_wherever_that_lies(project, start):
    for name in ("small", "large", "later"):
        project.write(f"lib/{name}", name * (1 if name == "small" else 50_000))
    project.write("node_modules/lib/own", "own")
    for name in ("small", "large"):
        (project.root / "node_modules/lib" / name).hardlink_to(project.root / "lib" / name)
    before, session = tree(project.root / "lib"), start(checkpoint_file_mb=0.1)
    session.turn(shell("echo | tee node_modules/lib/{own,small,large}; ln lib/later new; echo > new"))

    assert (result := session.undo()).complete, result.describe()
    assert tree(project.root / "lib") == before
    assert project.read("node_modules/lib/small") == "small"


def test_undo_keeps_holes_and_extended_attributes(project, start):
    holes, tagged, session = sparse(project, "holes", 20_000_000), project.write("tagged", "old"), start()
    try:
        os.setxattr(tagged, "user.tag", b"mine")
    except OSError as error:
        pytest.skip(str(error))
    session.turn(shell("rm holes; echo new > tagged"))

    assert session.undo().complete

    assert holes.read_bytes() == b"start".ljust(20_000_000, b"\0") and holes.stat().st_blocks * 512 < 2_000_000
    assert (tagged.read_text(), os.getxattr(tagged, "user.tag")) == ("old", b"mine")


def test_a_background_jobs_changes_are_undone_and_the_users_beside_them_are_not(project, start):
    project.write("a", "old")
    for name in ("go", "done"):
        os.mkfifo(project.root / name)
    session = start()
    session.turn(shell("cat go; echo job | tee a new; : > done; sleep 600", background=True))
    project.write("mine", "mine")
    (project.root / "go").write_bytes(b"")
    (project.root / "done").read_bytes()
    session.close()

    assert Session(project, resume=True).undo().complete
    assert files(project) == {"a": "old", "mine": "mine"}


def test_two_threads_that_work_at_once_each_undo_their_own(project, start, user):
    first, second = start(), start()

    def meanwhile():
        project.write("mine", "mine")
        second.turn(shell("echo > second"))
        project.model.replies("done")

    project.model.replies(shell(f"echo > first; {user.does(meanwhile)}; echo > last"))
    first.thread.run("go")

    assert (result := first.undo()).complete and paths(result.changes) == ["first", "last"]
    assert (result := second.undo()).complete and paths(result.changes) == ["second"]
    assert files(project) == {"mine": "mine"}


@pytest.mark.parametrize(
    "step",
    [
        shell("sed -i s/a/b/ big"),
        shell(python("open('big', 'r+').write('x')")),
        shell("cp -p big $TMPDIR/t; printf x | dd of=big seek=200 conv=notrunc; touch -r $TMPDIR/t big"),
        shell("mv big moved"),
        call("write", path="big", content="small"),
    ],
)
def test_a_large_file_is_saved_when_it_is_about_to_change_and_bears_no_mark(project, start, step):
    big = project.write("big", b"a" + os.urandom(1_000_000).hex().encode())
    before, session = tree(project.root), start(checkpoint_file_mb=0.1)
    session.turn(shell("true"), call("read", path="big"))
    assert store_size(project) < 1_000_000 and big.stat().st_nlink == 1
    session.turn(step)
    after = tree(project.root)

    assert session.undo().complete
    assert tree(project.root) == before and big.stat().st_nlink == 1
    assert session.redo().complete
    assert tree(project.root) == after


@pytest.mark.parametrize("answer", ["deny", "once"])
def test_a_script_waits_for_the_users_word_before_it_destroys_what_cannot_be_saved(project, start, answer):
    huge, asked = sparse(project, "huge", 5_000_000_000), []
    project.write("clean.sh", "touch made; : > huge")
    session = start(on_approval=lambda request: asked.append(request.reason) or answer == "once")

    result = project.call(shell("sh clean.sh"), thread=session.thread)

    assert asked == ["Undo could not bring back huge."]
    assert (huge.stat().st_size > 0) == ("could not have been undone" in result.output) == (answer == "deny")
    assert paths(session.undo().lost) == ([] if answer == "deny" else ["huge"])
    assert not (project.root / "made").exists()


def test_no_file_is_beyond_undo_for_its_folder(project, start, monkeypatch):
    monkeypatch.setattr("treadle.checkpoints.scan.MAX_COVERED_PATHS", 12)
    project.write(".gitignore", "build/\ndata/\n")
    project.write(".pixi/config.toml", "tracked")
    commit(project)
    for number in range(20):
        project.write(f"data/{number}", os.urandom(100_000))
    for name in ("build/notes.txt", "src/far/past/the/limit", "src/far/gone/a", "node_modules/x/index.js"):
        project.write(name, name)
    before, session = tree(project.root), start(checkpoint_store_mb=3)
    session.turn(
        shell("echo | tee .pixi/* build/* data/7 src/far/past/the/{limit,new} node_modules/x/*; rm -r src/*/gone")
    )

    result = session.undo()

    assert result.complete and result.remains == ("whatever commands changed in node_modules/, which can be rebuilt",)
    assert {path for path, _ in before.items() ^ tree(project.root).items()} == {"node_modules/x/index.js"}


def test_a_deleted_environment_is_named_and_not_brought_back_empty(project, start):
    project.write(".venv/pyvenv.cfg", "")
    session = start()
    session.turn(shell("rm -r .venv"))

    assert ".venv/ is gone, and can be rebuilt" in session.undo().remains
    assert tree(project.root) == {}


def test_in_a_home_folder_whatever_a_script_changes_is_covered(model, home, start):
    with closing(Project(home, model)) as project:
        for name in ("Documents/tax/form", "code/main.py"):
            project.write(name, name)
        project.write("tidy.sh", "rm -r Documents/tax; echo | tee code/main.py code/new")
        session = start(project)
        session.turn(shell("sh tidy.sh"))

        assert session.undo().complete
        assert [project.read(name) for name in ("Documents/tax/form", "code/main.py")] == [
            "Documents/tax/form",
            "code/main.py",
        ]
        assert not (home / "code/new").exists()


def test_thousands_of_changes_are_recorded_whole(project, start):
    commit_many(project)
    before, session = tree(project.root), start()
    session.turn(shell("cp -r bulk copy"), shell("sed -i s/file/FILE/ copy/*/* bulk/[0-4]/*"), shell("rm -r bulk"))

    assert session.undo().complete
    assert tree(project.root) == before


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change another user's files")
def test_undo_keeps_owners(project, start):
    names = ("edited", "replaced", "gone/file")
    for path in (*(project.write(name, name) for name in names), project.root / "gone", project.root):
        os.chown(path, 1234, 5678)
    session = start()
    session.turn(shell("echo > edited; echo > new; mv new replaced; rm -r gone"))

    assert session.undo().complete
    assert {(path.stat().st_uid, path.stat().st_gid) for path in project.root.rglob("*")} == {(1234, 5678)}


WRITER = """
import os, random, sys
chance = random.Random(sys.argv[1])
for number, line in enumerate(sys.stdin):
    name, word = line.strip(), f"user{number}.\\n"
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    if chance.random() < 0.5:
        with open(name, "a") as file:
            file.write(word)
    else:  # as editors save
        with open(name + "~", "w") as draft:
            draft.write((open(name).read() if os.path.exists(name) else "") + word)
        os.replace(name + "~", name)
    print(word, end="", flush=True)
"""


@pytest.mark.parametrize("seed", range(3))
def test_a_second_process_that_writes_during_commands_never_has_a_byte_lost_or_reverted(project, start, user, seed):
    chance, shared, private = random.Random(seed), ("a", "b", "c", "d/a", "d/b", "n/a"), ("p/a", "p/b", "p/q/c")
    for name in (*shared[:-1], *private[:-1]):
        project.write(name, LINES + name + "\n")
    fill(project, 150 * (seed % 2))
    written, session = {}, start()
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", WRITER, str(seed)], cwd=project.root, **options) as writer:

        def write(name):
            print(name, file=writer.stdin)
            written[writer.stdout.readline().strip()] = name

        def action():
            if chance.random() < 0.35:
                return user.does(partial(write, chance.choice(shared)))
            name, other = chance.sample(chance.choice((shared, private)), 2)
            changes = (f"echo agent >> {name}", f"echo agent > {name}", f"sed -i 2s/^/agent/ {name}", f"rm {name}")
            change = chance.choice((*changes, f"mv {name} {other}", f"exec 3>> {name}", f"cp {other} {name}"))
            return f"mkdir -p n p/q; {change}".replace("agent", f"agent{chance.getrandbits(32)}")

        for _ in range(8):
            before = tree(project.root)
            written.clear()
            steps = ["; ".join(action() for _ in range(chance.randint(1, 6))) for _ in range(chance.randint(1, 3))]
            session.turn(*(shell(f"{step}; true") for step in steps))
            standing = set(re.findall(r"user\d+\.", str(files(project))))

            result = session.undo()

            words, after = set(re.findall(r"user\d+\.", str(files(project)))), tree(project.root)
            named = set(paths((*result.uncertain, *result.conflicts)))
            assert standing <= words, steps
            assert all(word in words or name in named for word, name in written.items()), steps
            assert named <= set(shared) and not result.lost, steps
            assert [after.get(name) for name in private] == [before.get(name) for name in private], steps
            assert written or (result.complete and after.items() >= before.items()), steps
