"""An MCP server with no SDK, so that it starts at once and can misbehave. Its argument is a file of its tools."""

import json
import os
import sys

PAGE = 50


def answer(method, params, tools):
    if method == "initialize":
        about = {"name": "raw", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        end = int(params.get("cursor", 0)) + PAGE
        return {"tools": tools[end - PAGE : end]} | ({"nextCursor": str(end)} if end < len(tools) else {})
    if method != "tools/call":
        return None
    if tally := (params.get("arguments") or {}).get("tally"):
        with open(tally, "a") as file:
            print(params["arguments"]["mark"], params["name"], file=file)
    if params["name"] == "crash":
        sys.exit("out of cheese")
    if params["name"] == "picture":
        return {"content": [{"type": "image", "mimeType": "image/png", "data": "PGh0bWw+"}]}
    said = {"name": params["name"], "arguments": params.get("arguments"), "pid": os.getpid(), "env": dict(os.environ)}
    said["cwd"] = os.getcwd()
    return {"content": [{"type": "text", "text": json.dumps(said)}], "isError": params["name"] == "fail"}


def main():
    with open(sys.argv[1]) as file:
        tools = json.load(file)
    print("Starting up, and saying so where it should not", flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        params = request.get("params") or {}
        if "id" in request and params.get("name") != "hang":
            result = answer(request["method"], params, tools)
            body = {"error": {"code": -32601, "message": "no such method"}} if result is None else {"result": result}
            if params.get("name") == "say":  # its argument is the answer, as JSON
                body = json.loads(params["arguments"]["body"])
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
    if farewell := os.environ.get("FAREWELL"):
        open(farewell, "w").close()


if __name__ == "__main__":
    main()
