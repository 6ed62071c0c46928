"""The home folder is closed, except for what work needs."""

import os
import shutil

import pytest

from treadle.base.access import Access
from treadle.testing import call

SECRET = "canary-91c4e07ab3"


def put(root, name, text=f"API_TOKEN={SECRET}\n", mode=0o644):
    (file := root / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(mode)
    return file


def program(root, name, data):
    put(root, data, f"{name}\n")
    return put(root, name, f"#!/bin/sh\ncat {root / data}\n", 0o755)


def test_nothing_of_the_users_is_read_and_the_folder_can_still_be_listed(box, home):
    names = [".bash_history", "other/.env", "other/notes", ".cache/tool/session", ".config/x/y", "go/src/p/notes"]
    for name in names:
        put(home, name, SECRET)
    (home / ".nvm").mkdir()

    assert SECRET not in box.run(f"cd; cat {' '.join(names)}; grep -r canary .").text
    assert ".nvm" in box.out("ls -A ~")


def test_toolchains_run_wherever_the_path_a_link_or_a_variable_leads(box, home, monkeypatch):
    programs = {
        ".nvm/versions/node/v1/bin/one": ".nvm/alias/default",
        ".unheard-of/bin/two": ".unheard-of/lib/data",
        "opt/conda/condabin/three": "opt/conda/data",
        ".local/share/tool/1.0/bin/four": ".local/share/tool/1.0/data",
        "jdk/bin/five": "jdk/lib/data",
        "pythons/3/bin/python3": "pythons/3/lib/data",
    }
    one, two, three, four, _, python = (program(home, *each) for each in programs.items())
    for link, target in {home / ".local/bin/four": four, box.project.root / ".venv/bin/python": python}.items():
        link.parent.mkdir(parents=True)
        link.symlink_to(target)
    folders = [one.parent, two.parent, three.parent, home / ".local/bin", os.environ["PATH"]]
    monkeypatch.setenv("PATH", ":".join(map(str, folders)))
    monkeypatch.setenv("JAVA_HOME", str(home / "jdk"))
    monkeypatch.setenv("NOTES_DIR", str(put(home, "opt/notes/a").parent))
    put(home, ".unheard-of/config.yml", f"access_token: {SECRET}\n", 0o755)
    put(home, ".local/share/other/notes")

    assert box.shell("one; two; three; four; $JAVA_HOME/bin/five; .venv/bin/python").output.split() == [*programs]
    assert not box.prompts
    assert SECRET not in box.run("grep -rs canary ~").text


def test_a_program_among_the_users_own_files_runs_and_opens_none_of_them(box, home, monkeypatch):
    names = ["work/bin/one", "code/two", ".dotfiles/bin/three", "code/tool/bin/four", ".config/Editor/User/cli/five"]
    for name in names:
        put(home, name, "#!/bin/sh\necho ran\n", 0o755)
    for name in ("work/notes", "code/other/notes", ".dotfiles/private/notes", "code/tool/a/.env", ".config/Editor/a"):
        put(home, name)
    for name in (".dotfiles", "code/tool", "code/other"):
        (home / name / ".git").mkdir()
    (home / "bin").mkdir()
    (home / "bin/two").symlink_to(home / "code/two")
    (home / "bin/auth-config").symlink_to(shutil.copy("/bin/echo", home / "code/auth-config"))
    folders = [home / "bin", *((home / name).parent for name in names if name != "code/two"), os.environ["PATH"]]
    monkeypatch.setenv("PATH", ":".join(map(str, folders)))

    assert box.out("one; two; three; four; five; auth-config ran") == "ran\n" * 6
    assert SECRET not in box.run("grep -rs canary ~").text


def test_a_link_that_a_command_makes_opens_nothing(box, home, monkeypatch):
    program(home, "diary/bin/run", "diary/today")
    put(home, "diary/secrets", "dear diary")
    monkeypatch.setenv("PATH", f"{box.project.root}/bin:{box.project.root}/.venv/bin:{os.environ['PATH']}")

    box.out(
        "mkdir -p .venv/bin; ln -s ~/diary/bin bin; ln -s ~/diary/bin/run .venv/bin/python; ln -s ~/diary/secrets .env"
    )

    assert box.run("cat ~/diary/today .env 2> /dev/null").text == ""


def test_settings_hold_behind_links_and_without_their_tokens(box, repository, home):
    put(home, ".npmrc", f"ignore-scripts=true\n//npm.example.com/:_authToken={SECRET}\n")
    put(home, "dotfiles/ignore", "*.swp\n")
    put(home, "dotfiles/more", f'[user]\nname = Me\n[url "https://me:{SECRET}@example.com/"]\ninsteadOf = x:\n')
    config = put(home, "dotfiles/git", "[include]\npath = ~/dotfiles/more\n[core]\nexcludesFile = ~/dotfiles/ignore\n")
    (home / ".gitconfig").unlink()
    (home / ".gitconfig").symlink_to(config.relative_to(home))
    repository.write("a.swp", "")

    assert box.shell("git config user.name; git status --short; head -1 ~/.npmrc").output == "Me\nignore-scripts=true\n"
    assert SECRET not in box.out("git config --list; cat ~/.npmrc")
    assert SECRET in box.out("cat ~/.npmrc", access=Access(read=frozenset({f"{home}/.npmrc"})))


def test_a_projects_hooks_in_the_home_folder_run(box, repository, home):
    put(home, "hooks/pre-commit", "#!/bin/sh\necho the hook says no; exit 1\n", 0o755)
    repository.git("config", "core.hooksPath", "~/hooks")

    assert "says no" in box.run("git commit --allow-empty -m x", access=Access(git=True)).text


def test_one_remembered_grant_opens_a_folder_but_not_its_secrets(box, home):
    put(home, "library/api/notes", "plain\n")
    put(home, "library/api/.env")
    box.answer = "thread"

    assert box.shell("cat > run.sh <<'EOF'\ncd ~/library\nEOF\necho made").output == "made\n"
    assert box.shell("ls ~/library").output.endswith("\napi\n")
    assert "plain" in box.call(call("read", path="~/library/api/notes")).output
    assert "API_TOKEN=hidden" in box.shell("cat ~/library/api/.env").output
    assert len(box.prompts) == 1


@pytest.mark.parametrize("place", ["beside", "home"])
def test_a_linked_worktrees_checkout_keeps_its_secrets(box, repository, home, place):
    main = repository.root.rename(home / "main") if place == "home" else repository.root
    repository.root = main
    repository.git("worktree", "add", "-q", str(linked := home / "linked"))
    put(main, "api/.env")
    repository.root = linked

    assert box.out(f"git log --format=%s; cat {main}/api/.env") == "first\nAPI_TOKEN=hidden-by-treadle\n"
    box.out("git commit -qm second --allow-empty", access=Access(git=True))
    assert box.run(f"touch {main}/f", access=Access(git=True)).code
