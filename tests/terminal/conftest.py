import pytest

from support.terminal import Terminal


@pytest.fixture
def launch(project):
    opened = []

    def launch(*words, **options):
        opened.append(Terminal(project.root, *words, **options))
        return opened[-1]

    yield launch
    for terminal in opened:
        terminal.close()


@pytest.fixture
def app(launch, server):
    app = launch()
    app.at_rest()
    return app
