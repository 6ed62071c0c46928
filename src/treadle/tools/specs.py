"""The specs of the listed tools, derived ahead of time, so that the first request needs none of their modules.

After a change to a tool's signature or docstring, run `python -m treadle.tools.specs`. A test says when that is due.
"""

from functools import cache
from pathlib import Path

import msgspec

from treadle.kernel.provider import ToolSpec

FILE = Path(__file__).with_suffix(".json")


@cache
def stored_specs() -> dict[str, ToolSpec]:
    return {spec.name: spec for spec in msgspec.json.decode(FILE.read_bytes(), type=list[ToolSpec])}


def derived_specs() -> bytes:
    """What the file should hold."""
    from treadle.runtime.toolbox import LISTED, built_in

    return msgspec.json.format(msgspec.json.encode([built_in(name).spec for name in LISTED])) + b"\n"


if __name__ == "__main__":
    FILE.write_bytes(derived_specs())
