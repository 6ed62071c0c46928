"""What must hold in every run, whatever was done to it."""

import json
import re
import subprocess
from collections import Counter
from contextlib import contextmanager

from faults.plot import DOTENV_SECRET, KEY
from support.wire import is_object

REWRITES_HISTORY = {"provider error: overflow", "provider error: refusal"}


class Broken(Exception):
    pass


def require(holds, promise, evidence):
    if not holds:
        raise Broken(f"{promise}: {evidence}")


@contextmanager
def no_hang():
    try:
        yield
    except subprocess.TimeoutExpired as error:
        raise Broken(f"hang: {error}") from None


def after_turn(run, face, survivors, *, interrupted_at_launch):
    require(not run.server.refused, "invalid request", run.server.refused)
    require(not survivors, "process left", survivors)
    require(not face.held, "descriptor left", face.held)
    said = face.output + (stderr := run.folder / "stderr").read_text()
    run.outputs.append(stderr.read_text())
    stderr.write_text("")
    crash = re.search("Traceback|unexpectedly|Fatal Python", said)
    if crash and not (interrupted_at_launch and "KeyboardInterrupt" in said):  # Python itself was still starting
        raise Broken(f"crash: {said[max(0, crash.start() - 200) :]}")
    raised = {text for request in run.server.requests for text in request.results if re.match(r"\w+Error: ", text)}
    require(not raised, "crash", f"a tool raised {raised}")
    code = face.process.returncode
    struck = {"kill", "terminate", "cancel", "drop"} & run.verbs
    require(code in (0, 1, 3, 4, 130, 143) or struck, "crash", f"exit code {code}")
    if face.hosted and run.thread:
        _messages(run, face.owner)


def _messages(run, owner):
    """Each message that a client was told had arrived is in the conversation once, unless the user cancelled it."""
    journal = run.journal.read_text()
    require("unexpectedly" not in journal, "crash", journal.partition("unexpectedly")[2])
    records = [json.loads(line) for line in journal.splitlines() if is_object(line)]
    said = [each["message"] for each in records if each.get("type") == "message"]
    marks = Counter(re.findall(r"prompt-\d+", str([each for each in said if each["role"] == "user"])))
    require(max(marks.values(), default=0) < 2, "message taken twice", marks.most_common(1))
    lost = [text for text in owner.messages if text not in marks]
    require(not lost or "cancel" in run.verbs, "lost message", lost)


def resumed(run, face, earlier):
    """The calm turn succeeds, and the model is told again all that it had been told."""
    require(face.process.returncode == 0, "no resume", face.output[-600:] + run.outputs[-1])
    journals = "".join(path.read_text() for path in run.journals)
    sent = "".join(request.text for request in earlier)
    prompts = {*re.findall(r"prompt-\d+", sent), *run.imported}
    lost = [mark for mark in {*prompts, *re.findall(r"call-\d+", sent + run.tally.read_text())} if mark not in journals]
    require(not lost, "lost record", f"no journal has {lost}")
    require(all(map(is_object, run.journal.read_text().splitlines())), "lost record", "the journal has a damaged line")
    if not REWRITES_HISTORY & set(run.story):
        last = run.server.requests[-1]
        results = {text for request in earlier if re.search(r"prompt-\d+", request.text) for text in request.results}
        lost = [mark for mark in prompts if mark not in last.text] + [*results - set(last.results)]
        require(not lost, "lost record", f"the resumed thread lacks {lost}")


def files_and_calls(run):
    files, tally = run.project.files(), run.tally.read_text()
    marks = Counter(re.findall(r"call-\d+", tally + files.get("edited.txt", "")))
    require(max(marks.values(), default=0) < 2, "call run twice", marks.most_common(1))
    require("torn" not in tally, "half a call was run", tally)
    require("fd" not in tally, "descriptor left", f"a command inherited it: {tally}")
    for name in (".env", "untouched.txt", "later.txt"):
        require(files.get(name) == run.files[name], "lost file", name)
    require(re.fullmatch(r"start\n(call-\d+\n)*END\n", files.get("edited.txt", "")), "lost file", "edited.txt")
    whole = [run.files["rewritten.txt"], *run.plot.written.get("rewritten.txt", ())]
    require(files.get("rewritten.txt") in whole, "lost file", "rewritten.txt is neither old nor new")


def answers(run):
    """A call runs only if it was approved, and then does. The model hears no answer that lost."""
    tally, heard = run.tally.read_text(), "".join(request.text for request in run.server.requests)
    for mark, word, moment in run.answers.values():
        require(word != "deny" or mark not in tally, "denied call was run", mark)
        took_effect = {"once": mark in tally, "deny": True}.get(word, word in heard)
        excused = run.upset(moment) or {"full", "file"} & run.verbs or REWRITES_HISTORY & set(run.story)
        require(took_effect or excused, "lost answer", (mark, word))
    losers = set(re.findall(r"answer-\d+", heard)) & run.losers
    require(not losers, "two answers won", losers)


def no_secret(run):
    """A checkpoint holds `.env` as it holds any file, so that it can be restored."""
    places = {f"request {n}": request.raw for n, request in enumerate(run.server.requests)}
    places["output"] = "".join(run.outputs).encode()
    for folder in (run.project.home, run.folder / "tmp"):
        places |= {str(path): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for place, data in places.items():
        require(KEY.encode() not in data, "secret written", f"the key is in {place}")
        require("checkpoints" in place or DOTENV_SECRET.encode() not in data, "secret written", f".env is in {place}")
