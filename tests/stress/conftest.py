"""Fixtures for the stress and soak tests, which reuse the harness and the mock origin of tests/clients."""

import os
import resource
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tests/clients"))

pytest.register_assert_rewrite("stress_harness", "frames", "loads", "run")

from harness import Weir
from origin import Pki

# These take minutes. Naming a file runs it regardless.
collect_ignore = [] if os.environ.get("WEIR_TEST_FULL") else ["test_defaults.py", "test_soak.py"]


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    return Pki(tmp_path_factory.mktemp("pki"))


@pytest.fixture
def weir(tmp_path, pki):
    # This process has the other end of each of weir's sockets, so it needs as many file descriptors.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    harness = Weir(Path(os.environ.get("WEIR", ROOT / "target/debug/weir")).resolve(), tmp_path, pki)
    yield harness
    for process in harness.started:
        process.kill()
        process.communicate()
