"""What the page's forms do. Each is a command of the host protocol."""

from typing import NamedTuple
from urllib.parse import unquote

from treadle import Agent, ConfigError, TreadleError
from treadle.errors import LandConflict
from treadle.frontends.phrases import counted
from treadle.frontends.web.screens import projects
from treadle.host import Background


class Outcome(NamedTuple):
    """What to tell the user, and the screen to go to, if another."""

    notice: str = ""
    screen: str = ""


class Actions:
    def __init__(self, agent: Agent, background: Background) -> None:
        self._agent, self._background = agent, background

    def start(
        self,
        text: str,
        folder: str,
        model: str = "",
        until: str = "",
        max_cost: float | None = None,
        copy: bool = False,
    ) -> Outcome:
        if folder not in projects(self._agent):
            raise ConfigError(f"{folder} is not a known project. Run `treadle` there once.")
        settings = {"model": model or None, "until": until or None}
        id = Background(folder).start(text, worktree=copy, max_cost=max_cost, **settings)  # type: ignore[arg-type]
        return Outcome(screen=f"/threads/{id}")

    def send(self, id: str, text: str, place: str = "", line: str = "") -> Outcome:
        """A message, or a comment on the `line` at a `place` in a diff."""
        steered = self._background.send(id, f"About {place}:\n> {line}\n\n{text}" if place else text)
        if steered and self._background.status(id).state == "waiting":
            return Outcome("The agent gets it once you have answered.")
        return Outcome("The agent gets it at its next step." if steered else "Sent to the agent." if place else "")

    def answer(self, id: str, prompt: str, choice: str = "", text: str = "", deny: bool = False) -> Outcome:
        """With `deny`, the text cannot be taken for a choice, even if it is "always"."""
        self._background.answer(id, f"No. {text}" if deny else choice or text, prompt_id=prompt)
        return Outcome()

    def stop(self, id: str) -> Outcome:
        self._background.stop(id)
        return Outcome("Stopped.")

    def resume(self, id: str) -> Outcome:
        self._background.start(resume=id)
        return Outcome()

    def undo(self, id: str, shown: str, to: str = "", uncertain: tuple[str, ...] = (), talk: bool = False) -> Outcome:
        """An undo, or with no point a redo, if it would still do what the preview has `shown`."""
        with self._background.attach(id) as client:
            now = client.undo(to, preview=True) if to else client.redo(preview=True)
            if now.describe() != unquote(shown):
                raise TreadleError("The files have changed since this preview, so nothing was done. Reload the page.")
            done = client.undo(to, uncertain=uncertain, conversation=talk) if to else client.redo()
        left = ", ".join(caveat.path for caveat in (*done.uncertain, *done.conflicts, *done.lost))
        said = f"{'Undid' if to else 'Redid'} the changes to {counted(len(done.changes), 'file')}."
        return Outcome(f"{said} Left alone: {left}" if left else said, f"/threads/{id}/changes")

    def land(self, id: str, branch: bool = False) -> Outcome:
        try:
            landed = self._background.land(id, branch=branch)
        except LandConflict as conflict:
            ways = "“Update the copy” has the agent resolve that."
            if conflict.can_branch:
                ways += " “Land on a branch” leaves the merge to you."
            raise TreadleError(f"{conflict} {ways}") from None
        where = f"on the branch {landed.branch}" if landed.branch else "in the project"
        said = f"Landed {counted(len(landed.changes), 'file')} {where}."
        return Outcome(" ".join([said, *landed.notices]), f"/threads/{id}")

    def resolve(self, id: str) -> Outcome:
        said = "The agent is resolving the conflicts." if self._background.resolve(id) else "The copy is up to date."
        return Outcome(said, f"/threads/{id}")

    def discard(self, id: str) -> Outcome:
        self._background.discard(id)
        return Outcome("Discarded the copy.", f"/threads/{id}")
