"""A low-level connection for the stress run, which reads only on request and can stop in the middle of any message."""

import asyncio
import contextlib
import socket
import ssl
import struct

RECORD = 16 * 1024
# This is more than two sockets and a proxy can buffer.
FLOOD = 128 << 20


def small_buffer_socket():
    """Returns a socket with Ethernet's segment size and a small buffer, so back-pressure begins within kilobytes."""
    made = socket.socket()
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, RECORD)
    return made


def padded(start, size, fields):
    """Returns a head of exactly `size` bytes and `fields` fields, which begins with the lines in `start`."""
    missing = fields - start.count(b"\r\n") + 1
    share, spare = divmod(size - len(start) - 2, missing)
    lines = (b"x%03d: " % n + b"v" * (share - 8 + (n < spare)) + b"\r\n" for n in range(missing))
    return start + b"".join(lines) + b"\r\n"


class Peer:
    """One end of a TCP connection, with optional TLS in memory so that a record can be sent in part."""

    # The bytes that all peers have sent. When this stops growing, every flood has met back-pressure.
    sent = 0

    def __init__(self, connected):
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.tls, self.unread = connected, None, bytearray()
        self.loop = asyncio.get_running_loop()

    async def start_tls(self, context, **side):
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self.outgoing, **side)
        await self._with_input(self.tls.do_handshake)
        await self.send_raw(self.outgoing.read())

    async def _with_input(self, step):
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                if self.outgoing.pending:
                    await self.send_raw(self.outgoing.read())
                self.incoming.write(await self._receive())

    async def _receive(self):
        if data := await self.loop.sock_recv(self.socket, 4 * RECORD):
            return data
        raise ConnectionResetError("the peer has closed")

    def encrypt(self, data):
        if not self.tls:
            return data
        self.tls.write(data)
        return self.outgoing.read()

    async def send_raw(self, data):
        await self.loop.sock_sendall(self.socket, data)
        Peer.sent += len(data)

    async def send(self, data):
        for start in range(0, len(data), 4 * RECORD):
            await self.send_raw(self.encrypt(data[start : start + 4 * RECORD]))

    async def flood(self):
        """Sends data until the other end stops reading, and then stays blocked."""
        for _ in range(FLOOD // RECORD):
            await self.send(bytes(RECORD))
        raise AssertionError("a flood met no back-pressure")

    async def _more(self):
        data = await (self._with_input(lambda: self.tls.read(RECORD)) if self.tls else self._receive())
        if not data:
            raise ConnectionResetError("the peer has closed")
        self.unread += data

    async def take(self, length):
        while len(self.unread) < length:
            await self._more()
        taken = bytes(self.unread[:length])
        del self.unread[:length]
        return taken

    async def head(self):
        """Reads an HTTP head, and returns the words of its first line and its fields."""
        while (end := self.unread.find(b"\r\n\r\n")) < 0:
            await self._more()
        first, *lines = (await self.take(end + 4)).decode().split("\r\n")[:-2]
        return first.split(), {name.lower(): value.strip() for name, _, value in (x.partition(":") for x in lines)}

    async def response(self):
        (_, status, *_), fields = await self.head()
        return int(status), await self.take(int(fields.get("content-length", 0)))

    async def message(self):
        """Reads one WebSocket frame, and returns its opcode and payload. The run's clients mask with zeros."""
        first, second = await self.take(2)
        length = second & 127
        if length > 125:
            length = int.from_bytes(await self.take(2 if length == 126 else 8))
        await self.take(4 if second & 128 else 0)
        return first & 15, await self.take(length)

    def has_unread_data(self):
        with contextlib.suppress(BlockingIOError):
            self.socket.recv(1, socket.MSG_PEEK)
            return True
        return False

    def reset(self):
        if self.socket.fileno() >= 0:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.socket.close()


def text_header(length, first=0x81, masked=True):
    """Returns the header of a WebSocket frame with a payload of `length` bytes."""
    code, width = (length, 0) if length < 126 else (126, 2) if length < 1 << 16 else (127, 8)
    return bytes([first, code | masked << 7]) + (length.to_bytes(width) if width else b"") + bytes(4 * masked)
