import pytest


class Listener:
    """Runs a turn, and keeps what the model and the user were told."""

    def __init__(self, project):
        self.project = project

    def __call__(self, prompt="go", *steps, thread=None, **options):
        model, thread = self.project.model, thread or self.project.agent(**options).thread()
        model.replies(*steps, "done")
        events = [*thread.stream(prompt)]
        assert events[-1].stop == "end_turn", events[-1].error
        request = model.requests[-1]
        self.system = request.system
        self.notes = "\n".join(message.text for message in request.messages if message.kind == "note")
        self.warnings = "\n".join(event.message for event in events if event.type == "warning")
        return self


@pytest.fixture
def told(project):
    return Listener(project)
