"""Checks a request against the types of its vendor's SDK."""

import json
from collections.abc import Iterator


def assert_valid(path, body, vendor=""):
    """Validation drops the fields that a type does not know, so nothing may go missing.

    A `vendor` with no SDK of its own, such as DeepSeek, tells its users to take OpenAI's.
    """
    from pydantic import TypeAdapter

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items() if key != "$defs"}  # a schema is free-form
        return [plain(each) for each in value] if isinstance(value, list | Iterator) else value

    if vendor in ("mistral", "openrouter", "ollama"):
        assert _kept(body, _as_model(vendor, body).model_dump(mode="json", by_alias=True)) == body
        return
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
    elif vendor == "groq":
        from groq.types.chat.completion_create_params import CompletionCreateParams as Params
    else:
        from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Params
    adapter = ADAPTERS.get(Params) or ADAPTERS.setdefault(Params, TypeAdapter(Params))
    assert plain(adapter.validate_python(body)) == plain(body)


def _as_model(vendor, body):
    if vendor == "mistral":
        from mistralai.client.models import ChatCompletionStreamRequest as Params
    elif vendor == "openrouter":
        from openrouter.components import ChatRequest as Params
    else:
        from ollama._types import ChatRequest as Params, Message

        images = ([{"value": image} for image in each.get("images", ())] for each in body["messages"])
        body = body | {"messages": [Message(**each | {"images": next(images)}) for each in body["messages"]]}
    return Params.model_validate(body)


def _kept(sent, known):
    """What a model kept of the fields that were sent, without the defaults that it added."""
    if isinstance(sent, dict):
        return {key: _kept(each, known[key]) for key, each in sent.items() if key in known}
    return list(map(_kept, sent, known)) if isinstance(sent, list) else known


ADAPTERS = {}
