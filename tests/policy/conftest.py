import pytest

from treadle import Answer


class User:
    """Gives its answers in order, then denies, and keeps each prompt."""

    def __init__(self):
        self.answers = []
        self.prompts = []

    def __call__(self, prompt):
        self.prompts.append(prompt)
        answer = self.answers.pop(0) if self.answers else "deny"
        return answer if isinstance(answer, Answer) else Answer(answer)

    def says(self, *answers):
        self.answers += answers


@pytest.fixture
def user():
    return User()


@pytest.fixture
def asking(project, user):
    """Starts a thread whose prompts `user` answers."""
    return lambda **settings: project.agent(**{"on_approval": user, "personal": True, **settings}).thread()


@pytest.fixture
def repository(project):
    project.write("a.py", "one\n")
    project.git("init", "-q")
    project.git("config", "user.name", "Test")
    project.git("config", "user.email", "test@example.com")
    project.git("add", ".")
    project.git("commit", "-qm", "first")
    return project
