"""Profiles as modes, and the model and effort as config options."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, get_args

from treadle import ConfigError, Effort, Thread
from treadle.base.config.profiles import profiles
from treadle.frontends.acp.outbound import Menu, MenuItem, Mode, Modes

UNSET = "default"
NO_MODEL = MenuItem("none", "Choose a model")


class Menus:
    def __init__(self, thread: Thread, models: Sequence[str]) -> None:
        self._thread, self._models = thread, models
        self._wanted: dict[str, Any] = {}
        """A change made during a turn takes effect at its next step, but shows at once."""

    def set(self, key: str, value: str) -> None:
        if not (menu := next((menu for menu in self.all() if menu.id == key), None)):
            raise ConfigError(f"There is no option `{key}`. Choose from: profile, model, effort.")
        if key == "model":
            value = self._thread.agent.models.resolve(value).id
        elif value not in (known := [item.value for item in menu.options]):
            raise ConfigError(f"There is no {key} `{value}`. Choose from: {', '.join(known)}.")
        change: dict[str, Any] = {key: None if (key, value) == ("effort", UNSET) else value}
        self._wanted |= change
        self._thread.configure(**change)

    def settled(self) -> None:
        """Forget the changes that have taken effect."""
        for key, value in self._wanted.copy().items():
            if getattr(self._thread.settings, key) == value:
                self._wanted.pop(key, None)

    def modes(self) -> Modes:
        known = profiles(self._thread.settings)
        current = self._wanted.get("profile") or self._thread.settings.profile
        with suppress(ConfigError):  # unless one is set it follows the model, and there may be none yet
            current = current or self._thread.profile
        modes = [Mode(name, name.capitalize(), profile.description) for name, profile in known.items()]
        return Modes(current if current in known else (current or UNSET).lower(), modes)

    def all(self) -> list[Menu]:
        modes = self.modes()
        kinds = [MenuItem(mode.id, mode.name, mode.description) for mode in modes.available_modes]
        effort = self._wanted.get("effort", self._thread.settings.effort) or UNSET
        efforts = [MenuItem(level, level.capitalize()) for level in (UNSET, *get_args(Effort))]
        return [
            Menu("profile", "Profile", "mode", modes.current_mode_id, kinds),
            self._model_menu(),
            Menu("effort", "Effort", "thought_level", effort, efforts),
        ]

    def _model_menu(self) -> Menu:
        try:
            name = self._wanted.get("model") or self._thread.model.id
            current = MenuItem(name, name)
        except ConfigError:
            current = NO_MODEL
        items = [MenuItem(name, name) for name in self._models]
        return Menu("model", "Model", "model", current.value, items if current in items else [current, *items])
