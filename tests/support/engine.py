"""Stands in for the local engine's process. Each prompt is its own script."""

import os
import signal
import sys

import msgspec

from treadle.kernel.events import Preparing, TextDelta
from treadle.kernel.provider import ReplyEnd
from treadle.models.local.link import Done, EngineRequest, Failed, Ready


def send(report):
    print(msgspec.json.encode(report).decode(), flush=True)


def main():
    print("a library's own words", file=sys.stderr, flush=True)
    send(Preparing("Downloading"))
    send(Ready())
    for line in filter(str.strip, sys.stdin):
        last = msgspec.json.decode(line, type=EngineRequest).messages[-1]
        match last.results[0].output if last.results else last.text:
            case "crash":
                print("out of memory", file=sys.stderr, flush=True)
                os._exit(7)
            case "fail":
                send(Failed("the template failed"))
                continue
            case "ramble":
                send(TextDelta("on and on"))
                sys.stdin.readline()
                send(TextDelta("left over"))
            case "hang":
                os.open("lifeline", os.O_WRONLY)
                signal.pause()
            case "pid":
                send(TextDelta(str(os.getpid())))
            case text:
                for letter in text:
                    send(TextDelta(letter))
        send(Done(ReplyEnd()))


if __name__ == "__main__":
    main()
