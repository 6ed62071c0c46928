"""What release 0.1.0 stored opens whole. `make_fixture.py` tells the story of the two threads."""

import json
import os
import tarfile
import zlib
from pathlib import Path

import pytest
from release.make_fixture import KEY, ROOT, START

from treadle import Checkpoints, Compaction, Permissions
from treadle.testing import assert_replays, call, shell

ARCHIVE = Path(__file__).with_name("0.1.0.tar.xz")
LONG, KILLED = "A long thread", "Stage the greeting"
BY_THE_KILLED = {"half.txt": "half\n"}
AS_STORED = {
    "greeting.txt": "hello\nthere\n",
    "notes.txt": "delegated\n",
    "out/log.txt": "built\n",
    "run.sh": "echo run\n",
    **BY_THE_KILLED,
}


@pytest.fixture(autouse=True)
def unpacked(project, tmp_path):
    """As after a restore from a backup: each file has a new inode and change time, and the repository is new."""
    # The release's own formula: if the code's changes, it no longer finds what is stored.
    key = f"project-{zlib.crc32(bytes(project.root)):08x}"
    places = {"home": project.home, "project": project.root, "saved": tmp_path / "saved"}
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            top, _, rest = member.name.replace(KEY, key).partition("/")
            path = places[top] / rest
            if member.isdir():
                path.mkdir(exist_ok=True)
            else:
                data = archive.extractfile(member).read()
                moves = top == "home" and path.suffix in (".json", ".jsonl")  # a saved folder replays anywhere
                path.write_bytes(data.replace(ROOT.encode(), bytes(tmp_path)) if moves else data)
                os.utime(path, (member.mtime, member.mtime))
            path.chmod(member.mode)
    project.git("init", "-q")


@pytest.fixture
def ids(project):
    return {thread.title: thread.id for thread in project.agent().threads.list()}


@pytest.fixture
def long(project, ids):
    return project.agent().resume(ids[LONG])


def changes(report):
    return {change.path: change.kind for change in report.changes}


def test_the_threads_are_listed_by_title_and_can_be_searched(project, ids):
    listed = project.treadle("threads", "--json").stdout.splitlines()

    assert [json.loads(line)["title"] for line in listed] == [KILLED, LONG]
    assert [thread.id for thread in project.agent().threads.search("risky")] == [ids[KILLED]]


def test_a_thread_in_format_1_resumes_with_its_summary_plan_pins_and_profile(project, model, ids):
    header = project.agent().threads.path(ids[LONG]).read_text().partition("\n")[0]
    assert json.loads(header)["version"] == 1
    thread = project.agent().resume(ids[LONG])
    model.replies(call("write", path="new.txt", content="new\n"), "I may only plan.")

    assert thread.run("Write a file").text == "I may only plan."

    sent = "\n".join(message.text for message in model.requests[0].messages)
    for part in ("The greeting was changed, and the project tidied.", "Never edit vendor/", "Greet", "Tidy"):
        assert part in sent
    assert "Sign it" not in sent
    assert thread.feature(Compaction).pins == ("Never edit vendor/",)
    assert thread.settings.profile == "plan"
    assert project.files() == AS_STORED


def test_each_turn_has_its_changes(long):
    turns = {point.label: changes(point) for point in long.feature(Checkpoints).points() if not point.step}

    assert turns == {
        "Change the greeting": {"greeting.txt": "modified"},
        "Tidy up": {"old.txt": "deleted", "out/log.txt": "added", "run.sh": "modified"},
        "Delegate the notes": {"notes.txt": "added"},
    }


def test_the_diff_shows_what_the_files_held(project, ids):
    diff = project.treadle("diff", "--thread", ids[LONG]).stdout

    for part in (" hello\n-world\n+there\n", "-obsolete\n", "+built\n", "+delegated\n", "new mode 100755\n"):
        assert part in diff
    assert "signed" not in diff


def test_the_stored_undo_is_redone(project, long):
    report = long.redo()

    assert report.complete
    assert changes(report) == {"greeting.txt": "modified", "notes.txt": "deleted"}
    assert project.read("greeting.txt") == "hello\nthere\nsigned\n"
    assert "notes.txt" not in project.files()
    assert long.state.messages[-1].text == "Signed."


def test_undo_goes_back_through_the_compaction_to_the_first_files(project, long):
    assert long.undo(1).complete

    assert project.files() == START | BY_THE_KILLED
    assert (project.root / "run.sh").stat().st_mode & 0o777 == 0o644
    assert long.redo().complete
    assert project.files() == AS_STORED


def test_a_new_turn_is_added_to_the_old_ones_and_undone_with_them(project, model, long):
    long.configure(profile="default")
    model.replies(shell("echo again >> greeting.txt"), "Added.")
    assert changes(long.run("Add a line")) == {"greeting.txt": "modified"}
    long.close()

    again = project.agent().resume(long.id)

    assert again.state.messages[-1].text == "Added."
    assert again.undo(1).complete
    assert project.files() == START | BY_THE_KILLED


def test_the_sub_agent_takes_more_work(project, model, long):
    (journal,) = project.home.glob("threads/*/agents/*.jsonl")
    long.configure(profile="default")
    model.replies(call("agent", task="Anything else?", resume=journal.stem), "Nothing.", "done")

    long.run("Ask again")

    sent = "\n".join(message.text for message in model.requests[1].messages)
    assert "Write the notes" in sent
    assert "Notes written." in sent
    assert model.results[-1].output.startswith("Nothing.")


def test_the_killed_turn_goes_on_and_what_its_call_did_is_uncertain(project, model, ids):
    thread = project.agent().resume(ids[KILLED])
    model.replies("Recovered.")

    assert thread.run().text == "Recovered."

    assert "unknown" in model.results[-1].output
    assert [caveat.path for caveat in thread.undo(2, preview=True).uncertain] == ["half.txt"]
    assert changes(thread.undo(2, uncertain=True)) == {"half.txt": "deleted"}
    assert "half.txt" not in project.files()


def test_the_projects_grant_still_allows_its_command(project):
    thread = project.agent(personal=True).thread()

    assert project.call(shell("git add notes.txt"), thread=thread).status == "success"

    assert project.git("ls-files") == "notes.txt\n"
    assert [(grant.rule, grant.reach) for grant in thread.feature(Permissions).grants()] == [("git commit", "project")]


@pytest.mark.parametrize("format", ["markdown", "html", "atif"])
def test_an_export_has_the_whole_story(project, ids, format):
    exported = project.treadle("export", ids[LONG], "--format", format)

    assert exported.returncode == 0, exported.stderr
    for part in ("Change the greeting", "Edited greeting.txt", "not one JSON object", "rm old.txt", "Notes written."):
        assert part in exported.stdout


def test_the_saved_folder_replays_without_its_broken_call(project, tmp_path):
    replayed = project.treadle("replay", tmp_path / "saved")

    assert replayed.returncode == 0, replayed.stdout + replayed.stderr
    assert "0 of 6 tool results differ. 1 that" in replayed.stdout


def test_the_saved_folder_notices_other_starting_files(tmp_path):
    (tmp_path / "saved/files/greeting.txt").write_text("goodbye\nworld\n")

    with pytest.raises(AssertionError, match=r"\+1\|goodbye"):
        assert_replays(tmp_path / "saved")


def test_a_stored_thread_replays_from_its_checkpoints(project, ids):
    project.git("commit", "-q", "--allow-empty", "-m", "start")

    replayed = project.treadle("replay", ids[LONG])

    assert replayed.returncode == 0, replayed.stdout + replayed.stderr
    assert "0 of 6 tool results differ. 1 that" in replayed.stdout
    assert project.files() == AS_STORED
