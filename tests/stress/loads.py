"""The loads. Each fills some budgets and leaves them full, and checks that one more is refused as documented."""

import asyncio
import gzip
import itertools
import json
import string
import zlib

import frames
from peer import FLOOD, RECORD, padded, text_header
from rig import MANY

# What a connection may hold of a head without borrowing.
OWN = 4096
# Bytes that a held body keeps back, to send one a second so that it never falls idle.
KEPT_BACK = 120
CALL = {"jsonrpc": "2.0", "id": 1, "method": "call", "params": None}
TRY_LATER = (1013).to_bytes(2)


def start(peer, method, target, *lines):
    return "\r\n".join([f"{method} {target} HTTP/1.1", f"Host: {peer.authority}", *lines, ""]).encode()


async def get(peer, target="/"):
    await peer.send(start(peer, "GET", target) + b"\r\n")
    assert await peer.response() == (200, b"0")


async def post(rig, name, length, *lines):
    """A request whose body has yet to be sent."""
    peer = await rig.connect(name)
    await peer.send(start(peer, "POST", "/", f"Content-Length: {length}", "Content-Type: application/json", *lines))
    await peer.send(b"\r\n")
    return peer


async def upgrade(rig, name, *lines):
    peer = await rig.connect(name)
    asks = "Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13", f"Sec-WebSocket-Key: {'A' * 22}=="
    await peer.send(start(peer, "GET", "/", *asks, *lines) + b"\r\n")
    return peer


async def websocket(rig, *lines):
    peer = await upgrade(rig, "chat", *lines)
    assert (answer := await peer.response())[0] == 101, answer
    return peer


async def several(count, make):
    made = []
    for done in range(0, count, 16):
        made += await asyncio.gather(*(make() for _ in range(min(16, count - done))))
    return made


class Bystander:
    """A client of another destination, which must get every answer.

    Its next request has always begun, since at the cap an idle connection is closed to make room.
    """

    async def start(self, rig):
        self.peer, self.served = await rig.connect("bystander"), 0
        rig.peers.remove(self.peer)
        await get(self.peer)
        self.task = rig.group.create_task(self.run())
        return self

    async def run(self):
        request = start(self.peer, "GET", "/") + b"\r\n"
        await self.peer.send(request[:1])
        while True:
            await self.peer.send(request[1:] + request[:1])
            assert await self.peer.response() == (200, b"0")
            self.served += 1
            await asyncio.sleep(0.2)

    async def is_served(self, rig):
        before = self.served
        await rig.until("the bystander's answers", lambda _: self.served > before + 1)

    async def stop(self):
        self.task.cancel()
        await asyncio.wait([self.task])
        self.peer.reset()


async def caches(rig):
    """A certificate for as many hosts as are kept, and every idle upstream."""
    names = iter(MANY)

    async def visit():
        await get(peer := await rig.connect(next(names)))
        peer.reset()

    for _ in range(min(len(MANY), max(rig.limits["tls.certificate_cache"], rig.limits["egress.idle_upstreams"]))):
        await visit()


async def audit_queue(rig):
    rig.read_audit_log(False)
    peer, dropped = await rig.connect("short"), (await rig.metrics())["audit_dropped"][""]
    for _ in range(1000):
        for _ in range(32):
            await get(peer, "/" + "p" * 3900)
        if (await rig.metrics())["audit_dropped"][""] > dropped:
            return peer.reset()
    raise AssertionError("the audit queue never filled")


async def middleware_sessions(rig):
    for _ in range(rig.limits["middleware.sessions"]):
        # A preflight has one second, however busy the machine is.
        for _ in range(10):
            peer = await upgrade(rig, "watch")
            status, body = await peer.response()
            if status == 101:
                break
            assert b"middleware.preflight_timeout" in body, body
            peer.reset()
    await rig.refused(await upgrade(rig, "watch"), 403, "middleware.sessions")


async def http2(rig):
    """Every connection and stream, with the largest heads and full windows both ways."""
    limits, clients = rig.limits, []

    def request(peer):
        peer.stream += 2
        fields = {":method": "POST", ":scheme": "https", ":authority": peer.authority, ":path": "/"}
        return frames.headers(peer.stream, fields, limits["http2.header_list_bytes"])

    # Each has an upstream of its own.
    for number in range(limits["http2.connections"] // 2):
        clients.append(peer := await rig.connect(f"h2-{number % 3}", "h2 http/1.1"))
        peer.stream = -1
        await peer.send(frames.PREFACE + frames.NO_WINDOW)
        await frames.until(peer, frames.SETTINGS)
    for peer in itertools.islice(itertools.cycle(clients), limits["http2.streams"]):
        await peer.send(request(peer))
        await frames.until(peer, frames.HEADERS)
        await peer.send(frames.window(peer.stream, limits["http2.client_window_bytes"], peer.stream == 1))

    await clients[-1].send(request(clients[-1]))
    assert await frames.until(clients[-1], frames.RST_STREAM) == frames.REFUSED_STREAM.to_bytes(4)
    rig.refusals["http2.streams"] += 1
    rig.refusals["http2.stream_wait"] += 1
    late = await rig.connect("short", "h2 http/1.1")
    assert late.tls.selected_alpn_protocol() == "http/1.1"
    rig.refusals["http2.connections"] += 1
    late.reset()


async def tunnels(rig):
    async def tunnel():
        rig.spawn((await rig.connect("tunnel")).flood())

    await several(2 + rig.limits["egress.connections"] // 128, tunnel)


async def slow_reader(rig, heads):
    """An exchange in which both sides send without end, and neither reads more than a head."""
    peer, (request, response, fields) = await rig.connect("slow"), heads
    await peer.send(
        padded(start(peer, "POST", f"/flood/{response}/{fields}", f"Content-Length: {FLOOD}"), request, fields)
    )
    first, _ = await peer.head()
    assert first[1] == "200", (first, peer.unread)
    rig.spawn(peer.flood())


async def slow_readers(rig):
    """One destination's whole share. They have the largest heads for as long as the pool has room to spare."""
    limits = rig.limits
    largest = [limits[f"http.{name}"] for name in ("request_head_bytes", "response_head_bytes", "head_fields")]
    count, step = limits["egress.connections"] * limits["egress.destination_percent"] // 100, 1
    step += count // 128
    for done in range(0, count, step):
        spare = limits["memory.streams"] * 7 // 8 - (await rig.metrics())["in_use"]["memory.streams"]
        heads = largest if spare > step * 256 * 1024 else (OWN - 1024, OWN - 1024, 24)
        await several(min(step, count - done), lambda heads=heads: slow_reader(rig, heads))
    await rig.refused(await rig.ask_for("slow"), 503, "egress.destination_percent")


def many_keys(document, size):
    """`document` as `size` bytes of JSON, with its one null made an object of as many keys as fit."""
    before, after = json.dumps(document).split("null")
    keys = map("".join, itertools.product(string.ascii_letters + string.digits, repeat=4))
    members = ",".join(f'"{key}":0' for key in itertools.islice(keys, (size - len(before + after) - 2) // 9))
    return f"{before}{{{members}}}{after}".ljust(size).encode()


class Bodies:
    """The largest body or message of each kind, in turn, until `memory.bodies` is full. Then every line is."""

    def __init__(self, rig):
        self.rig, self.limits, self.held = rig, rig.limits, []
        self.text, self.payload = (
            self.limits[row] for row in ("websocket.text_message_bytes", "middleware.payload_bytes")
        )
        query = {"query": "{" + "a " * (self.limits["graphql.tokens"] // 2 - 2) + "}", "variables": None}
        self.call = many_keys(CALL, self.limits["json_rpc.body_bytes"])
        self.query = many_keys(query, self.limits["graphql.body_bytes"])

    async def hold(self, peer, data, answer):
        kept = min(KEPT_BACK, len(data))
        await peer.send(data[: len(data) - kept])
        released = asyncio.get_running_loop().create_future()
        task = self.rig.spawn(self.drip(peer, data[len(data) - kept :], answer, released))
        self.held.append((peer.authority, released, task))

    async def drip(self, peer, rest, answer, released):
        while len(rest) > 1 and not (await asyncio.wait([released], timeout=1))[0]:
            await peer.send(rest[:1])
            rest = rest[1:]
        await released
        await peer.send(rest)
        got = await (peer.message() if answer[0] == 1 else peer.response())
        assert got == answer, got

    async def request(self, name, body, *lines, grows=0, suffix=b""):
        peer = await post(self.rig, name, len(body), *lines)
        await self.hold(peer, body, (200, b"%d%s" % (len(body) + grows, suffix)))

    async def signed(self):
        await self.request("store", b"s" * self.limits["sigv4.body_bytes"], suffix=b" signed")

    async def called(self):
        await self.request("rpc", self.call)

    async def queried(self):
        await self.request("graph", self.query)

    async def replaced(self):
        await self.request("scan", b"bluebird".ljust(self.payload - 2, b"."), grows=2)

    async def zipped(self):
        size = min(self.payload - 1024, self.limits["middleware.decoded_bytes"])
        await self.request("unzip", gzip.compress(b"." * size, 0), "Content-Encoding: gzip")

    async def message(self):
        await self.hold(await websocket(self.rig), text_header(self.text) + b"t" * self.text, (1, b"%d" % self.text))

    async def deflated(self):
        """A few kilobytes that inflate to the bound. The bytes that are kept back are empty blocks."""
        peer = await websocket(self.rig, "Sec-WebSocket-Extensions: permessage-deflate; client_no_context_takeover")
        packer = zlib.compressobj(wbits=-15)
        packed = packer.compress(b"t" * self.text) + packer.flush(zlib.Z_SYNC_FLUSH) + b"\0\0\0\xff\xff" * 24 + b"\0"
        await self.hold(peer, text_header(len(packed), 0xC1) + packed, (1, b"%d" % self.text))

    async def fill(self):
        rig, limits, signed = self.rig, self.limits, self.limits["sigv4.body_bytes"]
        self.held = []
        assembly, work = "websocket.assemblies", "middleware.concurrent_work"
        kinds = [
            (self.signed, "memory.credential_bodies", signed, None),
            (self.called, "memory.inspected_bodies", len(self.call), None),
            (self.queried, "memory.inspected_bodies", len(self.query), None),
            (self.message, "memory.websocket_text", self.text, assembly),
            (self.deflated, "memory.websocket_text", self.text, assembly),
            (self.replaced, "memory.middleware_bodies", self.payload, work),
            (self.zipped, "memory.middleware_bodies", self.payload, work),
        ]
        free = dict(limits)
        while kinds:
            hold, share, size, budget = kind = kinds.pop(0)
            takes = {"memory.bodies": size, share: size} | ({budget: 1} if budget else {})
            if all(free[row] >= amount for row, amount in takes.items()):
                await hold()
                free |= {row: free[row] - amount for row, amount in takes.items()}
                kinds.append(kind)
            else:
                assert len(self.held) >= 7, "one of each kind must fit"
        if free["memory.bodies"]:
            await self.request("rpc", many_keys(CALL, free["memory.bodies"]))
        await rig.reaches("in_use", "memory.bodies", limits["memory.bodies"])
        await self.fill_lines(free)

    async def fill_lines(self, free):
        rig, limits = self.rig, self.limits

        async def message():
            peer = await websocket(rig)
            await peer.send(text_header(self.text) + b"t" * RECORD)
            return peer

        async def work():
            return await post(rig, "scan", self.payload)

        await several(free["websocket.assemblies"] + limits["websocket.assembly_waiters"], message)
        await rig.reaches("waiting", "websocket.assemblies", limits["websocket.assembly_waiters"])
        opcode, reason = await (late := await message()).message()
        assert (opcode, reason[:2]) == (8, TRY_LATER)
        rig.refusals["websocket.assemblies"] += 1
        late.reset()

        await several(free["middleware.concurrent_work"] + limits["middleware.waiters"], work)
        now = await rig.reaches("waiting", "middleware.concurrent_work", limits["middleware.waiters"])
        await rig.refused(await work(), 503, "middleware.concurrent_work")

        await several(limits["memory.body_waiters"] - now["waiting"]["memory.bodies"], lambda: post(rig, "rpc", 64))
        await rig.reaches("waiting", "memory.bodies", limits["memory.body_waiters"])
        await rig.refused(await post(rig, "rpc", 64), 503, "memory.bodies")

    async def finish(self):
        """Each is completed, and so parsed, inflated, replaced or signed, and must reach the origin."""
        # One host at a time, so that no call to the service times out behind all the parsing.
        for name in ("chat", "scan", "store", "unzip", "graph", "rpc"):
            held = [(released, task) for to, released, task in self.held if to.startswith(name)]
            for released, _ in held:
                released.set_result(None)
            await asyncio.gather(*(task for _, task in held))


async def short_heads(rig):
    """Takes every connection that is left, with a head that is one byte short and a TLS record that is too."""
    limits, waiting = rig.limits, []

    async def short_head(size):
        peer = await rig.connect("short")
        await peer.send(padded(start(peer, "GET", "/"), size, 64)[:-1])
        await peer.send_raw(peer.seal(bytes(RECORD))[:-1])
        waiting.append(peer)

    size = limits["http.request_head_bytes"]
    while left := limits["egress.connections"] - (await rig.metrics())["in_use"]["egress.connections"]:
        await several(min(left, 1 + limits["egress.connections"] // 128), lambda size=size: short_head(size))
        await rig.metrics()
        for peer in [peer for peer in waiting if peer.has_spoken()]:
            await rig.refused(peer, 503, "memory.streams")
            waiting.remove(peer)
            size = OWN
            await asyncio.sleep(0.1)


async def past_the_cap(rig):
    late = [await rig.dial() for _ in range(rig.limits["egress.connection_waiters"] + 2)]
    for peer in late:
        await rig.refused(peer, 503, "egress.connections")
