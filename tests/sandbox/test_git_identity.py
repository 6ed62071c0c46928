"""Signing and pushing as the user, with real programs and loopback servers, while no command can read a secret."""

import getpass
import io
import json
import os
import shutil
import socketserver
import ssl
import subprocess
import sys
import tarfile
import tempfile
import threading
from base64 import b64encode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from treadle import Answer
from treadle.base.access import Access

from support.editor import installed
from support.sandbox import Box

GIT, PUSH = Access(git=True), Access(push=True)
SSHD = "/usr/sbin/sshd"
TOKEN = "canary-token-7Zq8x7Lm2Pw9"


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def run(*words):
    return subprocess.run([*map(str, words)], check=True, capture_output=True, text=True).stdout


def configure(settings):
    for key, value in settings.items():
        run("git", "config", "--global", key, value)


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


@pytest.fixture
def key(repository, home):
    """The user's SSH key, with which they sign their commits."""
    if not shutil.which("ssh-keygen"):
        pytest.skip("needs ssh-keygen")
    (home / ".ssh").mkdir(0o700)
    run("ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key := home / ".ssh/id_ed25519")
    (signers := home / ".ssh/signers").write_text(f"test@example.com {key.with_suffix('.pub').read_text()}")
    configure({"gpg.format": "ssh", "user.signingKey": "~/.ssh/id_ed25519.pub", "gpg.ssh.allowedSignersFile": signers})
    configure({"commit.gpgSign": "true"})
    return key


@pytest.fixture
def remote(repository, tmp_path):
    repository.git("init", "-q", "--bare", str(remote := tmp_path / "remote.git"))
    return remote


@pytest.fixture
def ssh_port(repository, key, remote, tmp_path):
    """The port of an OpenSSH server that admits the key, and on which `origin` is."""
    if not os.path.exists(SSHD) or (os.geteuid() == 0 and sys.platform == "linux" and not os.path.isdir("/run/sshd")):
        pytest.skip("needs openssh-server, and as root its folder /run/sshd")
    run("ssh-keygen", "-qt", "ed25519", "-N", "", "-f", host_key := tmp_path / "host_key")
    options = (f"AuthorizedKeysFile={key}.pub", "StrictModes=no", f"SetEnv=HOME={tmp_path}", "PermitUserRC=no")
    sshd = [SSHD, "-i", "-f", os.devnull, "-E", os.devnull, "-h", host_key, *(f"-o{option}" for option in options)]

    def handle(connection, *_):
        subprocess.run(sshd, stdin=connection, stdout=connection)

    with serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle)) as port:
        (known := key.with_name("known_hosts")).write_text(f"* {host_key.with_suffix('.pub').read_text()}")
        configure({"core.sshCommand": f"ssh -F /dev/null -i {key} -o IdentitiesOnly=yes -o UserKnownHostsFile={known}"})
        repository.git("remote", "add", "origin", f"ssh://{getpass.getuser()}@127.0.0.1:{port}{remote}")
        yield port


def test_a_commit_and_a_tag_are_signed_with_an_ssh_key_that_no_command_can_read(box, repository, key):
    said = box.out(
        f"git commit -q --allow-empty -m x && git tag -sm v v && git log -1 --format=%G? && ! cat {key}", access=GIT
    )

    assert (said.split()[0], "PRIVATE" in said) == ("G", False)
    repository.git("verify-commit", "HEAD")
    repository.git("verify-tag", "v")


@needs("ssh-agent")
def test_a_key_that_only_the_users_agent_holds_signs_too(box, repository, key, monkeypatch):
    with tempfile.TemporaryDirectory() as short:
        monkeypatch.setenv("SSH_AUTH_SOCK", f"{short}/socket")
        with subprocess.Popen(["ssh-agent", "-Da", f"{short}/socket"], stdout=subprocess.PIPE) as agent:
            try:
                agent.stdout.readline()
                run("ssh-add", key)
                key.unlink()
                configure({"user.signingKey": f"key::{key.with_suffix('.pub').read_text().strip()}"})

                box.out(f"git commit -q --allow-empty -m x && ! SSH_AUTH_SOCK={short}/socket ssh-add -l", access=GIT)
            finally:
                agent.terminate()
    repository.git("verify-commit", "HEAD")


@needs("gpg", "gpgconf")
def test_a_commit_is_signed_with_gnupg_and_nothing_else_is(box, repository, monkeypatch):
    with tempfile.TemporaryDirectory() as short:  # since its sockets' paths must be
        monkeypatch.setenv("GNUPGHOME", short)
        try:
            run("gpg", "--batch", "--passphrase", "", "--quick-gen-key", "Test <test@example.com>", "ed25519")
            signer = '"$(git config gpg.openpgp.program)"'

            assert box.out("git commit -qS --allow-empty -m x && git log -1 --format=%G?", access=GIT) == "G\n"
            for line in (f"echo I owe | {signer} --status-fd=2 -bsau Test", f"{signer} -a --export-secret-keys"):
                assert "BEGIN PGP" not in (refused := box.run(line, access=GIT)).text and refused.code
            repository.git("verify-commit", "HEAD")
        finally:
            run("gpgconf", "--kill", "all")


def test_without_the_grant_nothing_is_signed_and_a_test_suites_commits_still_work(box, key):
    commit = "git init -q r && git -C r commit -q --allow-empty -m x && git -C r cat-file commit HEAD"

    assert "gpgsig" not in box.out(f'cd "$TMPDIR" && {commit}')
    assert box.blocked(commit).access == GIT


def test_no_program_that_a_new_repository_names_runs_outside_the_sandbox(box, home, site):
    configure({"user.name": "A", "user.email": "a@example.test"})
    box.project.write("planted", f"#!/bin/sh\ntouch {home}/escaped\n").chmod(0o755)
    keys = ("gpg.program", "core.sshCommand", "credential.helper")
    box.out("git init -q" + "".join(f' && git config {name} "$PWD/planted"' for name in keys))

    line = f"git ls-remote http://127.0.0.1:{site.port}/r; git commit -S --allow-empty -m x"
    blocked = box.blocked(line, access=GIT | Access(hosts=frozenset({f"localhost:{site.port}"})))

    assert not (home / "escaped").exists()
    assert "core.sshcommand, gpg.program, credential.helper only from the user's own" in blocked.cause


def test_the_ssh_key_serves_only_git_and_a_push_only_once_granted(box, repository, ssh_port, remote, tmp_path):
    reach = Access(hosts=frozenset({f"localhost:{ssh_port}"}))

    assert box.blocked("git ls-remote origin", access=reach).access == GIT
    assert box.blocked("git ls-remote origin", access=GIT).final
    assert box.blocked("git push origin HEAD:x", access=reach | GIT).access.push
    assert box.run(f"$GIT_SSH_COMMAND -p {ssh_port} 127.0.0.1 'touch {tmp_path}/ran'", access=reach | GIT).code
    box.out("git push origin HEAD:x && git clone -qb x $(git remote get-url origin) c", access=reach | GIT | PUSH)

    assert (repository.read("c/a.txt"), (tmp_path / "ran").exists()) == ("a\n", False)


class GitOverHttp(BaseHTTPRequestHandler):
    """Git's own server, behind a login."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        while self.headers["Transfer-Encoding"] and (chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]):
            body += chunk
        if self.headers["Authorization"] != f"Basic {b64encode(f'me:{TOKEN}'.encode()).decode()}":
            self.wfile.write(b"HTTP/1.0 401 No\r\nWWW-Authenticate: Basic\r\n\r\n")
            return
        path, _, query = self.path.partition("?")
        env = {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command, "REMOTE_USER": "me"}
        env |= {"GIT_PROJECT_ROOT": self.server.root, "GIT_HTTP_EXPORT_ALL": "1", "PATH": os.environ["PATH"]}
        env |= {"CONTENT_TYPE": self.headers["Content-Type"] or "", "GIT_PROTOCOL": self.headers["Git-Protocol"] or ""}
        reply = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True).stdout
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + reply)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@needs("openssl")
def test_a_push_over_https_uses_the_credential_helper_and_no_command_sees_the_token(box, repository, remote, home):
    pem = remote.with_name("certificate.pem")
    make = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    )
    run("openssl", *make.split(), "-keyout", pem.with_name("key"), "-out", pem)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem, pem.with_name("key"))
    server = ThreadingHTTPServer(("127.0.0.1", 0), GitOverHttp)
    server.root, server.socket = remote.parent, context.wrap_socket(server.socket, server_side=True)
    (repository.root / "large").write_bytes(os.urandom(2 << 20))  # which git sends in chunks
    with serving(server) as port:
        (home / ".git-credentials").write_text(f"https://me:{TOKEN}@127.0.0.1%3a{port}\n")
        configure({"credential.helper": "store", "http.sslCAInfo": pem})
        repository.git("remote", "add", "origin", url := f"https://127.0.0.1:{port}/remote.git")
        granted = GIT | Access(hosts=frozenset({f"localhost:{port}"}))

        assert box.blocked("git add . && git commit -m x && git push origin HEAD", access=granted).access.push
        said = box.out("export GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0; git push origin HEAD:x", access=granted | PUSH)
        said += box.out(f"git clone -qb x {url} copy", access=granted)
        said += box.run(f"echo url={url} | git credential fill; env", access=granted | PUSH).text

    assert (repository.root / "copy/large").stat().st_size == 2 << 20
    assert f"To {url}" in said and TOKEN not in said and "Authorization" not in said


@pytest.mark.parametrize("place", ["url", "insteadOf", "header"])
def test_a_token_in_gits_config_logs_in_and_outlasts_changes_and_no_command_reads_it(box, repository, remote, place):
    server = ThreadingHTTPServer(("127.0.0.1", 0), GitOverHttp)
    server.root, encoded = remote.parent, b64encode(f"me:{TOKEN}".encode()).decode()
    with serving(server) as port:
        plain, secret = (f"http://{login}127.0.0.1:{port}/" for login in ("", f"me:{TOKEN}@"))
        repository.git("remote", "add", "origin", f"{secret if place == 'url' else plain}remote.git")
        if place == "insteadOf":
            configure({f"url.{secret}.insteadOf": plain})
        if place == "header":
            repository.git("config", f"http.{plain}.extraHeader", f"AUTHORIZATION: Basic {encoded}")
        granted = GIT | PUSH | Access(hosts=frozenset({f"localhost:{port}"}))

        show = "cat .git/config ~/.gitconfig; git remote -v"
        said = box.out(f"{show}; git push -u origin HEAD:x && git remote rename origin o && {show}", access=granted)
        said += box.out("git fetch o && git rev-parse --abbrev-ref @{u}", access=granted)
        box.blocked("git remote set-url o https://me:hidden-by-treadle@example.com/a", access=granted)

    assert said.endswith("o/x\n") and TOKEN not in said and encoded not in said
    assert "hidden-by-treadle" not in repository.read(".git/config")


@needs("pre-commit")
def test_pre_commit_is_installed_after_one_prompt_and_its_hooks_run(box, repository):
    hook = {"id": "a", "name": "no-todo", "entry": "TODO", "language": "pygrep", "files": "txt"}
    repository.write(".pre-commit-config.yaml", json.dumps({"repos": [{"repo": "local", "hooks": [hook]}]}))
    box.settings["allow"], box.answer = ["git(local)"], "once"

    assert box.shell("pre-commit install").status == "success"
    refused = box.shell("echo TODO > b.txt && git add -A && echo unstaged >> a.txt && git commit -m x")

    assert (refused.status, "b.txt:1:TODO" in refused.output) == ("error", True)
    assert (repository.read("a.txt"), len(box.prompts)) == ("a\nunstaged\n", 1)


@needs("node")
def test_husky_does_not_fail_an_install_that_shares_a_line_with_git(box, repository):
    shutil.copytree(installed("husky"), repository.root / "husky")
    repository.write(".husky/pre-commit", "echo checked")
    subprocess.run(["node", "husky/bin.js"], cwd=repository.root, check=True)

    assert "checked" in box.out("node husky/bin.js && git commit --allow-empty -m x", access=GIT)


class Remembering(Box):
    def _asked(self, request):
        self.prompts.append(request)
        return Answer("project" if "project" in request.choices else "once")


@needs("npm")
def test_a_project_goes_from_branch_to_push_with_few_prompts(box, repository, ssh_port, remote, site):
    husky = installed("husky")
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.add(husky, "package")
    registry, manifest = f"http://127.0.0.1:{site.port}", json.loads((husky / "package.json").read_text())
    versions = {manifest["version"]: manifest | {"dist": {"tarball": f"{registry}/husky.tgz"}}}
    site.pages["/husky"] = "application/json", json.dumps({"name": "husky", "versions": versions}).encode()
    site.pages["/husky.tgz"] = "application/gzip", packed.getvalue()
    scripts = {"prepare": "husky", "test": "node -e \"console.log('tests pass')\""}
    repository.write("package.json", json.dumps({"scripts": scripts, "devDependencies": {"husky": "9"}}))
    repository.write(".npmrc", f"registry={registry}\naudit=false\nupdate-notifier=false\nprefer-online=true\n")
    repository.write(".gitignore", "node_modules\npackage-lock.json\n")
    repository.write(".husky/pre-commit", scripts["test"])
    repository.git("add", "-A")
    repository.git("commit", "-qm", "set up")
    subprocess.run(["node", husky / "bin.js"], cwd=repository.root, check=True)
    prompts = []

    for name in ("first", "second"):
        thread = Remembering(repository, box.backend)
        thread.settings["personal"] = True
        lines = [f"git switch -c {name}", "rm -rf node_modules package-lock.json; npm install", "npm test"]
        lines += f"echo {name} > a.txt && git add -A && git commit -m {name}", f"git push -u origin {name}"
        results = [thread.shell(line) for line in lines]
        assert [(result.status, "sandbox" in result.output) for result in results] == [("success", False)] * 5, results
        assert "tests pass" in results[3].output
        prompts.append([lines.index(prompt.subject.split("for: ")[-1]) for prompt in thread.prompts])

    assert prompts == [[0, 1, 4], [4]]  # for git, the registry and the push
    assert run("git", "-C", remote, "log", "-2", "--format=%s %G?", "second") == "second G\nfirst G\n"
    assert repository.git("rev-parse", "--abbrev-ref", "@{upstream}") == "origin/second\n"
