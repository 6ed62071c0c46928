"""Measures the file tools on the largest files that they take: peak memory, and CPU time at a tenth and in full.

Each call has a process of its own, with a real thread and sandbox. Only the model is scripted.
"""

import json
import random
import resource
import sys
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from harness import report
from harness.stage import staged
from PIL import Image
from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from treadle import Agent
from treadle.base.images import MAX_PIXELS, MAX_PIXELS_BY_FORMAT
from treadle.testing import ScriptedModel, call

MAX_BYTES = 63 << 20


def lines(form: str, file: Path, scale: float) -> None:
    """Numbered lines, then one with an emoji, which makes Python hold the text in four bytes a character."""
    count = int(MAX_BYTES * scale / len(form.format(10**6)))
    file.write_text("".join(map(form.format, range(count))) + "\tlast = mark('🙂')\n", "utf-8", newline="")


def picture(mode: str, file: Path, scale: float, **options) -> None:
    side = int((MAX_PIXELS_BY_FORMAT.get(file.suffix[1:].upper(), MAX_PIXELS) * scale) ** 0.5)
    Image.radial_gradient("L").resize((side, side)).convert(mode).save(file, **options)


def notebook(file: Path, scale: float) -> None:
    output = {"output_type": "stream", "text": [f"epoch {n} ━━━ 🙂\n" for n in range(50)]}
    cell = {"cell_type": "code", "source": ["x = 1\n"] * 20, "outputs": [output]}
    count = int(MAX_BYTES * scale / 2_200)
    cells = [*[cell] * count, {"cell_type": "code", "source": ["last = 1"]}]
    file.write_text(json.dumps({"cells": cells}, indent=1, ensure_ascii=False), "utf-8")


def pdf(drawn: bool, file: Path, scale: float) -> None:
    """Many pages of text and noise, or one page that is `drawn` from very many strokes, as a map or a plot is."""
    writer, noise = PdfWriter(), random.Random(0).randbytes
    font = DictionaryObject({NameObject("/BaseFont"): NameObject("/Helvetica")})
    for _ in range(1 if drawn else int(2_000 * scale)):
        rest = b"10 20 m 30 40 l S\n" * int(MAX_BYTES * scale / 18) if drawn else b"%" + noise(28_000).hex().encode()
        page, stream = writer.add_blank_page(600, 800), StreamObject()
        stream[NameObject("/Filter")] = NameObject("/FlateDecode")
        stream.set_data(zlib.compress(b"BT /F 9 Tf (Some words) Tj ET\n" + rest, 1))
        page[NameObject("/Resources")][NameObject("/Font")] = DictionaryObject({NameObject("/F"): font})
        page[NameObject("/Contents")] = writer._add_object(stream)
    writer.write(file)


def edit(path: str, old: str, new: str, **more):
    return call("edit", path=path, old_text=old, new_text=new, **more)


def patch(path: str, hunk: str):
    return call("apply_patch", patch=f"*** Begin Patch\n*** Update File: {path}\n{hunk}\n*** End Patch")


def text_calls(path: str) -> dict:
    return {
        "read": call("read", path=path),
        "exact edit": edit(path, "last = mark", "last = sign"),
        "loose edit": edit(path, "  last  = mark('🙂')", "  last = 1"),
        "edit that misses": edit(path, "last = mrak('x')", "last = 1"),
        "patch": patch(path, "-\tlast = mark('🙂')\n+\tlast = 1"),
        "patch that misses": patch(path, "-\tlast = mrak('x')\n+\tlast = 1"),
        "edit in many places": edit(path, "0 ", "0_", replace_all=True),
        "write": call("write", path=path, content="short\n"),
        "grep with context": call("grep", path=path, pattern="last", context=1),
    }


FILES = {
    "code.py": (partial(lines, "\tvalue_{0} = compute({0}, 'text')\r\n"), text_calls("code.py")),
    "numbers.csv": (partial(lines, "{0} \n"), text_calls("numbers.csv")),
    "rgba.png": (partial(picture, "RGBA", compress_level=1), {}),
    "deep.png": (partial(picture, "I;16", compress_level=1), {}),
    "palette.gif": (partial(picture, "P", transparency=0), {}),
    "photo.jpg": (partial(picture, "RGB", progressive=True, subsampling=0), {}),
    "print.tif": (partial(picture, "CMYK", compression="tiff_adobe_deflate"), {}),
    "photo.webp": (partial(picture, "RGB", method=0), {}),
    "photo.avif": (partial(picture, "RGB", speed=10), {}),
    "book.pdf": (partial(pdf, False), {}),
    "map.pdf": (partial(pdf, True), {}),
    "run.ipynb": (notebook, {"read": call("read", path="run.ipynb"), "edit": edit("run.ipynb", "last", "first")}),
}


def alone(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(original: Path, one) -> tuple[str, float, float]:
    """The call's status, its CPU seconds, and the process's peak megabytes."""
    model = ScriptedModel()
    model.replies(call("write", path="warm", content=""), one, "done")
    with staged() as stage, Agent(stage.project, **model.options) as agent, agent.thread() as thread:
        (stage.project / original.name).write_bytes(original.read_bytes())
        seen = {event.type: (time.process_time(), event) for event in thread.stream("go")}
    (started, _), (finished, result) = seen["tool_started"], seen["tool_finished"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return result.status, finished - started, peak


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="FILE", help=f"only some of: {', '.join(FILES)}")
    options = parser.parse_args()
    scale = 0.01 if options.quick else 1
    report.table("Call", "Result", "CPU at a tenth, s", "CPU in full, s", "Peak, MB")
    for name in options.names or FILES:
        make, calls = FILES[name]
        with staged() as stage:
            small, full = stage.home / name, stage.project / name
            alone(make, small, scale / 10)
            alone(make, full, scale)
            for label, one in (calls or {"read": call("read", path=name)}).items():
                status, seconds, peak = alone(measure, full, one)
                report.row(f"{name}: {label}", status, alone(measure, small, one)[1], seconds, peak)


if __name__ == "__main__":
    main()
