"""Times each wire protocol over loopback, from `provider.stream` to its last chunk, on small and large inputs."""

from harness import agents, report, wire
from harness.measure import median_ms, timed
from harness.projects import code
from harness.stage import staged

from treadle import Agent, CancelToken, TextDelta
from treadle.extend import Request, ToolSpec
from treadle.kernel.messages import Message, Text, ToolCall, ToolResult, answer, new_id, note

TOOLS = [ToolSpec("write", "Write a file.", {"type": "object"})]
CASES = {
    "Short reply": {},
    "1.6 MB of history": {"rounds": 400},
    "300 deltas": {"deltas": 300},
    "30,000 deltas": {"deltas": 30_000},
    "100 kB call": {"call_bytes": 100_000},
    "1 MB call": {"call_bytes": 1_000_000},
}


def one_round(size):
    call = ToolCall(new_id(), "write", "{}")
    return [Message(new_id(), "assistant", (Text("Next."), call)), answer(ToolResult(call.id, "success", code(size)))]


def milliseconds(stage, repeats, rounds=0, deltas=1, call_bytes=0):
    """The median of a step that adds one round to a history of `rounds`. The first step is left out."""
    reply = wire.call(0, "write", content=code(call_bytes)) if call_bytes else wire.Reply()
    reply = reply._replace(text=" ".join(["word"] * deltas))
    stage.model.follow(lambda _: reply)
    history, times = [note("go"), *(message for _ in range(rounds) for message in one_round(4000))], []
    with Agent(stage.project) as agent:
        model = agent.models.resolve(None)
        for _ in range(repeats + 1):
            history += one_round(100)
            request = Request(model, "Be brief.", history, TOOLS)
            seconds, chunks = timed(lambda request: list(model.provider.stream(request, CancelToken())), request)
            times.append(seconds)
    assert "".join(chunk.text for chunk in chunks if isinstance(chunk, TextDelta)) == "word " * deltas
    assert sum(isinstance(chunk, ToolCall) for chunk in chunks) == bool(call_bytes)
    return median_ms(times[1:])


def main():
    repeats = 1 if report.parser(__doc__).parse_args().quick else 5
    report.table("Protocol, ms", *CASES)
    with staged() as stage:
        for api in wire.PROTOCOLS:
            agents.treadle(stage, api=api)
            report.row(api, *(milliseconds(stage, repeats, **case) for case in CASES.values()))


if __name__ == "__main__":
    main()
