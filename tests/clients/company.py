"""A mock corporate network in a private network namespace: GitHub, S3 and two model APIs, behind tinyproxy."""

import base64
import functools
import gzip
import hashlib
import io
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import zlib
from urllib.parse import parse_qs, unquote, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from harness import TIMEOUT
from origin import Origin
from websockets.sync.server import serve

INTERNET, PROXY_SOURCE = "10.77.0.2", "10.77.0.3"
S3 = "bucket.s3.eu-west-1.amazonaws.com"
LFS = "github-cloud.s3.amazonaws.com"
HOSTS = (
    LFS,
    "github.com",
    "api.github.com",
    "api.openai.com",
    "api.anthropic.com",
    S3,
    "chat.weir.test",
    "wiki.weir.test",
)
INSIDE = "WEIR_TEST_OWN_NETWORK"


def in_private_network(test):
    """Decorates a test so that it runs in a new pytest, in a network namespace with two local addresses and no route."""

    @functools.wraps(test)
    def wrapper(**fixtures):
        if INSIDE in os.environ:
            return test(**fixtures)
        user_namespace = [] if os.geteuid() == 0 else ["--user", "--map-current-user", "--keep-caps"]
        addresses = "".join(f"ip address add {address}/32 dev lo && " for address in (INTERNET, PROXY_SOURCE))
        set_up = f'PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && {addresses}exec "$@"'
        name = f"{sys.modules[test.__module__].__file__}::{test.__name__}"
        pytest = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", name]
        command = ["unshare", *user_namespace, "--net", "sh", "-c", set_up, "sh", *pytest]
        assert subprocess.run(command, env=os.environ | {INSIDE: "1"}, check=False).returncode == 0

    return wrapper


class Tinyproxy:
    """A corporate proxy that requires a login. It dials from PROXY_SOURCE, so an origin can tell who came through it."""

    def __init__(self, directory, password):
        settings = f"Listen 127.0.0.1\nPort 3128\nBind {PROXY_SOURCE}\nBasicAuth weir {password}\nLogLevel Critical\n"
        (directory / "tinyproxy.conf").write_text(settings)
        self.process = subprocess.Popen(["tinyproxy", "-d", "-c", directory / "tinyproxy.conf"])
        deadline = time.monotonic() + TIMEOUT
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", 3128)) == 0:
                    return
            assert time.monotonic() < deadline and self.process.poll() is None
            time.sleep(0.02)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


class MockInternet:
    """The mock services, each of which checks its own secret.

    `requests` lists the source address, host, path and headers of each request.
    """

    def __init__(self, pki, directory, secrets):
        self.secrets, self.repositories = secrets, directory
        self.requests, self.bodies, self.objects, self.parts = [], [], {}, {}
        self.first_event_read = threading.Semaphore(0)
        self.servers = [Origin(pki, (INTERNET, 443)), Origin(None, (INTERNET, 80))]
        for server in self.servers:
            server.routes["*"] = self.dispatch
        self.chat = serve(self.log_in, INTERNET, 8443, ssl=pki.server_context())
        threading.Thread(target=self.chat.serve_forever, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.chat.shutdown()
        for server in self.servers:
            server.__exit__()

    def dispatch(self, exchange):
        host = exchange.headers["Host"]
        self.requests.append((exchange.client_address[0], host, exchange.path, exchange.headers))
        services = {"github.com": self.git, "api.github.com": self.api, S3: self.s3, LFS: self.lfs}
        services |= dict.fromkeys(("api.openai.com", "api.anthropic.com"), self.model)
        services.get(host, self.wiki)(exchange, exchange.body())

    def wiki(self, exchange, _):
        if exchange.path == "/first-event-read":
            self.first_event_read.release()
        exchange.reply(b"wiki")

    def is_github_user(self, exchange):
        scheme, _, value = (exchange.headers["Authorization"] or "").partition(" ")
        token = base64.b64decode(value).decode().partition(":")[2] if scheme == "Basic" else value
        if token != self.secrets["GH_TOKEN"]:
            exchange.start({"WWW-Authenticate": 'Basic realm="GitHub"', "Content-Length": 0}, 401)
        return token == self.secrets["GH_TOKEN"]

    def api(self, exchange, body):
        """Echoes the Authorization header, both as a header and as JSON with escaped slashes, one byte to a chunk.

        The JSON is compressed if the path is /gzip.
        """
        if not self.is_github_user(exchange):
            return
        self.bodies.append(body)
        login = exchange.headers["Authorization"]
        text = json.dumps({"login": login}).replace("/", "\\/").encode()
        headers = {"Content-Type": "application/json", "X-Login": login, "Transfer-Encoding": "chunked"}
        if exchange.path == "/gzip":
            text, headers = gzip.compress(text), headers | {"Content-Encoding": "gzip"}
        exchange.start(headers)
        for at in range(len(text) + 1):
            exchange.chunk(text[at : at + 1])

    def git(self, exchange, body):
        if not self.is_github_user(exchange):
            return
        url = urlsplit(exchange.path)
        if "/info/lfs/" in url.path:
            return self.lfs(exchange, body)
        variables = {
            "GIT_PROJECT_ROOT": str(self.repositories),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": exchange.headers["Git-Protocol"] or "",
            "REMOTE_USER": "agent",
            "REQUEST_METHOD": exchange.command,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "CONTENT_TYPE": exchange.headers["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": exchange.headers["Content-Encoding"] or "",
        }
        served = subprocess.check_output(["git", "http-backend"], input=body, env=os.environ | variables)
        head, _, payload = served.partition(b"\r\n\r\n")
        exchange.reply(payload, re.search(r"Content-Type: (\S+)", head.decode())[1])

    def lfs(self, exchange, body):
        answer = {}
        if exchange.command == "PUT":
            assert exchange.headers["Authorization"] == "signed by GitHub"
            self.objects[exchange.path.rpartition("/")[2]] = body
        elif exchange.path.endswith("/batch"):
            (requested,) = json.loads(body)["objects"]
            upload = {
                "href": f"https://{LFS}/alambic/{requested['oid']}",
                "header": {"Authorization": "signed by GitHub"},
            }
            answer["objects"] = [requested | {"actions": {"upload": upload}}]
        exchange.reply(json.dumps(answer).encode(), "application/vnd.git-lfs+json")

    def s3(self, exchange, body):
        if not self.is_signed(exchange, body):
            return exchange.reply(b"<Error><Code>SignatureDoesNotMatch</Code></Error>", "application/xml", 403)
        if exchange.headers["x-amz-content-sha256"] == "STREAMING-UNSIGNED-PAYLOAD-TRAILER":
            body = without_aws_chunks(body)
        url = urlsplit(exchange.path)
        key, query, answer = unquote(url.path), parse_qs(url.query, keep_blank_values=True), b""
        if "uploads" in query:
            answer = b"<InitiateMultipartUploadResult><UploadId>a+b/c</UploadId></InitiateMultipartUploadResult>"
        elif "partNumber" in query:
            self.parts[int(query["partNumber"][0])] = body
        elif "uploadId" in query:
            self.objects[key] = b"".join(part for _, part in sorted(self.parts.items()))
            answer = b"<CompleteMultipartUploadResult></CompleteMultipartUploadResult>"
        elif exchange.command == "PUT":
            self.objects[key] = body
        else:
            return exchange.reply(self.objects[key], "binary/octet-stream")
        exchange.start({"ETag": '"tag"', "Content-Length": len(answer)})
        exchange.wfile.write(answer)

    def is_signed(self, exchange, body):
        """Returns whether botocore computes the same SigV4 signature for the request as it arrived."""
        headers, key_id = exchange.headers, self.secrets["AWS_ACCESS_KEY_ID"]
        form = (
            rf"AWS4-HMAC-SHA256 Credential={key_id}/\d+/eu-west-1/s3/aws4_request, SignedHeaders=(\S+), Signature=(\w+)"
        )
        names, signature = re.fullmatch(form, headers["Authorization"]).groups()
        signed = {name: headers[name] for name in names.split(";")}
        request = AWSRequest(exchange.command, f"https://{S3}{exchange.path}", signed)
        request.context["timestamp"] = headers["x-amz-date"]
        signer = S3SigV4Auth(Credentials(key_id, self.secrets["AWS_SECRET_ACCESS_KEY"]), "s3", "eu-west-1")
        expected = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        payload = headers["x-amz-content-sha256"]
        return (
            signature == expected
            and all(name.lower() in signed for name in headers if name.lower().startswith("x-amz-"))
            and headers["x-amz-security-token"] == self.secrets["AWS_SESSION_TOKEN"]
            and ("UNSIGNED" in payload or payload == hashlib.sha256(body).hexdigest())
        )

    def model(self, exchange, body):
        """Streams the model's name, waits until the client has read that, and then streams the key."""
        name, is_openai = json.loads(body)["model"], exchange.path == "/v1/chat/completions"
        key = exchange.headers["Authorization"].removeprefix("Bearer ") if is_openai else exchange.headers["x-api-key"]
        if key != self.secrets["OPENAI" if is_openai else "ANTHROPIC"]:
            return exchange.reply(b"{}", "application/json", 401)

        def send(event):
            kind = f"event: {event['type']}\n" if "type" in event else ""
            exchange.chunk(f"{kind}data: {json.dumps(event)}\n\n".encode())

        def send_text(text):
            delta = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
            send({"choices": [{"index": 0, "delta": {"content": text}}]} if is_openai else delta)

        exchange.start({"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        send_text(name)
        assert self.first_event_read.acquire(timeout=TIMEOUT)
        send_text(key)
        exchange.chunk(b"data: [DONE]\n\n" if is_openai else b"event: message_stop\ndata: {}\n\n")
        exchange.chunk(b"")

    def log_in(self, connection):
        self.requests.append((connection.remote_address[0], "chat.weir.test", "/", connection.request.headers))
        token = json.loads(connection.recv())["token"]
        connection.send(["welcome " if token == self.secrets["CHAT_TOKEN"] else "refused ", token[:9], token[9:]])


def without_aws_chunks(body):
    """Decodes an aws-chunked body, and checks its CRC32 trailer."""
    stream, pieces = io.BytesIO(body), []
    while size := int(stream.readline(), 16):
        pieces.append(stream.read(size + 2)[:-2])
    data = b"".join(pieces)
    checksum = base64.b64encode(zlib.crc32(data).to_bytes(4, "big"))
    assert stream.readline().strip() == b"x-amz-checksum-crc32:" + checksum
    return data
