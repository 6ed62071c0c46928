import shlex
import subprocess

import pytest
from hypothesis import given, settings, strategies as st

from treadle.base.shell.parser import MAX_LINE_CHARS, parse
from treadle.base.shell.script import Unexpanded


def commands(line):
    return [command.words for command in parse(line).commands]


@pytest.mark.parametrize(
    "line",
    [
        "a && touch m",
        "a; touch m",
        "a\ntouch m",
        "a\n\\touch m",
        "a \\ #; touch m",
        "a\r#; touch m",
        "a | touch m",
        "a & touch m",
        "a $(touch m)",
        'a "x $(touch m)"',
        "a `b` `touch m`",
        "a `b \\`touch m\\``",
        "a <(touch m)",
        "a ${x:-`touch m`}",
        "a > $(touch m)",
        "x=$(touch m)",
        "a <<EOF\n`touch m`\nEOF",
        "a <<EOF\n  $(touch m)\nEOF",
        "a <<EOF && touch m\nx\nEOF",
        "if a; then touch m; fi",
        "f() { touch m; }",
        "touch > log m",
        "a && touch 2>&1 m",
        "tou\\\nch m",
        "t'o'\"u\"\\ch $'\\x6d'",
        "sh -c 'touch m'",
        "bash -o pipefail -lc 'a | touch m'",
        "bash <<EOF\ntouch m\nEOF",
        "bash <<< 'touch m'",
        "eval touch m",
        "trap 'touch m' EXIT",
        "env -u A B=1 touch m",
        "env -S 'touch m'",
        "sudo -u me timeout -s 9 5 nice -n 1 touch m",
        "sudo -iu me stdbuf --output L touch m",
        "sudo -uroot --login touch m",
        "timeout --sig KILL 5 touch m",
        "bash -oc pipefail 'touch m'",
        "eval -- touch m",
        "a ${x#$(touch m)}",
        ". /dev/stdin <<< 'touch m'",
        "/opt/bash /dev/stdin <<< 'touch m'",
        "env -i -S 'touch m'",
        "bash +o history -c 'touch m'",
        "find . -exec touch m \\;",
        "time { touch m; }",
    ],
)
def test_a_command_is_found_wherever_it_hides(line):
    assert ("touch", "m") in commands(line)


@pytest.mark.parametrize(
    "line",
    ["git commit -m 'a && touch m'", 'git commit -m "a; touch m"', "cat <<'EOF'\n$(touch m)\nEOF", "a # touch m"],
)
def test_quoted_text_is_not_a_command(line):
    assert len(commands(line)) == 1
    assert parse(line).understood


@pytest.mark.parametrize(
    "line",
    [
        "$x m",
        "$(a) m",
        "tou?h m",
        "{touch,m}",
        'sh -c "$x"',
        "a | sh",
        "a 'b",
        "eval $x",
        "x" * (MAX_LINE_CHARS + 1),
        "source <(a)",
        "bash <(a)",
        "a | /opt/sh",
    ],
    ids=lambda line: line[:20],
)
def test_what_only_the_shell_can_know_is_not_understood(line):
    assert not parse(line).understood


@pytest.mark.parametrize("options", ["-0I {}", "-rn 1", "-n1", "-J %"])
def test_the_command_of_xargs_is_found_after_joined_options(options):
    assert commands(f"xargs {options} touch")[1][0] == "touch"


@pytest.mark.parametrize("line", ["[[ a =~ `b` ]]", "[[ a == a*`b` ]]"])
def test_a_command_is_found_inside_a_pattern(line):
    assert commands(line) == [("b",)]


def test_deep_nesting_is_no_error():
    assert ("touch", "m") in commands(" (" * 3001 + "touch m" + " )" * 3001)
    assert not parse("env " * 3000 + "touch m").understood


def test_paths_follow_cd_but_not_out_of_a_subshell(tmp_path, home):
    *_, inner, outer, at_home = parse("cd a && (cd b; rm x); rm y; rm $HOME/z").commands

    assert inner.path("x", tmp_path) == tmp_path / "a/b/x"
    assert outer.path("y", tmp_path) == tmp_path / "a/y"
    assert at_home.path(at_home.words[1], tmp_path) == home / "z"


@given(st.text("ab mX=1'\"\\`$(){}[]<>|&;#*!\n\t\0é", max_size=40))
@settings(max_examples=400)
def test_any_text_parses_without_an_error(line):
    assert all(command.words for command in parse(line).commands)


SPELLINGS = [shlex.quote, lambda word: "".join(f"\\{letter}" for letter in word), lambda word: f'"{word}"']
words = st.builds(
    lambda spell, word: spell(word), st.sampled_from(SPELLINGS), st.text("ab ;&|(#*>", min_size=1, max_size=3)
)
simple = st.builds(
    lambda name, arguments, redirect: " ".join([name, *arguments]) + redirect,
    st.sampled_from(["note", "\\note", "no''te", '"note"', "no\\\nte", "A=1 note", "env B=2 note", "command note"]),
    st.lists(words, max_size=2),
    st.sampled_from(["", "", " >/dev/null", " 2>&1 x", " \\\n y"]),
)


def compound(inner):
    wraps = ["( {} )", "{{ {}\n}}", ": $( {} )", ': "$( {} )"', "if {}\nthen :; fi", "for i in 1; do {}\ndone",
             ": <<EOF\n$( {} )\nEOF\n:", ": ${{x:-$( {} )}}", "case a in a) {}\n;; esac"]  # fmt: skip
    return st.one_of(
        st.builds("{}{}{}".format, inner, st.sampled_from([" && ", "; ", "\n", " | ", " # c\n"]), inner),
        st.builds(str.format, st.sampled_from(wraps), inner),
        st.builds(lambda run, line: f"{run} {shlex.quote(line)}", st.sampled_from(["bash -c", "eval"]), inner),
    )


@given(line=st.recursive(simple, compound, max_leaves=4))
@settings(max_examples=150)
def test_whatever_bash_runs_was_found_or_the_line_is_not_understood(line, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "fuzz"
    folder.mkdir(exist_ok=True)
    (folder / "log").write_text("")
    (folder / "note").write_text('#!/bin/sh\nIFS=/; printf "%s\\n" "$*" >> log\n')
    (folder / "note").chmod(0o755)

    subprocess.run(["bash", "-c", line], cwd=folder, env={"PATH": f"{folder}:/usr/bin:/bin"}, capture_output=True)

    script = parse(line)
    found = [command.words[1:] for command in script.commands if command.words[0] == "note"]
    if script.understood and not any(isinstance(word, Unexpanded) for words in found for word in words):
        assert set((folder / "log").read_text().splitlines()) <= {"/".join(words) for words in found}
