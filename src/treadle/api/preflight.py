"""The reasons to refuse a turn, found before the settings that come with it are saved."""

from typing import Any, TypedDict

from treadle.base.config.settings import Settings
from treadle.kernel.errors import ConfigError
from treadle.kernel.state import State
from treadle.limits.output import OutputShape
from treadle.models.registry import Models
from treadle.runtime.budget import known_rate
from treadle.runtime.terms import CHOICES, model_name

MAX_PROMPT_CHARACTERS = 10_000_000


class TurnInput(TypedDict):
    prompt: str
    has_images: bool
    output: Any


def check_settings(models: Models, state: State, settings: Settings, *, chooses_model: bool = False) -> None:
    """Raise `ConfigError` if the model cannot be used, or the cap on cost cannot be kept with it."""
    model = models.resolve(model_name(settings, chosen=chooses_model or bool(CHOICES.get(state).get("model"))))
    if settings.max_cost is not None:
        known_rate(models, model)


def check_input(state: State, turn: TurnInput, *, unfinished: bool) -> None:
    """Raise `ConfigError` if a turn cannot take this. `unfinished` says that there is work which `state` hides."""
    check_length(turn["prompt"])
    if turn["output"] is not None:
        OutputShape(turn["output"])
    if not (turn["prompt"].strip() or turn["has_images"] or unfinished or state.queued):
        require_interrupted(state)


def check_length(prompt: str) -> None:
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise ConfigError(
            f"A prompt may hold {MAX_PROMPT_CHARACTERS:,} characters. Put the text in a file, and name it."
        )


def require_interrupted(state: State, *, running: bool = False) -> None:
    finished = state.last_stop == "end_turn" and not (state.turn_id or state.queued)
    if running or not state.messages or finished:
        raise ConfigError("The prompt is empty, and there is no interrupted turn to go on with.")
