"""The tools that read, search and change files."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Annotated, Literal

from msgspec.structs import replace

from treadle.base.config.settings import SMALL_WINDOW
from treadle.kernel.cancel import CancelToken
from treadle.kernel.messages import Image, ToolResult
from treadle.kernel.provider import Request
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.function import tool
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Effects, Proceed, Tool
from treadle.tools import aliases
from treadle.tools.files.changes import Changes, Planner, apply_changes, checked, precheck, propose
from treadle.tools.files.files import Files
from treadle.tools.files.matching import require_match
from treadle.tools.files.paging import view
from treadle.tools.files.patch import check_beginning, named_paths
from treadle.tools.files.search import Search

LONG_TEXT = 1500
Encoding = Annotated[str | None, "Only for a file that is not UTF-8"]
OutputMode = Literal["content", "files_with_matches", "count"]
Copied = Annotated[str, "Copied from the file, without line numbers; must match once"]
_propose_write, _propose_edit = partial(propose, Changes.write), partial(propose, Changes.edit)
_propose_patch = partial(propose, Changes.patch)

PATCH_GRAMMAR = r"""start: "*** Begin Patch\n" (add | delete | update)+ "*** End Patch" "\n"?
add: "*** Add File: " REST ("+" REST)*
delete: "*** Delete File: " REST
update: "*** Update File: " REST ("*** Move to: " REST)? (("@@" | "+" | "-" | " ") REST)* "*** End of File\n"?
REST: /[^\n]*\n/
"""


def _preview_write(call: Call) -> None:
    """Refuse a stale file before all of it is paid for. Once the content has begun, the path is whole."""
    if list(call.arguments) == ["path", "content"] and isinstance(path := call.arguments["path"], str):
        precheck(call, path, lambda changes: changes.write(path, ""))


def _preview_edit(call: Call) -> None:
    """Refuse a miss once the new text has begun. Too many matches are no fault yet, since `replace_all` may follow.

    So may `encoding`, on which any text but ASCII depends.
    """
    path, old = call.arguments.get("path"), call.arguments.get("old_text")
    if list(call.arguments)[-1] == "new_text" and isinstance(path, str) and isinstance(old, str) and old.isascii():
        precheck(call, path, lambda changes: changes.replace(path, lambda text: require_match(text, old)))


def _patch_effects(call: Call) -> Effects:
    return Effects(tuple(named_paths(patch)) if isinstance(patch := call.arguments.get("patch"), str) else ())


def _preview_patch(call: Call) -> None:
    if isinstance(patch := call.arguments.get("patch"), str):
        check_beginning(patch)


def _hard_to_write_again(text: str) -> bool:
    """Whether a small model would change the text. It drops a docstring sooner than escape its quotes for JSON."""
    return len(text) >= LONG_TEXT or '"""' in text


class FileTools(Feature):
    def __init__(self, thread: ThreadContext, files: Files) -> None:
        super().__init__(thread)
        self._files = files
        self._links: dict[str, list[str]] = {}

    @tool(kind="read", reach="paths", read_only=True, safe=True, advanced=("limit", "encoding"), adapt=aliases.for_read)
    def read(
        self,
        call: Call,
        path: str,
        offset: Annotated[int | None, "First line"] = None,
        limit: Annotated[int | None, "Number of lines"] = None,
        encoding: Encoding = None,
    ) -> str | Image:
        """Read a text file, an image, a PDF or a notebook, or list a folder."""
        shown = view(call, self._files, path, offset, limit, encoding)
        # Some chat templates pass a result off as the user's words, and a small model then takes a file for a request.
        labelled = self.thread.profile.brief and isinstance(shown, str)
        return f"Contents of {path}:\n```\n{shown}\n```" if labelled else shown

    @tool(
        kind="edit",
        reach="paths",
        propose=_propose_write,
        preview=_preview_write,
        advanced=("encoding",),
        adapt=aliases.for_write,
    )
    def write(self, call: Call, path: str, content: str, encoding: Encoding = None) -> ToolResult:
        """Create a file and its folders, or replace all of a file."""
        return self._apply(call, lambda changes: changes.write(path, content, encoding), path, whole=True)

    @tool(
        kind="edit",
        reach="paths",
        propose=_propose_edit,
        preview=_preview_edit,
        advanced=("replace_all", "encoding"),
        adapt=aliases.for_edit,
    )
    def edit(
        self,
        call: Call,
        path: str,
        old_text: Copied,
        new_text: str,
        replace_all: bool = False,
        encoding: Encoding = None,
    ) -> ToolResult:
        """Replace old_text with new_text in a file."""
        given = path, old_text, new_text, replace_all, encoding
        return self._apply(call, lambda changes: changes.edit(*given), path, whole=False)

    @tool(
        kind="edit",
        reach="paths",
        effects=_patch_effects,
        propose=_propose_patch,
        preview=_preview_patch,
        adapt=aliases.for_patch,
        grammar=PATCH_GRAMMAR,
    )
    def apply_patch(self, call: Call, patch: str) -> ToolResult:
        """Change files. The patch applies wholly or not at all:
        *** Begin Patch
        *** Add File: path
        +line
        *** Update File: path
        *** Move to: new path (optional)
        @@ def enclosing (optional)
         context
        -old
        +new
        *** Delete File: path
        *** End Patch
        """
        return apply_changes(self._files, call, lambda changes: changes.patch(patch))

    @tool(kind="search", reach="paths", read_only=True, safe=True, adapt=aliases.for_grep)
    def grep(
        self,
        call: Call,
        pattern: str,
        path: Annotated[str, "File, folder or glob"] = "",
        glob: Annotated[str, "Only files like this, such as *.py"] = "",
        ignore_case: bool = False,
        context: Annotated[int, "Lines to show around each match"] = 0,
        output_mode: OutputMode = "content",
        limit: int = 0,
    ) -> str:
        """Find lines that match a regex. Skips git-ignored files."""
        search = Search(self._files, call, self._links, limit)
        hits = search.hits(pattern, path or ".", glob, ignore_case, first_only=output_mode == "files_with_matches")
        return search.lines(hits, context) if output_mode == "content" else search.files(hits, output_mode == "count")

    @tool(kind="search", reach="paths", read_only=True, safe=True, adapt=aliases.for_glob)
    def glob(self, call: Call, pattern: str, path: Annotated[str, "Folder"] = "") -> str:
        """Find files by name, such as *.py or src/**/*.{js,ts}. Skips git-ignored files."""
        return Search(self._files, call, self._links).names(pattern, path or ".")

    def before_turn(self, turn: Turn) -> None:
        self._links.clear()

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        if not (call.tool.traits.read_only or call.tool.traits.kind == "edit"):  # it may make a link
            self._links.clear()
        return proceed(call)

    def unlisted(self, offered: Sequence[Tool]) -> Iterable[Tool]:
        """Of the two ways to edit, the one that the model was not trained on."""
        if self.edit in offered and self.apply_patch in offered:
            yield self.edit if self.thread.model.patches else self.apply_patch

    def before_request(self, request: Request, cancel: CancelToken) -> Request:
        """Hold `edit` back from a small model, which garbles most, until it meets a text that it cannot write again."""
        small = self.thread.profile.brief and request.model.window <= SMALL_WINDOW and self.write.spec in request.tools
        outputs = (result.output for message in request.messages for result in message.results)
        if not small or any(map(_hard_to_write_again, outputs)):
            return request
        return replace(request, tools=tuple(spec for spec in request.tools if spec != self.edit.spec))

    def _apply(self, call: Call, plan: Planner, name: str, *, whole: bool) -> ToolResult:
        brief = self.thread.profile.brief
        return apply_changes(self._files, call, partial(checked, plan, name, whole=whole) if brief else plan)
