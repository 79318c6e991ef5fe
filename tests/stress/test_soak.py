"""Tests that weir's memory does not grow over ten minutes of bursts, resets, stalls and reloads."""

import asyncio
import itertools
import statistics
import time

import loads
from peer import text_header
from run import drain, fill
from stress_harness import MIB, SMALL_MACHINE, StressHarness

SECONDS = 600
# The heap at rest varies by this much between rounds when nothing has leaked.
SLACK = MIB // 2


async def stalls(harness):
    """Opens connections that stop sending or stop reading, and waits until each has timed out."""
    rows = {"egress.stall": 1, "http.body_idle": 4, "websocket.assembly_idle": 4}
    before = (await harness.metrics())["hits"]
    await harness.reload(limits=dict.fromkeys(rows, "1s"))
    non_reader = await harness.connect("slow")
    await non_reader.send(loads.start(non_reader, "GET", "/flood/1024/8") + b"\r\n")
    for _ in range(4):
        await (await loads.post(harness, "rpc", 1000)).send(b"{")
        await (await loads.websocket(harness)).send(text_header(1000) + b"t")
    await harness.until(
        "the deadlines", lambda now: all(now["hits"][row] >= before[row] + n for row, n in rows.items())
    )
    await harness.reload()


async def resets(harness):
    """Resets connections at each step of a request."""
    for _ in range(16):
        (await harness.send_connect("short")).reset()
        (await harness.connect("short")).reset()
        (await loads.post(harness, "scan", 1000)).reset()
        (await loads.upgrade(harness, "watch")).reset()
        await harness.until("them to end", lambda now: now["in_use"]["middleware.sessions"] == 0)


async def soak(weir, pki):
    async with asyncio.timeout(2 * SECONDS), StressHarness(weir, pki, SMALL_MACHINE).running() as harness:
        descriptors, bodies, samples = harness.descriptors(), loads.Bodies(harness), []
        unloaded_client, end = await loads.UnloadedClient().start(harness), time.monotonic() + SECONDS

        async def remove_loads():
            await harness.reset()
            harness.read_audit_log(True)
            await harness.wait_for_metric("in_use", "egress.connections", 1)

        for completes in itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle([True, False])):
            await fill(harness, bodies)
            await harness.reload()
            if completes:
                await bodies.finish()
            await remove_loads()
            await resets(harness)
            await stalls(harness)
            await remove_loads()
            await unloaded_client.is_served(harness)
            await asyncio.sleep(2 * harness.limits["memory.release"] / 1000)
            samples.append(harness.memory()["RssAnon"])
        await unloaded_client.stop()
        await drain(harness, descriptors)
        print(f"{len(samples)} rounds, {harness.reloads} reloads; MiB:", *(f"{size / MIB:.1f}" for size in samples))
        return samples


def test_memory_does_not_grow(weir, pki):
    samples = asyncio.run(soak(weir, pki))
    # The caches fill during the first quarter.
    quarter = len(samples) // 4
    assert quarter >= 2
    assert statistics.median(samples[-quarter:]) <= statistics.median(samples[quarter : 2 * quarter]) + SLACK
