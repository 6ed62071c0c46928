import json
import os
import stat

import pytest

from treadle.kernel.provider import ArgumentsDelta
from treadle.runtime.toolbox import Toolbox
from treadle.testing import call
from treadle.tools.files.files import Files


def edit(old, new, path="f", **more):
    return call("edit", path=path, old_text=old, new_text=new, **more)


def write(content, path="f"):
    return call("write", path=path, content=content)


READ = call("read", path="f")
EDITS = {
    "CRLF": (b"a\r\nb\r\nc\r\n", "a\nb", "a\nX\nY", b"a\r\nX\r\nY\r\nc\r\n"),
    "CRLF sent for LF": (b"a\nb\n", "a\r\nb", "a\r\nX", b"a\nX\n"),
    "mixed endings": (b"a\r\nb\nc\r\nd\n", "a\nb\nc\n", "a\nB\nc\nnew\n", b"a\r\nB\nc\r\nnew\r\nd\n"),
    "bare returns": (b"a\rb\r", "a\nb", "a\nX\nY", b"a\rX\rY\r"),
    "last newline": (b"a\nb\n", "b", "c", b"a\nc\n"),
    "no last newline": (b"a\nb", "b", "c", b"a\nc"),
    "no last newline, though one was sent": (b"a\nb", "b\n", "c\n", b"a\nc"),
    "byte order mark": (b"\xef\xbb\xbfa\n", "a", "b", b"\xef\xbb\xbfb\n"),
    "UTF-16": ("a\r\né\r\n".encode("utf-16"), "é", "ü\nb", "a\r\nü\r\nb\r\n".encode("utf-16")),
    "Latin-1 elsewhere": (b"caf\xe9\nx = 1\n", "x = 1", "x = 2", b"caf\xe9\nx = 2\n"),
    "Latin-1 in the line": (b"caf\xe9 = 1\n", "caf\ufffd = 1", "caf\ufffd = 2", b"caf\xe9 = 2\n"),
    "Cyrillic in the line": (
        "дома = 1".encode("cp1251"),
        "\ufffd" * 4 + " = 1",
        "\ufffd" * 4 + " = 2",
        "дома = 2".encode("cp1251"),
    ),
    "form feed": (b"a\x0cb\nc \n", "c\n", "d\n", b"a\x0cb\nd\n"),
    "spaces for tabs": (b"all:\n\tcc a\n", "all:\n    cc a", "all:\n    cc b\n    ls", b"all:\n\tcc b\n\tls\n"),
    "deeper tabs": (b"\tif a\n\tb\n", "  if a\n  b", "  if a\n    b", b"\tif a\n\t\tb\n"),
    "tabs for spaces": (b"if a:\n    b\n", "if a:\n\tb", "if a:\n\tif c:\n\t\tb", b"if a:\n    if c:\n        b\n"),
    "dedented": (b"    if a:\n        b\n", "if a:\n    b", "if c:\n    d", b"    if c:\n        d\n"),
    "trailing spaces": (b"a  \nb\t\n", "a\nb", "a\nc", b"a  \nc\n"),
    "straight quotes stay": ("“a” 'b'\n".encode(), "'b'", 'r"[\'\\"]"', '“a” r"[\'\\"]"\n'.encode()),
    "a swapped quote": ("“a” it's\n".encode(), "it's", "it’s", "“a” it’s\n".encode()),
    "curly context": ("# “a”\nx\n".encode(), '# "a"\nx', '# "a"\n"y"', '# “a”\n"y"\n'.encode()),
    "parts of lines, spaced loosely": (
        b"n = a  \n  b  = 1; c \n",
        "a\n  b = 1",
        "a\n  b = 2",
        b"n = a  \n  b = 2; c \n",
    ),
    "exact beats loose": (b"x  = 1\nx = 1\n", "x = 1", "x = 2", b"x  = 1\nx = 2\n"),
    "loose deletion": (b"a\n\tb\nc\n", "  b\n", "", b"a\nc\n"),
}
REFUSALS = {
    "twice": (b"a\nb\na\n", "a", "c", "lines 1, 3"),
    "overlapping": (b"x\nx\nx\n", "x\nx", "y", "lines 1, 2"),
    "twice, loosely": (b"a:\n\tcc\nb:\n\tcc\n", "    cc", "    ld", "lines 2, 4"),
    "a miss": (b"one\ntotal = price * count\n", "total = price * amount", "x", "line 2:\ntotal = price * count"),
    "spaces among tabs": (b"all:\n\tcc a\n", "cc a", "cc a\n    ls", "(indented with tabs):\n\tcc a"),
    "half a tab": (b"all:\n\tcc a\n", "    cc a", "      cc b", "\tcc a"),
    "uneven indentation": (b"  if a:\n    b \n", "if a:\n    b\n", "if a:\n    if c:\n        b\n", "  if a:"),
    "line numbers": (b"a\n", "1|a", "1|b", "line numbers"),
    "twice, spaced loosely": (b"f(a,  b)\ng(a,  b)\n", "a, b", "b, a", "lines 1, 2"),
    "no change": (b"a\n", "a", "a", "the same"),
    "no old text": (b"a\n", "", "b", "old_text is empty"),
    "two encodings": (b"caf\xe9 \xc3\xa9\nx\n", "x", "é", "not valid UTF-8"),
    "no encoding given": (b"caf\xe9\nx\n", "x", "ł", "Give `encoding`"),
    "binary": (b"\0a", "a", "b", "not a text file"),
}


@pytest.mark.parametrize(("before", "old", "new", "after"), EDITS.values(), ids=EDITS)
def test_an_edit_keeps_every_byte_that_it_does_not_mean_to_change(project, before, old, new, after):
    file = project.write("f", before)

    result = project.call(edit(old, new))

    assert (file.read_bytes(), result.status) == (after, "success"), result.output


@pytest.mark.parametrize(("before", "old", "new", "advice"), REFUSALS.values(), ids=REFUSALS)
def test_a_doubtful_edit_is_refused_with_what_to_do_next(project, before, old, new, advice):
    file = project.write("f", before)

    result = project.call(edit(old, new))

    assert (file.read_bytes(), result.status) == (before, "error")
    assert advice in result.output


def test_replace_all_changes_each_match_and_returns_a_diff(project):
    project.write("f", "a\r\nb\na")

    result = project.call(edit("a", "c", replace_all=True))

    assert project.read("f") == "c\r\nb\nc"
    assert result.diffs[0].unified.startswith("--- a/f\n+++ b/f\n@@ -1,3 +1,3 @@\n-a\n+c\n b\n-a\n\\ No newline")


@pytest.mark.parametrize("mode", [0o755, 0o600])
def test_mode_and_identity_survive_and_no_temporary_file_remains(project, mode):
    file = project.write("f", "a\n")
    file.chmod(mode)
    os.link(file, project.root / "hard")
    (project.root / "soft").symlink_to("f")
    inode = file.stat().st_ino

    for change, text in [(edit("a", "b", "soft"), "b\n"), (write("c\n"), "c\n")]:
        project.call(change)

        assert project.files() == {"f": text, "hard": text, "soft": text}
        assert (stat.S_IMODE(file.stat().st_mode), file.stat().st_ino) == (mode, inode)
    assert (project.root / "soft").is_symlink()
    assert not list(project.home.rglob("*.rescue"))


def test_a_write_makes_folders_and_keeps_the_mark_and_endings_of_an_old_file(project):
    project.write("f", "\ufeffa\r\n")

    project.call(write("b\nc\n"), write("x", "new/deep/g"))

    assert project.files() == {"f": "\ufeffb\r\nc\r\n", "new/deep/g": "x"}


def test_a_write_does_not_erase_what_the_user_added_after_the_read(project):
    project.write("f", "a\n")
    project.call(READ)
    project.write("f", "a\nmine\n")

    assert "Read it again" in project.call(write("b\n")).output
    assert "other changes" in project.call(edit("a", "b")).output
    assert project.call(write("c\n")).status == "error"
    assert project.read("f") == "b\nmine\n"
    assert project.call(READ, write("c\nmine\n"), write("d\nmine\n")).status == "success"


@pytest.mark.parametrize("first", [[READ], []], ids=["read", "never read"])
def test_a_write_does_not_erase_what_the_user_added_while_approval_was_pending(project, first):
    def append_and_approve(request):
        assert "+b" in request.diffs[0].unified
        return bool(project.write("f", "a\nmine\n"))

    project.write("f", "a\n")
    thread = project.agent(ask=["write"], on_approval=append_and_approve).thread()

    result = project.call(*first, write("b\n"), thread=thread)

    assert (result.status, project.read("f")) == ("error", "a\nmine\n")


def test_read_stamps_survive_a_resume(project):
    project.write("f", "a\n")
    project.call(READ)
    project.thread.close()
    project.write("f", "mine\n")

    result = project.call(write("b\n"), thread=project.agent().resume())

    assert (result.status, project.read("f")) == ("error", "mine\n")


def test_unsaved_text_is_read_and_is_not_overwritten_unasked(project):
    project.write("f", "saved\r\n")
    project.write("g", "same\r\n")
    project.thread.feature(Files).attach_editor(lambda path: {"f": "typed\n", "g": "same\n"}[path.name])

    assert project.call(READ).output.startswith("1|typed\n")
    assert project.call(write("x\n")).status == "denied"
    assert project.call(write("x\n", "g")).status == "success"
    assert project.read("f") == "saved\r\n"


def test_an_approved_edit_keeps_what_was_typed_in_the_editor(project):
    project.write("f", "a\r\n")
    thread = project.agent(on_approval=lambda request: "unsaved changes in f" in request.reason).thread()
    thread.feature(Files).attach_editor(lambda path: "a\ntyped\nmore\n")

    project.call(edit("typed", "edited"), thread=thread)

    assert project.read("f") == "a\r\nedited\r\nmore\r\n"


def streamed(whole, sent):
    for at in range(0, len(whole.arguments), 5):
        sent.append(piece := whole.arguments[at : at + 5])
        yield ArgumentsDelta("c1", whole.name, piece)
    yield whole


@pytest.mark.parametrize(
    "doomed",
    [
        edit("absent", "x" * 500),
        write("x" * 500),
        call("apply_patch", patch="*** Begin Patch\n*** Add File: a\nbad\n*** Add File: b\n+" + "x" * 500),
    ],
    ids=lambda doomed: doomed.name,
)
def test_a_streaming_call_that_is_sure_to_fail_ends_early(project, model, doomed):
    project.write("f", "a\n")
    project.call(READ)
    project.write("f", "mine\n")
    model.replies(streamed(doomed, sent := []), "done")

    project.thread.run("go")

    assert model.results[-1].status == "error"
    assert len("".join(sent)) < 200


def test_a_streaming_edit_that_may_yet_succeed_is_previewed_and_runs(project, model):
    project.write("f", "a\na\n")
    project.call(READ)
    model.replies(streamed(edit("a", "b" * 50, replace_all=True), []), "done")

    events = list(project.thread.stream("go"))

    assert any(0 < len(e.arguments.get("new_text", "")) < 50 for e in events if e.type == "tool_drafted")
    assert project.read("f") == ("b" * 50 + "\n") * 2


def test_the_schemas_stay_small(project):
    def size(*names):
        specs = (project.thread.feature(Toolbox).find(name).spec for name in names)
        return sum(len(json.dumps([spec.name, spec.description, spec.schema])) for spec in specs)

    assert size("read", "write", "edit") < 1200
    assert size("grep", "glob") < 800


def test_the_model_hears_that_a_file_which_it_replaced_was_unread(project):
    project.write("f", "cafe\n")

    assert "5 bytes that you had not read" in project.call(write("thé\n")).output
