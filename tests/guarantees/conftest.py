from editors.conftest import open_editor as open_editor
from terminal.conftest import launch as launch
