"""A table as plain lines."""

from collections.abc import Sequence

from treadle.base.display import plain_text


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    """The first column is aligned left, and the others, which hold figures, right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        print(plain_text("  ".join([name.ljust(first), *map(str.rjust, cells, others)]).rstrip()))
