"""Times each wire protocol over loopback, from `provider.stream` to its last chunk, on small and large inputs."""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

from treadle import Agent, CancelToken, Request, ToolSpec
from treadle.kernel.messages import Message, Text, ToolCall, ToolResult, answer, new_id, note

APIS = ("chat", "responses", "anthropic", "gemini", "ollama")
TOOLS = [ToolSpec("write", "Write a file.", {"type": "object"})]
CODE = 'def f(x):\n    return {"a": x[0] < 1}\n'
DELTAS, CALL_BYTES, PIECE = 30_000, 1_000_000, 40


def chat(texts, pieces):
    for text in texts:
        yield {"id": "c", "object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": text}}]}
    for number, piece in enumerate(pieces):
        function = {"name": None if number else "write", "arguments": piece}
        yield {"choices": [{"delta": {"tool_calls": [{"index": 0, "function": function}]}}]}
    yield {"choices": [{"delta": {}, "finish_reason": "stop"}]}


def responses(texts, pieces):
    for text in texts:
        yield {"type": "response.output_text.delta", "output_index": 0, "item_id": "m", "delta": text}
    if pieces:
        item = {"type": "function_call", "call_id": "c", "name": "write"}
        yield {"type": "response.output_item.added", "output_index": 1, "item": item}
    for piece in pieces:
        yield {"type": "response.function_call_arguments.delta", "output_index": 1, "delta": piece}
    yield {"type": "response.completed", "response": {}}


def anthropic(texts, pieces):
    for text in texts:
        yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
    if pieces:
        yield {"type": "content_block_start", "index": 1, "content_block": {"type": "tool_use", "name": "write"}}
    for piece in pieces:
        yield {"type": "content_block_delta", "index": 1, "delta": {"type": "input_json_delta", "partial_json": piece}}
    yield {"type": "message_stop"}


def gemini(texts, pieces):
    call = [{"functionCall": {"name": "write", "args": json.loads("".join(pieces))}}] if pieces else []
    for part in [*({"text": text} for text in texts), *call]:
        yield {"candidates": [{"content": {"role": "model", "parts": [part]}}]}
    yield {"candidates": [{"finishReason": "STOP"}]}


def ollama(texts, pieces):
    for text in texts:
        yield {"model": "m", "message": {"role": "assistant", "content": text}, "done": False}
    if pieces:
        yield {"message": {"tool_calls": [{"function": {"name": "write", "arguments": json.loads("".join(pieces))}}]}}
    yield {"done": True}


def stream(api, deltas=0, call_bytes=0):
    arguments = json.dumps({"content": CODE * (call_bytes // len(CODE))}) if call_bytes else ""
    pieces = [arguments[at : at + PIECE] for at in range(0, len(arguments), PIECE)]
    frame = "{}\n" if api == "ollama" else "data: {}\n\n"
    return "".join(frame.format(json.dumps(event)) for event in globals()[api](["word "] * deltas, pieces)).encode()


def serve(server, body):
    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            reply = b"{}" if self.path.endswith("/show") else body
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(reply), reply))

    server.RequestHandlerClass = Handler
    server.serve_forever()


def one_round(size):
    call = ToolCall(new_id(), "write", "{}")
    result = ToolResult(call.id, "success", CODE * (size // len(CODE)))
    return [Message(new_id(), "assistant", (Text("Next."), call)), answer(result)]


def milliseconds(api, repeats, rounds=0, deltas=1, call_bytes=0):
    """The median of a step that adds one round to a history of `rounds`. The server is another process."""
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server, tempfile.TemporaryDirectory() as home:
        body = stream(api, deltas, call_bytes)
        process = multiprocessing.get_context("fork").Process(target=serve, args=(server, body), daemon=True)
        process.start()
        url = f"http://127.0.0.1:{server.server_port}"
        provider = {"api": api, "base_url": url, "models": {"m": {"context_window": 1_000_000}}}
        history, times = [note("go"), *(message for _ in range(rounds) for message in one_round(4000))], []
        with Agent(home, home=home, providers={"bench": provider}) as agent:
            model = agent.models.resolve("bench/m")
            for _ in range(repeats + 1):
                history += one_round(100)
                began = time.perf_counter()
                chunks = list(model.provider.stream(Request(model, "Be brief.", history, TOOLS), CancelToken()))
                times.append((time.perf_counter() - began) * 1000)
        process.terminate()
    assert sum(len(chunk.text) for chunk in chunks if type(chunk).__name__ == "TextDelta") == 5 * deltas
    assert sum(isinstance(chunk, ToolCall) for chunk in chunks) == bool(call_bytes)
    return statistics.median(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="measure each case once")
    repeats = 1 if parser.parse_args().quick else 15
    cases = {
        "Short reply": {},
        "1.6 MB of history": {"rounds": 400},
        "300 deltas": {"deltas": DELTAS // 100},
        "30,000 deltas": {"deltas": DELTAS},
        "100 kB call": {"call_bytes": CALL_BYTES // 10},
        "1 MB call": {"call_bytes": CALL_BYTES},
    }
    print(f"| Protocol, ms | {' | '.join(cases)} |\n|---|{'---:|' * len(cases)}")
    for api in APIS:
        print(f"| {api} | {' | '.join(f'{milliseconds(api, repeats, **case):.1f}' for case in cases.values())} |")


if __name__ == "__main__":
    main()
