"""`treadle exec`: one turn, with nobody to ask."""

import argparse
import gc
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import msgspec

from treadle import CancelToken, ConfigError, Event, Image, TurnFinished
from treadle.base.images import load_image
from treadle.events import Denial, TurnStarted
from treadle.frontends.cli import shared
from treadle.frontends.cli.main import handle_endings
from treadle.frontends.cli.options import flag, option, other_settings, thread_options, together, usage
from treadle.frontends.cli.progress import Progress, trace

if TYPE_CHECKING:  # `start` uses this module, and leaves loading the agent to its host
    from treadle import Thread

EXIT_CODES = {"end_turn": 0, "error": 1, "limit": 3, "max_tokens": 3, "refusal": 3, "cancelled": 130}
DENIED = 4
MAX_INPUT_BYTES = 10_000_000
MAX_SCHEMA_CHARS = 1_000_000
SILENT_STDIN = 1.0
STUCK_OUTPUT = 1.5


turn_options = together(
    usage("[OPTIONS] [PROMPT]"),
    option("prompt", nargs="*", metavar="PROMPT", help="piped input joins it; omit it to finish an interrupted turn"),
    thread_options,
    option("--output-schema", type=Path, metavar="FILE", help="answer with JSON that fits this JSON Schema"),
)


def turn_input(options: argparse.Namespace) -> tuple[str, list[Image], dict[str, Any] | None]:
    """The prompt, its images, and the schema of its answer."""
    schema = _schema(options.output_schema) if options.output_schema else None
    return _prompt(options), [load_image(Path(image).expanduser()) for image in options.image], schema


@turn_options
@flag("--worktree", help="work in a copy of the workspace, and save the changes as a patch")
@option("--attempts", type=int, metavar="N", help="race N copies, and apply the first that passes --until")
@option("--models", metavar="A,B", help="the models that the attempts take in turn")
@flag("--json", help="print every event to stdout, one JSON object a line")
@flag("--verbose", help="trace every event on stderr, with its time and source")
@other_settings
def exec_command(options: argparse.Namespace) -> int:
    """Run one turn. The answer goes to stdout, and progress to stderr."""
    with shared.open_agent(options, "exec") as agent:
        gc.freeze()
        gc.enable()
        prompt, images, schema = turn_input(options)  # while a signal ends it
        show = _print_json if options.json else None
        if options.worktree or options.attempts is not None or options.models:
            from treadle.frontends.cli.copies import run_in_copies

            cancel = CancelToken()
            cancel_on_signals(cancel.cancel)
            result = run_in_copies(agent, options, prompt, show, images=images, output=schema, cancel=cancel)
        else:
            if options.latest or options.resume is not None:
                turn: Any = {"prompt": prompt, "has_images": bool(images), "output": schema}
                thread = agent.resume(options.resume, lift=options.lift, for_turn=turn)
                if thread.cwd != Path(agent.threads.get(thread.id).cwd or thread.cwd):
                    shared.note(f"Working in its copy. `treadle land {thread.id}` brings the changes here.")
            else:
                thread = agent.thread(ephemeral=options.ephemeral)
            ready_to_run(thread)
            if options.verbose:
                thread.listen(trace())
            if show:
                for event in thread.stream(prompt, images=images, output=schema):
                    show(event)
                result = cast(TurnFinished, event)  # a stream ends with it
            else:  # most events print nothing, so waking this worker for each would only slow the step
                thread.listen(Progress(None if options.ephemeral else thread.cwd).show)
                result = thread.send(prompt, images=images, output=schema).wait()
        if not options.json:
            shared.print_answer(result.text, result.value)
    return exit_code(result.stop, result.denied)


def exit_code(stop: str, denied: Sequence[Denial]) -> int:
    return EXIT_CODES[stop] or (DENIED if denied else 0)


def ready_to_run(thread: "Thread") -> None:
    """Refuse a model that cannot be used, as an error of usage. From here on, a signal cancels the thread's turn."""
    thread.check()
    signalled = threading.Event()

    def cancel() -> None:
        signalled.set()
        thread.cancel()
        _exit_once_output_is_stuck()

    def catch_up(event: Event) -> None:
        """Cancel a turn that was queued after the signal, which then found nothing to cancel."""
        if isinstance(event, TurnStarted) and signalled.is_set():
            thread.cancel()

    thread.listen(catch_up)
    cancel_on_signals(cancel)


def cancel_on_signals(cancel: Callable[[], None]) -> None:
    """Call `cancel`, on a worker of its own, at each signal that ends a command.

    Python's handlers will not do. They interrupt the main worker, which may hold a lock that `cancel` needs,
    and they miss a signal that comes just as it blocks.
    """
    arrived, announce = os.pipe()
    os.set_blocking(announce, False)
    signal.set_wakeup_fd(announce, warn_on_full_buffer=False)
    endings = handle_endings(lambda: None)  # only a signal that has a handler is announced

    def listen() -> None:
        while numbers := os.read(arrived, 1):
            if numbers[0] in endings:
                cancel()

    threading.Thread(target=listen, name="signals", daemon=True).start()


def _exit_once_output_is_stuck() -> None:
    """Exit at once if output is not being read: whoever sent the signal may be waiting for the exit instead."""
    while all(select.select([], [stream], [], STUCK_OUTPUT)[1] for stream in (sys.stdout, sys.stderr)):
        time.sleep(STUCK_OUTPUT)
    os._exit(EXIT_CODES["cancelled"])


def _prompt(options: argparse.Namespace) -> str:
    words = "" if options.prompt == ["-"] else " ".join(options.prompt)
    prompt = "\n\n".join(filter(str.strip, (words, _piped_input())))
    if not (prompt or options.image or options.latest or options.resume):
        raise ConfigError('Give a prompt, such as "fix the failing test".')
    return prompt


def _piped_input() -> str:
    if sys.stdin.isatty():
        return ""
    if not select.select([sys.stdin], [], [], SILENT_STDIN)[0]:
        shared.note("treadle: waiting for stdin to end. If there is no input, add </dev/null.")
    data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise ConfigError("Piped input may hold 10 MB. Put it in a file, and name that in the prompt.")
    return data.decode("utf-8-sig", "replace")


def _schema(file: Path) -> dict[str, Any]:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_SCHEMA_CHARS + 1)
        if len(text) > MAX_SCHEMA_CHARS:
            raise ConfigError(f"--output-schema {file}: a schema may hold 1 MB.")
        return msgspec.json.decode(text, type=dict[str, Any])
    except OSError as error:
        raise ConfigError(f"--output-schema {file}: {error.strerror}.") from None
    except (UnicodeDecodeError, msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"--output-schema {file}: {error}") from None


def _print_json(event: Event) -> None:
    sys.stdout.buffer.write(event.to_json() + b"\n")
    sys.stdout.buffer.flush()
