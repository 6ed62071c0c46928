"""Commands that show or change a thread's settings, and what fills its window."""

import os
from collections.abc import Mapping
from typing import get_args

from treadle import ConfigError, __version__
from treadle.base.config.settings import Effort, profiles
from treadle.features import Grant
from treadle.frontends.commands import Option
from treadle.frontends.phrases import counted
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
    _set(context, "profile", name, {name: each.description for name, each in profiles(context.view.settings).items()})


def permissions(context: TerminalContext, _: str) -> None:
    settings, thread = context.view.settings, context.thread
    options: list[Option[str | Grant]] = [Option(key, f"{key}: {getattr(settings, key)}", "change") for key in MODES]
    for grant in thread.grants():
        verdict = "allowed" if grant.allowed else "denied"
        options.append(Option(grant, grant.rule, f"{verdict} {REACHES[grant.reach]} · forget"))
    if rules := [(kind, rule) for kind in ("allow", "ask", "deny") for rule in getattr(settings, kind)]:
        context.table(rules)
    if isinstance(chosen := context.pick("Permissions", options), Grant):
        thread.revoke(chosen)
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
    context.thread.configure(**changes)
    limits = {kind: changes.get(key, getattr(context.view.settings, key)) for kind, key in LIMITS.items()}
    units = {"cost": "${}", "tokens": "{}", "steps": "{} a turn"}
    context.table([(kind, units[kind].format(limit) if limit else "no limit") for kind, limit in limits.items()])


def _set(context: TerminalContext, key: str, value: str, choices: Mapping[str, str]) -> None:
    now = getattr(context.view.settings, key)
    options = [Option(name, f"{name} (now)" if name == now else name, about) for name, about in choices.items()]
    value = value or context.pick(f"Choose the {key}", options)
    context.thread.configure(**{key: value})
    context.say(f"The {key} is now {value}.")


def show_context(context: TerminalContext, _: str) -> None:
    used, pins, summary = context.thread.context()
    context.say(f"{used.tokens:,} of {used.window:,} tokens. Compaction starts at {used.compact_at:,}.")
    for part, tokens in used.parts.items():
        figures = f"  {part:14}{tokens:>9,}  "
        bar = max(0, min(MAX_BAR_CELLS, context.columns - len(figures)))
        filled = round(bar * tokens / used.tokens)
        context.show([figures + cyan("━" * filled) + dim("─" * (bar - filled))])
    context.table([("pinned", note) for note in pins])
    context.say(summary and f"\n{summary}")


def pin(context: TerminalContext, note: str) -> None:
    if note or not (pins := context.thread.context()[1]):
        context.thread.pin(note or context.ask("What should the model never lose?"))
        context.say("Pinned. The model keeps it word for word, through every compaction.")
    else:
        context.thread.pin(context.pick("Unpin which note?", [Option(pin, pin) for pin in pins]), pinned=False)
        context.say("Unpinned.")


def usage(context: TerminalContext, _: str) -> None:
    state = context.thread.view()
    used = state.usage
    rows = [
        ("turns", f"{state.turns:,}, in {state.steps:,} steps"),
        ("input", f"{used.input_tokens:,} tokens, {used.cached_tokens / (used.input_tokens or 1):.0%} cached"),
        ("output", f"{used.output_tokens:,} tokens, {used.reasoning_tokens:,} of them reasoning"),
        ("cost", "unknown" if used.cost is None else dollars(used.cost)),
    ]
    context.table(rows)


def memory(context: TerminalContext, note: str) -> None:
    notes, file = context.thread.memory(note)
    context.say(f"{notes.strip() or 'Nothing is remembered yet.'}\n\nThe notes are in {file}")


def until(context: TerminalContext, command: str) -> None:
    if command:
        context.thread.configure(until=None if command == "off" else command)
    if (goal := command or context.view.settings.until or "off") == "off":
        context.say("There is no check. Set one with /until COMMAND, such as: /until pytest -q")
    else:
        context.say(f"The model now works on until this passes: {goal}\n/until off ends that.")


def add_dir(context: TerminalContext, name: str) -> None:
    name = name or context.ask("Which folder may commands write to?")
    if not (folder := (context.view.cwd / os.path.expanduser(name.strip("'\""))).resolve()).is_dir():
        raise ConfigError(f"There is no folder {folder}.")
    context.thread.configure(writable_roots=[str(folder)])
    context.say(f"This thread may now write to {folder}. Undo does not reach there.")


def status(context: TerminalContext, _: str) -> None:
    view = context.thread.view()
    settings, cost = view.settings, view.usage.cost
    rows = {
        "thread": f"{view.title} ({view.id if view.journal_path else 'ephemeral'})",
        "process": f"{view.pid}, " + ("which outlives this window" if view.hosted else "which is not a host"),
        "folder": str(view.cwd),
        "branch": context.app.surroundings.branch,
        "model": f"{view.model or 'none'} {settings.effort or ''}",
        "profile": view.profile,
        "sandbox": f"{view.sandbox_mode}, approval {settings.approval}",
        "also writes": ", ".join(settings.writable_roots),
        "reaches": ", ".join(settings.allow_hosts),
        "until": settings.until,
        "context": view.model and f"{context.view.context_tokens:,} of {view.window:,} tokens",
        "spent": f"{counted(view.steps, 'step')}, {'cost unknown' if cost is None else dollars(cost)}",
        "jobs": ", ".join(context.session.jobs.values()),
        "version": __version__,
    }
    context.table([(name, value) for name, value in rows.items() if value])
