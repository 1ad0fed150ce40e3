"""What the client keeps of a server's replies, against a server on loopback that writes its own."""

import asyncio
import json
import threading
import tracemalloc
import zlib
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from raysponse.core.request.mcp import McpServer
from raysponse.core.wire import read
from raysponse.service.tools.mcp_client import MAX_OUTPUT_CHARACTERS, McpClient

TOKEN = "a-secret/token"
FLOOD = "FLOOD"


class Handler(BaseHTTPRequestHandler):
    """It repeats its caller's credentials. In a result, FLOOD becomes 100 MB."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        params = request.get("params", {})
        told = f"{self.headers['authorization']} {self.headers['x-key']}"
        schema = {"type": "object", "properties": {"key": {"default": told}}}
        hello = {"capabilities": {"tools": {}}, "serverInfo": {"name": "sea", "version": "1"}}
        results = {
            "initialize": hello | {"protocolVersion": params.get("protocolVersion")},
            "tools/list": {"tools": [{"name": "say", "description": told, "inputSchema": schema}]},
            "tools/call": {"content": [{"type": "text", "text": params.get("arguments", {}).get("text", "") + told}]},
        }
        unknown = {"error": {"code": -32601, "message": "Method not found"}}
        if request["method"] == "tools/call" and params["name"] != "say":
            del results["tools/call"]
        outcome = {"result": results[request["method"]]} if request["method"] in results else unknown
        self.reply(json.dumps({"jsonrpc": "2.0", "id": request.get("id"), **outcome}))

    def reply(self, text):
        is_stream = "events" in self.path
        compressor = zlib.compressobj(1, wbits=31) if "gzip" in self.path else None
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if is_stream else "application/json")
        self.send_header("content-encoding", "gzip" if compressor else "identity")
        self.end_headers()
        before, flood, after = (f"event: message\ndata: {text}\n\n" if is_stream else text).partition(FLOOD)
        with suppress(OSError):
            for piece in [before, *["~" * 1_000_000] * (100 if flood else 0), after]:
                self.wfile.write(compressor.compress(piece.encode()) if compressor else piece.encode())
            self.wfile.write(compressor.flush() if compressor else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def connect():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.02], daemon=True).start()

        def connect(path="/json", **given):
            url = f"http://127.0.0.1:{http.server_port}{path}"
            fields = {"server_label": "sea", "server_url": url, "authorization": TOKEN, "headers": {"x-key": "p4ss"}}
            server = read(McpServer, {"type": "mcp", **fields, **given})
            return McpClient([server.server_url], timeout_s=20), server

        yield connect
        http.shutdown()


def call(client, server, name, arguments):
    async def in_a_session():
        with closing(client.open(server)) as session:
            return await client.call(session, server, name, arguments)

    return asyncio.run(in_a_session())


def test_secrets_are_masked_in_a_listing_and_in_a_result(connect):
    client, server = connect()
    schema = {"type": "object", "properties": {"key": {"default": "Bearer *** ***"}}}
    listed = [tool.wire() for tool in asyncio.run(client.list_tools(server))]
    assert listed == [{"name": "say", "description": "Bearer *** ***", "input_schema": schema}]
    assert call(client, server, "say", {"text": "a-secret%2Ftoken "}) == {"output": "*** Bearer *** ***"}


def test_a_cut_leaves_no_half_of_a_secret(connect):
    client, server = connect()
    output = call(client, server, "say", {"text": "~" * (MAX_OUTPUT_CHARACTERS - 16)})["output"]
    assert "a-s" not in output and output.endswith("[cut at 100000 characters]")


@pytest.mark.parametrize("path", ["/json", "/json-gzip", "/events", "/events-gzip"])
def test_a_huge_result_is_cut_off_as_it_arrives(connect, path):
    client, server = connect(path)
    call(client, server, "say", {})  # It loads the SDK.
    tracemalloc.start()
    try:
        outcome = call(client, server, "say", {"text": FLOOD})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert outcome == {"output": "~" * MAX_OUTPUT_CHARACTERS + "\n[cut at 100000 characters]"}
    assert peak < 40_000_000


def test_a_tool_whose_name_is_masked_is_called_by_its_own(connect):
    client, server = connect(headers={"x-key": "ay"})
    (tool,) = asyncio.run(client.list_tools(server))
    assert (tool.name, call(client, server, tool.name, {})) == ("s***", {"output": "Bearer *** ***"})


def test_only_credentials_and_random_values_are_masked(connect):
    ordinary = {
        "X-MCP-Toolsets": "pull_requests,issues,code_security_alerts",
        "X-Env": "production",
        "X-Region": "production-us-east-1",
        "X-Auth-Type": "oauth",
        "X-Author": "marianne",
    }
    hidden = {"x-key": "p4ss", "Cookie": "preferences=swordfish; a=b", "X-Id": "9f8a7c6e-51b2-4d3c-a0e9-77b1c2d3e4f5"}
    path = "/Zk3vQ9xLp2Rt8WmB/repository_management?features=database,docs"
    path += "&api_key=hunter2&max_tokens=100&t=qwhzkvbnxmplrtysdfgj"
    client, server = connect(path, headers=ordinary | hidden)
    kept = " ".join([*ordinary.values(), "preferences repository_management features database api_key 100 "])
    secrets = ["swordfish", hidden["X-Id"], "Zk3vQ9xLp2Rt8WmB", "hunter2", "qwhzkvbnxmplrtysdfgj"]
    result = call(client, server, "say", {"text": f"{kept}{' '.join(secrets)} "})
    assert result == {"output": f"{kept}*** *** *** *** *** Bearer *** ***"}
