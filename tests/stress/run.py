"""The stress run: every load at once, and what must hold during it and after it."""

import asyncio
import time

import loads
from rig import MIB, Rig

SEGMENT = 64 * 1024
# In use to the last unit, all at one moment.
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
# What the loads reach without a client being told: a line behind a budget that refuses, a cache, a log, a close.
UNTOLD = {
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
# On a slow machine, the short heads and the bodies in line time out while the held ones are being parsed.
UNTOLD |= {"http.head_idle", "http.body_idle", "websocket.assembly_idle"}
# So do those that wait for a budget, and each is then counted under the wait and under the budget.
WAITED_FOR = {
    "memory.body_wait": "memory.bodies",
    "middleware.admission_wait": "middleware.concurrent_work",
    "websocket.assembly_wait": "websocket.assemblies",
}
# Caches are meant to stay filled, and reading the gauges takes a connection to the admin listener.
KEPT = {"audit.summary_entries", "identity.programs", "tls.certificate_cache", "admin.connections", "admin.exchange"}


async def fill(rig, bodies, note=lambda _: None):
    """What may be held longest comes first."""
    for load in (loads.caches, loads.audit_queue, loads.middleware_sessions, loads.http2, loads.tunnels):
        await load(rig)
        note(load.__name__)
    await loads.slow_readers(rig)
    await rig.standstill()
    note("slow_readers")
    await bodies.fill()
    note("bodies")
    await loads.short_heads(rig)
    note("short_heads")
    now = await rig.metrics()
    assert {row: now["in_use"][row] for row in FULL} == {row: rig.limits[row] for row in FULL}
    for pool in ("memory.streams", "audit.queue_bytes"):
        assert now["in_use"][pool] > rig.limits[pool] * 0.7, pool


def gauges(now):
    return {row: n for series in ("in_use", "waiting") for row, n in now[series].items() if n and row not in KEPT}


async def come_to_rest(rig, descriptors):
    await rig.reset()
    rig.read_audit_log(True)
    await rig.reaches("in_use", "egress.connections", 0)
    # Idle upstreams are closed at a reload.
    await rig.reload()
    await rig.until("every gauge to be zero", lambda now: not gauges(now))
    await rig.until(f"{descriptors} descriptors", lambda _: rig.descriptors() <= descriptors)


async def stress(weir, pki, profile):
    async with asyncio.timeout(900), Rig(weir, pki, profile).running() as rig:
        began = time.monotonic()

        def note(what):
            sizes = "  ".join(f"{name} {size / MIB:6.1f}" for name, size in rig.memory().items())
            print(f"{time.monotonic() - began:5.1f} s  {what:20} {sizes}")

        idle, descriptors = rig.resident("VmRSS"), rig.descriptors()
        note("idle")
        bystander, bodies = await loads.Bystander().start(rig), loads.Bodies(rig)
        await fill(rig, bodies, note)
        await loads.past_the_cap(rig)
        for _ in range(3):
            await rig.reload()
        await bystander.is_served(rig)
        note("reloads")
        queued, now = rig.queued_in_sockets(), await rig.metrics()
        assert now["in_use"]["memory.bodies"] == rig.limits["memory.bodies"]
        await bodies.finish()
        await bystander.is_served(rig)
        note("bodies completed")

        hits = {row: count for row, count in (await rig.metrics())["hits"].items() if count}
        for wait, budget in WAITED_FOR.items():
            hits[budget] -= hits.pop(wait, 0)
        assert {row: n for row, n in hits.items() if row not in UNTOLD} == {
            row: n for row, n in rig.refusals.items() if row not in UNTOLD
        }
        assert all(hits[row] >= count for row, count in rig.refusals.items())

        await bystander.stop()
        await come_to_rest(rig, descriptors)
        note("at rest")
        await rig.until("memory to be given back", lambda _: rig.resident("VmRSS") <= 3 * idle)
        note("given back")

        peak, ceiling = rig.resident("VmHWM"), rig.stated["worst_case_memory_bytes"]
        print(f"peak {peak / MIB:.0f} of {ceiling / MIB:.0f} MiB; sockets {sum(queued) / MIB:.0f} MiB")
        assert sum(queued) <= rig.stated["kernel_memory"]["sockets"]
        assert max(queued) <= 2 * (rig.limits["egress.socket_buffer_bytes"] + SEGMENT)
        assert ceiling / 2 <= peak < ceiling
        return rig
