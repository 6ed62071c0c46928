"""Calls as models learnt to make them elsewhere, and results that save them a step."""

import json
import shutil

import pytest

from treadle.testing import call, shell

PATCH = "*** Begin Patch\n*** Add File: a.txt\n+it's $one\n*** End Patch"


@pytest.fixture(params=["ripgrep", "finder"])
def grep(request, project, monkeypatch):
    if request.param == "finder":
        monkeypatch.setattr(
            "shutil.which", lambda name, *a, real=shutil.which, **k: name != "rg" and real(name, *a, **k)
        )
    elif not shutil.which("rg"):
        pytest.skip("needs ripgrep")
    return lambda pattern, **more: project.call(call("grep", pattern=pattern, **more)).output


def test_other_agents_argument_names_work(project):
    project.call(call("write", file_path="f", contents="a\nb\nb\n"))
    project.call(call("edit", filePath="f", old_string="b", new_string="c", replaceAll=True))

    assert project.call(call("read", file_path="f", start_line=2, end_line=2)).output.startswith("2|c\n[Lines 2-2")
    listed = call("shell", command=["bash", "-lc", "echo $((1+1))"], timeout_ms=9000, description="Add")
    assert project.call(listed).output == "2\n"


def test_a_rule_judges_a_path_under_any_name_and_two_paths_are_refused(project):
    project.write("private.txt", "words")
    thread = project.agent(deny=["read(private.txt)"]).thread()

    assert project.call(call("read", file_path="private.txt"), thread=thread).status == "denied"
    assert "file_path" in project.call(call("read", path="a", file_path="private.txt"), thread=thread).output


@pytest.mark.parametrize(
    ("command", "made"),
    [
        (f"apply_patch <<'EOF'\n{PATCH}\nEOF\n", "a.txt"),
        (f"cd 'my src' && apply_patch << PATCH\n{PATCH}\nPATCH", "my src/a.txt"),
        (["apply_patch", PATCH], "a.txt"),
    ],
)
def test_a_patch_sent_through_the_shell_is_applied_as_an_edit(project, command, made):
    assert project.call(call("shell", command=command)).diffs[0].path == made
    assert project.files() == {made: "it's $one\n"}


def test_a_patch_among_other_commands_is_refused_whole(project):
    assert "is a tool" in project.call(shell(f"apply_patch <<'EOF'\n{PATCH}\nEOF\ntouch b")).output
    assert project.files() == {}


def test_a_padded_header_is_judged_and_applied_but_context_stays_context(project):
    project.write("f", "*** Add File: x\nold\n")
    patch = "*** Begin Patch\n  *** Update File: f\n@@\n *** Add File: x\n-old\n+new\n*** End Patch"
    denying = project.agent(deny=["edit(f)"]).thread()

    assert project.call(call("apply_patch", patch=patch), thread=denying).status == "denied"
    project.call(call("apply_patch", patch=patch))
    assert project.files() == {"f": "*** Add File: x\nnew\n"}


def test_grep_shows_each_line_of_context_once_and_can_list_or_count_files(project, grep):
    project.write("a.py", "1\nHit\n3\nhit\n5\n6\n7\nhit\n")
    project.write("b.md", "hit\n")

    around = grep("hit", glob="*.py", **{"-i": True, "-C": 1, "-n": True})
    assert around == "a.py-1-1\na.py:2:Hit\na.py-3-3\na.py:4:hit\na.py-5-5\n--\na.py-7-7\na.py:8:hit"
    assert grep("hit", output_mode="files_with_matches") == "a.py\nb.md"
    assert grep("hit", output_mode="count", glob="!*.md") == "a.py:2"


def test_grep_shows_the_match_in_a_long_line(project, grep):
    project.write("min.js", "é " * 5000 + "needle" + " x" * 5000)
    assert "é needle x" in (found := grep("need.e")) and len(found) < 400


def test_brackets_in_a_path_stand_for_themselves(project, grep):
    for folder in ("[lang]", "l", "[lang]/[post-id]"):
        project.write(f"app/{folder}/page.tsx", "hit")

    assert project.call(call("glob", pattern="app/[lang]/*.tsx")).output == "app/[lang]/page.tsx"
    assert grep("hit", path="**/[post-id]/*") == "app/[lang]/[post-id]/page.tsx:1:hit"


def test_linked_files_are_found_as_soon_as_they_are_made_but_not_past_a_rule(project, grep):
    project.write("real.md", "hit")
    thread = project.agent(deny=["read(real.md)"]).thread()
    assert grep("hit") == "real.md:1:hit"

    assert project.call(shell("ln -s real.md link.md"), call("glob", pattern="*.md")).output == "link.md\nreal.md"
    assert grep("hit") == "link.md:1:hit\nreal.md:1:hit"
    assert project.call(call("grep", pattern="hit"), thread=thread).output == "No matches found."


def test_a_near_miss_spells_out_what_cannot_be_seen(project):
    project.write("shot 1\u202fPM.txt", "total = pri\u200bce\n")

    assert "U+202F NARROW NO-BREAK SPACE" in project.call(call("read", path="shot 1 PM.txt")).output
    miss = project.call(call("edit", path="shot 1\u202fPM.txt", old_text="total = price", new_text="x"))
    assert "U+200B ZERO WIDTH SPACE at column 12" in miss.output


def test_a_redrawn_line_counts_once_and_a_lone_carriage_return_stays(project):
    command = r"for n in $(seq 3000); do printf '\rgot %s' $n; done; printf '\r   \r\na\rb\r\n'"
    assert project.call(shell(command)).output == "[redrawn] got 3000\na\rb\r\n"


def pdf(*pages):
    from io import BytesIO

    from pypdf import PdfWriter
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    def table(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    for text in pages:
        (content := DecodedStreamObject()).set_data(f"BT /F 9 Tf ({text}) Tj ET".encode())
        (page := writer.add_blank_page(200, 200)).replace_contents(content)
        font = table(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
        page[NameObject("/Resources")] = table(Font=table(F=font))
    writer.write(data := BytesIO())
    return data.getvalue()


def test_a_pdf_is_read_by_pages(project):
    project.write("a.pdf", pdf("one", "two", "three"))
    assert project.call(call("read", path="a.pdf", pages="2")).output == "[Page 2 of 3]\ntwo\n[For more, use offset=3.]"


def test_a_page_of_endless_drawing_is_named_and_not_parsed(project):
    project.write("a.pdf", pdf("one", "two) Tj " + " " * (8 << 20) + "(", "three"))

    shown = project.call(call("read", path="a.pdf")).output

    assert "one\n[Page 2 of 3]\n[It has over 8 MB of drawings" in shown and shown.endswith("use offset=3.]")


def test_a_damaged_pdf_is_an_error_and_no_log_reaches_the_user(project, server):
    project.write("a.pdf", pdf("one")[:200])
    server.replies(call("read", path="a.pdf"), "done")

    done = project.treadle("exec", "go")

    assert "damaged" in server.results[0] and "EOF marker not found" not in done.stderr


def test_a_notebook_is_read_and_edited_by_its_cells(project):
    plot = {"output_type": "display_data", "data": {"image/png": "A" * 9000, "text/plain": ["<Figure>"]}}
    cell = {"cell_type": "code", "outputs": [plot], "source": ['x = "é"\n', "plot(x)"]}
    notebook = {"cells": [{"cell_type": "markdown", "source": "# Title"}, cell], "nbformat": 4}
    project.write("a.ipynb", json.dumps(notebook, indent=1, ensure_ascii=False) + "\n")

    shown = project.call(call("read", path="a.ipynb")).output
    project.call(call("edit", path="a.ipynb", old_text='x = "é"\nplot(x)', new_text='y = "é"\n\nplot(y)'))

    assert '5|x = "é"\n6|plot(x)\n7|[Output]\n8|<Figure>\n9|[image/png left out]' in shown
    cell["source"] = ['y = "é"\n', "\n", "plot(y)"]
    assert project.read("a.ipynb") == json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"
