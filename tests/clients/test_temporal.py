"""Tests the reaper's schedule on a real Temporal server, with several hosts that share one PostgreSQL store."""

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
from delegation import Delegator
from fleet import Gateway, Postgres, sql
from harness import TIMEOUT, wait_until
from origin import Pki


class Temporal:
    """A Temporal development server. Calling this object runs Temporal's command line against it."""

    def __init__(self, program):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            self.program, self.port = program, taken.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"

    def __enter__(self):
        command = [self.program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "-p", str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_until(lambda: self("operator", "namespace", "describe", "-n", "default"))
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def __call__(self, *words):
        """Runs a `temporal` command, and returns its JSON output, or None if it fails."""
        command = [self.program, *words, "--address", self.address, "-o", "json"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=False)
        return json.loads(done.stdout or "{}") if done.returncode == 0 else None


class Deployment:
    """A set of simulated hosts that share one store and one schedule."""

    def __init__(self, weir, temporal, store):
        self.weir, self.temporal, self.store, self.delegators = weir, temporal, store, []
        self.name = uuid.uuid4().hex[:8]
        self.id = f"weir-reaper-{self.name}"

    def text(self, enabled=True, section=None, **limits):
        limits = {"reaper_interval": "1s", "reaper_pickup": "2s", "temporal_backoff": "1s"} | limits
        limit_lines = "".join(f"limits.{name.replace('_', '.', 1)} = '{value}'\n" for name, value in limits.items())
        delegate = f"[delegate]\nstore = '{self.store}'\ndeployment = '{self.name}'\n"
        section = section or f"address = 'http://{self.temporal.address}'"
        return f"{limit_lines}reaper.enabled = {str(enabled).lower()}\n{delegate}[temporal]\n{section}\n"

    def host(self, **settings):
        self.delegators.append(Delegator(self.weir.binary, self.weir.scratch / f"h{len(self.delegators)}"))
        self.delegators[-1].configure(more=self.text(**settings))
        return self.delegators[-1]

    def worker(self, delegator, until="is in place"):
        self.weir.started.append(process := delegator.start("reap", "--worker"))
        return wait_for_stderr(process, until)

    def schedule(self):
        return self.temporal("schedule", "describe", "--schedule-id", self.id)

    def sweeps(self, status=None):
        runs = self.temporal("workflow", "list", "--query", f"TemporalScheduledById = '{self.id}'") or []
        runs = [run for run in runs if not status or run["status"] == f"WORKFLOW_EXECUTION_STATUS_{status}"]
        return sorted(runs, key=lambda run: datetime.fromisoformat(run["startTime"]))

    def conversations(self):
        return sql(self.store, "SELECT id, retiring_at IS NOT NULL FROM threads ORDER BY id").split()

    def make_idle(self, *names):
        """Makes the named conversations look idle for long enough to be reaped."""
        sql(self.store, f"UPDATE threads SET updated_at = 1 WHERE id IN ({', '.join(map(repr, names))})")


def wait_for_stderr(process, words, output=""):
    """Reads a process's standard error until `words` appears, and returns the process."""
    with ThreadPoolExecutor() as pool:
        while words not in output:
            try:
                line = pool.submit(process.stderr.readline).result(TIMEOUT)
            except TimeoutError:
                process.kill()
                line = ""
            assert line, f"it never said {words!r}: {output}"
            output += line
    return process


def host_id(delegator):
    return (delegator.scratch / "state/host").read_text().strip()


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
    for delegator in deployment.delegators:
        delegator.clear()


def test_sweeps_never_overlap_and_go_on_when_a_replica_is_killed(fleet, weir):
    delegators = [fleet.host(reaper_step="15s", reaper_pickup="3s") for _ in range(2)]
    replicas = [
        Gateway(weir, fleet.store, f"g{n}", ["--config", delegator.file]) for n, delegator in enumerate(delegators)
    ]
    for replica in replicas:
        wait_for_stderr(replica.process, "is in place", replica.output)
    assert [one["scheduleId"] for one in wait_until(lambda: fleet.temporal("schedule", "list"))].count(fleet.id) == 1
    assert fleet.schedule()["schedule"]["policies"]["overlapPolicy"] == "SCHEDULE_OVERLAP_POLICY_SKIP"
    wait_until(lambda: len(fleet.sweeps("COMPLETED")) >= 2)

    # Each sweep now waits for the dead replica's host, and so outlasts the interval.
    replicas[0].kill()
    before = len(fleet.sweeps())
    sql(fleet.store, f"INSERT INTO threads (deployment, owner, id, updated_at) VALUES ('{fleet.name}', 'o', 'old', 1)")
    wait_until(lambda: not fleet.conversations() and len(fleet.sweeps("COMPLETED")) >= before + 2)
    assert int(fleet.schedule()["info"]["overlapSkipped"]) > 0
    closed = [run for run in fleet.sweeps() if "closeTime" in run]
    for earlier, later in pairwise(closed):
        assert datetime.fromisoformat(earlier["closeTime"]) <= datetime.fromisoformat(later["startTime"])


def test_each_host_removes_its_own_sandboxes_and_an_offline_host_keeps_its_records(fleet):
    near, far = (fleet.host(delegate_session="1s", reaper_batch=1) for _ in range(2))
    for delegator, thread in ((far, "far"), (near, "near"), (near, "live"), (near, "lost")):
        delegator.call("write_file", thread=thread, path="note", content=thread)
    # The sandbox must not be reported as unknown, which would cause a new one to replace it.
    assert f"on the host {host_id(far)}" in near.call("read_file", thread="far", path="note")
    assert "far" in far.call("read_file", thread="far", path="note")
    wait_until(lambda: near.states() + far.states() == ["suspended"] * 4)
    sql(fleet.store, "DELETE FROM threads WHERE id = 'lost'")
    fleet.make_idle("far", "near")

    fleet.worker(near)
    wait_until(lambda: fleet.conversations() == ["far|t", "live|f"] and len(near.sandboxes()) == 1)

    def last_report():
        runs = fleet.sweeps("COMPLETED")
        return runs and fleet.temporal("workflow", "result", "-w", runs[-1]["execution"]["workflowId"])["result"]

    wait_until(lambda: host_id(far) in (last_report() or {}).get("unfinished", {}))
    assert len(far.sandboxes()) == 1 and "has been retired" in far.call("read_file", thread="far", path="note")

    fleet.worker(far, until='removed the conversation "far"')
    assert fleet.conversations() == ["live|f"] and not far.sandboxes()
    assert "live" in near.call("read_file", thread="live", path="note")


def test_a_step_that_is_stuck_is_stopped(fleet):
    delegator = fleet.host(reaper_step="2s")
    delegator.call("run_python", code="1")
    wait_until(lambda: delegator.states() == ["suspended"])
    fleet.make_idle("t")
    (sandbox,) = delegator.sandboxes().values()
    os.kill(sandbox["pid"], signal.SIGSTOP)
    try:
        fleet.worker(delegator, until="reaper.step")
    finally:
        os.kill(sandbox["pid"], signal.SIGCONT)
    wait_until(lambda: not fleet.conversations() and not delegator.sandboxes())


def test_a_sweep_that_nobody_runs_times_out(fleet):
    fleet.worker(fleet.host(reaper_sweep="1s")).kill()
    wait_until(lambda: len(fleet.sweeps("TIMED_OUT")) >= 2)


def test_a_replica_updates_the_schedule_leaves_it_paused_and_removes_it_when_off(fleet):
    delegator = fleet.host(reaper_interval="1h")
    worker = fleet.worker(delegator)
    worker.terminate()
    assert worker.wait(TIMEOUT) == 0
    fleet.temporal("schedule", "toggle", "--schedule-id", fleet.id, "--pause")
    wait_until(lambda: fleet.schedule()["schedule"]["state"].get("paused"))
    delegator.configure(more=fleet.text(reaper_interval="2h"))
    fleet.worker(delegator)
    wait_until(lambda: fleet.schedule()["schedule"]["spec"]["interval"][0]["interval"] == "7200s")
    assert fleet.schedule()["schedule"]["state"]["paused"]

    delegator.configure(more=fleet.text(enabled=False))
    for _ in range(2):
        assert "the reaper is off" in delegator.run("reap", "--worker").stderr
    assert fleet.schedule() is None


def test_a_gateway_starts_without_temporal_and_reconciles_once_it_is_there(fleet, weir, program):
    wrong = fleet.host(section="address = 'nonsense'")
    assert "http://HOST:PORT" in wrong.run("reap", "--worker", status=1).stderr
    gateway = Gateway(weir, name="wrong", flags=["--config", wrong.file])
    wait_for_stderr(gateway.process, "does not reap", gateway.output)
    assert "default" in gateway("workspace", "ls")

    fleet.temporal = Temporal(program)
    gateway = Gateway(weir, flags=["--config", fleet.host().file])
    wait_for_stderr(gateway.process, "cannot reach Temporal", gateway.output)
    assert "default" in gateway("workspace", "ls")
    with fleet.temporal:
        wait_until(lambda: fleet.sweeps("COMPLETED"))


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
        wait_until(lambda: fleet.sweeps("COMPLETED"))
        assert keys == {"Bearer the-api-key"}
        padding.append(bytes(65537))
        wait_for_stderr(worker, "the limit is: 65536")
    finally:
        front.stop(0).wait()
        behind.close()
