"""Tests the `--publish` and `--allow-host-port` flags."""

import http.client
import re
import socket
from pathlib import Path

import pytest
from harness import TIMEOUT
from origin import Origin

SERVER = """
import socket, sys
server = socket.create_server((sys.argv[1], 3000), family=socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET)
print("listening", flush=True)
for _ in range(2):
    with server.accept()[0] as client:
        client.sendall(client.makefile("rb").read().upper())
"""


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "0.0.0.0"])
def test_a_published_port_is_on_the_hosts_loopback_alone(weir, address):
    script = f"read go; exec python3 -c '{SERVER}' {address}"
    process = weir.start("sh", "-c", script, flags=["--publish", "0:3000"])
    port = int(
        re.fullmatch(r"weir: the sandbox's port 3000 is at http://127.0.0.1:(\d+)\n", process.stderr.readline())[1]
    )
    sockets = [line.split() for table in ("tcp", "tcp6") for line in Path("/proc/net", table).read_text().splitlines()]
    assert [s[1] for s in sockets if s[1].endswith(f":{port:04X}") and s[3] == "0A"] == [f"0100007F:{port:04X}"]
    # Nothing listens inside yet.
    with pytest.raises(ConnectionError), socket.create_connection(("127.0.0.1", port), TIMEOUT) as early:
        http.client.HTTPResponse(early).begin()

    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "listening\n"
    for message in (b"a", b"b" * 3_000_000):
        with socket.create_connection(("127.0.0.1", port), TIMEOUT) as client:
            client.sendall(message)
            client.shutdown(socket.SHUT_WR)
            assert client.makefile("rb").read() == message.upper()
    assert process.wait(TIMEOUT) == 0


def test_one_port_of_the_host_is_reached_and_audited(weir):
    with Origin(None) as opened, Origin(None) as other:
        script = f"""for host in localhost 127.0.0.1 '[::1]'; do curl -sS http://$host:{opened.port}/; done
            for host in localhost host.openshell.internal; do curl -sf http://$host:{other.port}/ || echo ' no'; done"""
        done = weir.run("sh", "-ec", script, flags=["--allow-host-port", opened.port])
        assert (done.stdout, other.seen) == ("hellohellohello no\n no\n", [])
        allowed = [record for record in weir.audit() if record["action"] == "Allowed"]
        assert [record["dst_endpoint"]["port"] for record in allowed] == [opened.port] * 3


def test_a_service_of_the_host_that_was_refused_inside_is_named_with_the_flag_that_opens_it(weir):
    with Origin(None) as wanted, Origin(None) as also_inside, Origin(None) as untried:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            nowhere = probe.getsockname()[1]
        script = f"""for port in {wanted.port} {also_inside.port} {nowhere}; do curl -s localhost:$port; done
            python3 -m http.server {also_inside.port} >/dev/null 2>&1 &
            until curl -so /dev/null 127.0.0.1:{also_inside.port}; do sleep .1; done"""
        advice = re.findall(r"add (--allow-host-port) (\d+)", weir.run("sh", "-c", script).stderr)
        assert advice == [("--allow-host-port", str(wanted.port))]
        assert wanted.seen == also_inside.seen == untried.seen == []
        followed = weir.run("curl", "-s", f"localhost:{wanted.port}", flags=advice[0])
        assert followed.stdout == "hello" and "--allow-host-port" not in followed.stderr


def test_only_so_many_refused_ports_are_remembered(weir):
    script = "import socket, sys\nfor port in sys.argv[1:]: socket.socket().connect_ex(('127.0.0.1', int(port)))"
    with Origin(None) as last, Origin(None) as past:
        output = weir.run("python3", "-c", script, *range(2000, 3023), last.port, past.port).stderr
        assert f"--allow-host-port {last.port}" in output and f"--allow-host-port {past.port}" not in output


def test_weirs_own_listeners_stay_out_of_reach(weir):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--admin", f"127.0.0.1:{port}", "--allow-host-port", port]
    assert "own listeners" in weir.run("curl", "-s", f"http://localhost:{port}/metrics", flags=flags).stdout


def test_bad_ports_stop_the_run(weir):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in (
            (["--publish", taken.getsockname()[1]], "Address already in use"),
            (["--publish", "0.0.0.0:80:80"], "127.0.0.1 and nowhere else"),
            (["--publish", "0:61080"], "weir itself listens"),
            (["--allow-host-port", "0"], "from 1 to 65535"),
            (["--publish", "0:3000", "--allow-host-port", "3000"], "given to both"),
        ):
            done = weir.run("echo", "ran", flags=flags, succeeds=False)
            assert (done.returncode, done.stdout) == (125, "") and cause in done.stderr
