import json
from dataclasses import dataclass

import pydantic
import pytest

from treadle.errors import ProviderError
from treadle.testing import call

from support.hosted import Hosted

SCHEMA = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}


@dataclass
class Plain:
    count: int


class Checked(pydantic.BaseModel):
    count: int


@pytest.mark.parametrize(("output", "value"), [(SCHEMA, {"count": 3}), (Plain, Plain(3)), (Checked, Checked(count=3))])
def test_a_wrong_answer_is_retried_with_its_error(project, server, output, value):
    server.replies(call("mark", label="a"), '{"count": "many"}', 'Here:\n```json\n{"count": 3}\n```', "plain")
    hosted = Hosted(project)

    assert hosted.run("count", output=output).value == value
    assert "integer" in server.requests[0].messages[-1]["content"]
    assert "count" in server.requests[2].messages[-1]["content"].partition("Answer again")[0]
    assert ["response_format" in request.body for request in server.requests] == [False, False, True]
    assert hosted.run("and now?").value is None


def test_a_schema_that_the_provider_cannot_enforce_is_still_checked(project, server):
    server.replies("three", ProviderError("unsupported schema"), '{"count": 3}')

    assert Hosted(project).run("count", output=SCHEMA).value == {"count": 3}


def test_exec_fails_when_the_answer_never_fits(project, server):
    server.script = lambda _: "{}"

    run = project.treadle("exec", "--output-schema", project.write("schema.json", json.dumps(SCHEMA)), "count")

    assert (run.returncode, len(server.requests)) == (1, 4)
    assert "'count' is a required property" in run.stderr


def test_a_broken_schema_costs_no_request(project, server):
    run = project.treadle("exec", "--output-schema", project.write("schema.json", '{"type": "thing"}'), "count")

    assert (run.returncode, server.requests) == (2, [])
    assert "not valid at $.type" in run.stderr


def test_a_reference_to_a_url_is_not_fetched(project, server):
    server.pages["/schema"] = SCHEMA
    server.replies('{"count": 3}')

    assert "does not hold" in Hosted(project).run("go", output={"$ref": f"{server.root}/schema"}).error
