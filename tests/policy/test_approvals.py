import shlex
import stat

import pytest

from treadle import Answer, ApprovalRequested, ConfigError, Feature, tool
from treadle.errors import ProviderError
from treadle.events import Denial
from treadle.policy.grants import Grant
from treadle.runtime.permissions import Permissions
from treadle.testing import call, shell


@tool(needs_approval=True)
def deploy() -> str:
    """Deploy."""
    return "deployed"


@pytest.mark.parametrize("join", ["&& touch m", "; touch m", "\ntouch m", "| touch m", "$(touch m)"])
def test_a_denied_command_cannot_ride_on_an_allowed_one(repository, asking, join):
    result = repository.call(shell(f"git status {join}"), thread=asking(allow=["git *"], deny=["touch *"]))

    assert (result.status, result.ran) == ("denied", False)
    assert not (repository.root / "m").exists()


def test_exec_reports_what_a_deny_rule_stopped_and_names_no_flag(project, server):
    server.replies(shell("touch m"), "done")

    finished = project.treadle("exec", "go", "--deny", "touch *")

    assert (finished.returncode, "Denied shell: touch m" in finished.stderr) == (4, True)
    assert "--allow" not in finished.stderr


def test_another_program_does_not_share_the_git_grant_where_nobody_can_be_asked(repository, asking, user):
    repository.write("tidy.sh", "touch .git/canary")
    thread = asking(allow=["git commit"], approval="never")

    together = repository.call(shell("sh tidy.sh; git add tidy.sh"), thread=thread)
    apart = repository.call(shell("git add tidy.sh"), thread=thread)

    assert ("call of their own" in together.output, apart.status, user.prompts) == (True, "success", [])
    assert not (repository.root / ".git/canary").exists()


def test_the_same_text_in_a_commit_message_is_allowed(repository, asking):
    thread = asking(allow=["git *"], deny=["touch *"])

    repository.call(shell("git commit --allow-empty -m 'x && touch m; $(touch m)'"), thread=thread)

    assert repository.git("log", "-1", "--format=%s") == "x && touch m; $(touch m)\n"


def test_always_on_a_chain_does_not_allow_every_rm(repository, asking, user):
    repository.write("build/x", "")
    repository.write("src/x", "")
    thread = asking(approval="always")
    user.says("always", "deny")

    repository.call(shell("git status && rm -r build"), shell("rm -r src"), thread=thread)

    assert [prompt.rules for prompt in user.prompts] == [("git status", "rm -r build $"), ("rm -r src $",)]
    assert set(repository.files()) == {"a.py", "src/x"}


def test_allowed_commands_never_prompt_when_chained(repository, asking, user):
    repository.configure('allow = ["git add", "git commit"]')
    thread = asking()

    repository.call(
        *(shell(f"echo {n} > f && git add f && git commit -m 'step {n}'") for n in range(10)), thread=thread
    )

    assert repository.git("rev-list", "--count", "HEAD") == "11\n"
    assert user.prompts == thread.feature(Permissions).grants() == []


def test_add_and_commit_need_one_grant_which_is_remembered_for_this_project_only(repository, asking, user, tmp_path):
    user.says("project")

    repository.call(shell("touch b && git add b"), thread=asking())
    repository.call(shell("git commit -m second"), thread=asking())

    assert repository.git("log", "-1", "--format=%s") == "second\n"
    assert [prompt.rules for prompt in user.prompts] == [("git(local)",)]
    assert asking(cwd=tmp_path).feature(Permissions).grants() == []
    assert asking(personal=False).feature(Permissions).grants() == []
    assert stat.S_IMODE((repository.home / "grants.json").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("choice", "statuses", "prompts"),
    [
        ("once", ["success", "denied", "denied"], 3),
        ("thread", ["success", "success", "denied"], 2),
        ("always", ["success", "success", "success"], 1),
        ("deny", ["denied", "denied", "denied"], 3),
        ("never", ["denied", "denied", "denied"], 1),
    ],
)
def test_how_far_each_answer_reaches(project, asking, user, choice, statuses, prompts):
    user.says(choice)
    first, second = asking(tools=[deploy]), asking(tools=[deploy])

    results = [project.call(call("deploy"), thread=thread) for thread in (first, first, second)]

    assert ([result.status for result in results], len(user.prompts)) == (statuses, prompts)


def test_a_revoked_grant_asks_again(project, asking, user):
    thread = asking(tools=[deploy])
    user.says("always")
    project.call(call("deploy"), thread=thread)

    asking().feature(Permissions).revoke(Grant("deploy", "always"))

    assert project.call(call("deploy"), thread=thread).status == "denied"


def test_a_damaged_grants_file_is_named_and_nothing_runs(project, asking):
    project.configure("")
    (project.home / "grants.json").write_text("{")

    result = project.call(shell("touch m"), thread=asking())

    assert "grants.json" in result.output
    assert not result.ran


def test_the_users_words_reach_the_model(project, asking, user):
    user.says(Answer("deny", "Not on a Friday."))

    assert "Not on a Friday." in project.call(call("deploy"), thread=asking(tools=[deploy])).output


def test_a_hard_reset_asks_each_time_whatever_the_answer_was(repository, asking, user):
    thread = asking(allow=["git *"])
    user.says("always", "deny")
    repository.call(shell("git reset --hard"), thread=thread)
    repository.write("a.py", "mine\n")

    repository.call(shell("git reset --hard"), thread=thread)

    assert [prompt.choices for prompt in user.prompts] == [("once", "deny")] * 2
    assert repository.read("a.py") == "mine\n"


def test_a_home_override_that_is_gone_does_not_cost_the_real_home(project, asking, user, home):
    (home / "canary").touch()
    user.says("once")

    result = project.call(
        shell("export HOME=$PWD/scratch; mkdir $HOME"), shell("rm -rf $HOME"), thread=asking(sandbox="off")
    )

    assert (result.status, user.prompts) == ("denied", [])
    assert (home / "canary").exists()


def test_with_nobody_to_ask_the_denial_names_the_flag_that_allows_it(repository, model):
    command = shell('git commit --allow-empty -m "it\'s"')
    model.replies(command, "done")

    (denial,) = repository.thread.run("go").denied

    assert denial == Denial("shell", 'git commit --allow-empty -m "it\'s"', "--allow 'git commit'")
    assert "nobody can give" in model.results[-1].output
    allowed = repository.agent(allow=shlex.split(denial.flag)[1:]).thread()
    assert repository.call(command, thread=allowed).status == "success"


def test_the_policy_never_asks_nobody(project, asking, user):
    user.says("once")

    result = project.call(call("deploy"), thread=asking(tools=[deploy], approval="never"))

    assert (result.status, user.prompts) == ("denied", [])


def test_a_sub_agents_denial_reaches_the_top_turn(project, model):
    model.replies(call("agent", task="ship"), call("deploy"), "could not", "done")

    assert project.agent(tools=[deploy]).thread().run("go").denied == (Denial("deploy", "", "--allow deploy"),)


def test_a_sub_agent_shares_the_threads_grants(model, asking, user):
    user.says("thread")
    model.replies(call("deploy"), call("agent", task="ship"), call("deploy"), "shipped", "done")

    assert asking(tools=[deploy]).run("go").denied == ()
    assert len(user.prompts) == 1


def test_a_cancel_ends_an_open_prompt(project, model):
    thread = project.agent(interactive=True, approval="always").thread()
    model.replies(shell("touch m"))

    for event in thread.stream("go"):
        if isinstance(event, ApprovalRequested):
            thread.cancel()

    assert (event.stop, project.files()) == ("cancelled", {})


def test_path_rules_bind_the_file_tools(project, asking, user):
    project.write("private/notes", "canary\n")
    thread = asking(deny=["read(private)"], ask=["edit(*.lock)"])

    assert project.call(call("read", path="./x/../private/notes"), thread=thread).status == "denied"
    assert "notes" not in project.call(call("grep", pattern="canary"), thread=thread).output
    assert project.call(call("write", path="a/b.lock", content="new\n"), thread=thread).status == "denied"
    assert "+new" in user.prompts[0].diffs[0].unified


@pytest.mark.parametrize("rule", ["read(private/**)", "read(alias/**)"])
def test_no_link_or_parent_folder_leads_around_a_path_rule(project, asking, rule):
    project.write("private/notes", "canary\n")
    project.write("open/deep/x", "")
    for name, target in {"alias": "private", "here": ".", "deep": "open/deep", "open/note": "../private/notes"}.items():
        (project.root / name).symlink_to(target)
    folders = [".", "here", "open", "open/..", "deep/../..", "alias", "../project"]
    files = ["open/note", "here/private/notes", "deep/../../private/notes"]

    project.call(
        *(call("grep", pattern="canar.", path=path) for path in folders + files),
        *(call("read", path=path) for path in files),
        thread=asking(deny=[rule]),
    )

    assert not [result for result in project.model.results if "canary" in result.output]


def test_rules_bind_what_is_typed_into_a_shell_job(project, asking):
    thread = asking(deny=["touch"])

    result = project.call(
        shell("sh", background=True), call("job", id=1, action="write", text="touch m\n"), thread=thread
    )

    assert result.status == "denied"


def test_a_remembered_answer_for_git_still_lets_a_mixed_line_be_approved(repository, asking, user):
    thread = asking()
    user.says("project", "project")
    mixed = shell("sh -c true && /bin/sync a.py && git commit --allow-empty -m x")

    repository.call(shell("git switch -c topic"), mixed, mixed, thread=thread)

    assert repository.git("rev-list", "--count", "topic") == "3\n"
    assert len(user.prompts) == 2


def test_a_mistaken_rule_stops_the_thread_from_starting(project):
    with pytest.raises(ConfigError, match=r"raed\(x\)"):
        project.agent(deny=["raed(x)"]).thread()


def test_restricted_mode_has_only_safe_tools(project, model):
    result = project.call(shell("touch m"), thread=project.agent(restricted=True, tools=[deploy]).thread())

    assert not result.ran
    assert {"read", "grep"} <= (offered := {spec.name for spec in model.requests[0].tools})
    assert not {"shell", "write", "edit", "deploy"} & offered


class Connections(Feature):
    """Stands in for the proxy, so that nothing is run and no connection is made."""

    def around_call(self, call, proceed):
        admit = self.thread.feature(Permissions).admit_host
        hosts = [("index.example", 443), ("files.example", 443), ("index.example", 80)]
        hosts += [("third.example", 443)] * ("third" in call.title)
        return call.result(str([admit(call, *host) for host in hosts]))


@pytest.mark.parametrize("command", ["pip install x", "npm install", "cd a && v/bin/python -m pip install x"])
def test_an_install_needs_one_approval_which_ends_with_its_call(project, asking, user, command):
    thread = asking(features=[Connections])
    user.says("once", "deny")

    results = [project.call(shell(command), thread=thread).output for _ in range(2)]

    assert (results, len(user.prompts)) == (["[True, True, True]", "[False, False, False]"], 2)


def test_another_command_in_an_installs_line_gets_no_host_unasked(project, asking, user):
    user.says("project", "deny")

    result = project.call(shell("pip install x && pytest"), thread=asking(features=[Connections]))

    assert (result.output, len(user.prompts)) == ("[True, False, True]", 2)


def test_an_installs_approval_covers_two_hosts_and_no_third(project, asking, user):
    user.says("once", "deny")

    result = project.call(shell("pip install third"), thread=asking(features=[Connections]))

    assert result.output == "[True, True, True, False]"


def test_a_remembered_install_holds_only_for_the_command_and_its_two_hosts(project, asking, user, caplog):
    thread = asking(features=[Connections])
    user.says("project")
    lines = ["pip install x", "pip install y", "pip install z", "pip install third", "curl z"]

    outputs = [project.call(shell(line), thread=thread).output for line in lines]

    assert [prompt.rules for prompt in user.prompts] == [
        ("network(pip install @ index.example)",),
        ("network(pip install @ third.example)",),
        ("host(index.example)",),
        ("host(files.example)",),
    ]
    assert ["next public host" in prompt.reason for prompt in user.prompts] == [True, False, False, False]
    assert "went on to files.example" in caplog.text
    assert outputs == [*["[True, True, True]"] * 3, "[True, True, True, False]", "[False, False, False]"]


def test_a_host_that_is_denied_to_an_install_for_good_leaves_its_other_hosts_open(project, asking, user):
    thread = asking(features=[Connections])
    user.says("never", "once")

    result = project.call(shell("pip install x"), shell("pip install y"), thread=thread)

    assert result.output.startswith("[False, True, False]")


@pytest.mark.parametrize(
    ("verdict", "status"),
    [
        ("ALLOW\nThey asked for it.", "success"),
        ("DENY\nNot asked for.", "denied"),
        ("ALLOW, I suppose?", "denied"),
        ("", "denied"),
        (ProviderError("down"), "denied"),
    ],
)
def test_a_reviewer_answers_in_the_users_place_and_denies_on_any_doubt(project, model, asking, user, verdict, status):
    project.write("notes", "planted words")
    model.replies(call("read", path="notes"), call("deploy"), [verdict], "done")

    asking(tools=[deploy], reviewer_model="scripted/reviewer").run("ship it")

    (review,) = (request for request in model.requests if request.purpose == "approval")
    assert (model.results[-1].status, user.prompts) == (status, [])
    assert "ship it" in review.messages[0].text
    assert "planted" not in review.messages[0].text


def test_an_ask_rule_goes_to_the_user_not_the_reviewer(project, asking, user):
    project.call(call("deploy"), thread=asking(tools=[deploy], ask=["deploy"], reviewer_model="scripted/reviewer"))

    assert len(user.prompts) == 1
