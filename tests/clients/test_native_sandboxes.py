"""Tests what is specific to long-lived native sandboxes, both with the machine's cgroup and without one."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import wait_until
from sandboxes import Sandboxes, descendants, install_and_import, is_alive

TICKER = """
import os, threading, time
def tick():
    with open('ticks', 'ab', 0) as ticks:
        while ticks.write(b'.'): time.sleep(0.001)
threading.Thread(target=tick).start()
os.system("setsid sh -c 'while :; do echo >>ticks; sleep 0.01; done' &")
"""


@pytest.fixture(params=["found", "none"])
def native(request, weir):
    if request.param == "none":
        weir.environment["WEIR_CGROUP"] = ""
    with Sandboxes(weir, "native") as made:
        yield made


def is_frozen(sandbox):
    """Returns whether the sandbox is frozen by its cgroup, or else whether all its programs are stopped."""
    events = sandbox.directory / "cgroup/cgroup.events"
    if events.exists():
        return "frozen 1" in events.read_text()
    init, *programs = descendants(sandbox.listed()["pid"])
    states = [Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] for pid in programs]
    # A shell that is inside `vfork` waits for its stopped child.
    return is_alive(init) and set(states) <= set("TZD")


def test_a_suspended_sandbox_runs_nothing_and_dies_with_its_supervisor(native):
    sandbox = native.create()
    ticks = sandbox.directory / "home/ticks"
    sandbox.value(TICKER)
    wait_until(lambda: ticks.exists() and b"." in ticks.read_bytes() and b"\n" in ticks.read_bytes())
    sandbox.run("suspend")
    wait_until(lambda: is_frozen(sandbox))
    before = ticks.read_bytes()
    sandbox.run("python", status=5)
    assert sandbox.listed()["state"] == "suspended" and ticks.read_bytes() == before
    sandbox.run("resume")
    wait_until(lambda: set(ticks.read_bytes()[len(before) :]) == set(b".\n"))

    sandbox.run("suspend")
    processes = descendants(sandbox.listed()["pid"])
    sandbox.crash()
    wait_until(lambda: not any(map(is_alive, processes)))
    assert sandbox.listed()["state"] == "stopped" and "started cold" in sandbox.run("resume").stderr


def test_a_program_that_kills_the_agent_costs_only_the_memory(native):
    sandbox = native.create()
    sandbox.write("kept", "whole")
    sandbox.run("bash", stdin="kill -9 $PPID", status=125)
    wait_until(lambda: sandbox.listed()["state"] == "stopped")
    again = sandbox.run("read", "kept")
    assert again.stdout == b"whole" and "started cold" in again.stderr


def test_doctor_says_which_ceilings_hold(weir):
    environment = os.environ | {"WEIR_CGROUP": ""}
    output = subprocess.run([weir.binary, "doctor"], env=environment, capture_output=True, text=True, check=True).stdout
    verdicts = {line.split()[1]: line.split()[0] for line in output.splitlines() if len(line.split()) > 1}
    assert [verdicts[f"{name}:"] for name in ("suspend", "memory", "cpus", "disk")] == ["limited"] * 4
    assert "RLIMIT_NPROC" in output and "WEIR_CGROUP" in output


def test_pip_installs_into_the_home_when_python_is_a_virtual_environment_of_the_hosts(weir):
    venv = weir.scratch / "venv"
    subprocess.run(["/usr/bin/python3", "-m", "venv", venv], check=True)
    before = sorted(venv.rglob("*"))
    with Sandboxes(weir, "native") as sandboxes:
        weir.environment["PATH"] = f"{venv}/bin:{weir.environment['PATH']}"
        sandbox = sandboxes.create()
        assert sandbox.value("import sys\nsys.prefix") == repr(str(venv))
        install_and_import(sandbox)
    assert sorted(venv.rglob("*")) == before


def test_a_package_can_be_installed_and_imported_in_one_call(weir):
    code = """
import pathlib, site
directory = pathlib.Path(site.getusersitepackages())
directory.mkdir(parents=True)
(directory / "fresh.py").write_text("word = 1")
import fresh
fresh.word"""
    with Sandboxes(weir, "native") as sandboxes:
        assert sandboxes.create().value(code) == "1"
