"""A history is prepared and encoded as it grows. That must give what doing it all at once gives."""

import random

import pytest

from treadle import Image
from treadle.base.config.settings import ModelSettings, ProviderSettings
from treadle.events import Message, Reasoning, Text, ToolCall, ToolResult
from treadle.extend import Model, Request
from treadle.kernel import history
from treadle.kernel.history import Preparer, prepare
from treadle.models.endpoint import Endpoint
from treadle.models.protocols import anthropic, chat, gemini, ollama, responses


def histories(dice):
    """Each is the one before with more messages, with one lost, or with its end taken back."""
    messages, unanswered = [Message("first", "user", (Text("go"),))], []
    for number in map(str, range(40)):
        roll = dice.random()
        if roll < 0.35:
            calls = [ToolCall(f"c{number}x{n}", "read", "{}") for n in range(dice.randrange(3))]
            thought = [Reasoning("hm")] * (dice.random() < 0.2)
            messages.append(Message(number, "assistant", (*thought, Text("so"), *calls), origin=dice.choice("aaab")))
            unanswered += [call.id for call in calls]
        elif roll < 0.5:
            messages.append(Message(number, "user", (dice.choice([Text("and"), Image("image/png", b"x")]),), "note"))
        elif roll < 0.55 and len(messages) > 1:
            del messages[dice.randrange(1, len(messages)) if dice.random() < 0.5 else slice(-1, None)]
        while unanswered and dice.random() < 0.9:
            messages.append(Message(f"r{unanswered[0]}", "tool", (ToolResult(unanswered.pop(0), "success", "ok"),)))
        yield tuple(messages)


@pytest.mark.parametrize("protocol", [anthropic, chat, gemini, ollama, responses])
def test_a_growing_history_is_sent_as_if_it_were_new(protocol):
    def writer():
        return protocol.Writer(Endpoint.named("mine", ProviderSettings(base_url="http://x")), "m", ModelSettings())

    for dice in map(random.Random, range(30)):
        preparer, growing, model = Preparer(), writer(), Model("a", None, 100_000)
        for messages in histories(dice):
            name, images = dice.choice("aaaaaaab"), dice.random() < 0.9
            prepared = preparer.prepare(messages, name, images=images)
            request = Request(model, "system", prepared, purpose="step", cache_key="thread")

            assert list(prepared) == prepare(messages, name, images=images)
            assert growing.write(request) == writer().write(request)


def test_a_start_that_had_to_be_reordered_is_not_prepared_again(monkeypatch):
    reply = Message("r", "assistant", (ToolCall("a", "read", "{}"), ToolCall("b", "read", "{}")), origin="m")
    messages = (reply, *(Message(id, "tool", (ToolResult(id, "success", "ok"),)) for id in "ba"))
    more, seen, preparer = Message("u", "user", (Text("and"),)), [], Preparer()
    preparer.prepare(messages, "m", images=True)
    monkeypatch.setattr(history, "prepare", lambda new, *_, **__: seen.append(new) or new)

    prepared = preparer.prepare((*messages, more), "m", images=True)

    assert ([message.id for message in prepared], seen) == (["r", "a", "b", "u"], [(more,)])
