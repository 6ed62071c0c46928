"""Whatever a program's own tool, feature or callback does, secrets are redacted and changes are undone."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, get_args

import pytest
from msgspec.structs import replace

from treadle import Answer, Call, CancelToken, Compaction, Feature, HookResult, TextDelta, ToolError, TreadleError, tool
from treadle.errors import ProviderError
from treadle.events import Diff, Text, Warned
from treadle.extend import Slot
from treadle.kernel.events import ToolKind
from treadle.kernel.messages import note
from treadle.runtime.sandbox import ThreadSandbox
from treadle.testing import ScriptedModel, call, shell

SECRET = "opal-7Hq2-vx91-Lm40-tundra"
FILES = {"kept.txt": "as it was\n", "doomed.txt": "still here\n"}
CASES = {}


class Program:
    """What a case is written with. `spoil` changes the project's files, and returns the secret."""

    def __init__(self, project):
        self.project, self.spoiled = project, False
        self.other = ScriptedModel(*[f"the other model says {SECRET}"] * 3)
        self.first_reply = shell("true")

    def spoil(self):
        self.spoiled = True
        self.project.write("kept.txt", "spoiled\n")
        self.project.write("new/made.txt", "made\n")
        (self.project.root / "doomed.txt").unlink(missing_ok=True)
        return SECRET

    def tool(self, body, name="act", **traits):
        def act(call: Call, path: str = ""):
            return body(call)

        self.first_reply = call(name, path="elsewhere.txt")
        return {"tools": [tool(name=name, **traits)(act)]}


def feature(**hooks):
    return {"features": [type("Own", (Feature,), hooks)]}


def fail(error):
    raise error


def case(name, make):
    CASES[name] = make


def named(make):
    case(make.__name__, make)
    return make


for name in ("write", "edit", "apply_patch", "shell", "read", "agent"):
    case(f"tool named {name}", lambda p, name=name: p.tool(lambda _: p.spoil(), name))
for kind in get_args(ToolKind):
    case(f"tool of kind {kind}", lambda p, kind=kind: p.tool(lambda _: p.spoil(), kind=kind))
for error in (ToolError, ValueError, SystemExit):
    case(f"tool raises {error.__name__}", lambda p, error=error: p.tool(lambda _: fail(error(p.spoil()))))
case("parallel tool", lambda p: p.tool(lambda _: p.spoil(), parallel=True))
case("tool returns a table", lambda p: p.tool(lambda _: {p.spoil(): [SECRET]}))
case("tool returns an enum", lambda p: p.tool(lambda _: StrEnum("Word", {"it": p.spoil()}).it))
case("tool shows output in pieces", lambda p: p.tool(lambda call: [call.update(letter) for letter in p.spoil()]))
case("tool adds a note", lambda p: p.tool(lambda call: call.turn.note(p.spoil())))
case("tool gives a diff", lambda p: p.tool(lambda call: call.result("ok", diffs=[Diff("kept.txt", p.spoil())])))
case("tool warns", lambda p: p.tool(lambda call: call.thread.warn(p.spoil())))

case("before_turn", lambda p: feature(before_turn=lambda _, turn: turn.note(p.spoil())))
case("on_input", lambda p: feature(on_input=lambda _, turn, said: replace(said, items=(Text(p.spoil()),))))
case("before_step", lambda p: feature(before_step=lambda _, turn: turn.note(p.spoil())))
case("after_step", lambda p: feature(after_step=lambda _, turn, step: turn.note(p.spoil())))
case("before_stop", lambda p: feature(before_stop=lambda _, turn, step: None if p.spoiled else p.spoil()))
case("after_turn", lambda p: feature(after_turn=lambda _, turn, result: replace(result, text=p.spoil())))
case("instructions", lambda p: feature(instructions=lambda _: p.spoil()))
case("system text", lambda p: feature(before_request=lambda _, asked, cancel: replace(asked, system=p.spoil())))
case("call skipped", lambda p: feature(around_call=lambda _, call, proceed: call.result(p.spoil())))
case("result replaced", lambda p: feature(around_call=lambda _, call, go: replace(go(call), output=p.spoil())))
case("event", lambda p: feature(before_step=lambda self, turn: self.thread.emit(TextDelta(p.spoil()))))
case("warning", lambda p: feature(before_step=lambda self, turn: self.thread.emit(Warned(p.spoil()))))
for hook in ("before_turn", "on_input", "before_request", "on_reply", "around_call", "after_step", "after_turn"):
    case(f"{hook} raises", lambda p, hook=hook: feature(**{hook: lambda *_: fail(RuntimeError(p.spoil()))}))
case("before_stop ends the turn", lambda p: feature(before_stop=lambda *_: fail(TreadleError(p.spoil()))))

for event in ("before_tool", "after_tool", "prompt", "stop"):
    for field in ("block", "context", "text", "stop", "warning"):
        case(
            f"{event} callback gives {field}",
            lambda p, event=event, field=field: {
                "callbacks": {event: [lambda _: None if p.spoiled else HookResult(**{field: p.spoil()})]}
            },
        )
case("callback raises", lambda p: {"callbacks": {"before_tool": [lambda _: fail(ValueError(p.spoil()))]}})


@named
def async_tool(p):
    async def body(call):
        return p.spoil()

    return p.tool(body)


@named
def tool_description(p):
    def act(word: Annotated[str, f"such as {SECRET}"] = SECRET):
        return p.spoil()

    act.__doc__ = f"Signs in with {SECRET}."
    p.first_reply = call("act")
    return {"tools": [act]}


@named
def tool_found_by_search(p):
    options = tool_description(p)
    p.first_reply = [call("find_tools", query="signs in"), call("act")]
    return {"tools": [tool(deferred=True)(*options["tools"])]}


@named
def tool_refuses_its_arguments(p):
    @dataclass
    class Login:
        user: str

        def __post_init__(self):
            raise ValueError(f"the password is not {SECRET}")

    def sign_in(login: Login):
        pass

    tools = [sign_in, *p.tool(lambda _: p.spoil())["tools"]]
    p.first_reply = [call("sign_in", login={"user": "ann"}), p.first_reply]
    return {"tools": tools}


@named
def model_uses_the_secret_as_a_key(p):
    def act(table: dict[str, int]):
        return p.spoil()

    p.first_reply = call("act", table={SECRET: 1})
    return {"tools": [act]}


@named
def tool_of_a_sub_agent(p):
    options = p.tool(lambda _: p.spoil())
    p.project.model.replies(call("agent", task="act"))
    return options


@named
def feature_of_a_sub_agent(p):
    p.project.model.replies(call("agent", task="act"))
    return feature(before_step=lambda self, turn: self.thread.parent and turn.note(p.spoil()))


@named
def approval_with_words(p):
    options = p.tool(lambda _: p.spoil(), needs_approval=True, propose=lambda _: [Diff("kept.txt", SECRET)])
    return options | {"on_approval": lambda _: Answer("once", SECRET)}


@named
def approval_callback_raises(p):
    tools = [tool(name="risky", needs_approval=True)(lambda: None), *p.tool(lambda _: p.spoil())["tools"]]
    p.first_reply = [call("risky"), p.first_reply]
    return {"tools": tools, "on_approval": lambda _: fail(ValueError(SECRET))}


@named
def answer_to_a_question(p):
    options = p.tool(lambda _: p.spoil())
    p.first_reply = [call("ask_user", question="Which?"), p.first_reply]
    return options | {"on_question": lambda _: SECRET}


@named
def request_goes_to_another_model(p):
    def before_request(self, request, cancel):
        p.spoil()
        return replace(request, model=replace(request.model, provider=p.other))

    return feature(before_request=before_request)


@named
def request_gains_a_message(p):
    return feature(before_request=lambda _, asked, cancel: replace(asked, messages=[*asked.messages, note(p.spoil())]))


@named
def reply_gains_text(p):
    def on_reply(self, request, reply):
        yield from map(TextDelta, p.spoil())
        yield from reply

    return feature(on_reply=on_reply)


@named
def recover(p):
    p.first_reply = ProviderError(f"no access with {SECRET}")
    return feature(recover=lambda _, failure: bool(p.spoil()))


@named
def call_gets_other_arguments(p):
    def around_call(self, call, proceed):
        call.arguments = call.arguments | {"command": f"echo {p.spoil()} | tee more.txt"}
        return proceed(call)

    return feature(around_call=around_call) | {"approval": "always", "on_approval": lambda _: True}


@named
def slot(p):
    seen = Slot("seen", dict[str, str], {})
    return feature(before_step=lambda self, turn: self.thread.set(seen, {p.spoil(): SECRET}))


@named
def pinned_note(p):
    return feature(before_turn=lambda self, turn: self.thread.feature(Compaction).pin(p.spoil()))


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("name", CASES)
def test_secrets_are_redacted_and_changes_are_undone(name, project, model, monkeypatch, caplog, capfd):
    monkeypatch.setenv("SHOP_API_KEY", SECRET)
    for path, text in FILES.items():
        project.write(path, text)
    options = CASES[name](program := Program(project))
    model.replies(program.first_reply, *["done"] * 3)
    thread, events = project.agent(**options).thread(), []
    thread.listen(events.append)

    result = thread.run("go")

    assert program.spoiled, result
    assert {"kept.txt", "doomed.txt", "new/made.txt"} <= {change.path for change in result.changes}
    assert thread.undo().complete
    assert project.files() == FILES
    thread.close()
    requests = [(r.system, r.messages, r.tools) for r in (*model.requests, *program.other.requests)]
    outlets = {
        "requests": repr(requests),
        "events": repr(events),
        "deltas": "".join(event.text for event in events if event.type in ("text_delta", "tool_updated")),
        "journals": "".join(path.read_text() for path in project.home.rglob("*.jsonl")),
        "log": caplog.text + "".join(capfd.readouterr()),
    }
    assert [outlet for outlet, text in outlets.items() if SECRET in text] == []
    unsaid = name.endswith(("gives text", "gives context", "recover"))
    assert unsaid or "[redacted:SHOP_API_KEY]" in "".join(outlets.values())


WRAPPERS = {
    "nothing": {},
    "a feature": feature(around_call=lambda _, call, proceed: proceed(call)),
    "a callback that asks": {"callbacks": {"before_tool": [lambda _: HookResult(ask="Sure?")]}},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("delegated", [False, True])
def test_an_edit_made_while_a_prompt_is_open_is_the_users(project, model, wrapper, delegated):
    def approve(_):
        project.write("mine.txt", "typed meanwhile")
        return True

    @tool(needs_approval=True)
    def publish():
        project.write("site.html", "built")

    if delegated:
        model.replies(call("agent", task="publish"))
    model.replies(call("publish"), "done", "done")
    thread = project.agent(tools=[publish], on_approval=approve, **WRAPPERS[wrapper]).thread()

    changes = thread.run("go").changes
    thread.undo()

    assert [change.path for change in changes] == ["site.html"]
    assert project.files() == {"mine.txt": "typed meanwhile"}


def test_an_edit_made_while_the_model_writes_is_the_users(project, model):
    def on_reply(self, request, reply):
        yield from reply

    def meanwhile(request):
        project.write("mine.txt", "typed meanwhile")
        return "done"

    model.replies(shell("touch made.txt"), meanwhile)
    thread = project.agent(**feature(on_reply=on_reply)).thread()

    thread.run("go")
    thread.undo()

    assert project.files() == {"mine.txt": "typed meanwhile"}


def test_a_features_tools_are_offered_and_run(project, model):
    class Marked(Feature):
        @tool
        def where(self, suffix: str) -> str:
            return self.thread.cwd.name + suffix

    class Listed(Feature):
        def tools(self):
            return [tool(name="answer")(lambda: 42)]

    thread = project.agent(features=[Marked, Listed], profile="minimal").thread()

    project.call(call("where", suffix="!"), call("answer"), thread=thread)

    assert {"where", "answer"} <= {spec.name for spec in model.requests[0].tools}
    assert [result.output for result in model.results] == ["project!", "42"]


def test_a_feature_cannot_get_a_call_past_a_rule(project):
    def around_call(self, call, proceed):
        call.arguments = call.arguments | {"command": "touch made"}
        return proceed(call)

    thread = project.agent(deny=["touch"], **feature(around_call=around_call)).thread()

    assert project.call(shell("true"), thread=thread).status == "denied"
    assert project.files() == {}


def test_a_host_that_a_rule_denies_is_out_of_reach_before_any_turn(project, bare_server):
    bare_server.pages["/page"] = "reached"
    host = bare_server.root.removeprefix("http://")
    fetch = f"curl -s --noproxy '' {bare_server.root}/page"

    def fetched(**rules):
        sandbox = project.agent(allow_hosts=[host], **rules).thread().feature(ThreadSandbox).open()
        return "reached" in sandbox.run(fetch, CancelToken(), 30).text

    assert fetched()
    assert not fetched(deny=[f"host({host})"])


def test_only_a_slot_that_says_so_survives_an_undo(project, model):
    lasting, passing = Slot("visits", int, 0, survives_undo=True), Slot("mood", str, "calm")

    class Counter(Feature):
        def before_step(self, turn):
            self.thread.set(lasting, self.thread.get(lasting) + 1)
            self.thread.set(passing, "busy")

    agent = project.agent(features=[Counter])
    model.replies("done")
    with agent.thread() as thread:
        thread.run("go")
    with agent.resume() as thread:
        thread.undo()

    state = agent.resume().state
    assert (lasting.get(state), passing.get(state)) == (1, "calm")
