"""Tests HTTP/2 with real peers: curl, Node and gRPC."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from harness import rest
from origin import HOST

GRPC_CLIENT = """
import queue, sys, grpc
target, secure = sys.argv[1], sys.argv[2] == "True"
channel = grpc.secure_channel(target, grpc.ssl_channel_credentials()) if secure else grpc.insecure_channel(target)

reply, call = channel.unary_unary("/shop.Stock/Get").with_call(b"x" * 1_000_000)
print(len(reply), dict(call.trailing_metadata())["shelf"])
try:
    channel.unary_unary("/shop.Stock/Drop")(b"")
except grpc.RpcError as error:
    print(error.code().name, "weir denied POST" in error.details())

# Each message is sent only once the one before it has been answered.
outbox = queue.SimpleQueue()
replies = channel.stream_stream("/shop.Stock/Watch")(iter(outbox.get, None))
for word in (b"one", b"two"):
    outbox.put(word)
    print(next(replies).decode())
outbox.put(None)
print(list(replies), replies.code().name)
"""

# With a socket of its own, Node speaks HTTP/2 and offers no ALPN.
NODE_WITHOUT_ALPN = """
const url = new URL(process.argv[1]);
const createConnection = () => require("tls").connect(url.port, url.hostname, { servername: url.hostname });
const session = require("http2").connect(url, { createConnection });
const status = method => new Promise(done =>
  session.request({ ":method": method, ":path": "/" }).on("response", head => done(head[":status"])).resume().end());
(async () => { console.log(await status("GET"), await status("DELETE"), session.alpnProtocol); session.close(); })();
"""

NODE_ORIGIN = """
const [key, cert] = process.argv.slice(1).map(file => require("fs").readFileSync(file));
const server = require("http2").createSecureServer({ key, cert }, (asked, reply) => reply.end(asked.httpVersion));
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
"""


@pytest.fixture
def grpc_origin(pki):
    """Provides a gRPC server, which speaks only HTTP/2. `ports[True]` has TLS, and `ports[False]` does not."""

    def get(request, context):
        context.set_trailing_metadata([("shelf", "seven")])
        return request

    def drop(request, context):
        server.dropped = True
        return b""

    methods = {
        "Get": grpc.unary_unary_rpc_method_handler(get),
        "Drop": grpc.unary_unary_rpc_method_handler(drop),
        "Watch": grpc.stream_stream_rpc_method_handler(lambda words, _: (word.upper() for word in words)),
    }
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("shop.Stock", methods)])
    keys = grpc.ssl_server_credentials([(pki.key.read_bytes(), pki.certificate.read_bytes())])
    server.ports = {True: server.add_secure_port("127.0.0.1:0", keys), False: server.add_insecure_port("127.0.0.1:0")}
    server.dropped = False
    server.start()
    yield server
    server.stop(0).wait()


@pytest.mark.parametrize("secure", [True, False])
def test_grpc_methods_are_evaluated_separately_on_one_connection(weir, grpc_origin, secure):
    port = grpc_origin.ports[secure]
    rules = [{"allow": {"method": "POST", "path": f"/shop.Stock/{name}"}} for name in ("Get", "Watch")]
    weir.policy(rest(port, rules=rules))
    flags = ["--ro", sys.prefix, "--ro", Path(sys.base_prefix).resolve()]
    output = weir.run(sys.executable, "-c", GRPC_CLIENT, f"{HOST}:{port}", secure, flags=flags).stdout
    assert output.splitlines() == ["1000000 seven", "PERMISSION_DENIED True", "ONE", "TWO", "[] OK"]
    assert not grpc_origin.dropped
    events = [(event["class_uid"], event["action"]) for event in weir.audit()]
    assert events == [(4001, "Allowed"), (4002, "Allowed"), (4002, "Denied"), (4002, "Allowed")]


def test_curl_speaks_http2_to_an_origin_that_does_not(weir, origin):
    origin.routes["/echo"] = lambda exchange: exchange.reply(exchange.body())
    weir.policy(rest(origin.port, access="read-write"))
    (weir.project / "sent").write_bytes(bytes(range(256)) * 12_000)
    url, told = (
        f"https://{HOST}:{origin.port}/echo",
        ["--http2", "-sw", "%{http_version} %{http_code} %{num_connects},"],
    )
    requests = [*told, "-o", "back", "--data-binary", "@sent", url, "--next", *told, "-o", "no", "-X", "DELETE", url]
    assert weir.run("curl", *requests).stdout == "2 200 1,2 403 0,"
    assert (weir.project / "back").read_bytes() == (weir.project / "sent").read_bytes()
    assert origin.seen == [("POST", "/echo")]


def test_a_client_may_leave_alpn_out(weir, origin):
    weir.policy(rest(origin.port, access="read-only"))
    assert weir.run("node", "-e", NODE_WITHOUT_ALPN, f"https://{HOST}:{origin.port}").stdout == "200 403 false\n"


def test_an_http1_client_reaches_an_origin_whose_alpn_refuses_http1(weir, pki):
    weir.started.append(subprocess.Popen(["node", "-e", NODE_ORIGIN, pki.key, pki.certificate], stdout=subprocess.PIPE))
    port = int(weir.started[0].stdout.readline())
    weir.policy(rest(port))
    assert weir.run("curl", "--http1.1", "-sw", " %{http_version}", f"https://{HOST}:{port}/").stdout == "2.0 1.1"


@pytest.mark.parametrize("upload", [[], ["-d", "sent"]], ids=["GET", "POST"])
@pytest.mark.parametrize("load", ["-c 4 -m 50", "-c 2 -m 64", "-c 5 -m 100"])
def test_h2load_gets_through_weir_what_it_gets_directly(weir, pki, load, upload):
    server = NODE_ORIGIN.replace("{ key, cert }", "{ key, cert, allowHTTP1: true }")
    weir.started.append(subprocess.Popen(["node", "-e", server, pki.key, pki.certificate], stdout=subprocess.PIPE))
    port = int(weir.started[0].stdout.readline())
    weir.policy(rest(port))
    (weir.project / "sent").write_text("x" * 2000)
    command = ["h2load", "-n", "1000", *load.split(), *upload]
    direct = subprocess.check_output([*command, f"https://127.0.0.1:{port}/"], cwd=weir.project, text=True)
    through = weir.run(*command, f"https://{HOST}:{port}/").stdout

    def totals(report):
        return [line for line in report.splitlines() if line.startswith(("requests:", "status codes:", "Application"))]

    assert totals(through) == totals(direct) and "1000 2xx" in through


def test_an_http1_client_reaches_a_grpc_server(weir, grpc_origin):
    port = grpc_origin.ports[True]
    weir.policy(rest(port))
    (weir.project / "sent").write_bytes(b"\0\0\0\0\2hi")
    fields = ["-H", "Content-Type: application/grpc", "-H", "TE: trailers", "--data-binary", "@sent"]
    output = weir.run("curl", "--http1.1", "-sw", " %{http_version}", *fields, f"https://{HOST}:{port}/shop.Stock/Get")
    assert output.stdout == "\0\0\0\0\2hi 1.1"
