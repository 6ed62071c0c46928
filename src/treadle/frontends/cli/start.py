"""`treadle start`, and the commands for threads in the background: `ps`, `send`, `answer`, `wait` and `stop`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from treadle import ConfigError
from treadle.base.images import load_image
from treadle.errors import LandConflict
from treadle.frontends import phrases
from treadle.frontends.cli import exec as foreground, shared
from treadle.frontends.cli.options import flag, image, one_of, option
from treadle.frontends.cli.progress import denials
from treadle.host import Background, OpenPrompt, ThreadStatus

NEEDS_PERSON, TIMED_OUT = 6, 124
SHOWN_ENDED = MAX_DIFF_LINES = 20
IN_JSON = ("id", "title", "folder", "state", "pid", "cost", "prompts", "doing", "changed", "updated", "copy", "ports")
RACE = "A race is many threads. Start each with --worktree, and land the one that you like."
HELD_UNTIL = {"waiting": "once you have answered", "paused": "when its pause ends"}
ONLY_FOR_EXEC = {
    "ephemeral": "A thread in the background lives on the disk.",
    "verbose": "A thread in the background has no stderr. `treadle attach` shows it at work.",
    "attempts": RACE,
    "models": RACE,
}
thread_id = option("id", metavar="ID", help="the thread; the start of its id is enough")


@foreground.turn_options
@flag("--worktree", help="work in a copy of the workspace, until `treadle land`")
@flag("--json", help="print the thread as `treadle ps --json` does")
@flag("--verbose", help=argparse.SUPPRESS)
@option("--attempts", help=argparse.SUPPRESS)
@option("--models", help=argparse.SUPPRESS)
def start_command(options: argparse.Namespace) -> None:
    """Begin or continue a turn in the background, and print the thread's id."""
    for name, reason in ONLY_FOR_EXEC.items():
        if getattr(options, name):
            raise ConfigError(f"--{name} is only for `treadle exec`. {reason}")
    threads, (prompt, images, schema) = Background(options.cwd, fork=True), foreground.turn_input(options)
    resume = threads.status().id if options.latest else options.resume
    settings = shared.given_settings(options) | {"lift": options.lift, "worktree": options.worktree}
    started = threads.start(prompt, resume=resume, images=images, output=schema, **settings)
    _print_json(threads.status(started)) if options.json else print(started)


@flag("--all", "-a", help="those of every folder, and those that have ended")
@flag("--json", help="print each thread as a line of JSON")
def ps_command(options: argparse.Namespace) -> None:
    """List this folder's threads that are active or need you, the most pressing first."""
    threads = Background(options.cwd)
    found = [*threads.active(everywhere=options.all)]
    ended = threads.ended(None if options.json else SHOWN_ENDED + 1, everywhere=True) if options.all else []
    if options.json:
        for status in (*found, *ended):
            _print_json(status)
        return
    for status in (*found, *ended[:SHOWN_ENDED]):
        shared.say(_described(status, with_folder=options.all))
    if len(ended) > SHOWN_ENDED:
        shared.note("More have ended: `treadle threads --all` lists them.")
    elif not options.all and (elsewhere := len(threads.active(everywhere=True)) - len(found)) > 0:
        shared.note(f"Other folders have {phrases.counted(elsewhere, 'active thread')}. --all shows them.")
    elif not (found or options.all):
        shared.note("No thread here is active or needs you. --all shows those that have ended, and other folders.")


def _print_json(status: ThreadStatus) -> None:
    shared.print_json({name: getattr(status, name) for name in IN_JSON})


def _described(status: ThreadStatus, *, with_folder: bool = False) -> str:
    cost = "" if status.cost is None else f"${status.cost:.2f}"
    changed = phrases.counted(status.changed, "file") if status.changed else ""
    lines = [f"{status.id}  {status.state:11} {cost:>7} {changed:>9}  {status.title}"]
    lines += [status.folder] if with_folder else []
    lines += [phrases.shortened(status.doing, 160)] if status.doing else []
    lines += [f"port {port}: http://localhost:{outside}" for port, outside in status.ports.items()]
    if status.state == "interrupted":
        lines.append(f"treadle start --resume {status.id}   # goes on with it")
    elif status.copy and status.stop:
        lines.append(_landing_hint(status))
    elif status.pid and status.state in ("done", "stopped"):
        lines.append(f"Still open in process {status.pid}, for a job, a hook, a window or a program.")
    return "\n    ".join(lines + _asked(status.id, status.prompts))


def _landing_hint(status: ThreadStatus) -> str:
    return f"treadle land {status.id}   # or: treadle diff --thread {status.id}, treadle discard {status.id}"


def _asked(id: str, prompts: Sequence[OpenPrompt]) -> list[str]:
    """Each prompt with its whole subject. Its lines are marked, so that none can pose as ours."""
    lines = []
    for prompt in prompts:
        text = f"{prompt.tool}: {prompt.subject}\n{prompt.reason}" if prompt.tool else prompt.subject
        which = f" --prompt {prompt.id}" if len(prompts) > 1 else ""
        lines += [f"? {line}" for line in text.strip().splitlines()]
        diff = "".join(each.unified for each in prompt.diffs).splitlines()
        lines += [f"? {line}" for line in diff[:MAX_DIFF_LINES]]
        if len(diff) > MAX_DIFF_LINES:
            lines.append(f"The diff has {len(diff):,} lines. `treadle ps --json` prints them all.")
        choices = ", ".join(phrases.shortened(choice, 200) for choice in (*prompt.choices, "your own words"))
        lines.append(f"treadle answer {id}{which} ANSWER   # {choices}")
    return lines


@thread_id
@option("words", nargs="+", metavar="TEXT")
@image
def send_command(options: argparse.Namespace) -> None:
    """Steer a thread's turn, or start its next in the background."""
    images = [load_image(Path(file).expanduser()) for file in options.image]
    steered = (threads := Background(options.cwd, fork=True)).send(options.id, " ".join(options.words), images=images)
    when = HELD_UNTIL.get((status := threads.status(options.id)).state, "at its next step")
    shared.note(f"The turn gets it {when}." if steered else "It starts the next turn.")
    if status.state in HELD_UNTIL:
        shared.note(_described(status))


@thread_id
@option("words", nargs="+", metavar="ANSWER")
@option("--prompt", metavar="ID", help="answer this prompt and no other")
def answer_command(options: argparse.Namespace) -> None:
    """Answer a thread's oldest open prompt: once, thread, project, always, deny, never, or in your own words."""
    meant = Background(options.cwd, fork=True).answer(options.id, " ".join(options.words), prompt_id=options.prompt)
    if not isinstance(meant, str) and meant.message:
        shared.note("That is none of the choices, so the call is denied, and the model gets your words.")


@thread_id
@option("--timeout", type=float, metavar="SECONDS", help=f"give up with {TIMED_OUT}; the thread goes on")
def wait_command(options: argparse.Namespace) -> int:
    """Print a thread's answer, or exit with 6 as soon as it needs a person."""
    if options.timeout is not None and not 0 <= options.timeout < 1e9:
        options.parser.error("--timeout takes a number of seconds, from 0")
    status = Background(options.cwd).wait(options.id, options.timeout)
    if not status.stop:
        shared.note(_described(status))
        return {"waiting": NEEDS_PERSON, "interrupted": 1}.get(status.state, TIMED_OUT)
    shared.print_answer(status.text, status.value)
    problem = status.doing or {**phrases.STOPS, "cancelled": "The thread was stopped."}.get(status.stop)
    for line in (*denials(status.denied), *([f"treadle: {problem}"] if problem else [])):
        shared.note(line)
    if status.copy:
        shared.note(f"Its changes are in its copy, {status.copy}\n{_landing_hint(status)}")
    return foreground.exit_code(status.stop, status.denied)


@thread_id
def stop_command(options: argparse.Namespace) -> None:
    """Cancel a thread's turn, queue and prompts, and end all its processes."""
    for text in Background(options.cwd).stop(options.id):
        shared.note(f"Dropped, since the model had not read it: {phrases.shortened(text, 160)}")


@thread_id
@one_of(
    option("--branch", nargs="?", const=True, default=False, metavar="NAME", help="commit them to a new branch"),
    flag("--resolve", help="land nothing yet: merge yours into the copy, for the thread to resolve"),
)
def land_command(options: argparse.Namespace) -> int:
    """Merge the changes of a thread's copy into the workspace, as one undoable change."""
    id = (threads := Background(options.cwd)).status(options.id).id
    if options.resolve:
        then = f"The thread is resolving the conflicts.\ntreadle wait {id} && " if threads.resolve(id) else "\n"
        shared.say(f"Your changes are merged into the copy. {then}treadle land {id}")
        return 0
    try:
        landing = threads.land(id, branch=options.branch)
    except LandConflict as conflict:
        shared.note(f"treadle: {conflict}\ntreadle land {id} --resolve   # lets the thread resolve it, in its copy")
        if conflict.can_branch:
            shared.note(f"treadle land {id} --branch    # leaves the merge to you")
        return 1
    shared.say("\n".join(phrases.landed(landing, f"`treadle undo --thread {id}`")))
    return 0


@thread_id
def discard_command(options: argparse.Namespace) -> None:
    """Stop a thread, and delete its copy for good. The conversation stays."""
    Background(options.cwd).discard(options.id)
    shared.say(phrases.COPY_GONE)
