"""An export is made to be passed on, so it leaves out what went into or came out of a secret file."""

import re
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from treadle import Story, Use
from treadle.policy.secrets import is_secret_path

WITHHELD = "[Left out, because it involves a secret file.]"


def withhold_secret_files(story: Story) -> None:
    for use in story.uses:
        if secret := next(filter(is_secret_path, _files_named(use)), None):
            use.call = replace(use.call, arguments=msgspec.json.encode({"path": secret}).decode())
            use.result = use.result and replace(use.result, output=WITHHELD, images=(), diffs=())


def _files_named(use: Use) -> Iterator[str]:
    arguments = use.arguments
    if isinstance(wrapped := arguments.get("arguments"), dict):
        arguments = wrapped
    yield str(arguments.get("path", ""))
    yield from re.findall(r"[\w./~-]+", str(arguments.get("command", "")))
    yield from re.findall(r"(?m)^\*\*\* [\w ]+: (.+?)\s*$", str(arguments.get("patch", "")))
    yield from (diff.path for diff in (use.result.diffs if use.result else ()))
