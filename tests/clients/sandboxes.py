"""Long-lived sandboxes, driven through `weir sandbox`, and the fixtures that give a test one on each backend."""

import io
import json
import os
import subprocess
import time
import zipfile
from pathlib import Path

import pytest
from origin import Origin
from product import PATIENCE, Weir, rest

BACKENDS = ["native", "vm"]
UNKNOWN, UNREACHABLE, SUSPENDED, TIMED_OUT = 3, 4, 5, 124


def until(condition):
    """Waits for a true value, and returns it."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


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
    return [found for child in children(pid) for found in (child, *descendants(child))]


def lend_images(weir):
    """Gives a state directory the default image, which is built the first time and kept with the other tools."""
    kept = Path(os.environ.get("WEIR_TEST_TOOLS", Path(__file__).parents[2] / "target/test-tools")).resolve() / "vm"
    if not (kept / "images/default").exists():
        subprocess.run([weir.binary, "image", "build"], env=os.environ | {"WEIR_STATE_DIR": str(kept)}, check=True)
    link = weir.scratch / "state/images/default"
    if not link.exists():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(kept / "images/default")


class Boxes:
    """One state directory. Leaving the `with` removes its sandboxes."""

    def __init__(self, weir, backend):
        self.weir, self.backend = weir, backend
        self.directory = weir.scratch / "state/sandboxes"
        if backend == "vm":
            lend_images(weir)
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
        """To its end. Standard output is bytes, and standard error is text. A `status` of None takes any."""
        process = self.start(*arguments)
        stdout, stderr = process.communicate(stdin.encode() if isinstance(stdin, str) else stdin, PATIENCE)
        stderr = stderr.decode(errors="replace")
        assert status in (None, process.returncode), f"status {process.returncode}\n{stdout[:2000]}\n{stderr[:2000]}"
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def creation(self, *flags):
        """The arguments that make a sandbox."""
        return self.weir._command("create", "--backend", self.backend, *flags)[1:]

    def create(self, *flags, limits=None):
        if limits:
            self.weir.configure("[limits]\n" + "".join(f'"{name}" = "{figure}"\n' for name, figure in limits.items()))
        return Box(self, self.run(*self.creation(*flags)).stdout.decode().removesuffix("\n"))

    def ls(self):
        return {listed["id"]: listed for listed in json.loads(self.run("ls", "--json").stdout)}


class Box:
    def __init__(self, boxes, name):
        self.boxes, self.id, self.directory = boxes, name, boxes.directory / name

    def run(self, verb, *arguments, **more):
        return self.boxes.run(verb, self.id, *arguments, **more)

    def start(self, verb, *arguments, **streams):
        return self.boxes.start(verb, self.id, *arguments, **streams)

    def _result(self, verb, code, flags):
        done = self.run(verb, "--json", *flags, stdin=code, status=None)
        assert done.stdout, f"status {done.returncode}\n{done.stderr}"
        return json.loads(done.stdout)

    def python(self, code, *flags):
        return self._result("python", code, flags)

    def bash(self, script, *flags):
        return self._result("bash", script, flags)

    def value(self, code):
        """The repr of the last expression of code that must succeed."""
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
        return self.boxes.ls()[self.id]

    def crash(self):
        """SIGKILL for its supervisor."""
        pid = self.listed()["pid"]
        os.kill(pid, 9)
        until(lambda: self.listed()["pid"] is None)


def install_and_import(box):
    """Installs a wheel with plain `pip install`, and imports it in the interpreter that is already running."""
    wheel, info = io.BytesIO(), "greeting-1.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("greeting.py", "word = 'hello'")
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    box.write("greeting-1-py3-none-any.whl", wheel.getvalue())
    installed = box.bash("pip install --no-index --find-links . greeting")
    assert installed["status"] == 0, installed
    assert box.value("import greeting\ngreeting.word") == "'hello'"


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def boxes(weir, backend):
    """For a test that makes sandboxes of its own."""
    with Boxes(weir, backend) as made:
        yield made


@pytest.fixture(scope="module")
def box(backend, binary, pki, tmp_path_factory):
    """One sandbox for a whole file, as a VM is slow to boot. It may GET from `box.origin`. Leave it running."""
    weir = Weir(binary, tmp_path_factory.mktemp("box"), pki)
    with Origin(pki) as origin, Boxes(weir, backend) as made:
        weir.policy(rest(origin.port, access="read-only"))
        shared = made.create(limits={"backend.output_bytes": "64KiB", "backend.file_bytes": "1MiB"})
        shared.origin = origin
        yield shared
