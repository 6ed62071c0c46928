"""A question about the conversation that does not enter it."""

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError
from treadle.kernel.history import Preparer
from treadle.kernel.messages import note
from treadle.kernel.provider import Request
from treadle.runtime.feature import Feature

ASIDE = (
    "The user asks a question on the side. Answer it briefly from what you know already, and call no tool. "
    "If your last call has no result above, it is still running.\n"
)


class Aside(Feature):
    def ask(self, question: str, cancel: CancelToken) -> str:
        """The model's answer, even during a turn. The request begins as the last step's did, so that is cached."""
        thread, state, model = self.thread, self.thread.state, self.thread.model
        if not question.strip():
            raise ConfigError("There is nothing to ask: the question is empty.")
        system, tools = (state.epoch.system, state.epoch.tools) if state.epoch else ("", ())
        history = (*state.messages, note(ASIDE + question))
        messages = Preparer().prepare(history, model.id, images=model.images)
        request = Request(model, system, messages, tools, "aside", thread.engine.id, thread.settings.effort)
        return thread.engine.side_request(request, cancel)
