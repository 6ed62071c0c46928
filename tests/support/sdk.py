"""Checks a request against the types of its vendor's SDK."""

import json
from collections.abc import Iterator


def assert_valid(path, body):
    """Validation drops the fields that a type does not know, so nothing may go missing."""
    from pydantic import TypeAdapter

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items() if key != "$defs"}  # a schema is free-form
        return [plain(each) for each in value] if isinstance(value, list | Iterator) else value

    if "Generate" in path:
        from google.genai import types

        config = {key: value for key, value in body.items() if key not in ("contents", "generationConfig")}
        types.GenerateContentConfig.model_validate(config | body["generationConfig"])
        for content in body["contents"]:
            types.Content.model_validate_json(json.dumps(content))
        return
    if "anthropic_version" in body:  # on a cloud, the model's name is in the path
        body = {"model": "claude", "stream": True} | {k: v for k, v in body.items() if k != "anthropic_version"}
        path = "/messages"
    if any(message["role"] == "system" for message in body.get("messages", ())) and path.endswith("/messages"):
        from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming as Params
    elif path.endswith("/messages"):
        from anthropic.types.message_create_params import MessageCreateParamsStreaming as Params
    elif path.endswith("/responses"):
        from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as Params
    else:
        from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Params
    adapter = ADAPTERS.get(Params) or ADAPTERS.setdefault(Params, TypeAdapter(Params))
    assert plain(adapter.validate_python(body)) == plain(body)


ADAPTERS = {}
