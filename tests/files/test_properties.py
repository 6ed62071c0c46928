import re
import sys
import tracemalloc
from contextlib import suppress
from difflib import unified_diff

import pytest
from hypothesis import assume, given, settings, strategies as st

from treadle.base.diff import CUT, gaps, unified
from treadle.kernel.errors import ToolError
from treadle.tools.files.document import Document
from treadle.tools.files.matching import replacements, require_match
from treadle.tools.files.patch import check_beginning, hunk_replacements, named_paths, parse

PIECES = [b"a", b"b", b" ", b"\t", b"\n", b"\r\n", b"\r", b"\xe9", b"\x0c", "“é\u2028".encode()]
noise = st.lists(st.sampled_from(PIECES), max_size=20).map(b"".join)
texts = st.text("ab \t\n", max_size=12)
lines = st.lists(st.sampled_from(["a", "b", "c", "d", "", "  a", "\ta"]), max_size=12)
PATCH_LINES = ["@@", "@@ a", "@@ -1 +1 @@", " a", " b", "-a", "-b", "-", "+c", "+  a", "", "*** End of File", "-  a"]
HEADERS = ["*** Update File: f", "*** add file: g ", "*** Delete File: h", "*** Move to: i", "*** End Patch", "***"]


@settings(max_examples=300)
@given(st.sampled_from([b"", b"\xef\xbb\xbf"]), noise, noise, texts)
def test_the_bytes_around_an_edit_never_change(mark, head, tail, new):
    document = Document(mark + head + b"123" + tail)

    after = document.replaced(replacements(document.text, "123", f"<{new.replace(' ', '')}>"))

    assert after.startswith(mark + head + b"<")
    assert after.endswith(b">" + tail)


@settings(max_examples=300)
@given(lines, lines, st.randoms(use_true_random=False), st.booleans())
def test_a_diff_applies_as_a_patch_or_is_refused_and_other_lines_keep_their_endings(old, new, random, ended):
    assume(old and old != new and (ended or (old[-1] and new and new[-1])))
    raw = "".join(line + random.choice(["\n", "\r\n"]) for line in old)
    document = Document((raw if ended else raw.rstrip("\r\n")).encode())
    body = "\n".join(list(unified_diff(old, new, n=12, lineterm=""))[2:])
    (section,) = parse(f"*** Begin Patch\n*** Update File: f\n{body}\n*** End Patch")

    after = document.replaced(hunk_replacements(document.text, section.hunks)).decode()

    assert after.replace("\r\n", "\n") == "\n".join(new) + "\n" * (ended and bool(new))
    if ended and body.split("\n")[1].startswith(" "):
        assert after.partition("\n")[0] == raw.partition("\n")[0]


@settings(max_examples=300)
@given(texts, texts, texts, st.booleans())
def test_an_edit_that_fails_early_would_have_failed_anyway(text, old, new, every):
    assume(old)
    with suppress(ToolError):
        found = replacements(text, old, new, every=every)
        assert all(0 <= start <= end <= len(text) for start, end, _ in found)
        try:
            require_match(text, old)
        except ToolError as error:
            raise AssertionError from error


@given(lines, lines, lines, lines)
def test_a_unified_diff_turns_the_old_text_into_the_new(head, old, new, tail):
    before, after = ("".join(f"{line}\n" for line in [*head, *middle, *tail]) for middle in (["x", *old], [*new, "y"]))
    result, shift = before.splitlines(), 0

    for start, body in re.findall(r"@@ -(\d+).*\n([^@]*)", unified("a", "b", before, after)):
        gone, come = ([line[1:] for line in body.splitlines() if line[0] != mark] for mark in "+-")
        at = int(start) - 1 + shift
        assert result[at : at + len(gone)] == gone
        result[at : at + len(gone)] = come
        shift += len(come) - len(gone)

    assert result == after.splitlines()


def test_a_loose_edit_sees_through_every_kind_of_space():
    spaces = [character for character in map(chr, range(0x3100)) if character.isspace() and character != "\n"]

    assert all(replacements(f"a{space} b\n", "a b", "c") == [(0, 4, "c")] for space in spaces)


def lines_run(job):
    """How many lines of Python it takes."""
    count, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        with suppress(ToolError):
            job()
    finally:
        sys.settrace(before)
    return count


LOOSE_PATCH = "*** Begin Patch\n*** Update File: f\n@@ value_5 =\n-  value_7 = f(7, 'é')\n+  x\n*** End Patch"


@pytest.mark.parametrize(
    "job",
    [
        lambda text: replacements(text, "  value_7 = f(7, 'é')", "  x"),
        lambda text: replacements(text, "value_7 = f(1, 'e')", "x"),
        lambda text: hunk_replacements(text, parse(LOOSE_PATCH)[0].hunks),
        lambda text: unified("a", "b", text, text.replace("value_7 ", "x ")),
    ],
    ids=["loose edit", "miss", "loose patch", "diff"],
)
def test_a_small_change_runs_no_python_for_each_line_of_a_large_file(job):
    small, large = ("".join(f"\tvalue_{n} = f({n}, 'é')\n" for n in range(size)) for size in (2_000, 20_000))

    lines_run(lambda: job(small))  # the first run also compiles patterns

    assert lines_run(lambda: job(large)) < 2 * lines_run(lambda: job(small))


@pytest.mark.parametrize("old", ["🙂 = 1", "🙂  =  1"], ids=["exact", "loose"])
def test_an_edit_holds_no_list_of_a_files_lines_and_few_copies_of_its_text(old, monkeypatch):
    monkeypatch.setattr("treadle.tools.files.document.BLOCK_CHARS", 1000)
    data = b"1234567\r\n" * 20_000 + "🙂 = 1\r\n".encode()

    tracemalloc.start()
    document = Document(data)
    after = document.replaced(replacements(document.text, old, "x"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert after == b"1234567\r\n" * 20_000 + b"x\r\n"
    assert peak < 12 * len(data)


def test_a_loose_match_in_a_huge_line_asks_for_the_exact_text():
    with pytest.raises(ToolError, match="Copy it exactly"):
        replacements("x" * 4_000_000 + " a  b\n", "a b", "c")


def test_a_diff_that_is_not_compared_to_its_end_says_so_and_invents_no_change(monkeypatch):
    monkeypatch.setattr("treadle.base.diff.MAX_COMPARED_LINES", 50)
    text = "".join(f"{number}\n" for number in range(100))

    assert unified("a", "b", text, f"new\n{text}end\n") == f"--- a\n+++ b\n@@ -1,3 +1,4 @@\n+new\n 0\n 1\n 2\n{CUT}"


@given(lines, lines)
def test_the_gaps_turn_the_old_lines_into_the_new(old, new):
    result = list(old := old * 9)
    for a, b, c, d in reversed(list(gaps(old, new := new * 9))):
        result[a:b] = new[c:d]

    assert result == new


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PATCH_LINES * 3 + HEADERS) | st.text(max_size=6), max_size=10), texts)
def test_any_patch_is_understood_or_refused_and_touches_only_the_paths_that_policy_saw(body, text):
    patch = "\n".join(["*** Begin Patch", "*** Update File: f", *body, "*** End Patch"])
    try:
        sections = parse(patch)
    except ToolError:
        return
    for cut in re.finditer("\n", patch):
        check_beginning(patch[: cut.start()])
    for section in sections:
        assert {section.path, section.move_to or section.path} <= set(named_paths(patch))
        with suppress(ToolError):
            offsets = [offset for found in hunk_replacements(text, section.hunks) for offset in found[:2]]
            assert [0, *offsets, len(text)] == sorted([0, *offsets, len(text)])
