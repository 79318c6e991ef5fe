"""Tests clients that have no proxy or CA setting, and clients that insist on their own."""

import base64
import hashlib
import json
import shutil

from harness import rest
from origin import HOST

FETCH = """
import sys, urllib.error, urllib.request
for url in sys.argv[1:]:
    try:
        print(urllib.request.urlopen(url).read().decode())
    except urllib.error.HTTPError as error:
        print(error.read().decode())
"""


def test_node_resolves_and_connects_with_no_settings(weir, origin, tools):
    def greet(exchange):
        digest = hashlib.sha1(exchange.headers["Sec-WebSocket-Key"].encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11")
        accept = base64.b64encode(digest.digest()).decode()
        exchange.start({"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": accept}, 101)
        exchange.wfile.write(b"\x81\x06framed")
        exchange.rfile.read(1)

    origin.routes["/ws"] = greet
    weir.policy(rest(origin.port))
    script = f"""(async () => {{
        console.log(Object.keys(process.env).filter(name => /proxy/i.test(name)).join());
        console.log(await (await fetch("{origin.url}")).text());
        console.log((await require("dns").promises.resolve4("{HOST}")).join());
        const socket = new (require("{tools}/node_modules/ws"))("wss://{HOST}:{origin.port}/ws");
        socket.on("message", data => {{ console.log(String(data)); process.exit(); }});
    }})()"""
    printed = weir.run("node", "-e", script, flags=["--ro", tools / "node_modules"]).stdout
    assert printed.split() == ["WEIR_PROXY", "hello", "28.0.0.1", "framed"]


def test_a_raw_socket_is_subject_to_the_same_rules(weir, origin):
    weir.policy(rest(origin.port, access="read-only"))
    script = f"""
import socket, ssl
for method in ("GET", "DELETE"):
    plain = socket.create_connection((socket.gethostbyname("{HOST}"), {origin.port}))
    tls = ssl.create_default_context().wrap_socket(plain, server_hostname="{HOST}")
    tls.sendall(method.encode() + b" / HTTP/1.1\\r\\nHost: {HOST}:{origin.port}\\r\\n\\r\\n")
    print(tls.recv(12).decode())
"""
    assert weir.run("python3", "-c", script).stdout == "HTTP/1.1 200\nHTTP/1.1 403\n"
    assert origin.seen == [("GET", "/")]


def test_https_sent_to_the_proxy_without_connect(weir, origin, tools):
    weir.policy(rest(origin.port, access="read-only"))
    axios = f'require("{tools}/node_modules/axios").get("{origin.url}/axios").then(reply => console.log(reply.data))'
    script = f"""
        export HTTPS_PROXY=$WEIR_PROXY
        node -e '{axios}'
        NODE_USE_ENV_PROXY=1 node -e '{axios}'
        for method in GET DELETE; do
            curl -s -o /dev/null -w '%{{http_code}}\n' -X $method --request-target {origin.url}/bare $WEIR_PROXY
        done"""
    printed = weir.run("sh", "-ec", script, flags=["--ro", tools / "node_modules"]).stdout
    assert printed.split() == ["hello", "hello", "200", "403"]
    assert origin.seen == [("GET", "/axios"), ("GET", "/axios"), ("GET", "/bare")]


def test_strict_verifiers_accept_the_certificates(weir, origin, tools):
    weir.policy(rest(origin.port))
    python = tools / "python3.13"
    program, flags = (
        (python / "bin/python3.13", ["--ro", python]) if python.exists() else (shutil.which("python3.13"), [])
    )
    # The address is not allowed, so the supervisor answers for it without dialling.
    by_name, by_address = weir.run(program, "-c", FETCH, origin.url, "https://192.0.2.7/", flags=flags).stdout.split(
        "\n", 1
    )
    assert (by_name, json.loads(by_address)["host"]) == ("hello", "192.0.2.7")

    script = f"""openssl s_client -connect {HOST}:{origin.port} </dev/null 2>/dev/null | openssl x509 >/tmp/leaf.pem
        openssl verify -x509_strict -purpose sslserver -verify_hostname {HOST} -CAfile $SSL_CERT_FILE /tmp/leaf.pem"""
    assert weir.run("sh", "-ec", script).stdout == "/tmp/leaf.pem: OK\n"


def test_a_denial_can_be_read_and_is_summed_up_at_exit(weir, origin):
    for client in (["curl", "-sS"], ["python3", "-c", FETCH]):
        done = weir.run(*client, f"{origin.url}/a?key=secret")
        answer = json.loads(done.stdout)
        assert (answer["error"], answer["host"], answer["port"]) == ("policy_denied", HOST, origin.port)
        assert client[0] in answer["binary"]
        assert "does not list this host" in answer["message"] and f"--allow {HOST}:{origin.port}" in answer["message"]
        assert done.stderr == (
            f"weir: denied {HOST}:{origin.port} from {answer['binary']}\n"
            "      the policy does not list this host\n"
            f"      to allow it: --allow {HOST}:{origin.port}\n"
        )
    assert not origin.seen and "secret" not in json.dumps(weir.audit())

    allowed = weir.run("curl", "-sS", origin.url, flags=["--allow", f"{HOST}:{origin.port}"])
    assert (allowed.stdout, allowed.stderr) == ("hello", "")
    assert weir.audit()[-1]["http_response"] == {"code": 200}


def test_an_upstream_with_an_unknown_root_is_refused_with_the_fix(weir, origin):
    (weir.scratch / "config.toml").write_text(f'network.hosts."{HOST}" = "127.0.0.1"')
    done = weir.run("curl", "-sS", origin.url, flags=["--allow", f"{HOST}:{origin.port}"])
    assert json.loads(done.stdout)["error"] == "upstream_unreachable"
    assert "extra_ca" in done.stderr and not origin.seen
