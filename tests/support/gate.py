import threading

from treadle import Call, tool


class Gate:
    """A tool that runs until the test lets it go."""

    def __init__(self, name="gate", **traits):
        self.entered, self.release = threading.Event(), threading.Event()

        def wait(call: Call) -> str:
            self.entered.set()
            call.cancel.wait(self.release)
            return name

        self.tool = tool(name=name, **traits)(wait)
