"""What is done before a command that would destroy something of which the store has no copy."""

import os
from collections.abc import Iterator
from contextlib import suppress

from treadle.checkpoints.intent import Intent
from treadle.checkpoints.scan.coverage import declares_itself_rebuildable
from treadle.checkpoints.storage.ledger import IrreversibleEffect
from treadle.checkpoints.storage.versions import IN_GIT, NOT_COPIED, UNSAVED, Version, shown
from treadle.checkpoints.store import Store


def unrecoverable_paths(store: Store, intent: Intent) -> list[str]:
    """What the command would plainly destroy for good."""
    doomed = [path for path, version in _under(store, intent.removes) if _dies_if_removed(store, path, version)]
    if intent.already_asked:
        doomed = [path for path in doomed if os.path.basename(path) != ".git"]
    for path, entry in store.picture.lookup(intent.overwrites).items():
        if entry.content.startswith(NOT_COPIED):
            link = store.contents.link_of(entry.content)
            doomed += [path] if not link or link.samefile(store.workspace / path) else []
    return sorted(map(shown, doomed))


def staged_only(store: Store) -> list[IrreversibleEffect]:
    """Copies of what is in git's index and in neither the last commit nor the working file."""
    staged = store.git.staged()
    working = store.picture.lookup(staged)
    blobs = store.git.blobs(list(staged.values()), store.contents.largest)
    remarks = []
    for (path, blob), data in zip(staged.items(), blobs, strict=True):
        now = working[path].content if path in working else b""
        # An empty blob holds no work, and is all that `git add --intent-to-add` stages.
        if data and not now.startswith(IN_GIT + blob) and (content := store.contents.put(data)) != now:
            remarks.append(IrreversibleEffect(blob.hex(), path, content))
    return remarks


def _under(store: Store, tops: list[str]) -> Iterator[tuple[str, Version]]:
    yield from ((path, entry.version) for path, entry in store.picture.lookup(tops).items())
    for top in tops:
        yield from store.picture.below(top)


def _dies_if_removed(store: Store, path: str, version: Version) -> bool:
    if not version.is_folder:
        return version.content.startswith(UNSAVED)
    if store.picture.covers(path) or store.coverage.is_rebuildable(path):
        return False
    with suppress(OSError):
        return not declares_itself_rebuildable(os.listdir(store.workspace / path))
    return True
