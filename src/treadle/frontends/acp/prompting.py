"""One `session/prompt`, from its content to its stop reason."""

from treadle import Cancelled, Thread, TurnFinished
from treadle.base.jsonrpc import INTERNAL_ERROR, RpcError
from treadle.frontends.acp import commands
from treadle.frontends.acp.content import Draft
from treadle.frontends.acp.dispatch import Request
from treadle.frontends.acp.inbound import Prompt
from treadle.frontends.acp.session import Session


def answer(session: Session, request: Request) -> str:
    """Every update is sent before this returns, and a prompt that was cancelled never ends in an error."""
    try:
        return _run(session, request)
    except Cancelled:
        return "cancelled"
    except Exception:
        if request.cancel.cancelled:
            return "cancelled"
        raise
    finally:
        session.flush()
        request.afterwards = lambda: commands.announce(session)


def _run(session: Session, request: Request) -> str:
    draft = Draft(request.params(Prompt).prompt, session.thread.cwd)
    request.cancel.check()
    latest = _latest_prompt(session.thread)
    if not (turn := commands.begin(session, draft, request.cancel)):
        return "end_turn"
    with request.cancel.on_cancel(turn.cancel.cancel):
        request.under_way.set()
        result = turn.wait()
    request.cancel.check()
    return _reason(result, kept=_latest_prompt(session.thread) != latest)


def _reason(result: TurnFinished, *, kept: bool) -> str:
    match result.stop:
        case "error":
            raise RpcError(INTERNAL_ERROR, result.error)
        case "limit":
            return "max_turn_requests"
        case "refusal" if kept:  # a client takes `refusal` to mean that the prompt has left the history
            return "end_turn"
    return result.stop


def _latest_prompt(thread: Thread) -> str | None:
    return next((m.id for m in reversed(thread.state.messages) if (m.role, m.kind) == ("user", "said")), None)
