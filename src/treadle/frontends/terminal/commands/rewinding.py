"""Going back, and seeing what changed."""

from treadle import Checkpoints, Point, TreadleError, Undo
from treadle.frontends.terminal.command_context import CommandContext
from treadle.frontends.terminal.device.style import counted, one_line
from treadle.frontends.terminal.input.menu import Option
from treadle.frontends.terminal.render.diffs import diff_lines

BOTH, FILES, CONVERSATION, KEEP = "both", "files", "conversation", "keep"


def rewind(desk: CommandContext, _: str) -> None:
    points = desk.thread.feature(Checkpoints).points()
    newest_first = sorted(points, key=lambda point: (-point.turn, point.step))
    if not (options := [_option(point) for point in newest_first if point.changes or not point.step]):
        raise TreadleError("There is nothing to go back to yet.")
    undo(desk, desk.pick("Go back to just before…", options).name)


def undo(desk: CommandContext, to: str) -> None:
    checkpoints, before = desk.thread.feature(Checkpoints), desk.thread.state.messages
    plan = checkpoints.undo(to or None, preview=True)
    desk.say(f"Going back to before: {one_line(plan.point.label, 200)}\n{plan.describe()}")
    reach, keep = _ask_what_goes_back(desk, plan)
    uncertain = [] if reach == CONVERSATION else _ask_about_uncertain_files(desk, plan)
    done = checkpoints.undo(
        plan.point, files=reach != CONVERSATION, conversation=reach != FILES, keep=keep, uncertain=uncertain
    )
    if reach != CONVERSATION and done.describe() != plan.describe():
        desk.say(f"\nWhat was done:\n{done.describe()}")
    desk.say(f"Went back: {_outcome(done)}. /redo reverses this.")
    kept = {message.id for message in desk.thread.state.messages}
    removed = (m.text for m in before if m.id not in kept and m.role == "user" and m.kind == "said")
    if not plan.point.step:
        desk.draft(next(removed, ""))


def redo(desk: CommandContext, _: str) -> None:
    done = desk.thread.feature(Checkpoints).redo()
    desk.say(f"{done.describe()}\nRedone: {_outcome(done)}.")


def diff(desk: CommandContext, of: str) -> None:
    diffs = desk.thread.feature(Checkpoints).diff(of or None)
    desk.show(diff_lines(diffs, desk.columns) or ["No file has changed."])


def _option(point: Point) -> Option[Point]:
    label = f"↳ {point.name} {point.label}" if point.step else f"{point.name} {point.label}"
    return Option(point, label, counted(len(point.changes), "file") if point.changes else "")


def _ask_what_goes_back(desk: CommandContext, plan: Undo) -> tuple[str, list[str]]:
    """The choice, and the files to keep as they are."""
    keep: list[str] = []
    while (reach := desk.pick("What should go back?", _reaches(plan, keep))) == KEEP:
        left = [Option(change.path, change.path) for change in plan.changes if change.path not in keep]
        keep.append(desk.pick("Keep which file as it is now?", left))
    return reach, keep


def _ask_about_uncertain_files(desk: CommandContext, plan: Undo) -> list[str]:
    choices = [Option(False, "Leave it"), Option(True, "Revert it")]
    return [caveat.path for caveat in plan.uncertain if desk.pick(f"{caveat.path}: {caveat.reason}", choices)]


def _reaches(plan: Undo, keep: list[str]) -> list[Option[str]]:
    if not (plan.changes or plan.uncertain):
        return [Option(CONVERSATION, "The conversation")]
    but = f"keeping {', '.join(keep)}" if keep else ""
    return [
        Option(BOTH, "The files and the conversation", but),
        Option(FILES, "Only the files", but),
        Option(CONVERSATION, "Only the conversation"),
        *([Option(KEEP, "Keep a file out of it…")] if len(keep) + 1 < len(plan.changes) else []),
    ]


def _outcome(done: Undo) -> str:
    parts = [counted(len(done.changes), "file")] * bool(done.changes) + ["the conversation"] * done.conversation
    return " and ".join(parts) or "nothing changed"
