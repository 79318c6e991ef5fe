"""Tests that the current weir reads the files that the last release wrote. tests/released/make.py made them."""

import asyncio
import atexit
import json
import re
import subprocess
import sys
from pathlib import Path

from company import in_private_network
from delegation import MockModel, call
from fleet import Gateway, Postgres
from origin import OTHER_HOST
from sandboxes import Sandbox, Sandboxes

RELEASED = Path(__file__).resolve().parents[1] / "released"
sys.path.append(str(RELEASED))

import scenario
from harness import wait_until

# This is what the release reported about its own files.
SEEN = json.loads((RELEASED / "bc6edf7/seen.json").read_text())


def unpack(directory):
    subprocess.run(["tar", "-xzpf", RELEASED / "bc6edf7/files.tar.gz", "--no-same-owner", "-C", directory], check=True)


def restored(binary, scratch):
    weir, origin, delegator = scenario.enter(binary, scratch)
    unpack(scenario.ROOT)
    # Each such test has a process of its own.
    atexit.register(lambda: [process.kill() for process in weir.started])
    return weir, origin, delegator


def assert_gateway_configuration(gateway):
    assert "research" in gateway("workspace", "ls")
    assert "ann" in gateway("token", "ls")
    assert "CI" in gateway("template", "show", "small")
    assert {row["version"]: row["note"] for row in gateway.json("policy", "history")} == {
        1: "allow /first",
        2: "allow /second",
    }
    assert '"/first"' in gateway("policy", "show", "1")


def test_an_audit_log_reads_as_it_did_and_takes_new_records(weir):
    weir.policy()
    unpack(weir.scratch)

    def logs(*flags):
        return subprocess.check_output(
            [weir.binary, "logs", weir.scratch / "audit.log", *flags], text=True
        ).splitlines()

    assert logs() == SEEN["logs"]
    assert any("FINDING" in line for line in logs("--host", "weir.test"))
    proxy = weir.proxy()
    proxy.curl("https://later.test")
    proxy.stop()
    assert logs()[:-1] == SEEN["logs"] and "later.test" in logs("--denied")[-1]


@in_private_network
def test_a_project_keeps_its_home_its_token_its_key_and_a_killed_runs_settings(binary, tmp_path):
    weir, origin, _ = restored(binary, tmp_path)
    assert weir.run("sh", "-c", "cat ~/note").stdout == "kept\n"
    remote = subprocess.check_output(["git", "remote", "get-url", "origin"], cwd=weir.project, text=True)
    assert remote == "https://git.test/a.git\n"
    scenario.issuer(weir, origin, valid=1)
    assert scenario.access_token_number(weir, origin) == "2"
    key = subprocess.check_output([binary, "middleware", "key"], env=weir.environment, text=True)
    assert key == SEEN["middleware_key"]


@in_private_network
def test_a_sandbox_and_a_conversation_keep_their_files(binary, tmp_path):
    weir, _, delegator = restored(binary, tmp_path)
    with Sandboxes(weir, "native") as sandboxes, MockModel() as model:
        sandbox = Sandbox(sandboxes, SEEN["sandbox"])
        assert (sandbox.listed()["state"], sandbox.listed()["tags"]) == ("stopped", {"owner": "ann"})
        sandbox.run("resume")
        assert sandbox.read("data.txt") == b"written by the release"

        def count_rows(opening):
            path = re.search(r"file: (\S+) -> 2000 JSON rows", opening)[1]
            return "run_python", {"code": f"import json\nlen(json.load(open('{path}'))['results'])"}

        async def turn():
            async with delegator.host() as client:
                return await call(client, "delegate", task="Count them")

        delegator.configure(model.url, delegator.stdio)
        model.script = [count_rows, lambda result: result]
        assert asyncio.run(turn()).splitlines()[0] == "2000"


@in_private_network
def test_a_gateway_and_its_sidecar_go_on_where_they_were(binary, tmp_path):
    weir, origin, _ = restored(binary, tmp_path)
    admin = (scenario.ROOT / "gateway/admin.toml").read_text()
    gateway = Gateway(weir)
    gateway.kill()
    (scenario.ROOT / "gateway/admin.toml").write_text(admin)

    # The gateway is down, so the policy can only come from the sidecar's own files.
    proxy = scenario.sidecar(gateway)
    proxy.ca = scenario.ROOT / "released.pem"
    proxy.ca.write_text(SEEN["ca"])
    assert proxy.curl(f"{origin.url}/second").stdout == "hello"
    assert {name: scenario.address_of(name) for name in sorted(SEEN["addresses"])} == SEEN["addresses"]
    proxy.process.kill()

    gateway.port = SEEN["port"]
    gateway.start()
    assert (scenario.ROOT / "gateway/admin.toml").read_text() == admin
    assert_gateway_configuration(gateway)
    assert gateway.json("template", "ls", file=scenario.ROOT / "gateway/ann.toml") == []
    assert gateway("logs").splitlines() == SEEN["fleet_logs"]
    [proposal] = gateway.json("proposals", "ls")
    assert "GET /proposed" in gateway("proposals", "show", proposal["id"])

    proxy = scenario.sidecar(gateway)
    proxy.curl(f"https://{OTHER_HOST}/second")
    wait_until(lambda: f"{OTHER_HOST}:443/second" in gateway("logs"))
    assert gateway("policy", "rollback") == "revision 3\n"
    wait_until(lambda: proxy.curl(f"{origin.url}/first").stdout == "hello")


def test_a_gateway_opens_its_database_on_postgresql(weir):
    unpack(weir.scratch)
    with Postgres() as server:
        database = server.database()
        restore = ["psql", "-qX", "-v", "ON_ERROR_STOP=1", database, "-f", weir.scratch / "replica.sql"]
        subprocess.run(restore, check=True, stdout=subprocess.DEVNULL)
        token = re.search(r"token = .*", (weir.scratch / "replica/admin.toml").read_text())[0]
        gateway = Gateway(weir, database, name="replica")
        assert token in gateway.file.read_text()
        assert_gateway_configuration(gateway)
