"""How the broker holds a path while it judges it."""

import os

_DELETED = " (deleted)"


class PathHandle:
    """Holds a file or folder, so that what was judged is what is acted on, whatever links are swapped meanwhile."""

    def __init__(self, path: str, follow: bool = True) -> None:
        self.fd = os.open(path, os.O_PATH | (0 if follow else os.O_NOFOLLOW))
        self.handle = f"/proc/self/fd/{self.fd}"
        self.real = os.readlink(self.handle)
        if self.real.endswith(_DELETED) and not os.fstat(self.fd).st_nlink:
            self.real = self.real.removesuffix(_DELETED)

    @classmethod
    def entry(cls, path: str) -> "PathHandle":
        """A name in a folder. It need not exist, and is not followed."""
        folder, _, name = path.rstrip("/").rpartition("/")
        pin = cls(f"{folder}/")
        pin.handle, pin.real = f"{pin.handle}/{name}", os.path.normpath(os.path.join(pin.real, name))
        return pin

    @property
    def unnamed(self) -> bool:
        """A pipe, a socket or a file in memory."""
        return not self.real.startswith("/") or self.real.startswith("/memfd:")

    def __del__(self) -> None:
        if hasattr(self, "fd"):
            os.close(self.fd)
