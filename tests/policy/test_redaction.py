import json
import re
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, strategies as st

from treadle import Call, tool
from treadle.base.secrets import RedactedStream, Redactor, is_secret_path, is_secret_variable
from treadle.errors import ProviderError
from treadle.events import Reasoning, ToolUpdated
from treadle.testing import call, shell

KEY = "made-up-9f8e7d6c5b4a3210"
HIDDEN = "[redacted:SERVICE_TOKEN]"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", KEY)


def test_a_secret_reaches_no_request_event_or_journal(project, model):
    project.write("AGENTS.md", f"The key is {KEY}.")
    project.write("app.py", f"key = '{KEY}'\nold = 1\n")
    edit = call("edit", path="app.py", old_text="old", new_text="new")
    model.replies([shell("cat app.py"), call("read", path="app.py"), edit], ProviderError(f"Bad key {KEY}"))

    events = b"".join(event.to_json() for event in project.thread.stream(f"Use {KEY}"))

    requests = msgspec.json.encode([(request.system, request.messages) for request in model.requests])
    for seen in (events, requests, project.thread.journal_path.read_bytes()):
        assert KEY.encode() not in seen
        assert HIDDEN.encode() in seen
    assert project.read("app.py") == f"key = '{KEY}'\nnew = 1\n"


def test_a_secret_that_the_model_spells_out_is_used_but_not_shown_or_kept(project, server):
    server.replies(["It is ", *KEY, shell(f"echo {KEY} > key")], [f"Wrote {KEY}, as made"])

    finished = project.treadle("exec", "--json", "go")

    (journal,) = project.home.rglob("*.jsonl")
    assert KEY not in finished.stdout + finished.stderr + journal.read_text() + server.requests[-1].text
    assert json.loads(finished.stdout.splitlines()[-1])["text"] == f"Wrote {HIDDEN}, as made"
    assert project.read("key") == f"{KEY}\n"


@pytest.mark.parametrize(
    ("thought", "kept"),
    [
        (Reasoning(f"It is {KEY}", {"signature": "s"}), None),
        (Reasoning("", {"encrypted_content": "e", "summary": [{"text": KEY}]}), None),
        (Reasoning(KEY, {"field": "reasoning", "details": [{"text": KEY, "signature": "s"}]}), {"field": "reasoning"}),
    ],
)
def test_reasoning_with_a_secret_loses_its_signature_and_so_does_what_follows_it(project, model, thought, kept):
    clean = Reasoning("clean", {"signature": "s"})
    model.replies([clean, thought, clean, shell("true")], [clean, "done"])

    project.thread.run("go")

    assert KEY not in project.thread.journal_path.read_text()
    items = [item for message in project.thread._context.engine.state.messages for item in message.items]
    assert [item.native for item in items if isinstance(item, Reasoning)] == [clean.native, kept, None, clean.native]


@pytest.mark.parametrize(
    "telling",
    [
        call("plan", steps=[{"step": f"Use {KEY}", "status": "pending"}]),
        call("memory", action="add", text=f"The key is {KEY}"),
        call("ask_user", question=f"Is it {KEY}?", options=[KEY]),
    ],
    ids=lambda telling: telling.name,
)
def test_a_call_that_only_shows_or_keeps_words_gets_no_secret(project, model, home, telling):
    model.replies(telling, "done")
    questions = []
    agent = project.agent(personal=True, on_question=questions.append)

    events = b"".join(event.to_json() for event in agent.thread().stream("go"))

    kept = [file.read_bytes() for file in home.rglob("*") if file.is_file()]
    assert not any(KEY.encode() in seen for seen in (events, repr(questions).encode(), *kept))
    assert len(questions) == 1 if telling.name == "ask_user" else model.results[-1].status == "success"


@pytest.mark.parametrize("api", ["anthropic", "chat", "gemini", "responses"])
def test_a_turn_goes_on_after_reasoning_with_a_secret_in_every_protocol(project, server, api):
    server.configure(api=api)
    server.replies([Reasoning(f"It is {KEY}"), shell("echo ran")], "done")

    finished = project.treadle("exec", "go")

    (journal,) = project.home.rglob("*.jsonl")
    assert KEY not in finished.stderr + journal.read_text() + server.requests[-1].text
    assert HIDDEN in journal.read_text()
    assert (finished.stdout, server.refused) == ("done\n", [])


def test_live_output_is_redacted_across_updates(project, model):
    @tool
    def trickle(call: Call) -> None:
        """Print a letter at a time."""
        for letter in f"a {KEY} made":
            call.update(letter)

    model.replies(call("trickle"), "done")

    events = project.agent(tools=[trickle]).thread().stream("go")

    assert "".join(event.text for event in events if isinstance(event, ToolUpdated)) == f"a {HIDDEN} made"


def test_colours_and_cuts_let_no_part_of_a_secret_through(project):
    project.write("keys", f"{KEY}\n" * 20_000)

    result = project.call(shell("grep --color=always 7d6c keys"))

    saved = Path(re.search(r" in (/\S+\.txt)\]", result.output)[1]).read_text()
    assert saved == f"{HIDDEN}\n" * 20_000
    assert "made-up" not in result.output
    assert "3210" not in result.output.replace(re.search(r"/\S+\.txt", result.output)[0], "")


def test_dotenv_secrets_are_redacted_and_its_ordinary_values_mangle_nothing(project):
    project.write(
        ".env",
        "\ufeffexport STRIPE='sk_test_4eC39HqLyjWDarjt'\r\nDB_PASSWORD=postgres\r\nPIN_SECRET=tiger\r\nDEBUG=true\r\n"
        "DATABASE_URL=postgres://app:s3cr3t-pa55@db/app\r\nSITE=http://localhost:8000\r\n",
    )
    ordinary = "postgres://postgres:postgres@db DB_PASSWORD=postgres true tiger http://localhost:8000"
    project.write("notes", f"{ordinary}\nsk_test_4eC39HqLyjWDarjt s3cr3t-pa55 PIN_SECRET=tiger")

    assert project.call(shell("cat notes")).output.splitlines() == [
        ordinary,
        "[redacted:STRIPE] [redacted:DATABASE_URL] PIN_SECRET=[redacted:PIN_SECRET]",
    ]


@pytest.mark.parametrize(
    "change",
    [
        call("write", path="app.py", content=f"key = '{HIDDEN}'\nmore\n"),
        call("edit", path="app.py", old_text="key", new_text=f"other = '{HIDDEN}'\nkey"),
        call("apply_patch", patch=f"*** Begin Patch\n*** Add File: b.py\n+{HIDDEN}\n*** End Patch"),
        shell(f"echo \"key = '{HIDDEN}'\" > app.py"),
    ],
    ids=lambda change: change.name,
)
def test_a_placeholder_is_never_written_back_even_once_its_secret_is_unknown(project, monkeypatch, change):
    project.write("app.py", f"key = '{KEY}'\n")
    project.call(call("read", path="app.py"))
    project.thread.close()
    monkeypatch.delenv("SERVICE_TOKEN")

    result = project.call(change, thread=project.agent().resume())

    assert "stands for a secret" in result.output
    assert project.files() == {"app.py": f"key = '{KEY}'\n"}


def test_text_that_only_looks_like_a_placeholder_can_be_written(project):
    assert project.call(call("write", path="doc", content="[redacted:EXAMPLE]")).status == "success"


def test_a_key_of_many_lines_is_redacted_line_by_line():
    redactor = Redactor([("KEY", f"-----BEGIN KEY-----\n{'a1' * 20}\n{'b2' * 20}\n-----END KEY-----")])

    assert redactor.redact(f"2|{'a1' * 20}\n3|{'b2' * 20}") == "2|[redacted:KEY]\n3|[redacted:KEY]"


SECRETS = ["ab1ab1ab1", "ab1ab1ab1-longer", "1ab-other-ab"]


@given(st.lists(st.sampled_from([*SECRETS, "ab1", "a", "-", " "]), max_size=8), st.integers(1, 12))
def test_a_stream_gives_the_same_text_wherever_it_is_cut(parts, size):
    redactor = Redactor((f"K{number}", secret) for number, secret in enumerate(SECRETS))
    text, stream = "".join(parts), RedactedStream(redactor)

    streamed = "".join(stream.feed(text[at : at + size]) for at in range(0, len(text), size)) + stream.end()

    assert streamed == redactor.redact(text)
    assert not any(secret in streamed for secret in SECRETS)


def test_which_variables_and_paths_are_secret():
    secret = ["OPENAI_API_KEY", "GH_TOKEN", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "npm_config__auth"]
    plain = ["PATH", "PWD", "GIT_AUTHOR_NAME", "TOKENIZERS_PARALLELISM", "KEYBOARD", "AUTH_URL", "GIT_CONFIG_KEY_0"]
    paths = [".env", "a/.env.local", "/h/.ssh/config", "tls.key"]

    assert [name for name in secret + plain if is_secret_variable(name)] == secret
    assert is_secret_variable("DATABASE_URL", "postgres://app:word@db")
    assert [path for path in [*paths, ".env.example", "environment.py"] if is_secret_path(path)] == paths
