"""Tests recovery from a SIGKILL after each step in a sandbox's life cycle.

A step is a system call that changes something outside the process. strace lists the steps of one undisturbed run. Each
step then gets a run of its own, in which strace stops the process just after that step.
"""

import contextlib
import json
import os
import random
import re
import select
import shutil
import signal
import subprocess
from collections import Counter

import pytest
from harness import TIMEOUT, wait_until
from sandboxes import UNREACHABLE, Sandbox, Sandboxes, children, descendants, is_alive

CALLS = "/^(mkdir|rmdir|symlink|rename|unlink|f(data)?sync|clone|bind|listen|send|dup[23]|openat$|write$|pidfd_send)"
# How many steps of each operation are tried on a backend that is slow to boot. WEIR_TEST_FULL tries them all.
SAMPLE = {"vm": 1}
SMALL = {"resources.memory": "384MiB", "resources.cpus": 1}


class PausedCommand:
    """A `weir sandbox` command that already has its pid, but begins only when this object is called."""

    def __init__(self, sandboxes, *arguments):
        command = ["sh", "-c", 'echo; read _; exec "$@"', "sh", *sandboxes.command(*arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, cwd="/", env=sandboxes.weir.environment, bufsize=0, **pipes)
        self.process.stdout.read(1)
        self.pid = self.process.pid
        sandboxes.weir.started.append(self.process)

    def __call__(self):
        self.process.stdin.write(b"\n")

    def is_done(self):
        """Returns whether the command is done. A supervisor writes when it is ready, and others before they exit."""
        return bool(select.select([self.process.stdout], [], [], 0)[0])


@contextlib.contextmanager
def stopped_after(step, pid, command, log, flags=()):
    """Runs `command` until `pid` has taken `step`, or to completion if it never does."""
    stop = ["-e", "inject={}:signal=STOP:when={}".format(*step)] if step else []
    arguments = ["strace", *flags, "-p", str(pid), "-o", log, "-e", f"trace={CALLS}", *stop]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as tracer:
        try:
            output = tracer.stderr.readline()
            assert "attached" in output, output
            command()
            wait_until(lambda: command.is_done() or "stopped by SIGSTOP" in log.read_text())
            yield
        finally:
            tracer.kill()
    send_signal(signal.SIGCONT, [pid])


def steps(log, backend, before=None):
    """Returns the steps in an strace log, each as a system call's name and the number of its occurrence."""
    seen, found = Counter(), []
    for thread, name, rest in re.findall(r"^(\d*) *(\w+)\((.*)", log.read_text(), re.MULTILINE):
        if before and before in rest:
            break
        seen[thread, name] += 1
        step = (name, seen[thread, name])
        # A VM's memory is written in hundreds of blocks, and QEMU is polled until it is done.
        is_repeat = backend == "vm" and name.startswith(("write", "send")) and step[1] > 6 and step[1] % 256
        if step not in found and not is_repeat and not re.search("O_RDONLY|O_PATH", rest):
            found.append(step)
    assert len(found) >= 3, log.read_text()
    if backend in SAMPLE and not os.environ.get("WEIR_TEST_FULL"):
        return [found[len(found) * (n + 1) // (SAMPLE[backend] + 1)] for n in range(SAMPLE[backend])]
    return found


def send_signal(number, pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class LeftoverTracker:
    """Tracks the processes and cgroups that sandboxes have used, to check that none is left behind."""

    def __init__(self, sandboxes):
        self.sandboxes, self.processes, self.groups = sandboxes, set(), set()

    def record(self, *pids):
        for pid in filter(None, [*pids, *(listed["pid"] for listed in self.sandboxes.ls().values())]):
            self.processes |= {pid, *descendants(pid)}
        self.groups |= {link.readlink() for link in self.sandboxes.directory.glob("*/cgroup") if link.is_symlink()}

    def remove_all(self):
        """Removes every sandbox that `ls` shows, and asserts that nothing is left."""
        self.record()
        for name in self.sandboxes.ls():
            self.sandboxes.run("rm", name)
        wait_until(lambda: not any(map(is_alive, self.processes)))
        assert [*self.sandboxes.directory.glob("*"), *(group for group in self.groups if group.exists())] == []
        self.processes.clear()


def recover(sandbox):
    """Resumes the sandbox until it answers, and returns the result of reading its Python variable `mark`."""

    def attempt():
        done = sandbox.run("resume", status=None)
        if done.returncode == 0:
            done = sandbox.run("python", "--json", stdin="globals().get('mark')", status=None)
        assert done.returncode in (0, UNREACHABLE), done.stderr
        return done.returncode == 0 and json.loads(done.stdout)

    return wait_until(attempt)


@pytest.mark.parametrize("victim", ["supervisor", "machine"])
@pytest.mark.parametrize("operation", ["start", "suspend", "resume"])
def test_a_kill_at_any_step_loses_no_file_and_reports_lost_variables(sandboxes, tmp_path, operation, victim):
    """`start` is the supervisor's part of `create`. The victim "machine" is QEMU, or a native sandbox's init."""
    sandbox, traces, log, written = sandboxes.create(limits=SMALL), LeftoverTracker(sandboxes), tmp_path / "calls", {}
    # A snapshot is written on a thread of its own.
    flags = ["-f"] if (sandboxes.backend, operation) == ("vm", "suspend") else []

    def attempt(step):
        name = f"file{len(written)}"
        written[name] = random.randbytes(5000)
        sandbox.value(f"mark = '{name}'")
        sandbox.write(name, written[name])
        traces.record()
        if operation == "start":
            sandbox.crash()
        if operation == "resume":
            sandbox.run("suspend")
        pid = sandbox.listed()["pid"]
        command = PausedCommand(sandboxes, operation if pid else "supervise", sandbox.id)
        pid = pid or command.pid
        with stopped_after(step, pid, command, log, flags):
            traces.record(pid)
            if step:
                send_signal(signal.SIGKILL, [pid] if victim == "supervisor" else children(pid))
        wait_until(command.is_done)
        assert sandbox.listed()["state"] != "broken", step
        result = recover(sandbox)
        assert (result["value"], result["restarted"]) in [(f"'{name}'", False), (None, True)], step
        assert sandbox.read(name) == written[name], step

    attempt(None)
    for step in steps(log, sandboxes.backend):
        attempt(step)
    assert {name: sandbox.read(name) for name in written} == written
    traces.remove_all()


def test_a_vm_that_is_killed_at_any_step_of_getting_its_image_and_disk_starts_later(weir, tmp_path):
    with Sandboxes(weir, "vm") as sandboxes:
        sandbox, traces, log = sandboxes.create(limits=SMALL), LeftoverTracker(sandboxes), tmp_path / "calls"

        def attempt(step):
            sandbox.crash()
            # This is the state in which `create` leaves the sandbox for its supervisor.
            shutil.rmtree(sandbox.directory / "image")
            for name in ("disk", "generation"):
                (sandbox.directory / name).unlink()
            command = PausedCommand(sandboxes, "supervise", sandbox.id)
            with stopped_after(step, command.pid, command, log):
                traces.record(command.pid)
                if step:
                    command.process.kill()
            wait_until(command.is_done)
            assert recover(sandbox)["ending"] == "finished", step

        attempt(None)
        for step in steps(log, "vm", before="generation"):
            attempt(step)
        traces.remove_all()


@pytest.mark.parametrize("operation", ["create", "rm"])
def test_a_command_that_is_killed_at_any_step_leaves_what_ls_shows_and_rm_removes(sandboxes, tmp_path, operation):
    traces, log = LeftoverTracker(sandboxes), tmp_path / "calls"

    def attempt(step):
        command = PausedCommand(
            sandboxes, *(sandboxes.create_arguments() if operation == "create" else ["rm", sandboxes.create().id])
        )
        traces.record()
        # `rm` does its work on other threads.
        with stopped_after(step, command.pid, command, log, ["-f"] if operation == "rm" else []):
            traces.record(command.pid)
            if step:
                command.process.kill()
        command.process.wait(TIMEOUT)
        for name, listed in sandboxes.ls().items():
            if listed["state"] != "broken":
                assert recover(Sandbox(sandboxes, name))["ending"] == "finished", step
        traces.remove_all()

    attempt(None)
    for step in steps(log, sandboxes.backend):
        attempt(step)


def test_create_cleans_up_after_a_supervisor_that_is_killed(sandboxes):
    traces, create = LeftoverTracker(sandboxes), sandboxes.start(*sandboxes.create_arguments())
    wait_until(lambda: children(create.pid) or create.poll() is not None)
    send_signal(signal.SIGKILL, children(create.pid))
    made, output = create.communicate(timeout=TIMEOUT)
    # On a busy machine the kill may come too late.
    assert list(sandboxes.ls()) == made.decode().split() and (made or b"cannot create" in output)
    traces.remove_all()
