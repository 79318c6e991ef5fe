"""Fixtures for the tests that run real clients against mock origins on loopback.

scripts/test installs the clients and runs these tests.
"""

import os
import subprocess
from pathlib import Path

import pytest
from delegation import Delegator, MockModel
from harness import Weir
from origin import Origin, Pki
from sandboxes import backend, sandbox, sandboxes  # noqa: F401

ROOT = Path(__file__).resolve().parents[2]
# These need large downloads, which only `scripts/test --full` makes. Naming a file runs it regardless.
collect_ignore = (
    []
    if os.environ.get("WEIR_TEST_FULL")
    else ["test_agents.py", "test_autobahn.py", "test_kubernetes.py", "test_matrix.py"]
)


@pytest.fixture(scope="session")
def tools():
    """Provides the directory into which scripts/test installed node_modules and other programs."""
    return Path(os.environ.get("WEIR_TEST_TOOLS", ROOT / "target/test-tools")).resolve()


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    return Pki(tmp_path_factory.mktemp("pki"))


@pytest.fixture
def origin(pki):
    with Origin(pki) as server:
        yield server


@pytest.fixture(scope="session")
def binary():
    return Path(os.environ.get("WEIR", ROOT / "target/debug/weir")).resolve()


@pytest.fixture
def weir(binary, tmp_path, pki):
    harness = Weir(binary, tmp_path, pki)
    yield harness
    for process in harness.started:
        process.terminate()
        try:
            process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            process.kill()


@pytest.fixture
def delegator(weir):
    commands = Delegator(weir.binary, weir.scratch)
    yield commands
    commands.clear()


@pytest.fixture
def model():
    with MockModel() as server:
        yield server
        server.shutdown()
