"""The user who saves files while the agent works, and the undo that ends a run, which may be killed too."""

import os
import re
import signal
from contextlib import closing, suppress

from treadle import TreadleError

from faults.checks import require
from faults.page import Site, undo_form

SHARED = "appended.txt"
"""The agent adds lines at its end, and the user overwrites others."""
IN_WORKSPACE = r"^[^/\d]"
"""Undo names a path from its open folder."""
USERS = ("later.txt", "notes.txt", "mine")


def save(root, how, mark):
    """One of the ways in which editors and programs write. On a full disk it fails, as theirs would."""
    with suppress(OSError):
        if how == "new":
            (root / "mine").mkdir(exist_ok=True)
            (root / "mine" / mark).write_text(mark)
        elif how == "in place":
            (root / "notes.txt").write_text(mark)
        elif how == "by renaming":
            (root / "mine").mkdir(exist_ok=True)
            (root / "mine/draft").write_text(mark)
            os.replace(root / "mine/draft", root / "notes.txt")
        else:
            with (root / SHARED).open("r+") as file:
                file.seek(int(mark[-3:]) * len(f"{mark}\n"))
                file.write(mark)


def undo_everything(run):
    """Go back to before the first turn. What the user saved stays, and whatever else stays is named."""
    dice, point = run.dice, len(run.imported) + 1
    through_page, fuse = "face: page" in run.story, dice.choice((0, dice.randint(1, 4)))
    saves_meanwhile, redoes = dice.random() < 0.5, dice.random() < 0.15
    careful = "user" in run.verbs  # after a second writer, an uncertain change may really be the user's
    before = run.project.files()
    run.count(f"undo{' through the page' if through_page else ''}{' after a second writer' if careful else ''}")
    doubts = [] if careful else ["--uncertain", "--keep", "later.txt"]
    command = ["undo", point, "--thread", run.thread, *doubts]
    if through_page:
        said, killed = _through_page(run, point, fuse, careful)
    else:
        said, killed = _by_command(run, command, fuse)
    if killed:
        run.count("undo killed" + (" halfway" if before != run.project.files() != _wanted(run) else ""))
        if saves_meanwhile:
            save(run.project.root, "in place", "saved after the kill")
            before["notes.txt"] = "saved after the kill"
        # If it died with only its report left to print, there is no undo to finish.
        said = _by_command(run, command, 0)[0] or _by_command(run, [*command, "--files", "--dry-run"], 0)[0]
    _check(run, before, said, careful)
    if redoes:
        run.count("redo")
        command = ["redo", "--thread", run.thread]
        if _by_command(run, command, fuse)[1]:
            run.count("redo killed")
            _by_command(run, command, 0)
        require(not (differing := _differing(run.project.files(), before)), "lost file", f"redo left {differing}")


def _by_command(run, command, fuse):
    """What it printed, and whether it was killed."""
    with run.fuse(fuse, IN_WORKSPACE):
        done = run.project.treadle(*command)
    run.outputs.append(done.stdout)
    return done.stdout, done.returncode == -signal.SIGALRM


def _through_page(run, point, fuse, careful):
    with closing(Site(run)) as site:
        shown, offered = undo_form(site, point)
        agreed = [] if careful else [path for path in offered if path != "later.txt"]
        with run.fuse(fuse, IN_WORKSPACE):  # which the host lights
            try:
                return site.post(
                    f"threads/{run.thread}/undo", shown=shown, to=point, talk=True, uncertain=agreed
                ), False
            except TreadleError as error:
                require(fuse, "refused", error)
                return "", True


def _is_users(name):
    return name.partition("/")[0] in USERS


def _wanted(run, before=None):
    """The first files, with all that the user has saved."""
    before = before or run.project.files()
    own = {name: text for name, text in before.items() if _is_users(name)}
    return run.files | own | {SHARED: re.sub(r"call-\d+\n", "", before[SHARED])}


def _differing(files, wanted):
    return sorted(name for name in {*files, *wanted} if files.get(name) != wanted.get(name))


def _check(run, before, said, careful):
    files, evidence = run.project.files(), f"{said}{(run.folder / 'stderr').read_text()}"
    differing = _differing(files, _wanted(run, before))
    lost = [
        *filter(_is_users, differing),
        *(it for it in re.findall(r"user-\d+", before[SHARED]) if it not in files[SHARED]),
    ]
    require(not lost, "lost save", f"undo took back {lost}: {evidence}")
    require(careful or not differing, "lost file", f"undo left {differing}: {evidence}")
    named = " ".join(re.findall(r"(?:uncertain|conflict|Left alone:) .*", said))
    require(all(name in named for name in differing), "silent undo", f"it left {differing}: {evidence}")
    require(run.upset(0) or set(differing) <= {SHARED}, "needless doubt", f"it left {differing}: {evidence}")
    require("Traceback" not in evidence, "crash", evidence)
