"""Ten minutes of bursts, resets, stalls and reloads, after which weir holds no more than it did near the start."""

import asyncio
import itertools
import statistics
import time

import loads
from peer import text_header
from rig import MIB, SMALL_MACHINE, Rig
from run import come_to_rest, fill

SECONDS = 600
# How far the heap at rest moves between rounds with nothing leaked.
SLACK = MIB // 2


async def stalls(rig):
    """Peers that go silent or deaf, until weir ends each by its deadline."""
    rows = {"egress.stall": 1, "http.body_idle": 4, "websocket.assembly_idle": 4}
    before = (await rig.metrics())["hits"]
    await rig.reload(limits=dict.fromkeys(rows, "1s"))
    deaf = await rig.connect("slow")
    await deaf.send(loads.start(deaf, "GET", "/flood/1024/8") + b"\r\n")
    for _ in range(4):
        await (await loads.post(rig, "rpc", 1000)).send(b"{")
        await (await loads.websocket(rig)).send(text_header(1000) + b"t")
    await rig.until("the deadlines", lambda now: all(now["hits"][row] >= before[row] + n for row, n in rows.items()))
    await rig.reload()


async def resets(rig):
    """Clients that vanish at each step of a request."""
    for _ in range(16):
        (await rig.ask_for("short")).reset()
        (await rig.connect("short")).reset()
        (await loads.post(rig, "scan", 1000)).reset()
        (await loads.upgrade(rig, "watch")).reset()
        await rig.until("them to end", lambda now: now["in_use"]["middleware.sessions"] == 0)


async def soak(weir, pki):
    async with asyncio.timeout(2 * SECONDS), Rig(weir, pki, SMALL_MACHINE).running() as rig:
        descriptors, bodies, samples = rig.descriptors(), loads.Bodies(rig), []
        bystander, end = await loads.Bystander().start(rig), time.monotonic() + SECONDS

        async def only_the_bystander():
            await rig.reset()
            rig.read_audit_log(True)
            await rig.reaches("in_use", "egress.connections", 1)

        for completes in itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle([True, False])):
            await fill(rig, bodies)
            await rig.reload()
            if completes:
                await bodies.finish()
            await only_the_bystander()
            await resets(rig)
            await stalls(rig)
            await only_the_bystander()
            await bystander.is_served(rig)
            await asyncio.sleep(2 * rig.limits["memory.release"] / 1000)
            samples.append(rig.memory()["RssAnon"])
        await bystander.stop()
        await come_to_rest(rig, descriptors)
        print(f"{len(samples)} rounds, {rig.reloads} reloads; MiB:", *(f"{size / MIB:.1f}" for size in samples))
        return samples


def test_nothing_grows(weir, pki):
    samples = asyncio.run(soak(weir, pki))
    # The caches fill during the first quarter.
    quarter = len(samples) // 4
    assert quarter >= 2
    assert statistics.median(samples[-quarter:]) <= statistics.median(samples[quarter : 2 * quarter]) + SLACK
