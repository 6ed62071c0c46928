"""The examples in the README, the manual and each release's manual are run, or at least loaded."""

import json
import re
import shlex
import subprocess
import sys
import textwrap
from importlib import import_module
from pathlib import Path

import pytest
import yaml

import treadle
from treadle.base.config.foreign.setup import Place
from treadle.context.skill_file import parse_skill
from treadle.features import Settings
from treadle.frontends.cli.main import COMMANDS, subcommand
from treadle.testing import call, shell

from support.undo import commit

ROOT = Path(__file__).parents[2]
PAGES = [page for pattern in ("*.md", "docs/*.md", "tests/release/*.md") for page in sorted(ROOT.glob(pattern))]


def examples(page, language):
    blocks = re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)
    return list(map(textwrap.dedent, blocks))


def each_example(language):
    found = [(page, *numbered) for page in PAGES for numbered in enumerate(examples(page, language), 1)]
    return pytest.mark.parametrize("example", [pytest.param(text, id=f"{page.name} {n}") for page, n, text in found])


def run(project, program):
    done = subprocess.run([sys.executable, "-c", program], cwd=project.root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_examples_of_the_library_page_run(project, server):
    project.configure(server.config().replace("test", "mine"))
    server.replies(call("ticket", number=12), "Fixed.", shell("touch test.py"), "Added.")
    server.replies(call("deploy", stage="staging"), "Deployed.", "Fine.", "Fine.")

    done = run(project, "\n".join(examples(ROOT / "docs/library.md", "python")))

    assert done.stdout.startswith("Fixed. end_turn") and done.stderr == ""
    assert (server.requests[5].results, len(server.requests), project.files()) == (["Deployed."], 9, {})


# What the other pages' examples take for granted: a thread that has changed a file and started a job.
GIVEN = """
import treadle
thread = treadle.Agent().thread()
threads = [thread]
thread.run("start a job")
def refund(order: int): ...
"""
FINDING = {"title": "Off by one", "detail": "It skips the last.", "severity": "high", "path": "a.py", "line": 1}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name != "library.md" and examples(page, "python")],
    ids=lambda page: page.name,
)
def test_the_python_examples_of_every_other_page_run(project, server, monkeypatch, page):
    project.configure(server.config(model="input_price = 1, output_price = 1").replace("test", "mine"))
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(variable, "made-up-for-a-test")
    project.write("tasks.csv", "prompt,repository\nTidy up,.\n")
    project.write("bin/pytest", "#!/bin/sh\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.root / "bin"), prepend=":")
    commit(project)
    server.replies([shell("echo x > a.py"), shell("cat", background=True)])
    server.script = lambda _: json.dumps({"summary": "One fault.", "findings": [FINDING]})

    run(project, "\n".join([GIVEN, *examples(page, "python")]))

    assert server.refused == []


@each_example("toml")
def test_each_example_of_settings_loads(project, example):
    project.configure(example)

    with treadle.Agent(project.root, personal=True) as agent:
        assert agent.settings != Settings()


@each_example("json")
def test_each_example_of_json_is_an_object(example):
    assert json.loads(example).keys()


@each_example("yaml")
def test_each_example_of_a_workflow_has_jobs(example):
    assert yaml.safe_load(example)["jobs"]


@each_example("csv")
def test_each_example_of_tasks_is_read(project, home, example):
    for repository in re.findall(r"~/([\w/]+)", example):
        (home / repository).mkdir(parents=True, exist_ok=True)

    assert len(treadle.read_tasks(project.write("tasks.csv", example))) == len(example.splitlines()) - 1


@each_example("markdown")
def test_each_example_of_a_skill_is_read(example):
    skill = parse_skill(Path("folder/SKILL.md"), example, Place("skills", Path()))

    assert f"name: {skill.name}\ndescription: {skill.description}\n" in example


def command_lines(page):
    """The words after each `treadle`, in shell examples and in running text. Optional parts count as given."""
    lines = [line for block in examples(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    inline = re.findall(r"`(treadle [^`]+)`", page.read_text())
    for line in (*lines, *(re.sub(r"[][]|\.\.\.", "", text.replace("\\|", "|")) for text in inline)):
        if found := re.search(r"(?:^|[|&;] |bin/)treadle (.*)", line.replace("\n", " ")):
            words = re.split(r" (?:[|<>]|&&|2>)", found[1])[0]
            yield [{"N": "1", "SECONDS": "1"}.get(word, word) for word in shlex.split(words, comments=True)]


@pytest.mark.parametrize("page", [page for page in PAGES if any(command_lines(page))], ids=lambda page: page.name)
def test_each_command_line_parses(page):
    for words in filter(None, command_lines(page)):
        name, arguments = (words[0], words[1:]) if words[0] in COMMANDS else ("terminal", words)
        assert name != "terminal" or not words[0].isalpha(), f"there is no command {words[0]}"
        if arguments in ([], ["--version"]):  # it only names a command
            continue
        parser, _ = subcommand(name)
        if len(arguments) == 1 and arguments[0].startswith("--"):  # it may only name an option
            assert re.search(rf"{arguments[0]}\b", parser.format_help()), words
        else:  # a server's own command is left over by `mcp`
            assert not any(word.startswith("-") for word in getattr(parser.parse(arguments), "unknown", ())), words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_within_the_project_leads_to_its_file_and_heading(page):
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        file = page.parent / name if name else page
        assert file.exists() and (not anchor or anchor in anchors(file)), f"{name}#{anchor}"


@pytest.mark.parametrize("module", ["", ".events", ".errors", ".extend", ".features", ".host", ".automation"])
def test_the_reference_lists_exactly_the_public_names(module):
    section = (ROOT / "docs/reference.md").read_text().split(f"## `treadle{module}`\n")[1].split("\n## ")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\| (.*?) \|", section)))

    assert sorted(listed) == sorted(import_module(f"treadle{module}").__all__)
