"""Tests that examples/small-machine.toml stays under its memory ceiling under stress, and still serves pip and git."""

import asyncio

import pytest
import test_packages
from origin import Origin
from run import stress
from stress_harness import MIB, SMALL_MACHINE


def test_the_small_ceiling_holds(weir, pki):
    harness = asyncio.run(stress(weir, pki, SMALL_MACHINE))
    assert harness.reported["worst_case_memory_bytes"] < 64 * MIB


@pytest.fixture
def origin(weir, pki):
    weir.configure(SMALL_MACHINE.read_text())
    with Origin(pki) as server:
        yield server


def test_the_small_profile_serves_pip(weir, origin):
    test_packages.test_pip(weir, origin)


def test_the_small_profile_serves_git(weir, origin, tmp_path):
    test_packages.test_git_pushes_and_clones(weir, origin, tmp_path)
