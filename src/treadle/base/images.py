"""Turns a file into an image that every provider accepts, since a rejected one would be resent with each request."""

import zlib
from io import BytesIO
from itertools import product
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.kernel.errors import ConfigError
from treadle.kernel.messages import Image

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".ico")
FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "ICO")
SENT_AS_IS = {"PNG": "image/png", "JPEG": "image/jpeg", "WEBP": "image/webp"}
MAX_FILE_BYTES = 64 << 20
MAX_PIXELS = 80_000_000
MAX_PIXELS_BY_FORMAT = {"WEBP": 50_000_000, "AVIF": 50_000_000}
"""Their decoders hold several copies of the picture."""
MAX_SIDE_PIXELS = 2000
"""The strictest provider's limit, for a request with many images."""
MAX_SENT_BYTES = 3_700_000
"""Just under 5 MB in base64."""
ORIENTATION = 0x0112
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def load_image(path: Path) -> Image:
    """An image that the user attaches. Raises `ConfigError` if it is none."""
    try:
        with path.open("rb") as file:
            return image_from_bytes(file.read(MAX_FILE_BYTES + 1), str(path))
    except OSError as error:
        raise ConfigError(f"Cannot read the image {path}: {error.strerror}.") from None


def image_from_bytes(data: bytes, name: str = "The image") -> Image:
    """Decode all of `data`, and convert or shrink it if need be. Raises `ConfigError` if it is no image."""
    import PIL.Image  # noqa: PLC0415

    if len(data) > MAX_FILE_BYTES:
        raise _too_large(name, MAX_PIXELS)
    if data.startswith(PNG_SIGNATURE):
        data = _without_damaged_extras(data)
    try:
        with PIL.Image.open(BytesIO(data), formats=FORMATS) as picture:
            if picture.width * picture.height > (most := MAX_PIXELS_BY_FORMAT.get(str(picture.format), MAX_PIXELS)):
                raise _too_large(name, most)
            fits = max(picture.size) <= MAX_SIDE_PIXELS and len(data) <= MAX_SENT_BYTES
            picture.draft(None, (MAX_SIDE_PIXELS, MAX_SIDE_PIXELS))  # a large JPEG is decoded at a smaller scale
            picture.load()
            simple = picture.getexif().get(ORIENTATION, 1) == 1 and not getattr(picture, "is_animated", False)
            if fits and simple and picture.format in SENT_AS_IS and picture.mode != "CMYK":
                return Image(SENT_AS_IS[picture.format], data)
            return _converted(picture)
    except PIL.Image.DecompressionBombError:
        raise _too_large(name, MAX_PIXELS) from None
    except (OSError, ValueError, SyntaxError, EOFError):  # Pillow's decoders raise all of these for damaged data
        raise ConfigError(f"{name} is damaged, or not an image. It starts with {data[:40]!r}.") from None


def _too_large(name: str, pixels: int) -> ConfigError:
    return ConfigError(f"{name} is too large. The limits are {MAX_FILE_BYTES >> 20} MB and {pixels:,} pixels.")


def _without_damaged_extras(png: bytes) -> bytes:
    """The PNG without optional chunks whose checksum is wrong. Viewers skip those, but Pillow refuses the file."""
    kept, at = [PNG_SIGNATURE], len(PNG_SIGNATURE)
    while (kind := png[at + 4 : at + 8]).isalpha():
        chunk = png[at : at + 12 + int.from_bytes(png[at : at + 4])]
        if kind[:1].isupper() or zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            kept.append(chunk)
        at += len(chunk)
    return b"".join(kept)


def _reduced(picture: "Picture") -> "Picture":
    """The picture in RGB or RGBA, at less than twice the size to send. Tile by tile, since each step makes a copy."""
    import PIL.Image  # noqa: PLC0415

    factor, (width, height) = max(1, max(picture.size) // MAX_SIDE_PIXELS), picture.size
    mode, side = "RGBA" if picture.has_transparency_data else "RGB", 256 * factor
    reduced = PIL.Image.new(mode, (ceil(width / factor), ceil(height / factor)))
    for left, top in product(range(0, width, side), range(0, height, side)):
        tile = picture.crop((left, top, min(left + side, width), min(top + side, height)))
        if tile.mode.startswith("I;16"):
            tile = tile.convert("I").point(lambda level: level / 256)
        tile = tile.convert(mode)
        reduced.paste(tile.reduce(factor), (left // factor, top // factor))
        reduced.info = tile.info  # the orientation and the colour profile
    return reduced


def _converted(picture: "Picture") -> Image:
    from PIL.ImageOps import exif_transpose  # noqa: PLC0415

    photo = picture.format in ("JPEG", "MPO")
    picture = exif_transpose(_reduced(picture))
    picture.thumbnail((MAX_SIDE_PIXELS, MAX_SIDE_PIXELS))
    kind = "JPEG" if photo else "PNG"
    while True:
        picture.save(encoded := BytesIO(), kind, quality=85)
        if encoded.tell() <= MAX_SENT_BYTES:
            return Image(SENT_AS_IS[kind], encoded.getvalue())
        if kind == "PNG" and picture.mode == "RGB":
            kind = "JPEG"
        else:
            picture.thumbnail((max(picture.size) * 2 // 3,) * 2)
