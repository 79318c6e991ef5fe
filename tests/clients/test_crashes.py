"""SIGKILL after each step of a sandbox's life.

A step is a system call that changes something outside the process. strace lists the steps of one undisturbed run, and
then, in a run for each, stops the process just after that step.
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
from boxes import UNREACHABLE, Box, Boxes, children, descendants, is_alive, until
from product import PATIENCE

CALLS = "/^(mkdir|rmdir|symlink|rename|unlink|f(data)?sync|clone|bind|listen|send|dup[23]|openat$|write$|pidfd_send)"
# How many steps of each operation are tried on a backend that is slow to boot. WEIR_TEST_FULL tries them all.
SAMPLE = {"vm": 1}
SMALL = {"resources.memory": "384MiB", "resources.cpus": 1}


class Held:
    """A `weir sandbox` command that has its pid, and begins when it is called."""

    def __init__(self, boxes, *arguments):
        command = ["sh", "-c", 'echo; read _; exec "$@"', "sh", *boxes.command(*arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, cwd="/", env=boxes.weir.environment, bufsize=0, **pipes)
        self.process.stdout.read(1)
        self.pid = self.process.pid
        boxes.weir.started.append(self.process)

    def __call__(self):
        self.process.stdin.write(b"\n")

    def is_done(self):
        """A supervisor writes when it is ready, and any other command by the time that it exits."""
        return bool(select.select([self.process.stdout], [], [], 0)[0])


@contextlib.contextmanager
def stopped_after(step, pid, command, log, flags=()):
    """Runs `command` until `pid` has taken `step`, or else to its end."""
    stop = ["-e", "inject={}:signal=STOP:when={}".format(*step)] if step else []
    arguments = ["strace", *flags, "-p", str(pid), "-o", log, "-e", f"trace={CALLS}", *stop]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as tracer:
        try:
            said = tracer.stderr.readline()
            assert "attached" in said, said
            command()
            until(lambda: command.is_done() or "stopped by SIGSTOP" in log.read_text())
            yield
        finally:
            tracer.kill()
    send(signal.SIGCONT, [pid])


def steps(log, backend, before=None):
    seen, found = Counter(), []
    for thread, name, rest in re.findall(r"^(\d*) *(\w+)\((.*)", log.read_text(), re.MULTILINE):
        if before and before in rest:
            break
        seen[thread, name] += 1
        step = (name, seen[thread, name])
        # A VM's memory moves in hundreds of blocks, and QEMU is asked again and again whether it is done.
        is_repeat = backend == "vm" and name.startswith(("write", "send")) and step[1] > 6 and step[1] % 256
        if step not in found and not is_repeat and not re.search("O_RDONLY|O_PATH", rest):
            found.append(step)
    assert len(found) >= 3, log.read_text()
    if backend in SAMPLE and not os.environ.get("WEIR_TEST_FULL"):
        return [found[len(found) * (n + 1) // (SAMPLE[backend] + 1)] for n in range(SAMPLE[backend])]
    return found


def send(number, pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class Traces:
    """The processes and control groups that sandboxes have had."""

    def __init__(self, boxes):
        self.boxes, self.processes, self.groups = boxes, set(), set()

    def note(self, *pids):
        for pid in filter(None, [*pids, *(listed["pid"] for listed in self.boxes.ls().values())]):
            self.processes |= {pid, *descendants(pid)}
        self.groups |= {link.readlink() for link in self.boxes.directory.glob("*/cgroup") if link.is_symlink()}

    def remove_all(self):
        """`rm` of what `ls` shows must leave nothing."""
        self.note()
        for name in self.boxes.ls():
            self.boxes.run("rm", name)
        until(lambda: not any(map(is_alive, self.processes)))
        assert [*self.boxes.directory.glob("*"), *(group for group in self.groups if group.exists())] == []
        self.processes.clear()


def recover(box):
    """What Python says of `mark`, once the sandbox answers again."""

    def attempt():
        done = box.run("resume", status=None)
        if done.returncode == 0:
            done = box.run("python", "--json", stdin="globals().get('mark')", status=None)
        assert done.returncode in (0, UNREACHABLE), done.stderr
        return done.returncode == 0 and json.loads(done.stdout)

    return until(attempt)


@pytest.mark.parametrize("victim", ["supervisor", "machine"])
@pytest.mark.parametrize("operation", ["start", "suspend", "resume"])
def test_a_kill_at_any_step_loses_no_file_and_tells_of_lost_variables(boxes, tmp_path, operation, victim):
    """`start` is the supervisor's part of `create`. The machine is QEMU, or a native sandbox's process 1."""
    box, traces, log, written = boxes.create(limits=SMALL), Traces(boxes), tmp_path / "calls", {}
    # A snapshot is written on a thread of its own.
    flags = ["-f"] if (boxes.backend, operation) == ("vm", "suspend") else []

    def attempt(step):
        name = f"file{len(written)}"
        written[name] = random.randbytes(5000)
        box.value(f"mark = '{name}'")
        box.write(name, written[name])
        traces.note()
        if operation == "start":
            box.crash()
        if operation == "resume":
            box.run("suspend")
        pid = box.listed()["pid"]
        command = Held(boxes, operation if pid else "supervise", box.id)
        pid = pid or command.pid
        with stopped_after(step, pid, command, log, flags):
            traces.note(pid)
            if step:
                send(signal.SIGKILL, [pid] if victim == "supervisor" else children(pid))
        until(command.is_done)
        assert box.listed()["state"] != "broken", step
        result = recover(box)
        assert (result["value"], result["restarted"]) in [(f"'{name}'", False), (None, True)], step
        assert box.read(name) == written[name], step

    attempt(None)
    for step in steps(log, boxes.backend):
        attempt(step)
    assert {name: box.read(name) for name in written} == written
    traces.remove_all()


def test_a_vm_that_is_killed_at_any_step_of_getting_its_image_and_disk_starts_later(weir, tmp_path):
    with Boxes(weir, "vm") as boxes:
        box, traces, log = boxes.create(limits=SMALL), Traces(boxes), tmp_path / "calls"

        def attempt(step):
            box.crash()
            # As `create` leaves it for the supervisor.
            shutil.rmtree(box.directory / "image")
            for name in ("disk", "generation"):
                (box.directory / name).unlink()
            command = Held(boxes, "supervise", box.id)
            with stopped_after(step, command.pid, command, log):
                traces.note(command.pid)
                if step:
                    command.process.kill()
            until(command.is_done)
            assert recover(box)["ending"] == "finished", step

        attempt(None)
        for step in steps(log, "vm", before="generation"):
            attempt(step)
        traces.remove_all()


@pytest.mark.parametrize("operation", ["create", "rm"])
def test_a_command_that_is_killed_at_any_step_leaves_what_ls_shows_and_rm_removes(boxes, tmp_path, operation):
    traces, log = Traces(boxes), tmp_path / "calls"

    def attempt(step):
        command = Held(boxes, *(boxes.creation() if operation == "create" else ["rm", boxes.create().id]))
        traces.note()
        # `rm` does its work on other threads.
        with stopped_after(step, command.pid, command, log, ["-f"] if operation == "rm" else []):
            traces.note(command.pid)
            if step:
                command.process.kill()
        command.process.wait(PATIENCE)
        for name, listed in boxes.ls().items():
            if listed["state"] != "broken":
                assert recover(Box(boxes, name))["ending"] == "finished", step
        traces.remove_all()

    attempt(None)
    for step in steps(log, boxes.backend):
        attempt(step)


def test_create_cleans_up_after_a_supervisor_that_is_killed(boxes):
    traces, create = Traces(boxes), boxes.start(*boxes.creation())
    until(lambda: children(create.pid) or create.poll() is not None)
    send(signal.SIGKILL, children(create.pid))
    made, said = create.communicate(timeout=PATIENCE)
    # On a busy machine the kill may come too late.
    assert list(boxes.ls()) == made.decode().split() and (made or b"cannot create" in said)
    traces.remove_all()
