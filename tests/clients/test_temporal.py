"""The reaper's schedule on a real Temporal, with state directories that share one PostgreSQL."""

import json
import os
import signal
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import pairwise

import grpc
import pytest
from delegation import Desk
from fleet import Gateway, Postgres, eventually, sql
from origin import Pki
from product import PATIENCE


class Temporal:
    def __init__(self, program):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            self.program, self.port = program, taken.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"

    def __enter__(self):
        command = [self.program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "-p", str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        eventually(lambda: self("operator", "namespace", "describe", "-n", "default"))
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def __call__(self, *words):
        """What its own command line prints, or None if that fails."""
        command = [self.program, *words, "--address", self.address, "-o", "json"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
        return json.loads(done.stdout or "{}") if done.returncode == 0 else None


class Deployment:
    """Hosts with one store and one schedule."""

    def __init__(self, weir, temporal, store):
        self.weir, self.temporal, self.store, self.desks = weir, temporal, store, []
        self.name = uuid.uuid4().hex[:8]
        self.id = f"weir-reaper-{self.name}"

    def text(self, enabled=True, section=None, **limits):
        limits = {"reaper_interval": "1s", "reaper_pickup": "2s", "temporal_backoff": "1s"} | limits
        figures = "".join(f"limits.{name.replace('_', '.', 1)} = '{figure}'\n" for name, figure in limits.items())
        delegate = f"[delegate]\nstore = '{self.store}'\ndeployment = '{self.name}'\n"
        section = section or f"address = 'http://{self.temporal.address}'"
        return f"{figures}reaper.enabled = {str(enabled).lower()}\n{delegate}[temporal]\n{section}\n"

    def host(self, **settings):
        self.desks.append(Desk(self.weir.binary, self.weir.scratch / f"h{len(self.desks)}"))
        self.desks[-1].configure(more=self.text(**settings))
        return self.desks[-1]

    def worker(self, desk, until="is in place"):
        self.weir.started.append(process := desk.start("reap", "--worker"))
        return hear(process, until)

    def schedule(self):
        return self.temporal("schedule", "describe", "--schedule-id", self.id)

    def sweeps(self, status=None):
        runs = self.temporal("workflow", "list", "--query", f"TemporalScheduledById = '{self.id}'") or []
        runs = [run for run in runs if not status or run["status"] == f"WORKFLOW_EXECUTION_STATUS_{status}"]
        return sorted(runs, key=lambda run: datetime.fromisoformat(run["startTime"]))

    def threads(self):
        return sql(self.store, "SELECT id, retiring_at IS NOT NULL FROM threads ORDER BY id").split()

    def age(self, *names):
        sql(self.store, f"UPDATE threads SET updated_at = 1 WHERE id IN ({', '.join(map(repr, names))})")


def hear(process, words, said=""):
    with ThreadPoolExecutor() as pool:
        while words not in said:
            try:
                line = pool.submit(process.stderr.readline).result(PATIENCE)
            except TimeoutError:
                process.kill()
                line = ""
            assert line, f"it never said {words!r}: {said}"
            said += line
    return process


def host_id(desk):
    return (desk.scratch / "state/host").read_text().strip()


@pytest.fixture(scope="module")
def program(tools):
    if not (tools / "temporal/bin/temporal").exists() and os.environ.get("WEIR_TEST_WITHOUT_TEMPORAL"):
        pytest.skip("Temporal is not installed")
    return tools / "temporal/bin/temporal"


@pytest.fixture(scope="module")
def servers(program):
    with Postgres() as postgres, Temporal(program) as temporal:
        yield temporal, postgres


@pytest.fixture
def fleet(weir, servers):
    deployment = Deployment(weir, servers[0], servers[1].database())
    yield deployment
    servers[0]("schedule", "delete", "--schedule-id", deployment.id)
    for desk in deployment.desks:
        desk.clear()


def test_sweeps_never_overlap_and_go_on_when_a_replica_is_killed(fleet, weir):
    desks = [fleet.host(reaper_step="15s", reaper_pickup="3s") for _ in range(2)]
    replicas = [Gateway(weir, fleet.store, f"g{n}", ["--config", desk.file]) for n, desk in enumerate(desks)]
    for replica in replicas:
        hear(replica.process, "is in place", replica.said)
    assert [one["scheduleId"] for one in eventually(lambda: fleet.temporal("schedule", "list"))].count(fleet.id) == 1
    assert fleet.schedule()["schedule"]["policies"]["overlapPolicy"] == "SCHEDULE_OVERLAP_POLICY_SKIP"
    eventually(lambda: len(fleet.sweeps("COMPLETED")) >= 2)

    # Each sweep now waits for the dead replica's host, and so outlasts the interval.
    replicas[0].kill()
    before = len(fleet.sweeps())
    sql(fleet.store, f"INSERT INTO threads (deployment, owner, id, updated_at) VALUES ('{fleet.name}', 'o', 'old', 1)")
    eventually(lambda: not fleet.threads() and len(fleet.sweeps("COMPLETED")) >= before + 2)
    assert int(fleet.schedule()["info"]["overlapSkipped"]) > 0
    closed = [run for run in fleet.sweeps() if "closeTime" in run]
    for earlier, later in pairwise(closed):
        assert datetime.fromisoformat(earlier["closeTime"]) <= datetime.fromisoformat(later["startTime"])


def test_each_host_kills_its_own_and_one_that_is_away_keeps_its_records(fleet):
    near, far = (fleet.host(delegate_session="1s", reaper_batch=1) for _ in range(2))
    for desk, thread in ((far, "far"), (near, "near"), (near, "live"), (near, "lost")):
        desk.call("write_file", thread=thread, path="note", content=thread)
    # Not "unknown", which would put a new sandbox in its place.
    assert f"on the host {host_id(far)}" in near.call("read_file", thread="far", path="note")
    assert "far" in far.call("read_file", thread="far", path="note")
    eventually(lambda: near.states() + far.states() == ["suspended"] * 4)
    sql(fleet.store, "DELETE FROM threads WHERE id = 'lost'")
    fleet.age("far", "near")

    fleet.worker(near)
    eventually(lambda: fleet.threads() == ["far|t", "live|f"] and len(near.sandboxes()) == 1)

    def last_report():
        runs = fleet.sweeps("COMPLETED")
        return runs and fleet.temporal("workflow", "result", "-w", runs[-1]["execution"]["workflowId"])["result"]

    eventually(lambda: host_id(far) in (last_report() or {}).get("unfinished", {}))
    assert len(far.sandboxes()) == 1 and "has been retired" in far.call("read_file", thread="far", path="note")

    fleet.worker(far, until='removed the conversation "far"')
    assert fleet.threads() == ["live|f"] and not far.sandboxes()
    assert "live" in near.call("read_file", thread="live", path="note")


def test_a_step_that_is_stuck_is_stopped(fleet):
    desk = fleet.host(reaper_step="2s")
    desk.call("run_python", code="1")
    eventually(lambda: desk.states() == ["suspended"])
    fleet.age("t")
    (sandbox,) = desk.sandboxes().values()
    os.kill(sandbox["pid"], signal.SIGSTOP)
    try:
        fleet.worker(desk, until="reaper.step")
    finally:
        os.kill(sandbox["pid"], signal.SIGCONT)
    eventually(lambda: not fleet.threads() and not desk.sandboxes())


def test_a_sweep_that_nobody_runs_times_out(fleet):
    fleet.worker(fleet.host(reaper_sweep="1s")).kill()
    eventually(lambda: len(fleet.sweeps("TIMED_OUT")) >= 2)


def test_a_replica_updates_the_schedule_leaves_it_paused_and_removes_it_when_off(fleet):
    desk = fleet.host(reaper_interval="1h")
    worker = fleet.worker(desk)
    worker.terminate()
    assert worker.wait(PATIENCE) == 0
    fleet.temporal("schedule", "toggle", "--schedule-id", fleet.id, "--pause")
    eventually(lambda: fleet.schedule()["schedule"]["state"].get("paused"))
    desk.configure(more=fleet.text(reaper_interval="2h"))
    fleet.worker(desk)
    eventually(lambda: fleet.schedule()["schedule"]["spec"]["interval"][0]["interval"] == "7200s")
    assert fleet.schedule()["schedule"]["state"]["paused"]

    desk.configure(more=fleet.text(enabled=False))
    for _ in range(2):
        assert "the reaper is off" in desk.run("reap", "--worker").stderr
    assert fleet.schedule() is None


def test_a_gateway_starts_without_temporal_and_reconciles_once_it_is_there(fleet, weir, program):
    wrong = fleet.host(section="address = 'nonsense'")
    assert "http://HOST:PORT" in wrong.run("reap", "--worker", status=1).stderr
    gateway = Gateway(weir, name="wrong", flags=["--config", wrong.file])
    hear(gateway.process, "does not reap", gateway.said)
    assert "default" in gateway("workspace", "ls")

    fleet.temporal = Temporal(program)
    gateway = Gateway(weir, flags=["--config", fleet.host().file])
    hear(gateway.process, "cannot reach Temporal", gateway.said)
    assert "default" in gateway("workspace", "ls")
    with fleet.temporal:
        eventually(lambda: fleet.sweeps("COMPLETED"))


def test_tls_carries_the_key_and_a_reply_is_bounded(fleet, tmp_path):
    pki, keys, padding = Pki(tmp_path, ["localhost"]), set(), []
    behind = grpc.insecure_channel(fleet.temporal.address, [("grpc.enable_http_proxy", 0)])

    class Front(grpc.GenericRpcHandler):
        def service(self, call):
            keys.add(dict(call.invocation_metadata).get("authorization"))

            def relay(request, context):
                try:
                    return behind.unary_unary(call.method)(request, timeout=5) + b"".join(padding)
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())

            return grpc.unary_unary_rpc_method_handler(relay)

    front = grpc.server(ThreadPoolExecutor(8), [Front()])
    port = front.add_secure_port(
        "127.0.0.1:0", grpc.ssl_server_credentials([(pki.key.read_bytes(), pki.certificate.read_bytes())])
    )
    front.start()
    try:
        (tmp_path / "key").write_text("the-api-key\n")
        section = f"address = 'https://localhost:{port}'\napi_key_file = '{tmp_path}/key'\n"
        fleet.worker(fleet.host(section=section), until="certificate").kill()
        assert not keys
        worker = fleet.worker(fleet.host(section=f"{section}ca = '{pki.ca}'", temporal_reply_bytes="64KiB"))
        eventually(lambda: fleet.sweeps("COMPLETED"))
        assert keys == {"Bearer the-api-key"}
        padding.append(bytes(65537))
        hear(worker, "the limit is: 65536")
    finally:
        front.stop(0).wait()
        behind.close()
