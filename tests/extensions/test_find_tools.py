import msgspec
import pytest

from treadle import tool
from treadle.runtime.toolbox import Toolbox
from treadle.testing import call


@tool(deferred=True, read_only=True)
def ticket(number: int) -> str:
    """Look up an entry in our bug tracker."""
    return f"ticket {number}"


def find(project, query, **options):
    return project.call(
        call("find_tools", query=query), thread=project.agent(tools=[ticket], **options).thread()
    ).output


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("search the web", "web_search"),
        ("find references", "references"),
        ("rename a symbol", "rename"),
        ("memory", "memory"),
        ("bug trackers", "ticket"),
    ],
)
def test_a_plain_query_finds_its_tool_first(project, query, best):
    assert find(project, query).partition(":")[0] == best


@pytest.mark.parametrize("query", ["xyzzy", ""])
def test_without_a_match_the_names_are_listed(project, query):
    found = find(project, query)
    assert found.startswith("No tool matches.")
    assert "ticket" in found
    assert "shell" not in found


def test_a_deferred_tool_is_in_no_request_and_call_tool_validates_it(project, model):
    thread = project.agent(tools=[ticket]).thread()
    assert project.call(call("call_tool", name="ticket", arguments={"number": 7}), thread=thread).output == "ticket 7"
    assert "number" in project.call(call("call_tool", name="ticket"), thread=thread).output
    assert all(spec.name != "ticket" for request in model.requests for spec in request.tools)


def test_only_what_the_profile_has_is_found(project):
    assert "rename:" not in find(project, "rename", profile="plan")


def test_the_three_tools_are_small(project):
    specs = [project.thread.feature(Toolbox).find(name).spec for name in ("agent", "find_tools", "call_tool")]
    assert len(msgspec.json.encode(specs)) < 1500
