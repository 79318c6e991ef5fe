"""Tests that an allowed request arrives as it was sent, by sending random requests both directly and through weir."""

import json
import posixpath
import random
import re
import socket
import socketserver
import ssl
import subprocess
import threading
from urllib.parse import unquote

import h11
import pytest
from harness import TIMEOUT, rest
from origin import HOST

PIECES = [
    *[
        "a",
        "report",
        "v2.txt",
        "secret",
        "x.test",
        "~",
        "-",
        "_",
        "https:",
        "@",
        "+",
        ",",
        "=",
        "!",
        "$",
        "'",
        "(",
        "*",
    ],
    *[";", ";year=1", "%3B", "%3b", "%2B", "%20", "%25", "%252F", "%41", "%7e", "%C3%A9", "%e9", "%3F", "%23"],
    *[";%2F..%2F", "%2F", "%2f", "\\", "%5C", "[", "]", "{", "|", '"', ".", "..", "%2e", "%2E%2e"],
]
QUERIES = ["", "", "?", "?a=1&a=2", "?q=a+b%2Bc;d", "?u=https://x.test//y/../z", "?bad=%zz&%ff", "??=&&"]
NAMES = ["Cookie", "cookie", "X-Trace", "x-trace", "ACCEPT", "If-Match", "X_Under.score", "Accept-Encoding", "Range"]
VALUES = [b"", b"name=Ren\xe9", "é ☃".encode(), b"a\tb", b'"x, y"; q=0.5', b"a  b", b"gzip, br", b"v" * 3000]
METHODS = ["GET", "DELETE", "POST", "PUT", "PATCH", "OPTIONS", "PROPFIND", "QUERY"]
HOP_BY_HOP = [b"connection", b"keep-alive", b"transfer-encoding"]


class Recorder(socketserver.BaseRequestHandler):
    """An origin that parses requests with the strict h11 parser, and records each as it arrived."""

    def handle(self):
        stream = self.server.context.wrap_socket(self.request, server_side=True)
        parser = h11.Connection(h11.SERVER)
        while not isinstance(event := parser.next_event(), h11.ConnectionClosed):
            if event is h11.NEED_DATA:
                parser.receive_data(stream.recv(65536))
            elif isinstance(event, h11.Request):
                fields = [(name, value) for name, value in event.headers.raw_items() if name.lower() not in HOP_BY_HOP]
                seen = {"method": event.method, "target": event.target.decode(), "fields": fields, "body": b""}
            elif isinstance(event, h11.Data):
                seen["body"] += event.data
            else:
                self.server.seen.append(seen | {"trailers": event.headers.raw_items()})
                stream.sendall(parser.send(h11.Response(status_code=204, headers=[])) + parser.send(h11.EndOfMessage()))
                parser.start_next_cycle()


@pytest.fixture
def recorder(pki):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Recorder) as server:
        server.context, server.seen, server.port = pki.server_context(), [], server.server_address[1]
        server.daemon_threads = True
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


class Client:
    """Sends raw requests over TLS, directly or through a proxy, and reconnects after a denial."""

    def __init__(self, port, ca, proxy_port=None):
        self.port, self.proxy_port, self.stream = port, proxy_port, None
        self.context = ssl.create_default_context(cafile=ca)

    def status(self, request):
        if not self.stream:
            plain = socket.create_connection(("127.0.0.1", self.proxy_port or self.port), TIMEOUT)
            if self.proxy_port:
                plain.sendall(f"CONNECT {HOST}:{self.port} HTTP/1.1\r\n\r\n".encode())
                assert plain.recv(4096).startswith(b"HTTP/1.1 200")
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.stream = self.context.wrap_socket(plain, server_hostname=HOST)
        self.stream.sendall(request)
        status = int(self.stream.recv(4096)[9:12])
        if status != 204:
            self.stream = self.stream.close()
        return status


def random_request(rng, port):
    """Returns a random request's target and bytes."""
    segments = ["".join(rng.choices(PIECES, k=rng.randrange(4))) for _ in range(rng.randrange(1, 5))]
    target = "/".join(["/files", *segments]) + rng.choice(QUERIES)
    lines = [f"{rng.choice(METHODS)} {target} HTTP/1.1".encode(), f"Host: {HOST}:{port}".encode()]
    lines += [b"%s: %s" % (rng.choice(NAMES).encode(), rng.choice(VALUES)) for _ in range(rng.randrange(5))]
    pieces = [rng.randbytes(rng.choice([1, 100, 70_000])) for _ in range(rng.randrange(3))]
    framing, body = rng.choice(["none", "length", "chunks"]), b""
    if framing == "length":
        body = b"".join(pieces)
        lines.insert(rng.randrange(2, len(lines) + 1), b"content-length: %d" % len(body))
    elif framing == "chunks":
        lines.append(b"Transfer-Encoding: chunked")
        body = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)
        body += rng.choice([b"0\r\n\r\n", b"0\r\nX-Checksum: 1\r\n\r\n"])
    return target, b"\r\n".join([*lines, b"", body])


def without_dot_segments(target):
    """Removes dot segments from a target's path, as in section 5.2.4 of RFC 3986."""
    path, mark, query = target.partition("?")
    *folders, last = path.split("/")[1:]
    kept = []
    for segment in [*folders, last, *([""] if last in (".", "..") else [])]:
        if segment == "..":
            kept = kept[:-1]
        elif segment != ".":
            kept.append(segment)
    return "/" + "/".join(kept) + mark + query


def compare(weir, recorder, pki, endpoint, expected_target):
    """Sends each request both ways, and returns the targets that weir forwarded and those that it denied."""
    weir.policy(endpoint)
    proxy = weir.proxy()
    direct, proxied = Client(recorder.port, pki.ca), Client(recorder.port, proxy.ca, proxy.port)
    rng, arrived, denied = random.Random(16), [], []
    for _ in range(400):
        target, request = random_request(rng, recorder.port)
        assert direct.status(request) == 204
        expected, status = recorder.seen.pop(), proxied.status(request)
        if status == 204:
            assert recorder.seen.pop() == expected | {"target": expected_target(target)}
            arrived.append(expected_target(target))
        else:
            assert (status, recorder.seen) == (403, []), target
            denied.append(target)
    return arrived, denied


@pytest.mark.parametrize("settings", [{}, {"protocol": "rest", "access": "full"}], ids=["no rules", "preset"])
def test_without_a_path_rule_every_request_arrives_byte_for_byte(weir, recorder, pki, settings):
    endpoint = {"host": HOST, "port": recorder.port} | settings
    assert compare(weir, recorder, pki, endpoint, lambda target: target)[1] == []


def test_under_a_path_rule_a_request_arrives_unchanged_and_no_server_reads_it_as_another(weir, recorder, pki):
    rules = {"rules": [{"allow": {"method": "*", "path": "/files/**"}}], "deny_rules": [{"path": "/files/secret"}]}
    endpoint = rest(recorder.port, allow_encoded_slash=True, **rules)
    arrived, denied = compare(weir, recorder, pki, endpoint, without_dot_segments)
    assert len(arrived) > 300
    assert [
        target for target in denied if not re.search(r"secret|\.|%2e", target.partition("?")[0], re.IGNORECASE)
    ] == []

    paths = [target.partition("?")[0] for target in arrived]
    script = "console.log(JSON.stringify(JSON.parse(process.argv[1]).map(p => new URL('http://h' + p).pathname)))"
    by_node = json.loads(subprocess.check_output(["node", "-e", script, json.dumps(paths)]))
    decoded = [unquote(path) for path in paths]
    as_servlets = [unquote(re.sub(";[^/]*", "", path)) for path in paths]
    for reading in by_node + decoded + as_servlets + [path.replace("\\", "/") for path in decoded]:
        place = posixpath.normpath(reading)
        assert place != "/files/secret" and (place + "/").startswith("/files/"), reading


def test_a_client_that_half_closes_is_answered_and_one_that_has_left_frees_the_origin(weir, origin, pki):
    release, hung_up = threading.Event(), threading.Event()
    origin.routes["/slow"] = lambda exchange: release.wait(TIMEOUT) and exchange.reply(b"late")
    origin.routes["/never"] = lambda exchange: (until_closed(exchange), hung_up.set())
    weir.configure('[limits]\n"http.half_closed_wait" = "100ms"')
    weir.policy(rest(origin.port))
    proxy = weir.proxy()

    def ask(path):
        client = socket.create_connection(("127.0.0.1", proxy.port), TIMEOUT)
        client.sendall(f"GET {origin.url}{path} HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
        return client

    with ask("/slow") as client, client.makefile("rb") as answer:
        client.shutdown(socket.SHUT_WR)
        # Three probes have arrived, so the timeout has passed twice.
        assert answer.read(3) == b"HTT"
        release.set()
        assert re.fullmatch(rb"P/1.1 200 OK\r\n.*\r\n\r\nlate", answer.read(), re.DOTALL)
    ask("/never").close()
    assert hung_up.wait(TIMEOUT)


def until_closed(exchange):
    try:
        exchange.rfile.read(1)
    except OSError:
        pass


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_curls_unescaped_query_and_a_cookie_in_latin_1_arrive(weir, origin, version):
    origin.routes["*"] = lambda exchange: exchange.reply(exchange.headers["Cookie"].encode())
    (weir.project / "fields").write_bytes(b"Cookie: name=Ren\xe9")
    weir.policy(rest(origin.port))
    assert weir.run("curl", "-sf", version, "-H", "@fields", f"{origin.url}/?q=é").stdout == "name=René"
    assert origin.seen == [("GET", "/?q=é".encode().decode("latin-1"))]
