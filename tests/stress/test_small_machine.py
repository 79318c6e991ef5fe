"""examples/small-machine.toml under the stress run, and at its ordinary work."""

import asyncio

import pytest
import test_packages
from origin import Origin
from rig import MIB, SMALL_MACHINE
from run import stress


def test_the_small_ceiling_holds(weir, pki):
    rig = asyncio.run(stress(weir, pki, SMALL_MACHINE))
    assert rig.stated["worst_case_memory_bytes"] < 64 * MIB


@pytest.fixture
def origin(weir, pki):
    weir.configure(SMALL_MACHINE.read_text())
    with Origin(pki) as server:
        yield server


def test_it_serves_pip(weir, origin):
    test_packages.test_pip(weir, origin)


def test_it_serves_git(weir, origin, tmp_path):
    test_packages.test_git_pushes_and_clones(weir, origin, tmp_path)
