"""A mock MCP tool server, built on the official SDK.

`tool_server.py LOG` serves stdio, and `tool_server.py LOG FD` serves HTTP on a listening socket.
"""

import json
import os
import socket
import sys

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("shop", log_level="CRITICAL")
reads = server.tool(annotations=ToolAnnotations(read_only_hint=True), structured_output=False)


def log(name):
    with open(sys.argv[1], "a") as file:
        print(name, file=file)


@reads
def orders(count: int, region: str = "all") -> str:
    """Lists orders."""
    log("orders")
    rows = [{"id": n, "total": n % 10, "note": None if n % 2 else "gift"} for n in range(count)]
    return json.dumps({"region": region, "results": rows})


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def typed(count: int) -> list[dict[str, int]]:
    """Lists orders, as the SDK gives a list."""
    return [{"id": n} for n in range(count)]


@reads
def variables() -> str:
    """Names the keys in this server's environment."""
    return json.dumps(sorted(name for name in os.environ if name.startswith("TEST_")))


@reads
def crash() -> str:
    """Exits."""
    os._exit(1)


@server.tool()
def refund() -> str:
    """Changes things."""
    log("refund")
    return "refunded"


if len(sys.argv) == 2:
    server.run()
else:
    web = uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical"))
    web.run([socket.socket(fileno=int(sys.argv[2]))])
