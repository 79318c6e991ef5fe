"""The stress run and the soak. They borrow the binary's wrapper and the origins of tests/clients."""

import os
import resource
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tests/clients"))

pytest.register_assert_rewrite("rig", "frames", "loads", "run")

from origin import Pki
from product import Weir

# These take minutes. Naming a file runs it regardless.
collect_ignore = [] if os.environ.get("WEIR_TEST_FULL") else ["test_defaults.py", "test_soak.py"]


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    return Pki(tmp_path_factory.mktemp("pki"))


@pytest.fixture
def weir(tmp_path, pki):
    # This process holds the other end of every socket of weir's.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    product = Weir(Path(os.environ.get("WEIR", ROOT / "target/debug/weir")).resolve(), tmp_path, pki)
    yield product
    for process in product.started:
        process.kill()
        process.communicate()
