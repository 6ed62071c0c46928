"""The strings that a release stored or printed. Many derive from a class's name, and must outlive a rename."""

from typing import get_args

import msgspec
import pytest

from treadle import events
from treadle.base.config.folders import folder_key, private_folder
from treadle.checkpoints import changelog, versions
from treadle.events import Change
from treadle.features import Point
from treadle.kernel.messages import Item
from treadle.kernel.state import Record

RECORDS = {
    "epoch": "at model variant system tools protocol",
    "turn_began": "at turn_id kind",
    "turn_ended": "at stop error",
    "message": "at message",
    "removed": "at message_ids",
    "call_began": "at call_id",
    "spent": "at model purpose usage seconds",
    "fact": "at key value",
    "resumed": "at",
    "snapshot": "at reason state",
}
ITEMS = {
    "text": "text native",
    "reasoning": "text native",
    "image": "media_type data",
    "tool_call": "id name arguments native",
    "tool_result": "call_id status output images diffs ran",
}
EVENTS = {
    "ThreadStarted": "thread_started",
    "TurnStarted": "turn_started",
    "StatusChanged": "status_changed",
    "TextDelta": "text_delta",
    "ReasoningDelta": "reasoning_delta",
    "MessageAdded": "message_added",
    "MessageRemoved": "message_removed",
    "ToolDrafted": "tool_drafted",
    "ToolStarted": "tool_started",
    "ToolUpdated": "tool_updated",
    "ToolFinished": "tool_finished",
    "ApprovalRequested": "approval_requested",
    "QuestionAsked": "question_asked",
    "UsageUpdated": "usage_updated",
    "Preparing": "preparing",
    "Retrying": "retrying",
    "Compacted": "compacted",
    "SandboxChanged": "sandbox_changed",
    "SettingsChanged": "settings_changed",
    "PlanUpdated": "plan_updated",
    "TitleChanged": "title_changed",
    "SubAgentEvent": "sub_agent_event",
    "Warned": "warning",
    "TurnFinished": "turn_finished",
}
STORED_IN_CHECKPOINTS = {
    changelog.WriteWindow: "turn step thread named exact background began_ns observed declared",
    changelog.Rewind: "id point conversation turns reverses note",
    Point: "turn step label at changes",
    Change: "path kind",
}


@pytest.mark.parametrize(("union", "released"), [(Record, RECORDS), (Item, ITEMS)], ids=["records", "items"])
def test_a_journal_keeps_its_tags_and_fields(union, released):
    kinds = {kind.__struct_config__.tag: kind for kind in get_args(union)}

    for tag, fields in released.items():
        assert kinds[tag].__struct_config__.tag_field == "type"
        assert set(kinds[tag].__struct_encode_fields__) >= set(fields.split()), tag


def test_each_event_keeps_its_type():
    assert {name: getattr(events, name).__struct_config__.tag for name in EVENTS} == EVENTS


def test_the_checkpoint_store_keeps_its_fields_and_the_tags_of_its_content_ids():
    for kind, fields in STORED_IN_CHECKPOINTS.items():
        assert kind.__struct_config__.tag is None
        assert set(kind.__struct_encode_fields__) >= set(fields.split()), kind
    tags = versions.COPY, versions.CHUNKED, versions.IN_GIT, versions.LINKED, versions.UNSAVED, versions.MOVED
    assert tags == (b"c", b"m", b"g", b"l", b"x", b"v")


def test_a_rescue_file_with_each_kind_of_step_is_taken_back(project, model):
    root = project.root
    project.write("made/moved", "moved")
    project.write("written", "new")
    steps = [
        {"type": "MakeFolder", "path": f"{root}/made"},
        {"type": "Move", "path": f"{root}/source", "target": f"{root}/made/moved", "discard": False},
        {"type": "Write", "path": f"{root}/written", "before": b"old", "after": b"new", "mode": None},
        {"type": "Write", "path": f"{root}/never", "before": None, "after": b"not reached", "mode": None},
    ]
    rescue = private_folder(project.home) / f"{folder_key(root)}-0123456789ab.rescue"
    rescue.write_bytes(msgspec.msgpack.encode({"version": 1, "steps": steps}))
    model.replies("done")

    project.thread.run("go")

    assert project.files() == {"source": "moved", "written": "old"}
    assert not (root / "made").exists()
    assert not rescue.exists()
