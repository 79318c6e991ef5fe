"""The loads of the stress run. Each fills some budgets, leaves them full, and checks that one more is rejected."""

import asyncio
import gzip
import itertools
import json
import string
import zlib

import frames
from peer import FLOOD, RECORD, padded, text_header
from stress_harness import MANY

# The size of a head that a connection can buffer without borrowing from `memory.streams`.
CONNECTION_BUFFER_BYTES = 4096
# The end of each buffered body is withheld and sent at one byte a second, so that no idle timeout fires.
WITHHELD_BYTES = 120
CALL = {"jsonrpc": "2.0", "id": 1, "method": "call", "params": None}
TRY_LATER = (1013).to_bytes(2)


def start(peer, method, target, *lines):
    """Returns a request line and header fields, without the blank line that ends a head."""
    return "\r\n".join([f"{method} {target} HTTP/1.1", f"Host: {peer.authority}", *lines, ""]).encode()


async def get(peer, target="/"):
    await peer.send(start(peer, "GET", target) + b"\r\n")
    assert await peer.response() == (200, b"0")


async def post(harness, name, length, *lines):
    """Sends the head of a POST request but not its body, and returns the connection."""
    peer = await harness.connect(name)
    await peer.send(start(peer, "POST", "/", f"Content-Length: {length}", "Content-Type: application/json", *lines))
    await peer.send(b"\r\n")
    return peer


async def upgrade(harness, name, *lines):
    peer = await harness.connect(name)
    upgrade_fields = (
        "Connection: Upgrade",
        "Upgrade: websocket",
        "Sec-WebSocket-Version: 13",
        f"Sec-WebSocket-Key: {'A' * 22}==",
    )
    await peer.send(start(peer, "GET", "/", *upgrade_fields, *lines) + b"\r\n")
    return peer


async def websocket(harness, *lines):
    peer = await upgrade(harness, "chat", *lines)
    assert (answer := await peer.response())[0] == 101, answer
    return peer


async def repeat_in_batches(count, make):
    """Calls `make` `count` times, 16 at a time, and returns the results."""
    made = []
    for done in range(0, count, 16):
        made += await asyncio.gather(*(make() for _ in range(min(16, count - done))))
    return made


class UnloadedClient:
    """A client of an unloaded destination, which must get every response throughout the run.

    Its next request has always begun, because weir closes idle connections when `egress.connections` is reached.
    """

    async def start(self, harness):
        self.peer, self.served = await harness.connect("bystander"), 0
        harness.peers.remove(self.peer)
        await get(self.peer)
        self.task = harness.group.create_task(self.run())
        return self

    async def run(self):
        request = start(self.peer, "GET", "/") + b"\r\n"
        await self.peer.send(request[:1])
        while True:
            await self.peer.send(request[1:] + request[:1])
            assert await self.peer.response() == (200, b"0")
            self.served += 1
            await asyncio.sleep(0.2)

    async def is_served(self, harness):
        before = self.served
        await harness.until("the bystander's answers", lambda _: self.served > before + 1)

    async def stop(self):
        self.task.cancel()
        await asyncio.wait([self.task])
        self.peer.reset()


async def caches(harness):
    """Fills the certificate cache and the pool of idle upstream connections."""
    names = iter(MANY)

    async def visit():
        await get(peer := await harness.connect(next(names)))
        peer.reset()

    for _ in range(
        min(len(MANY), max(harness.limits["tls.certificate_cache"], harness.limits["egress.idle_upstreams"]))
    ):
        await visit()


async def audit_queue(harness):
    """Stops reading the audit log, and sends requests until the audit queue drops records."""
    harness.read_audit_log(False)
    peer, dropped = await harness.connect("short"), (await harness.metrics())["audit_dropped"][""]
    for _ in range(1000):
        for _ in range(32):
            await get(peer, "/" + "p" * 3900)
        if (await harness.metrics())["audit_dropped"][""] > dropped:
            return peer.reset()
    raise AssertionError("the audit queue never filled")


async def middleware_sessions(harness):
    """Opens every middleware session."""
    for _ in range(harness.limits["middleware.sessions"]):
        # A preflight times out after one second however busy the machine is, so it is retried.
        for _ in range(10):
            peer = await upgrade(harness, "watch")
            status, body = await peer.response()
            if status == 101:
                break
            assert b"middleware.preflight_timeout" in body, body
            peer.reset()
    await harness.expect_rejection(await upgrade(harness, "watch"), 403, "middleware.sessions")


async def http2(harness):
    """Opens every HTTP/2 connection and stream, with the largest heads and full windows in both directions."""
    limits, clients = harness.limits, []

    def request(peer):
        peer.stream += 2
        fields = {":method": "POST", ":scheme": "https", ":authority": peer.authority, ":path": "/"}
        return frames.headers(peer.stream, fields, limits["http2.header_list_bytes"])

    # Each client connection also uses an upstream connection.
    for number in range(limits["http2.connections"] // 2):
        clients.append(peer := await harness.connect(f"h2-{number % 3}", "h2 http/1.1"))
        peer.stream = -1
        await peer.send(frames.PREFACE + frames.NO_WINDOW)
        await frames.until(peer, frames.SETTINGS)
    for peer in itertools.islice(itertools.cycle(clients), limits["http2.streams"]):
        await peer.send(request(peer))
        await frames.until(peer, frames.HEADERS)
        await peer.send(frames.window(peer.stream, limits["http2.client_window_bytes"], peer.stream == 1))

    await clients[-1].send(request(clients[-1]))
    assert await frames.until(clients[-1], frames.RST_STREAM) == frames.REFUSED_STREAM.to_bytes(4)
    harness.rejections["http2.streams"] += 1
    harness.rejections["http2.stream_wait"] += 1
    late = await harness.connect("short", "h2 http/1.1")
    assert late.tls.selected_alpn_protocol() == "http/1.1"
    harness.rejections["http2.connections"] += 1
    late.reset()


async def tunnels(harness):
    async def tunnel():
        harness.spawn((await harness.connect("tunnel")).flood())

    await repeat_in_batches(2 + harness.limits["egress.connections"] // 128, tunnel)


async def slow_reader(harness, heads):
    """Starts an exchange in which both sides send endlessly, and neither reads more than a head."""
    peer, (request, response, fields) = await harness.connect("slow"), heads
    await peer.send(
        padded(start(peer, "POST", f"/flood/{response}/{fields}", f"Content-Length: {FLOOD}"), request, fields)
    )
    first, _ = await peer.head()
    assert first[1] == "200", (first, peer.unread)
    harness.spawn(peer.flood())


async def slow_readers(harness):
    """Fills one destination's share of connections, with the largest heads while `memory.streams` has space."""
    limits = harness.limits
    largest = [limits[f"http.{name}"] for name in ("request_head_bytes", "response_head_bytes", "head_fields")]
    count, step = limits["egress.connections"] * limits["egress.destination_percent"] // 100, 1
    step += count // 128
    for done in range(0, count, step):
        spare = limits["memory.streams"] * 7 // 8 - (await harness.metrics())["in_use"]["memory.streams"]
        heads = (
            largest
            if spare > step * 256 * 1024
            else (CONNECTION_BUFFER_BYTES - 1024, CONNECTION_BUFFER_BYTES - 1024, 24)
        )
        await repeat_in_batches(min(step, count - done), lambda heads=heads: slow_reader(harness, heads))
    await harness.expect_rejection(await harness.send_connect("slow"), 503, "egress.destination_percent")


def many_keys(document, size):
    """Returns `document` as `size` bytes of JSON, with its one null replaced by an object of as many keys as fit."""
    before, after = json.dumps(document).split("null")
    keys = map("".join, itertools.product(string.ascii_letters + string.digits, repeat=4))
    members = ",".join(f'"{key}":0' for key in itertools.islice(keys, (size - len(before + after) - 2) // 9))
    return f"{before}{{{members}}}{after}".ljust(size).encode()


class Bodies:
    """Fills `memory.bodies` with the largest body or message of each kind in turn, and then fills every wait queue."""

    def __init__(self, harness):
        self.harness, self.limits, self.buffered = harness, harness.limits, []
        self.text, self.payload = (
            self.limits[row] for row in ("websocket.text_message_bytes", "middleware.payload_bytes")
        )
        query = {"query": "{" + "a " * (self.limits["graphql.tokens"] // 2 - 2) + "}", "variables": None}
        self.call = many_keys(CALL, self.limits["json_rpc.body_bytes"])
        self.query = many_keys(query, self.limits["graphql.body_bytes"])

    async def send_unfinished(self, peer, data, answer):
        """Sends all but the end of `data`, so that weir keeps it buffered until `finish` is called."""
        kept = min(WITHHELD_BYTES, len(data))
        await peer.send(data[: len(data) - kept])
        released = asyncio.get_running_loop().create_future()
        task = self.harness.spawn(self.drip(peer, data[len(data) - kept :], answer, released))
        self.buffered.append((peer.authority, released, task))

    async def drip(self, peer, rest, answer, released):
        while len(rest) > 1 and not (await asyncio.wait([released], timeout=1))[0]:
            await peer.send(rest[:1])
            rest = rest[1:]
        await released
        await peer.send(rest)
        got = await (peer.message() if answer[0] == 1 else peer.response())
        assert got == answer, got

    async def request(self, name, body, *lines, grows=0, suffix=b""):
        peer = await post(self.harness, name, len(body), *lines)
        await self.send_unfinished(peer, body, (200, b"%d%s" % (len(body) + grows, suffix)))

    async def signed(self):
        await self.request("store", b"s" * self.limits["sigv4.body_bytes"], suffix=b" signed")

    async def json_rpc_call(self):
        await self.request("rpc", self.call)

    async def graphql_query(self):
        await self.request("graph", self.query)

    async def replaced(self):
        await self.request("scan", b"bluebird".ljust(self.payload - 2, b"."), grows=2)

    async def zipped(self):
        size = min(self.payload - 1024, self.limits["middleware.decoded_bytes"])
        await self.request("unzip", gzip.compress(b"." * size, 0), "Content-Encoding: gzip")

    async def message(self):
        await self.send_unfinished(
            await websocket(self.harness), text_header(self.text) + b"t" * self.text, (1, b"%d" % self.text)
        )

    async def deflated(self):
        """Sends a few kilobytes that inflate to the limit. The withheld bytes are empty deflate blocks."""
        peer = await websocket(self.harness, "Sec-WebSocket-Extensions: permessage-deflate; client_no_context_takeover")
        packer = zlib.compressobj(wbits=-15)
        packed = packer.compress(b"t" * self.text) + packer.flush(zlib.Z_SYNC_FLUSH) + b"\0\0\0\xff\xff" * 24 + b"\0"
        await self.send_unfinished(peer, text_header(len(packed), 0xC1) + packed, (1, b"%d" % self.text))

    async def fill(self):
        harness, limits, signed = self.harness, self.limits, self.limits["sigv4.body_bytes"]
        self.buffered = []
        assembly, work = "websocket.assemblies", "middleware.concurrent_work"
        kinds = [
            (self.signed, "memory.credential_bodies", signed, None),
            (self.json_rpc_call, "memory.inspected_bodies", len(self.call), None),
            (self.graphql_query, "memory.inspected_bodies", len(self.query), None),
            (self.message, "memory.websocket_text", self.text, assembly),
            (self.deflated, "memory.websocket_text", self.text, assembly),
            (self.replaced, "memory.middleware_bodies", self.payload, work),
            (self.zipped, "memory.middleware_bodies", self.payload, work),
        ]
        free = dict(limits)
        while kinds:
            send_unfinished, share, size, budget = kind = kinds.pop(0)
            takes = {"memory.bodies": size, share: size} | ({budget: 1} if budget else {})
            if all(free[row] >= amount for row, amount in takes.items()):
                await send_unfinished()
                free |= {row: free[row] - amount for row, amount in takes.items()}
                kinds.append(kind)
            else:
                assert len(self.buffered) >= 7, "one of each kind must fit"
        if free["memory.bodies"]:
            await self.request("rpc", many_keys(CALL, free["memory.bodies"]))
        await harness.wait_for_metric("in_use", "memory.bodies", limits["memory.bodies"])
        await self.fill_queues(free)

    async def fill_queues(self, free):
        harness, limits = self.harness, self.limits

        async def message():
            peer = await websocket(harness)
            await peer.send(text_header(self.text) + b"t" * RECORD)
            return peer

        async def work():
            return await post(harness, "scan", self.payload)

        await repeat_in_batches(free["websocket.assemblies"] + limits["websocket.assembly_waiters"], message)
        await harness.wait_for_metric("waiting", "websocket.assemblies", limits["websocket.assembly_waiters"])
        opcode, reason = await (late := await message()).message()
        assert (opcode, reason[:2]) == (8, TRY_LATER)
        harness.rejections["websocket.assemblies"] += 1
        late.reset()

        await repeat_in_batches(free["middleware.concurrent_work"] + limits["middleware.waiters"], work)
        now = await harness.wait_for_metric("waiting", "middleware.concurrent_work", limits["middleware.waiters"])
        await harness.expect_rejection(await work(), 503, "middleware.concurrent_work")

        await repeat_in_batches(
            limits["memory.body_waiters"] - now["waiting"]["memory.bodies"], lambda: post(harness, "rpc", 64)
        )
        await harness.wait_for_metric("waiting", "memory.bodies", limits["memory.body_waiters"])
        await harness.expect_rejection(await post(harness, "rpc", 64), 503, "memory.bodies")

    async def finish(self):
        """Completes every body, so that it is parsed, inflated, replaced or signed, and checks that it arrives."""
        # One host at a time, so that no call to the service times out behind all the parsing.
        for name in ("chat", "scan", "store", "unzip", "graph", "rpc"):
            buffered = [(released, task) for to, released, task in self.buffered if to.startswith(name)]
            for released, _ in buffered:
                released.set_result(None)
            await asyncio.gather(*(task for _, task in buffered))


async def short_heads(harness):
    """Uses every remaining connection for a head and a TLS record that are each one byte short."""
    limits, waiting = harness.limits, []

    async def short_head(size):
        peer = await harness.connect("short")
        await peer.send(padded(start(peer, "GET", "/"), size, 64)[:-1])
        await peer.send_raw(peer.encrypt(bytes(RECORD))[:-1])
        waiting.append(peer)

    size = limits["http.request_head_bytes"]
    while left := limits["egress.connections"] - (await harness.metrics())["in_use"]["egress.connections"]:
        await repeat_in_batches(min(left, 1 + limits["egress.connections"] // 128), lambda size=size: short_head(size))
        await harness.metrics()
        for peer in [peer for peer in waiting if peer.has_unread_data()]:
            await harness.expect_rejection(peer, 503, "memory.streams")
            waiting.remove(peer)
            size = CONNECTION_BUFFER_BYTES
            await asyncio.sleep(0.1)


async def exceed_connection_limit(harness):
    """Opens more connections than the limit and its queue allow, and checks that each gets a 503."""
    late = [await harness.dial() for _ in range(harness.limits["egress.connection_waiters"] + 2)]
    for peer in late:
        await harness.expect_rejection(peer, 503, "egress.connections")
