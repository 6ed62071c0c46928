"""Keeps text from a model or a tool from acting on a terminal."""

_CONTROLS = {code: None if code == 13 else "\ufffd" for code in (*range(32), *range(127, 160)) if code not in (9, 10)}
# Direction overrides can make one command read as another.
_CONTROLS |= dict.fromkeys((*range(0x202A, 0x202F), *range(0x2066, 0x206A)), "\ufffd")


def plain_text(text: str) -> str:
    """`text` with no control character but tab and newline."""
    return text.translate(_CONTROLS)
