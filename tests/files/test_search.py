import os
import re
import shutil

import pytest

from treadle.testing import call


@pytest.fixture(params=["ripgrep", "built in"])
def search(request, project, monkeypatch):
    if request.param == "built in":
        monkeypatch.setattr(
            "shutil.which", lambda name, which=shutil.which, **more: name != "rg" and which(name, **more)
        )
    elif not shutil.which("rg"):
        pytest.skip("ripgrep is not installed")
    for name in ("a.py", "src/b.py", "src/deep/c.ts", ".github/d.yml", "build/e.py", "src/[id]/f.js"):
        project.write(name, "one\r\nNeedle(1)\r\n")
    project.write(".gitignore", "build/\n")
    project.write("blob", b"\0Needle")
    project.git("init", "-q")
    project.write(".git/description", "Needle")
    return lambda tool, pattern, **more: project.call(call(tool, pattern=pattern, **more)).output.split("\n")


def test_grep_skips_what_git_ignores_and_binary_files(search):
    names = [".github/d.yml", "a.py", "src/[id]/f.js", "src/b.py", "src/deep/c.ts"]

    assert search("grep", r"(?i)^needle\(\d\)$") == [f"{name}:2:Needle(1)" for name in names]
    assert search("grep", "--absent") == ["No matches found."]


def test_grep_takes_a_file_a_folder_or_a_glob(search, project):
    project.write("windows/log.txt", "one\r\n".encode("utf-16"))
    wanted = {"a.py": "a.py", "build": "build/e.py", "src/*.py": "src/b.py", "src/[id]": "src/[id]/f.js"}
    wanted["windows"] = "windows/log.txt"

    for path, name in wanted.items():
        assert search("grep", "one", path=path) == [f"{name}:1:one"]


@pytest.mark.filterwarnings("error::FutureWarning")
def test_glob_matches_as_people_expect(search):
    assert search("glob", "*.py") == search("glob", "**/*.py") == ["a.py", "src/b.py"]
    assert search("glob", "[+--a].py") == ["a.py"]
    assert search("glob", "./*.py") == ["a.py"]
    assert search("glob", "src/**/*.{py,ts}") == ["src/b.py", "src/deep/c.ts"]
    assert search("glob", "[!a-b].*", path="src") == ["src/[id]/f.js", "src/deep/c.ts"]


def test_a_search_passes_over_what_a_rule_denies(search, project):
    project.thread.configure(deny=["read(src/**)"])

    assert search("grep", "one", path="*.py") == ["a.py:1:one"]
    assert search("glob", "src/*.py") == ["No files found."]


def test_a_gitignore_above_the_repository_hides_nothing_in_it(search, project):
    (project.root.parent / ".gitignore").write_text("*\n")

    assert search("glob", "*.py") == ["a.py", "src/b.py"]


def test_a_gitignore_counts_outside_a_repository_too(search, project):
    shutil.rmtree(project.root / ".git")
    (project.root.parent / ".git").mkdir()  # an empty folder of that name makes no repository

    assert search("glob", "*.py") == ["a.py", "src/b.py"]


def test_names_that_are_not_utf8_are_searched(search, project):
    for name in (b"caf\xe9.txt", b"\xfcber/inner.txt"):
        project.write(os.fsdecode(name), "Thimble")

    assert [line.rpartition(".")[2] for line in search("grep", "Thimble")] == ["txt:1:Thimble"] * 2


def test_a_binary_file_that_is_named_is_searched(search, project):
    project.write("log", b"start\0\nNeedle\n")

    assert search("grep", "Needle", path="log") == ["log:2:Needle"]


def test_names_with_a_newline_are_searched(search, project):
    for name in (names := ("a\nb", "c\n\n/d")):
        project.write(name, "Thimble")

    assert "\n".join(search("grep", "Thimble")) == "\n".join(f"{name}:1:Thimble" for name in names)


def test_a_notice_of_a_binary_file_is_not_taken_for_part_of_the_next_name(search, project):
    for number in range(4):
        project.write(f"late/{number}", "Thimble\n" + "filler\n" * 20_000 + "\0")
        project.write(f"late/{number}.txt", "Thimble")
        (project.root / f"late/{number}.link").symlink_to(project.write(f"build/{number}", "Thimble\n\0"))

    found = search("grep", "Thimble", path="late")

    assert all(re.fullmatch(r"late/[\w.]+:1:Thimble", line) for line in found)
    assert sum(".txt" in line for line in found) == 4


def test_a_newline_in_a_name_does_not_get_a_file_past_a_rule(search, project):
    project.write("secrets/a\nb", "hidden")
    project.thread.configure(deny=["read(secrets/**)"])

    assert search("grep", "hidden") == ["No matches found."]


def test_bad_input_says_what_to_do(search):
    assert "backslash" in search("grep", "Needle(")[-1]
    assert "not a valid glob" in search("glob", "{a")[0]
    assert "Did you mean src?" in search("grep", "a", path="srcs")[0]


def test_a_flood_of_matches_and_odd_bytes_give_a_short_valid_result(search, project):
    project.write("many", "hit\n" * 50_000)
    project.write("café", b"odd \xff " + b"x" * 10_000)

    assert search("grep", "hit")[-1].startswith("[200 of 10,000 or more matches")
    assert search("grep", "odd") == ["café:1:odd \ufffd " + "x" * 294 + " [cut]"]
