"""What can be granted beyond the sandbox's base policy."""

import operator
import os
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from treadle.kernel.errors import TreadleError


class SandboxUnavailable(TreadleError):
    """No backend works here. The message names the remedy."""


class Access(Struct, frozen=True, omit_defaults=True):
    """What a command may do beyond the base policy. Paths are absolute, and cover what is below them."""

    write: frozenset[str] = frozenset()
    """Also lets commands connect to a Unix socket that it names. It never opens a protected path."""
    read: frozenset[str] = frozenset()
    """Closed parts of the home folder, or files in the user's own `/tmp`. It never opens Treadle's data."""
    hosts: frozenset[str] = frozenset()
    """`host`, `*.domain` or `host:port`."""
    git: bool = False
    """Write the repositories' metadata, except for what can run a program, and sign and fetch as the user."""
    dotenv: bool = False
    """Commands load the project's real `.env` and credential files. File tools never do."""
    unsandboxed: bool = False
    push: bool = False
    """Push with the user's SSH key or saved login."""

    def __or__(self, other: "Access") -> "Access":
        return Access(*map(operator.or_, astuple(self), astuple(other)))

    def __bool__(self) -> bool:
        return self != NOTHING


NOTHING = Access()


class Blocked(Struct, frozen=True):
    """Why the sandbox stopped something."""

    cause: str
    """A sentence for the model and the user."""
    access: Access = NOTHING
    """The narrowest grant that would let it through. Empty if only leaving the sandbox would."""
    final: bool = False
    """The user has already said no to this, so no way around it is to be offered."""


class Claims(Struct):
    """The paths that the sandbox was seen to change, relative to the workspace."""

    paths: set[str] = set()
    new: set[str] = set()
    """Those that did not exist just before."""
    mixed: set[str] = set()
    """Those that something outside the sandbox may have changed too."""
    complete: bool = True
    """False if it may have changed other paths as well."""


class CallResources:
    """What one call has used of the sandbox, each with the check that is due when the call ends."""

    def __init__(self) -> None:
        self.processes: set[Any] = set()
        """Those that are still open, such as a job that has outlived the call."""
        self.confined = False
        """Whether it has acted through the sandbox at all."""
        self.checks: dict[object, Callable[[], Iterable[str] | None]] = {}

    def release(self) -> str:
        """Run the checks, and say what they put right."""
        checks, self.checks = self.checks, {}
        return " ".join(line for check in checks.values() for line in check() or ())


def grantable(path: str) -> str:
    """What to grant so that a command can write `path`: the path itself, or else its nearest folder that exists."""
    path = os.path.realpath(path)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path
