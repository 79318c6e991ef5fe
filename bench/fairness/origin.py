"""An origin that reads whatever it is sent and answers briefly, over HTTP/1.1 and WebSocket."""

import base64
import contextlib
import hashlib
import multiprocessing
import os
import socket
import threading
from collections.abc import Iterator
from io import BufferedReader

WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
DEFLATE = "permessage-deflate; client_no_context_takeover"


@contextlib.contextmanager
def serving(core: int) -> Iterator[int]:
    """Runs one in a process of its own on `core`, and gives its port."""
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        process = multiprocessing.get_context("fork").Process(target=accept, args=(listener, core))
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()


def accept(listener: socket.socket, core: int) -> None:
    os.sched_setaffinity(0, [core])
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()


def read_head(stream: BufferedReader) -> tuple[bytes, dict[bytes, bytes]]:
    """The first line, and the fields by their names in lower case."""
    first, fields = stream.readline(), {}
    while (line := stream.readline()) != b"\r\n":
        if not line:
            raise ConnectionError("the connection ended")
        name, _, value = line.partition(b":")
        fields[name.lower()] = value.strip()
    return first, fields


def serve(connection: socket.socket) -> None:
    with connection, connection.makefile("rb") as stream, contextlib.suppress(OSError):
        while True:
            _, fields = read_head(stream)
            if b"sec-websocket-key" in fields:
                return serve_websocket(connection, stream, fields[b"sec-websocket-key"])
            stream.read(int(fields.get(b"content-length", 0)))
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")


def serve_websocket(connection: socket.socket, stream: BufferedReader, key: bytes) -> None:
    accept_key = base64.b64encode(hashlib.sha1(key + WEBSOCKET_GUID).digest()).decode()
    connection.sendall(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        f"Sec-WebSocket-Accept: {accept_key}\r\nSec-WebSocket-Extensions: {DEFLATE}\r\n\r\n".encode()
    )
    while len(header := stream.read(2)) == 2:
        length = header[1] & 0x7F
        if length >= 126:
            length = int.from_bytes(stream.read(2 if length == 126 else 8))
        stream.read(4 + length)
        connection.sendall(b"\x81\x02ok")
