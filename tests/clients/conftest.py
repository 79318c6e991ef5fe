"""Real clients against scripted origins on loopback. scripts/test installs the clients and runs these."""

import os
import subprocess
from pathlib import Path

import pytest
from origin import Origin, Pki
from product import Weir

ROOT = Path(__file__).resolve().parents[2]
# These need large downloads, which only `scripts/test --full` makes. Naming a file runs it regardless.
collect_ignore = [] if os.environ.get("WEIR_TEST_FULL") else ["test_agents.py", "test_matrix.py"]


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


@pytest.fixture
def weir(tmp_path, pki):
    product = Weir(Path(os.environ.get("WEIR", ROOT / "target/debug/weir")).resolve(), tmp_path, pki)
    yield product
    for process in product.started:
        process.terminate()
        try:
            process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            process.kill()
