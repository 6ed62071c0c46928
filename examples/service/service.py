"""A support desk on Treadle, whose refunds wait for a person's approval, even across a restart.

Run it from the folder that the agent is to work in: `uvicorn service:app --app-dir path/to/examples/service`.
It signs nobody in, so keep it on the loopback, or put your own authentication in front of it.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, FastAPI, Request
from fastapi.responses import JSONResponse

from treadle import Agent, Answer, ApprovalRequested, Call, Event, Thread, TreadleError, TurnFinished, tool

DESK = {"desk": {"tools": ["refund"]}}
"""A profile with none of the built-in tools."""


@dataclass
class Customer:
    number: int


@tool(needs_approval=True)
def refund(call: Call, euros: int) -> str:
    """Refund the customer."""
    with Path("refunds.txt").open("a") as ledger:
        print(call.context(Customer).number, euros, file=ledger)
    return "Refunded."


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    prompt = "You work at a shop's support desk."
    with Agent(
        interactive=True, tools=[refund], system_prompt=prompt, profiles=DESK, profile="desk"
    ) as app.state.agent:
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(TreadleError)
def refused(request: Request, error: TreadleError) -> JSONResponse:
    return JSONResponse({"error": str(error)}, 409)


@app.post("/customers/{number}/threads")
def start(number: int, text: Annotated[str, Body(embed=True)]) -> dict[str, Any]:
    thread = app.state.agent.thread(context=Customer(number))
    thread.rename(str(number))  # a context is not saved, so the title says whose thread this is
    with served(thread) as events:
        thread.send(text)
        return outcome(thread, events)


@app.post("/threads/{thread_id}/approvals/{prompt_id}")
def answer(thread_id: str, prompt_id: str, approve: Annotated[bool, Body(embed=True)]) -> dict[str, Any]:
    agent = app.state.agent
    thread = agent.resume(thread_id, context=Customer(int(agent.threads.get(thread_id).title)))
    with served(thread) as events:
        thread.answer(prompt_id, Answer("once" if approve else "deny"))
        return outcome(thread, events, answered=prompt_id)


@contextmanager
def served(thread: Thread) -> Iterator[Iterator[Event]]:
    """A thread's events, for one request. It is then closed, and any approval waits on the disk alone."""
    try:
        with thread.events() as events:
            yield events
    finally:
        thread.close(keep_prompts=True)


def outcome(thread: Thread, events: Iterator[Event], answered: str = "") -> dict[str, Any]:
    """The turn's answer, or the next approval that it waits for."""
    for event in events:
        if isinstance(event, ApprovalRequested) and event.prompt_id != answered:
            return {"thread": thread.id, "approval": event.prompt_id, "tool": event.tool, "subject": event.subject}
        if isinstance(event, TurnFinished):
            return {"thread": thread.id, "stop": event.stop, "text": event.text or event.error}
    raise TreadleError("The service is stopping.")
