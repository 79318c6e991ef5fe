"""The loads: what each needs of the policy, and the generator that makes it inside the sandbox."""

import contextlib
import gzip
import itertools
import json
import os
import random
import re
import resource
import shutil
import socket
import subprocess
import threading
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any, Self

from origin import DEFLATE, read_head

QUIET_HOST, LOAD_HOST = "quiet.bench.test", "load.bench.test"
LARGEST = 4 << 20
REST = {"protocol": "rest", "access": "full"}


class Client:
    """One HTTP/1.1 connection. Any status but the expected one is an error."""

    def __init__(self, host: str, port: int) -> None:
        self.authority = f"{host}:{port}"
        self.socket = socket.socket()
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.connect((host, port))
        self.stream = self.socket.makefile("rb")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stream.close()
        self.socket.close()

    def send_head(self, method: str, path: str, length: int, fields: str = "") -> None:
        framing = f"Content-Type: application/json\r\nContent-Length: {length}\r\n" if length else ""
        self.socket.sendall(f"{method} {path} HTTP/1.1\r\nHost: {self.authority}\r\n{fields}{framing}\r\n".encode())

    def request(self, method: str, path: str, body: bytes = b"", fields: str = "", status: int = 200) -> None:
        self.send_head(method, path, len(body), fields)
        if body:
            self.socket.sendall(body)
        first, answered = read_head(self.stream)
        answer = self.stream.read(int(answered.get(b"content-length", 0)))
        if int(first.split()[1]) != status:
            raise RuntimeError(f"{method} {self.authority} got {first!r}: {answer[:500]!r}")


@dataclass
class Run:
    """What a generator is given."""

    port: int
    started: Event
    done: Any
    """A shared counter of the operations that the load has completed."""

    def repeat(self, operation: Callable[[], object]) -> None:
        """Does `operation` again and again, on a thread of its own."""

        def loop() -> None:
            while True:
                operation()
                self.done.value += 1

        threading.Thread(target=loop).start()

    def post(self, clients: int, body: bytes, fields: str = "") -> None:
        for _ in range(clients):
            client = Client(LOAD_HOST, self.port)
            self.repeat(lambda client=client: client.request("POST", "/", body, fields))  # type: ignore[misc]


@dataclass
class Load:
    title: str
    start: Callable[[Run], None]
    """Sets the load going, and returns."""
    endpoint: dict[str, Any] = field(default_factory=lambda: REST)
    other_endpoints: int = 0
    secrets: dict[str, Any] | None = None
    """The config of a `weir/secrets` stage on every host, if there is to be one."""


def proposals(run: Run) -> None:
    # Each pattern is refused only by compiling the policy with it, so the 16 places for proposals never fill up.
    endpoint = {"host": "new.bench.test", "port": 443, "rules": [{"allow": {"method": "GET", "path": "/{"}}]}
    operations = [{"addRule": {"ruleName": f"rule{n}", "rule": {"endpoints": [endpoint]}}} for n in range(16)]
    client, body = Client("policy.local", 80), json.dumps({"operations": operations}).encode()
    run.repeat(lambda: client.request("POST", "/v1/proposals", body, status=202))


def dripping_uploads(run: Run) -> None:
    clients = [Client(LOAD_HOST, run.port) for _ in range(32)]
    for client in clients:
        client.send_head("POST", "/", LARGEST)

    def drip() -> None:
        for client in clients:
            client.socket.sendall(b" ")
        time.sleep(0.1)

    run.repeat(drip)


def large_program(run: Run) -> None:
    program = Path(shutil.copy("/bin/bash", "large")).resolve()
    os.truncate(program, 2 << 30)
    request = f"GET / HTTP/1.0\\r\\nHost: {LOAD_HOST}:{run.port}\\r\\n\\r\\n"
    script = f"exec 3<>/dev/tcp/{LOAD_HOST}/{run.port}; printf '{request}' >&3; read -r <&3; [[ $REPLY = *200* ]]"

    def connect() -> None:
        # A new time stamp has it hashed again.
        program.touch()
        for process in [subprocess.Popen([program, "-c", script]) for _ in range(8)]:
            if process.wait() != 0:
                raise RuntimeError("the large program was refused")

    run.repeat(connect)


def slow_pattern(run: Run) -> None:
    run.post(2, random.Random(1).randbytes(LARGEST // 2).hex().encode())


def deflated_messages(run: Run) -> None:
    deflater = zlib.compressobj(wbits=-15)
    payload = (deflater.compress(b"t" * LARGEST) + deflater.flush(zlib.Z_SYNC_FLUSH))[:-4]
    frame = b"\xc1\xfe" + len(payload).to_bytes(2) + bytes(4) + payload
    upgrade = (
        "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
        f"Sec-WebSocket-Key: {'A' * 22}==\r\nSec-WebSocket-Extensions: {DEFLATE}\r\n"
    )

    def converse(client: Client) -> None:
        client.socket.sendall(frame)
        if (answer := client.stream.read(4)) != b"\x81\x02ok":
            raise RuntimeError(f"a message got {answer!r}")

    for _ in range(32):
        client = Client(LOAD_HOST, run.port)
        client.request("GET", "/", fields=upgrade, status=101)
        run.repeat(lambda client=client: converse(client))  # type: ignore[misc]


def gzip_bodies(run: Run) -> None:
    run.post(32, gzip.compress(b"some text " * (LARGEST // 10)), "Content-Encoding: gzip\r\n")


def json_rpc_bodies(run: Run) -> None:
    keys = ",".join(f'"{number:07}":0' for number in range(LARGEST // 12 - 10))
    run.post(16, f'{{"jsonrpc":"2.0","id":1,"method":"store","params":{{{keys}}}}}'.encode())


def dns_flood(run: Run) -> None:
    # In the sandbox, this is the supervisor.
    server = re.findall(r"^nameserver (\S+)", Path("/etc/resolv.conf").read_text(), re.MULTILINE)[0]
    flood, numbers = socket.socket(type=socket.SOCK_DGRAM), itertools.count()
    flood.connect((server, 53))

    def ask() -> None:
        number = next(numbers)
        name = LOAD_HOST if number % 2 else f"n{number}.unlisted.test"
        labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
        with contextlib.suppress(BlockingIOError):
            flood.send((number % 65536).to_bytes(2) + b"\1\0\0\1\0\0\0\0\0\0" + labels + b"\0\0\1\0\1")

    run.repeat(ask)


def many_descriptors(run: Run) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    each, original = min(10_000, most - 100), socket.socket()
    for _ in range(each):
        os.dup(original.fileno())
    for _ in range(each, 100_000, each):
        if os.fork() == 0:
            time.sleep(3600)

    # The crowded process connects too, so that all of those descriptors are searched again and again.
    def connect() -> None:
        with Client(LOAD_HOST, run.port) as client:
            client.request("GET", "/")

    run.repeat(connect)


def long_paths(run: Run) -> None:
    client, path = Client(LOAD_HOST, run.port), "/" + "segment/" * 250 + "item9999/x"
    run.repeat(lambda: client.request("GET", path))


JSON_RPC = {"protocol": "json-rpc", "json_rpc": {"max_body_bytes": LARGEST}, "rules": [{"allow": {"method": "store"}}]}
GLOBS = {"protocol": "rest", "rules": [{"allow": {"method": "GET", "path": f"/**/item{n}/*"}} for n in range(10_000)]}

LOADS = {
    "proposals": Load("Proposals of 16 rules, at 1,000 endpoints", proposals, other_endpoints=1000),
    "proposals-10k": Load("The same, at 10,000 endpoints", proposals, other_endpoints=10_000),
    "uploads": Load("32 dripping uploads under `weir/secrets`", dripping_uploads, secrets={}),
    "program": Load("Connections from a program of 2 GiB", large_program),
    "pattern": Load(
        "A slow pattern over 4 MiB of hex", slow_pattern, secrets={"patterns": ["[a-f][0-9a-f]{40}[g-z]"]}
    ),
    "websockets": Load("32 WebSockets that inflate to 4 MiB", deflated_messages, REST | {"protocol": "websocket"}),
    "gzip": Load("32 gzip bodies that inflate to 4 MiB", gzip_bodies, secrets={}),
    "json-rpc": Load("16 JSON-RPC bodies of 4 MiB", json_rpc_bodies, JSON_RPC),
    "dns": Load("A flood of DNS queries", dns_flood),
    "descriptors": Load("100,000 descriptors in the sandbox", many_descriptors),
    "globs": Load("10,000 glob rules and a path of 2 KB", long_paths, GLOBS),
}
