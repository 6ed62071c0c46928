"""The file policy that every backend enforces: a mode for each path, where the deepest rule wins."""

import os

READ, WRITE, HIDE = "read", "write", "hide"
STAND_IN = "stand-in"
"""A file that holds secrets: reading it gives its stand-in."""
SHARED = "shared"
"""The user's own `/tmp`, where there is no private one. Commands may add entries, and change only those."""
SHARED_FOLDERS = ("/tmp", "/dev/shm")
LOGIN_FILES = (".bash_profile", ".bash_login", ".profile")
"""A login shell complains of one that it may not read, so the broker says that a hidden one is missing."""
GUARDED = "guarded"
"""Read-only, and kept so by the broker too, since a mount cannot cover a link or a path that does not exist."""


class Rules:
    """The mode of each path, and the scratch folder that holds the stand-ins and the claims on shared folders."""

    def __init__(self, scratch: str, modes: dict[str, str]) -> None:
        self.scratch = scratch
        self.modes = modes

    @classmethod
    def parse(cls, words: list[str]) -> "Rules":
        return cls(words[0], dict(zip(words[1::2], words[2::2], strict=True)))

    def words(self) -> list[str]:
        return [self.scratch, *(word for rule in self.modes.items() for word in rule)]

    def governing(self, path: str) -> str:
        """The path of the rule that decides on `path`, which must be absolute and free of links."""
        while path and path not in self.modes:
            path = path.rpartition("/")[0]
        return path or "/"

    def mode(self, path: str) -> str:
        return self.modes.get(self.governing(path), READ)

    def having(self, *modes: str) -> list[str]:
        return [path for path, mode in self.modes.items() if mode in modes]

    def protected(self) -> list[str]:
        """The paths that commands may not change, though they may change the folder above."""
        return [path for path in self.having(READ, HIDE, STAND_IN) if self.mode(os.path.dirname(path)) == WRITE]

    def protected_ancestors(self) -> set[str]:
        """The folders above a protected path. To move one would be to move that path from under its rule."""
        return {folder for path in self.having(READ, HIDE, STAND_IN) for folder in ancestors(path)}

    def passages(self) -> set[str]:
        """The hidden folders above an open path. They can be listed, since many tools search the folders above them."""
        return {folder for path in self.having(READ, WRITE) for folder in ancestors(path) if self.mode(folder) == HIDE}

    def kernel_decides_reading(self) -> bool:
        """Whether Landlock alone can say what is read. It cannot hide a file in a tree where commands make others."""
        folders = {folder for path in self.having(HIDE) if os.path.lexists(path) for folder in ancestors(path)}
        if self.having(STAND_IN) or any(os.path.basename(path) in LOGIN_FILES for path in self.having(HIDE)):
            return False
        return folders.isdisjoint((*self.having(WRITE, SHARED), *SHARED_FOLDERS))

    def stand_in(self, path: str) -> str:
        return f"{self.scratch}/stand-ins{path}"

    def claim(self, path: str) -> str:
        """The link whose presence says that the sandbox made the entry of a shared folder that holds `path`."""
        return f"{self.scratch}/claims/{self.shared_entry(path)[1:].replace('%', '%25').replace('/', '%2F')}"

    def shared_entry(self, path: str) -> str:
        folder = self.governing(path)
        return f"{folder}/{path[len(folder) + 1 :].partition('/')[0]}"

    def writable(self, path: str) -> bool:
        if (mode := self.mode(path)) == SHARED:
            return os.path.lexists(self.claim(path)) or not os.path.lexists(self.shared_entry(path))
        return mode == WRITE


def ancestors(path: str) -> list[str]:
    """The folders above `path`, from its parent up to `/`."""
    found = []
    while path != "/":
        found.append(path := path.rpartition("/")[0] or "/")
    return found


def within(path: str, *folders: str) -> bool:
    """Whether `path` is one of the `folders`, or lies below one."""
    return f"{path}/".startswith(tuple(folder.rstrip("/") + "/" for folder in folders))
