"""Completions, in the real shells."""

import shutil
import subprocess

import pytest

from treadle.frontends.cli.main import COMMANDS

from support.terminal import TAB, ctrl

CASES = [
    ("treadle comp", "treadle completions"),
    ("treadle --sandb", "treadle --sandbox"),
    ("treadle exec --output-s", "treadle exec --output-schema"),
    ("treadle exec --sandbox work", "treadle exec --sandbox workspace-write"),
    ("treadle exec --image pic", "treadle exec --image picture.png"),
    ("treadle completions z", "treadle completions zsh"),
]


def script(project, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    project.write("picture.png", "")
    run = project.treadle("completions", shell)
    assert run.returncode == 0, run.stderr
    return project.write("completions", run.stdout)


@pytest.mark.parametrize(
    ("command", "prelude"), [(("bash", "--norc"), ":"), (("zsh", "-f"), "bindkey -e; autoload compinit; compinit -uD")]
)
def test_tab_completes_commands_options_and_values(project, launch, command, prelude):
    file = script(project, command[0])
    shell = launch(command=command, env={"PS1": "> "})
    shell.send(f"{prelude}; source {file.name}; echo $((6 * 7))th")
    shell.sees("42th\n>")

    for typed, completed in CASES:
        shell.type(ctrl("u") + typed + TAB)
        shell.until(lambda completed=completed: shell.caret_row == f"> {completed}")


def test_fish_completes_commands_options_and_values(project):
    file = script(project, "fish")

    for typed, completed in CASES:
        words = ["fish", "--no-config", "-c", f"source {file}; complete -C '{typed}'"]
        offered = subprocess.check_output(words, cwd=project.root, text=True)
        assert completed.split()[-1] in [line.partition("\t")[0] for line in offered.splitlines()]


def test_help_lists_every_command(project):
    text = project.treadle("--help").stdout

    assert all(f"  {name} " in text for name in COMMANDS)
