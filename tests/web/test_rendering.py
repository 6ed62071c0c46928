import re
from html import unescape

from hypothesis import given, settings, strategies as st

from treadle.base.diff import unified
from treadle.base.display import plain_text
from treadle.events import Diff
from treadle.frontends.web.rendering import diff_lines

PIECES = ["\n", "\n", "\r\n", "\ufeff", "\f", "\u2028", "\t", '"""', "<b>", "&lt;", "@@ -1", "--- ", "$ ", "x = 1"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)


@settings(max_examples=150)
@given(st.sampled_from(["a.py", "a.html", "a.md", "a.robot", "a.sh-session", "a.unknown"]), TEXTS, TEXTS)
def test_each_line_of_a_highlighted_diff_is_the_files_own_under_its_number(name, before, after):
    for line in diff_lines(Diff(name, unified(name, name, before, after))):
        if line.number:
            own = plain_text(before if line.kind == "removed" else after).split("\n")[line.number - 1]
            assert unescape(re.sub(r'<span class="[\w -]+">|</span>', "", line.html)) == own
            assert "<b>" not in line.html
