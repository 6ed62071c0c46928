"""Opening a long thread and a large diff in `treadle web`, against small ones. It needs Chromium."""

import shutil
import subprocess
import time
from urllib.parse import urljoin

from harness import report
from harness.agents import TREADLE
from harness.measure import median_ms
from harness.stage import staged
from playwright.sync_api import sync_playwright
from threads import build

from treadle import Agent
from treadle.testing import ScriptedModel, shell

PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def changed(stage, files):
    """The journal of a thread that has written that many files of 30 lines."""
    write = f"mkdir {files}; for n in $(seq {files}); do seq -f 'x = f(%g)' 30 > {files}/$n.py; done"
    with Agent(stage.project, **ScriptedModel(shell(write), "Done.").options) as agent:
        thread = agent.thread()
        assert len(thread.run("Write them").changes) == files
        return thread.journal_path


def opening(page, address, selector):
    page.goto(urljoin(address, "/static/page.css"))  # of the same origin, so that the browser starts no process
    began = time.perf_counter()
    page.goto(address)
    page.evaluate(PAINTED)
    taken = time.perf_counter() - began
    assert page.locator(selector).count()
    return taken


def main():
    quick = report.parser(__doc__).parse_args().quick
    steps, files, rounds = (200, 30, 1) if quick else (5_000, 500, 7)
    if not (chromium := shutil.which("chromium")):
        return print("Skipped: there is no `chromium` on the PATH.")
    with staged() as stage, sync_playwright() as playwright:
        pairs = [
            (f"A thread of {steps:,} steps, against 20", "", ".entry", [build(stage, n)[0] for n in (20, steps)]),
            ("The same, in one turn", "", ".entry", [build(stage, n, n)[0] for n in (20, steps)]),
            (f"A diff of {files} files, against 3", "/changes", ".added", [changed(stage, n) for n in (3, files)]),
        ]
        offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", *offline]).new_page()
        command = [TREADLE, "web", "--port", "0", "--no-open"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        with subprocess.Popen(command, cwd=stage.project, **pipes) as server:
            try:
                page.goto(server.stdout.readline())
                root = page.url
                report.table("Until it is painted", "Small, ms", "Large, ms", "Ratio")
                for name, path, selector, journals in pairs:
                    runs = [
                        [opening(page, f"{root}threads/{each.stem}{path}", selector) for each in journals]
                        for _ in range(rounds)
                    ]
                    small, large = map(median_ms, zip(*runs, strict=True))
                    report.row(name, small, large, large / small)
            finally:
                server.terminate()
    return None


if __name__ == "__main__":
    main()
