"""Turns a file into an image that every provider accepts, since a rejected one would be resent with each request."""

import zlib
from io import BytesIO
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

    too_large = ConfigError(f"{name} is too large. The limits are {MAX_FILE_BYTES >> 20} MB and {MAX_PIXELS:,} pixels.")
    if len(data) > MAX_FILE_BYTES:
        raise too_large
    if data.startswith(PNG_SIGNATURE):
        data = _without_damaged_extras(data)
    try:
        with PIL.Image.open(BytesIO(data), formats=FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            picture.load()
            fits = max(picture.size) <= MAX_SIDE_PIXELS and len(data) <= MAX_SENT_BYTES
            simple = picture.getexif().get(ORIENTATION, 1) == 1 and not getattr(picture, "is_animated", False)
            if fits and simple and picture.format in SENT_AS_IS and picture.mode != "CMYK":
                return Image(SENT_AS_IS[picture.format], data)
            return _converted(picture)
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError):  # Pillow's decoders raise all of these for damaged data
        raise ConfigError(f"{name} is damaged, or not an image. It starts with {data[:40]!r}.") from None


def _without_damaged_extras(png: bytes) -> bytes:
    """The PNG without optional chunks whose checksum is wrong. Viewers skip those, but Pillow refuses the file."""
    kept, at = [PNG_SIGNATURE], len(PNG_SIGNATURE)
    while (kind := png[at + 4 : at + 8]).isalpha():
        chunk = png[at : at + 12 + int.from_bytes(png[at : at + 4])]
        if kind[:1].isupper() or zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            kept.append(chunk)
        at += len(chunk)
    return b"".join(kept)


def _converted(picture: "Picture") -> Image:
    from PIL.ImageOps import exif_transpose  # noqa: PLC0415

    photo = picture.format in ("JPEG", "MPO")
    picture = exif_transpose(picture)
    if picture.mode.startswith("I;16"):
        picture = picture.convert("I").point(lambda level: level / 256)
    picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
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
