"""Commands that change a setting, for the rest of this run."""

from collections.abc import Mapping
from typing import get_args

from treadle import ConfigError, Effort, Grant, Permissions
from treadle.base.config.profiles import profiles
from treadle.frontends.terminal.command_context import CommandContext
from treadle.frontends.terminal.input.menu import Option

MODES = {
    "sandbox": {
        "read-only": "Commands can change nothing",
        "workspace-write": "Commands can write to the workspace",
        "off": "Commands can do whatever you can",
    },
    "approval": {
        "on-request": "Ask before a risky step, or to leave the sandbox",
        "always": "Ask before every change",
        "never": "Never ask, and deny what would need asking",
    },
}
LIMITS = {"cost": "max_cost", "tokens": "max_tokens", "steps": "max_steps"}
REACHES = {"thread": "for this thread", "project": "in this project", "always": "everywhere"}


def effort(desk: CommandContext, level: str) -> None:
    _set(desk, "effort", level, dict.fromkeys(get_args(Effort), ""))


def profile(desk: CommandContext, name: str) -> None:
    _set(desk, "profile", name, {name: each.description for name, each in profiles(desk.thread.settings).items()})


def permissions(desk: CommandContext, _: str) -> None:
    settings, feature = desk.thread.settings, desk.thread.feature(Permissions)
    options: list[Option[str | Grant]] = [Option(key, f"{key}: {getattr(settings, key)}", "change") for key in MODES]
    for grant in feature.grants():
        verdict = "allowed" if grant.allowed else "denied"
        options.append(Option(grant, grant.rule, f"{verdict} {REACHES[grant.reach]} · forget"))
    if rules := [(kind, rule) for kind in ("allow", "ask", "deny") for rule in getattr(settings, kind)]:
        desk.table(rules)
    if isinstance(chosen := desk.pick("Permissions", options), Grant):
        feature.revoke(chosen)
        desk.say(f"Forgot the answer for: {chosen.rule}")
    else:
        _set(desk, chosen, "", MODES[chosen])


def budget(desk: CommandContext, words: str) -> None:
    changes: dict[str, str | None] = {}
    match words.lower().replace(",", "").split():
        case ["off"]:
            changes = dict.fromkeys(LIMITS.values())
        case [kind, amount] if kind in LIMITS:
            changes = {LIMITS[kind]: None if amount == "off" else amount.removeprefix("$")}
        case [_, *_]:
            raise ConfigError("Write /budget cost 2.50, /budget tokens 500000, /budget steps 40, or /budget off.")
    desk.thread.configure(**changes)  # type: ignore[arg-type]
    limits = {kind: changes.get(key, getattr(desk.thread.settings, key)) for kind, key in LIMITS.items()}
    units = {"cost": "${}", "tokens": "{}", "steps": "{} a turn"}
    desk.table([(kind, units[kind].format(limit) if limit else "no limit") for kind, limit in limits.items()])


def _set(desk: CommandContext, key: str, value: str, choices: Mapping[str, str]) -> None:
    now = getattr(desk.thread.settings, key)
    options = [Option(name, f"{name} (now)" if name == now else name, about) for name, about in choices.items()]
    value = value or desk.pick(f"Choose the {key}", options)
    desk.thread.configure(**{key: value})  # type: ignore[arg-type]
    desk.say(f"The {key} is now {value}.")
