"""Tests the example middleware service and the built-in middleware, between real clients and an origin."""

import gzip
import json
import subprocess
import sys
import threading
from pathlib import Path

import jwt
import pytest
import zstandard
from harness import TIMEOUT, rest
from origin import OTHER_HOST, Pki
from test_websocket import echo, run  # noqa: F401

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/middleware"
TOKEN = "ghp_" + "a1B2" * 9


class Guard:
    """The example service guard.py, registered as the middleware `guard`."""

    def __init__(self, weir):
        self.weir, self.process, self.port = weir, None, 0

    def start(self, *arguments):
        command = [sys.executable, "-B", EXAMPLE / "guard.py", "--listen", f"127.0.0.1:{self.port}", *arguments]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.port = int(self.process.stdout.readline().split()[-1])
        self.register(f'grpc_endpoint = "http://127.0.0.1:{self.port}"\nallow_insecure_transport = true')

    def register(self, keys):
        self.weir.configure(f'[[middleware]]\nname = "guard"\nmax_payload_bytes = 4194304\ntimeout = "30s"\n{keys}')

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None


@pytest.fixture
def guard(weir):
    service = Guard(weir)
    yield service
    service.stop()


@pytest.fixture
def mirror(origin):
    """Provides an origin that echoes the request's body and the header that the service added."""

    def reflect(exchange):
        exchange.reply(exchange.body() + exchange.headers.get("x-openshell-middleware-guard", "").encode())

    origin.routes["*"] = reflect
    return origin


def stage(middleware, on_error="fail_closed", **config):
    entry = {"middleware": middleware, "config": config, "on_error": on_error, "endpoints": {"include": ["**"]}}
    return {"network_middlewares": {"scan": entry}}


def command(weir, *arguments):
    options = {"env": weir.environment, "cwd": weir.scratch, "capture_output": True, "text": True}
    return subprocess.run([weir.binary, *arguments], timeout=TIMEOUT, check=False, **options)


def check(weir, *arguments):
    return command(weir, "middleware", "check", "--config", "config.toml", *arguments, "guard")


def test_the_example_redacts_and_denies(weir, guard, mirror):
    guard.start()
    weir.policy(rest(mirror.port), **stage("guard", words=["bluebird"]))
    (weir.project / "large").write_text("Bluebird".rjust(4 * 1024 * 1024 - 2))
    for version in ("--http1.1", "--http2"):
        assert weir.run("curl", "-sS", version, "-d", "a Bluebird", mirror.url).stdout == "a [REDACTED]checked"
    answer = weir.run("curl", "-sS", "--data-binary", "@large", mirror.url).stdout
    assert (len(answer), answer.strip()) == (4 * 1024 * 1024 + 7, "[REDACTED]checked")

    weir.policy(rest(mirror.port), **stage("guard", words=["bluebird"], mode="deny"))
    denied = weir.run("curl", "-sS", "-d", "bluebird", mirror.url)
    assert json.loads(denied.stdout)["reason_code"] == "listed_word"
    assert "middleware refused it (scan: listed_word)" in denied.stderr
    finding, request = weir.audit()[-2:]
    assert (finding["finding_info"]["uid"], finding["severity"]) == ("guard.finding", "Low")
    assert request["status_detail"] == "middleware_denied:scan:listed_word"
    assert len(mirror.seen) == 3


def test_the_example_inspects_websocket_text(weir, guard, echo):  # noqa: F811
    guard.start()
    # A preflight times out after a second however busy the machine is, so the first call warms the service up.
    check(weir)
    weir.policy(rest(echo.port), **stage("guard", words=["bluebird"]))
    script = """
with compressing("/") as socket:
    socket.recv()
    for message in ("a bluebird", b"a bluebird", "é bluebird"):
        socket.send(message)
        socket.recv()
"""
    run(weir, echo, script)
    assert echo.seen == ["a [REDACTED]", b"a bluebird", "é [REDACTED]"]


@pytest.mark.parametrize("on_error", ["fail_closed", "fail_open"])
def test_traffic_follows_on_error_while_the_service_is_down_and_then_recovers(weir, guard, mirror, on_error):
    guard.start()
    guard.stop()
    weir.policy(rest(mirror.port), **stage("guard", on_error, words=["bluebird"]))
    assert "until it answers" in weir.run("true").stderr
    proxy = weir.proxy()
    for _ in range(2):
        answer = proxy.curl("-d", "bluebird", mirror.url).stdout
        assert answer == "bluebird" if on_error == "fail_open" else json.loads(answer)["error"] == "middleware_failed"
        guard.start()
        assert proxy.curl("-d", "bluebird", mirror.url).stdout == "[REDACTED]checked"
        guard.stop()


def test_tls_with_a_private_ca_and_the_caller_token(weir, guard, mirror, pki, tmp_path_factory):
    key = weir.scratch / "weir.pem"
    key.write_text(command(weir, "middleware", "key").stdout)
    published = jwt.PyJWKSet.from_json(command(weir, "middleware", "key", "--jwks").stdout).keys[0]
    assert published.key == jwt.get_algorithm_by_name("EdDSA").prepare_key(key.read_text())
    guard.start("--tls", pki.key, pki.certificate, "--weir-key", key)
    endpoint = f'grpc_endpoint = "https://{OTHER_HOST}:{guard.port}"\n'
    trusted = f'{endpoint}tls_ca_cert_path = "{pki.ca}"\n'

    guard.register(trusted)
    weir.policy(rest(mirror.port), **stage("guard", words=["bluebird"]))
    assert weir.run("curl", "-sS", "-d", "bluebird", mirror.url).stdout == "[REDACTED]checked"
    assert "weir middleware key" in check(weir, "--state-dir", "another").stdout
    for keys, cause in (
        (endpoint, "not signed by a trusted root"),
        (f'{endpoint}tls_ca_cert_path = "{Pki(tmp_path_factory.mktemp("other")).ca}"', "TLS with the service failed"),
        (trusted + 'audience = "other"', "status 16"),
        (trusted + "allow_insecure_transport = true", "status 16"),
    ):
        guard.register(keys)
        checked = check(weir)
        assert checked.returncode == 1 and cause in checked.stdout, checked.stdout

    guard.stop()
    guard.start("--tls", pki.key, pki.certificate, "--audience", "other")
    guard.register(trusted)
    assert "`expected_audience`" in check(weir).stdout


def test_check_reports_what_a_service_offers_and_which_rule_it_breaks(weir, guard):
    guard.start()
    checked = check(weir, "--policy", EXAMPLE / "policy.yaml")
    assert checked.returncode == 0, checked.stdout
    for output in ("offers HTTP requests", 'the config of "words"', "message of 4194304 bytes", " ms "):
        assert output in checked.stdout

    weir.policy(rest(443), **stage("guard", mode="shout"))
    checked = check(weir, "--policy", "policy.yaml")
    assert checked.returncode == 1 and "which is redact or deny" in checked.stdout
    refused = weir.run("touch", "ran", succeeds=False)
    assert refused.returncode == 125 and not (weir.project / "ran").exists()
    assert "does not accept the entry's `config`" in refused.stderr and "redact or deny" not in refused.stderr

    guard.stop()
    assert "connection refused" in check(weir).stdout


def test_a_policy_names_only_what_is_registered(weir):
    policy = ["policy", "check", "--strict", "--config", EXAMPLE / "config.toml", EXAMPLE / "policy.yaml"]
    assert command(weir, *policy).returncode == 0
    weir.policy(rest(443), **stage("guard"))
    for flags, status, level in (([], 0, "warning"), (["--config", "config.toml"], 1, "error")):
        checked = command(weir, "policy", "check", *flags, "policy.yaml")
        assert checked.returncode == status and f"{level}: no [[middleware]]" in checked.stderr
    assert weir.run("true", succeeds=False).returncode == 125
    weir.policy(rest(443), **stage("weir/secrets", patterns=["("]))
    assert "pattern 1 cannot be used" in command(weir, "policy", "check", "policy.yaml").stderr


def test_secrets_are_found_in_compressed_bodies(weir, mirror):
    weir.policy(rest(mirror.port), **stage("weir/secrets", patterns=["acme_[0-9]+"]))
    proxy, sent, back = weir.proxy(), weir.scratch / "sent", weir.scratch / "back"
    text = json.dumps({"lines": list(range(50_000)), "token": TOKEN, "own": "acme_7"}).encode()

    def post(coding, body):
        sent.write_bytes(body)
        proxy.curl("-H", f"Content-Encoding: {coding}", "--data-binary", f"@{sent}", "-o", back, mirror.url)
        return back.read_bytes()

    def zstd_stream(plain):
        stream = zstandard.ZstdCompressor().compressobj()
        return stream.compress(plain) + stream.flush()

    def unzstd(encoded):
        return zstandard.ZstdDecompressor().decompressobj().decompress(encoded)

    redacted = text.replace(TOKEN.encode(), b"[REDACTED]").replace(b"acme_7", b"[REDACTED]")
    for coding, pack, unpack in (("gzip", gzip.compress, gzip.decompress), ("zstd", zstd_stream, unzstd)):
        assert unpack(post(coding, pack(text))) == redacted
        assert post(coding, clean := pack(b"nothing to hide")) == clean
        assert json.loads(post(coding, pack(bytes(5 * 1024 * 1024))))["limit"] == "middleware.decoded_bytes"
    assert "neither gzip nor zstd" in json.loads(post("br", b"anything"))["detail"]
    proxy.stop()
    assert TOKEN not in json.dumps(weir.audit())

    weir.policy(rest(mirror.port), **stage("weir/secrets", "fail_open", mode="deny"))
    assert json.loads(weir.run("curl", "-sS", "-d", TOKEN, mirror.url).stdout)["reason_code"] == "secret_found"


def test_an_upload_is_told_to_continue_and_its_reply_streams(weir, guard, origin):
    received = threading.Semaphore(0)

    def events(exchange):
        size = len(exchange.body())
        exchange.start({"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for _ in range(3):
            exchange.chunk(b"data: %d\n" % size)
            assert received.acquire(timeout=TIMEOUT)
        exchange.chunk(b"")

    origin.routes["*"] = events
    guard.start()
    weir.policy(rest(origin.port), **stage("guard", words=["bluebird"]))
    (weir.project / "file").write_text("bluebird".rjust(2_000_000))
    # Without a 100, curl would wait for longer than the test does.
    expect = ["--http1.1", "-H", "Expect: 100-continue", "--expect100-timeout", "9999"]
    curl = weir.start("curl", "-sSN", *expect, "-T", "file", origin.url)
    for _ in range(3):
        assert curl.stdout.readline() == "data: 2000002\n"
        received.release()
    assert curl.wait(TIMEOUT) == 0
