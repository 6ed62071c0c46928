"""Nothing is lost, however agent, user, undo, redo and `kill -9` follow each other."""

import random
import re
import shutil
from contextlib import closing, contextmanager
from itertools import count

import pytest

from treadle import TreadleError

from support.killing import Killer
from support.undo import Session, commit, commit_many, fill, paths, tree

NAMES = ("a", "b", "d/a", "d/e/a", "f/a")
BLANK = "".join(f"slot {number}\n--{number}\n" for number in range(6))


@pytest.fixture
def killer(project):
    with closing(Killer(project.root)) as killer:
        yield killer


@contextmanager
def resumed(project):
    with closing(Session(project, resume=True, sandbox="off")) as session:
        yield session


def test_an_undo_killed_at_any_moment_is_finished_by_the_next(project, killer):
    for name in ("edited", "merged", "gone/deep/file", "swapped"):
        project.write(name, BLANK + name)
    (project.root / "gone").chmod(0o750)
    project.write("app/node_modules/x", "left out")
    before = tree(project.root)
    with closing(Session(project)) as session:
        session.turn(prompt="one")
        session.turn(
            "sed -i 's/slot 1/agent/' edited merged; rm -r gone swapped; mkdir swapped; touch swapped/x new both",
            "mv app web",
        )
    project.write("merged", project.read("merged") + "mine")
    project.write("both", "mine\n")
    after = tree(project.root)
    before["both"] = after["both"]
    before["merged"] = (after["merged"][0], before["merged"][1] + b"mine")

    for at in count(12, 3):
        killed = killer.run(at, "undo")
        with resumed(project) as session:
            if killed and session.prompts != ["one"]:
                assert paths(session.undo().conflicts) == ["both"]
            assert (tree(project.root), session.prompts) == (before, ["one"])
            session.redo()
            assert (tree(project.root), session.prompts) == (after, ["one", "go"])
        if not killed:
            break
    assert at > 60


def test_a_turn_killed_at_any_moment_can_be_undone_and_leaves_git_as_it_was(project, killer):
    project.write("sub/file", "in the submodule")
    for words in (("init", "-q"), ("add", "."), ("commit", "-qm", "sub")):
        project.git("-C", "sub", *words)
    project.write("partly", "committed")
    project.git("init", "-q")
    project.git("submodule", "add", "-q", "./sub", "sub")
    commit(project)
    project.write("partly", "stashed")
    project.git("stash", "-q")
    project.write("partly", "staged")
    project.git("add", "partly")
    project.write("partly", "staged, and more")
    with closing(Session(project)) as session:
        session.turn()
    before, ran = tree(project.root, git=True), 0

    for at in count(1, 5):
        killed = killer.run(at, "turn", "echo agent | tee partly sub/file new")
        with resumed(project) as session:
            if tree(project.root, git=True) != before:
                ran += 1
                session.undo(uncertain=True)
        assert tree(project.root, git=True) == before
        if not killed:
            break
    assert ran > 2


def test_what_changed_after_a_kill_is_not_reverted_unasked(project, killer):
    with closing(Session(project)) as session:
        session.turn()
    assert killer.run(0, "turn", "touch agents; kill -9 $PPID")
    project.write("mine", "written the next day")

    with resumed(project) as session:
        assert paths(session.undo().uncertain) == ["agents", "mine"]
    assert set(project.files()) == {"agents", "mine"}


class Story:
    """Every write is a word that was never used before, so that it can be looked for later."""

    def __init__(self, project, killer, seed):
        self.project, self.killer, self.random = project, killer, random.Random(seed)
        self.numbers = count()
        self.session = Session(project, sandbox="off")
        self.session.turn()
        self.untouched_since = []
        """The tree before each of the latest turns, for as long as the user has changed nothing."""
        self.written_since_undo = set()

    def words(self):
        return set(re.findall(r"user\d+\.", " ".join(str(content) for _, content in tree(self.project.root).values())))

    def kill(self, *action):
        self.session.close()
        killed = self.killer.run(self.random.randrange(1, 90), *action)
        self.session = Session(self.project, resume=True, sandbox="off")
        return killed

    def script(self):
        name, other, word = *self.random.sample(NAMES, 2), f"agent{next(self.numbers)}."
        fresh = f"mkdir -p $(dirname {name}); rm -f {name}"
        return self.random.choice([
            *[f"[ -L {name} ] || sed -i '{self.random.choice((1, 3, 5, 7))}s/$/ {word}/' {name} || true"] * 4,
            f"{fresh}; printf '{BLANK}{word}' > {name}",
            f"mkdir -p $(dirname {other}); mv {name} {other} || true",
            f"{fresh}; ln -s {word} {name}",
            f"chmod {self.random.choice((600, 644, 755))} {name} || true",
            f"rm -rf {self.random.choice((name, 'd', 'd/e'))}",
        ])  # fmt: skip

    def agent_works(self):
        self.untouched_since.append(tree(self.project.root))
        self.session.turn(*(self.script() for _ in range(self.random.randint(1, 3))))

    def agent_is_killed(self):
        before, turns = tree(self.project.root), self.session.thread.state.turns
        self.kill("turn", self.script())
        self.session.diff()
        self.untouched_since += [before] * (self.session.thread.state.turns - turns)

    def user_works(self):
        file, word = self.project.root / self.random.choice(NAMES), f"user{next(self.numbers)}."
        self.untouched_since.clear()
        if self.random.random() < 0.15 or file.is_symlink():
            file.unlink(missing_ok=True)
        elif self.random.random() < 0.05:
            shutil.rmtree(self.project.root / "d", ignore_errors=True)
        else:
            lines = (file.read_text() if file.exists() else BLANK).split("\n")
            lines[self.random.choice((6, 8, 10))] += f" {word}"
            self.project.write(file, "\n".join(lines))
            self.written_since_undo.add(word)

    def user_undoes(self):
        turns = [point for point in self.session.points() if not point.step]
        if not turns:
            return
        back = self.random.randint(1, min(3, len(turns)))
        before, words, prompts = tree(self.project.root), self.words(), self.session.prompts
        wish = {"to": turns[-back].name, "uncertain": True}
        if self.random.random() < 0.7 or (self.kill("undo", wish) and turns[-back].name in self.point_names()):
            self.session.undo(**wish)

        assert words <= self.words()
        if back <= len(self.untouched_since):
            assert tree(self.project.root) == self.untouched_since[-back]
        if self.random.random() < 0.4:
            if self.random.random() < 0.6 or (self.kill("redo") and turns[-back].name not in self.point_names()):
                self.session.redo()
            assert (tree(self.project.root), self.session.prompts) == (before, prompts)
        else:
            del self.untouched_since[-back:]
            self.written_since_undo.clear()

    def user_redoes(self):
        words = self.words() & self.written_since_undo
        try:
            self.session.redo()
        except TreadleError as error:
            assert "nothing to redo" in str(error)
        else:
            self.untouched_since.clear()
        assert words <= self.words()

    def point_names(self):
        return [point.name for point in self.session.points()]


@pytest.mark.parametrize("seed", range(4))
def test_no_byte_is_lost_among_agent_user_undo_redo_and_kills(project, killer, monkeypatch, seed):
    for name in NAMES:
        project.write(name, BLANK + name)
    if seed % 2:  # the workspace is watched
        fill(project, 70)
    if seed % 4 > 1:  # at first, only git holds the files
        monkeypatch.setattr("treadle.checkpoints.git.FEW_FILES", 0)
        commit_many(project, count=0)
    story = Story(project, killer, seed)
    moves = (story.agent_works, story.agent_is_killed, story.user_works, story.user_undoes, story.user_redoes)

    for move in story.random.choices(moves, (6, 1, 4, 4, 1), k=45):
        move()
