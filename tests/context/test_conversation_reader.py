"""The one reader of journals, on which listing, export, undo and an editor's replay agree."""

from treadle import Compaction, Transcript
from treadle.journal.conversation import conversation, title_of
from treadle.kernel.messages import ToolCall


def prompts_in(thread):
    """The prompts that are not undone, as a replay and as a transcript have them."""
    replayed = [m.text for m in conversation(thread.records()) if m.role == "user" and m.kind == "said"]
    exported = [e.text for e in Transcript(thread.journal_path).entries if e.speaker == "user" and not e.undone]
    assert replayed == exported
    return [text.split()[0] for text in replayed]


def test_an_undo_takes_back_what_a_compaction_had_replaced_and_a_redo_restores_it(project, model):
    thread = project.thread
    for prompt in ("one", "two", "three"):
        model.replies("word " * 3_000)
        thread.run(prompt)
    model.replies("A summary.")
    thread.feature(Compaction).compact().wait()
    assert any(message.kind == "summary" for message in thread.state.messages)
    assert prompts_in(thread) == ["one", "two", "three"]

    thread.undo(2)
    assert prompts_in(thread) == ["one"]

    thread.redo()
    assert prompts_in(thread) == ["one", "two", "three"]


def test_a_saved_calls_title_is_its_tool_and_its_first_string_on_one_line():
    assert title_of(ToolCall("1", "shell", '{"timeout": 5, "command": "a\\n  b", "cwd": "c"}')) == "shell a b"
    assert title_of(ToolCall("1", "plan", '{"steps": []}')) == "plan"
