"""Puts a server's form to the user, one question for each field."""

from contextlib import suppress
from typing import Any

import mcp_types as types
import msgspec

from treadle.integrations.mcp.tools import Caller, schema_problem
from treadle.kernel.cancel import PendingAnswer
from treadle.kernel.events import QuestionAsked

SKIP = "(skip)"
ATTEMPTS = 3
YES_OR_NO = {"yes": True, "no": False}
Field = dict[str, Any]
"""The JSON Schema of one answer."""


class _Dismissed(Exception):
    """Raised when nobody can answer, or the user left without choosing."""


class Elicitation:
    def __init__(self, server: str, request: types.ElicitRequestParams, caller: Caller) -> None:
        self._heading = f"The MCP server `{server}` asks: {request.message}"
        self._request, self._caller = request, caller

    def answer(self) -> types.ElicitResult:
        try:
            if isinstance(self._request, types.ElicitRequestURLParams):
                return self._consent(f"Open {self._request.url} in your browser. Go on?", None)
            schema = self._request.requested_schema
            return self._form(schema) if schema.get("properties") else self._consent("", {})
        except _Dismissed:
            return types.ElicitResult(action="cancel")

    def _consent(self, question: str, content: dict[str, Any] | None) -> types.ElicitResult:
        agreed = self._ask(question, *YES_OR_NO).casefold() in ("yes", "y")
        return types.ElicitResult(action="accept", content=content) if agreed else types.ElicitResult(action="decline")

    def _form(self, schema: dict[str, Any]) -> types.ElicitResult:
        """The result of a form. Nothing is sent until the user has seen all the answers together."""
        fields, required = schema["properties"], schema.get("required", ())
        for _ in range(ATTEMPTS):
            answers = {name: self._field(name, field, optional=name not in required) for name, field in fields.items()}
            values = {name: value for name, value in answers.items() if value is not None}
            listed = "".join(f"{name}: {value}\n" for name, value in values.items())
            match self._ask(f"{listed}Send these answers?", "send", "change", "decline").casefold():
                case "send" | "yes" | "y":
                    return types.ElicitResult(action="accept", content=values)
                case "decline" | "no" | "n":
                    break
        return types.ElicitResult(action="decline")

    def _field(self, name: str, field: Field, *, optional: bool) -> Any:
        """A field's value, or None to leave it out."""
        default, choices = field.get("default"), _choices(field)
        skippable = optional or default is not None
        question = ": ".join(filter(None, (field.get("title") or name, field.get("description"))))
        if field.get("type") == "array":
            question += " (several, separated by commas)"
        if default is not None:
            question += f" (by default, {default})"
        options, complaint = [*choices, SKIP] if skippable else [*choices], ""
        for _ in range(ATTEMPTS):
            answer = self._ask(complaint + question, *options)
            if skippable and answer in ("", SKIP):
                return default
            if not (problem := schema_problem(value := _value(answer, field), field)):
                return value
            complaint = f"{problem}. "
        raise _Dismissed

    def _ask(self, question: str, *options: str) -> str:
        caller, text = self._caller, f"{self._heading}\n{question}".strip()
        asked = QuestionAsked(PendingAnswer(), caller.call_id, text, options)
        if (answer := caller.thread.question(asked, caller.cancel)) is None:
            raise _Dismissed
        return answer.strip()


def _choices(field: Field) -> dict[str, Any]:
    """Each label, and the value that it stands for."""
    if field.get("type") == "boolean":
        return YES_OR_NO
    field = field.get("items", field)
    if titled := [choice for choice in field.get("oneOf") or field.get("anyOf") or () if "const" in choice]:
        return {str(choice.get("title", choice["const"])): choice["const"] for choice in titled}
    values = field.get("enum", ())
    return dict(zip(map(str, field.get("enumNames", values)), values, strict=False))


def _value(answer: str, field: Field) -> Any:
    """The answer as the field's type, or as it was typed if it is none."""
    if field.get("type") == "array":
        return [_value(part.strip(), field.get("items", {})) for part in answer.split(",") if part.strip()]
    for label, value in _choices(field).items():
        if answer.casefold() in (label.casefold(), str(value).casefold()):
            return value
    if field.get("type") in ("integer", "number"):
        with suppress(msgspec.ValidationError):
            return msgspec.convert(answer, int | float, strict=False)
    return answer
