"""What a batch runs outside the sandbox, with the user's own credentials: clones, and the command after a task."""

import os
import signal
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from subprocess import DEVNULL, STDOUT, Popen
from tempfile import TemporaryDirectory, TemporaryFile

from treadle.automation.batch.executor import TaskOutcome
from treadle.base.config.folders import private_folder
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TreadleError

MAX_VARIABLE_CHARS = 30_000  # Linux takes 128 KiB in one


def cloned(url: str, parent: Path, cancel: CancelToken) -> Path:
    """The one clone of a URL in `parent`. It stays, since it holds the tasks' branches."""
    if not (clone := parent / sha256(url.encode()).hexdigest()[:12]).exists():
        with TemporaryDirectory(dir=private_folder(parent), ignore_cleanup_errors=True) as partial:
            code, output = _run(["git", "clone", "--quiet", "--", url, "clone"], Path(partial), {}, cancel)
            if code:
                raise TreadleError(f"{url} cannot be cloned. {output}")
            Path(partial, "clone").rename(clone)
    return clone


def follow_up(command: str, outcome: TaskOutcome, cwd: Path, folder: Path, cancel: CancelToken) -> tuple[int, str]:
    """Run the user's command for a task. What the task or the model wrote reaches it only in variables."""
    task = outcome.task
    texts = {"ID": task.id, "TITLE": task.title, "PROMPT": task.prompt, "ANSWER": outcome.answer}
    texts |= {"BRANCH": outcome.branch, "FOLDER": str(folder.absolute())}
    variables = {f"TASK_{name}": text.replace("\0", "")[:MAX_VARIABLE_CHARS] for name, text in texts.items()}
    return _run(["/bin/sh", "-c", command], cwd, variables, cancel)


def _run(argv: list[str], cwd: Path, variables: dict[str, str], cancel: CancelToken) -> tuple[int, str]:
    """A program's exit code, and the end of its output. It has no terminal, so it cannot wait for a password."""
    env = os.environ | variables

    def end() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    with TemporaryFile("w+", errors="replace") as output:
        process = Popen(argv, stdin=DEVNULL, stdout=output, stderr=STDOUT, cwd=cwd, env=env, start_new_session=True)
        with cancel.on_cancel(end):
            process.wait()
        output.seek(0)
        return process.returncode, output.read().strip()[-2000:]
