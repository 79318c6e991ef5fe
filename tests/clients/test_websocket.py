"""Tests WebSocket sessions over TLS, with Python's `websockets` library at both ends."""

import json
import sys
import threading
from pathlib import Path

import pytest
import websockets
from harness import rest
from origin import HOST
from websockets.frames import Frame, Opcode
from websockets.server import ServerProtocol
from websockets.sync.server import ServerConnection, serve

# This code runs before each test's script, inside the sandbox.
PRELUDE = """
import sys
from websockets import ConnectionClosed
from websockets.extensions.permessage_deflate import ClientPerMessageDeflateFactory
from websockets.sync.client import connect

def compressing(path):
    offer = ClientPerMessageDeflateFactory(client_no_context_takeover=True, client_max_window_bits=None)
    return connect(sys.argv[1] + path, extensions=[offer], max_size=None)

def refused(socket, message):
    try:
        socket.send(message)
        socket.recv()
    except ConnectionClosed:
        return socket.close_code
"""


class Greeter(ServerProtocol):
    """A server protocol that sends its first message in the same write as its 101 response."""

    def send_response(self, response):
        super().send_response(response)
        self.writes[-1] += Frame(Opcode.TEXT, b"welcome").serialize(mask=False)


class Greeting(ServerConnection):
    def __init__(self, socket, protocol, *more, **options):
        protocol.__class__ = Greeter
        super().__init__(socket, protocol, *more, **options)


@pytest.fixture
def echo(pki):
    """Provides a server that sends a greeting and then echoes. `seen` lists the messages that reached it."""

    def handle(socket):
        try:
            for message in socket:
                server.seen.append(message)
                socket.send(message)
        except websockets.ConnectionClosed:
            pass

    with serve(handle, "127.0.0.1", 0, ssl=pki.server_context(), max_size=None, create_connection=Greeting) as server:
        server.seen, server.port = [], server.socket.getsockname()[1]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server


def run(weir, echo, script):
    library = Path(websockets.__file__).parents[1]
    flags = ["--ro", sys.prefix, "--ro", sys.base_prefix, "--env", f"PYTHONPATH={library}"]
    return weir.run(sys.executable, "-c", PRELUDE + script, f"wss://{HOST}:{echo.port}", flags=flags)


@pytest.mark.parametrize("protocol", ["rest", "websocket"])
def test_a_compressed_session_keeps_its_first_frame_and_outlives_the_http_timers(weir, echo, protocol):
    weir.policy(rest(echo.port, protocol=protocol), limits={"http.keep_alive": "1s"})
    script = """
import time
with compressing("/") as socket:
    assert socket.protocol.extensions, "compression was not agreed"
    assert socket.recv() == "welcome"
    for message in ["grüße, 世界", "", b"\\xff" * 100_000, "t" * (4 << 20)]:
        socket.send(message)
        assert socket.recv() == message
    time.sleep(2)
    assert socket.ping().wait(60)
    socket.send(["in ", "three ", "fragments"])
    assert socket.recv() == "in three fragments"
print(socket.close_code)
"""
    done = run(weir, echo, script)
    assert (done.stdout, done.stderr, len(echo.seen)) == ("1000\n", "", 5)


def test_the_default_offer_of_compression_is_agreed(weir, echo):
    weir.policy(rest(echo.port, protocol="websocket"))
    script = """
with connect(sys.argv[1]) as socket:
    socket.recv()
    # With context takeover, each of these would refer to the one before it.
    for message in ["again and " * 50, b"again and " * 50] * 2:
        socket.send(message)
        assert socket.recv() == message
    print([extension.name for extension in socket.protocol.extensions])
"""
    assert run(weir, echo, script).stdout == "['permessage-deflate']\n"


def test_denials_reach_the_client_the_log_and_the_summary_without_the_payload(weir, echo):
    rules = [{"allow": {"method": "GET", "path": "/**"}}, {"allow": {"method": "WEBSOCKET_TEXT", "path": "/talk"}}]
    weir.policy(rest(echo.port, protocol="websocket", rules=rules))
    script = """
for path, message in [("/listen?key=hush", "hush"), ("/talk", "hush" * (1 << 20) + "!")]:
    with compressing(path) as socket:
        socket.recv()
        print(refused(socket, message))
"""
    done = run(weir, echo, script)
    assert (done.stdout, echo.seen) == ("1008\n1009\n", [])
    assert f"denied WEBSOCKET_TEXT {HOST}:{echo.port}/listen" in done.stderr
    assert "websocket.text_message_bytes" in done.stderr
    denied, oversize = (record for record in weir.audit() if record["action"] == "Denied")
    assert denied["unmapped"]["http_method"] == "WEBSOCKET_TEXT"
    assert (oversize["class_uid"], oversize["unmapped"]["limit"]) == (4001, "websocket.text_message_bytes")
    assert "hush" not in done.stderr + json.dumps(weir.audit())


def test_a_graphql_subscription_passes_and_a_mutation_closes_the_socket(weir, echo):
    rules = [{"allow": {"method": "GET", "path": "/"}}, {"allow": {"operation_type": "subscription"}}]
    weir.policy(rest(echo.port, protocol="websocket", rules=rules))
    script = """
import json
subscribe = lambda query: json.dumps({"id": "1", "type": "subscribe", "payload": {"query": query}})
with compressing("/") as socket:
    socket.recv()
    for message in ['{"type": "connection_init"}', subscribe("subscription { builds }"), subscribe("mutation { wipe }")]:
        print(refused(socket, message))
"""
    assert run(weir, echo, script).stdout == "None\nNone\n1008\n"
    assert [json.loads(message)["type"] for message in echo.seen] == ["connection_init", "subscribe"]
