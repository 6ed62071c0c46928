"""Files that are not UTF-8. Until their encoding is given, only ASCII can be edited, and nothing else changes."""

import pytest

from treadle.testing import call
from treadle.tools.files.files import Files

WORDS = [
    ("cp1251", "привет"),
    ("cp1251", "да"),
    ("koi8-r", "привет"),
    ("shift_jis", "ソート"),  # the second byte of the first character is a backslash
    ("shift_jis", "日本語"),
    ("gbk", "目录测试"),  # the first four bytes happen to be valid UTF-8
    ("big5", "你好"),
    ("euc-kr", "안녕"),
]


@pytest.fixture(params=WORDS, ids=" ".join)
def legacy(request, project):
    """The file's text, and a check of what its bytes now say."""
    encoding, word = request.param
    file = project.write("f", (text := f"# {word}\nx = 1\n").encode(encoding))
    return text, lambda: file.read_bytes().decode(encoding)


def edit(old, new, **more):
    return call("edit", path="f", old_text=old, new_text=new, **more)


def shown(project):
    return "".join(f"{line[2:]}\n" for line in project.call(call("read", path="f")).output.split("\n")[:-1])


def test_an_ascii_edit_keeps_the_other_text_even_if_it_quotes_it(project, legacy):
    text, saved = legacy
    seen = shown(project)

    project.call(edit(seen, seen.replace("x = 1", "x = 2").replace("# ", "## ")))

    assert saved() == "#" + text.replace("x = 1", "x = 2")


@pytest.mark.parametrize("added", ["é", "я"])
def test_other_characters_are_refused_by_every_tool_with_the_cause(project, legacy, added):
    text, saved = legacy
    patch = f"*** Begin Patch\n*** Update File: f\n x = 1\n+{added}\n*** End Patch"

    for change in (edit("1", added), call("apply_patch", patch=patch), call("write", path="f", content=added)):
        assert "not valid UTF-8" in project.call(change).output
        assert saved() == text


@pytest.mark.parametrize(
    ("encoding", "text", "change"),
    [
        ("shift_jis", "ソ = a\\b", edit("\\", "/", replace_all=True)),
        ("big5", "你好 = A", edit("A", "B", replace_all=True)),
        ("euc-kr", "가각 = 1", edit("\ufffd = 1", " = 2")),
        ("cp1251", "дом кошка", edit("\ufffd" * 3 + " " + "\ufffd" * 5, "\ufffd" * 5 + " " + "\ufffd" * 3)),
    ],
)
def test_an_edit_that_would_cut_through_a_character_or_a_word_is_refused(project, encoding, text, change):
    file = project.write("f", text.encode(encoding))

    assert "not valid UTF-8" in project.call(change).output
    assert file.read_bytes() == text.encode(encoding)


def test_an_editors_buffer_never_converts_the_file(project, legacy):
    text, saved = legacy
    thread = project.agent(on_approval=lambda _: True).thread()
    thread.feature(Files).attach_editor(lambda _: text)

    assert project.call(edit("x = 1", "x = 2"), thread=thread).status == "success"
    assert "save" in project.call(edit("x = ", "y = "), thread=thread).output
    assert saved() == text.replace("x = 1", "x = 2")


def test_no_encoding_is_guessed_and_one_that_is_given_holds_for_later_calls(project):
    file = project.write("f", "Dvořák\nx = 1\n".encode("cp1250"))
    assert "not UTF-8" in project.call(call("read", path="f")).output
    assert "`encoding`" in project.call(edit("1", "crème")).output

    assert project.call(call("read", path="f", encoding="cp1250")).output == "1|Dvořák\n2|x = 1"
    assert "has no `è`" in project.call(edit("1", "crème")).output
    project.call(edit("Dvořák", "Janáček"))
    assert file.read_bytes().decode("cp1250") == "Janáček\nx = 1\n"

    project.write("f", "Janáček\n")
    project.call(edit("Janáček", "crème"))
    assert project.read("f") == "crème\n"


@pytest.mark.parametrize("encoding", ["ascii", "utf-16", "rot13", "no such", "\0"])
def test_an_encoding_that_would_not_keep_the_bytes_changes_nothing(project, encoding):
    file = project.write("f", data := "é = 10".encode("latin-1"))

    assert "encoding" in project.call(edit("1", "2", encoding=encoding)).output
    assert file.read_bytes() == data


def test_a_new_file_is_written_in_the_encoding_that_is_given(project):
    project.call(call("write", path="f", content="日本語", encoding="shift_jis"))
    assert (project.root / "f").read_bytes() == "日本語".encode("shift_jis")


def test_a_rewritten_file_keeps_its_encoding(project):
    file = project.write("f", b"caf\xe9\n")
    project.call(call("read", path="f", encoding="latin-1"), call("write", path="f", content="thé\n"))
    assert file.read_bytes() == b"th\xe9\n"
