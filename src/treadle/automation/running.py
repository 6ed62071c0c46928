"""What attempts, batches and replays share as they run several threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from treadle.api.thread import log_warning
from treadle.kernel.cancel import CancelToken
from treadle.kernel.events import Event, Warned, unwrapped

Show = Callable[[Event], None]


def run_together(jobs: Sequence[Callable[[], None]], stop: CancelToken) -> None:
    """Run each job on a worker of its own. If one raises, `stop` cancels the others, whose work would be lost."""
    with ThreadPoolExecutor(len(jobs), "automation") as pool:
        try:
            for job in as_completed([pool.submit(job) for job in jobs]):
                job.result()
        finally:
            stop.cancel()


def warning_once(show: Show | None) -> Show:
    """`show`, without repeats of a warning that several threads give. With none, warnings go to the logger."""
    seen: set[str] = set()

    def show_if_new(event: Event) -> None:
        if isinstance(inner := unwrapped(event), Warned):
            if inner.message in seen:
                return
            seen.add(inner.message)
        if show:
            show(event)
        else:
            log_warning(inner)

    return show_if_new
