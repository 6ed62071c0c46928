"""Treadle as a library, talking to the scripted server over HTTP."""

from treadle import tool
from treadle.kernel.events import Warned

APIS = ("chat", "responses", "anthropic", "gemini", "ollama")


class Hosted:
    """A thread whose model is the server. It has one more tool, `mark`, which adds its argument to `marks`."""

    def __init__(self, project, **settings):
        self.marks, self.events = [], []

        @tool
        def mark(label: str, times: int = 1) -> str:
            """Make a mark."""
            self.marks += [label] * times
            return f"marked {label}"

        chosen = {"model": "test/m", "custom_providers": {}, "checkpoints": False, **settings}
        self.agent = project.agent(tools=[mark, *chosen.pop("tools", ())], **chosen)
        self.open(self.agent.thread())

    def open(self, thread):
        self.thread, self.run = thread, thread.run
        thread.listen(self.events.append)

    def resume(self):
        self.thread.close()
        self.open(self.agent.resume(self.thread.id))

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def warnings(self):
        return " ".join(event.message for event in self.seen(Warned))
