"""Points Treadle and its peers at a stage's model. Each function writes the settings and says how to launch."""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from harness.model import NAME, WINDOW

TREADLE = str(Path(sys.executable).with_name("treadle"))


class Launch(NamedTuple):
    terminal: list[str]
    one_turn: list[str]
    """The prompt follows it."""


def _write_settings(stage, variable, path, text):
    (file := stage.home / path).parent.mkdir(exist_ok=True)
    file.write_text(text)
    os.environ[variable] = str(file.parent)  # the stage puts the environment back


def treadle(stage, program=TREADLE, api="chat", more=f"working_window = {WINDOW}"):
    settings = (
        f'model = "bench/{NAME}"\n{more}\n'
        f'[providers.bench]\napi = "{api}"\nbase_url = "{stage.model.url}/v1"\n'
        f"models.{NAME}.context_window = {WINDOW}\n"
    )
    _write_settings(stage, "TREADLE_HOME", "treadle/config.toml", settings)
    return Launch([program], [program, "exec"])


def codex(stage, program):
    settings = (
        f'model = "{NAME}"\nmodel_provider = "bench"\nmodel_context_window = {WINDOW}\n'
        "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\n"
        f'model_providers.bench = {{name = "bench", base_url = "{stage.model.url}/v1", wire_api = "responses"}}\n'
        f'[projects."{stage.project}"]\ntrust_level = "trusted"\n'
    )
    _write_settings(stage, "CODEX_HOME", "codex/config.toml", settings)
    # A shared server would go uncounted, and outlive the run.
    return Launch([program, "--no-daemon"], [program, "exec", "--sandbox", "workspace-write"])


def pi(stage, program):
    models = [{"id": NAME, "contextWindow": WINDOW}]
    provider = {"api": "openai-completions", "baseUrl": f"{stage.model.url}/v1", "apiKey": "none", "models": models}
    _write_settings(stage, "PI_CODING_AGENT_DIR", "pi/models.json", json.dumps({"providers": {"bench": provider}}))
    os.environ.update(PI_OFFLINE="1", PI_TELEMETRY="0")
    command = [program, "--model", f"bench/{NAME}"]
    return Launch(command, [*command, "--print"])
