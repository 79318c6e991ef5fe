"""The harness of the stress run: `weir proxy` with every feature on, a mock origin and a middleware service."""

import asyncio
import collections
import contextlib
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import time
import tomllib
from pathlib import Path

from harness import TIMEOUT
from mock_origin import MockOrigin
from peer import Peer, small_buffer_socket

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SMALL_MACHINE = EXAMPLES / "small-machine.toml"
MIB = 1 << 20

# These timeouts are lengthened, so that the first load is still in place when the last one is added.
TIMEOUTS = {
    "egress.admission_wait": "3s",
    "egress.first_bytes": "1m",
    "egress.upstream_idle": "10m",
    "http.body_idle": "1m",
    "http.head_idle": "1m",
    "http.head_total": "2m",
    "memory.body_wait": "2m",
}
# This timeout is shortened, because no stream ever ends to admit one that waits.
TIMEOUTS["http2.stream_wait"] = "100ms"
# Thousands of full sockets of the default size would exhaust the machine's TCP memory. The ceiling is unaffected.
SOCKETS = {"egress.socket_buffer_bytes": "256KiB"}
PLAIN = ["bystander", "slow", "short", "h2-0", "h2-1", "h2-2", "scan", "unzip", "watch"]
MANY = [f"n{number}" for number in range(256)]
PROFILE = {
    "id": "store",
    "display_name": "A store",
    "credentials": [
        {"name": "key_id", "env_vars": ["AWS_ACCESS_KEY_ID"], "required": True},
        {"name": "secret_key", "env_vars": ["AWS_SECRET_ACCESS_KEY"], "required": True},
    ],
}


def host(name):
    return f"{name}.weir.test"


class StressHarness:
    """Configures and runs the proxy, opens connections to it, and reads its metrics and memory use."""

    def __init__(self, weir, pki, profile):
        self.weir, self.origin = weir, MockOrigin(pki)
        self.pki, self.profile = pki, tomllib.loads(profile.read_text())["limits"] if profile else {}
        self.peers, self.tasks, self.reloads = [], [], 0
        # The rejections that clients have received, counted by the limit that each one names.
        self.rejections = collections.Counter()

    @contextlib.asynccontextmanager
    async def running(self):
        self.configure(self.start_service())
        os.mkfifo(self.weir.scratch / "audit.log")
        self.audit = os.open(self.weir.scratch / "audit.log", os.O_RDONLY | os.O_NONBLOCK)
        self.weir.environment |= {"AWS_ACCESS_KEY_ID": "AKIDSTRESS", "AWS_SECRET_ACCESS_KEY": "stress" * 7}
        self.proxy = self.weir.proxy()
        self.process = Path(f"/proc/{self.proxy.process.pid}")
        self.contexts = {}
        for protocols in ("http/1.1", "h2 http/1.1"):
            self.contexts[protocols] = ssl.create_default_context(cafile=self.proxy.ca)
            self.contexts[protocols].set_alpn_protocols(protocols.split())
        try:
            async with asyncio.TaskGroup() as self.group:
                serving = self.group.create_task(self.origin.serve())
                yield self
                await self.reset()
                serving.cancel()
        finally:
            asyncio.get_running_loop().remove_reader(self.audit)
            os.close(self.audit)

    def start_service(self):
        command = [sys.executable, "-B", EXAMPLES / "middleware/guard.py", "--listen", "127.0.0.1:0"]
        self.weir.started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return int(self.weir.started[-1].stdout.readline().split()[-1])

    def configure(self, service_port):
        config = self.weir.scratch / "config.toml"
        limits = "".join(
            f'"{name}" = {json.dumps(value)}\n' for name, value in (SOCKETS | self.profile | TIMEOUTS).items()
        )
        config.write_text(f"[limits]\n{limits}")
        command = [self.weir.binary, "limits", "--json", "--config", config]
        self.reported = json.loads(subprocess.check_output(command, env=self.weir.environment))
        self.limits = self.origin.limits = {row["id"]: row["effective"] for row in self.reported["limits"]}
        # An endpoint may ask for these up to the ceiling, unless the operator has set them.
        for row in self.reported["limits"]:
            if row["id"] in ("json_rpc.body_bytes", "graphql.body_bytes") and row["set_by"] == "platform":
                self.limits[row["id"]] = row["ceiling"]

        (self.weir.scratch / "store.yaml").write_text(json.dumps(PROFILE))
        names = [*PLAIN, *MANY, "chat", "rpc", "graph", "store", "tunnel"]
        pins = "".join(f'"{host(name)}" = "127.0.0.1"\n' for name in names)
        config.write_text(f"""[limits]\n{limits}
            [network]\nextra_ca = ["{self.pki.ca}"]\n[network.hosts]\n{pins}
            [[provider]]\nname = "store"\nprofile = "{self.weir.scratch}/store.yaml"
            [[middleware]]\nname = "guard"\ngrpc_endpoint = "http://127.0.0.1:{service_port}"
            allow_insecure_transport = true\ntimeout = "30s"
            max_payload_bytes = {self.limits["middleware.payload_bytes"]}\n""")
        self.write_policy()

    def write_policy(self, **more):
        def endpoint(name, protocol="rest", **keys):
            allowed = {} if "rules" in keys else {"access": "full"}
            to = {"host": host(name), "port": self.origin.port}
            return to | {"protocol": protocol, "enforcement": "enforce"} | allowed | keys

        def allow(*rules):
            return {"rules": [{"allow": rule} for rule in rules]}

        def stage(order, middleware, names, **config):
            hosts = {"include": [host(name) for name in names]}
            return {"order": order, "middleware": middleware, "config": config, "endpoints": hosts}

        signing = {"credential_signing": "sigv4:body", "signing_service": "s3", "signing_region": "us-east-1"}
        rpc, graph = (self.limits[f"{name}.body_bytes"] for name in ("json_rpc", "graphql"))
        stages = [stage(0, "weir/secrets", ["scan", "unzip"]), stage(1, "guard", ["scan", "watch"], words=["bluebird"])]
        stages += [stage(order, "guard", ["watch"]) for order in range(2, self.limits["middleware.configs"])]
        self.weir.policy(
            *(endpoint(name) for name in PLAIN + MANY),
            endpoint("chat", "websocket", **allow(*({"method": m, "path": "/**"} for m in ("GET", "WEBSOCKET_TEXT")))),
            endpoint("rpc", "json-rpc", json_rpc={"max_body_bytes": rpc}, **allow({"method": "call"})),
            endpoint("graph", "graphql", graphql_max_body_bytes=graph, **allow({"operation_type": "query"})),
            endpoint("store", credential_binding={"provider": "store"}, **signing),
            {"host": host("tunnel"), "port": self.origin.tunnel_port, "tls": "skip"},
            endpoint(f"reload-{self.reloads}"),
            network_middlewares={f"stage{order}": entry for order, entry in enumerate(stages)},
            **more,
        )

    async def reload(self, **more):
        before = (await self.metrics())["generation"][""]
        self.reloads += 1
        self.write_policy(**more)
        self.proxy.process.send_signal(signal.SIGHUP)
        await self.until("a reload", lambda now: now["generation"][""] > before)

    def read_audit_log(self, reading):
        loop = asyncio.get_running_loop()
        loop.add_reader(self.audit, os.read, self.audit, MIB) if reading else loop.remove_reader(self.audit)

    async def dial(self, port=None, small_buffers=False):
        made = small_buffer_socket() if small_buffers else socket.socket()
        made.setblocking(False)
        await asyncio.get_running_loop().sock_connect(made, ("127.0.0.1", port or self.proxy.port))
        return Peer(made)

    async def send_connect(self, name):
        """Opens a connection and sends CONNECT, without reading the response. `reset` closes the connection."""
        self.peers.append(peer := await self.dial(small_buffers=name == "slow"))
        port = self.origin.tunnel_port if name == "tunnel" else self.origin.port
        peer.authority = f"{host(name)}:{port}"
        await peer.send(f"CONNECT {peer.authority} HTTP/1.1\r\n\r\n".encode())
        return peer

    async def connect(self, name, protocols="http/1.1"):
        peer = await self.send_connect(name)
        assert (answer := await peer.response())[0] == 200, answer
        if name != "tunnel":
            await peer.start_tls(self.contexts[protocols], server_hostname=host(name))
        return peer

    async def expect_rejection(self, peer, status, limit):
        """Asserts that the next response is a rejection by `limit`, counts it, and closes the connection."""
        got, body = await peer.response()
        assert (got, json.loads(body).get("limit")) == (status, limit), body
        self.rejections[limit] += 1
        peer.reset()

    def spawn(self, coroutine):
        """Runs a task until `reset` is called. If the task fails, so does the run."""
        self.tasks.append(self.group.create_task(coroutine))
        return self.tasks[-1]

    async def reset(self):
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)
        for peer in self.peers:
            peer.reset()
        self.peers, self.tasks = [], []

    async def metrics(self):
        """Returns the metrics by series and label, as in `now["in_use"]["memory.bodies"]` or `now["generation"][""]`."""
        peer = await self.dial(self.proxy.admin)
        with peer.socket:
            await peer.send(b"GET /metrics HTTP/1.1\r\nHost: admin\r\n\r\n")
            text = (await peer.response())[1].decode()
        now = collections.defaultdict(dict)
        for name, label, value in re.findall(
            r'^weir_(?:limit_)?(\w+?)(?:_total)?(?:{\w+="(.*)"})? (\d+)$', text, re.MULTILINE
        ):
            now[name][label] = int(value)
        return now

    async def until(self, what, condition):
        """Polls the metrics until `condition` is true of them, and returns them."""
        deadline = time.monotonic() + TIMEOUT / 4
        while not condition(now := await self.metrics()):
            busy = {name: {row: n for row, n in now[name].items() if n} for name in ("in_use", "waiting", "hits")}
            assert time.monotonic() < deadline, f"timed out waiting for {what}: {busy}, {self.memory()}"
            await asyncio.sleep(0.05)
        return now

    async def wait_for_metric(self, series, limit, value):
        return await self.until(f"{series} of {limit} to be {value}", lambda now: now[series][limit] == value)

    async def wait_for_back_pressure(self):
        """Returns once weir has stopped reading from every peer."""
        before = None
        while before != Peer.sent // 4096:
            before = Peer.sent // 4096
            await asyncio.sleep(0.1)
            await self.metrics()

    def memory(self):
        """Returns the proxy's VmRSS, VmHWM, RssAnon and RssFile, in bytes."""
        found = re.findall(
            r"^(VmRSS|VmHWM|RssAnon|RssFile):\s+(\d+) kB", (self.process / "status").read_text(), re.MULTILINE
        )
        return {name: int(size) * 1024 for name, size in found}

    def resident(self, measure):
        """Returns VmRSS or VmHWM. A debug build is several times larger, so its code counts only up to the `code` term."""
        memory, allowed = self.memory(), self.reported["memory"]["code"]
        is_debug = self.weir.binary.stat().st_size > 3 * allowed
        return memory[measure] - is_debug * max(0, memory["RssFile"] - allowed)

    def descriptors(self):
        return len(os.listdir(self.process / "fd"))

    def queued_in_sockets(self):
        """Returns the bytes that the kernel has queued for each of weir's TCP sockets, in both directions together."""
        own = set()
        for descriptor in (self.process / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                own.add(os.readlink(descriptor))
        rows = (line.split() for line in (self.process / "net/tcp").read_text().splitlines()[1:])
        return [sum(int(queue, 16) for queue in row[4].split(":")) for row in rows if f"socket:[{row[9]}]" in own]
