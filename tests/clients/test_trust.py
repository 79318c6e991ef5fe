"""Tests upstream TLS: which certificates are trusted and for how long, and origins that choose no protocol in ALPN."""

import glob
import json
import os
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import HTTPServer

import pytest
from harness import TIMEOUT, rest, wait_until
from origin import HOST, Exchange, Origin


def shifted_clock(**settings):
    """Returns the environment variables that shift a program's wall clock, and leave its monotonic clock alone."""
    (library,) = glob.glob("/usr/lib/*/faketime/libfaketime.so.1")
    return {"LD_PRELOAD": library, "FAKETIME_DONT_FAKE_MONOTONIC": "1"} | settings


class SelfSigned:
    """A certificate as `openssl req -x509` makes it by default, which marks it as a CA."""

    def __init__(self, directory, name, arguments, made="+0"):
        self.certificate, self.key = directory / f"{name}.pem", directory / f"{name}.key"
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        command += f" -keyout {self.key} -out {self.certificate} {arguments}"
        subprocess.run(command.split(), env=os.environ | shifted_clock(FAKETIME=made), check=True, capture_output=True)

    def server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key)
        return context


def trust(weir, *files):
    listed = json.dumps([str(file) for file in files])
    draft = weir.scratch / "draft.toml"
    draft.write_text(f'[network]\nextra_ca = {listed}\n[network.hosts]\n"{HOST}" = "127.0.0.1"\n')
    draft.rename(weir.scratch / "config.toml")


@pytest.mark.parametrize(
    ("arguments", "made", "expected"),
    [
        (f"-subj /CN=any -addext subjectAltName=DNS:{HOST}", "+0", "hello"),
        (f"-subj /O=Example/CN={HOST}", "+0", "hello"),
        ("-subj /CN=*.weir.test", "+0", "hello"),
        ("-subj /CN=other.test", "+0", "for another name"),
        (f"-subj /CN={HOST} -addext subjectAltName=DNS:other.test", "+0", "for another name"),
        (f"-subj /CN={HOST}", "-3d", "has expired"),
        (f"-subj /CN={HOST}", "+3d", "not yet valid"),
    ],
)
def test_a_listed_self_signed_certificate_is_accepted_for_its_name_and_dates(weir, arguments, made, expected):
    own = SelfSigned(weir.scratch, "own", arguments, made)
    trust(weir, own.certificate)
    with Origin(own) as origin:
        weir.policy(rest(origin.port))
        assert expected in weir.proxy().curl(origin.url).stdout


def test_a_self_signed_certificate_is_refused_unless_that_very_one_is_listed(weir):
    own, twin = (SelfSigned(weir.scratch, name, f"-subj /CN={HOST}") for name in ("own", "twin"))
    trust(weir, twin.certificate)
    with Origin(own) as origin:
        weir.policy(rest(origin.port))
        assert "a private one goes in `extra_ca`" in weir.proxy().curl(origin.url).stdout and not origin.seen


def test_a_connection_that_was_busy_when_its_root_was_withdrawn_serves_nobody_else(weir, origin):
    release = threading.Event()
    origin.routes["/slow"] = lambda exchange: (release.wait(TIMEOUT), exchange.reply(b"whole"))
    weir.policy(rest(origin.port))
    proxy = weir.proxy()
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(proxy.curl, f"{origin.url}/slow", f"{origin.url}/same-client")
        wait_until(lambda: origin.seen)
        trust(weir)
        wait_until(lambda: proxy.metric("weir_generation") > 1)
        release.set()
        assert slow.result().stdout.startswith("whole{")
    assert "not signed by a trusted root" in proxy.curl(origin.url).stdout
    assert origin.seen == [("GET", "/slow")]


def test_certificates_are_valid_once_a_clock_that_was_ahead_is_set_right(weir, origin):
    offset = weir.scratch / "offset"
    offset.write_text("+3d\n")
    weir.environment |= shifted_clock(FAKETIME_TIMESTAMP_FILE=str(offset), FAKETIME_NO_CACHE="1")
    weir.policy(rest(origin.port))
    proxy = weir.proxy()
    assert "not yet valid" in proxy.curl(origin.url).stderr
    offset.write_text("+0\n")
    assert proxy.curl(origin.url).stdout == "hello"


@pytest.fixture
def nghttpd(weir, pki):
    """Provides the URL of a server that speaks only HTTP/2, and chooses no protocol when ALPN offers only HTTP/1.1."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    (weir.scratch / "site").mkdir()
    (weir.scratch / "site/page").write_text("served")
    command = ["nghttpd", "--address=127.0.0.1", "--echo-upload", "-d", "site", str(port), pki.key, pki.certificate]
    environment = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin"}
    weir.started.append(subprocess.Popen(command, cwd=weir.scratch, env=environment))

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(listens)
    weir.configure("limits.egress.alpn_probe = '30s'")
    weir.policy(rest(port))
    return f"https://{HOST}:{port}/page"


@pytest.mark.parametrize("version", ["--http1.1", "--http2", "--no-alpn"])
@pytest.mark.parametrize(("body", "expected"), [([], "served"), (["--data", "sent"], "sent")])
def test_an_origin_with_only_http2_that_chooses_no_protocol_is_reached(weir, nghttpd, version, body, expected):
    proxy = weir.proxy()
    for _ in range(2):
        assert proxy.curl(version, *body, nghttpd, nghttpd).stdout == expected * 2


def test_a_post_reaches_an_origin_without_alpn_that_serves_one_connection_at_a_time(weir, pki):
    with HTTPServer(("127.0.0.1", 0), Exchange) as server:
        server.socket = pki.server_context().wrap_socket(server.socket, server_side=True)
        server.routes, server.seen = {"*": lambda exchange: exchange.reply(exchange.body())}, []
        threading.Thread(target=server.handle_request, daemon=True).start()
        weir.policy(rest(server.server_port))
        proxy = weir.proxy()
        assert proxy.curl("--data", "once", f"https://{HOST}:{server.server_port}/").stdout == "once"
        assert server.seen == [("POST", "/")]
        assert proxy.metric('weir_limit_hits_total{limit="egress.alpn_probe"}') == 1
