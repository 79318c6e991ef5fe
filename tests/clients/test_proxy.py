"""Tests `weir proxy` from the operator's side: its metrics, audit log, listeners and errors."""

import resource
import socket
import subprocess

import pytest
from harness import TIMEOUT, rest, wait_until
from origin import HOST, OTHER_HOST


def test_decisions_reach_the_metrics_and_the_log(weir, origin):
    weir.policy(
        rest(origin.port, access="read-only"),
        rest(origin.port, host=OTHER_HOST, access="read-only", enforcement="audit"),
    )
    proxy = weir.proxy()
    assert [proxy.ask(page)[0] for page in ("/healthz", "/readyz", "/other")] == [200, 200, 404]
    proxy.curl(origin.url)
    proxy.curl("-X", "DELETE", origin.url)
    proxy.curl("-X", "DELETE", origin.url.replace(HOST, OTHER_HOST))
    proxy.curl("--http1.1", "-H", "X: " + "x" * 17_000, origin.url)
    wait_until(lambda: proxy.metric('weir_limit_in_use{limit="egress.connections"}') == 0)
    for outcome in ("allowed", "denied", "violation"):
        assert proxy.metric(f'weir_requests_total{{outcome="{outcome}"}}') == 1
    assert proxy.metric('weir_limit_hits_total{limit="http.request_head_bytes"}') == 1
    assert proxy.metric("weir_audit_dropped_total") == 0

    proxy.stop()
    requests = [record for record in weir.audit() if record["class_uid"] == 4002]
    assert [(record["action"], record["disposition"], record["http_response"]["code"]) for record in requests] == [
        ("Allowed", "Allowed", 200),
        ("Denied", "Blocked", 403),
        ("Allowed", "Detected", 200),
    ]
    assert weir.audit()[-1]["unmapped"]["limit"] == "http.request_head_bytes"


def test_the_proxy_does_not_lead_to_its_own_listeners(weir, origin):
    with socket.create_server(("127.0.0.1", 0)) as finder:
        admin = finder.getsockname()[1]
    script = f"curl -s http://{HOST}:{admin}/metrics"
    done = weir.run("sh", "-c", script, flags=["--admin", f"127.0.0.1:{admin}", "--allow", f"{HOST}:{admin}"])
    assert "one of weir's own listeners" in done.stdout


def test_idle_tunnels_cannot_use_up_the_descriptors(weir, origin):
    weir.configure('limits."egress.destination_percent" = 100')
    weir.policy(rest(origin.port), {"host": OTHER_HOST, "port": origin.port, "tls": "skip"})
    proxy = weir.proxy(prefix=["prlimit", "--nofile=256:256"])
    tunnels, answer = [], b" 200 "
    while b" 200 " in answer:
        assert len(tunnels) < 128
        tunnels.append(socket.create_connection(("127.0.0.1", proxy.port), TIMEOUT))
        tunnels[-1].sendall(f"CONNECT {OTHER_HOST}:{origin.port} HTTP/1.1\r\n\r\n".encode())
        answer = tunnels[-1].recv(4096)
    assert b" 503 " in answer and b"egress.connections" in answer
    assert len(tunnels) - 1 == proxy.metric('weir_limit_effective{limit="egress.connections"}')
    assert proxy.ask("/readyz") == (503, "egress.connections is used up\n")

    for tunnel in tunnels:
        tunnel.close()
    wait_until(lambda: proxy.ask("/readyz")[0] == 200)
    assert proxy.curl(origin.url).stdout == "hello"
    assert proxy.metric("weir_accept_errors_total") == 0


def test_accepting_goes_on_after_it_has_failed(weir, origin):
    weir.policy(rest(origin.port))
    proxy = weir.proxy()
    usual = resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE, (3, usual[1]))
    with socket.create_connection(("127.0.0.1", proxy.port), 0.5) as client:
        client.sendall(f"CONNECT {HOST}:{origin.port} HTTP/1.1\r\n\r\n".encode())
        with pytest.raises(TimeoutError):
            client.recv(1)
        resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE, usual)
        client.settimeout(TIMEOUT)
        assert b" 200 " in client.recv(4096)


def test_a_violation_stays_on_record_when_the_origin_then_fails(weir, origin):
    origin.routes["/gone"] = lambda exchange: setattr(exchange, "close_connection", True)
    weir.policy(rest(origin.port, access="read-only", enforcement="audit"))
    weir.run("curl", "-s", "-X", "POST", f"https://{HOST}:{origin.port}/gone")
    event = weir.audit()[-1]
    assert (event["disposition"], event["http_response"]["code"]) == ("Detected", 502)
    assert "; then on the upstream's side" in event["status_detail"]


def test_the_flag_for_loopback_says_what_to_do_instead(weir):
    assert "[network.hosts]" in weir.run("true", flags=["--allow", "localhost:8080"], succeeds=False).stderr


def test_a_ca_and_a_log_that_were_saved_on_windows_are_read(weir, origin, pki):
    def as_on_windows(path):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))

    config, saved = weir.scratch / "config.toml", weir.scratch / "saved.pem"
    saved.write_bytes(pki.ca.read_bytes())
    as_on_windows(saved)
    config.write_text(config.read_text().replace(str(pki.ca), str(saved)))
    weir.policy(rest(origin.port))
    assert weir.run("curl", "-sf", origin.url).stdout == "hello"

    show = [weir.binary, "logs", weir.scratch / "audit.log"]
    clean = subprocess.check_output(show)
    as_on_windows(weir.scratch / "audit.log")
    assert subprocess.check_output(show) == clean != b""
