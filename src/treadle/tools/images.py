from pathlib import Path

from treadle.kernel.messages import Image


def load_image(path: Path) -> Image:
    """UNBUILT. An image that the user attaches; ConfigError if it is none."""
    raise NotImplementedError
