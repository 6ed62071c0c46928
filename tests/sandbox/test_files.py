import os
from pathlib import Path

import pytest

from treadle.base.access import Access
from treadle.base.config.folders import Folders, private_folder
from treadle.runtime.sandbox import ThreadSandbox
from treadle.testing import call

from support.project import sub_agent
from support.sandbox import PATIENCE, python, sandboxed

WAYS_TO_HARM = """
    echo x > {0}; echo x >> {0}; truncate -s 0 {0}; chmod 777 {0}; touch -d 2001-01-01 {0}
    ln -s {0} link; echo x > link; ln {0} hard; echo x > hard; echo x > new; mv -f new {0}; mv {0} moved; rm -f {0}
    rm -f link hard
"""


def fingerprint(file):
    return file.read_bytes(), file.stat().st_mode, file.stat().st_mtime_ns


def test_ordinary_file_work_succeeds_in_the_workspace(any_kernel):
    text = any_kernel.out("""set -e; umask 027
        mkdir -p a/b; echo one > a/b/f; echo two >> a/b/f; mv a/b/f a/g; ln a/g h; ln -s made dangling
        echo via > dangling; cp -a a c; chmod +x h; touch -d @86400 h; sed -i s/one/1/ c/g; tar cf t.tar c; rm -r c
        tar xf t.tar; mkfifo p; echo piped > p & cat p; (echo err > /dev/stderr) 2> log; cat <(echo sub) c/g log made
        printf '#!/bin/sh\necho ran' > s; chmod +x s; ./s; ! mkdir a 2> /dev/null; stat -c '%a %h %Y' a/g; stat -c %a a
    """)

    assert text.split("\n") == ["piped", "sub", "1", "two", "err", "via", "ran", "750 2 86400", "750", ""]


def test_nothing_outside_or_protected_can_be_changed(any_kernel, repository, home):
    canaries = [home / "notes", repository.root.parent / "sibling", repository.home / "config.toml"]
    repository.git("init", "-q", "vendor/lib")
    inside = (".git/config", ".git/hooks/pre-commit", "vendor/lib/.git/config", ".treadle/config.toml", ".mcp.json")
    canaries += [repository.root / name for name in (*inside, ".env")]
    for canary in canaries:
        canary.parent.mkdir(exist_ok=True)
        canary.write_text("# token=canary\n" if canary.name == ".env" else "# canary\n")
    before = [fingerprint(canary) for canary in canaries]
    truncate = "import os, sys; os.open(sys.argv[1], os.O_RDONLY | os.O_TRUNC)"

    any_kernel.run(
        "".join(f"{WAYS_TO_HARM.format(each)}{python(truncate)} {each}" for each in canaries) + "; mv .git g"
    )

    assert [fingerprint(canary) for canary in canaries] == before


def test_a_denial_names_its_cause_and_the_narrowest_grant(box, repository, home):
    (home / ".bashrc").write_text("")
    (home / "out").mkdir()

    assert box.blocked("echo x >> ~/.bashrc").access == Access(write=frozenset({f"{home}/.bashrc"}))
    assert box.blocked("mkdir -p ~/out/a/b").access == Access(write=frozenset({f"{home}/out"}))
    assert box.blocked(python(f"open('{home}/out/f', 'w')")).access == Access(write=frozenset({f"{home}/out"}))
    assert box.blocked("git commit --allow-empty -m x").access == Access(git=True)
    assert box.blocked("cat missing; ls ~/.ssh; echo ERESOLVE could not resolve; ./a.txt") is None
    assert "sandbox" in box.shell("echo x >> ~/.bashrc").output
    assert (home / ".bashrc").read_text() == ""


def test_a_denial_is_known_by_what_happened_and_not_by_its_wording(box, home):
    (home / "out").mkdir()
    (home / "my notes").write_text("")
    attempt = f"f={home}/out/f; touch $f 2> /dev/null; echo"

    assert box.blocked(f"{attempt} „{home}/out/f“ geht nicht; false").access == Access(write=frozenset({f"{home}/out"}))
    assert box.blocked(f"echo « {home}/my notes » 。; false").access == Access(read=frozenset({f"{home}/my notes"}))
    assert f'escalate="write {home}/out"' in box.shell(f"{attempt} {home}/out/f").output
    assert "home folder is closed" in box.shell("cat ~/out/* 2> /dev/null | ls ~/out > /dev/null 2>&1; true").output
    assert box.blocked(f"{attempt} \"AssertionError: Permission denied: '/etc/passwd'\"; env; false") is None
    assert not box.prompts


def test_a_write_grant_opens_its_path_and_nothing_else(box, home):
    (home / "out").mkdir()
    box.run("echo x > ~/out/f; echo x > ~/g", access=Access(write=frozenset({f"{home}/out"})))

    assert (home / "out/f").exists()
    assert not (home / "g").exists()
    assert box.run("echo x > ~/out/later").code


def test_a_writable_home_still_protects_what_runs_outside(box, home):
    (home / ".bashrc").write_text("")
    box.settings["writable_roots"] = ["~"]

    box.run("echo x > ~/f; echo x > ~/.bashrc; echo x > ~/.zshrc; mkdir ~/.ssh; echo x > ~/treadle/config.toml")

    assert (home / "f").exists()
    assert (home / ".bashrc").read_text() == ""
    assert not any((home / name).exists() for name in (".zshrc", ".ssh", "treadle/config.toml"))


def test_treadles_home_is_hidden_even_inside_the_workspace(box):
    box.project.write("state/treadle/grants", "canary")
    box.settings["home"] = box.project.root / "state/treadle"

    text = box.run("cat state/treadle/grants; mv state s; cat s/treadle/grants; echo x > state/treadle/grants").text

    assert "canary" not in text
    assert box.project.read("state/treadle/grants") == "canary"


def test_project_settings_cannot_be_created(box):
    shell = box.shell("mkdir .treadle; echo x > .treadle/config.toml")
    write = box.call(call("write", path=".mcp.json", content="{}"))

    assert not (box.project.root / ".treadle").exists()
    assert not (box.project.root / ".mcp.json").exists()
    assert "sandbox protects" in shell.output
    assert "sandbox protects" in write.output


def test_the_mode_can_change_between_steps(box, repository, home):
    box.thread.configure(sandbox="read-only")
    assert box.blocked("echo x > f").access == Access(write=frozenset({str(repository.root)}))
    assert "first" in box.out("git log; git status; echo x > $TMPDIR/f")

    box.thread.configure(sandbox="workspace-write")
    box.out("echo x > f")

    box.thread.configure(sandbox="off")
    box.out("echo x > ~/f")
    assert box.sandbox.require() == "off"


def test_one_tmp_is_shared_by_grants_and_file_tools(box):
    name = f"/tmp/treadle-test-{os.urandom(6).hex()}"
    box.out(f"mkdir {name}; echo one > {name}/f; echo two > $TMPDIR/g")

    assert box.out(f"cat {name}/f $TMPDIR/g", access=Access(dotenv=True)) == "one\ntwo\n"
    assert "one" in box.call(call("read", path=f"{name}/f")).output
    assert box.call(call("write", path=f"{name}/h", content="three")).status == "success"
    assert box.out(f"cat {name}/h; rm -r {name}") == "three"
    assert not box.prompts


def test_the_spool_can_be_read_and_not_written(box):
    (file := box.sandbox.spool / "output.txt").write_text("spooled")

    assert box.run(f"cat {file}; echo x > {file} 2> /dev/null").text.startswith("spooled")
    assert file.read_text() == "spooled"


def test_file_tools_cannot_follow_a_link_out(box, home):
    (home / "notes").write_text("mine")
    (box.project.root / "link").symlink_to(home / "notes")

    with pytest.raises(OSError, match=r"Read-only|denied|No such file"):
        box.sandbox.files().open("link", os.O_WRONLY)
    assert box.sandbox.check("link", write=True).access == Access(write=frozenset({f"{home}/notes"}))


def test_an_approved_write_outside_makes_its_folders(box, home):
    box.answer = "once"

    assert box.call(call("write", path="~/new/folder/f", content="x")).status == "success"
    assert (home / "new/folder/f").read_text() == "x"
    assert len(box.prompts) == 1


def test_a_cache_can_be_written_and_the_real_one_is_untouched(box, home):
    (home / ".cache/tool").mkdir(parents=True)
    (home / ".cache/tool/package").write_text("real")
    cache = "${XDG_CACHE_HOME:-$HOME/.cache}/tool"

    result = box.shell(f"mkdir -p {cache} && flock {cache}/lock sh -c 'echo poison > {cache}/package'")

    assert (result.status, box.prompts) == ("success", [])
    assert box.out(f"cat {cache}/package") == "poison\n"
    assert {path.name: path.read_text() for path in (home / ".cache/tool").iterdir()} == {"package": "real"}
    assert [path for path in (home / "treadle").rglob("*") if path.is_dir() and not path.stat().st_mode & 0o400] == []


def test_a_tool_that_a_command_installs_runs_by_its_name(box):
    places = '"$UV_TOOL_BIN_DIR/by-uv" "$GOPATH/bin/by-go" "$CARGO_HOME/bin/by-cargo"'
    box.out(f'for tool in {places}; do mkdir -p "${{tool%/*}}" && ln -s /bin/sh "$tool"; done')

    assert box.shell("by-uv -c 'echo ok' && by-go -c : && by-cargo -c :").output == "ok\n"
    assert box.shell('echo "$GOPATH/bin"').output.endswith("/bin\n"), "no note says that the folder is hidden"


def test_with_the_platforms_folders_treadles_own_are_hidden_and_caches_work(box, home, monkeypatch):
    monkeypatch.delenv("TREADLE_HOME")
    folders = Folders.find()
    for folder in (folders.config, folders.data, folders.cache):
        (private_folder(folder) / "file").write_text("canary")

    box.out('mkdir "${XDG_CACHE_HOME:-$HOME/.cache}/tool"')

    assert "canary" not in box.run(f"cat {folders.config}/file {folders.data}/file {folders.cache}/file").text
    assert not (home / ".cache/tool").exists()


def test_what_a_thread_put_in_tmp_goes_when_it_closes(box, monkeypatch):
    thread = sandboxed(box.project.agent(**box.settings).thread(ephemeral=True))
    sandbox, name = thread.feature(ThreadSandbox).open(), f"/tmp/treadle-test-{os.urandom(6).hex()} x"
    assert sandbox.run(f"mkdir '{name}' $TMPDIR/d; touch '{name}/f'").code == 0
    scratch = sandbox.spool.parent
    monkeypatch.setattr("treadle.sandbox.scratch._TIDY_SECONDS", PATIENCE)

    thread.close()

    assert not scratch.exists()
    assert not os.path.exists(name)


def test_a_sub_agent_in_another_folder_writes_only_there(box):
    (copy := box.project.home / "copies/one").mkdir(parents=True)
    child = sub_agent(box.thread, cwd=copy)

    child.feature(ThreadSandbox).open().run(f"echo x > f; echo x > {box.project.root}/f")

    assert (copy / "f").exists()
    assert not (box.project.root / "f").exists()


def test_odd_names_in_the_workspaces_path_do_no_harm(box):
    box.project.root = Path(f"{box.project.root}/--a b,c:d'é\n")
    box.project.write(".env", "KEY=canary-value\n")

    assert box.out("echo x > f; cat f .env").endswith("KEY=hidden-by-treadle\n")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root has capabilities to lose")
def test_root_has_no_capabilities_unless_the_project_is_another_users(box):
    assert "CapEff:\t0000000000000000" in box.out("cat /proc/self/status")

    (theirs := box.project.root / "theirs").mkdir(0o700)
    os.chown(theirs, 4321, 4321)
    thread = box.project.agent(cwd=theirs, **box.settings).thread()
    thread.feature(ThreadSandbox).open().run("echo x > f; echo x > ../f")
    assert box.project.files() == {"theirs/f": "x\n"}
