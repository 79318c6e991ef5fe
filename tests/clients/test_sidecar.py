"""Tests the parts of `weir proxy` as a sidecar that need no firewall. test_kubernetes.py tests the rest."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml
from harness import TIMEOUT, rest, wait_until
from pod import MANIFESTS, POD

QUERY = b"id\1\0\0\1" + bytes(6) + b"\3api\4weir\4test\0\0\1\0\1"


def terminate_during_request(weir, origin, pool):
    """Sends SIGTERM to a proxy while the origin delays a response.

    Returns the proxy, the pending request, and the event that lets the origin respond.
    """
    release = threading.Event()
    origin.routes["/slow"] = lambda exchange: (release.wait(TIMEOUT), exchange.reply(b"whole"))
    weir.policy(rest(origin.port))
    proxy = weir.proxy()
    request = pool.submit(proxy.curl, f"{origin.url}/slow")
    wait_until(lambda: origin.seen)
    proxy.process.terminate()
    return proxy, request, release


def test_sigterm_refuses_new_connections_and_lets_open_requests_finish(weir, origin):
    weir.configure("limits.egress.drain = '10m'")
    with ThreadPoolExecutor() as pool:
        proxy, request, release = terminate_during_request(weir, origin, pool)
        wait_until(lambda: proxy.ask("/readyz") == (503, "draining\n"))
        assert proxy.ask("/healthz")[0] == 200 and proxy.curl(origin.url).returncode == 7
        release.set()
        assert request.result().stdout == "whole"
    assert proxy.process.wait(TIMEOUT) == 0


def test_a_drain_ends_at_its_timeout_and_records_aborted_requests(weir, origin):
    weir.configure("limits.egress.drain = '200ms'")
    with ThreadPoolExecutor() as pool:
        proxy, request, release = terminate_during_request(weir, origin, pool)
        assert proxy.process.wait(TIMEOUT) == 0 and request.result().returncode != 0
        release.set()
    assert "egress.drain" in proxy.process.stderr.read() and "/slow" in str(weir.audit())


def test_capture_serves_dns_and_keeps_its_ca_apart_from_what_it_shares(weir, origin, pki):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = taken.getsockname()
    shared, first = weir.scratch / "shared", weir.scratch / "first.pem"
    flags = ["--capture", f"127.0.0.1:{address[1]}", "--share-dir", shared]
    weir.policy(rest(origin.port))
    proxy = weir.proxy(flags=flags)
    with socket.socket(type=socket.SOCK_DGRAM) as udp, socket.create_connection(address, TIMEOUT) as tcp:
        udp.settimeout(TIMEOUT)
        udp.sendto(QUERY, address)
        tcp.sendall(len(QUERY).to_bytes(2) + QUERY)
        assert udp.recv(512)[-4:] == tcp.recv(512)[-4:] == bytes([28, 0, 0, 1])
    assert sorted(file.name for file in shared.iterdir()) == ["ca-bundle.pem", "ca.pem", "env"]
    assert f"SSL_CERT_FILE={shared}/ca-bundle.pem\n" in (shared / "env").read_text()
    assert pki.ca.read_text() in (shared / "ca-bundle.pem").read_text()
    key = weir.scratch / "state/sidecar/ca.key"
    assert key.stat().st_mode & 0o777 == 0o600
    (shared / "ca.pem").rename(first)
    proxy.stop()

    proxy = weir.proxy(flags=flags)
    proxy.ca = first
    assert proxy.curl(origin.url).stdout == "hello"
    proxy.stop()

    key.write_text("not a key")
    command = [weir.binary, "proxy", "--policy", weir.scratch / "policy.yaml", "--listen", "127.0.0.1:0"]

    def refusal(*more):
        environment = weir.environment | {"GH_TOKEN": "ghp_a-token-for-this-test"}
        done = subprocess.run(
            [*command, *more], env=environment, capture_output=True, text=True, timeout=TIMEOUT, check=False
        )
        assert done.returncode == 1
        return done.stderr

    assert f"{key} (remove it for a new CA)" in refusal(*flags)
    assert "capture on loopback" in refusal("--capture", "0.0.0.0:0", "--provider", "github")


def test_kustomize_and_kubectl_patch_make_the_same_pod_with_the_rules_first(tools, tmp_path):
    shutil.copytree(MANIFESTS, tmp_path, dirs_exist_ok=True)
    (tmp_path / "kustomization.yaml").write_text("resources: [pod.yaml]\npatches: [{ path: from-gateway.yaml }]\n")
    (tmp_path / "pod.json").write_text(json.dumps(POD))

    def kubectl(words):
        return subprocess.check_output([tools / "kubectl/bin/kubectl", *words.split()], cwd=tmp_path, text=True)

    built = kubectl("kustomize .")
    (pod,) = (one for one in yaml.safe_load_all(built) if one["kind"] == "Pod")
    rules, sidecar = pod["spec"]["initContainers"]
    assert "$setElementOrder" not in built and rules == POD["spec"]["initContainers"][0]
    assert sorted(one["name"] for one in sidecar["env"]) == ["WEIR_GATEWAY", "WEIR_STATE_DIR"]
    assert pod == json.loads(kubectl("patch --local -f pod.json --patch-file from-gateway.yaml -o json"))


def test_the_pods_workload_ends_on_sigterm_as_process_1(tmp_path):
    (workload,) = POD["spec"]["containers"]
    (tmp_path / "env").touch()
    command = [word.replace("/run/weir", str(tmp_path)) for word in workload["command"] + workload["args"]]

    def children(pid):
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    container = subprocess.Popen(["unshare", "-Ur", "--pid", "--kill-child", *command])
    try:
        (first,) = wait_until(lambda: children(container.pid))
        wait_until(lambda: children(first))
        os.kill(first, signal.SIGTERM)
        assert container.wait(TIMEOUT) == 0
    finally:
        container.kill()
