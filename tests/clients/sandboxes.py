"""Wrappers for `weir sandbox`, and the fixtures that give a test a long-lived sandbox on each backend."""

import io
import json
import os
import subprocess
import zipfile
from pathlib import Path

import pytest
from harness import TIMEOUT, Weir, rest, wait_until
from origin import Origin

BACKENDS = ["native", "vm"]
# The exit statuses of `weir sandbox`.
UNKNOWN, UNREACHABLE, SUSPENDED, TIMED_OUT = 3, 4, 5, 124


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def children(pid):
    try:
        return [
            int(child) for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()
        ]
    except (FileNotFoundError, ProcessLookupError):
        return []


def descendants(pid):
    """Returns the pids of a process's children, their children, and so on."""
    return [found for child in children(pid) for found in (child, *descendants(child))]


def link_default_image(weir):
    """Links the default VM image into weir's state directory. The image is built on first use, and is then cached."""
    kept = Path(os.environ.get("WEIR_TEST_TOOLS", Path(__file__).parents[2] / "target/test-tools")).resolve() / "vm"
    if not (kept / "images/default").exists():
        subprocess.run([weir.binary, "image", "build"], env=os.environ | {"WEIR_STATE_DIR": str(kept)}, check=True)
    link = weir.scratch / "state/images/default"
    if not link.exists():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(kept / "images/default")


class Sandboxes:
    """The sandboxes of one state directory. Leaving the `with` block removes them."""

    def __init__(self, weir, backend):
        self.weir, self.backend = weir, backend
        self.directory = weir.scratch / "state/sandboxes"
        if backend == "vm":
            link_default_image(weir)
        # A version manager's shim takes longer to start than a sandbox does.
        weir.environment["PATH"] = "/usr/bin:/bin:" + weir.environment["PATH"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for listed in self.ls():
            self.run("rm", listed)

    def command(self, *arguments):
        return [str(word) for word in (self.weir.binary, "sandbox", *arguments)]

    def start(self, *arguments, **streams):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        return subprocess.Popen(self.command(*arguments), cwd=self.weir.project, env=self.weir.environment, **streams)

    def run(self, *arguments, stdin=b"", status=0):
        """Runs a `weir sandbox` command to completion, and asserts its exit status unless `status` is None.

        The result's standard output is bytes, and its standard error is text.
        """
        process = self.start(*arguments)
        stdout, stderr = process.communicate(stdin.encode() if isinstance(stdin, str) else stdin, TIMEOUT)
        stderr = stderr.decode(errors="replace")
        assert status in (None, process.returncode), f"status {process.returncode}\n{stdout[:2000]}\n{stderr[:2000]}"
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def create_arguments(self, *flags):
        """Returns the arguments of the `weir sandbox` command that creates a sandbox."""
        return self.weir._command("create", "--backend", self.backend, *flags)[1:]

    def create(self, *flags, limits=None):
        if limits:
            self.weir.configure("[limits]\n" + "".join(f'"{name}" = "{value}"\n' for name, value in limits.items()))
        return Sandbox(self, self.run(*self.create_arguments(*flags)).stdout.decode().removesuffix("\n"))

    def ls(self):
        """Returns the rows of `weir sandbox ls`, by id."""
        return {listed["id"]: listed for listed in json.loads(self.run("ls", "--json").stdout)}


class Sandbox:
    """One long-lived sandbox. Each method runs a `weir sandbox` command on it."""

    def __init__(self, sandboxes, name):
        self.sandboxes, self.id, self.directory = sandboxes, name, sandboxes.directory / name

    def run(self, verb, *arguments, **more):
        return self.sandboxes.run(verb, self.id, *arguments, **more)

    def start(self, verb, *arguments, **streams):
        return self.sandboxes.start(verb, self.id, *arguments, **streams)

    def _result(self, verb, code, flags):
        done = self.run(verb, "--json", *flags, stdin=code, status=None)
        assert done.stdout, f"status {done.returncode}\n{done.stderr}"
        return json.loads(done.stdout)

    def python(self, code, *flags):
        return self._result("python", code, flags)

    def bash(self, script, *flags):
        return self._result("bash", script, flags)

    def value(self, code):
        """Runs Python code that must succeed, and returns the repr of its last expression."""
        result = self.python(code)
        assert (result["ending"], result["traceback"]) == ("finished", None), result
        return result["value"]

    def read(self, path):
        return self.run("read", path).stdout

    def write(self, path, content):
        self.run("write", path, stdin=content)

    def has(self, path):
        return self.run("read", path, status=None).returncode == 0

    def files(self, path="."):
        return json.loads(self.run("files", path, "--json").stdout)

    def listed(self):
        """Returns this sandbox's row in `weir sandbox ls`."""
        return self.sandboxes.ls()[self.id]

    def crash(self):
        """Kills the sandbox's supervisor with SIGKILL, and waits until it is gone."""
        pid = self.listed()["pid"]
        os.kill(pid, 9)
        wait_until(lambda: self.listed()["pid"] is None)


def install_and_import(sandbox):
    """Installs a wheel with plain `pip install`, and imports it in the interpreter that is already running."""
    wheel, info = io.BytesIO(), "greeting-1.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("greeting.py", "word = 'hello'")
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    sandbox.write("greeting-1-py3-none-any.whl", wheel.getvalue())
    installed = sandbox.bash("pip install --no-index --find-links . greeting")
    assert installed["status"] == 0, installed
    assert sandbox.value("import greeting\ngreeting.word") == "'hello'"


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def sandboxes(weir, backend):
    """Provides an empty state directory, for a test that creates its own sandboxes."""
    with Sandboxes(weir, backend) as made:
        yield made


@pytest.fixture(scope="module")
def sandbox(backend, binary, pki, tmp_path_factory):
    """Provides one sandbox for a whole test file, because a VM is slow to boot.

    Its policy allows GET requests to `sandbox.origin`. A test must leave it running.
    """
    weir = Weir(binary, tmp_path_factory.mktemp("box"), pki)
    with Origin(pki) as origin, Sandboxes(weir, backend) as made:
        weir.policy(rest(origin.port, access="read-only"))
        shared = made.create(limits={"backend.output_bytes": "64KiB", "backend.file_bytes": "1MiB"})
        shared.origin = origin
        yield shared
