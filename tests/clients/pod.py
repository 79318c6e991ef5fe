"""Simulates deploy/kubernetes/pod.yaml in a network namespace, with its containers' commands, users and volumes."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import yaml
from fleet import ROOT
from harness import TIMEOUT, wait_until

MANIFESTS = ROOT / "deploy/kubernetes"
FILES, POD = yaml.safe_load_all((MANIFESTS / "pod.yaml").read_text())
# These are the two ends of the pod's only link. The node's end is in the test's own network, which has no route out.
NODE, NODE6, ADDRESS, ADDRESS6 = "192.0.2.1", "2001:db8::1", "192.0.2.2", "2001:db8::2"
SECRET = "ghp_the-real-token"
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


class NameServer:
    """A mock cluster DNS server that resolves every name to the node. `seen` lists the queries that reached it."""

    def __init__(self):
        self.seen, self.socket = [], socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
        self.socket.bind(("::", 53))
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        while True:
            query, client = self.socket.recvfrom(512)
            self.seen.append(query)
            question = query[12 : query.index(b"\0", 12) + 5]
            is_v4 = question[-4:-2] == b"\0\1"
            answer = bytes.fromhex("c00c 0001 0001 00000000 0004") + socket.inet_aton(NODE) if is_v4 else b""
            self.socket.sendto(query[:2] + bytes([0x81, 0x80, 0, 1, 0, is_v4, 0, 0, 0, 0]) + question + answer, client)


class Pod:
    """A simulated pod. Its volumes are directories under `root`, and its containers are processes in one namespace."""

    def __init__(self, binary, ca, manifest=POD):
        assert os.geteuid() == 0, "only root can be the pod's two users"
        spec = manifest["spec"]
        self.containers = {one["name"]: one for one in spec["initContainers"] + spec["containers"]}
        self.root, self.started = Path(tempfile.mkdtemp(prefix="weir-pod-")), []
        self.root.chmod(0o755)
        for mount in self.containers["weir"]["volumeMounts"]:
            self.path(mount["mountPath"]).mkdir(parents=True)
            self.path(mount["mountPath"]).chmod(0o755 if mount.get("readOnly") else 0o777)
        for name, text in FILES["data"].items():
            self.path(f"/etc/weir/files/{name}").write_text(text)
        self.path("/etc/weir/secrets/github-token").write_text(SECRET)
        self.path("/usr/share/weir").mkdir(parents=True)
        shutil.copy(ROOT / "deploy/capture.nft", self.path("/usr/share/weir"))
        shutil.copy(binary, self.path("/weir"))
        shutil.copy(ca, self.path("/origin-ca.pem"))
        (ndots,) = spec["dnsConfig"]["options"]
        resolver = f"nameserver {NODE}\nsearch default.svc.cluster.local\noptions ndots:{ndots['value']}\n"
        self.path("/resolv.conf").write_text(resolver)

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def __enter__(self):
        holder = ["unshare", "--net", "--mount", "sh", "-c", "echo; exec sleep infinity"]
        self.started.append(subprocess.Popen(holder, stdout=subprocess.PIPE))
        self.started[0].stdout.readline()
        self.enter = ["nsenter", f"--target={self.started[0].pid}", "--net", "--mount"]
        up = "ip address add {0}/24 dev {2}; ip address add {1}/64 dev {2} nodad; ip link set {2} up"
        node = f"ip link add node type veth peer eth0 netns {self.started[0].pid}; {up.format(NODE, NODE6, 'node')}"
        pod = f"ip link set lo up; {up.format(ADDRESS, ADDRESS6, 'eth0')}; ip route add default via {NODE}"
        subprocess.run(["sh", "-ec", node], env={"PATH": PATH}, check=True)
        pod += f"; mount --bind {self.path('/resolv.conf')} /etc/resolv.conf"
        subprocess.run([*self.enter, "sh", "-ec", pod], env={"PATH": PATH}, check=True)
        return self

    def __exit__(self, *_):
        for process in self.started:
            process.kill()
            process.wait()
        shutil.rmtree(self.root)

    def command(self, name, *words):
        """Returns a command that runs `words` with a container's user and capabilities, and with paths under `root`."""
        context = self.containers[name]["securityContext"]
        assert context["capabilities"]["drop"] == ["ALL"] and not context["allowPrivilegeEscalation"]
        kept = "".join(f",+{one.lower()}" for one in context["capabilities"].get("add", []))
        user = [f"--reuid={context['runAsUser']}", f"--regid={context.get('runAsGroup', 0)}", "--clear-groups"]
        for inside in ("/etc/weir", "/run/weir", "/var/lib/weir", "/usr/share/weir"):
            words = [word.replace(inside, str(self.path(inside))) for word in words]
        return [*self.enter, "setpriv", *user, "--no-new-privs", f"--bounding-set=-all{kept}", *words]

    def apply_rules(self):
        subprocess.run(self.command("capture", *self.containers["capture"]["command"]), env={"PATH": PATH}, check=True)

    def start_sidecar(self):
        """Starts the weir container, and returns once its start-up probe passes."""
        container = self.containers["weir"]
        variables = [f"{one['name']}={one['value']}" for one in container["env"]]
        command = self.command("weir", "env", *variables, str(self.path("/weir")), *container["args"])
        with self.path("/stdout").open("a") as stdout:
            os.fchown(stdout.fileno(), container["securityContext"]["runAsUser"], -1)
            environment = {"PATH": PATH, "SSL_CERT_FILE": str(self.path("/origin-ca.pem"))}
            self.sidecar = subprocess.Popen(command, env=environment, stdout=stdout)
        self.started.append(self.sidecar)
        wait_until(lambda: self.sidecar.poll() is not None or self.probe("startupProbe"))
        assert self.sidecar.poll() is None

    def probe(self, kind):
        container = self.containers["weir"]
        url = f"http://{ADDRESS}:{container['ports'][0]['containerPort']}{container[kind]['httpGet']['path']}"
        return subprocess.run(["curl", "-sf", "--noproxy", "*", url], capture_output=True, check=False).returncode == 0

    def run(self, script):
        """Runs a shell script as the workload, and returns its output, or None if it failed."""
        command = self.command("agent", *self.containers["agent"]["command"], "sh", "-c", script)
        done = subprocess.run(
            command, env={"PATH": PATH}, stdout=subprocess.PIPE, text=True, timeout=TIMEOUT, check=False
        )
        return done.stdout if done.returncode == 0 else None

    def audit(self):
        return [json.loads(line) for line in self.path("/stdout").read_text().splitlines()]
