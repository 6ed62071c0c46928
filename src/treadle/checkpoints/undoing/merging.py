"""Three-way merges of one file's text and mode."""

from collections.abc import Sequence

from merge3 import Merge3

from treadle.base.diff import gaps, split_lines
from treadle.checkpoints.storage.contents import Contents
from treadle.checkpoints.storage.versions import Version


def merged(contents: Contents, base: Version | None, ours: Version, theirs: Version | None) -> Version | None:
    """What both made of `base`, or None if that conflicts."""
    if not (base and theirs) or len({(v.is_file, v.is_folder) for v in (base, ours, theirs)}) > 1:
        return None
    mode = base.mode ^ ((base.mode ^ ours.mode) | (base.mode ^ theirs.mode))
    if len(changed := {ours.content, theirs.content} - {base.content}) < 2:
        return Version(mode, changed.pop() if changed else base.content)
    texts = [text for version in (base, ours, theirs) if (text := contents.text(version)) is not None]
    if len(texts) < 3 or not base.is_file:
        return None
    # Latin-1 maps each byte to itself, so the file's own encoding and line endings pass through.
    base_lines, our_lines, their_lines = (split_lines(text.decode("latin-1")) for text in texts)
    groups = list(Merge3(base_lines, our_lines, their_lines, sequence_matcher=_Matcher).merge_groups())
    if any(group[0] == "conflict" for group in groups):
        return None
    return Version(mode, contents.put("".join(line for group in groups for line in group[1]).encode("latin-1")))


class _Matcher:
    """Stands in for `difflib`, which takes minutes on a large, repetitive file."""

    def __init__(self, isjunk: object, a: Sequence[str], b: Sequence[str]) -> None:
        self._old, self._new = a, b

    def get_matching_blocks(self) -> list[tuple[int, int, int]]:
        blocks, old_at, new_at, end = [], 0, 0, len(self._old)
        for start, old_end, _, new_end in (*gaps(self._old, self._new), (end, end, 0, 0)):
            blocks += [(old_at, new_at, start - old_at)] if start > old_at else []
            old_at, new_at = old_end, new_end
        return [*blocks, (end, len(self._new), 0)]
