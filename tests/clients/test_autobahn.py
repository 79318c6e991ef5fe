"""Runs the Autobahn WebSocket test suite through weir, once against a server and once against a client."""

import json
import socket
import subprocess
import time

import pytest
from harness import rest
from origin import HOST

# The suite's own `wstest`, on Python 2.7. It listens on loopback alone, and each compression case sends 10 messages in
# place of 1,000, which would take an hour.
WSTEST = """
from twisted.internet import reactor
from autobahntestsuite import case, wstest
listen = reactor.listenTCP
reactor.listenTCP = lambda port, factory, *_, **__: listen(port, factory, interface="127.0.0.1")
for each in case.Cases:
    if each.__name__.startswith(("Case12_", "Case13_")):
        each.COUNT = 10
wstest.run()
"""
TIMEOUT = 1800
CASES = 517
PASSING = {"OK", "NON-STRICT", "INFORMATIONAL"}

# These cases exceed one of weir's limits. Each maps to the limit that ends it.
LARGE_TEXT = dict.fromkeys(["9.1.5", "9.1.6"], "websocket.text_message_bytes")
# In 9.3.3 and 9.4.3, an empty last frame follows 4,096 full ones.
MANY_FRAGMENTS = dict.fromkeys(["9.3.1", "9.3.2", "9.3.3", "9.4.1", "9.4.2", "9.4.3"], "websocket.fragments")


@pytest.fixture
def wstest(tools):
    return [tools / "autobahn/bin/python", "-B", "-c", WSTEST]


@pytest.fixture
def port(weir):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    weir.policy(rest(port, protocol="websocket"))
    spec = {"url": f"ws://{HOST}:{port}", "servers": [{"agent": "weir", "url": f"ws://{HOST}:{port}"}]}
    (weir.project / "spec.json").write_text(json.dumps(spec | {"outdir": "reports", "cases": ["*"]}))
    return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def run(weir, tools, port, outside, inside):
    """Runs the suite, and returns the cases that failed and the limits that weir reports as exceeded."""
    with subprocess.Popen(outside, cwd=weir.project, stdout=subprocess.DEVNULL) as server:
        try:
            while not is_listening(port):
                assert server.poll() is None
                time.sleep(0.2)
            client = weir.start(*inside, flags=["--ro", tools / "autobahn"])
            _, errors = client.communicate(timeout=TIMEOUT)
            assert client.returncode == 0, errors
        finally:
            server.kill()
    (results,) = json.loads((weir.project / "reports/index.json").read_text()).values()
    assert len(results) == CASES
    failed = {name: it for name, it in results.items() if not {it["behavior"], it["behaviorClose"]} <= PASSING}
    limits = [record["unmapped"]["limit"] for record in weir.audit() if "limit" in record.get("unmapped", {})]
    return failed, limits


def test_a_server_behind_weir_fails_only_at_weirs_limits(weir, tools, wstest, port):
    server = [*wstest, "-m", "testeeserver", "-w", f"ws://{HOST}:{port}", "-u", "0"]
    failed, limits = run(weir, tools, port, server, [*wstest, "-m", "fuzzingclient", "-s", "spec.json"])
    expected = LARGE_TEXT | MANY_FRAGMENTS
    assert (set(failed), set(limits)) == (set(expected), set(expected.values())), failed


def test_a_client_behind_weir_fails_only_at_weirs_limits(weir, tools, wstest, port):
    server = [*wstest, "-m", "fuzzingserver", "-s", "spec.json", "-u", "0"]
    failed, limits = run(weir, tools, port, server, [*wstest, "-m", "testeeclient", "-w", f"ws://{HOST}:{port}"])
    assert (set(failed), set(limits)) == (set(LARGE_TEXT), set(LARGE_TEXT.values())), failed
