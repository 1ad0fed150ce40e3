"""Against a real MCP server on loopback."""

import asyncio
import json
import socket
import sqlite3
import threading

import pytest
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.types import ToolAnnotations
from pydantic import AnyHttpUrl
from starlette.responses import RedirectResponse

from raysponse.service.runs import runs
from raysponse.service.tools.mcp_client import McpClient
from store.databases import sql
from support.media_files import square
from support.runner import Turns
from support.scripted import scripted_server, wait_until
from support.wire import SDK_EVENT, TIDE, read_events, refusal

TOKEN = "a-secret-token"
harbour, seen = MCPServer("harbour", log_level="CRITICAL"), []


@harbour.tool(annotations=ToolAnnotations(read_only_hint=True))
def depth(port: str, context: Context) -> str:
    """How deep a port is."""
    seen.append(context.request_context.request.headers.get("authorization"))
    return f"{port} is 9 m deep"


@harbour.tool()
def dredge(port: str) -> str:
    raise ValueError("The dredger is broken")


@harbour.tool()
def survey(port: str) -> str:
    return "deep " * 2000


@harbour.tool()
async def wait(port: str, context: Context) -> str:
    seen.append(context.request_context.request.headers.get("authorization"))
    await asyncio.sleep(30)


@harbour.tool()
async def meet(port: str) -> str:
    """Returns only once it has been called twice."""
    seen.append(port)
    while len(seen) < 2:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return f"Met at {port}"


@harbour.tool()
def chart(port: str) -> Image:
    return Image(data=square(), format="png")


@harbour.custom_route("/moved", ["POST"])
async def moved(request):
    return RedirectResponse("/mcp", 307)


@pytest.fixture(scope="module")
def url():
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(harbour.streamable_http_app(), log_config=None, timeout_graceful_shutdown=1))
    (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
    wait_until(lambda: server.started)
    yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    server.should_exit = True
    thread.join()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(folder := tmp_path_factory.mktemp("mcp"), runner=Turns()) as running:
        running.folder = folder
        yield running


@pytest.fixture
def tool(server, url):
    server.service.loader.mcp = McpClient([AnyHttpUrl(f"{url}/mcp")])
    seen.clear()
    return {"type": "mcp", "server_label": "sea", "server_url": f"{url}/mcp", "require_approval": "never"}


def call(name, port="Brest"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"port": "{port}"}}}}\n</tool_call>'


def kinds(response):
    return [item["type"].removeprefix("mcp_") for item in response["output"]]


def test_tools_are_listed_called_and_answered_from_in_one_response(server, tool):
    server.say(call("sea__depth"), "Deep enough.")
    events = server.stream(tools=[tool])
    response = events[-1]["response"]
    assert [SDK_EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    assert [event["type"].removeprefix("response.mcp_") for event in events if ".mcp_" in event["type"]] == [
        *("list_tools.in_progress", "list_tools.completed", "call.in_progress"),
        *("call_arguments.delta", "call_arguments.done", "call.completed"),
    ]
    assert (kinds(response), response["output"][1]["output"]) == (
        ["list_tools", "call", "message"],
        "Brest is 9 m deep",
    )
    assert "How deep a port is." in server.prompt and "Brest is 9 m deep" in server.prompt
    assert response["usage"]["input_tokens"] > len(server.runner.job.prompt)
    assert kinds(server.create(tools=[tool], previous_response_id=response["id"])) == ["message"]


@pytest.mark.parametrize("approve", [True, False])
def test_a_call_waits_for_its_approval(server, tool, approve):
    server.say(call("sea__depth"), "Done.")
    del tool["require_approval"]
    asked = server.create(tools=[tool])
    assert (kinds(asked), seen) == (["list_tools", "approval_request"], [])
    answer = {"type": "mcp_approval_response", "approval_request_id": asked["output"][1]["id"], "approve": approve}
    response = server.create(tools=[tool], previous_response_id=asked["id"], input=[answer])
    assert (kinds(response), "9 m deep" in server.prompt) == (["call"] * approve + ["message"], approve)
    server.create(tools=[tool], input=[*asked["output"], answer, *response["output"]])
    assert len(seen) == approve


@pytest.mark.parametrize("allowed", [["depth"], {"read_only": True}])
def test_only_allowed_tools_are_offered(server, tool, allowed):
    server.say("Hello.")
    listing = server.create(tools=[tool | {"allowed_tools": allowed}])["output"][0]
    assert [one["name"] for one in listing["tools"]] == ["depth"] and "dredge" not in server.prompt


@pytest.mark.parametrize(("name", "told"), [("dredge", "Error executing tool"), ("wait", "did not answer within")])
def test_the_model_sees_a_call_that_failed(server, tool, name, told):
    server.service.loader.mcp = McpClient([AnyHttpUrl(tool["server_url"])], timeout_s=3)
    server.say(call(f"sea__{name}"), "Sorry.")
    response = server.sdk.responses.create(model="capable", input="Hi", tools=[tool])
    assert (response.output[1].status, response.output_text, told in server.prompt) == ("failed", "Sorry.", True)


def test_max_tool_calls_counts_over_the_whole_response(server, tool):
    server.say(call("sea__depth"), call("sea__depth"), "Enough.")
    response = server.create(tools=[tool], max_tool_calls=2)
    assert (kinds(response), "How deep" in server.prompt) == (["list_tools", "call", "call", "message"], False)


def test_a_result_that_fills_the_context_ends_the_response(server, tool):
    server.say(call("sea__survey"))
    response = server.create(tools=[tool])
    assert (response["status"], kinds(response)) == ("incomplete", ["list_tools", "call"])


def test_a_filter_that_says_nothing_exempts_nothing(server, tool):
    server.say(call("sea__depth"))
    assert kinds(server.create(tools=[tool | {"require_approval": {"never": {}}}]))[-1] == "approval_request"
    misspelt = server.post(tools=[tool | {"require_approval": {"never": {"toolNames": ["wait"]}}}])
    assert refusal(misspelt) == (400, "tools[0].require_approval.never.toolNames")


def test_a_call_for_the_client_ends_the_response(server, tool):
    server.say(call("sea__depth") + "\n" + call("tide"))
    assert kinds(server.create(tools=[tool, TIDE])) == ["list_tools", "function_call", "call"]


def test_secrets_reach_the_server_and_nothing_else(server, tool, caplog):
    caplog.set_level("DEBUG", "raysponse")
    server.say(call("sea__depth"), "Done.")
    secret = tool | {
        "authorization": TOKEN,
        "autorization": TOKEN,
        "headers": {"x-key": TOKEN},
        "server_url": f"{tool['server_url']}?k={TOKEN}",
    }
    events = server.stream(tools=[secret], background=True)
    store = "".join(sqlite3.connect(server.folder / "store.db").iterdump())
    assert seen == [f"Bearer {TOKEN}"] and TOKEN not in json.dumps(events) + store + caplog.text


@pytest.mark.parametrize("path", ["/other", "/mcp2", "/mcp/../other", "/mcp/..%2fother"])
def test_an_address_that_is_not_listed_is_refused(server, tool, url, path):
    assert refusal(server.post(tools=[tool | {"server_url": url + path}])) == (400, "tools")


def test_a_redirect_is_followed_only_to_what_is_listed(server, tool, url):
    server.say("Hello.")
    for listed, status in ([f"{url}/moved"], 424), ([f"{url}/moved", f"{url}/mcp"], 200):
        server.service.loader.mcp = McpClient(list(map(AnyHttpUrl, listed)))
        assert server.post(tools=[tool | {"server_url": f"{url}/moved"}]).status_code == status


@pytest.mark.parametrize("is_mid_call", [False, True])
def test_a_run_that_changes_owner_makes_no_call_twice(server, tool, monkeypatch, is_mid_call):
    def lose_owner():
        sql(
            str(server.service.database.url), "UPDATE runs SET epoch = epoch + 1, alive_until = 1 WHERE alive_until > 0"
        )

    monkeypatch.setattr(runs, "GRACE_S", 0)
    answer = " ".join(["Deep."] * 20)
    server.say(call("sea__wait" if is_mid_call else "sea__depth"), answer)
    server.runner.pause_s = 0.005
    id = server.create(tools=[tool | {"authorization": TOKEN}], background=True)["id"]
    wait_until(lambda: seen and (is_mid_call or "9 m deep" in server.prompt))
    assert TOKEN not in str(sql(str(server.service.database.url), "SELECT request FROM runs"))
    lose_owner()
    events = list(read_events(server.http.get(f"/responses/{id}?stream=true")))
    _, made, message = events[-1]["response"]["output"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (seen, message["content"][0]["text"]) == ([f"Bearer {TOKEN}"], answer)
    assert "not repeated" in made["error"]["message"] if is_mid_call else made["output"] == "Brest is 9 m deep"


def test_calls_that_are_made_together_run_at_once_and_keep_their_order(server, tool):
    server.say(call("sea__meet", "Cork") + "\n" + call("sea__meet", "Oban"), "Done.")
    output = server.stream(tools=[tool])[-1]["response"]["output"]
    assert [item["output"] for item in output[1:3]] == ["Met at Cork", "Met at Oban"]


def test_a_responses_calls_share_one_session_which_then_closes(server, tool, monkeypatch):
    sessions, open_session = [], McpClient.open
    monkeypatch.setattr(McpClient, "open", lambda *given: sessions.append(open_session(*given)) or sessions[-1])
    server.say(call("sea__depth"), call("sea__dredge"), call("sea__depth"), "Done.")
    assert kinds(server.create(tools=[tool])) == ["list_tools", "call", "call", "call", "message"]
    assert [session.is_over for session in sessions] == [True, True]  # The first is the listing's.


def test_a_run_that_changes_owner_amid_calls_keeps_their_results_and_repeats_none(server, tool, monkeypatch):
    monkeypatch.setattr(runs, "GRACE_S", 0)
    server.say("\n".join(map(call, ["sea__depth", "sea__wait", "sea__wait"])), "Done.")
    id = server.create(tools=[tool], background=True)["id"]
    with server.http.stream("GET", f"/responses/{id}?stream=true") as stream:
        next(event for event in read_events(stream) if event["type"] == "response.mcp_call.completed")
    wait_until(lambda: len(seen) == 3)
    sql(str(server.service.database.url), "UPDATE runs SET epoch = epoch + 1, alive_until = 1 WHERE alive_until > 0")
    events = list(read_events(server.http.get(f"/responses/{id}?stream=true")))
    _, first, *waits, message = events[-1]["response"]["output"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (first["output"], message["content"][0]["text"], len(seen)) == ("Brest is 9 m deep", "Done.", 3)
    assert ["not repeated" in wait["error"]["message"] for wait in waits] == [True, True]


def test_cancelling_ends_the_wait_for_a_call(server, tool):
    server.say(call("sea__wait"))
    id = server.create(tools=[tool], background=True)["id"]
    wait_until(lambda: seen)
    response = server.http.post(f"/responses/{id}/cancel", timeout=10).json()
    assert response["status"] == "cancelled" and "cancelled during" in response["output"][1]["error"]["message"]


def test_a_failure_after_a_call_is_not_retried(server, tool):
    server.say(call("sea__depth"), "x" * 200)
    server.runner.fail_at = 150
    for _ in range(2):
        reply = server.http.post("/responses", json={"input": "Hi", "tools": [tool]}, headers={"Idempotency-Key": "a"})
        assert (reply.status_code, reply.headers["x-should-retry"], len(seen)) == (424, "false", 1)
