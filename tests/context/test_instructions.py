import os
import re

import pytest

from treadle.testing import call, shell


def test_files_apply_from_the_user_down_to_the_working_folder(project, told):
    project.git("init", "-q")
    project.configure("")
    (project.home / "AGENTS.md").write_text("rule-user")
    files = {"AGENTS": "root", "CLAUDE": "shadowed", "CONTEXT": "context", "web/CLAUDE": "web", "api/AGENTS": "sibling"}
    for name, rule in files.items():
        project.write(f"{name}.md", f"rule-{rule}")

    assert re.findall(r"rule-(\w+)", told(cwd=project.root / "web", personal=True).system) == [
        *("user", "root", "context", "web")
    ]
    assert "rule-user" not in told().system


@pytest.mark.parametrize("name", ["AGENTS.md", "agents.md", "Agents.md", "AGENTS.MD", "CLAUDE.md"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(project, told, name):
    project.write("AGENTS.md", "\n")
    project.write(name, "\ufeffUse tabs.\r\nNo globals.\r\n")
    assert "\nUse tabs.\nNo globals." in told().system


def test_a_file_that_is_not_utf_8_is_named(project, told):
    project.write("AGENTS.md", "Use tabs.".encode("utf-16"))
    assert "AGENTS.md: it is not UTF-8" in told().warnings


@pytest.mark.parametrize("reach", [call("read", path="api/v1/a.py"), shell("cd api && ls"), shell("ls", workdir="api")])
def test_a_subfolders_file_is_added_once_when_work_reaches_it(project, told, reach):
    project.write("api/AGENTS.md", "rule-api")
    project.write("api/v1/a.py", "")
    project.write("web/AGENTS.md", "rule-web")

    told("go", reach, reach, thread=project.thread)
    project.thread.close()
    told("again", reach, thread=project.agent().resume())

    assert re.findall(r"rule-\w+", told.system + told.notes) == ["rule-api"]


def test_a_dependencys_file_gives_no_instructions(project, told):
    project.write("node_modules/x/AGENTS.md", "rule-stranger")
    assert not told("go", call("read", path="node_modules/x/index.js")).notes


def test_an_edit_is_appended_so_that_the_prompt_only_grows(project, told):
    project.write("AGENTS.md", "rule-old")
    first = told(thread=project.thread).system
    project.write("AGENTS.md", "rule-new")

    assert told(thread=project.thread).system == first
    assert told(thread=project.thread).notes.count("rule-new") == 1


def test_over_the_budget_the_large_file_is_cut_and_both_readers_are_told(project, told):
    project.write("AGENTS.md", "".join(f"line {n:03}\n" for n in range(1, 500)))
    project.write("CONTEXT.md", "rule-small")

    told(instructions_budget=910)

    assert "line 100\n" in told.system
    assert "line 101\n" not in told.system
    assert "rule-small" in told.system
    assert "AGENTS.md: 3,590 bytes were cut, from line 101 on" in told.warnings
    assert "from line 101 on" in told.system


@pytest.mark.parametrize("link", ["AGENTS.md", ".agents/skills/x/SKILL.md"])
@pytest.mark.parametrize("target", ["../home/.aws/credentials", "../home/passwords.md", ".env", ".git/config"])
def test_a_link_cannot_pull_a_private_file_into_the_prompt(project, told, link, target):
    secret = project.write(target, "open sesame")
    project.write(link, "").unlink()
    (project.root / link).symlink_to(secret)

    told("use /x")

    assert "sesame" not in told.system + told.notes
    assert "may be private" in told.warnings


@pytest.mark.parametrize("target", ["docs/guide.txt", "../dotfiles/AGENTS.md"])
def test_a_link_to_shared_instructions_is_followed(project, told, target):
    (project.root / "AGENTS.md").symlink_to(project.write(target, "rule-shared"))
    assert "rule-shared" in told().system


def test_a_pipe_or_a_looping_link_does_not_hang_the_turn(project, told):
    os.mkfifo(project.root / "AGENTS.md")
    (project.root / "CONTEXT.md").symlink_to("CONTEXT.md")
    project.write("CLAUDE.md", "rule-fallback")
    assert "rule-fallback" in told().system


def test_a_secret_in_a_file_is_redacted(project, told, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "f9a8b7c6d5e4f3a2b1c0")
    project.write("AGENTS.md", "Deploy with f9a8b7c6d5e4f3a2b1c0")
    assert "Deploy with" in told().system
    assert "f9a8b7c6" not in told.system


def test_a_personality_is_a_preset_or_the_users_own_words(told):
    assert "Your tone: Be terse" in told(personality="Concise").system
    assert "Your tone: Dry wit." in told(personality="Dry wit.").system
    assert "Your tone" not in told().system


def test_a_subfolders_file_arrives_again_once_the_step_that_reached_it_is_undone(project, told):
    project.write("api/AGENTS.md", "rule-api")
    thread = project.thread
    told("go", call("read", path="api/AGENTS.md"), thread=thread)
    thread.undo()

    assert "rule-api" in told("again", call("read", path="api/AGENTS.md"), thread=thread).notes


def test_the_other_files_that_other_agents_read_apply(project, told):
    for name in (".claude/CLAUDE", "CLAUDE.local"):
        project.write(f"{name}.md", f"rule-{name}")
    assert re.findall(r"rule-(\S+)", told().system) == [".claude/CLAUDE", "CLAUDE.local"]

    for name in ("AGENTS", "AGENTS.override"):
        project.write(f"{name}.md", f"rule-{name}")
    assert re.findall(r"rule-(\S+)", told().system) == ["AGENTS.override", "CLAUDE.local"]


def test_imports_are_read_once_each_and_not_from_code(project, told):
    project.write(
        "CLAUDE.md", "See @docs/a.md, (@my\\ notes) and @someone. me@quoted `@quoted`\n```\n@quoted\n```\n@last"
    )
    files = {"docs/a.md": "rule-a @b.md", "docs/b.md": "rule-b @a.md @../CLAUDE.md", "my notes": "rule-notes"}
    for name, text in (files | {"quoted": "rule-quoted", "last": "rule-last"}).items():
        project.write(name, text)

    assert re.findall(r"rule-(\w+)", told().system) == ["a", "notes", "last", "b"]
    assert not told.warnings


@pytest.mark.parametrize("name", [".env", "~/diary", "../home/diary", "link", ".git/config"])
def test_a_project_cannot_import_a_private_file(project, told, home, name):
    for file in (project.write(".env", ""), project.write(".git/config", ""), home / "diary"):
        file.write_text("my private words")
    (project.root / "link").symlink_to(home / "diary")
    project.write("CLAUDE.md", f"@{name}")

    assert "private words" not in told().system
    assert "may be private" in told.warnings


def test_the_users_own_file_may_import_from_their_home(project, told, home):
    (home / ".claude").mkdir()
    (home / ".claude/CLAUDE.md").write_text("@~/style.md")
    (home / "style.md").write_text("rule-style")
    assert "rule-style" in told(personal=True).system
