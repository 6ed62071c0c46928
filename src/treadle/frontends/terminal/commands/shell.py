"""The user's own commands, and the model's background jobs."""

from treadle import ConfigError, Jobs
from treadle.frontends.terminal.command_context import CommandContext
from treadle.frontends.terminal.device.style import dim
from treadle.frontends.terminal.input.menu import Option
from treadle.frontends.terminal.render.calls import output_lines


def run(desk: CommandContext, command: str) -> None:
    if not command:
        raise ConfigError("Write a command after the !, as in: !git status")
    output = desk.thread.feature(Jobs).run_for_user(command, desk.cancel, desk.progress)
    desk.show(output_lines(output) or [dim("No output.")])


def jobs(desk: CommandContext, _: str) -> None:
    feature = desk.thread.feature(Jobs)
    if not (found := feature.list()):
        desk.say("There are no background jobs.")
    desk.table([(f"{job.id} {job.status}", job.command) for job in found])
    if running := [Option(job.id, f"{job.id} {job.command}") for job in found if job.running]:
        feature.kill(chosen := desk.pick("Stop a job?", running))
        desk.say(f"Stopped job {chosen}.")
