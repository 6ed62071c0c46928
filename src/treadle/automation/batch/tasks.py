"""Reads a file of tasks, in JSON Lines or CSV, and names every bad row."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches
from hashlib import sha256
from itertools import islice, product, zip_longest
from pathlib import Path

import msgspec

from treadle.kernel.errors import ConfigError

MAX_FILE_CHARS = 100 << 20
MAX_TASKS = 100_000
MAX_PROBLEMS = 20
FIELDS = ("id", "prompt", "repository", "check", "model", "setup")
SYNONYMS = {"repo": "repository", "until": "check", "set-up": "setup", "set up": "setup", "set_up": "setup"}
GIT_URL = r"(?i)(https?|ssh|git|file)://\S|\w[\w.-]*@[\w.-]+:"
SUMMARY = "index.html"  # it lies among the tasks' folders
DELIMITERS = ",;\t|"
Row = tuple[int, list[tuple[str, object]] | str]
"""A line's number, and either its names and values or what is wrong with it."""


class Task(msgspec.Struct, frozen=True, omit_defaults=True):
    """One row of a batch: a prompt, and the repository to run it in."""

    id: str
    prompt: str
    repository: str
    """A git URL, or an absolute path: of a repository, a folder inside one, or a plain folder."""
    check: str = ""
    model: str = ""
    line: int = 0
    setup: str = ""

    @property
    def is_remote(self) -> bool:
        return bool(re.match(GIT_URL, self.repository))

    @property
    def title(self) -> str:
        return self.prompt.replace("\0", "").strip().partition("\n")[0][:72].strip()


def read_tasks(file: str | os.PathLike[str]) -> list[Task]:
    """The tasks in a file, to which each row's repository is relative. Any bad row raises `ConfigError`."""
    file = Path(file)
    text, tasks, problems, repeats = _text(file), dict[str, Task](), [], Counter[str]()
    is_json = text.lstrip().startswith(("{", "[")) or file.suffix.lower() in (".jsonl", ".ndjson", ".json")
    for line, row in _json_rows(text) if is_json else _csv_rows(text):
        try:
            task = _task(line, row, file.absolute().parent, repeats)
            if (first := tasks.setdefault(task.id.lower(), task)) is not task:
                raise ValueError(f"the id `{task.id}` is already used on line {first.line}.")
        except ValueError as problem:
            problems.append(f"{file}, line {line}: {problem}")
        if len(problems) >= MAX_PROBLEMS:
            break
        if len(tasks) > MAX_TASKS:
            raise ConfigError(f"{file}: a batch may have {MAX_TASKS:,} tasks. Split it.")
    if problems or not tasks:
        raise ConfigError("\n".join(problems) or f"{file} has no tasks.")
    return [*tasks.values()]


def _text(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_FILE_CHARS + 1)
    except UnicodeDecodeError:
        raise ConfigError(f"{file}: this is not UTF-8 text. Save it as UTF-8 (in Excel, as CSV UTF-8).") from None
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}.") from None
    if len(text) > MAX_FILE_CHARS:
        raise ConfigError(f"{file}: a file of tasks may hold 100 MiB. Split it.")
    if "\0" in text:
        raise ConfigError(f"{file}: this is not UTF-8 text, since it has NUL characters. Save it as UTF-8.")
    return text


def _json_rows(text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield number, [*msgspec.json.decode(line, type=dict[str, object]).items()]
        except (msgspec.DecodeError, RecursionError) as error:
            yield number, f"each line must be one JSON object. {error}"


def _csv_rows(text: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_FILE_CHARS)
    if not (found := _header(text)):
        if text.strip():
            yield 1, "there is no header row that names the columns `prompt` and `repository`."
        return
    header_line, delimiter = found
    stream = islice(io.StringIO(text), header_line - 1, None)
    reader, line = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True), header_line
    try:
        names = next(reader)
        line += reader.line_num
        for cells in reader:
            if any(map(str.strip, cells)) and cells != names:
                yield line, _paired(names, cells, delimiter)
            line = header_line + reader.line_num
    except csv.Error as error:
        yield line, f'the quotes do not match ({error}). Put the whole value in quotes, and double each " in it.'


def _header(text: str) -> tuple[int, str] | None:
    """The line that names the columns, which may stand below a title, and the delimiter that it uses."""
    for (number, line), delimiter in product(enumerate(text.split("\n", 50)[:50], 1), DELIMITERS):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if {"prompt", "repository"} <= set(map(_field, cells)):
            return number, delimiter
    return None


def _paired(names: list[str], cells: list[str], delimiter: str) -> list[tuple[str, object]] | str:
    """Each cell with its column's name. Only the first may lack one, as a data frame's index does."""
    pairs = [*zip_longest(names, cells, fillvalue="")]
    if any(cell.strip() and not name.strip() for name, cell in pairs[1:]):
        return f"it has more values than the header has names. Put quotes around a value that has {delimiter!r} in it."
    return [*pairs[: len(names)]]


def _field(name: str) -> str:
    name = name.strip().lower()
    return SYNONYMS.get(name, name)


def _values(row: list[tuple[str, object]]) -> dict[str, str]:
    """The row's known fields. Others, such as notes, are ignored, unless they look like a slip for a missing one."""
    values = {}
    missing = [field for field in FIELDS if field not in (_field(name) for name, _ in row)]
    for name, value in row:
        if (field := _field(name)) not in FIELDS:
            meant = get_close_matches(field, missing, cutoff=0.7) or [f for f in missing if f in field and f != "id"]
            if meant or ("check" in missing and field in ("test", "tests", "command", "cmd", "verify")):
                raise ValueError(f"`{name}` is not a field. Did you mean `{[*meant, 'check'][0]}`?")
        elif field in values:
            raise ValueError(f"`{field}` is given twice.")
        elif isinstance(value, str | None) or (field == "id" and type(value) is int):
            values[field] = "" if value is None else str(value).strip()
        else:
            raise ValueError(f"`{name}` must be text.")
    return values


def _task(line: int, row: list[tuple[str, object]] | str, base: Path, repeats: Counter[str]) -> Task:
    if isinstance(row, str):
        raise ValueError(row)
    values = _values(row)
    if lacking := next((field for field in ("prompt", "repository") if not values.get(field)), None):
        raise ValueError(f"it has no `{lacking}`.")
    if re.match(GIT_URL, place := (given := values["repository"])):
        if re.match(r"\w+://[^/@]*:[^/]*@", given):
            raise ValueError("its URL has a password, which the results would show. Use a git credential helper.")
    elif not os.path.isdir(place := os.path.realpath(base / os.path.expanduser(given))):
        raise ValueError(f"the repository `{given}` is not a folder or a git URL. It means {place}.")
    prompt, check, model = values["prompt"], values.get("check", ""), values.get("model", "")
    if not (id := values.get("id")):  # made from its contents, so that adding or moving rows renames no task
        digest = sha256(ascii((prompt, given, check, model)).encode()).hexdigest()[:8]
        name = re.sub(r"\W+", "-", Path(place).name[:40]).strip("-")
        repeats[id := f"{name or 'task'}-{digest}"] += 1
        id += f"-{repeats[id]}" if repeats[id] > 1 else ""
    if not re.fullmatch(r"\w[\w .+@#-]*", id) or len(id.encode()) > 200 or id.lower() == SUMMARY:
        raise ValueError(f"the id `{id[:80]}` cannot name a folder. Use up to 200 letters, digits, `.`, `_` and `-`.")
    return Task(id, prompt, place, check, model, line, values.get("setup", ""))
