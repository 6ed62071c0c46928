"""What fills the model's window, and what it has cost."""

from treadle import Compaction, Memory
from treadle.frontends.terminal.command_context import CommandContext
from treadle.frontends.terminal.device.style import cyan, dim
from treadle.frontends.terminal.input.menu import Option
from treadle.frontends.terminal.render.status import dollars

LONGEST_BAR = 20


def compact(desk: CommandContext, focus: str) -> None:
    desk.thread.feature(Compaction).compact(focus)


def context(desk: CommandContext, _: str) -> None:
    compaction = desk.thread.feature(Compaction)
    used = compaction.usage()
    desk.say(f"{used.tokens:,} of {used.window:,} tokens. Compaction starts at {used.compact_at:,}.")
    for part, tokens in used.parts.items():
        figures = f"  {part:14}{tokens:>9,}  "
        bar = max(0, min(LONGEST_BAR, desk.columns - len(figures)))
        filled = round(bar * tokens / used.tokens)
        desk.show([figures + cyan("━" * filled) + dim("─" * (bar - filled))])
    desk.table([("pinned", note) for note in compaction.pins])
    desk.say(compaction.summary and f"\n{compaction.summary}")


def pin(desk: CommandContext, note: str) -> None:
    compaction = desk.thread.feature(Compaction)
    if note or not compaction.pins:
        compaction.pin(note or desk.ask("What should the model never lose?"))
        desk.say("Pinned. The model keeps it word for word, through every compaction.")
    else:
        compaction.unpin(desk.pick("Unpin which note?", [Option(pin, pin) for pin in compaction.pins]))
        desk.say("Unpinned.")


def usage(desk: CommandContext, _: str) -> None:
    state = desk.thread.state
    used = state.usage
    desk.table(
        [
            ("turns", f"{state.turns:,}, in {state.steps:,} steps"),
            ("input", f"{used.input_tokens:,} tokens, {used.cached_tokens / (used.input_tokens or 1):.0%} cached"),
            ("output", f"{used.output_tokens:,} tokens, {used.reasoning_tokens:,} of them reasoning"),
            ("cost", "unknown" if used.cost is None else dollars(used.cost)),
        ]
    )


def memory(desk: CommandContext, note: str) -> None:
    notes = desk.thread.feature(Memory)
    if note:
        notes.add(note)
    desk.say(f"{notes.text.strip() or 'Nothing is remembered yet.'}\n\nThe notes are in {notes.path}")
