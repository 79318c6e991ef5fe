"""Tests that real clients can use secrets through credential injection, without ever seeing them."""

import base64
import hashlib
import json
import re
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import parse_qs

import grpc
import pytest
from company import HOSTS, INTERNET, PROXY_SOURCE, MockInternet, Tinyproxy, in_private_network
from harness import TIMEOUT, rest
from origin import HOST, Origin, Pki

PLACEHOLDER = "openshell:resolve:env:v1_"
CANARY = re.compile(r"canary[0-9a-f]{24}")
COMPANY = """
[[provider]]
name = "chat"
profile = "chat.yaml"
credentials = { CHAT_TOKEN = { file = "chat-token" } }

[[inference.route]]
name = "openai"
endpoint = "https://api.openai.com/v1"
model = "first-model"
protocols = ["openai_chat_completions"]
api_key = { env = "OPENAI" }

[[inference.route]]
name = "anthropic"
endpoint = "https://api.anthropic.com"
model = "second-model"
protocols = ["anthropic_messages"]
api_key = { command = ["printenv", "ANTHROPIC"] }

[[middleware]]
name = "recorder"
grpc_endpoint = "http://127.0.0.1:50051"
allow_insecure_transport = true
max_payload_bytes = 65536
timeout = "30s"

[network]
extra_ca = ["ca.pem"]
upstream_proxy = "http://127.0.0.1:3128"
upstream_proxy_auth_file = "proxy-login"
upstream_proxy_auth_allow_insecure = true
upstream_no_proxy = "localhost, .corp.test"

[network.hosts]
"""


def canary():
    """Returns a random secret that is easy to search for."""
    return "canary" + secrets.token_hex(12)


def field(number, payload):
    """Encodes a short length-delimited field of a protobuf message."""
    return bytes([number << 3 | 2, len(payload)]) + payload


def grpc_server(address, service, **handlers):
    """Starts a gRPC server whose handlers take and return messages as bytes."""
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler(service, handlers)])
    server.add_insecure_port(address)
    server.start()
    return server


def recorder(calls):
    """Starts a middleware service that allows everything, and appends each message that it receives to `calls`."""

    def answering(answer):
        return grpc.unary_unary_rpc_method_handler(lambda request, _: calls.append(request) or answer)

    def session(events, _):
        for event in events:
            calls.append(event)
            yield from {1: [field(1, b"\x08\x01")], 3: [field(2, b"\x08\x01\x10\x01")]}.get(event[0] >> 3, [])

    bindings = b"".join(field(3, bytes([0x08, operation]) + b"\x10\x01\x18\x80\x80\x04") for operation in (1, 2))
    return grpc_server(
        "127.0.0.1:50051",
        "openshell.middleware.v1.SupervisorMiddleware",
        Describe=answering(field(1, b"recorder") + bindings),
        ValidateConfig=answering(b"\x08\x01"),
        EvaluateHttpRequest=answering(b"\x08\x01"),
        EvaluateWebSocketSession=grpc.stream_stream_rpc_method_handler(session),
    )


def profile(weir, name, credential, *endpoints):
    document = {"id": name, "display_name": name, "binaries": ["/**"], "endpoints": endpoints}
    (weir.scratch / f"{name}.yaml").write_text(json.dumps(document | {"credentials": [{"name": "key"} | credential]}))


def repository(path, tips):
    subprocess.run(["git", "init", "-q", "--bare", "-b", "b0", path], check=True)
    subprocess.run(["git", "-C", path, "config", "core.compression", "0"], check=True)
    commit = "commit refs/heads/b{0}\ncommitter A <a@weir.test> {0} +0000\ndata 0\n\n"
    commits = "".join(commit.format(number) for number in range(tips))
    subprocess.run(["git", "-C", path, "fast-import", "--quiet"], input=commits, text=True, check=True)


def with_base64_decoded(text):
    """Returns `text`, followed by every possible decoding of the base64 in it."""
    words = re.findall(r"[A-Za-z0-9+/]{24,}", text)
    shifted = (word[start:] for word in words for start in range(4))
    return text + "".join(base64.b64decode(word[: len(word) // 4 * 4]).decode("latin-1") for word in shifted)


@in_private_network
def test_an_agent_behind_a_corporate_proxy_uses_every_secret_and_none_is_found(weir):
    names = "GH_TOKEN AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN OPENAI ANTHROPIC CHAT_TOKEN"
    keys, password, decoys = {name: canary() + "/+" for name in names.split()}, canary(), sorted([canary(), canary()])
    keys["AWS_ACCESS_KEY_ID"] = canary()
    weir.environment |= keys
    files = {"chat-token": keys["CHAT_TOKEN"], "proxy-login": f"weir:{password}", "project/decoy": decoys[0]}
    for name, text in files.items():
        (weir.scratch / name).write_text(text + "\n")
    (weir.scratch / "config.toml").write_text(COMPANY + "".join(f'"{host}" = "{INTERNET}"\n' for host in HOSTS))
    chat = rest(8443, host="chat.weir.test", protocol="websocket", websocket_credential_rewrite=True)
    profile(weir, "chat", {"env_vars": ["CHAT_TOKEN"]}, chat)
    watched = {"middleware": "recorder", "endpoints": {"include": ["api.github.com", "inference.local", chat["host"]]}}
    weir.policy(rest(80, host="wiki.weir.test"), network_middlewares={"record": watched})
    repository(weir.scratch / "repo.git", tips=100)

    flags = [word for name in ("github", "aws-s3", "chat") for word in ("--provider", name)]
    flags += ["--ro", sys.prefix, "--ro", sys.base_prefix, "--admin", "127.0.0.1:9090", "--env", f"DECOY={decoys[1]}"]
    agent = (Path(__file__).parent / "company_agent.py").read_text()
    calls, pki = [], Pki(weir.scratch, HOSTS)
    middleware = recorder(calls)
    with Tinyproxy(weir.scratch, password), MockInternet(pki, weir.scratch, keys) as internet:
        running = weir.start("sh", "-c", '"$0" -c "$1" && cat', sys.executable, agent, flags=flags)
        line = running.stdout.readline()
        assert line, running.communicate()[1]
        metrics = subprocess.check_output(["curl", "-sf", "--noproxy", "*", "127.0.0.1:9090/metrics"], text=True)
        _, errors = running.communicate(timeout=TIMEOUT)
    middleware.stop(None)
    got = json.loads(line)

    pushed = subprocess.check_output(["git", "-C", weir.scratch / "repo.git", "rev-parse", "agent"], text=True)
    assert got["git"] == [pushed.strip(), "102"]
    sent = [(path.rpartition("/")[2], headers) for _, _, path, headers in internet.requests]
    assert any(name == "git-upload-pack" and headers["Content-Encoding"] == "gzip" for name, headers in sent)
    pushes = [headers["Content-Length"] for name, headers in sent if name == "git-receive-pack"]
    assert pushes == ["4", None]
    assert internet.objects[hashlib.sha256(b"weights").hexdigest()] == b"weights"

    assert got["s3"] == ["7 bytes", 1]
    assert internet.objects["/a b//../c+%2Fé"] == b"7 bytes" and len(internet.parts) == 3
    assert dict(reversed(sent))["whole"]["Content-Encoding"] == "aws-chunked"

    key = f"{PLACEHOLDER}INFERENCE_KEY"
    assert got["models"] == ["first-model", key, "second-model", key]
    assert got["chat"] == f"welcome {PLACEHOLDER}CHAT_TOKEN"
    logins = [
        f"Bearer {PLACEHOLDER}GH_TOKEN",
        "Basic " + base64.b64encode(f"x:{PLACEHOLDER}GH_TOKEN".encode()).decode(),
    ]
    for echo, login in zip(got["echoes"], [login for login in logins for _ in range(2)], strict=True):
        head, _, body = echo.partition("\n\n")
        assert login in head and json.loads(body) == {"login": login}
    assert internet.bodies[-1].decode() == got["conversation"]
    assert got["mistakes"] == ["credential_endpoint_mismatch", "credential_unavailable"]
    assert "stolen" not in dict(sent)
    assert {source for source, *_ in internet.requests} == {PROXY_SOURCE}

    assert got["search"] == decoys
    seen_by_middleware = b"".join(calls).decode("latin-1")
    assert all(text in seen_by_middleware for text in ("/v1/messages", f'"token": "{PLACEHOLDER}', "INVENTED"))
    audit = (weir.scratch / "audit.log").read_text()
    assert "/v1/chat/completions" in audit and "/stolen" in errors and "weir_requests_total" in metrics
    state = "".join(file.read_text("latin-1") for file in (weir.scratch / "state").rglob("*") if file.is_file())
    for text in (line, errors, metrics, audit, seen_by_middleware, state):
        assert set(CANARY.findall(with_base64_decoded(text))) <= set(decoys)


@in_private_network
def test_nothing_is_dialled_directly_unless_the_no_proxy_list_says_so(weir):
    (weir.scratch / "login").write_text("weir:wrong")
    network = '[network]\nupstream_proxy = "http://127.0.0.1:3128"\nupstream_no_proxy = ["corp.test"]\n'
    login = 'upstream_proxy_auth_file = "login"\nupstream_proxy_auth_allow_insecure = true\n'
    pins = f'hosts = {{ "wiki.weir.test" = "{INTERNET}", "wiki.corp.test" = "{INTERNET}" }}'
    (weir.scratch / "config.toml").write_text(network + login + pins)

    def fetch(host):
        return weir.run("curl", "-s", f"http://{host}/", flags=["--allow", host]).stdout

    with Origin(None, (INTERNET, 80)) as origin:
        assert "the corporate proxy cannot be reached" in fetch("wiki.weir.test")
        with Tinyproxy(weir.scratch, "right"):
            assert re.search(r"the corporate proxy .*40[17]", fetch("wiki.weir.test"))
        assert origin.seen == []
        assert fetch("wiki.corp.test") == "hello"


@pytest.fixture
def logins(origin):
    """Provides the list of Authorization headers that the origin receives. The origin echoes each one."""
    got = []

    def echo(exchange):
        got.append(exchange.headers["Authorization"])
        exchange.reply(got[-1].encode())

    origin.routes["*"] = echo
    return got


@pytest.fixture
def provider(weir, origin):
    weir.environment["KEY"] = canary()
    profile(weir, "own", {"env_vars": ["KEY"]}, rest(origin.port))
    return ["--provider", weir.scratch / "own.yaml"]


def test_a_proxy_injects_credentials_for_clients_that_have_its_token(weir, origin, logins, provider):
    weir.policy()
    (weir.scratch / "token").write_text("sesame\n")
    proxy = weir.proxy(flags=[*provider, "--client-token-file", weir.scratch / "token"])
    assert (weir.scratch / "state/env").read_text() == f"KEY={PLACEHOLDER}KEY\n"
    request = ["-H", f"Authorization: token {PLACEHOLDER}KEY", origin.url]
    assert "407" in proxy.curl(*request).stderr
    assert proxy.curl("--proxy-user", "weir:sesame", *request).stdout == f"token {PLACEHOLDER}KEY"
    assert logins == [f"token {weir.environment['KEY']}"]


def test_a_cookie_is_injected_and_a_redacted_binary_echo_keeps_its_length(weir, origin, provider):
    cookies = []

    def echo(exchange):
        cookies.append(exchange.headers["Cookie"])
        exchange.reply(b"\0" + cookies[-1].encode() + b"\0", "application/octet-stream")

    origin.routes["*"] = echo
    got = weir.run("sh", "-c", f'curl -sf -b "session=$KEY; a=1" {origin.url}', flags=provider).stdout
    key = weir.environment["KEY"]
    assert cookies == [f"session={key}; a=1"]
    assert got == f"\0session={(PLACEHOLDER + 'KEY').ljust(len(key), '*')}; a=1\0"


def test_a_gateways_key_goes_to_that_gateway_alone(weir, origin):
    key, keys = canary(), []

    def answer(exchange):
        keys.append(exchange.headers["x-api-key"] or exchange.headers["Authorization"].removeprefix("Bearer "))
        exchange.body()
        exchange.reply(b'{"input_tokens": 3}', "application/json")

    origin.routes["/acme/v1/messages/count_tokens"] = answer
    for other in ("ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"):
        weir.environment.pop(other, None)
    weir.environment |= {"ANTHROPIC_API_KEY": key, "ANTHROPIC_BASE_URL": f"{origin.url}/acme"}
    flags = ["--provider", "claude-code", "--ro", sys.prefix, "--ro", sys.base_prefix]
    script = "import anthropic; print(anthropic.Anthropic().messages.count_tokens(model='m', messages=[]).input_tokens)"
    assert (weir.run(sys.executable, "-c", script, flags=flags).stdout, keys) == ("3\n", [key])
    assert weir.run("true", flags=[*flags, "--dry-run"]).stdout.endswith(f"Hosts:\n  {HOST}:{origin.port}\n")


@in_private_network
def test_boto3_puts_a_large_hashed_body_for_its_own_region_and_deletes_nothing(weir):
    host = "bucket.s3.amazonaws.com"
    keys = {name: canary() for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")}
    weir.environment |= keys
    (weir.scratch / "config.toml").write_text(f'[network]\nextra_ca = ["ca.pem"]\nhosts."{host}" = "{INTERNET}"\n')
    script = """
import boto3, botocore
s3 = {"addressing_style": "virtual", "payload_signing_enabled": True}
config = botocore.config.Config(s3=s3, request_checksum_calculation="when_required")
client = boto3.client("s3", "eu-west-1", endpoint_url="https://s3.amazonaws.com", config=config)
client.put_object(Bucket="bucket", Key="large", Body=bytes(12_000_000))
client.abort_multipart_upload(Bucket="bucket", Key="other", UploadId="a+b/c")
try:
    client.delete_objects(Bucket="bucket", Delete={"Objects": [{"Key": "large"}]})
except botocore.exceptions.ClientError as error:
    print(error.response["ResponseMetadata"]["HTTPStatusCode"])
"""
    with MockInternet(Pki(weir.scratch, [host]), weir.scratch, keys) as internet:
        seen = []

        def s3(exchange):
            body = exchange.body()
            is_signed = internet.is_signed(exchange, body)
            seen.append((exchange.command, len(body), exchange.headers["x-amz-content-sha256"], is_signed))
            exchange.reply(b"", status=200 if is_signed else 403)

        internet.servers[0].routes["*"] = s3
        flags = ["--provider", "aws-s3", "--ro", sys.prefix, "--ro", sys.base_prefix]
        assert weir.run(sys.executable, "-c", script, flags=flags).stdout == "403\n"
    put, abort = (hashlib.sha256(bytes(size)).hexdigest() for size in (12_000_000, 0))
    assert seen == [("PUT", 12_000_000, put, True), ("DELETE", 0, abort, True)]


def test_a_long_lived_sandbox_has_providers_too(weir, origin, logins, provider):
    def sandbox(*words):
        return subprocess.check_output(
            [weir.binary, "sandbox", *words], cwd=weir.scratch, env=weir.environment, text=True
        )

    made = sandbox("create", "--config", "config.toml", "--provider", provider[1].name).strip()
    try:
        script = f'curl -s -H "Authorization: $KEY" {origin.url}; cat /proc/[0-9]*/environ 2>/dev/null; true'
        output = sandbox("exec", made, "--", "sh", "-c", script)
    finally:
        sandbox("rm", made)
    assert output.startswith(f"{PLACEHOLDER}KEY") and "canary" not in output
    assert logins == [weir.environment["KEY"]]


def test_a_grant_exchanges_a_jwt_svid_for_a_token(weir, origin, logins):
    svid, token, asked, forms = canary(), canary(), [], []

    def fetch(request, context):
        asked.append((request, dict(context.invocation_metadata())["workload.spiffe.io"]))
        return field(1, field(1, b"spiffe://weir.test/agent") + field(2, svid.encode()))

    def issue(exchange):
        forms.append(parse_qs(exchange.body().decode()))
        exchange.reply(json.dumps({"access_token": token}).encode(), "application/json")

    address, realm = weir.project / "api.sock", f"https://{HOST}:{origin.port}/realms/main"
    api = grpc_server(f"unix:{address}", "SpiffeWorkloadAPI", FetchJWTSVID=grpc.unary_unary_rpc_method_handler(fetch))
    origin.routes["/realms/main/token"] = issue
    grant = {"token_endpoint": f"{realm}/token", "audience": "orders", "scopes": ["read", "write"]}
    profile(weir, "own", {"token_grant": grant}, rest(origin.port))
    weir.environment["SPIFFE_ENDPOINT_SOCKET"] = f"unix://{address}"
    script = f"test ! -S api.sock && curl -s --parallel -H 'Authorization: mine' {origin.url}/[1-3]"
    done = weir.run("sh", "-c", script, flags=["--provider", weir.scratch / "own.yaml"])
    api.stop(None).wait()

    assert logins == [f"Bearer {token}"] * 3 and done.stdout == f"Bearer {PLACEHOLDER}key" * 3
    assert asked == [(field(1, realm.encode()), "true")]
    assert {name: value for name, (value,) in forms.pop().items()} == {
        "grant_type": "client_credentials",
        "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
        "client_assertion": svid,
        "audience": "orders",
        "scope": "read write",
    }
    assert forms == []

    weir.environment["SPIFFE_ENDPOINT_SOCKET"] = f"unix://{weir.scratch}/absent.sock"
    refusal = json.loads(weir.run("curl", "-s", origin.url, flags=["--provider", weir.scratch / "own.yaml"]).stdout)
    assert refusal["error"] == "token_grant_failed" and len(logins) == 3


def test_sandboxes_share_a_refresh_token_that_works_once(weir, origin, logins):
    valid = [canary()]

    def rotate(exchange):
        if parse_qs(exchange.body().decode())["refresh_token"] != valid[-1:]:
            return exchange.reply(b"{}", "application/json", 400)
        valid.append(canary())
        issued = {"access_token": f"access-{len(valid)}", "refresh_token": valid[-1], "expires_in": 1}
        exchange.reply(json.dumps(issued).encode(), "application/json")

    origin.routes["/token"] = rotate
    weir.environment["FIRST"] = valid[0]
    refresh = {"strategy": "oauth2_refresh_token", "token_url": f"{origin.url}/token"}
    profile(weir, "own", {"env_vars": ["ACCESS"], "refresh": refresh}, rest(origin.port))
    material = 'client_id = "weir"\nmaterial = { refresh_token = { env = "FIRST" } }'
    weir.configure(f'[[provider]]\nname = "own"\nprofile = "own.yaml"\n{material}')

    script = f'curl -s -H "Authorization: $ACCESS" {origin.url}'
    running = [weir.start("sh", "-c", script, flags=["--provider", "own"]) for _ in range(4)]
    assert [one.communicate(timeout=TIMEOUT)[0] for one in running] == [f"{PLACEHOLDER}ACCESS"] * 4
    assert sorted(logins) == [f"access-{number}" for number in (2, 3, 4, 5)]
