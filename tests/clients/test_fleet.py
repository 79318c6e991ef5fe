"""Tests the gateway end to end, on SQLite and on PostgreSQL, with real supervisors and curl."""

import importlib
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from fleet import ROOT, Gateway, Postgres, sql
from harness import Proxy, rest, wait_until

LOCAL = "http://policy.local/v1"


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def gateway_proto(tmp_path_factory):
    """Provides the message and stub modules that protoc generates from gateway.proto."""
    out = tmp_path_factory.mktemp("contract")
    flags = [f"-I{ROOT}/proto", f"--python_out={out}", f"--grpc_python_out={out}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags, "gateway.proto"], check=True)
    sys.path.insert(0, str(out))
    return importlib.import_module("gateway_pb2"), importlib.import_module("gateway_pb2_grpc")


def policy_allowing(origin, *paths):
    rules = [{"allow": {"method": "GET", "path": path}} for path in paths]
    entry = {"binaries": [{"path": "/**"}], "endpoints": [rest(origin.port, rules=rules)]}
    return json.dumps({"version": 1, "network_policies": {"test": entry}}, indent=1)


def push(gateway, text, *flags, **more):
    (gateway.weir.scratch / "pushed.yaml").write_text(text)
    return gateway("policy", "push", gateway.weir.scratch / "pushed.yaml", *flags, **more)


def sidecar(gateway, name, *flags, file=None):
    state = gateway.weir.scratch / name
    places = ["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0", "--state-dir", state]
    config = ["--config", gateway.weir.scratch / "config.toml"]
    proxy = Proxy(gateway.spawn("proxy", "--name", name, *places, *config, *flags, file=file), state / "ca.pem")
    threading.Thread(target=proxy.process.stderr.read, daemon=True).start()
    return proxy


def status(proxy, url):
    return proxy.curl("-o", "/dev/null", "-w", "%{http_code}", url).stdout


def test_every_call_needs_a_token(weir, gateway_proto):
    (messages, stubs), gateway = gateway_proto, Gateway(weir)
    stub, admin = gateway.grpc(stubs)
    assert stub.WhoAmI(messages.Empty(), metadata=admin).role == messages.ROLE_ADMIN
    for method in messages.DESCRIPTOR.services_by_name["Gateway"].methods:
        with pytest.raises(grpc.RpcError) as refusal:
            next(getattr(stub, method.name)(getattr(messages, method.input_type.name)()))
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED, method.name


def test_a_user_has_one_workspace_until_the_token_is_revoked(weir):
    gateway, ann = Gateway(weir), weir.scratch / "ann.toml"
    gateway("workspace", "create", "research")
    gateway("token", "create", "--workspace", "research", "--label", "ann", "--out", ann)
    assert {file.stat().st_mode & 0o777 for file in (ann, gateway.file)} == {0o600}
    gateway("template", "create", "small", "--image", "debian", file=ann)
    assert "small" in gateway("template", "ls", "--workspace", "research")
    assert "small" not in gateway("template", "ls")
    assert "research" in gateway("template", "ls", "--workspace", "default", file=ann, succeeds=False)

    before = gateway.file.read_text()
    gateway.kill()
    gateway.start()
    assert gateway.file.read_text() == before
    gateway("token", "revoke", next(row["id"] for row in gateway.json("token", "ls") if row["label"] == "ann"))
    assert "revoked" in gateway("template", "ls", file=ann, succeeds=False)


def test_a_gateway_counts_the_limits_that_it_enforces(weir):
    (weir.scratch / "one.toml").write_text("limits.gateway.templates = 1")
    gateway = Gateway(weir, flags=["--admin", "127.0.0.1:0", "--config", weir.scratch / "one.toml"])
    for name in ("first", "second"):
        gateway("template", "create", name, "--image", "i", succeeds=name == "first")
    admin = re.search(r"admin on (\S+)", gateway.output)[1]
    pages = subprocess.check_output(["curl", "-sf", "--noproxy", "*", f"{admin}/{{readyz,metrics}}"], text=True)
    assert pages.startswith("ready\n") and 'weir_limit_hits_total{limit="gateway.templates"} 1\n' in pages


def test_a_gateway_can_use_the_operators_certificate(weir, pki):
    gateway = Gateway(weir, flags=["--tls-cert", pki.certificate, "--tls-key", pki.key, "--tls-ca", pki.ca])
    assert "certificate" in gateway("workspace", "ls", succeeds=False)
    gateway.file.write_text(gateway.file.read_text() + 'server_name = "gateway.weir.test"\n')
    assert gateway.json("workspace", "ls") == [{"name": "default"}]


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_two_gateways_race_for_the_last_template(weir, gateway_proto, database, request):
    url = request.getfixturevalue("postgres").database() if database == "postgres" else f"sqlite:{weir.scratch}/db"
    messages, stubs = gateway_proto
    gateways = [Gateway(weir, url, name) for name in ("one", "two")]
    clients = [gateway.grpc(stubs) for gateway in gateways]

    def create(number):
        stub, admin = clients[number % 2]
        try:
            stub.CreateTemplate(messages.NewTemplate(name=f"t{number}", workload={"image": "i"}), metadata=admin)
        except grpc.RpcError as refusal:
            assert refusal.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            return None
        return f"t{number}"

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(create, range(999)))
        for _ in range(10):
            [winner] = filter(None, pool.map(create, range(1000, 1008)))
            gateways[0]("template", "rm", winner)
    gateways[1]("template", "create", "last", "--image", "i")
    assert "gateway.templates (1000)" in gateways[0]("template", "create", "more", "--image", "i", succeeds=False)
    assert len(gateways[0].json("template", "ls")) == 1000


def test_a_sandbox_is_made_from_a_template_or_told_what_it_lacks(weir):
    gateway = Gateway(weir)
    gateway("template", "create", "big", "--image", "cuda", "--gpu", "2", "--cpu", "500m", "--driver-config", '{"a":1}')
    refusal = gateway("sandbox", "create", "--template", "big", succeeds=False)
    assert all(words in refusal for words in ("native backend", '"cuda"', "gpu", '"500m"', "driver_config"))
    gateway("template", "create", "huge", "--memory", "64Gi")
    assert "resources.memory" in gateway("sandbox", "create", "--template", "huge", succeeds=False)
    for command in (["template", "create", "t"], ["sandbox", "create"]):
        assert "workload.env_value_bytes" in gateway(*command, "--env", "A=" + "x" * 8193, succeeds=False)

    gateway("template", "create", "small", "--cpu", "1", "--memory", "512Mi", "--env", "GREETING=hello there")
    name = gateway("sandbox", "create", "--template", "small").strip()
    try:
        assert gateway("sandbox", "exec", name, "--", "printenv", "GREETING") == "hello there\n"
        assert gateway.sandbox(name)["template"].startswith("small@")
        for command, state in (("suspend", "suspended"), ("resume", "running")):
            gateway("sandbox", command, name)
            wait_until(lambda state=state: gateway.sandbox(name)["state"] == state)
    finally:
        gateway("sandbox", "rm", name)
    assert gateway.sandbox(name)["state"] == "ended"


def test_a_run_takes_the_gateways_policy_sends_its_log_and_cannot_read_the_token(weir, origin):
    gateway = Gateway(weir, name="project/gateway")
    push(gateway, policy_allowing(origin, "/open"))
    script = f"curl -s {origin.url}/open {origin.url}/shut; cat gateway/admin.toml gateway/store.db*; true"
    output = gateway(
        "run", "--name", "job", "--config", weir.scratch / "config.toml", "--", "sh", "-c", f"({script}) | strings"
    )
    assert output.startswith("hello") and "policy_denied" in output
    assert "token" not in output and "PRIVATE KEY" not in output
    assert [gateway.sandbox("job")[key] for key in ("state", "policy")] == ["ended", "workspace:1"]
    [denial] = gateway("logs", "--sandbox", "job", "--denied").splitlines()
    assert denial.startswith("job ") and "DENIED" in denial and "/shut" in denial
    assert "/open" in gateway("logs")


def test_revisions_reach_a_sidecar_which_outlives_its_gateway(weir, origin):
    gateway = Gateway(weir)
    assert "pushed.yaml:2" in push(gateway, "version: 1\nnetwork_polices: {}", succeeds=False)
    assert push(gateway, policy_allowing(origin, "/a")) == "revision 1\n"
    weir.configure('[limits]\n"egress.connections" = 64')
    proxy = sidecar(gateway, "pod")

    def enforces(revision, open_path):
        wait_until(lambda: gateway.sandbox("pod")["policy"] == revision)
        assert [path for path in ("/a", "/b", "/c") if status(proxy, origin.url + path) == "200"] == [open_path]

    enforces("workspace:1", "/a")
    push(gateway, policy_allowing(origin, "/b"))
    enforces("workspace:2", "/b")
    push(gateway, "version: 1\nlimits: { egress.connections: 65 }")
    assert "egress.connections" in wait_until(lambda: gateway.sandbox("pod")["error"])
    uptake = [(row["version"], row["loaded"], row["failed"]) for row in gateway.json("policy", "history")]
    assert uptake == [(3, 0, 1), (2, 1, 0), (1, 0, 0)]
    gateway("policy", "rollback", "1")
    enforces("workspace:4", "/a")
    push(gateway, policy_allowing(origin, "/c"), "--sandbox", "pod")
    enforces("sandbox:1", "/c")

    gateway.kill()
    assert status(proxy, f"{origin.url}/c") == "200"
    proxy.stop()
    proxy = sidecar(gateway, "pod")
    assert [status(proxy, origin.url + path) for path in ("/a", "/c")] == ["403", "200"]
    assert "cannot reach the gateway" in gateway("run", "--", "true", succeeds=False)


def test_a_revision_blocked_by_a_local_error_applies_once_that_is_fixed(weir, origin):
    weir.configure('limits."egress.connections" = 50')
    gateway = Gateway(weir)
    push(gateway, policy_allowing(origin, "/a"))
    proxy = sidecar(gateway, "pod")
    push(gateway, json.dumps(json.loads(policy_allowing(origin, "/b")) | {"limits": {"egress.connections": 100}}))
    wait_until(lambda: "egress.connections" in gateway("policy", "status", "--sandbox", "pod"))
    assert status(proxy, f"{origin.url}/a") == "200"
    weir.configure()
    wait_until(lambda: status(proxy, f"{origin.url}/a") == "403")


def test_a_typo_in_the_operator_file_does_not_block_a_revision(weir, origin):
    gateway = Gateway(weir)
    push(gateway, policy_allowing(origin, "/a"))
    proxy = sidecar(gateway, "pod")
    weir.configure("mistake = 1")
    push(gateway, policy_allowing(origin, "/b"))
    wait_until(lambda: status(proxy, f"{origin.url}/a") == "403")
    assert status(proxy, f"{origin.url}/b") == "200"


def test_a_policy_that_a_revision_displaces_stays_guarded(weir, origin):
    gateway, policy = Gateway(weir), weir.project / "policy.yaml"
    push(gateway, policy_allowing(origin, "/a"))
    policy.write_text("version: 1\n")
    run = gateway.spawn("run", "--policy", "policy.yaml", "--", "sh", "-c", "echo; read -r _")
    run.stdout.readline()
    (weir.project / "draft").write_text(policy_allowing(origin, "/b"))
    (weir.project / "draft").rename(policy)
    run.communicate("\n")
    assert "weir policy confirm" in weir.run("true", flags=["--policy", policy], succeeds=False).stderr


def test_a_capturing_sidecar_restarts_as_itself_while_the_gateway_is_down(weir, origin):
    gateway, state = Gateway(weir), weir.scratch / "pod"
    push(gateway, policy_allowing(origin, "/a"))
    places = [word for flag in ("--listen", "--admin", "--capture") for word in (flag, "127.0.0.1:0")]
    for _ in range(2):
        started = gateway.spawn("proxy", *places, "--state-dir", state, "--config", weir.scratch / "config.toml")
        assert status(Proxy(started, state / "ca.pem"), f"{origin.url}/a") == "200"
        started.kill()
        gateway.kill()


def test_a_delegations_sandbox_takes_no_policy_from_a_gateway(weir, delegator):
    gateway = Gateway(weir)
    delegator.environment["WEIR_GATEWAY"] = str(gateway.file)
    delegator.configure()
    assert delegator.call("run_python", code="1 + 1") == "2"
    del delegator.environment["WEIR_GATEWAY"]
    assert gateway.json("sandbox", "ls") == []


def test_proposals_are_reviewed_at_the_gateway(weir, origin):
    gateway = Gateway(weir)
    push(gateway, policy_allowing(origin, "/a"))
    proxy = sidecar(gateway, "pod")

    def propose(path):
        endpoint = rest(origin.port, rules=[{"allow": {"method": "GET", "path": path}}])
        rule = {"name": "more", "endpoints": [endpoint], "binaries": [{"path": "/**"}]}
        sent = proxy.curl("-d", json.dumps({"operations": [{"addRule": {"rule": rule}}]}), f"{LOCAL}/proposals")
        [own] = json.loads(sent.stdout)["accepted_chunk_ids"]
        [listed] = wait_until(lambda: gateway.json("proposals", "ls"))
        return listed["id"], own, lambda: json.loads(proxy.curl(f"{LOCAL}/proposals/{own}/wait").stdout)

    central, _, verdict = propose("/never")
    gateway("proposals", "reject", central, "--reason", "use the mirror")
    assert verdict()["rejection_reason"] == "use the mirror"

    central, own, verdict = propose("/b")
    here = ["--local", "--state-dir", weir.scratch / "pod"]
    assert "only there" in gateway("proposals", "approve", own, *here, succeeds=False)
    assert "GET /b" in gateway("proposals", "show", central) == gateway("proposals", "show", own)
    assert gateway("proposals", "approve", central) == "revision 1\n"
    assert [verdict()[key] for key in ("status", "policy_reloaded")] == ["approved", True]
    assert [status(proxy, origin.url + path) for path in ("/a", "/b", "/never")] == ["200", "200", "403"]


def resident_kib(process):
    with open(f"/proc/{process.pid}/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def test_status_fails_through_1000_revisions_and_then_the_gateway_and_postgres_restart(
    weir, origin, postgres, gateway_proto
):
    (messages, stubs), url = gateway_proto, postgres.database()
    gateway = Gateway(weir, url)
    stub, admin = gateway.grpc(stubs)
    push(gateway, policy_allowing(origin, "/always"))
    weir.configure('[limits]\n"link.status_backoff" = "1s"\n"link.reconnect_backoff" = "1s"')
    proxy = sidecar(gateway, "pod")
    [saved] = (weir.scratch / "pod/gateway").iterdir()
    wait_until(lambda: gateway.sandbox("pod")["policy"])
    sql(url, "ALTER TABLE outcomes ADD CONSTRAINT broken CHECK (false) NOT VALID")

    answers, stop, resident = [], threading.Event(), {}

    def traffic():
        while not stop.wait(0.1):
            answers.append(status(proxy, f"{origin.url}/always"))

    def traffic_goes_on():
        so_far = len(answers)
        wait_until(lambda: len(answers) > so_far + 1)

    client = threading.Thread(target=traffic)
    client.start()
    try:
        for version in range(2, 1002):
            text = policy_allowing(origin, "/always", f"/{version}") + "\n#" + "x" * 8192
            stub.PushPolicy(messages.Push(text=text.encode()), metadata=admin)
            wait_until(lambda version=version: json.loads(saved.read_text())["revision"]["version"] == version)
            resident[version] = resident_kib(proxy.process)
        assert gateway.sandbox("pod")["policy"] == "workspace:1"
        # Keeping each revision's text would take over 6 MiB.
        assert resident[1001] - resident[200] < 2048, (resident[200], resident[1001])

        gateway.kill()
        traffic_goes_on()
        assert status(proxy, f"{origin.url}/1001") == "200"
        sql(url, "ALTER TABLE outcomes DROP CONSTRAINT broken")
        gateway.start()
        wait_until(lambda: gateway.sandbox("pod")["policy"] == "workspace:1001")
        tried = [row["revision"] for row in gateway.json("policy", "status", "--sandbox", "pod")]
        assert tried == [f"workspace:{version}" for version in (1, *range(938, 1002))]

        postgres.control("restart")
        traffic_goes_on()
        push(gateway, policy_allowing(origin, "/always", "/after"))
        wait_until(lambda: gateway.sandbox("pod")["policy"] == "workspace:1002")
        assert status(proxy, f"{origin.url}/after") == "200"
        wait_until(lambda: "/after" in gateway("logs", "--sandbox", "pod"))
    finally:
        stop.set()
        client.join()
    assert set(answers) == {"200"}
