"""The settings that stay with a thread, and hold again after a resume.

Settings files are read afresh each time, so only what was given for the thread is kept: by a flag, a keyword, a
variable or `configure`. What loosens is kept only for the thread's hosts.
"""

from collections.abc import Collection
from typing import Any

from treadle.base.config.layers import Layer, merged
from treadle.base.config.settings import CAPS, RULES, SANDBOXES, Settings, profile_named
from treadle.kernel.errors import ConfigError
from treadle.kernel.state import Slot

CHOSEN = ("model", "profile", "effort")
CHOICES = Slot[Layer]("settings", Layer, {}, survives_undo=True)
"""Those of `CHOSEN` that were changed inside the thread."""
RESTRICTIONS = Slot[Layer]("restrictions", Layer, {}, survives_undo=True)
GIVEN = Slot[Layer]("given", Layer, {}, survives_undo=True)
"""All that was given to the thread's hosts. They come and go unseen, so each goes on exactly as the last."""

RESTRICTING = ("sandbox", "profile", "approval", "restricted", *RULES, *CAPS)


def model_name(settings: Settings, *, chosen: bool) -> str | None:
    """The name of the model to use. A profile's beats the setting, unless that was `chosen` inside the thread."""
    if settings.profile and not chosen:
        return profile_named(settings.profile, settings).model or settings.model
    return settings.model


def restrictions_after(kept: Layer, given: Layer, settings: Settings) -> Layer:
    """The restrictions once `given` has led to `settings`. Rules add up, and any other value replaces the old one."""
    named = merged(kept, {key: value if key in RULES else getattr(settings, key) for key, value in given.items()})
    loosest = Settings(sandbox="off", profiles=settings.profiles)
    return {key: value for key, value in named.items() if key in RESTRICTING and _tightens(key, value, loosest)}


def without(kept: Layer, lifted: Collection[str]) -> Layer:
    """What is kept, less the restrictions that are lifted."""
    if unknown := [key for key in lifted if key not in (*RESTRICTING, "all")]:
        raise ConfigError(f"`{unknown[0]}` cannot be lifted. Choose from: all, {', '.join(RESTRICTING)}.")
    return {key: value for key, value in kept.items() if key not in (RESTRICTING if "all" in lifted else lifted)}


def binding(kept: Layer, given: Layer, settings: Settings) -> Layer:
    """Those of the kept restrictions that `settings` lack, and that were not `given` anew."""
    open_ = {key: value for key, value in kept.items() if key in RULES or key not in given}
    return {key: value for key, value in open_.items() if _tightens(key, value, settings)}


def notice(restrictions: Layer) -> str:
    listed = ", ".join(f"{key} = {value!r}" for key, value in restrictions.items())
    return f"This thread keeps {listed}. To change that, resume it with another value, or with --lift SETTING."


def _tightens(key: str, value: Any, settings: Settings) -> bool:
    now = getattr(settings, key)
    if key in RULES:
        return not set(value) <= set(now)
    if not value or value == now:
        return False
    if key in CAPS:
        return now is None or value < now
    if key == "sandbox":
        return SANDBOXES.index(value) > SANDBOXES.index(now)
    if key == "profile":
        profile = profile_named(value, settings)
        held = profile_named(now or "default", settings)
        return profile.read_only or (profile.tools != ("*",) and not held.read_only)
    return key == "restricted" or value == "always"
