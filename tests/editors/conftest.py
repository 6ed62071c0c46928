import pytest

from support.editor import Editor


@pytest.fixture
def open_editor(project):
    editors = []

    def open_editor(*flags, **capabilities):
        editors.append(Editor(project, *flags, **capabilities))
        return editors[-1]

    yield open_editor
    for editor in editors:
        editor.leave()
        editor.check()


@pytest.fixture
def editor(server, open_editor):
    return open_editor()


@pytest.fixture
def session(editor):
    return editor.new()
