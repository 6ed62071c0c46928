import re
import subprocess
import sys
from pathlib import Path

import pytest

from treadle.base.config.foreign.setup import Place
from treadle.context.skill_file import parse_skill
from treadle.context.skills import Skills
from treadle.testing import call

PLACE = Place("skills", Path())


def write_skill(project, name, front="", place=".agents/skills"):
    return project.write(f"{place}/{name}/SKILL.md", f"---\ndescription: about-{name}\n{front}\n---\nbody-{name}\n")


def bodies(text):
    return re.findall(r"body-(\w+)", text)


@pytest.mark.parametrize("place", [".agents/skills", ".claude/skills", ".treadle/skills", "skills", "skills/group"])
def test_only_the_name_and_description_enter_the_prompt(project, told, place):
    write_skill(project, "ours", place=place)
    write_skill(project, "mine", place=f"../home/{place}")

    assert "- ours: about-ours\n- mine: about-mine" in told(personal=True).system
    assert bodies(told.system) == []
    assert "mine:" not in told().system


@pytest.mark.parametrize(
    ("prompt", "loaded"),
    [
        *((prompt, True) for prompt in ("/ship", "please $ship it", "then (/Ship).", "/ship and $ship.")),
        *((prompt, False) for prompt in ("src/ship", "/ship/log", "/ship.py", "$SHIP", "</ship>", "/shipping")),
    ],
)
def test_a_mention_anywhere_loads_the_body_once(project, told, prompt, loaded):
    write_skill(project, "ship")
    assert bodies(told(prompt).notes) == ["ship"] * loaded


def test_long_arguments_arrive_whole(project, told):
    project.write("skills/say/SKILL.md", "<$ARGUMENTS>")
    assert f"<{'word ' * 999}end>" in told(f"/say {'word ' * 999}end").notes


def test_the_model_loads_a_skill_unless_it_is_for_the_user_alone(project):
    write_skill(project, "ship")
    write_skill(project, "nuke", "disable-model-invocation: true")

    assert bodies(project.call(call("skill", name="ship")).output) == ["ship"]
    assert project.call(call("skill", name="nuke")).status == "error"
    assert "nuke" not in project.model.requests[0].system
    assert "ship" in project.call(call("skill", name="typo")).output


def test_a_projects_skill_replaces_a_built_in_one(project, told):
    write_skill(project, "commit")
    assert [skill.name for skill in project.thread.feature(Skills).list()] == ["commit", "init", "review"]
    assert bodies(told("/commit").notes) == ["commit"]


def test_dependencies_load_first_and_their_faults_are_named(project, told):
    write_skill(project, "top", "requires: [base, ghost]\nmcp_servers: docs, tracker")
    write_skill(project, "base", "depends-on: top\ndeprecated: use core")

    assert bodies(told("/top", mcp_servers={"docs": {"command": "true"}}).notes) == ["base", "top"]
    for fault in ("skill `ghost`", "server `tracker`", "top -> base -> top", "`base` is deprecated: use core"):
        assert fault in told.warnings
        assert fault in told.notes
    assert "server `docs`" not in told.notes


def test_skills_that_change_while_running_are_noticed(project, told):
    file = write_skill(project, "one")
    first = told(thread=project.thread).system
    file.write_text("body-edited")
    write_skill(project, "two")

    told("/one", thread=project.thread)

    assert told.system == first
    assert "- two: about-two" in told.notes
    assert "\nbody-edited\n</skill>" in told.notes


def test_many_skills_fit_the_budget_with_shorter_descriptions(project, told):
    bare = len(told().system)
    for number in range(100):
        project.write(f"skills/s{number}/SKILL.md", "long " * 200)

    assert len(told().system) < bare + 8_000
    assert len(re.findall(r"- s\d+: long", told.system)) == 100


def test_the_minimal_profile_is_told_only_of_skills_that_it_can_read(project, told):
    assert "#" not in told(profile="minimal").system
    file = write_skill(project, "ship")
    assert told(profile="minimal").system.endswith(f"- ship ({file}): about-ship")


def test_the_built_in_skills_need_no_yaml(project):
    program = (
        "import sys, treadle, treadle.testing as t; model = t.ScriptedModel('ok');"
        "print(treadle.Agent(**model.options).thread().run('/init').text, 'yaml' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=project.root) == b"ok False\n"


@pytest.mark.parametrize(
    "front",
    [
        "name: ship\ndescription: Use when: fixing #12 now",
        "Name:Ship # ours\nDescription : Use when: fixing #12\n  now",
        'name: "ship"\n# a comment\ndescription: "Use when: fixing #12 now"\nargument-hint: [a] [b]',
        "description: >-\n\tUse when:\n\tfixing #12 now\n\nversion: 1.0",
        "  name: ship\n  description: |\n    Use when: fixing #12 now",
        "description:\n  Use when: fixing #12 now\nbroken: {",
    ],
)
def test_front_matter_is_read_as_people_write_it(front):
    skill = parse_skill(Path("ship/SKILL.md"), f"--- \n{front}\n---\nSteps\n---\nMore", PLACE)
    assert (skill.name, skill.description, skill.body) == ("ship", "Use when: fixing #12 now", "Steps\n---\nMore")


@pytest.mark.parametrize(
    "front",
    [
        "dependencies: base, mcp:docs, pandas>=2",
        "requires:\n- base\n- mcp: docs",
        "dependencies:\n  skills: [base]\n  mcp_servers:\n    - docs",
        "metadata:\n  requires: base\n  mcp-servers: docs",
        "skills: base\ndependencies:\n  tools:\n    - {type: mcp, value: docs}",
    ],
)
def test_dependencies_can_be_written_in_several_ways(front):
    skill = parse_skill(Path("ship/SKILL.md"), f"---\n{front}\n---\nSteps", PLACE)
    assert (skill.skills, skill.servers) == (("base",), ("docs",))


def test_a_mention_in_pasted_or_attached_text_loads_nothing(told):
    notes = told("Read this:\n````md\n```\nrun /commit\n```\nor /init\n````\nthen /review").notes
    assert notes.count("<skill name=") == 1 and '<skill name="review">' in notes
