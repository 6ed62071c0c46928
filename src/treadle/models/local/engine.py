"""The engine's process: fetches the model if need be, loads it, and answers until its input ends."""

import select
import sys
from pathlib import Path

import msgspec

from treadle.kernel.errors import ProviderError, TreadleError
from treadle.models.local.generation import Generator
from treadle.models.local.link import Ask, Failed, Ready, Report, Start, Working
from treadle.models.local.weights import obtain


def main() -> None:
    start = msgspec.json.decode(sys.argv[1], type=Start)
    try:
        file = obtain(start.sources, Path(start.store), lambda message: _send(Working(message)))
        generator = Generator(file, start.window)
    except (TreadleError, OSError) as error:
        _send(Failed(str(error)))
        return
    _send(Ready())
    # Unbuffered, so that `select` sees an interruption that came right behind its request.
    with open(0, "rb", buffering=0) as requests:
        for line in filter(bytes.strip, requests):
            try:
                for report in generator.answer(msgspec.json.decode(line, type=Ask), _interrupted):
                    _send(report)
            except ProviderError as error:
                _send(Failed(str(error), error.fault))


def _interrupted() -> bool:
    return bool(select.select([0], [], [], 0)[0])


def _send(report: Report) -> None:
    # On a line of its own, whatever a library has left unfinished on the same pipe.
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(report) + b"\n")
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
