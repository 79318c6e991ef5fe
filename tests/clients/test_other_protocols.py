"""Tests TLS connections that do not carry HTTP, and origins with which weir cannot complete a TLS handshake."""

import socketserver
import ssl
import threading

import pytest
from harness import rest
from origin import HOST

IMAP_CLIENT = """
import imaplib, ssl, sys
with imaplib.IMAP4_SSL(sys.argv[1], int(sys.argv[2]), ssl_context=ssl.create_default_context()) as mailbox:
    print(mailbox.login("me", "word")[0])
"""

# The client speaks first, and may offer protocols by ALPN.
PING_CLIENT = """
import socket, ssl, sys
context = ssl.create_default_context()
if sys.argv[3:]:
    context.set_alpn_protocols(sys.argv[3:])
with context.wrap_socket(socket.create_connection((sys.argv[1], sys.argv[2])), server_hostname=sys.argv[1]) as server:
    server.sendall(b"*1\\r\\n$4\\r\\nPING\\r\\n")
    assert server.recv(100) == b"+PONG\\r\\n"
    print(server.selected_alpn_protocol())
"""


def imap(stream):
    stream.write(b"* OK ready\r\n")
    for line in stream:
        tag, command = line.split()[:2]
        untagged = {b"CAPABILITY": b"* CAPABILITY IMAP4rev1\r\n", b"LOGOUT": b"* BYE\r\n"}.get(command, b"")
        stream.write(untagged + tag + b" OK done\r\n")


def ping(stream):
    for line in stream:
        if line == b"PING\r\n":
            stream.write(b"+PONG\r\n")


@pytest.fixture
def serve(pki):
    """Provides a function that starts a TLS server for `protocol`, and returns its port."""
    servers = []

    def start(protocol, context=None):
        context = context or pki.server_context()

        def handle(connection, *_):
            with context.wrap_socket(connection, server_side=True) as secured:
                protocol(secured.makefile("rwb", buffering=0))

        servers.append(server := socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle))
        server.daemon_threads = True
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server.server_address[1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def client(script, port, *more):
    return ["/usr/bin/python3", "-c", script, HOST, str(port), *more]


def test_a_server_that_speaks_first_is_relayed(weir, serve):
    port = serve(imap)
    assert weir.run(*client(IMAP_CLIENT, port), flags=["--allow", f"{HOST}:{port}"]).stdout == "OK\n"


@pytest.mark.parametrize(("offers", "chosen"), [([], "None"), (["first", "second"], "second")])
def test_a_client_that_speaks_first_is_relayed_and_the_origin_chooses_by_alpn(weir, serve, pki, offers, chosen):
    context = pki.server_context()
    context.set_alpn_protocols(["second"])
    port = serve(ping, context)
    assert weir.run(*client(PING_CLIENT, port, *offers), flags=["--allow", f"{HOST}:{port}"]).stdout == f"{chosen}\n"


@pytest.mark.parametrize(("protocol", "script"), [(imap, IMAP_CLIENT), (ping, PING_CLIENT)], ids=["imap", "ping"])
class TestEitherOrder:
    def test_the_origin_is_verified(self, weir, serve, protocol, script):
        port = serve(protocol)
        (weir.scratch / "config.toml").write_text(f'[network.hosts]\n"{HOST}" = "127.0.0.1"\n')
        output = weir.run(*client(script, port), flags=["--allow", f"{HOST}:{port}"], succeeds=False).stderr
        assert f"weir: could not carry {HOST}:{port}" in output and "extra_ca" in output

    def test_under_rules_the_connection_is_rejected_and_the_hint_works(self, weir, serve, protocol, script):
        port = serve(protocol)
        weir.policy(rest(port))
        assert "set `tls: skip` on the endpoint" in weir.run(*client(script, port), succeeds=False).stderr
        weir.policy(rest(port, tls="skip"))
        weir.run(*client(script, port))

    def test_the_connection_is_learnt(self, weir, serve, protocol, script):
        port, learnt = serve(protocol), weir.scratch / "learnt.yaml"
        weir.run(*client(script, port), flags=["--learn", learnt])
        weir.run(*client(script, port), flags=["--policy", learnt])


def require_client_certificate(context, version):
    context.verify_mode, context.maximum_version = ssl.CERT_REQUIRED, version


def offer_only_old_ciphers(context, version):
    context.maximum_version = version
    context.set_ciphers("ECDHE-ECDSA-AES128-SHA")


@pytest.mark.parametrize(
    ("quirk", "version"),
    [
        (require_client_certificate, ssl.TLSVersion.TLSv1_2),
        (require_client_certificate, ssl.TLSVersion.TLSv1_3),
        (offer_only_old_ciphers, ssl.TLSVersion.TLSv1_2),
    ],
)
@pytest.mark.parametrize("speaks_http", [True, False])
def test_an_origin_whose_tls_weir_cannot_speak_gets_the_hint(weir, serve, pki, quirk, version, speaks_http):
    context = pki.server_context()
    context.load_verify_locations(pki.ca)
    quirk(context, version)
    port = serve(imap, context)
    command = ["curl", "-sf", f"https://{HOST}:{port}/"] if speaks_http else client(IMAP_CLIENT, port)
    assert "tls: skip" in weir.run(*command, flags=["--allow", f"{HOST}:{port}"], succeeds=False).stderr
