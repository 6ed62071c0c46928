"""A batch's folder, with a folder for each task. A task has finished once its `result.json` is there."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from treadle.automation.batch.tasks import Task
from treadle.automation.batch.work import TaskOutcome, TaskResult
from treadle.base.config.folders import private_folder, write_private
from treadle.kernel.errors import ConfigError, ThreadBusy
from treadle.kernel.messages import Usage

SPENT = ".spent.v1"
"""A line for each request, written at once, so that the budget also counts the tasks that a kill cut short."""


class Results:
    """One process at a time may have it open."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if folder.exists() and not (folder / SPENT).exists() and (folder.is_file() or any(folder.iterdir())):
            raise ConfigError(f"{folder} holds something other than a batch's results. Name another with --out.")
        self._log = os.open(private_folder(folder) / SPENT, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise ThreadBusy(f"Another batch is running in {folder}.") from None
        # Inside a repository, the results must neither show as changes nor be copied for the next task.
        write_private(folder / ".gitignore", b"*\n")

    def outcome(self, task: Task) -> TaskOutcome | None:
        """How the task last ended, unless its row has changed since."""
        try:
            saved = msgspec.json.decode((self.folder / task.id / "result.json").read_bytes(), type=TaskOutcome)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        return replace(saved, task=task) if replace(saved.task, line=task.line) == task else None

    def keep(self, product: TaskResult) -> None:
        folder = self.folder / product.outcome.task.id
        (folder / "result.json").unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        result = msgspec.json.format(msgspec.json.encode(product.outcome)) + b"\n"
        for name, data in {**product.files, "result.json": result}.items():
            write_private(folder / name, data)

    def spent(self) -> Usage:
        total = Usage()
        for line in (self.folder / SPENT).read_bytes().split():
            with suppress(msgspec.DecodeError):  # a kill tore it
                total += msgspec.json.decode(line, type=Usage)
        return total

    def spend(self, usage: Usage) -> None:
        os.write(self._log, b"\n" + msgspec.json.encode(usage))

    def close(self) -> None:
        os.close(self._log)
