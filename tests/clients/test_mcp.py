"""Tests MCP rules with the official SDK as both client and server, in each protocol revision and transport."""

import asyncio
import json
import socket
import ssl
import threading
from contextlib import asynccontextmanager, contextmanager

import httpx2
import pytest
import uvicorn
from harness import TIMEOUT
from mcp import Client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import Context, MCPServer
from mcp.shared.exceptions import MCPError
from mcp.types import CreateMessageResult, SamplingMessage, TextContent
from origin import HOST

RULES = [
    {"allow": {"method": "tools/call", "tool": "search"}},
    {"allow": {"method": "tools/call", "tool": "create_issue", "arguments": {"repo": "acme/*"}}},
]


@contextmanager
def serving(pki, transport):
    """Runs an MCP server, and yields its port and the list of the tools that it has run."""
    server, ran = MCPServer("tools"), []

    @server.tool(description="Finds things. " * 100)
    def search(text: str) -> str:
        ran.append("search")
        return f"found {text}"

    @server.tool()
    def create_issue(repo: str) -> str:
        ran.append(repo)
        return "created"

    @server.tool()
    def send_email() -> str:
        ran.append("send_email")
        return "sent"

    @server.tool()
    async def summarise(context: Context) -> str:
        question = SamplingMessage(role="user", content=TextContent(type="text", text="Summarise it."))
        try:
            await context.session.create_message([question], max_tokens=9, related_request_id=context.request_id)
        except MCPError as error:
            return f"no summary: {error}"
        return "a summary"

    if transport == "sse":
        app = server.sse_app(sse_path="/mcp", host=HOST)
    else:
        app = server.streamable_http_app(json_response=transport == "json", host=HOST)
    tls = {"ssl_certfile": pki.certificate, "ssl_keyfile": pki.key}
    web = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1, **tls))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=web.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1], ran
        finally:
            web.should_exit = True
            thread.join()


@asynccontextmanager
async def connected(proxy, port, transport, mode, **callbacks):
    def http(**options):
        trust = ssl.create_default_context(cafile=proxy.ca)
        options["timeout"] = TIMEOUT
        return httpx2.AsyncClient(proxy=f"http://127.0.0.1:{proxy.port}", verify=trust, trust_env=False, **options)

    url = f"https://{HOST}:{port}/mcp"
    async with asyncio.timeout(TIMEOUT), http() as client:
        if transport == "sse":
            streams = sse_client(url, httpx_client_factory=http)
        else:
            streams = streamable_http_client(url, http_client=client)
        async with Client(streams, mode=mode, **callbacks) as session:
            yield session


def endpoint(port, **more):
    return {"host": HOST, "port": port, "protocol": "mcp", "enforcement": "enforce", "rules": RULES} | more


@pytest.mark.parametrize(
    ("transport", "mode"),
    [("events", "auto"), ("json", "auto"), ("events", "legacy"), ("json", "legacy"), ("sse", "legacy")],
)
def test_a_policy_of_tools_alone_serves_a_whole_session(weir, pki, transport, mode):
    async def session(proxy, port):
        async with connected(proxy, port, transport, mode) as client:
            assert (client.protocol_version >= "2026-07-28") == (mode == "auto")
            assert [tool.name for tool in (await client.list_tools()).tools] == ["search", "create_issue"]
            for tool, arguments in (("send_email", {}), ("create_issue", {"repo": "other/private"})):
                with pytest.raises(MCPError, match="weir denied .* no rule of the policy allows this tool"):
                    await client.call_tool(tool, arguments)
            assert (await client.call_tool("search", {"text": "needle"})).content[0].text == "found needle"
            await client.call_tool("create_issue", {"repo": "acme/web"})

    with serving(pki, transport) as (port, ran):
        weir.policy(endpoint(port))
        proxy = weir.proxy()
        asyncio.run(session(proxy, port))
        proxy.stop()
    assert ran == ["search", "acme/web"]
    records = [record for record in weir.audit() if "http_request" in record]
    assert [record["firewall_rule"]["type"] for record in records if record["action"] == "Denied"] == ["l7-mcp"] * 2
    ended = [record for record in records if record["http_request"]["http_method"] == "DELETE"]
    assert len(ended) == (mode == "legacy" and transport != "sse")
    assert not any(word in json.dumps(records) for word in ("needle", "other/private", "send_email"))


def test_a_new_client_falls_back_to_a_listed_revision(weir, pki):
    async def session(proxy, port):
        async with connected(proxy, port, "events", "auto") as client:
            assert client.protocol_version == "2025-11-25"
            await client.call_tool("search", {"text": "x"})

    with serving(pki, "events") as (port, ran):
        weir.policy(endpoint(port, mcp={"versions": ["2025-11-25"]}))
        asyncio.run(session(weir.proxy(), port))
    assert ran == ["search"]


@pytest.mark.parametrize("transport", ["json", "events"])
def test_an_oversize_list_is_an_error_and_the_session_goes_on(weir, pki, transport):
    async def session(proxy, port):
        async with connected(proxy, port, transport, "legacy") as client:
            with pytest.raises(MCPError):
                await client.list_tools()
            with pytest.raises(MCPError, match="weir denied"):
                await client.call_tool("send_email", {})
        assert proxy.metric('weir_limit_hits_total{limit="mcp.tool_list_bytes"}') == 1

    with serving(pki, transport) as (port, _):
        weir.policy(endpoint(port), limits={"mcp.tool_list_bytes": "1KiB"})
        asyncio.run(session(weir.proxy(), port))


def test_the_client_is_told_of_the_limit_on_a_call(weir, pki):
    async def call(proxy, port):
        async with connected(proxy, port, "json", "auto") as client:
            with pytest.raises(MCPError, match="mcp.body_bytes"):
                await client.call_tool("search", {"text": "x" * 70_000})
            assert (await client.call_tool("search", {"text": "x"})).content[0].text == "found x"

    with serving(pki, "json") as (port, ran):
        weir.policy({"host": HOST, "port": port, "protocol": "mcp", "enforcement": "enforce", "rules": RULES})
        asyncio.run(call(weir.proxy(), port))
    assert ran == ["search"]


@pytest.mark.parametrize("transport", ["events", "sse"])
@pytest.mark.filterwarnings("ignore:The sampling capability is deprecated")
def test_the_server_is_told_of_the_limit_on_a_sampled_reply(weir, pki, transport):
    lengths = [100_000, 100]

    async def sample(_context, _parameters):
        text = TextContent(type="text", text="x" * lengths.pop(0))
        return CreateMessageResult(role="assistant", content=text, model="any")

    async def call(proxy, port):
        async with connected(proxy, port, transport, "legacy", sampling_callback=sample) as client:
            return [(await client.call_tool("summarise", {})).content[0].text for _ in range(2)]

    with serving(pki, transport) as (port, _):
        weir.policy(endpoint(port, rules=[{"allow": {"method": "tools/call", "tool": "summarise"}}]))
        refused, passed = asyncio.run(call(weir.proxy(), port))
    assert "no summary: weir denied" in refused and "mcp.body_bytes" in refused
    assert passed == "a summary"
