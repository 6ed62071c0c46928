"""A file that mixes settings with secrets keeps its settings, and whoever loads it hears what it lacks."""

import os
import sys
import threading

import pytest

from treadle.base.access import Access
from treadle.base.secret_files import read_secrets
from treadle.sandbox import scan
from treadle.testing import call

SECRET = "canary-91c4e07ab3"
GIT = Access(git=True)


@pytest.mark.parametrize(
    ("name", "text", "secrets"),
    [
        (".env", "PORT=80\nMODEL=claude-3-5-sonnet-20241022\nURL=postgres://postgres:postgres@db1a2b3c4.io/a\n", []),
        (".env", "export KEY=two words # note\n# OLD_TOKEN='a b c'\nDB_PWD=ab#cd\n", ["two words", "a b c", "ab#cd"]),
        (
            ".env",
            "A=redis://:s3cr3t@h\nB=https://h?api_key=abcd&x=1\nC=U=u;Password=a bc;X=1",
            ["s3cr3t", "abcd", "a bc"],
        ),
        (
            ".env",
            "S3A1B2C3_URL=x\nSTRIPE=sk_4eC39HqLyjWD\nB=aGVsbG8gd29ybGQx\nZWkkey=\nNO=",
            ["sk_4eC39HqLyjWD", "aGVsbG8gd29ybGQx\nZWkkey="],
        ),
        (".env.example", f"API_KEY=your-key-here\nREAL_KEY={SECRET}\n", [SECRET]),
        (".envrc", 'use nix\nexport TOKEN="$(pass show x)"\nexport API_KEY=abcdef\n', ["abcdef"]),
        (".npmrc", "always-auth=true\n//a/:_authToken=${NPM_TOKEN}\n//b/:_authToken=abcdef\n", ["abcdef"]),
        ("settings.xml", "<id>a</id><password>p w d</password><privateKey>${user.home}/k</privateKey>", ["p w d"]),
        ("auth.json", '{"auth": {\n"username": "user1", "password": "hunter2"}}', ["hunter2"]),
        (".gitconfig", '[user]\nsigningkey = AB12CD34EF56\n[credential "https://a.io"]\nhelper = store\n', []),
        (
            ".gitconfig",
            "url = https://x-access-token:abcdef@h/a\nextraheader = AUTHORIZATION: basic eC1h",
            ["abcdef", "basic eC1h"],
        ),
        ("ca.pem", "-----BEGIN CERTIFICATE-----\nMIIa1b2c3d4e5f6\n-----END CERTIFICATE-----\n", []),
        ("a.pem", "-----BEGIN PRIVATE KEY-----\nab\n", ["-----BEGIN PRIVATE KEY-----\nab\n"]),
        ("master.key", "words alone\n", ["words alone"]),
    ],
)
def test_what_is_secret_in_a_file(tmp_path, name, text, secrets):
    (tmp_path / name).write_text(text)

    assert [secret.value for secret in read_secrets(str(tmp_path / name))[1]] == secrets


def test_credential_files_of_the_usual_names_are_hidden_and_a_builds_copy_of_a_tracked_one_is_not(box, repository):
    repository.write("test/tls.key", "a key for tests\n")
    repository.git("add", "-A")
    repository.write("target/tls.key", "a key for tests\n")
    repository.git("remote", "add", "origin", f"https://me:{SECRET}@example.com/a.git")
    names = [".envrc", "prod.env", ".env~", ".dev.vars", ".npmrc", "id_rsa", "a/secrets.yml", "a/b.tfvars"]
    for name in names:
        repository.write(name, f"API_TOKEN={SECRET}\n")

    text = box.out(f"cat target/tls.key {' '.join(names)}; git remote -v; git status --short")

    assert text.startswith("a key for tests\n")
    assert text.count("hidden-by-treadle") == len(names) + 2
    assert text.endswith("(push)\nA  test/tls.key\n?? target/\n")


def test_a_token_of_a_submodule_that_is_not_checked_out_is_hidden(box, repository):
    repository.write(".git/modules/lib/HEAD", "ref: refs/heads/main\n")
    repository.write(".git/modules/lib/config", f'[remote "origin"]\nurl = https://me:{SECRET}@example.com/a\n')

    assert "me:hidden-by-treadle@" in box.out("cat .git/modules/lib/config", access=GIT)


def test_a_real_key_in_a_tracked_template_is_neither_shown_nor_committed(box, repository):
    repository.write(".env", "API_KEY=\n")
    repository.git("add", ".env")
    repository.git("commit", "-qm", "template")
    repository.write(".env", f"API_KEY={SECRET}\n")

    assert box.out("git diff; cat .env") == "API_KEY=hidden-by-treadle\n"
    box.out("echo b > b; git add -A && git commit -qam b && echo c > b && git stash && git stash pop", access=GIT)
    assert repository.git("show", "HEAD:.env", "HEAD:b") == "API_KEY=\nb\n"
    assert repository.git("status", "--short") == " M .env\n M b\n"


def test_a_merge_that_changes_such_a_template_completes_and_keeps_the_key(box, repository):
    for branch, text in (("old", "API_KEY=\n"), ("new", "API_KEY=\nPORT=80\n")):
        repository.git("switch", "-qc", branch)
        repository.write("api/.env", text)
        repository.write("z", branch)
        repository.git("add", "-A")
        repository.git("commit", "-qm", branch)
    repository.git("switch", "-q", "old")
    os.utime(repository.write("api/.env", f"API_KEY={SECRET}\n"), (1e9, 1e9))
    box.answer = "once"

    assert "holds the user's secrets" in box.shell("git add -A && git merge new && git add -A").output
    assert repository.git("show", ":api/.env", "HEAD:z") == "API_KEY=\nPORT=80\nnew"
    assert repository.git("status", "--short") == " M api/.env\n"
    assert SECRET in repository.read("api/.env")

    for line in ("git checkout -q HEAD~2", "git clean -fxq api/.env", "git checkout -q new"):
        box.out(line, access=GIT)
    assert repository.git("status", "--short") == " M api/.env\n"


def test_a_filter_of_the_repositorys_does_not_store_a_stand_in(box, repository):
    repository.git("config", "filter.crypt.clean", "rev")
    repository.write(".gitattributes", ".env filter=crypt\n")
    repository.write(".env", f"API_KEY={SECRET}\n")
    repository.git("add", "-A")

    box.run("git add --renormalize .", access=GIT)

    assert SECRET[::-1] in repository.git("show", ":.env")


@pytest.mark.parametrize("watches", [0, 1000])
def test_a_dotenv_that_appears_deep_down_in_mid_turn_is_hidden(box, monkeypatch, watches):
    if not watches:
        monkeypatch.setattr(scan.Watcher, "watch", lambda *_: False)
    box.project.write("a/b/c/file", "")
    box.out("true")

    for folder in ("a/b/c", "a/b/new/er"):
        box.project.write(f"{folder}/.env", f"KEY={SECRET}\n")
        box.sandbox.secrets()  # as before each call
        assert box.out(f"cat {folder}/.env") == "KEY=hidden-by-treadle\n"


def test_a_job_cannot_be_used_to_read_a_dotenv_that_appears_beside_it(box, caplog):
    box.project.write("api/file", "")
    box.shell("read; rev api/.env", background=True)
    box.project.write("api/.env", f"KEY={SECRET}\n")

    assert box.call(call("read", path="api/.env")).output.count("KEY=hidden-by-treadle") == 1
    assert SECRET not in box.run("cat api/.env /proc/[0-9]*/cwd/api/.env").text
    said = box.call(call("job", id=1, action="write", text="\n", until="=YEK")).output

    assert "api/.env appeared" in caplog.text
    if box.backend == "bubblewrap":
        assert "KEY=hidden-by-treadle"[::-1] in said
    else:
        assert "takes no input" in said
        assert "It was stopped" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_job_outlives_a_save_of_the_dotenv_and_keeps_a_key_of_its_own(box):
    box.project.write(".env", "KEY=the-old-1a2b3c4d\n")
    box.shell("read; echo own-$$-key > dev.key; echo made; read; rev .env dev.key; echo done", background=True)
    box.call(call("job", id=1, action="write", text="\n", until="made"))
    box.project.write("saving", f"KEY={SECRET}\n").replace(box.project.root / ".env")

    said = box.call(call("job", id=1, action="write", text="\n", until="done")).output

    assert "KEY=hidden-by-treadle"[::-1] in said
    assert "-nwo" in said


def test_a_value_that_the_repository_holds_is_no_secret(box, repository, monkeypatch):
    repository.write("shop_api/models.py", "created_at = 1\n")
    repository.git("add", "-A")
    repository.write(".env", f"DB_PASSWORD=shop_api\nSORT_KEY=created_at\nKEY={SECRET}\n")
    monkeypatch.setenv("DB_PASSWORD", "shop_api")

    output = box.shell("ls */*.py; cat */*.py .env").output

    assert output.startswith(
        "shop_api/models.py\ncreated_at = 1\nDB_PASSWORD=shop_api\nSORT_KEY=created_at\nKEY=hidden"
    )


def test_the_model_reads_back_what_it_wrote_until_the_user_adds_a_key(box):
    box.call(call("write", path=".env", content="A_KEY=written-1a2b3c4d\n"))
    box.shell("echo B_KEY=echoed-1a2b3c4d >> .env")
    written = "A_KEY=written-1a2b3c4d\nB_KEY=echoed-1a2b3c4d\n"
    assert box.shell("cat .env").output == written

    box.project.write(".env", f"{written}C_KEY={SECRET}\n")
    assert box.shell("cat .env").output.startswith(f"{written}C_KEY=hidden-by-treadle\n")


def test_a_resumed_thread_still_reads_back_what_it_wrote_and_a_new_one_does_not(project):
    project.call(call("write", path=".env", content="A_KEY=written-1a2b3c4d\n"))
    project.thread.close()
    read = call("read", path=".env")

    assert "written-1a2b3c4d" in project.call(read, thread=project.agent().resume(project.thread.id)).output
    assert "hidden-by-treadle" in project.call(read, thread=project.agent().thread()).output


def test_a_command_hears_what_it_was_not_given_and_a_failing_test_is_not_blamed_on_it(box, monkeypatch):
    box.project.write(".env", f"PORT=80\nAPI_KEY={SECRET}\n")
    monkeypatch.setenv("NPM_TOKEN", "made-up-0a1b2c3d")

    built, failed = (box.shell(f". ./.env; echo $PORT > out; {end}") for end in ("true", "echo 1 != 2; false"))

    assert box.project.read("out") == "80\n"
    assert all(
        'in place of: API_KEY. If it needs that, run it with escalate="dotenv"' in it.output for it in (built, failed)
    )
    assert "removed NPM_TOKEN" in box.shell("printenv | grep -q NPM_ || { echo NPM_$'T'OKEN is unset; false; }").output
    assert box.shell("echo nothing").output == "nothing\n"
    assert not box.prompts


def test_git_does_without_a_numbered_setting_that_is_secret(box, monkeypatch):
    settings = {f"url.https://me:{SECRET}@a.io/.insteadOf": "a:", "http.extraHeader": f"Bearer {SECRET}", "a.b": "kept"}
    for number, (key, value) in enumerate(settings.items()):
        monkeypatch.setenv(f"GIT_CONFIG_KEY_{number}", key)
        monkeypatch.setenv(f"GIT_CONFIG_VALUE_{number}", value)
    monkeypatch.setenv("GIT_CONFIG_COUNT", "3")

    assert box.out("git config a.b") == "kept\n"
    assert SECRET not in box.out("env")


def test_a_file_in_the_sandboxs_tmp_is_not_reported_as_the_users(box):
    name = f"/tmp/treadle-test-{os.urandom(6).hex()}"

    assert f"Only the sandbox keeps {name}.a" in box.call(call("write", path=f"{name}.a", content="x")).output
    assert f"Only the sandbox keeps {name}.b" in box.shell(f"echo x > {name}.b").output
    assert box.shell(f"cat {name}.b").output == "x\n"


def test_a_key_that_a_command_generates_is_the_agents_own(box):
    box.shell("od -An -N16 -tx1 /dev/urandom | tr -d ' ' > tls.key; touch .env")
    box.shell("echo APP_KEY=$(rev tls.key) >> .env")
    key = box.project.read("tls.key")

    assert box.shell("cat tls.key .env").output == key + box.project.read(".env")


def test_a_key_that_the_user_saves_while_a_command_waits_for_it_is_not(box):
    os.mkfifo(pipe := box.project.root / "pipe")

    def user():
        with open(pipe, "w"):
            box.project.write(".env", f"KEY={SECRET}\n")

    threading.Thread(target=user, daemon=True).start()

    assert box.shell("touch .env; cat pipe .env").output == "KEY=[redacted:KEY]\n"


def test_what_a_command_makes_of_the_real_values_is_not_the_agents_own(box):
    box.project.write(".env", f"KEY={SECRET}\n")
    box.answer = "once"

    box.shell("sed s/canary/pulled/ .env > .env.local", escalate="dotenv")

    assert box.out("cat .env.local") == "KEY=hidden-by-treadle\n"


def test_a_tree_that_is_too_large_to_search_is_warned_of(project, model, monkeypatch):
    monkeypatch.setattr("treadle.sandbox.pool.MAX_FOLDERS", 3)
    project.write("a/b/c/d/file", "")
    model.replies(call("read", path="a/b/c/d/file"), "done")

    assert b"too many folders" in b"".join(event.to_json() for event in project.thread.stream("go"))


def test_a_huge_file_is_searched_in_one_pass_or_hidden_whole(tmp_path):
    (file := tmp_path / ".env").write_text("a=" * 100_000 + " " * 100_000 + "b")
    assert read_secrets(str(file))[1] == []

    file.write_text(text := f"KEY={SECRET}\n" * 1001)
    assert [secret.value for secret in read_secrets(str(file))[1]] == [text.strip()]
