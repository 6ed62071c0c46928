"""What `thread.feature` gives, and the values that those, `agent.threads` and `agent.models` take and return."""

from treadle.base.config.settings import Profile, Settings
from treadle.checkpoints.values import Caveat, Point, Undo
from treadle.context.compaction import Compaction, ContextUsage
from treadle.context.memory import Memory
from treadle.context.skill_file import Skill
from treadle.context.skills import Skills
from treadle.integrations.mcp.feature import Mcp
from treadle.integrations.mcp.tools import McpPrompt, ServerStatus
from treadle.journal.conversation import conversation
from treadle.journal.threads import ThreadInfo, Threads
from treadle.limits.until import Until
from treadle.models.registry import Cooldown, ModelCard, NoModel
from treadle.policy.grants import Grant
from treadle.policy.trust import distrust, is_trusted, needs_trust, trust
from treadle.runtime.budget import Budget, Ledger
from treadle.runtime.permissions import Permissions
from treadle.runtime.undo.checkpoints import Checkpoints, saved_threads
from treadle.tools.commands.job import Job
from treadle.tools.commands.jobs import Jobs
from treadle.tools.files.files import Files

__all__ = [
    "Budget", "Caveat", "Checkpoints", "Compaction", "ContextUsage", "Cooldown", "Files", "Grant", "Job", "Jobs",
    "Ledger", "Mcp", "McpPrompt", "Memory", "ModelCard", "NoModel", "Permissions", "Point", "Profile", "ServerStatus",
    "Settings", "Skill", "Skills", "ThreadInfo", "Threads", "Undo", "Until", "conversation", "distrust", "is_trusted",
    "needs_trust", "saved_threads", "trust",
]  # fmt: skip
