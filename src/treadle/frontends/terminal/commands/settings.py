"""Commands that show or change a thread's settings, and what fills its window."""

from collections.abc import Mapping
from typing import get_args

from treadle import __version__
from treadle.base.config.settings import Effort, profiles
from treadle.features import Grant
from treadle.frontends.commands import Option
from treadle.frontends.phrases import counted, dollars
from treadle.frontends.terminal.command_context import TerminalContext
from treadle.frontends.terminal.layout import cyan, dim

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
