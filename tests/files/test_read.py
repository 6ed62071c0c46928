import os
import random
from io import BytesIO

import PIL.Image
import pytest

from treadle import ConfigError
from treadle.base.images import MAX_SENT_BYTES, image_from_bytes, load_image
from treadle.testing import call


def read(project, path, **more):
    return project.call(call("read", path=path, **more))


def encoded(picture, kind, **options):
    picture.save(data := BytesIO(), kind, **options)
    return data.getvalue()


PNG = encoded(PIL.Image.effect_noise((64, 64), 50), "PNG")


@pytest.mark.parametrize(
    "data", [b"a\nb\n", b"a\r\nb", b"\xef\xbb\xbfa\nb\n", "a\r\nb\r\n".encode("utf-16"), b"a\rb\r"]
)
def test_a_file_reads_the_same_however_it_was_saved(project, data):
    project.write("f", data)

    assert read(project, "f").output == "1|a\n2|b"


def test_following_the_offsets_gives_every_line_once(project):
    lines = [f"line {number} " + "x" * 40 for number in range(3000)]
    project.write("f.txt", "\n".join(lines))
    seen, offset = [], 1

    while offset:
        page, _, more = read(project, "f.txt", offset=offset).output.partition("\n[Lines")
        seen += [line.partition("|")[2] for line in page.split("\n")]
        offset = more and int(more.partition("offset=")[2].rstrip(".]"))

    assert seen == lines
    assert read(project, "f.txt", offset=-1).output == f"3000|{lines[-1]}"
    assert "only 3000 lines" in read(project, "f.txt", offset=3001).output


def test_a_long_line_is_cut_until_it_is_asked_for_alone(project):
    project.write("f", "a\n" + "x" * 5000)

    assert "[cut: the line has 5,000 characters]" in read(project, "f").output
    assert read(project, "f", offset=2, limit=1).output == "2|" + "x" * 5000


@pytest.mark.parametrize(
    ("name", "heading"),
    [
        ("a.py", "async def f{}():"),
        ("a.rs", "pub(crate) fn f{}() {{"),
        ("a.ts", "export const f{} = () => {{"),
        ("a.c", "static int f{}(void) {{"),
        ("A.java", "    public void f{}() {{"),
        ("a.md", "## Part {}"),
    ],
)
def test_a_large_source_file_gives_an_outline(project, name, heading):
    project.write(name, "".join(heading.format(n) + "\n" + "        work();\n" * 99 for n in range(50)))

    output = read(project, name).output

    assert output.endswith(f"4801|{heading.format(48)}\n4901|{heading.format(49)}\n")


def test_a_folder_is_listed(project):
    project.write("b/c", "")
    project.write("a", "")

    assert read(project, ".").output == "a\nb/"


def test_what_cannot_be_read_gets_a_plain_error(project):
    project.write("main.py", "")
    project.write("blob", b"\0\1")
    os.mkfifo(project.root / "pipe")
    os.truncate(project.write("huge", ""), 1 << 30)
    advice = {"Main.py": "Did you mean main.py?", "blob": "binary", "pipe": "not a regular", "huge": "64 MB"}

    for name, words in (advice | {"a\0": "not a path", "main.py/x": "Not a directory"}).items():
        result = read(project, name)
        assert result.status == "error"
        assert words in result.output


def test_an_image_is_sent_as_what_it_really_is(project):
    project.write("shot.jpg", PNG)

    (image,) = read(project, "shot.jpg").images

    assert (image.media_type, image.data) == ("image/png", PNG)


@pytest.mark.parametrize("data", [b"<html>Not found</html>", PNG[:200], b""], ids=["HTML", "cut short", "empty"])
def test_an_undecodable_image_is_a_text_error_and_the_thread_goes_on(project, data):
    file = project.write("shot.png", data)

    result = read(project, "shot.png")

    assert (result.status, result.images) == ("error", ())
    assert read(project, ".").status == "success"
    with pytest.raises(ConfigError, match="not an image"):
        load_image(file)


def test_a_png_with_a_damaged_optional_chunk_is_sent_without_it():
    after_header = 33

    assert image_from_bytes(PNG[:after_header] + b"\0\0\0\1iCCPx0000" + PNG[after_header:]).data == PNG


def test_a_large_image_is_shrunk_with_each_part_in_its_place_and_upright():
    picture, turned = PIL.Image.new("P", (6001, 30)), PIL.Image.Exif()
    picture.putpalette([255, 0, 0, 0, 0, 255])
    picture.paste(1, (4500, 0, 6001, 30))
    turned[0x0112] = 6

    shrunk = PIL.Image.open(BytesIO(image_from_bytes(encoded(picture, "PNG", exif=turned, transparency=0)).data))

    assert shrunk.size == (10, 2000)
    assert [shrunk.getpixel((5, y))[2:] for y in (0, 1490, 1510, 1999)] == [(0, 0), (0, 0), (255, 255), (255, 255)]


def test_what_a_provider_would_reject_is_converted_or_shrunk():
    noise = PIL.Image.frombytes("RGB", (1200, 1200), random.Random(1).randbytes(1200 * 1200 * 3))
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    cases = [
        (encoded(PIL.Image.new("RGB", (9000, 90)), "PNG"), "PNG", (2000, 20)),
        (encoded(noise, "BMP"), "JPEG", (1200, 1200)),
        (encoded(PIL.Image.new("P", (8, 4)), "GIF"), "PNG", (8, 4)),
        (encoded(PIL.Image.new("CMYK", (8, 4)), "JPEG", exif=turned), "JPEG", (4, 8)),
    ]

    for data, kind, size in cases:
        image = image_from_bytes(data)
        picture = PIL.Image.open(BytesIO(image.data))
        assert (picture.format, picture.size, image.media_type) == (kind, size, f"image/{kind.lower()}")
        assert len(image.data) <= MAX_SENT_BYTES
