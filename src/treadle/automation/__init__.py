"""Work with nobody watching: attempts, batches, replays and reviews, and reading saved threads."""

from treadle.api.review import Finding, Review
from treadle.automation.attempts import run_attempts, run_in_copy
from treadle.automation.batch.executor import TaskOutcome
from treadle.automation.batch.runner import Batch, ray_cluster
from treadle.automation.batch.tasks import Task, read_tasks
from treadle.automation.doctor import examine_sandbox, examine_setup
from treadle.automation.importing import import_conversation
from treadle.automation.model_check import ModelCheck
from treadle.automation.replay import save_replay
from treadle.integrations.mcp.editing import add_mcp_server, remove_mcp_server
from treadle.journal.spending import Spending, Tally
from treadle.journal.transcript import ToolUse, Transcript, TranscriptEntry
from treadle.workspace.baseline import WorktreeError
from treadle.workspace.worktree import Worktree

__all__ = [
    "Batch", "Finding", "ModelCheck", "Review", "Spending", "Tally", "Task", "TaskOutcome", "ToolUse", "Transcript",
    "TranscriptEntry", "Worktree", "WorktreeError", "add_mcp_server", "examine_sandbox", "examine_setup",
    "import_conversation", "ray_cluster", "read_tasks", "remove_mcp_server", "run_attempts", "run_in_copy",
    "save_replay",
]  # fmt: skip
