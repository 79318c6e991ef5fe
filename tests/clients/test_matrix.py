"""Tests the clients of docs/clients.md that no other file covers, unconfigured. Only `scripts/test --full` runs these."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from harness import TIMEOUT, rest
from origin import HOST
from test_packages import serve_wheel

GO = """package main
import ("io"; "net/http"; "os")
func main() {
    reply, err := http.Get(os.Args[1])
    if err != nil { panic(err) }
    io.Copy(os.Stdout, reply.Body)
}"""
JAVA = """import java.net.URI; import java.net.http.*;
class Get { public static void main(String[] arguments) throws Exception {
    var url = URI.create(arguments[0]);
    var old = new String(url.toURL().openStream().readAllBytes());
    var reply = HttpClient.newHttpClient().send(HttpRequest.newBuilder(url).build(), HttpResponse.BodyHandlers.ofString());
    System.out.print(old.equals(reply.body()) ? old : "they differ");
} }"""
AIOHTTP = """import aiohttp, asyncio, sys
async def get():
    async with aiohttp.request("GET", sys.argv[1]) as reply: print(await reply.text())
asyncio.run(get())"""
BOTO3 = """import boto3, sys
s3 = boto3.client("s3", endpoint_url=sys.argv[1], aws_access_key_id="a", aws_secret_access_key="b")
print(s3.get_object(Bucket="a.b", Key="k")["Body"].read().decode())"""
# Each of these commands is given a URL, and prints the response.
FETCHERS = {
    "curl": ["curl", "-sS"],
    "wget": ["wget", "-qO-"],
    "go": ["./get"],
    "java": ["java", "Get.java"],
    "node": ["node", "-e", "fetch(process.argv[1]).then(reply => reply.text()).then(console.log)"],
    "urllib": ["python", "-c", "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"],
    "requests": ["python", "-c", "import sys, requests; print(requests.get(sys.argv[1]).text)"],
    "httpx": ["python", "-c", "import sys, httpx; print(httpx.get(sys.argv[1]).text)"],
    "aiohttp": ["python", "-c", AIOHTTP],
    "boto3": ["python", "-c", BOTO3],
    "chromium": ["chromium", "--headless", "--dump-dom"],
}


@pytest.fixture
def weir(weir, tools):
    """Extends the `weir` fixture by putting the clients on PATH."""
    first = Path(sys.executable).parent
    weir.environment["PATH"] = f"{first}:{os.environ['PATH']}:{tools / 'matrix/bin'}"
    return weir


@pytest.mark.parametrize("client", FETCHERS)
def test_a_client_fetches_and_its_request_is_evaluated(weir, origin, client):
    (weir.project / "get.go").write_text(GO)
    (weir.project / "Get.java").write_text(JAVA)
    if client == "go":
        subprocess.run(["go", "build", "get.go"], cwd=weir.project, env=weir.environment, check=True)
    weir.policy(rest(origin.port, access="read-only"))
    assert "hello" in weir.run(*FETCHERS[client], origin.url).stdout
    requests = [record for record in weir.audit() if "http_request" in record]
    assert any(record["action"] == "Allowed" for record in requests)


def test_uv(weir, origin):
    serve_wheel(origin)
    weir.policy(rest(origin.port, access="read-only"))
    script = f"uv -q venv env; uv -q pip install -p env --index-url {origin.url} greeting; env/bin/python -m greeting"
    assert weir.run("sh", "-ec", script).stdout == "from pip\n"


def test_the_java_store_keeps_the_public_roots(weir):
    listing = weir.run("keytool", "-list", "-keystore", "/.weir/cacerts", "-storepass", "changeit").stdout
    bundle = weir.run("sh", "-c", "cat $SSL_CERT_FILE").stdout
    assert listing.count("trustedCertEntry") == bundle.count("BEGIN CERTIFICATE") > 1


@contextlib.contextmanager
def serving(command, **options):
    """Runs the server that `command(port)` describes on a free loopback port, and yields the port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([str(word) for word in command(port)], **options) as server:
        try:
            deadline = time.monotonic() + TIMEOUT
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                assert time.monotonic() < deadline and server.poll() is None
                time.sleep(0.05)
            yield port
        finally:
            server.terminate()


def run_by_flag_and_by_policy(weir, port, *command):
    """Runs a command under `--allow` and under a `tcp` endpoint, and returns its output, which must be the same."""
    by_flag = weir.run(*command, flags=["--allow", f"{HOST}:{port}"]).stdout
    weir.policy({"host": HOST, "port": port, "protocol": "tcp"})
    assert weir.run(*command).stdout == by_flag
    return by_flag


def test_redis(weir, tools):
    with serving(
        lambda port: [tools / "matrix/bin/redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    ) as port:
        assert run_by_flag_and_by_policy(weir, port, "redis-cli", "-h", HOST, "-p", port, "ping") == "PONG\n"


@pytest.fixture
def account():
    """Provides `subprocess` options for an ordinary user and a directory of theirs. Neither server runs as root."""
    with tempfile.TemporaryDirectory() as directory:
        if os.geteuid() == 0:
            shutil.chown(directory, "postgres")
        yield {"user": "postgres" if os.geteuid() == 0 else None, "cwd": directory}


def copy_to_account(account, source, name):
    subprocess.run(["sh", "-c", f"umask 77; cat >{name}"], input=source.read_bytes(), check=True, **account)
    return f"{account['cwd']}/{name}"


def test_postgresql(weir, pki, account):
    programs, data = max(Path("/usr/lib/postgresql").glob("*/bin")), account["cwd"]
    subprocess.run([programs / "initdb", "-U", "test", "-A", "trust", "--no-sync", data], check=True, **account)
    copy_to_account(account, pki.certificate, "server.crt")
    copy_to_account(account, pki.key, "server.key")
    server = [programs / "postgres", "-D", data, "-k", data, "-h", "127.0.0.1", "-l", "-p"]
    with serving(lambda port: [*server, port], **account) as port:
        query = f"psql -At 'postgres://test@{HOST}:{port}/postgres?sslmode=require' -c 'select 6 * 7'"
        script = f"until pg_isready -q -U test -h {HOST} -p {port}; do sleep 0.1; done; {query}"
        assert run_by_flag_and_by_policy(weir, port, "sh", "-c", script) == "42\n"


def test_ssh(weir, tools, account):
    for key in (weir.scratch / "host", weir.project / "key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    settings = [
        f"HostKey={copy_to_account(account, weir.scratch / 'host', 'host')}",
        "ListenAddress=127.0.0.1",
        "PidFile=none",
    ]
    settings += [f"AuthorizedKeysFile={copy_to_account(account, weir.project / 'key.pub', 'keys')}", "StrictModes=no"]
    server = [tools / "matrix/bin/sshd", "-D", "-e", "-f", "/dev/null", *(f"-o{setting}" for setting in settings)]
    with serving(lambda port: [*server, "-p", port], **account) as port:
        login = f"{account['user'] or getpass.getuser()}@{HOST}"
        command = ["ssh", "-n", "-i", "key", "-oStrictHostKeyChecking=accept-new", "-p", port, login, "echo far"]
        assert run_by_flag_and_by_policy(weir, port, *command) == "far\n"
