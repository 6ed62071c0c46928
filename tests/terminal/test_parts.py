"""The parts that need no terminal."""

import re

import pytest
from hypothesis import given, strategies as st
from wcwidth import strip_sequences, width

from treadle.frontends.terminal.input.composer import Completion, Composer
from treadle.frontends.terminal.input.dialogs import fuzzy
from treadle.frontends.terminal.input.editor import Editor
from treadle.frontends.terminal.input.pager import Pager
from treadle.frontends.terminal.layout import ONE_CELL, bold, fold, green, magenta, wrapped
from treadle.frontends.terminal.outbox import images_in
from treadle.frontends.terminal.render.markdown import MarkdownStream
from treadle.frontends.terminal.screen import Key, Keyboard

from support.terminal import DOWN, ESC, LEFT, UP, ctrl, pasted

DOCUMENT = '''# Title
Some **bold**, `code`, snake_case_name, __init__.py, 2 * 3 * 4 and a [link](https://example.com).

1. item
   ```python
   def f():
       """one
       import two"""
   ```
| Name | Size |
|---|--:|
| 한글 | 12 |
> quoted'''


def rendered(*pieces, columns=40):
    stream = MarkdownStream()
    return [*(line for piece in pieces for line in stream.feed(piece, columns)), *stream.finish(columns)]


def pieces(whole, cuts):
    ends = sorted(cuts)
    return [whole[start:end] for start, end in zip([0, *ends], [*ends, len(whole)], strict=True)]


def test_markdown_has_no_margins():
    assert [strip_sequences(line).rstrip() for line in rendered(DOCUMENT)] == [
        "Title",
        "Some bold, code, snake_case_name,",
        "__init__.py, 2 * 3 * 4 and a link",
        "(https://example.com).",
        "",
        "1. item",
        "```python",
        "def f():",
        '    """one',
        '    import two"""',
        "```",
        "Name   Size",
        "───────────",
        "한글     12",
        "│ quoted",
    ]


@pytest.mark.parametrize(
    ("line", "rows"),
    [
        ("1. one two three four five", ["1. one two three", "   four five"]),
        ("> one two three four five", ["│ one two three four", "│ five"]),
        ("# one two three four five", ["one two three four", "five"]),
        ("then you run `git add -A`.", ["then you run", "git add -A."]),
        ("see https://example.com/a/long/path now", ["see", "https://example.com/a/long/path", "now"]),
        ("한글 문장은 단어들 사이에서 나뉜다", ["한글 문장은 단어들", "사이에서 나뉜다"]),
        ("ok **这是一个**很长的句子。没有空格", ["ok 这是一个很长的句", "子。没有空格"]),
        ("这是一个很长的句子啊。好", ["这是一个很长的句子", "啊。好"]),
        ("    indented = code * 2 * stays + whole", ["    indented = code * 2 * stays + whole"]),
        ("- a\n    one two three four five", ["- a", "    one two three", "    four five"]),
    ],
)
def test_prose_breaks_between_words(line, rows):
    assert [strip_sequences(row) for row in rendered(line, columns=20)] == rows


@given(
    st.lists(st.sampled_from(["a", "word", "**bold one**", "`x y`", "漢字。", "한글", "é", "👩‍💻"])), st.integers(8, 30)
)
def test_prose_fits_the_window_and_loses_nothing(words, columns):
    rows = rendered(" ".join(words), columns=columns)

    assert all(width(row) <= columns for row in rows)
    assert strip_sequences("".join(rows)).replace(" ", "") == "".join(c for c in "".join(words) if c not in "*` ")


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("- ```\n  x = a*b*c\n  y\n  z\n  ```\nthen *prose*", ["- ```", "x = a*b*c", "y", "z", "```", "then prose"]),
        ("> ```\n> x = a*b*c\n> ```\n\n*after*", ["```", "x = a*b*c", "```", "", "after"]),
        ("one **two\nthree** four", ["one two", "three four"]),
        ("intro\na | b\n--|--\n1 | 2\n\nend", ["intro", "a   b", "─────", "1   2", "", "end"]),
        ("Title\n=====\ntext", ["Title", "text"]),
        ("a &lt; b &amp; `&lt;` &#27;", ["a < b & &lt; \ufffd"]),
        ("- [ ] one\n  * [x] two", ["- ☐ one", "  - ☑ two"]),
        ("> one\n>\n> - two", ["│ one", "│", "│ - two"]),
    ],
)
def test_markdown_has_the_structure_that_commonmark_gives_it(text, rows):
    assert [strip_sequences(row).rstrip() for row in rendered(text)] == rows


@pytest.mark.parametrize("opening", ["", "```\n", "- ```\n"])
def test_a_long_block_is_not_held_until_it_ends(opening):
    lines = [f"line {number}" for number in range(500)]
    rows = MarkdownStream().feed(opening + "".join(f"  {line}\n" for line in lines), 40)

    assert [strip_sequences(row).strip() for row in rows if "line" in row][:490] == lines[:490]


def test_an_address_in_a_notice_copies_whole():
    address = "https://example.com/sign-in?state=abc/def"

    assert wrapped(f"Sign in at {address}", 20) == ["Sign in at", address]


def test_the_signs_that_are_measured_without_tables_take_one_cell():
    assert set(map(width, ONE_CELL)) == {1}


def test_an_empty_cell_keeps_its_column():
    *_, row = rendered("|a|b|\n|-|-|\n||x|")

    assert strip_sequences(row).index("x") > 0


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("shot (1).png", r"shot\ \(1\).png"),
        ("at 9.41\u202fAM.png", "at\\ 9.41\u202fAM.png"),  # as macOS names a screenshot
        ("shot (1).png", "'shot (1).png'"),
    ],
)
def test_a_dropped_image_is_found_however_the_terminal_quotes_it(tmp_path, name, dropped):
    (tmp_path / name).touch()

    assert images_in(f"see {dropped} please", tmp_path) == [tmp_path / name]


def test_code_is_highlighted_across_lines():
    text = "\n".join(rendered(DOCUMENT))

    assert bold("bold") in text and magenta("def") in text
    assert green("    import two") in text or green('    import two"""') in text


@given(st.sets(st.integers(0, len(DOCUMENT)), max_size=30))
def test_markdown_reads_the_same_however_the_stream_is_cut(cuts):
    assert rendered(*pieces(DOCUMENT, cuts)) == rendered(DOCUMENT)


@given(
    st.sampled_from(["python", "sh", "c", "json", "console", "diff", "nonesuch"]),
    st.text("ab\"'#/*$ \t\n", max_size=40),
)
def test_highlighting_never_changes_the_code(language, code):
    assert list(map(strip_sequences, rendered(f"```{language}\n{code}\n```")[1:-1])) == code.split("\n")


@given(st.lists(st.text("ab 한é", max_size=30), max_size=4), st.integers(2, 20))
def test_folded_rows_fit_and_lose_nothing(parts, columns):
    rows = fold("".join(bold(part) if index % 2 else part for index, part in enumerate(parts)), columns)

    assert all(width(row) <= columns for row in rows)
    assert strip_sequences("".join(rows)) == "".join(parts)


@given(st.sets(st.integers(0, 70), max_size=12))
def test_keys_read_the_same_however_the_bytes_are_cut(cuts):
    data = f"한{LEFT}\x1b]11;rgb:0/0/0\x1b\\\x1bb\x1b[99~{pasted('漢' + chr(13) + '字')}\x1b[13;2u\r".encode()
    keyboard = Keyboard()

    keys = [key for piece in pieces(data, cuts) for key in keyboard.feed(piece) if key.name != "background"]

    assert keys == [Key("text", "한"), Key("left"), Key("m-b"), Key("paste", "漢\n字"), Key("newline"), Key("enter")]


@pytest.mark.parametrize(
    ("sent", "names"),
    [
        ("\x1b[H\x1bOH\x1b[1~\x1b[7~", ["home"] * 4),
        ("\x1b[1;5D\x1bOd\x1b[1;3D\x1b\x1b[D", ["c-left", "c-left", "m-left", "m-left"]),
        ("\x1b[Z\x1b\t", ["s-tab"] * 2),
        ("\x1b\x1b", ["escape"] * 2),
        ("\x1b\x1b[I\x1b" + pasted("a"), ["escape", "focus", "escape", "paste"]),
        ("\x1b\x1b[A\x1b\x1bOB\x1b\x1b[H\x1b\x1b[3~", []),  # with Alt, which must not cancel a turn as Esc would
        ("\x1bOP\x1b[[A\x1b[3$\x1b[97:65;2u\x1b[>0;276;0c", []),
    ],
)
def test_keys_are_named_alike_in_every_terminal_and_unknown_ones_type_nothing(sent, names):
    keyboard = Keyboard()

    keys = [key for byte in sent.encode() for key in keyboard.feed(bytes([byte]))] + keyboard.flush()

    assert [key.name for key in keys] == names


def test_a_pause_within_the_end_of_a_paste_loses_nothing():
    keyboard = Keyboard()

    keys = keyboard.feed(b"\x1b[200~\x1b[31mred\r\x1b[20") + keyboard.flush() + keyboard.feed(b"1~")

    assert keys == [Key("paste", "red\n")]


@pytest.mark.parametrize(
    ("first", "rest", "key"),
    [
        (b"\x1b[2", b"00~a\rb\x1b[201~", Key("paste", "a\nb")),
        (b"\x1b]11;rgb:00", b"/00/00\a", Key("background", "rgb:00/00/00")),
    ],
)
def test_a_pause_within_what_can_be_no_key_types_nothing(first, rest, key):
    keyboard = Keyboard()

    assert keyboard.feed(first) + keyboard.flush() + keyboard.feed(rest) == [key]


@pytest.mark.parametrize(
    ("typed", "result"),
    [
        (f"one two.three{ESC}b{ESC}b", "one |two.three"),
        (f"one two.three{ctrl('a')}{ESC}f{ESC}d", "one|.three"),
        (f"one two.three {ctrl('w')}", "one |"),
        (f"one two{ctrl('w')}{ctrl('k')}{ctrl('a')}{ctrl('y')}", "two|one "),
        (f"one two three{ctrl('w')}{ctrl('w')}{ctrl('y')}", "one two three|"),
        (f"one two three{ctrl('a')}{ESC}d{ESC}d{ctrl('e')}{ctrl('y')}", " threeone two|"),
        (f"one{ctrl('w')}two{ctrl('w')}{ctrl('y')}", "two|"),
        (f"cafe\u0301 noir{ctrl('a')}{ESC}f", "cafe\u0301| noir"),
        (f"नमस्ते दुनिया{ESC}b", "नमस्ते |दुनिया"),
        (f"one\ntwo{ctrl('u')}{ctrl('u')}", "one|"),
        (f"one\ntwo{UP}{ctrl('k')}", "one|two"),
        (f"one two{ctrl('_')}", "one |"),
        (f"one{ctrl('u')}{LEFT}{ctrl('d')}{ctrl('_')}", "one|"),
        (f"one two three four{UP}", "one two| three four"),
        (f"one two three{ctrl('a')}{ctrl('f')}{DOWN}", "one two t|hree"),
        (pasted("한글한글\n\tb") + LEFT + UP, "한글|한글\n\tb"),
        (pasted("\tb\nabcde") + UP, "\tb|\nabcde"),
    ],
)
def test_the_message_is_edited_as_in_readline_and_arrows_follow_the_rows_shown(typed, result):
    composer, keyboard = Composer(Completion(None)), Keyboard()

    for key in [key for byte in typed.encode() for key in keyboard.feed(bytes([byte]))]:
        composer.panel(13, 5, "")
        composer.press(key)
    composer.press(Key("text", "|"))

    assert composer.text == result


def test_backspace_removes_a_whole_character_however_many_code_points_it_has():
    editor = Editor()
    editor.insert("a👩‍💻e\u0301")

    editor.press(Key("backspace"))
    editor.press(Key("backspace"))

    assert editor.text == "a"


@given(st.text("ab 한\n", max_size=60), st.integers(8, 30))
def test_wrapped_rows_fit_and_lose_no_word(text, columns):
    rows = wrapped(text, columns, "  ", cut_words=True)

    assert all(width(row) <= columns for row in rows)
    assert "".join("".join(rows).split()) == "".join(text.split())


def test_a_files_own_name_outranks_its_folders():
    paths = ["main/x.py", "my/animation.py", "src/main.py", "other.py"]

    assert fuzzy("main", paths, str) == ["src/main.py", "main/x.py", "my/animation.py"]


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=6),
    st.lists(st.sampled_from(["up", "down", "pageup", "pagedown", "left", "right", "home", "end", "find", "resize"])),
)
def test_a_pager_fills_the_window_and_acts_only_on_a_section_in_sight(sizes, keys):
    answers, columns = [], 70
    sections = [lambda _, at=at, size=size: [f"<{at}> {'word ' * 9}"] * size for at, size in enumerate(sizes)]
    pager = Pager("Title", sections, {"u": "undo"}, answers.append, len(sizes) - 1, "")

    for name in ["up", *keys]:
        columns = 100 - columns if name == "resize" else columns
        for key in (Key("text", "/<0>"), Key("enter")) if name == "find" else (Key(name),):
            pager.press(key)
        rows = [strip_sequences(row) for row in pager.page(columns, 20).rows]
        assert len(rows) == 20 and all(width(row) <= columns for row in rows)
    pager.press(Key("text", "u"))

    marked = "".join(row for row in rows if row.startswith("▌"))
    assert marked and set(re.findall(r"<(\d)>", marked)) <= {str(answers[0][1])}
