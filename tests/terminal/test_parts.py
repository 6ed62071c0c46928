"""The parts that need no terminal."""

from hypothesis import given, strategies as st
from wcwidth import strip_sequences, width

from treadle.frontends.terminal.device.keys import Key, Keyboard
from treadle.frontends.terminal.device.layout import fold, wrapped
from treadle.frontends.terminal.device.style import bold, green, magenta
from treadle.frontends.terminal.reading.markdown import MarkdownStream
from treadle.frontends.terminal.writing.editor import Editor
from treadle.frontends.terminal.writing.menu import fuzzy

from support.terminal import LEFT, pasted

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


def rendered(*pieces):
    stream = MarkdownStream()
    return [*(line for piece in pieces for line in stream.feed(piece, 40)), *stream.finish(40)]


def pieces(whole, cuts):
    ends = sorted(cuts)
    return [whole[start:end] for start, end in zip([0, *ends], [*ends, len(whole)], strict=True)]


def test_markdown_has_no_margins_or_hard_wraps():
    assert [strip_sequences(line).rstrip() for line in rendered(DOCUMENT)] == [
        "Title",
        "Some bold, code, snake_case_name, __init__.py, 2 * 3 * 4 and a link (https://example.com).",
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
