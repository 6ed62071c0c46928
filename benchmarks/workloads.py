"""What the sandbox and undo add to real work: an npm install, a pip install, a C build and a pytest run.

Each runs bare, and as a model's shell call under each backend. A call is timed from the reply that makes it to the
request that carries its result. Nothing uses the network: the packages are packed from those that `./check` installed.
"""

import json
import shutil
import statistics
import sys
import tarfile
import time
import zipfile
from importlib import metadata
from pathlib import Path

from harness import report
from harness.measure import milliseconds
from harness.stage import staged

from treadle import Agent
from treadle.sandbox.backends import candidates
from treadle.testing import ScriptedModel, shell

WHEELS = ("pygments", "rich", "pytest", "hypothesis", "jedi", "markdown-it-py")
NODE_MODULES = Path(sys.prefix, "node/node_modules")
MAX_PACKAGE_FILES = 1500
THINKING_SECONDS = 1


def npm_install(project: Path, size: int) -> str:
    packages = [
        folder for folder in sorted(NODE_MODULES.glob("[a-z]*")) if len([*folder.rglob("*")]) < MAX_PACKAGE_FILES
    ]
    (project / "packages").mkdir()
    for folder in packages[:size]:
        shutil.copytree(folder, copy := project / "package", ignore=shutil.ignore_patterns("node_modules"))
        (copy / "package.json").write_text(json.dumps({"name": folder.name, "version": "1.0.0"}))  # with no needs
        with tarfile.open(project / f"packages/{folder.name}.tgz", "w:gz") as archive:
            archive.add(copy, "package")
        shutil.rmtree(copy)
    (project / "package.json").write_text("{}")
    flags = "--offline --no-audit --no-fund --no-save --no-update-notifier --cache .npm"
    return f"mkdir .npm; touch .npm/CACHEDIR.TAG; npm install {flags} ./packages/*.tgz"


def pip_install(project: Path, size: int) -> str:
    for name in WHEELS[: max(1, size // 10)]:
        package = metadata.distribution(name)
        with zipfile.ZipFile(project / f"{name.replace('-', '_')}-{package.version}-py3-none-any.whl", "w") as wheel:
            for file in package.files:
                if not str(file).startswith("..") and file.suffix != ".pyc":
                    wheel.write(file.locate(), file)
    flags = "--no-index --no-deps --disable-pip-version-check"
    return f"{sys.executable} -m venv .venv && .venv/bin/pip install {flags} *.whl"


def c_build(project: Path, size: int) -> str:
    includes = "".join(f"#include <{name}.h>\n" for name in ("stdio", "stdlib", "string", "math"))
    for unit in range(size):
        body = '{ char t[99]; for (int i = 0; i < n; i++) n -= sprintf(t, "%d", i * n); return strlen(t); }'
        (project / f"u{unit}.c").write_text(includes + "".join(f"int f{unit}_{n}(int n) {body}\n" for n in range(20)))
    (project / "main.c").write_text("int main(void) { return 0; }\n")
    link = "build/app: $(patsubst %.c,build/%.o,$(wildcard *.c))\n\tcc -o $@ $^\n"
    (project / "Makefile").write_text(link + "build/%.o: %.c\n\tcc -O2 -MD -c -o $@ $<\n")
    return "mkdir build && make -j2"


def pytest_run(project: Path, size: int) -> str:
    test = "def test_{n}(tmp_path):\n    (tmp_path / 'a').write_text('{n}')\n    assert (tmp_path / 'a').read_text()\n"
    for module in range(size):
        (project / f"test_{module}.py").write_text("".join(test.format(n=n) for n in range(10)))
    return f"{sys.executable} -m pytest -q"


WORKLOADS = {
    "npm install": (npm_install, "npm"),
    "pip install": (pip_install, sys.executable),
    "C build": (c_build, "make"),
    "pytest": (pytest_run, sys.executable),
}


def as_a_call(project: Path, backend: str, command: str) -> float:
    model, times = ScriptedModel(), []

    def reply(with_what: object, after: float = 0) -> object:
        return lambda _: time.sleep(after) or times.append(time.perf_counter()) or with_what

    model.replies(shell("true"), reply(shell(command), THINKING_SECONDS), reply("done"))
    with Agent(project, sandbox_backend=backend, **model.options) as agent:
        agent.thread().run("go")
    assert model.results[-1].status == "success", model.results[-1].output
    return (times[1] - times[0]) * 1000


def measure(prepare, backend: str, size: int) -> float:
    with staged() as stage:
        command = prepare(stage.project, size)
        stage.run("git", "init", "-q")
        if backend != "bare":
            return as_a_call(stage.project, backend, command)
        time.sleep(THINKING_SECONDS)
        # The sandbox has a temporary folder of its own. In the user's, pytest would first clear out earlier runs.
        return milliseconds(lambda: stage.run("env", f"TMPDIR={stage.home}", "bash", "-c", command))


def main() -> None:
    quick = report.parser(__doc__).parse_args().quick
    (size, rounds), backends = (3, 1) if quick else (100, 3), candidates("auto")
    print("\nMedians. A backend's figure is its time as a multiple of the bare one.")
    report.table("Work", "Bare, ms", *backends)
    for name, (prepare, program) in WORKLOADS.items():
        if not shutil.which(program) or (prepare is npm_install and not NODE_MODULES.is_dir()):
            report.row(name, "not installed", *[""] * len(backends))
            continue
        runs = [[measure(prepare, backend, size) for backend in ("bare", *backends)] for _ in range(rounds)]
        bare, *confined = map(statistics.median, zip(*runs, strict=True))
        report.row(name, bare, *(each / bare for each in confined))


if __name__ == "__main__":
    main()
