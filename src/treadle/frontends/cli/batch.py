"""`treadle batch`: many tasks, each in its own copy of a repository."""

import argparse
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

import msgspec

from treadle import Batch, CancelToken, ray_cluster, read_tasks
from treadle.automation import TaskOutcome
from treadle.automation.batch.tasks import SUMMARY
from treadle.base.config.folders import write_private
from treadle.events import Usage
from treadle.frontends.cli import shared
from treadle.frontends.cli.exec import cancel_on_signals
from treadle.frontends.cli.options import flag, option, other_settings, settings

EXIT_CODES = {"error": 1, "unchanged": 3, "failed": 3, "limit": 3, "stopped": 3, "denied": 4}
THEN = {"failed": "failed, and --retry runs it again", "started": "was interrupted, so check what it did"}


@option("tasks", type=Path, metavar="TASKS", help="JSON Lines or CSV, with prompt, repository and check")
@option("--out", "-o", type=Path, metavar="DIR", help="where the results go; by default beside TASKS")
@option("--jobs", "-j", type=int, default=4, metavar="N", help="how many tasks run at a time (4)")
@flag("--retry", help="also redo the tasks that finished without success")
@flag("--dry-run", help="check the tasks, print them as they were read, and run none")
@flag("--branch", help="leave each task's changes as a commit on a new branch")
@option("--then", metavar="COMMAND", help="--branch, and run this for each task that succeeded, with $TASK_BRANCH set")
@option("--ray", metavar="ADDRESS", help="run the tasks on this Ray cluster")
@option("--task-cost", type=float, metavar="USD", help="the cap for one task; --max-cost is for all together")
@option("--task-tokens", type=int, metavar="N", help="the cap for one task; --max-tokens is for all together")
@settings
@other_settings
def batch_command(options: argparse.Namespace) -> int:
    """Run many tasks, each in its own copy of a repository. Run it again to resume."""
    tasks = read_tasks(file := Path(options.cwd, options.tasks))
    own = {name: getattr(options, name) for name in ("task_cost", "task_tokens", "branch", "then")}
    batch = Batch(tasks, cwd=options.cwd, personal=True, **own, **shared.given_settings(options))
    results = shared.take_stdout() if options.ray else None  # Ray prints its own news, such as a node's death
    if options.dry_run:
        for task in tasks:
            shared.print_json(msgspec.structs.replace(task, line=0), results)
        return 0
    folder = Path(options.cwd, options.out) if options.out else file.with_name(f"{file.stem}-results")
    cancel = CancelToken()
    with ray_cluster(options.ray) if options.ray else nullcontext() as executor:
        cancel_on_signals(cancel.cancel)
        show = BatchProgress(batch, results).show
        shared.note(f"{len(tasks):,} tasks, {options.jobs} at a time. The results go to {folder}")
        outcomes = batch.run(folder, jobs=options.jobs, retry=options.retry, site=executor, cancel=cancel, show=show)
    counts = Counter[str](outcome.status for outcome in outcomes)
    tally = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    from treadle.frontends.web.rendering import document

    page = document("batch.html", title=file.name, outcomes=outcomes, batch=batch)
    write_private(folder / SUMMARY, page.encode(errors="replace"))
    shared.note(f"{tally}. In all: {_price(batch.spent)}. See {folder / SUMMARY}")
    if batch.refusal:
        shared.note(f"The batch stopped at a bad key. {batch.refusal}\nTo go on, run it again.")
        return 1
    if counts["stopped"]:
        shared.note(f"To go on, run it again{'' if cancel.cancelled else ' with a higher --max-cost or --max-tokens'}.")
    elif not all(outcome.succeeded for outcome in outcomes):
        shared.note("To redo the tasks that did not succeed, add --retry.")
    codes = [EXIT_CODES[status] for status in counts if status in EXIT_CODES]
    if options.then and any(each.succeeded and each.changes and each.then != "succeeded" for each in outcomes):
        codes.append(1)
    return 130 if cancel.cancelled else min(codes, default=0)


class BatchProgress:
    """Prints each outcome as JSON, and a line about it on stderr."""

    def __init__(self, batch: Batch, results: BinaryIO | None) -> None:
        self._batch, self._results, self._ended = batch, results, 0
        self._warned: set[str] = set()

    def show(self, outcome: TaskOutcome, earlier: bool) -> None:
        self._ended += 1
        shared.print_json(outcome, self._results)
        took = "in an earlier run" if earlier else f"{outcome.seconds:.1f} s, {_price(outcome.usage)}"
        shared.note(f"[{self._ended}/{len(self._batch.tasks)}] {outcome.status:7} {outcome.task.id} ({took})")
        if outcome.branch:
            shared.note(f"    On the branch {outcome.branch}")
        elif earlier and self._batch.branch and outcome.changes:
            shared.note("    It has no branch. Apply its patch, or delete its folder to have it redone.")
        if outcome.then:
            shared.note(f"    --then {THEN.get(outcome.then, outcome.then)}. {outcome.then_output}".rstrip())
        if earlier:
            return
        flags = [f"Denied {denial.tool}. To allow it, add: {denial.flag}" for denial in outcome.denied if denial.flag]
        warnings = [f"warning: {warning}" for warning in outcome.warnings if warning not in self._warned]
        self._warned.update(outcome.warnings)
        for remark in (outcome.error.partition("\n")[0], *warnings, outcome.tests_warning, *dict.fromkeys(flags)):
            if remark:
                shared.note(f"    {remark}")


def _price(usage: Usage) -> str:
    return f"{usage.total_tokens:,} tokens" + (f", ${usage.cost:.4f}" if usage.cost else "")
