"""The mock origin of the stress run. A request's path selects how the origin misbehaves."""

import asyncio
import base64
import contextlib
import hashlib
import socket
import ssl

import frames
from peer import FLOOD, Peer, padded, small_buffer_socket, text_header

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class MockOrigin:
    """Serves HTTP on `port`, and sends endless data on `tunnel_port`, whose sockets keep the kernel's buffer sizes."""

    def __init__(self, pki):
        self.context = pki.server_context()
        self.context.set_alpn_protocols(["h2", "http/1.1"])
        self.context.num_tickets = 0
        self.listeners = small_buffer_socket(), socket.socket()
        for listener in self.listeners:
            listener.bind(("127.0.0.1", 0))
            listener.listen(4096)
            listener.setblocking(False)
        self.port, self.tunnel_port = (listener.getsockname()[1] for listener in self.listeners)
        self.limits = {}

    async def serve(self):
        async with asyncio.TaskGroup() as self.tasks:
            for listener, script in zip(self.listeners, (self.http, self.flood), strict=True):
                self.tasks.create_task(self.accept(listener, script))

    async def accept(self, listener, script):
        with listener:
            while True:
                connected, _ = await asyncio.get_running_loop().sock_accept(listener)
                self.tasks.create_task(self.run_script(Peer(connected), script))

    async def run_script(self, peer, script):
        # weir may disconnect at any point. The run checks only what its clients see.
        with contextlib.suppress(OSError, ssl.SSLError), peer.socket:
            await script(peer)

    async def flood(self, peer):
        await peer.flood()

    async def http(self, peer):
        await peer.start_tls(self.context, server_side=True)
        if peer.tls.selected_alpn_protocol() == "h2":
            return await self.http2(peer)
        while True:
            (_, target, _), fields = await peer.head()
            if "upgrade" in fields:
                return await self.websocket(peer, fields)
            if target.startswith("/flood/"):
                start = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n" % FLOOD
                await peer.send(padded(start, *map(int, target.split("/")[2:])))
                return await peer.flood()
            body = await peer.take(int(fields.get("content-length", 0)))
            reply = b"%d%s" % (len(body), b" signed" * fields.get("authorization", "").startswith("AWS4"))
            await peer.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(reply), reply))

    async def websocket(self, peer, fields):
        """Answers each message with its length."""
        accept = base64.b64encode(hashlib.sha1((fields["sec-websocket-key"] + WEBSOCKET_GUID).encode()).digest())
        head = b"HTTP/1.1 101 \r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: %s\r\n" % accept
        if offer := fields.get("sec-websocket-extensions"):
            head += b"Sec-WebSocket-Extensions: %s\r\n" % offer.encode()
        await peer.send(head + b"\r\n")
        while (message := await peer.message())[0] == 1:
            reply = b"%d" % len(message[1])
            await peer.send(text_header(len(reply), masked=False) + reply)

    async def http2(self, peer):
        """Answers each stream with the largest head and a full window of data, and grants no window of its own."""
        await peer.take(len(frames.PREFACE))
        await peer.send(frames.NO_WINDOW)
        while True:
            kind, _, stream, _ = await frames.receive(peer)
            if kind == frames.HEADERS:
                head = frames.headers(stream, {":status": "200"}, self.limits["http.response_head_bytes"])
                await peer.send(head + frames.window(stream, self.limits["http2.upstream_window_bytes"], stream == 1))
