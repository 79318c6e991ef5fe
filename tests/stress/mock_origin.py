"""The origin of the stress run. A request's path says how badly it behaves."""

import asyncio
import base64
import contextlib
import hashlib
import socket
import ssl

import frames
from peer import FLOOD, Peer, narrow_socket, padded, text_header

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class FarEnd:
    """Speaks HTTP on `port`. On `tunnel_port`, whose sockets are as the kernel makes them, it only floods."""

    def __init__(self, pki):
        self.context = pki.server_context()
        self.context.set_alpn_protocols(["h2", "http/1.1"])
        self.context.num_tickets = 0
        self.listeners = narrow_socket(), socket.socket()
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
                self.tasks.create_task(self.play(Peer(connected), script))

    async def play(self, peer, script):
        # weir may hang up at any point. The run judges by what its clients see.
        with contextlib.suppress(OSError, ssl.SSLError), peer.socket:
            await script(peer)

    async def flood(self, peer):
        await peer.flood()

    async def http(self, peer):
        await peer.secure(self.context, server_side=True)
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
            said = b"%d%s" % (len(body), b" signed" * fields.get("authorization", "").startswith("AWS4"))
            await peer.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(said), said))

    async def websocket(self, peer, fields):
        """Answers each message with its length."""
        accept = base64.b64encode(hashlib.sha1((fields["sec-websocket-key"] + WEBSOCKET_GUID).encode()).digest())
        head = b"HTTP/1.1 101 \r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: %s\r\n" % accept
        if offer := fields.get("sec-websocket-extensions"):
            head += b"Sec-WebSocket-Extensions: %s\r\n" % offer.encode()
        await peer.send(head + b"\r\n")
        while (message := await peer.message())[0] == 1:
            said = b"%d" % len(message[1])
            await peer.send(text_header(len(said), masked=False) + said)

    async def http2(self, peer):
        await peer.take(len(frames.PREFACE))
        await peer.send(frames.NO_WINDOW)
        while True:
            kind, _, stream, _ = await frames.receive(peer)
            if kind == frames.HEADERS:
                head = frames.headers(stream, {":status": "200"}, self.limits["http.response_head_bytes"])
                await peer.send(head + frames.window(stream, self.limits["http2.upstream_window_bytes"], stream == 1))
