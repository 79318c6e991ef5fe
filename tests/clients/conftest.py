"""Real clients against scripted origins on loopback. scripts/test installs the clients and runs these."""

import os
import subprocess
from pathlib import Path

import pytest
from boxes import backend, box, boxes  # noqa: F401
from delegation import Desk, Model
from origin import Origin, Pki
from product import Weir

ROOT = Path(__file__).resolve().parents[2]
# These need large downloads, which only `scripts/test --full` makes. Naming a file runs it regardless.
collect_ignore = (
    []
    if os.environ.get("WEIR_TEST_FULL")
    else ["test_agents.py", "test_autobahn.py", "test_kubernetes.py", "test_matrix.py"]
)


@pytest.fixture(scope="session")
def tools():
    """Where scripts/test put node_modules and the other programs that it installed."""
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
    product = Weir(binary, tmp_path, pki)
    yield product
    for process in product.started:
        process.terminate()
        try:
            process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            process.kill()


@pytest.fixture
def desk(weir):
    conversations = Desk(weir.binary, weir.scratch)
    yield conversations
    conversations.clear()


@pytest.fixture
def model():
    with Model() as server:
        yield server
        server.shutdown()
