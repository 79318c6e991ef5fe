"""Runs the stress test with the default limits."""

import asyncio

from run import stress
from stress_harness import MIB


def test_the_default_ceiling_holds(weir, pki):
    harness = asyncio.run(stress(weir, pki, None))
    assert harness.reported["worst_case_memory_bytes"] <= 768 * MIB
