"""Cuts a response's bytes into payloads, however the network split them."""

from treadle.kernel.errors import ProviderError

LONGEST_LINE = 64 << 20


class Lines:
    """Newline-delimited JSON. Feed it `b""` at the end of the stream."""

    def __init__(self) -> None:
        self._open = bytearray()
        self._after_return = False

    def feed(self, data: bytes) -> list[bytes]:
        return [line for line in self._lines(data) if line.strip()]

    def _lines(self, data: bytes) -> list[bytes]:
        data = data or b"\n\n\n"  # enough to end a last line and its event, even after a lone "\r"
        if self._after_return:
            data = data.removeprefix(b"\n")
        self._after_return = data.endswith(b"\r")
        lines = data.splitlines()
        unended = lines.pop() if lines and not data.endswith((b"\n", b"\r")) else b""
        if lines:
            lines[0] = (bytes(self._open) + lines[0]).removeprefix(b"\xef\xbb\xbf")
            self._open.clear()
        self._open += unended
        if len(self._open) > LONGEST_LINE:
            raise ProviderError(f"The server sent a line of more than {LONGEST_LINE >> 20} MB.")
        return lines


class ServerSentEvents(Lines):
    """The data of each event. Every protocol repeats an event's name in its data, so names are not kept."""

    def __init__(self) -> None:
        super().__init__()
        self._data: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        payloads, gathered = [], self._data
        for line in self._lines(data):
            if line.startswith(b"data:"):
                gathered.append(line[5:])
            elif line.startswith(b"error:"):  # older versions of llama.cpp
                gathered.append(b'{"error":%s}' % line[6:])
            elif gathered and not line:
                if payload := b"\n".join(gathered).strip():
                    payloads.append(payload)
                gathered.clear()
        return payloads
