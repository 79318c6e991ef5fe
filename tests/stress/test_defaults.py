"""The stress run with no limit set."""

import asyncio

from rig import MIB
from run import stress


def test_the_default_ceiling_holds(weir, pki):
    rig = asyncio.run(stress(weir, pki, None))
    assert rig.stated["worst_case_memory_bytes"] <= 768 * MIB
