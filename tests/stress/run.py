"""The stress run, which applies every load at once and checks weir's memory and metrics during and after it."""

import asyncio
import time

import loads
from stress_harness import MIB, StressHarness

SEGMENT = 64 * 1024
# These limits must all be completely in use at the same moment.
FULL = [
    "egress.connections",
    "http2.connections",
    "http2.streams",
    "memory.bodies",
    "middleware.concurrent_work",
    "middleware.sessions",
    "middleware.waiters",
    "websocket.assemblies",
    "websocket.assembly_waiters",
]
# The loads hit these limits without an error that names them: wait queues, caches, the log and closing.
UNREPORTED_HITS = {
    "advisor.denial_bytes",
    "advisor.denials",
    "advisor.watched_destinations",
    "audit.queue_bytes",
    "audit.summary_entries",
    "egress.admission_wait",
    "egress.close",
    "egress.connection_waiters",
    "egress.idle_upstreams",
    "egress.pipes",
    "memory.body_waiters",
    "memory.streams",
    "middleware.preflight_timeout",
    "middleware.waiters",
    "tls.certificate_cache",
    "websocket.assembly_waiters",
}
# On a slow machine, the short heads and the queued bodies time out while the buffered bodies are being parsed.
UNREPORTED_HITS |= {"http.head_idle", "http.body_idle", "websocket.assembly_idle"}
# So do requests that wait for a budget, and each is then counted under both the timeout and the budget.
BUDGET_OF_TIMEOUT = {
    "memory.body_wait": "memory.bodies",
    "middleware.admission_wait": "middleware.concurrent_work",
    "websocket.assembly_wait": "websocket.assemblies",
}
# Caches are meant to stay filled, and reading the gauges uses a connection to the admin listener.
NONZERO_AT_REST = {
    "audit.summary_entries",
    "identity.programs",
    "tls.certificate_cache",
    "admin.connections",
    "admin.exchange",
}


async def fill(harness, bodies, note=lambda _: None):
    """Applies every load, starting with those whose timeouts are longest."""
    for load in (loads.caches, loads.audit_queue, loads.middleware_sessions, loads.http2, loads.tunnels):
        await load(harness)
        note(load.__name__)
    await loads.slow_readers(harness)
    await harness.wait_for_back_pressure()
    note("slow_readers")
    await bodies.fill()
    note("bodies")
    await loads.short_heads(harness)
    note("short_heads")
    now = await harness.metrics()
    assert {row: now["in_use"][row] for row in FULL} == {row: harness.limits[row] for row in FULL}
    for pool in ("memory.streams", "audit.queue_bytes"):
        assert now["in_use"][pool] > harness.limits[pool] * 0.7, pool


def gauges(now):
    return {
        row: n for series in ("in_use", "waiting") for row, n in now[series].items() if n and row not in NONZERO_AT_REST
    }


async def drain(harness, descriptors):
    """Removes every load, and waits until the gauges are zero and the file descriptors have been released."""
    await harness.reset()
    harness.read_audit_log(True)
    await harness.wait_for_metric("in_use", "egress.connections", 0)
    # Idle upstreams are closed at a reload.
    await harness.reload()
    await harness.until("every gauge to be zero", lambda now: not gauges(now))
    await harness.until(f"{descriptors} descriptors", lambda _: harness.descriptors() <= descriptors)


async def stress(weir, pki, profile):
    async with asyncio.timeout(900), StressHarness(weir, pki, profile).running() as harness:
        began = time.monotonic()

        def note(what):
            sizes = "  ".join(f"{name} {size / MIB:6.1f}" for name, size in harness.memory().items())
            print(f"{time.monotonic() - began:5.1f} s  {what:20} {sizes}")

        idle, descriptors = harness.resident("VmRSS"), harness.descriptors()
        note("idle")
        unloaded_client, bodies = await loads.UnloadedClient().start(harness), loads.Bodies(harness)
        await fill(harness, bodies, note)
        await loads.exceed_connection_limit(harness)
        for _ in range(3):
            await harness.reload()
        await unloaded_client.is_served(harness)
        note("reloads")
        queued, now = harness.queued_in_sockets(), await harness.metrics()
        assert now["in_use"]["memory.bodies"] == harness.limits["memory.bodies"]
        await bodies.finish()
        await unloaded_client.is_served(harness)
        note("bodies completed")

        hits = {row: count for row, count in (await harness.metrics())["hits"].items() if count}
        for wait, budget in BUDGET_OF_TIMEOUT.items():
            hits[budget] -= hits.pop(wait, 0)
        assert {row: n for row, n in hits.items() if row not in UNREPORTED_HITS} == {
            row: n for row, n in harness.rejections.items() if row not in UNREPORTED_HITS
        }
        assert all(hits[row] >= count for row, count in harness.rejections.items())

        await unloaded_client.stop()
        await drain(harness, descriptors)
        note("at rest")
        await harness.until("memory to be given back", lambda _: harness.resident("VmRSS") <= 3 * idle)
        note("given back")

        peak, ceiling = harness.resident("VmHWM"), harness.reported["worst_case_memory_bytes"]
        print(f"peak {peak / MIB:.0f} of {ceiling / MIB:.0f} MiB; sockets {sum(queued) / MIB:.0f} MiB")
        assert sum(queued) <= harness.reported["kernel_memory"]["sockets"]
        assert max(queued) <= 2 * (harness.limits["egress.socket_buffer_bytes"] + SEGMENT)
        assert ceiling / 2 <= peak < ceiling
        return harness
