"""Loads a skill for the model."""

from treadle.context.skills import Skills
from treadle.runtime.function import tool


@tool(kind="think", read_only=True, safe=True, deferred=True)
def skill(name: str, skills: Skills) -> str:
    """Load a skill: instructions for one kind of task, with the skills that it depends on."""
    return skills.load(name)
