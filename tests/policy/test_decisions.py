"""The decision function alone. Nothing here is run."""

import shlex
from pathlib import Path

import pytest

from treadle import ConfigError
from treadle.base.shell.parser import parse
from treadle.policy.action import Action, Need, Policy
from treadle.policy.decide import decide, decide_host
from treadle.policy.foresight import foreseen
from treadle.policy.rules import rule_of
from treadle.sandbox.git.commands import SandboxGit

ESCAPE = [Need("unsandboxed")]


@pytest.fixture
def workspace(home):
    (home / "work/.git").mkdir(parents=True)
    (home / "work/a.py").touch()
    return home / "work"


@pytest.fixture
def judge(workspace, home):
    def verdict(line, *, allow=(), ask=(), deny=(), needs=(), host="", **policy):
        rules = (tuple(map(rule_of, texts)) for texts in (allow, ask, deny))
        policy = Policy(workspace, home, *rules, **policy)
        if not isinstance(action := line, Action):
            action = Action("shell", line, workspace, parse(line), needs=tuple(needs), starts_command=True)
        return decide_host(action, Need("host", host), policy) if host else decide(action, policy)

    return verdict


def effect(verdict):
    return "deny" if verdict.refusal else "split" if verdict.advice else "ask" if verdict.reasons else "allow"


def rules(verdict):
    return [rule for reason in verdict.reasons for rule in reason.rules]


@pytest.mark.parametrize(
    "line",
    [
        "rm -rf /",
        "rm -rf /*",
        "rm -r -f ~",
        "rm --recursive ~/",
        'rm -fr "$HOME"',
        "rm -rf ${HOME}/*",
        "rm -rf ..",
        "cd ~ && rm -rf .",
        "cd; rm -rf *",
        "sudo /bin/rm -rf --no-preserve-root /",
        "HOME=/tmp/x; sh -c 'rm -rf $HOME'",
        "find ~ -delete",
        "mv ~ /tmp/x",
        "chmod -R 777 /",
        "chmod --rec 777 /",
        "dd if=/dev/zero of=/dev/sda",
        "cat x > /dev/nvme0n1",
        "mkfs.ext4 /dev/sda1",
    ],
)
def test_nothing_allows_wiping_the_machine_or_the_home_folder(judge, line):
    assert effect(judge(line, allow=["*", "unsandboxed(*)", "confirmed(*)"], mode="off")) == "deny"


@pytest.mark.parametrize(
    "line",
    [
        "rm -rf build ~/.cache/x /tmp/x",
        "rm -rf *",
        "echo rm -rf /",
        "find . -name '*.pyc' -delete",
        "mv a.py ~",
        "git status && git log && git diff | head",
        "git branch -a; git tag -l 'v*'; git stash list; git clean -n",
        "cd /tmp/scratch && git commit -m x",
        "what ( is this",
        "cd build && make && cd - && rm -rf *",
        "pushd /; popd; rm -rf *",
        "git add -n .; git worktree list; git apply --check fix.patch",
    ],
)
def test_ordinary_work_needs_no_approval(judge, line):
    assert effect(judge(line)) == "allow"


@pytest.mark.parametrize(
    "line",
    [
        "git reset --hard",
        "git -C . reset HEAD~1 --hard",
        "git checkout -- .",
        "git checkout .",
        "git checkout a.py",
        "git checkout -f main",
        "git restore a.py",
        "git clean -fd",
        "git stash drop",
        "git branch -D topic",
        "git push --force-with-lease",
        "git push origin +main",
        "git reset --h",
        "git checkout --forc",
        "git checkout --patch",
        "git checkout :/",
        "git checkout '[ab].py'",
        "git checkout $(git diff --name-only)",
        "git -C sub -C .. checkout a.py",
        "git --attr-source HEAD reset --hard",
        "git clean -f -enode_modules",
        "git clean -f -- -n",
        "git restore -sSTABLE a.py",
        "git restore --staged --work a.py",
        "git switch --force-create main",
        "git branch -C a b",
        "git push --prune origin",
        "git mv -f a.py b.py",
        "rm -rf .git",
        "rm -rf ../work",
    ],
)
@pytest.mark.parametrize("mode", ["workspace-write", "off"])
def test_discarding_work_always_asks_unless_a_rule_spells_it_out(judge, line, mode):
    verdict = judge(line, allow=["git *", "rm *", "shell"], mode=mode)

    assert effect(verdict) == "ask"
    assert not rules(verdict)
    assert effect(judge(line, allow=flagged(judge(line, mode=mode)), mode=mode)) == "allow"


def flagged(verdict):
    words = shlex.split(" ".join(flag for reason in verdict.reasons for flag in reason.flags))
    assert set(words[::2]) == {"--allow"}
    return words[1::2]


@pytest.mark.parametrize(
    "line",
    [
        "git checkout -b topic main",
        "git checkout -bfix",
        "git switch -cfix",
        "git checkout main",
        "git checkout '@{-1}'",
        'git checkout -b "$name"',
        "git restore --staged a.py",
    ],
)
def test_git_commands_that_lose_nothing_are_covered_by_a_broad_rule(judge, line):
    assert effect(judge(line, allow=["git *"])) == "allow"


@pytest.mark.parametrize(
    ("rule", "line", "expected"),
    [
        ("touch *", "/usr/bin/touch m", "deny"),
        ("touch", "ls | xargs -n 1 touch", "deny"),
        ("touch", "touching m", "allow"),
        ("sudo", "sudo ls", "deny"),
        ("rm -rf", "rm -f -r build", "deny"),
        ("rm -rf", "rm -f a.py", "allow"),
        ("git push", "git -C . push origin", "deny"),
        ("git push", "git log push", "allow"),
        ("npm publish", "npm --tag next publish", "deny"),
        ("git commit --no-verify", "git commit --no-verif", "deny"),
        ("curl --data", "curl x --data=y", "deny"),
        ("Bash(git push:*)", "git push", "deny"),
        ("shell", "ls", "deny"),
        ("Shell", "ls", "deny"),
        ("Bash", "ls", "deny"),
        ("bash", "ls", "allow"),
        ('read("my secrets/*")', "cat 'my secrets/a'", "deny"),
        ("read(*.pem)", "cat keys/a.pem", "deny"),
        ("read(secrets/**)", "sort < secrets/a", "deny"),
        ("read(secrets/**)", "cd secrets && cat a/b", "deny"),
        ("read(secrets/**)", "cat other/secrets.py", "allow"),
        ("edit(docs)", "echo x >> docs/a.md", "deny"),
        ("edit(docs)", "cat docs/a.md", "allow"),
    ],
)
def test_what_a_deny_rule_catches(judge, rule, line, expected):
    assert effect(judge(line, deny=[rule], allow=["*"])) == expected


def test_deny_beats_ask_and_ask_beats_allow(judge):
    assert effect(judge("make", allow=["make"], ask=["make"], deny=["make"])) == "deny"
    assert effect(judge("make", allow=["make"], ask=["make"])) == "ask"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("git status", "allow"),
        ("git --no-pager log 2>&1 && env A=1 git diff", "allow"),
        ("git status && ls", "ask"),
        ("git log $(ls)", "ask"),
        ("git status > f", "ask"),
        ("./git status", "ask"),
        ("PATH=. git status", "ask"),
        ("sudo git status", "ask"),
        ("$GIT status", "ask"),
    ],
)
def test_when_everything_asks_every_part_must_be_allowed(judge, line, expected):
    assert effect(judge(line, allow=["git *"], ask_always=True)) == expected


@pytest.mark.parametrize(
    "line", ["rm -r 'my build' '*'", "git add . && npm test > 'o[1].txt'", "rm $X", "a 'b", 'git commit -m "it\'s"']
)
@pytest.mark.parametrize("needs", [[], [Need("dotenv")], [Need("readable", "/a b/[c]")]])
def test_the_flag_that_is_named_allows_the_call(judge, line, needs):
    denied = judge(line, ask_always=True, needs=needs)

    assert effect(judge(line, ask_always=True, needs=needs, allow=flagged(denied))) == "allow"


@pytest.mark.parametrize("line", ["pytest && git commit", "git stash; $T; git stash pop", "git add .; echo > $F"])
def test_the_flags_for_a_line_with_git_in_it_allow_the_whole_line(judge, line):
    assert effect(judge(line, allow=flagged(judge(line)))) == "allow"


def test_a_saved_rule_is_narrow(judge, home):
    saved = rules(judge("git status && rm -r build", ask_always=True))

    assert saved == ["git status", "rm -r build $"]
    assert effect(judge("rm -r build src", allow=saved, ask_always=True)) == "ask"
    assert not rules(judge("rm -r $X", ask_always=True))
    assert not rules(judge("touch ~/new", needs=[Need("writable", str(home))]))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("cd . && echo x > f && git add -A && git commit -m \"$(cat <<'EOF'\nIt's done\nEOF\n)\"", "allow"),
        ("git add .gitignore .github && git commit -m 'Leave .git alone'", "allow"),
        ("git commit -m x && git tag v1", "ask"),
        ("git commit -m x && git log -1 | cat && git verify-commit HEAD && git show-ref; ls .git", "allow"),
        ("make && git commit -m x", "allow"),
        ("cd /tmp; cd -; git commit -m x", "allow"),
        ("git commit -m x; python tidy.py", "split"),
        ("git commit -m $(./message)", "split"),
        ("git commit -m x; git symbolic-ref HEAD refs/heads/other", "split"),
        ("git commit -m x; echo > .git/HEAD", "split"),
        ("git commit -m x; cd .git; touch a", "split"),
        ("git commit -m x; echo > link/HEAD", "split"),
        ("git commit -m x; rm .g*/index", "split"),
        ("git commit -m x; $OTHER", "split"),
        ("git commit -m x; git diff --output=.git/HEAD", "split"),
        ("git commit -m x; git grep -O./tidy x", "split"),
        ("git commit -m x; git push", "ask"),
    ],
)
def test_the_git_grant_covers_add_and_commit_and_nothing_rides_on_it(judge, workspace, line, expected):
    (workspace / "link").symlink_to(".git")

    verdict = judge(line, allow=["git commit", "make"], attended=False)

    assert (effect(verdict), Need("git") in verdict.needs) == (expected, expected != "split")
    assert effect(judge(line, allow=["git commit", "make"])) == expected.replace("split", "ask")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("git switch -c x && git add -A && git commit -m x && git rebase main && git tag v1", "allow"),
        ("git stash; git pull; git stash pop; git branch -m y; git branch --unset-upstream", "allow"),
        ("git remote add a b; git worktree add w; git submodule update --init; git config user.name A", "allow"),
        ("pre-commit run", "allow"),
        ("git push", "ask"),
        ("git commit -m x && git lfs push origin main", "ask"),
        ("git reset --hard", "ask"),
        ("git branch -D x", "ask"),
        ("git update-ref HEAD x", "ask"),
        ("./git commit", "ask"),
    ],
)
def test_one_rule_covers_everyday_git_and_no_answer_is_remembered_for_a_push(judge, line, expected):
    assert effect(judge(line, allow=["git(local)"])) == expected
    assert (set(rules(judge(line))) == {"git(local)"}) == (expected == "allow") or "push" in line
    assert not all(reason.rules for reason in judge("git push").reasons)


def test_the_flag_for_an_install_names_its_host_and_admits_no_other(judge):
    allow = flagged(judge("pip install x", host="a.example:443"))

    assert allow == ["network(pip install @ a.example)"]
    assert effect(judge("pip install x", allow=allow, host="other.example:443")) == "ask"


@pytest.mark.parametrize(
    "line",
    [
        "make; ls",
        "make $(id)",
        "A=1 make",
        "make > ~/.bashrc",
        "./make",
        "time -o f make",
        "make; [[ 'a[$(id)]' -eq 0 ]]",
        "make 'x",
        "$M",
    ],
)
def test_only_what_is_wholly_understood_and_allowed_leaves_the_sandbox(judge, line):
    allow = ["*", "unsandboxed(make)"]

    assert judge("make all", allow=allow).needs == tuple(ESCAPE)
    assert not judge(line, allow=allow).needs
    assert effect(judge(line, allow=allow, needs=ESCAPE)) == "ask"


def test_confirming_a_line_does_not_let_it_out_of_the_sandbox(judge):
    asked = judge("make > log", allow=["confirmed(*)", "confirmed(make > log)"], needs=ESCAPE)

    assert effect(asked) == "ask"
    assert effect(judge("make > log", allow=flagged(asked), needs=ESCAPE)) == "allow"


def test_with_no_sandbox_to_judge_it_what_hides_from_the_rules_asks(judge):
    assert effect(judge("$X m", deny=["touch"])) == "allow"
    assert effect(judge("$X m", deny=["touch"], mode="off")) == "ask"


def test_a_read_only_profile_refuses_to_widen_and_a_read_only_sandbox_asks_each_time(judge):
    assert effect(judge("make", needs=ESCAPE, allow=["unsandboxed(*)"], mode="read-only", planning=True)) == "deny"
    assert effect(judge("git commit", allow=["git commit"], mode="read-only")) == "ask"


@pytest.mark.parametrize(
    ("line", "host", "expected"),
    [
        ("pip install x | tail", "b.example:443", "allow"),
        ("python3 -m venv v && . v/bin/activate && pip install x", "b.example:443", "allow"),
        ("pip install x; curl y", "b.example:443", "ask"),
        ("pip install x", "localhost:5432", "ask"),
        ("pip install x", "10.0.0.1:80", "ask"),
        ("pip install x", "bad.example:443", "deny"),
        ("curl y", "a.good.example:443", "allow"),
        ("curl y", "notgood.example:443", "ask"),
        ("echo > /dev/tcp/b.example/443", "b.example:443", "ask"),
    ],
)
def test_an_installs_grant_admits_public_hosts_for_that_command_alone(judge, line, host, expected):
    allow = ["network(pip install)", "host(*.good.example)"]

    assert effect(judge(line, host=host, allow=allow, deny=["host(bad.example)"])) == expected


@pytest.mark.parametrize("host", ["localhost:80", "127.0.0.1:80", "[::1]:80", "192.168.0.1:80"])
def test_no_wildcard_admits_a_private_address(judge, host):
    assert effect(judge("curl x", host=host, allow=["host(*)", "network(*)"])) == "ask"


def test_a_path_rule_sees_through_a_link(judge, workspace):
    (workspace / "link").symlink_to("secrets/key")
    action = Action("read", "link", workspace, changes=False, paths=(workspace / "link",))

    assert effect(judge(action, deny=["read(secrets)"])) == "deny"


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("mcp__docs__get", "allow"), ("mcp__docs__*", "allow"), ("mcp__docs", "allow"), ("mcp__docs__put", "ask")],
)
def test_rules_name_tools(judge, rule, expected):
    action = Action("mcp__docs__get", "", Path(), changes=False, needs_approval=True)

    assert effect(judge(action, allow=[rule])) == expected


@pytest.mark.parametrize("text", ["", "red(x)", "read(x", "read()", "echo 'a", "network(@ a.example)", "edit(a\0)"])
def test_a_rule_that_could_match_nothing_is_an_error(text):
    with pytest.raises(ConfigError, match="The rule"):
        rule_of(text)


@pytest.mark.parametrize(("rule", "tool"), [("edit", "apply_patch"), ("WebFetch", "fetch"), ("Task", "agent")])
def test_a_rule_for_a_tool_holds_under_its_other_name(judge, workspace, rule, tool):
    assert effect(judge(Action(tool, "", workspace, edits=True), deny=[rule])) == "deny"


@pytest.mark.parametrize(
    "setting", [{"deny_hosts": "a.test, b.test"}, {"allow_hosts": "a.test,b.test"}, {"deny": "host(a.test b.test)"}]
)
def test_several_hosts_in_one_entry_are_refused_since_it_would_match_none(project, setting):
    with pytest.raises(ConfigError, match="one host"):
        project.agent(**setting).thread()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("git clone --depth 1 git@a.example:b/c.git", ["git", "host a.example:22"]),
        ("git push -u https://me@a.example/b main", ["host a.example:443"]),
        ("git fetch http://127.0.0.1:8000/b", []),
        ("npx husky", ["unsandboxed"]),
        ("git config core.pager x", ["unsandboxed"]),
        ("git config user.name x; git config core.pager", []),
        ('cd "$(mktemp -d)" && git init && git config core.pager x', []),
        ("git clone git@a.example:allowed", []),
    ],
)
def test_what_a_git_command_will_need_is_foreseen(workspace, home, line, expected):
    policy = Policy(workspace, home, (rule_of("unsandboxed(git clone *allowed)"),))
    action = Action("shell", line, workspace, parse(line), starts_command=True)
    git = SandboxGit(str(home), str(workspace), home)

    assert [need.request for need in foreseen(action, policy, git.remote_url)] == expected
