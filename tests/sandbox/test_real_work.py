"""Everyday work, through the model, with real tools."""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest

from treadle.base.access import Access

from support.editor import installed


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def succeeds(box, command):
    result = box.shell(command)
    assert result.status == "success", result.output
    return result.output


def test_a_venv_runs_pytest_with_no_prompt(box):
    box.project.write("test_it.py", "def test_it(tmp_path):\n    (tmp_path / 'f').write_text('x')\n")
    packages = Path(pytest.__file__).parents[1]
    run = f"PYTHONPATH={packages} PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv/bin/python -m pytest -q"

    assert "1 passed" in succeeds(box, f"{sys.executable} -m venv --without-pip .venv && {run}")
    assert not box.prompts


@needs("cc", "make")
def test_a_c_program_builds_and_runs_with_no_prompt(box):
    box.project.write("hello.c", '#include <stdio.h>\nint main(void) { return puts("built") < 0; }\n')

    assert succeeds(box, "make -s hello && ./hello").strip() == "built"
    assert not box.prompts


@pytest.mark.parametrize("where", [{}, {"profile": "plan"}], ids=["default", "plan"])
def test_pytest_says_nothing_of_the_sandbox(box, where):
    box.project.write("pytest.ini", "[pytest]\nfilterwarnings = error\n")
    box.project.write("test_it.py", "def test_it(tmp_path):\n    (tmp_path / 'f').write_text('x')\n")
    box.settings |= where

    output = succeeds(box, f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -q")

    assert "1 passed in" in output and "sandbox" not in output
    assert not box.prompts


@needs("npm")
@pytest.mark.parametrize("program", ["npm", "pnpm"])
def test_npm_installs_after_one_approval_and_tests_a_local_server_with_none(box, site, program, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{installed('.bin/pnpm').parent}")
    manifest = {"name": "greet", "version": "1.0.0"}
    with tarfile.open(fileobj=(tarball := io.BytesIO()), mode="w:gz") as archive:
        for name, text in {"package.json": json.dumps(manifest), "index.js": "module.exports = 'hi'"}.items():
            (entry := tarfile.TarInfo(f"package/{name}")).size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    version = manifest | {"dist": {"tarball": f"http://registry.test:{site.port}/greet.tgz"}}
    index = {"name": "greet", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    site.pages = {"/greet": ("application/json", json.dumps(index).encode()), "/greet.tgz": ("x/y", tarball.getvalue())}
    box.project.write("package.json", '{"scripts": {"test": "node test.js"}, "dependencies": {"greet": "1"}}')
    box.project.write("node_modules/.modules.yaml", "layoutVersion: 5\nstoreDir: /the/users/own/store\n")
    box.project.write(".npmrc", f"registry=http://registry.test:{site.port}\nupdate-notifier=false\naudit=false\n")
    box.project.write(
        "test.js",
        """const server = require('http').createServer((_, reply) => reply.end(require('greet'))).listen(0,
        async () => {
            console.log('got', await (await fetch(`http://127.0.0.1:${server.address().port}`)).text())
            process.exit()
        })""",
    )
    box.settings["allow_hosts"], box.answer = [f"localhost:{site.port}"], "once"

    succeeds(box, f"{program} install")
    assert "got hi" in succeeds(box, f"{program} test")
    assert not (box.project.root / ".pnpm-store").exists()
    assert len(box.prompts) == 1


slow = pytest.mark.skipif(not os.environ.get("TREADLE_SLOW_TESTS"), reason="slow: set TREADLE_SLOW_TESTS=1")


@slow
def test_pip_installs_from_two_hosts_after_one_approval(box, site):
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        archive.writestr("greet.py", "print('hi')")
        archive.writestr("greet-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greet\nVersion: 1\n")
        archive.writestr("greet-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("greet-1.dist-info/RECORD", "")
    link = f'<a href="http://files.test:{site.port}/greet-1-py3-none-any.whl">greet</a>'
    site.pages = {"/greet/": ("text/html", link.encode()), "/greet-1-py3-none-any.whl": ("x/y", wheel.getvalue())}
    box.settings["allow_hosts"], box.answer = [f"localhost:{site.port}"], "once"
    where = f"-i http://index.test:{site.port} --trusted-host index.test --trusted-host files.test"

    succeeds(box, f"{sys.executable} -m venv .venv")
    succeeds(box, f".venv/bin/pip install --isolated --disable-pip-version-check {where} greet")

    assert succeeds(box, ".venv/bin/python -m greet").strip() == "hi"
    assert len(box.prompts) == 1


@pytest.fixture
def postgres():
    """The port of a real database, which wants the password in `PASSWORD`."""
    if not (found := sorted(Path("/usr/lib/postgresql").glob("*/bin"))):
        pytest.skip("needs PostgreSQL")
    user = {"user": "nobody"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        if user:
            shutil.chown(folder, "nobody")
        Path(folder, "password").write_text(PASSWORD)
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

        def run(program, *words):
            subprocess.run([found[-1] / program, "-D", "data", *words], cwd=folder, check=True, **user)

        run("initdb", "-N", "-U", "app", "-A", "scram-sha-256", "--pwfile", "password")
        probe.close()  # only now, or another test could be given the port
        run("pg_ctl", "-l", "log", "-o", f"-p {port} -h 127.0.0.1 -k {folder}", "start")
        yield port
        run("pg_ctl", "-m", "immediate", "stop")


PASSWORD = "canary-5d1f88a2c7"
SETTINGS = """
import os, dotenv
dotenv.load_dotenv(".env")
SECRET_KEY = os.environ["SECRET_KEY"]
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes"]
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "app"}}
DATABASES["default"] |= {name: os.environ[f"DB_{name}"] for name in ("HOST", "PORT", "PASSWORD")}
"""


@slow
def test_django_with_a_dotenv_and_postgres_works_after_one_prompt_for_each(box, postgres):
    pytest.importorskip("django")
    pytest.importorskip("psycopg")
    box.project.write("settings.py", SETTINGS)
    box.project.write(".env", f"SECRET_KEY=k\nDB_HOST=localhost\nDB_PORT={postgres}\nDB_PASSWORD={PASSWORD}\n")
    box.answer = "thread"
    manage = f"PYTHONPATH=. {sys.executable} -m django"

    assert "Applying auth.0001_initial... OK" in succeeds(box, f"{manage} migrate --settings settings")
    assert "[X] 0001_initial" in succeeds(box, f"{manage} showmigrations --settings settings")
    assert len(box.prompts) == 2
    assert PASSWORD not in box.shell("cat .env").output


def test_a_project_with_a_secret_file_can_be_copied(box):
    box.project.write(".env", "PORT=1\nAPI_KEY=canary-91c4e07ab3-and-longer-than-its-stand-in\n")
    copies = 'cp -r . "$TMPDIR/r" && cp -a . "$TMPDIR/a" && install -D .env "$TMPDIR/i/.env"'
    assert box.out(f'{copies} && cat "$TMPDIR"/[rai]/.env') == "PORT=1\nAPI_KEY=hidden-by-treadle\n" * 3


@slow
@needs("mvn")
def test_maven_downloads_from_the_users_mirror_through_the_proxy(box, home, site, monkeypatch):
    monkeypatch.setenv("MAVEN_OPTS", f"-Duser.home={home}")  # The JVM does not heed HOME.
    mirror = f"<mirror><id>m</id><mirrorOf>*</mirrorOf><url>http://mirror.test:{site.port}</url></mirror>"
    server = "<server><id>m</id><password>canary-91c4e07ab3</password></server>"
    (home / ".m2").mkdir()
    (home / ".m2/settings.xml").write_text(
        f"<settings><mirrors>{mirror}</mirrors><servers>{server}</servers></settings>"
    )
    pom = "<project><modelVersion>4.0.0</modelVersion>{}</project>"
    parent = "<groupId>a</groupId><artifactId>p</artifactId><version>1</version>"
    site.pages["/a/p/1/p-1.pom"] = "text/xml", pom.format(f"{parent}<packaging>pom</packaging>").encode()
    box.project.write("pom.xml", pom.format(f"<parent>{parent}</parent><artifactId>c</artifactId>"))

    reach = Access(hosts=frozenset({"mirror.test", f"127.0.0.1:{site.port}"}))
    assert "Downloaded from m" in box.out("mvn -B validate", access=reach)
