"""The one place where a thread's parts are chosen and put together. Each gets what it needs here, and nowhere else."""

from collections.abc import Sequence
from typing import TypeVar

from treadle.api.serving.feed import Feed
from treadle.api.serving.listener import Listener
from treadle.context.aside import Aside
from treadle.context.cache import PromptCache
from treadle.context.compaction import Compaction
from treadle.context.environment import EnvironmentPrompt
from treadle.context.instructions import Instructions
from treadle.context.memory import Memory
from treadle.context.plan import Plan
from treadle.context.recall import Recall
from treadle.context.skills import Skills
from treadle.context.titles import Titles
from treadle.integrations.background_agents import BackgroundAgents
from treadle.integrations.hooks.feature import Callbacks, Hooks
from treadle.integrations.mcp.feature import Mcp
from treadle.integrations.subagents import Spawn, SubAgents
from treadle.integrations.tool_search import ToolSearch
from treadle.kernel.hooks import TurnHooks
from treadle.limits.loops import LoopGuard
from treadle.limits.output import StructuredOutput
from treadle.limits.pauses import Pauses
from treadle.limits.small_models import SmallModelSupport
from treadle.limits.until import Until
from treadle.runtime.budget import Budget
from treadle.runtime.feature import Feature
from treadle.runtime.move_check import MoveCheck
from treadle.runtime.permissions import CallAuthorizer, Permissions
from treadle.runtime.pipeline import Pipeline
from treadle.runtime.recovery import Recovery
from treadle.runtime.redaction import Redaction
from treadle.runtime.repair import HistoryRepair
from treadle.runtime.sandbox import ThreadSandbox
from treadle.runtime.thread import ThreadContext
from treadle.runtime.thread_copy import ThreadCopy
from treadle.runtime.tool import Tool
from treadle.runtime.toolbox import Toolbox
from treadle.runtime.truncation import Truncation
from treadle.runtime.undo.checkpoints import Checkpoints
from treadle.tools.ask_user import Questions
from treadle.tools.commands.jobs import Jobs
from treadle.tools.files.files import Files
from treadle.tools.files.mentions import Mentions
from treadle.tools.files.tools import FileTools
from treadle.tools.language.feature import LanguageServers
from treadle.tools.web.tools import Web

Part = TypeVar("Part", bound=TurnHooks)


def wire(
    thread: ThreadContext, tools: dict[str, Tool], features: Sequence[type[Feature]], callbacks: Callbacks, spawn: Spawn
) -> Pipeline:
    """A thread's pipeline, with the program's own tools, features and callbacks."""

    def parents(kind: type[Part]) -> Part | None:
        return thread.parent.feature(kind) if thread.parent else None

    # The fixed stages. Their order is written in `Pipeline`.
    redaction = Redaction(thread)
    permissions = Permissions(thread, parents(Permissions))
    checkpoints = Checkpoints(thread, permissions, parents(Checkpoints))
    sandbox = ThreadSandbox(thread, permissions.denies_host, checkpoints.observers, parents(ThreadSandbox))
    authorizer = CallAuthorizer(thread, permissions, sandbox, parents(CallAuthorizer))
    truncation = Truncation(thread, sandbox)
    budget = Budget(thread, parents(Budget))

    toolbox = Toolbox(thread, tools, features, parents(Toolbox))
    cache = PromptCache(thread)
    files = Files(thread, sandbox, permissions, parents(Files))
    hooks = Hooks(thread, callbacks, permissions, checkpoints)
    mcp = Mcp(thread, toolbox, parents(Mcp))

    # This is the order of the hooks, of the system prompt and of the tools. Parts close in reverse.
    parts: list[TurnHooks] = [
        redaction,  # first, so that the turn's secrets are known before anything is said
        toolbox,
        truncation,
        cache,
        EnvironmentPrompt(thread),
        Instructions(thread),
        Skills(thread, toolbox, mcp.enabled),
        Memory(thread),
        *(checkpoints.recorded(kind)(thread) for kind in features),
        hooks,
        permissions,
        authorizer,
        checkpoints,  # after all that may write, and before all that reads a turn's changes
        MoveCheck(thread),
        ThreadCopy(thread),
        sandbox,
        Jobs(thread, sandbox, permissions, truncation),
        files,
        FileTools(thread, files),
        Mentions(thread, files),
        LanguageServers(thread, files),
        background_agents := BackgroundAgents(thread),
        SubAgents(thread, spawn, background_agents, parents(SubAgents)),
        ToolSearch(thread, toolbox, mcp),
        Recall(thread, toolbox),
        Plan(thread),
        Aside(thread),
        Questions(thread),
        Web(thread, permissions),
        mcp,
        Compaction(thread, cache, hooks.before_compaction, hooks.on_start),
        Recovery(thread),
        Pauses(thread),
        HistoryRepair(thread),
        LoopGuard(thread),
        SmallModelSupport(thread, toolbox),
        Until(thread, sandbox, checkpoints),  # the first objection to stopping wins: the work, then the answer's shape
        StructuredOutput(thread),
        budget,
        Titles(thread),
    ]
    if not thread.parent:  # its socket goes last, and its feed hears of an event only after every other part
        parts = [redaction, Listener(thread), *parts[1:], Feed(thread.engine)]
    if thread.settings.telemetry != "off":
        from treadle.integrations.telemetry import Telemetry

        traced = thread.parent and thread.parent.settings.telemetry != "off"
        parts.insert(1, Telemetry(thread, parents(Telemetry) if traced else None))  # its spans enclose the others' work
    return Pipeline(thread, parts, toolbox, redaction, authorizer, checkpoints, sandbox, truncation, budget)
