"""Commands that show the work: the whole conversation, the changes, the jobs' output, and the model's own account."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from treadle import Event, TreadleError
from treadle.errors import Cancelled
from treadle.events import Diff
from treadle.frontends.commands import undo
from treadle.frontends.phrases import fenced
from treadle.frontends.terminal.input.pager import Changing, Section
from treadle.frontends.terminal.layout import bold, dim, one_line
from treadle.frontends.terminal.render.calls import diff_lines, output_lines, tally
from treadle.frontends.terminal.render.markdown import MarkdownStream
from treadle.frontends.terminal.render.scrollback import in_full

if TYPE_CHECKING:
    from treadle.frontends.terminal.command_context import TerminalContext
    from treadle.host import JobInfo

LIVE_ROWS = 200
DIFF_ACTIONS = {"r": "revert the hunk", "f": "the file", "c": "comment"}


def transcript(context: TerminalContext, _: str = "") -> None:
    if not (points := context.thread.transcript()):
        raise TreadleError("Nothing has been said yet.")
    names, sections = [*points], list[Section](partial(_point_lines, *point) for point in points.items())
    if context.session.running:
        names.append(names[-1])
        sections.append(Changing(lambda _: [*context.app.scrollback.calls.live(LIVE_ROWS), ""]))
    if chosen := context.browse("Transcript", sections, {"u": "undo from the mark on"}, len(names) - 1):
        undo(context, names[chosen[1]])


def _point_lines(name: str, events: list[Event], columns: int) -> list[str]:
    return [dim(f"── {'step' if '.' in name else 'turn'} {name} ──"), *in_full(events, columns)[1:], ""]


def browse_diff(context: TerminalContext, of: str) -> None:
    at, notice, reverted = 0, "", set[Diff]()
    diffs = context.thread.diff(of or None)
    while hunks := [(file, hunk) for file in diffs for hunk in _hunks(file) if hunk not in reverted]:
        sections = [partial(_hunk_lines, file, hunk) for file, hunk in hunks]
        title = f"Changes in {of}" if of else "Changes"
        if not (chosen := context.browse(title, sections, DIFF_ACTIONS, min(at, len(hunks) - 1), notice)):
            return
        action, at = chosen
        file, hunk = hunks[at]
        if action == "c":
            notice = _comment(context, hunk)
            continue
        parts = [hunk] if action == "r" else [each for its_file, each in hunks if its_file is file]
        head, *bodies = parts[0].unified, *(part.unified[part.unified.index("\n@@ ") + 1 :] for part in parts[1:])
        try:
            context.thread.revert(Diff(file.path, head + "".join(bodies)))
            reverted.update(parts)
            context.say(notice := f"Reverted {'a hunk of ' if action == 'r' else ''}{one_line(file.path)}.")
        except TreadleError as error:
            notice = one_line(str(error))
    context.say("No change is left." if diffs else "No file has changed.")


def _hunks(diff: Diff) -> list[Diff]:
    """Each hunk as a diff of its own."""
    head, *hunks = re.split(r"(?m)^(?=@@ )", diff.unified)
    return [Diff(diff.path, head + hunk) for hunk in hunks] or [diff]


def _hunk_lines(file: Diff, hunk: Diff, columns: int) -> list[str]:
    place = f"{hunks.index(hunk) + 1}/{len(hunks)}" if len(hunks := _hunks(file)) > 1 else ""
    return [f"{bold(one_line(file.path))} {tally([file])} {dim(place)}", *diff_lines(hunk, columns, named=False), ""]


def _comment(context: TerminalContext, hunk: Diff) -> str:
    """Add a comment to the message, with the hunk that it is about."""
    with suppress(Cancelled):
        if words := context.ask(f"Your comment on {hunk.path}"):
            quoted = fenced(hunk.unified[hunk.unified.find("\n@@ ") + 1 :], "diff")
            context.later(partial(context.app.composer.add_comment, f"In {hunk.path}: {words}", f"\n{quoted}\n"))
            return "The comment is in your message."
    return ""


def jobs(context: TerminalContext, _: str) -> None:
    def refresh() -> None:
        found.update({job.id: job for job in thread.jobs()})

    thread, found = context.thread, dict[int, "JobInfo"]()
    refresh()
    if not (ids := [*found]):
        return context.say("There are no background jobs.")
    sections = [Changing(_job_lines, found, id) for id in ids]
    if chosen := context.browse("Jobs", sections, {"x": "stop the job"}, len(ids) - 1, refresh=refresh):
        thread.kill_job(ids[chosen[1]])
    return None


def _job_lines(found: dict[int, JobInfo], id: int, _: int) -> list[str]:
    job = found[id]
    heading = f"{bold(f'Job {job.id}')} {one_line(job.status)} {dim(one_line(job.command))}"
    return [heading, *(output_lines(job.tail) or [dim("No output.")]), ""]


def aside(context: TerminalContext, question: str) -> None:
    context.ensure_model()
    question = question or context.ask("What do you want to ask on the side?")
    answer, markdown = context.thread.ask_aside(question, cancel=context.cancel), MarkdownStream()
    context.show([*markdown.feed(answer.strip(), context.columns), *markdown.finish(context.columns)])
    context.show([dim("This is not part of the thread." if answer.strip() else "The model gave no answer in words.")])
