"""Times the terminal app in a pty, beside Codex and pi, on one scripted model. It needs Linux, for /proc.

Three moments of the launch are timed, since an app can show letters before it can do anything with them:

- first echo: a typed letter shows. Treadle does this while its editor is still loading.
- editing: a letter typed after Backspace shows, so the real editor is there.
- ready: the prompt edits and the model's name is on the screen, so the settings and the thread have loaded.
"""

import random
import time

from harness import agents, projects, report
from harness.measure import median_ms
from harness.screen import PROBES, Pty
from harness.stage import staged
from harness.wire import Reply

WORDS_A_SECOND = 1_000


def markdown(words):
    """Prose, lists, code and a table in each section."""
    rng = random.Random(1)
    vocabulary = ("the", "parser", "reads", "each", "token", "and", "keeps", "its", "position", "for", "errors")

    def say(count):
        return " ".join(rng.choices(vocabulary, k=count))

    text = ""
    while len(text.split()) < words:
        code = "".join(
            f'def step_{number}(text):\n    return text.split("{say(1)}")  # {say(3)}\n' for number in range(4)
        )
        text += (
            f"## {say(3)}\n\n{say(30)} **{say(2)}** {say(20)} `{say(1)}` {say(20)}.\n\n{say(60)}.\n\n"
            + "".join(f"- {say(10)}\n" for _ in range(4))
            + f"\n```python\n{code}```\n\n| name | meaning |\n|---|---|\n| {say(1)} | {say(4)} |\n\n"
        )
    return text


def ask(app, model, answer):
    reply = Reply(f"{answer}\n\nFINISHED{(mark := time.monotonic_ns())}\n")
    model.follow(lambda _: reply, deltas_a_second=WORDS_A_SECOND)
    app.send("go")
    app.wait_for(f"FINISHED{mark}")


def launching(command, stage, rounds):
    launches = []
    for _ in range(rounds + 1):
        with Pty(command, stage.project) as app:
            echo = app.seconds_to_show(PROBES[0])
            app.rest(0.5)
        with Pty(command, stage.project) as app:
            editing = app.seconds_to_show(f"{PROBES[0]}\x7f{PROBES[1]}")
            launches.append((echo, editing, max(editing, app.seconds_to_name_model())))
            app.rest(0.5)
    moments = zip(("first echo", "editing", "ready"), *launches[1:], strict=True)  # the first launch fills caches
    return {f"Launch to {name}, ms": median_ms(times) for name, *times in moments}


def working(command, stage, *, quick, long_thread):
    keys, idle, words, turns = (5, 1, 1_000, 20) if quick else (15, 3, 10_000, 1_000)
    figures = {}
    with Pty(command, stage.project) as app:
        app.seconds_to_show(PROBES[0])
        app.rest(2)
        app.type("\x15")
        ask(app, stage.model, "Hello.")
        app.rest(2)
        figures["Key echo after one turn, ms"] = app.echo_seconds(keys) * 1000

        before = app.cpu_seconds()
        app.rest(idle)
        figures["CPU at rest, %"] = (app.cpu_seconds() - before) / idle * 100

        before = app.cpu_seconds()
        ask(app, stage.model, markdown(words))
        app.rest(1)
        figures[f"CPU to stream {words:,} words, ms"] = (app.cpu_seconds() - before) * 1000

        if long_thread:
            for _ in range(turns):
                ask(app, stage.model, "Hello.")
            app.rest(1)
            figures[f"Key echo after {turns:,} turns, ms"] = app.echo_seconds(keys) * 1000
    return figures


def measure(configure, program, *, quick):
    with staged() as stage:
        projects.git(stage.project, "init")
        command = configure(stage, program).terminal
        figures = launching(command, stage, 1 if quick else 3)
        return figures | working(command, stage, quick=quick, long_thread=configure is agents.treadle)


def main():
    options = report.parser(__doc__, peers=True).parse_args()
    apps = {
        "Treadle": (agents.treadle, agents.TREADLE),
        "Codex": (agents.codex, options.codex),
        "pi": (agents.pi, options.pi),
    }
    results = {name: measure(*app, quick=options.quick) for name, app in apps.items() if app[1]}
    report.table("Measure", *results)
    for name in results["Treadle"]:
        report.row(name, *(figures.get(name, "not run") for figures in results.values()))


if __name__ == "__main__":
    main()
