"""Commands that show or change a thread's settings, and what fills its window."""

from collections.abc import Mapping
from typing import get_args

from treadle import Compaction, ConfigError, Memory, Permissions
from treadle.base.config.settings import Effort, profiles
from treadle.features import Grant
from treadle.frontends.commands import Option
from treadle.frontends.terminal.command_context import TerminalContext
from treadle.frontends.terminal.layout import cyan, dim
from treadle.frontends.terminal.render.status import dollars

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
MAX_BAR_CELLS = 20


def effort(context: TerminalContext, level: str) -> None:
    _set(context, "effort", level, dict.fromkeys(get_args(Effort), ""))


def profile(context: TerminalContext, name: str) -> None:
    _set(context, "profile", name, {name: each.description for name, each in profiles(context.thread.settings).items()})


def permissions(context: TerminalContext, _: str) -> None:
    settings, feature = context.thread.settings, context.thread.feature(Permissions)
    options: list[Option[str | Grant]] = [Option(key, f"{key}: {getattr(settings, key)}", "change") for key in MODES]
    for grant in feature.grants():
        verdict = "allowed" if grant.allowed else "denied"
        options.append(Option(grant, grant.rule, f"{verdict} {REACHES[grant.reach]} · forget"))
    if rules := [(kind, rule) for kind in ("allow", "ask", "deny") for rule in getattr(settings, kind)]:
        context.table(rules)
    if isinstance(chosen := context.pick("Permissions", options), Grant):
        feature.revoke(chosen)
        context.say(f"Forgot the answer for: {chosen.rule}")
    else:
        _set(context, chosen, "", MODES[chosen])


def budget(context: TerminalContext, words: str) -> None:
    changes: dict[str, str | None] = {}
    match words.lower().replace(",", "").split():
        case ["off"]:
            changes = dict.fromkeys(LIMITS.values())
        case [kind, amount] if kind in LIMITS:
            changes = {LIMITS[kind]: None if amount == "off" else amount.removeprefix("$")}
        case [_, *_]:
            raise ConfigError("Write /budget cost 2.50, /budget tokens 500000, /budget steps 40, or /budget off.")
    context.thread.configure(**changes)  # type: ignore[arg-type]
    limits = {kind: changes.get(key, getattr(context.thread.settings, key)) for kind, key in LIMITS.items()}
    units = {"cost": "${}", "tokens": "{}", "steps": "{} a turn"}
    context.table([(kind, units[kind].format(limit) if limit else "no limit") for kind, limit in limits.items()])


def _set(context: TerminalContext, key: str, value: str, choices: Mapping[str, str]) -> None:
    now = getattr(context.thread.settings, key)
    options = [Option(name, f"{name} (now)" if name == now else name, about) for name, about in choices.items()]
    value = value or context.pick(f"Choose the {key}", options)
    context.thread.configure(**{key: value})  # type: ignore[arg-type]
    context.say(f"The {key} is now {value}.")


def show_context(context: TerminalContext, _: str) -> None:
    compaction = context.thread.feature(Compaction)
    used = compaction.usage()
    context.say(f"{used.tokens:,} of {used.window:,} tokens. Compaction starts at {used.compact_at:,}.")
    for part, tokens in used.parts.items():
        figures = f"  {part:14}{tokens:>9,}  "
        bar = max(0, min(MAX_BAR_CELLS, context.columns - len(figures)))
        filled = round(bar * tokens / used.tokens)
        context.show([figures + cyan("━" * filled) + dim("─" * (bar - filled))])
    context.table([("pinned", note) for note in compaction.pins])
    context.say(compaction.summary and f"\n{compaction.summary}")


def pin(context: TerminalContext, note: str) -> None:
    compaction = context.thread.feature(Compaction)
    if note or not compaction.pins:
        compaction.pin(note or context.ask("What should the model never lose?"))
        context.say("Pinned. The model keeps it word for word, through every compaction.")
    else:
        compaction.unpin(context.pick("Unpin which note?", [Option(pin, pin) for pin in compaction.pins]))
        context.say("Unpinned.")


def usage(context: TerminalContext, _: str) -> None:
    state = context.thread.state
    used = state.usage
    rows = [
        ("turns", f"{state.turns:,}, in {state.steps:,} steps"),
        ("input", f"{used.input_tokens:,} tokens, {used.cached_tokens / (used.input_tokens or 1):.0%} cached"),
        ("output", f"{used.output_tokens:,} tokens, {used.reasoning_tokens:,} of them reasoning"),
        ("cost", "unknown" if used.cost is None else dollars(used.cost)),
    ]
    context.table(rows)


def memory(context: TerminalContext, note: str) -> None:
    notes = context.thread.feature(Memory)
    if note:
        notes.add(note)
    context.say(f"{notes.text.strip() or 'Nothing is remembered yet.'}\n\nThe notes are in {notes.path}")
