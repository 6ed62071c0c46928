"""Puts a server's form to the user, one question for each field."""

from typing import Any

import mcp_types as types
import msgspec

from treadle.extensions.mcp.server import Caller
from treadle.kernel.events import QuestionAsked
from treadle.kernel.prompts import Reply

SKIP = "(skip)"
ATTEMPTS = 3
YES_OR_NO = {"yes": True, "no": False}


def elicit(server: str, request: types.ElicitRequestParams, caller: Caller) -> types.ElicitResult:
    """With nobody to ask, or a question that the user dismisses, the request is declined."""

    def ask(question: str, *options: str) -> str | None:
        text = f"The MCP server `{server}` asks: {request.message}\n{question}".strip()
        call_id = caller.call.id if caller.call else ""
        return caller.scope.question(QuestionAsked(Reply(), call_id, text, options), caller.cancel)

    declined = types.ElicitResult(action="decline")
    if isinstance(request, types.ElicitRequestURLParams):
        agreed = ask(f"Open {request.url} in your browser. Go on?", *YES_OR_NO)
        return types.ElicitResult(action="accept") if _is_yes(agreed) else declined
    if not (fields := request.requested_schema.get("properties")):
        return types.ElicitResult(action="accept", content={}) if _is_yes(ask("", *YES_OR_NO)) else declined
    values = {}
    for name, field in fields.items():
        optional = name not in request.requested_schema.get("required", ())
        question = ": ".join(filter(None, (field.get("title") or name, field.get("description"))))
        if field.get("type") == "array":
            question += " (several, separated by commas)"
        complaint = ""
        for _ in range(ATTEMPTS):
            if (answer := ask(complaint + question, *_choices(field), *[SKIP] * optional)) is None:
                return declined
            if optional and answer.strip() in ("", SKIP):
                break
            try:
                values[name] = _value(answer.strip(), field)
                break
            except ValueError as error:
                complaint = f"{error}. "
        else:
            return declined
    return types.ElicitResult(action="accept", content=values)


def _is_yes(answer: str | None) -> bool:
    return (answer or "").strip().casefold() in ("yes", "y")


def _choices(field: dict[str, Any]) -> dict[str, Any]:
    """Each label, and the value that it stands for."""
    if field.get("type") == "boolean":
        return YES_OR_NO
    field = field.get("items", field)
    if titled := [choice for choice in field.get("oneOf") or field.get("anyOf") or () if "const" in choice]:
        return {str(choice.get("title", choice["const"])): choice["const"] for choice in titled}
    values = field.get("enum", ())
    return dict(zip(map(str, field.get("enumNames", values)), values, strict=False))


def _value(answer: str, field: dict[str, Any]) -> Any:
    kind = field.get("type", "string")
    if kind == "array":
        return [_value(part.strip(), field.get("items", {})) for part in answer.split(",") if part.strip()]
    if choices := _choices(field):
        for label, value in choices.items():
            if answer.casefold() in (label.casefold(), str(value).casefold()):
                return value
        raise ValueError(f"Choose from: {', '.join(choices)}")
    if kind not in ("integer", "number"):
        return answer
    try:
        number = msgspec.convert(answer, int if kind == "integer" else int | float, strict=False)
    except msgspec.ValidationError:
        raise ValueError(f"It must be a {'whole ' * (kind == 'integer')}number") from None
    if number < field.get("minimum", number):
        raise ValueError(f"It must be at least {field['minimum']}")
    if number > field.get("maximum", number):
        raise ValueError(f"It must be at most {field['maximum']}")
    return number
