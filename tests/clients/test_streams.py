"""Tests streamed bodies and responses that proxies are known to break, through curl in a sandbox."""

import contextlib
import json
import re
import shutil
import socket
import sqlite3
import ssl
import struct
import threading
from pathlib import Path

import pytest
from harness import TIMEOUT, rest
from origin import HOST, Pki

EVENTS = {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}


@pytest.fixture(params=["plain", "redacted"])
def with_and_without_redaction(request, weir, origin):
    """Runs a test without a provider, and again with a provider whose secret is redacted from the origin's responses."""
    credential = {"name": "key", "env_vars": ["KEY"], "auth_style": "bearer", "header_name": "authorization"}
    profile = {"id": "a", "display_name": "A", "credentials": [credential], "endpoints": [rest(origin.port)]}
    (weir.scratch / "a.yaml").write_text(json.dumps(profile))
    weir.environment["KEY"] = "made-up-0123456789"
    weir.configure('[[provider]]\nname = "a"\nprofile = "a.yaml"' if request.param == "redacted" else "")


@pytest.mark.usefixtures("with_and_without_redaction")
def test_each_event_arrives_before_the_next_is_sent(weir, origin):
    received = threading.Semaphore(0)

    def events(exchange):
        exchange.body()
        exchange.start(EVENTS)
        for n in range(3):
            exchange.chunk(b"data: %d\n" % n)
            assert received.acquire(timeout=TIMEOUT)
        exchange.chunk(b"")

    origin.routes["/events"] = events
    weir.policy(rest(origin.port))
    curl = weir.start("curl", "-sSN", "-d", "{}", f"{origin.url}/events")
    for n in range(3):
        assert curl.stdout.readline() == f"data: {n}\n"
        received.release()
    assert curl.wait(TIMEOUT) == 0


@pytest.mark.parametrize("framing", [EVENTS, {"Content-Type": "text/event-stream", "Connection": "close"}])
def test_a_truncated_stream_does_not_look_complete(weir, origin, framing):
    received = threading.Event()

    def cut(exchange):
        exchange.start(framing)
        (exchange.chunk if framing is EVENTS else exchange.wfile.write)(b"data: 1\n")
        received.wait(TIMEOUT)
        exchange.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        socket.close(exchange.connection.detach())

    origin.routes["/cut"] = cut
    weir.policy(rest(origin.port))
    curl = weir.start("curl", "-sSN", f"{origin.url}/cut")
    assert curl.stdout.readline() == "data: 1\n"
    received.set()
    assert curl.wait(TIMEOUT) != 0
    record = weir.audit()[-1]
    assert (record["status"], record["status_detail"]) == ("Failure", "on the upstream's side, connection reset")


def test_an_upload_that_expects_100_continue_is_not_kept_waiting(weir, origin):
    origin.routes["/up"] = lambda exchange: exchange.reply(b"%d" % len(exchange.body()))
    weir.policy(rest(origin.port, rules=[{"allow": {"method": "PUT", "path": "/up"}}]))
    (weir.project / "file").write_bytes(bytes(2_000_000))
    # Without a 100 or a rejection, curl would wait for longer than the test does.
    put = ["curl", "-sS", "--http1.1", "-H", "Expect: 100-continue", "--expect100-timeout", "9999", "-T", "file"]
    assert weir.run(*put, f"{origin.url}/up").stdout == "2000000"
    refused = weir.run(*put, "-o", "/dev/null", "-w", "%{http_code} %{size_upload}", f"{origin.url}/elsewhere")
    assert refused.stdout == "403 0"


@pytest.mark.usefixtures("with_and_without_redaction")
def test_head_keeps_its_length_and_is_covered_by_a_get_rule(weir, origin):
    origin.routes["/file"] = lambda exchange: exchange.reply(bytes(1 << 20), "application/octet-stream")
    weir.policy(rest(origin.port, rules=[{"allow": {"method": "GET", "path": "/file"}}]))
    report = ["-sS", "-o", "/dev/null", "-w", "%header{content-length} %{size_download} %{num_connects}\n"]
    both = weir.run("curl", *report, "-I", f"{origin.url}/file", "--next", *report, f"{origin.url}/file")
    assert both.stdout == "1048576 0 1\n1048576 1048576 0\n"


@pytest.mark.parametrize("mode", ["sigv4:body", "sigv4:no_body"])
def test_a_signed_upload_is_told_to_continue(weir, origin, mode):
    keys = [{"name": name, "env_vars": [name]} for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    weir.environment |= {key["name"]: f"made-up-{n}-0123456789" for n, key in enumerate(keys)}
    origin.routes["/up"] = lambda got: got.reply(
        b"%d %s" % (len(got.body()), got.headers["Authorization"][:16].encode())
    )
    (weir.project / "file").write_bytes(bytes(2_000_000))
    put = ["curl", "-sS", "--http1.1", "-H", "Expect: 100-continue", "--expect100-timeout", "9999", "-T", "file"]
    signed = rest(origin.port, credential_signing=mode, signing_service="s3", signing_region="us-east-1")
    profile = {"id": "s", "display_name": "S", "binaries": ["/**"], "credentials": keys, "endpoints": [signed]}
    (weir.scratch / "s.yaml").write_text(json.dumps(profile))
    done = weir.run(*put, f"{origin.url}/up", flags=["--provider", weir.scratch / "s.yaml"])
    assert done.stdout == "2000000 AWS4-HMAC-SHA256"


def test_a_large_upload_is_streamed_in_flat_memory(weir, origin):
    origin.routes["/up"] = lambda exchange: exchange.reply(b"%d" % len(exchange.body()))
    weir.policy(rest(origin.port))
    proxy, peaks = weir.proxy(), []
    for size in (1 << 20, 50 << 20):
        (weir.scratch / "file").write_bytes(bytes(size))
        put = ["--http1.1", "-H", "Transfer-Encoding: chunked", "-T", weir.scratch / "file", f"{origin.url}/up"]
        assert proxy.curl(*put).stdout == str(size)
        peaks.append(int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{proxy.process.pid}/status").read_text())[1]))
    assert peaks[1] - peaks[0] < 8 << 10


def test_extra_roots_are_trusted_inside_for_a_tunnel(weir, origin, pki, tmp_path):
    weir.policy({"host": HOST, "port": origin.port, "tls": "skip"})
    # A file of roots may also hold a key, which must stay outside.
    other = tmp_path / "other"
    other.mkdir()
    (other / "both.pem").write_text(Pki(other).ca.read_text() + (other / "ca.key").read_text())
    weir.environment["SSL_CERT_FILE"] = str(other / "both.pem")
    script = f"curl -sS {origin.url}; cp /.weir/ca-bundle.pem /.weir/cacerts ~/.pki/nssdb/cert9.db ."
    assert weir.run("sh", "-ec", script).stdout == "hello"
    assert "PRIVATE KEY" not in (weir.project / "ca-bundle.pem").read_text()
    with contextlib.closing(sqlite3.connect(weir.project / "cert9.db")) as chromium:
        assert chromium.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        stored = [der for (der,) in chromium.execute("SELECT a11 FROM nssPublic WHERE a11 NOT NULL")]
    for root in (pki.ca, other / "ca.pem"):
        der = ssl.PEM_cert_to_DER_cert(root.read_text())
        assert der in stored and der in (weir.project / "cacerts").read_bytes()


def test_a_long_lived_sandbox_trusts_a_whole_bundle_of_extra_roots(weir, sandboxes, origin, tmp_path):
    weir.policy({"host": HOST, "port": origin.port, "tls": "skip"})
    weir.environment["SSL_CERT_FILE"] = str(shutil.copy("/etc/ssl/certs/ca-certificates.crt", tmp_path / "roots"))
    assert sandboxes.create().run("bash", stdin=f"curl -sS {origin.url}").stdout == b"hello"
