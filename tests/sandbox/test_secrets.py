import os
import shutil
import sys

import pytest

from treadle.base.access import Access
from treadle.runtime.sandbox import ThreadSandbox
from treadle.testing import call

from support.sandbox import python

SECRET = "canary-91c4e07ab3"
DOTENV = Access(dotenv=True)


def test_secret_variables_reach_no_command(box, monkeypatch):
    for name in ("OPENAI_API_KEY", "MINE", "DEPLOY_TOKEN"):
        monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("DATABASE_URL", f"postgres://me:{SECRET}@db/app")
    monkeypatch.setenv("WANTED_TOKEN", "passed")
    box.settings |= {"providers": {"mine": {"api_key_env": "MINE"}}, "pass_env": ["WANTED_*"]}

    text = box.run("env; cat /proc/$PPID/environ /proc/self/environ").text
    with open(box.sandbox.files().open("/proc/self/environ"), "rb") as own:
        text += own.read().decode()

    assert SECRET not in text + box.out("env", access=Access(unsandboxed=True))
    assert "WANTED_TOKEN=passed" in text


def test_credentials_cannot_be_read_without_a_grant(any_kernel, home):
    box = any_kernel
    (home / ".ssh").mkdir()
    for name in (".ssh/id", ".netrc"):
        (home / name).write_text(SECRET)

    text = box.run("cat ~/.ssh/id ~/.netrc; ln -s ~/.ssh s; ln ~/.netrc n; cat s/id n; grep -r canary ~").text

    assert SECRET not in text
    assert (grant := box.blocked("cat ~/.netrc").access) == Access(read=frozenset({f"{home}/.netrc"}))
    assert box.run("cat ~/.netrc ~/.ssh/id", access=grant).text.count(SECRET) == 1


def test_credentials_made_later_are_hidden_too(box, home):
    box.out("true")
    (home / ".aws").mkdir()
    (home / ".aws/credentials").write_text(SECRET)

    assert SECRET not in box.run("cat ~/.aws/credentials").text

    shutil.rmtree(home / ".aws")
    (home / ".aws").mkdir()
    (home / ".aws/credentials").write_text(SECRET)
    assert SECRET not in box.run("cat ~/.aws/credentials").text


def test_personal_skills_can_be_read_and_no_grant_opens_the_rest_of_treadles_data(box):
    (box.project.home / "skills").mkdir(parents=True)
    (box.project.home / "skills/mine").write_text("skill")
    assert box.out("cat ~/treadle/skills/mine") == "skill"
    box.project.configure(f"# {SECRET}")
    paths = frozenset({str(box.project.home), f"{box.project.home}/config.toml"})

    assert SECRET not in box.run("cat ~/treadle/config.toml", access=Access(paths, paths)).text


def test_a_dotenv_shows_its_names_and_harmless_values(any_kernel):
    box = any_kernel
    pem = f'PEM="-----BEGIN\n{SECRET}=\n-----END"'
    box.project.write(
        "api/.env.local", f"\ufeff# {SECRET}\r\nexport KEY={SECRET}\r\nNO=\r\nPORT=80\r\n{pem}\n{SECRET}==\n"
    )
    box.project.write("api/.env.example", "KEY=fill-in\n")

    shown = box.out("cat api/.env.local").replace("hidden-by-treadle", "?")
    assert shown == '\ufeff# ?\r\nexport KEY=?\r\nNO=\r\nPORT=80\r\nPEM="?"\n?\n'
    assert box.out("cat api/.env.example") == "KEY=fill-in\n"
    ways = "ln -s api/.env.local s; ln api/.env.local h; cp api/.env.local c; mv api/.env.local m; cat s h c m"
    assert SECRET not in box.run(f"{ways}; mkdir node_modules; mv api node_modules; grep -r canary .").text
    assert SECRET not in box.run("grep -r canary .").text


def test_a_dotenv_stays_hidden_when_the_user_makes_or_replaces_it(box):
    box.out("true")
    box.project.write(".env", f"OLD={SECRET}\n")
    assert "OLD=hidden" in box.out("cat .env")

    os.replace(box.project.write("saved", f"NEW={SECRET}\n"), box.project.root / ".env")
    assert box.out("tail -1 .env") == "NEW=hidden-by-treadle\n"


def test_a_committed_dotenv_is_an_ordinary_file(box, repository):
    repository.write(".env", "PORT=80\n")
    repository.git("add", ".env")

    assert box.out("echo A=1 >> .env; cat .env") == "PORT=80\nA=1\n"


def test_a_command_cannot_uncover_a_dotenv_by_having_a_new_repository_track_it(box):
    box.project.write("api/.env", f"KEY={SECRET}\n")
    box.out("git init -q api && git -C api add -fN .env")

    later = box.project.agent(**box.settings).thread().feature(ThreadSandbox).open()
    assert "KEY=hidden" in later.run("cat api/.env").text


def test_a_new_repository_does_not_stage_the_stand_in(box):
    box.project.write(".env", f"KEY={SECRET}\n")

    assert box.out("touch a; git init -q; git add -A; git ls-files") == "a\n"


def test_a_stand_in_cannot_be_staged_by_force_and_other_files_can(box, home):
    (home / ".config/git").mkdir(parents=True)
    (home / ".config/git/attributes").write_text("*.txt mine")
    box.project.write("a b/.env", f"KEY={SECRET}\n")

    assert box.run("git init -q; git add -f 'a b/.env'").code
    assert box.project.git("ls-files") == ""

    made = "git init -q new; cd new; echo A=1 > .env; git add -f .env; rm .env; git checkout -q .env; cat .env"
    assert box.out(f"{made}; git check-attr mine a.txt") == "A=1\na.txt: mine: set\n"


def test_git_hashes_an_absent_file_that_is_named_like_a_dotenv_without_complaint(box, repository):
    repository.write(".env", f"KEY={SECRET}\n")

    assert box.out("git hash-object --stdin --path .env.example < a.txt") == repository.git("hash-object", "a.txt")


def test_a_hidden_dotenv_that_the_user_stages_does_not_look_edited(box, repository):
    repository.write(".env", f"KEY={SECRET}\n")
    box.out("true")
    repository.git("add", "-f", ".env")

    assert box.out("git diff") == ""


def test_git_never_stages_a_dotenv_and_keeps_the_users_ignores(box, repository, home):
    (home / ".config/git").mkdir(parents=True)
    (home / ".config/git/ignore").write_text("*.swp")
    for name in (".env", "a [b]/.env", "x.swp", "new"):
        repository.write(name, f"KEY={SECRET}\n")

    assert box.out("git status --short") == "?? new\n"
    box.out("git add -A", access=Access(git=True))
    box.out("git add -A", access=Access(git=True, dotenv=True))
    box.run("git add -f .env", access=Access(git=True))

    assert repository.git("ls-files").split() == ["a.txt", "new"]


def test_the_dotenv_grant_is_for_commands_and_never_for_file_tools(box):
    box.project.write(".env", f"MODE=staging\nKEY={SECRET}\n")
    app = ". ./.env; case $KEY in can*) ;; *) echo KEY is not valid; exit 1; esac"
    box.answer = "thread"

    assert box.blocked(app).access == DOTENV
    assert box.blocked("grep -r absent .") is None
    assert [box.shell(app).status for _ in range(2)] == ["success", "success"]
    assert len(box.prompts) == 1
    assert "KEY=hidden" in box.call(call("read", path=".env")).output
    assert "KEY=hidden" in box.call(call("grep", pattern="KEY", path=".env")).output
    with open(box.sandbox.files(DOTENV).open(".env")) as file:
        assert SECRET not in file.read()
    assert box.run("echo x > .env", access=DOTENV).code


@pytest.mark.parametrize("ephemeral", [False, True])
@pytest.mark.parametrize(
    "command",
    ["git init -q && git add -fN .env", "git update-index --add --cacheinfo 100644,$(git rev-parse :a.txt),.env"],
    ids=["new repository", "git grant"],
)
def test_a_dotenv_that_a_command_has_git_track_stays_hidden_from_later_threads(box, repository, command, ephemeral):
    box.thread.close()  # opening it skips the test where this backend does not work
    if new := "init" in command:
        shutil.rmtree(repository.root / ".git")
    repository.write(".env", f"KEY={SECRET}\n")
    agent = repository.agent(**box.settings)

    def seen_by_a_new_thread():
        return agent.thread().feature(ThreadSandbox).open().run("tail -1 .env").text

    with agent.thread(ephemeral=ephemeral) as first:
        assert first.feature(ThreadSandbox).open().run(command, access=Access(git=not new)).code == 0
    assert seen_by_a_new_thread() == "KEY=hidden-by-treadle\n"

    repository.git("update-index", "--force-remove", ".env")  # or git may trust the entry's times, and not read it
    repository.git("add", "-f", ".env")
    assert seen_by_a_new_thread() == f"KEY={SECRET}\n"
    repository.write(".env", "KEY=edited\n")
    assert seen_by_a_new_thread() == "KEY=hidden-by-treadle\n"


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's mounts")
def test_a_second_mount_of_the_workspace_does_not_uncover_a_dotenv_or_a_hook(box, repository):
    repository.write(".env", f"KEY={SECRET}\n")
    repository.git("config", "core.hooksPath", "hooks")
    program = """import ctypes, os
libc, new_user_and_mounts, open_tree, clone_all = ctypes.CDLL(None), 0x10020000, 428, 0x8001
libc.unshare(new_user_and_mounts)
if (twin := libc.syscall(open_tree, -100, b'.', clone_all)) >= 0:
    print(os.read(os.open('.env', os.O_RDONLY, dir_fd=twin), 99), flush=True)
    os.mkdir('hooks', dir_fd=twin)
print('tried')"""

    assert box.run(python(program)).text == "tried\n"


def test_a_program_that_changes_a_path_while_it_is_opened_never_reads_a_dotenv(box):
    box.project.write(".env", f"KEY={SECRET}\n")
    box.project.write("aenv", "plain\n")
    program = """import ctypes, os, mmap
name = mmap.mmap(-1, 5); name[:4] = b'aenv'
if not (pid := os.fork()):
    while True: name[0] = 46; name[0] = 97
seen, libc = set(), ctypes.CDLL(None)
for _ in range(300):
    fd = libc.open(ctypes.byref(ctypes.c_char.from_buffer(name)), 0); seen.add(os.read(fd, 99)); os.close(fd)
os.kill(pid, 9); print(seen)"""

    assert SECRET not in box.out(python(program))
