"""The path of every call, and of every request. The promises are its fixed stages: no feature can drop or move one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from zlib import crc32

from msgspec.structs import replace

from treadle.base.tokens import with_footer
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TreadleError
from treadle.kernel.hooks import StepConfig, TurnHooks
from treadle.kernel.messages import Arguments, ToolResult
from treadle.kernel.provider import Request
from treadle.kernel.state import Slot
from treadle.kernel.turn import Turn
from treadle.runtime.budget import Budget
from treadle.runtime.feature import Feature, Reply
from treadle.runtime.permissions import CallAuthorizer
from treadle.runtime.redaction import Redaction
from treadle.runtime.sandbox import ThreadSandbox
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Effects, Outcome, Proceed
from treadle.runtime.toolbox import Toolbox
from treadle.runtime.truncation import Truncation
from treadle.runtime.undo.checkpoints import Checkpoints

BLOCKED = Slot[Outcome | None]("blocked", Outcome | None, None)
_RUN_AGAIN = "That was the first run. It was given the access and run again, with this result"


class Pipeline:
    """A thread's fixed stages and its features, as the kernel's `ThreadConfig`."""

    def __init__(
        self,
        thread: ThreadContext,
        hooks: Sequence[TurnHooks],
        toolbox: Toolbox,
        redaction: Redaction,
        authorizer: CallAuthorizer,
        checkpoints: Checkpoints,
        sandbox: ThreadSandbox,
        truncation: Truncation,
        budget: Budget,
    ) -> None:
        self.hooks, self._toolbox = tuple(hooks), toolbox
        self._thread, self._redaction, self._authorizer = thread, redaction, authorizer
        self._checkpoints, self._sandbox, self._truncation, self._budget = checkpoints, sandbox, truncation, budget
        self._features = [part for part in hooks if isinstance(part, Feature)]
        self._middleware: list[Feature] = []

    def run_call(self, call: Call) -> ToolResult:
        """features → authorise → checkpoint → journal → run → escalate once → redact → truncate"""
        seen: list[ToolResult] = []

        def guarded(call: Call) -> ToolResult:
            effects = call.effects
            self._redaction.refuse_placeholders(call)
            self._authorizer.admit(call, effects)
            outcome = self._earlier_attempt(call) or attempt(call, effects)
            with self._between_attempts(call, outcome):
                granted = self._authorizer.escalate(call, effects, outcome.blocked)
            if granted:
                first, again = with_footer(outcome.result.output, _RUN_AGAIN), attempt(call, effects).result
                outcome = Outcome(replace(again, output=f"{first}\n{again.output}"))
            return self._authorizer.with_refusals(call, outcome.result)

        def attempt(call: Call, effects: Effects) -> Outcome:
            self._sandbox.prepare(call)
            with self._checkpoints.around(call, effects):
                call.begin()
                outcome = self._sandbox.checked(call, _outcome(call))
                made = partial(self._sandbox.made, call, outcome)
                self._redaction.learn_after(call, secrets, sandbox.secrets(call.access), made)
                return outcome

        def proceed(call: Call) -> ToolResult:
            seen.append(result := self._redaction.result(call.result_of(partial(guarded, call))))
            return result

        sandbox = self._sandbox.open()
        self._redaction.learn(secrets := sandbox.secrets())
        result = _through(self._middleware, proceed, call)
        if not (seen and result is seen[-1]):  # a feature has made its own
            result = self._redaction.result(replace(result, call_id=call.id))
        return self._truncation.fitted(result, call.details)

    def _earlier_attempt(self, call: Call) -> Outcome | None:
        """What came of a call in the process that left it waiting."""
        blocked = self._thread.get(BLOCKED) if call.began else None
        return blocked if blocked and blocked.result.call_id == call.id else None

    @contextmanager
    def _between_attempts(self, call: Call, outcome: Outcome) -> Iterator[None]:
        """Keep a blocked attempt in the journal, so that the offer of another can outlive the process."""
        if outcome.blocked and call.lane == "alone" and self._thread.agent.can_approve:
            self._thread.set(BLOCKED, outcome)
            call.under_way = False
        try:
            yield
        finally:
            call.under_way = call.began

    def send_request(self, request: Request, cancel: CancelToken) -> Reply:
        """features → redact → reserve the budget → provider → features → book the cost → redact"""
        built = request
        for feature in self._features:
            request = feature.before_request(request, cancel)
        request = self._redaction.request(replace(request, purpose=built.purpose), built)
        cancel.check()
        with self._budget.reserved(request, cancel) as meter, ExitStack() as stack:
            reply = stack.enter_context(closing(meter.request.model.provider.stream(meter.request, cancel)))
            for feature in self._features:
                if (filtered := feature.on_reply(meter.request, reply)) is not reply:
                    reply = stack.enter_context(closing(filtered))
            yield from self._redaction.reply(request, meter.counted(reply))

    def step_config(self) -> StepConfig:
        thread, settings = self._thread, self._thread.settings
        thread.refresh()
        self._middleware = [feature for feature in self._features if feature.wraps_calls]
        variant = f"{thread.profile_name if thread.profile.brief else 'default'} {settings.personality}".strip()
        return StepConfig(
            thread.model,
            f"{variant} {crc32(ascii(settings.system_prompt).encode())}" if settings.system_prompt else variant,
            lambda: thread.redact("\n\n".join(filter(None, (feature.instructions() for feature in self._features)))),
            self._toolbox.listed(),
            settings.parallel_tools,
            settings.effort,
            settings.service_tier,
        )

    def make_call(self, turn: Turn, id: str, name: str, arguments: Arguments) -> Call:
        tool, meant = self._toolbox.resolve(name, arguments)
        return Call(self._thread, turn, id, tool, tool.validate(self._redaction.restored(meant)), meant, self.run_call)

    def previewer(self, name: str) -> Callable[[Turn, str, Arguments], None] | None:
        if not ((tool := self._toolbox.find(name)) and (preview := tool.traits.preview)):
            return None
        return lambda turn, id, so_far: preview(Call(self._thread, turn, id, tool, so_far, so_far, self.run_call))


def _outcome(call: Call) -> Outcome:
    """What the tool gave. A failure is a result too, so that every later stage sees it."""
    blocked = None

    def run() -> ToolResult:
        nonlocal blocked
        try:
            given = call.tool.run(call)
        except Exception as error:
            if call.thread.agent.face == "library" and not isinstance(error, TreadleError):
                _log_failure(call)
            raise
        result, blocked = given if isinstance(given, Outcome) else Outcome(given)
        return result

    return Outcome(call.result_of(run), blocked)


def _log_failure(call: Call) -> None:
    """Log the traceback as text, since a handler would print an `exc_info` unredacted."""
    import logging  # noqa: PLC0415
    import traceback  # noqa: PLC0415

    thread, trace = call.thread.header.id, call.thread.redact(traceback.format_exc().rstrip())
    logging.getLogger("treadle").error("The tool %s failed in thread %s.\n%s", call.tool.name, thread, trace)


def _through(features: Sequence[Feature], innermost: Proceed, call: Call) -> ToolResult:
    if not features:
        return innermost(call)
    return call.result_of(partial(features[0].around_call, call, partial(_through, features[1:], innermost)))
