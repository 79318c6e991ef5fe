"""Runs a released weir to write its stored formats, which tests/clients/test_upgrade.py reads with the current one.

    sudo unshare --net --uts target/test-tools/venv/bin/python tests/released/make.py RELEASED_BINARY OUT_DIR

`bc6edf7/` was made this way, with a debug build of that commit. Its keys and tokens protect nothing. Give the next
release a folder of its own, and never rewrite an old one. A VM's image and snapshot are hundreds of megabytes, and are
left out.
"""

import asyncio
import functools
import json
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "clients"))

import scenario
from delegation import MockModel, call
from fleet import Gateway, Postgres
from harness import TIMEOUT, rest, wait_until
from origin import HOST, OTHER_HOST
from sandboxes import Sandbox, Sandboxes
from scenario import ROOT


def project(weir, origin):
    """Creates a home, a saved refresh token, an audit log, the middleware key, and the git guard's record of a killed
    run.
    """
    subprocess.run(["git", "init", "-q", "--template=", "-b", "main", weir.project], check=True)
    weir.run("sh", "-c", "echo kept > ~/note")
    scenario.issuer(weir, origin, valid=0)
    assert scenario.access_token_number(weir, origin) == "1"
    weir.configure()
    scan = {"middleware": "weir/secrets", "endpoints": {"include": [HOST]}}
    weir.policy(rest(443), network_middlewares={"scan": scan})
    traffic = f"curl -s -X PROPFIND {origin.url}/dav; curl -s -d ghp_{'a1B2' * 9} {origin.url}/paste"
    weir.run("sh", "-c", f"{traffic}; curl -s https://denied.test")
    weir.policy(rest(443))
    killed = weir.start("sh", "-c", "git remote add origin https://git.test/a.git && echo added && sleep 600")
    assert killed.stdout.readline() == "added\n"
    killed.kill()
    return subprocess.check_output([weir.binary, "middleware", "key"], env=weir.environment, text=True)


def make_sandboxes(weir, delegator):
    """Creates a stopped sandbox with a file, and a conversation with its own ledger and sandbox."""
    sandboxes = Sandboxes(weir, "native")
    sandbox = sandboxes.create("--tag", "owner=ann")
    sandbox.write("data.txt", "written by the release")
    sandbox.crash()

    async def turn():
        async with delegator.host() as client:
            return await call(client, "delegate", task="Fetch the orders", tools=["shop__orders"])

    with MockModel() as model:
        delegator.configure(model.url, delegator.stdio)
        model.script = [("shop__orders", {"count": 2000}), "fetched"]
        assert asyncio.run(turn()) == "fetched"
    [other] = set(sandboxes.ls()) - {sandbox.id}
    wait_until(lambda: sandboxes.ls()[other]["state"] == "suspended")
    Sandbox(sandboxes, other).crash()
    return sandbox.id


def fill(gateway):
    """Creates a workspace, a token, a template and two revisions of the policy."""
    gateway("workspace", "create", "research")
    gateway("token", "create", "--workspace", "research", "--label", "ann", "--out", gateway.file.with_name("ann.toml"))
    gateway("template", "create", "small", "--cpu", "1", "--memory", "512Mi", "--env", "CI=1")
    for path in ("/first", "/second"):
        allowed = [
            rest(443, host=host, rules=[{"allow": {"method": "GET", "path": path}}]) for host in (HOST, OTHER_HOST)
        ]
        entry = {"binaries": [{"path": "/**"}], "endpoints": allowed}
        (ROOT / "pushed.yaml").write_text(json.dumps({"version": 1, "network_policies": {"test": entry}}, indent=1))
        gateway("policy", "push", ROOT / "pushed.yaml", "--note", f"allow {path}")


def fleet(weir, origin):
    """Creates a gateway's store with logs and a proposal, and a sidecar's membership, fake IPs and CA."""
    gateway = Gateway(weir)
    fill(gateway)
    proxy = scenario.sidecar(gateway)
    addresses = {name: scenario.address_of(name) for name in (OTHER_HOST, HOST)}
    # A record names the caller's parent, which would otherwise be this machine's Python.
    (ROOT / "curl").write_text('#!/bin/sh\ncurl "$@"\nexit\n')
    (ROOT / "curl").chmod(0o755)
    curl = functools.partial(proxy.curl, program=ROOT / "curl")
    assert curl(f"{origin.url}/second").stdout == "hello"
    curl(f"{origin.url}/first")
    endpoint = rest(443, rules=[{"allow": {"method": "GET", "path": "/proposed"}}])
    rule = {"name": "more", "endpoints": [endpoint], "binaries": [{"path": "/**"}]}
    curl("-d", json.dumps({"operations": [{"addRule": {"rule": rule}}]}), "http://policy.local/v1/proposals")
    wait_until(lambda: gateway.json("proposals", "ls"))
    proxy.stop()
    logs = gateway("logs").splitlines()
    gateway.process.terminate()
    gateway.process.wait(TIMEOUT)
    return {"addresses": addresses, "ca": proxy.ca.read_text(), "port": gateway.port, "fleet_logs": logs}


def postgres_dump(weir):
    with Postgres() as server:
        database = server.database()
        gateway = Gateway(weir, database, name="replica")
        fill(gateway)
        gateway.kill()
        dump = subprocess.check_output(["pg_dump", "--no-owner", database], text=True)
    # Comments name the server's build, and only a recent psql knows `\restrict`.
    return re.sub(r"(?m)^(--|\\restrict|\\unrestrict).*\n", "", dump)


def main(binary, out):
    socket.sethostname("example")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        weir, origin, delegator = scenario.enter(binary, scratch)
        seen = {"middleware_key": project(weir, origin), "sandbox": make_sandboxes(weir, delegator)} | fleet(
            weir, origin
        )
        seen["logs"] = subprocess.check_output([binary, "logs", ROOT / "audit.log"], text=True).splitlines()
        (ROOT / "replica.sql").write_text(postgres_dump(weir))
        out.mkdir(parents=True)
        (out / "seen.json").write_text(json.dumps(seen, indent=1) + "\n")
        kept = ["audit.log", "gateway", "pod", "project", "replica", "replica.sql", "state"]
        # A sandbox's link to its control group means nothing on another machine.
        flags = ["--numeric-owner", "--sort=name", "--exclude=cgroup", "--exclude=control", "--exclude=*-shm"]
        subprocess.run(["tar", "-czf", out / "files.tar.gz", *flags, *kept], cwd=ROOT, check=True)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
