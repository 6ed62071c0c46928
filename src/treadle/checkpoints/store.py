"""The parts of one workspace's store, put together."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from treadle.base.config.folders import Folders, folder_key
from treadle.base.config.settings import Settings
from treadle.checkpoints.git.index import Index
from treadle.checkpoints.git.objects import SpareObjects
from treadle.checkpoints.git.reflog import Reflog, reflog_of
from treadle.checkpoints.git.repository import Git
from treadle.checkpoints.scan.coverage import Coverage
from treadle.checkpoints.storage.contents import MB, Contents
from treadle.checkpoints.storage.database import Database
from treadle.checkpoints.storage.ledger import Ledger
from treadle.checkpoints.storage.tree import TreeSnapshot


class Store:
    def __init__(
        self, workspace: Path, folders: Folders, settings: Settings, check: Callable[[], None], *, ephemeral: bool
    ) -> None:
        self.workspace = workspace
        self.check = check
        """Raises once the work is no longer wanted."""
        self.cap = int(settings.checkpoint_store_mb * MB)
        self.database = Database(None if ephemeral else folder_of(folders, workspace))
        self.contents = Contents(self.database, int(settings.checkpoint_file_mb * MB), check)
        self.picture = TreeSnapshot(self.database)
        self.ledger = Ledger(self.database)
        self.git = Git(workspace)
        self.index = Index(self.git, self.contents.largest, check)
        self.coverage = Coverage(workspace, folders, self.index.tracks)

    def measure_room(self) -> int:
        """Tell `contents` how many more bytes fit under the cap, and return that."""
        self.contents.room = self.cap - self.database.size
        return self.contents.room

    @cached_property
    def reflog(self) -> Reflog:
        return reflog_of(self.git)

    @cached_property
    def spare_objects(self) -> SpareObjects:
        return SpareObjects(self.database.place("git"), self.git)


def folder_of(folders: Folders, workspace: Path) -> Path:
    return folders.data / "checkpoints" / folder_key(workspace)
