"""Tests that expensive work runs on worker threads.

The tests compare the CPU time of weir's threads, so the machine's speed does not matter.
"""

import gzip
import json
import random
import ssl
from contextlib import contextmanager
from pathlib import Path

from harness import TIMEOUT, rest
from origin import HOST
from test_websocket import echo  # noqa: F401
from websockets.sync.client import connect

MIB = 1 << 20
JSON = ["-H", "Content-Type: application/json"]
MANY_KEYS = {f"{number:07}": 0 for number in range(MIB // 12)}


def cpu_ticks(proxy):
    """Returns the CPU ticks of the reactor thread, and those of the compute workers."""
    reactor = workers = 0
    for task in Path(f"/proc/{proxy.process.pid}/task").iterdir():
        name, _, rest_of_line = (task / "stat").read_text().rpartition(")")
        ticks = sum(map(int, rest_of_line.split()[11:13]))
        reactor += ticks * (task.name == str(proxy.process.pid))
        workers += ticks * name.endswith("(weir-compute")
    return reactor, workers


@contextmanager
def mostly_on_workers(proxy):
    """Asserts that the workers use more CPU time than the reactor during the block."""
    before = cpu_ticks(proxy)
    yield
    reactor, workers = (now - then for now, then in zip(cpu_ticks(proxy), before, strict=True))
    assert workers > reactor


def secrets(**config):
    return {"secrets": {"middleware": "weir/secrets", "config": config, "endpoints": {"include": ["**"]}}}


def post(weir, origin, body, *arguments):
    origin.routes["*"] = lambda exchange: exchange.reply(str(len(exchange.body())).encode())
    (weir.scratch / "body").write_bytes(body)
    proxy = weir.proxy()
    assert proxy.curl(origin.url).returncode == 0
    with mostly_on_workers(proxy):
        done = proxy.curl("--data-binary", f"@{weir.scratch}/body", *arguments, origin.url)
    assert done.stdout == str(len(body)), done.stderr


def test_a_proposal_is_compiled_on_a_worker(weir):
    weir.policy(*(rest(443, host=f"host{number}.weir.test") for number in range(100)))
    rules = [{"endpoints": [rest(443, host=f"new{number}.weir.test")]} for number in range(16)]
    body = json.dumps({"operations": [{"addRule": {"ruleName": "new", "rule": rule}} for rule in rules]})
    proxy = weir.proxy()
    with mostly_on_workers(proxy):
        answer = proxy.curl("-d", body, "http://policy.local/v1/proposals").stdout
    assert json.loads(answer)["accepted_chunks"] == 16


def test_a_slow_pattern_is_searched_for_on_a_worker(weir, origin):
    weir.policy(rest(origin.port), network_middlewares=secrets(patterns=["[a-f][0-9a-f]{40}[g-z]"]))
    post(weir, origin, random.Random(1).randbytes(MIB // 16).hex().encode())


def test_a_small_gzip_body_is_inflated_on_a_worker(weir, origin):
    weir.policy(rest(origin.port), network_middlewares=secrets())
    post(weir, origin, gzip.compress(b"t" * 4 * MIB), "-H", "Content-Encoding: gzip")


def test_a_large_call_is_parsed_on_a_worker(weir, origin):
    rules = [{"allow": {"method": "store"}}]
    weir.policy(rest(origin.port, protocol="json-rpc", json_rpc={"max_body_bytes": 4 * MIB}, rules=rules))
    call = {"jsonrpc": "2.0", "id": 1, "method": "store", "params": MANY_KEYS}
    post(weir, origin, json.dumps(call).encode(), *JSON)


def test_a_large_message_is_inflated_and_parsed_on_a_worker(weir, echo):  # noqa: F811
    rules = [{"allow": {"method": "GET", "path": "/"}}, {"allow": {"operation_type": "subscription"}}]
    weir.policy(rest(echo.port, protocol="websocket", rules=rules))
    proxy = weir.proxy()
    message = json.dumps({"type": "connection_init", "payload": MANY_KEYS})
    trust, through = ssl.create_default_context(cafile=proxy.ca), f"http://127.0.0.1:{proxy.port}"
    with connect(f"wss://{HOST}:{echo.port}", ssl=trust, proxy=through, max_size=None, open_timeout=TIMEOUT) as socket:
        socket.recv()
        with mostly_on_workers(proxy):
            socket.send(message)
            assert socket.recv(TIMEOUT) == message
