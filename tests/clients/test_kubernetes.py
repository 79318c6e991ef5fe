"""Tests the manifests in deploy/ against a real kube-apiserver, and the pod's firewall rules in a network namespace."""

import json
import shutil
import socket
import subprocess

import yaml
from company import in_private_network
from harness import wait_until
from origin import Origin, Pki
from pod import ADDRESS, FILES, MANIFESTS, NODE, NODE6, POD, SECRET, NameServer, Pod

API = "https://api.github.com"
ASK = """python3 -c '
import socket
with socket.socket(socket.AF_INET6 if ":" in "{0}" else socket.AF_INET, socket.SOCK_DGRAM) as udp:
    udp.settimeout(5)
    udp.sendto(b"id\\1\\0\\0\\1" + bytes(6) + b"\\6direct\\4test\\0\\0\\1\\0\\1", ("{0}", {1}))
    print(socket.inet_ntoa(udp.recv(512)[-4:]) if {1} == 53 else "sent")'"""


def github(scratch):
    pki = Pki(scratch, ["api.github.com"])
    origin = Origin(pki, (NODE, 443))
    origin.routes["/user"] = lambda exchange: exchange.reply(
        b"known" if exchange.headers["Authorization"] == f"Bearer {SECRET}" else b"unknown"
    )
    return pki, origin


def set_up_node():
    """Starts the node's name server, and lets the origin bind the node's address before the pod's link exists."""
    subprocess.run(["sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_nonlocal_bind"], check=True)
    return NameServer()


def with_gateway(tools, scratch):
    (scratch / "pod.json").write_text(json.dumps(POD))
    patch = ["patch", "--local", "-f", scratch / "pod.json", "--patch-file", MANIFESTS / "from-gateway.yaml"]
    return json.loads(subprocess.check_output([tools / "kube/bin/kubectl", *patch, "-o", "json"]))


@in_private_network
def test_a_real_api_server_accepts_the_manifests(tools, tmp_path):
    programs = tools / "kube/bin"
    subprocess.run(["openssl", "genrsa", "-out", tmp_path / "sa.key", "2048"], check=True)
    (tmp_path / "tokens.csv").write_text("test,admin,1,system:masters\n")
    flags = """--etcd-servers http://127.0.0.1:2379 --cert-dir . --bind-address 127.0.0.1 --advertise-address 127.0.0.1
        --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24 --service-account-issuer weir
        --service-account-key-file sa.key --service-account-signing-key-file sa.key --token-auth-file tokens.csv"""
    commands = [[programs / "etcd", "--data-dir", "etcd"], [programs / "kube-apiserver", *flags.split()]]
    servers = [subprocess.Popen(command, cwd=tmp_path) for command in commands]

    def kubectl(words, given=None):
        access = "-s https://127.0.0.1:6443 --certificate-authority apiserver.crt --token test --cache-dir cache"
        command = [programs / "kubectl", *access.split(), *words.split()]
        return subprocess.run(command, cwd=tmp_path, input=given, capture_output=True, text=True, check=False)

    def apply(text, more=""):
        return kubectl(f"apply --validate=strict --warnings-as-errors -f - {more}", text)

    try:
        wait_until(lambda: kubectl("create serviceaccount default").returncode == 0)
        patched = with_gateway(tools, tmp_path)
        assert [one["name"] for one in patched["spec"]["initContainers"]] == ["capture", "weir"]
        pod, gateway = ((MANIFESTS / name).read_text() for name in ("pod.yaml", "gateway.yaml"))
        for text, objects in ((json.dumps(patched), 1), (pod, 2)):
            applied = apply(text, "--dry-run=server")
            assert (applied.returncode, applied.stdout.count(" created")) == (0, objects), applied.stderr
        assert "restartPolicy" in apply(pod.replace("restartPolicy: Always", "")).stderr

        assert kubectl("label namespace default pod-security.kubernetes.io/warn=restricted").returncode == 0
        assert "NET_ADMIN" in wait_until(lambda: apply(pod, "--dry-run=server").stderr)
        applied = apply(gateway)
        assert (applied.returncode, applied.stdout.count(" created")) == (0, 3), applied.stderr
    finally:
        for server in servers:
            server.kill()
            server.wait()


def test_the_sidecars_memory_limit_covers_its_worst_case(binary, tmp_path):
    for name, text in FILES["data"].items():
        (tmp_path / name).write_text(text)
    command = [binary, "limits", "--json", "--config", "config.toml", "--policy", "policy.yaml"]
    worst = json.loads(subprocess.check_output(command, cwd=tmp_path))["worst_case_memory_bytes"]
    # Volumes in memory count against the container that writes them.
    volumes = [one["emptyDir"]["sizeLimit"] for one in POD["spec"]["volumes"] if "emptyDir" in one]
    limit = POD["spec"]["initContainers"][1]["resources"]["limits"]["memory"]
    limit, *volumes = (int(size[:-2]) << {"Mi": 20, "Gi": 30}[size[-2:]] for size in (limit, *volumes))
    assert worst + sum(volumes) <= limit < 2 * worst


@in_private_network
def test_curl_is_allowed_denied_and_given_a_credential_across_a_restart(binary, tmp_path):
    names = set_up_node()
    pki, origin = github(tmp_path)
    with origin, Pod(binary, pki.ca) as pod:
        pod.apply_rules()
        pod.start_sidecar()
        assert pod.probe("readinessProbe") and pod.probe("livenessProbe")
        assert pod.run(f"curl -sS {API}/zen") == "hello"
        assert pod.run(f'curl -sS -H "Authorization: Bearer $GH_TOKEN" {API}/user') == "known"
        for denied in (f"-X POST {API}/zen", "https://unlisted.test/", "http://unlisted.test:8080/"):
            assert json.loads(pod.run(f"curl -sS {denied}"))["error"] == "policy_denied"
        assert origin.seen == [("GET", "/zen"), ("GET", "/user")]
        assert names.seen and all(b"github" in query for query in names.seen)
        assert pod.run("ls /run/weir").split() == ["ca-bundle.pem", "ca.pem", "env"]
        assert not any(text in pod.run("env; cat /run/weir/*") for text in (SECRET, "PRIVATE KEY"))

        # A crash of the sidecar does not affect a workload that has already read its roots and cached an address.
        address = pod.run("RES_OPTIONS=use-vc getent ahostsv4 api.github.com").split()[0]
        shutil.copy(pod.path("/run/weir/ca.pem"), pod.path("/first.pem"))
        pod.sidecar.kill()
        pod.sidecar.wait()
        cached = f"curl -sS --cacert {pod.path('/first.pem')} --resolve api.github.com:443:{address} {API}/again"
        assert pod.run(cached) is None
        pod.start_sidecar()
        assert pod.run(cached) == "hello"

        policy = pod.path("/etc/weir/files/policy.yaml")
        policy.write_text(policy.read_text().replace("read-only", "read-write"))
        wait_until(lambda: pod.run(f"curl -sS -X POST {API}/zen") == "hello")
        pod.sidecar.terminate()
        assert pod.sidecar.wait() == 0 and "/again" in json.dumps(pod.audit())


@in_private_network
def test_the_workload_cannot_bypass_the_sidecar(binary, pki):
    names = set_up_node()

    class Dual(Origin):
        address_family = socket.AF_INET6

    with Dual(None, ("::", 8080)) as origin, Pod(binary, pki.ca) as pod:
        pod.start_sidecar()
        serve = pod.command("agent", "python3", "-m", "http.server", "-d", "/run/weir", "8000")
        pod.started.append(subprocess.Popen(serve, env={"PATH": "/usr/bin:/bin"}))
        wait_until(lambda: pod.run("curl -sf 127.0.0.1:8000/env"))
        inward = ["curl", "-sf", "--noproxy", "*", "--connect-timeout", "3", f"{ADDRESS}:8000/env"]
        ways = {
            "an address": lambda: pod.run(f"curl -sf {NODE}:8080"),
            "a mapped address": lambda: pod.run(f"curl -sf [::ffff:{NODE}]:8080"),
            "a named interface": lambda: pod.run(f"curl -sf -m 5 --interface eth0 {NODE}:8080"),
            "IPv6": lambda: pod.run(f"curl -sf [{NODE6}]:8080"),
            "UDP": lambda: pod.run(ASK.format(NODE, 443)),
            "UDP over IPv6": lambda: pod.run(ASK.format(NODE6, 443)),
            "DNS": lambda: pod.run(ASK.format(NODE, 53)) == f"{NODE}\n",
            "DNS over IPv6": lambda: pod.run(ASK.format(NODE6, 53)),
            "the admin port": lambda: pod.run("curl -sf 127.0.0.1:15090/metrics"),
            "the admin port at the pod's address": lambda: pod.run(f"curl -sf {ADDRESS}:15090/metrics"),
            "a connection from outside": lambda: subprocess.run(inward, capture_output=True, check=False).stdout,
        }
        assert [name for name, way in ways.items() if not way()] == [], "each must work without the rules"
        origin.seen.clear()
        names.seen.clear()

        pod.apply_rules()
        pod.apply_rules()
        assert [name for name, way in ways.items() if way()] == []
        assert pod.run(ASK.format(NODE, 53)).startswith("28.128.")
        assert pod.run(f"curl -sf -x 127.0.0.1:3128 {ADDRESS}:15090/metrics") is None
        assert pod.run("nft flush ruleset") is None and pod.run("setpriv --reuid=1337 true") is None
        assert pod.run("curl -sf 127.0.0.1:8000/env") and pod.probe("readinessProbe")

        pod.sidecar.kill()
        pod.sidecar.wait()
        assert [name for name, way in ways.items() if way()] == []
        assert (origin.seen, names.seen) == ([], [])


@in_private_network
def test_the_pod_takes_its_policy_from_the_gateway(weir, tools, tmp_path):
    set_up_node()
    pki, origin = github(tmp_path)
    (deployment, *_) = yaml.safe_load_all((MANIFESTS / "gateway.yaml").read_text())
    arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    for old, new in (
        ("/var/lib/weir", tmp_path / "gateway"),
        ("$(STORE_URL)", "sqlite:db"),
        ("$(NAMESPACE)", "default"),
    ):
        arguments = [word.replace(old, str(new)) for word in arguments]
    with origin, Pod(weir.binary, pki.ca, with_gateway(tools, tmp_path)) as pod:
        weir.started.append(subprocess.Popen([weir.binary, *arguments]))
        wait_until(lambda: socket.socket().connect_ex((NODE, 7443)) == 0)
        # The Service's name resolves only in the pod.
        service, admin = "weir-gateway.default.svc", tmp_path / "gateway/admin.toml"
        admin.write_text(admin.read_text().replace(service, NODE))

        def gateway(*words):
            environment = weir.environment | {"WEIR_GATEWAY": str(admin)}
            return subprocess.check_output([weir.binary, *words], env=environment, text=True)

        gateway("token", "create", "--role", "enroller", "--out", tmp_path / "enroller.toml")
        enroller = (tmp_path / "enroller.toml").read_text().replace(NODE, service)
        pod.path("/etc/weir/enroller/gateway.toml").write_text(enroller)

        pod.apply_rules()
        pod.start_sidecar()
        assert "policy_denied" in pod.run(f"curl -sS -X POST {API}/zen")
        (tmp_path / "wider.yaml").write_text(FILES["data"]["policy.yaml"].replace("read-only", "read-write"))
        gateway("policy", "push", tmp_path / "wider.yaml")
        wait_until(lambda: pod.run(f"curl -sS -X POST {API}/zen") == "hello")
        wait_until(lambda: "api.github.com" in gateway("logs", "--denied"))
