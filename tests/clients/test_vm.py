"""Tests what is specific to the VM backend, on real QEMU. test_sandboxes.py and test_crashes.py cover the rest."""

import io
import json
import os
import random
import shutil
import socket
import stat
import subprocess
import tarfile
import threading
import time

import pytest
from harness import TIMEOUT, rest, wait_until
from origin import HOST
from sandboxes import Sandboxes, children, is_alive, link_default_image

VM = ["--backend", "vm"]


@pytest.fixture
def weir(weir):
    link_default_image(weir)
    return weir


def image(weir, *arguments, status=0, **more):
    command = [weir.binary, "image", *arguments]
    done = subprocess.run(command, check=False, env=weir.environment, capture_output=True, timeout=TIMEOUT, **more)
    assert done.returncode == status, done.stderr
    return (done.stdout + done.stderr).decode()


def test_run_brings_changes_back_and_spares_newer_edits_and_what_is_outside(weir):
    project, outside, content = weir.project, weir.scratch / "outside", random.randbytes(3 << 20)
    subprocess.run(["git", "init", "-q", project], check=True)
    outside.mkdir()
    for name in ("edited", "removed", "script", "contested", "gone/deep/file", "swapped/file"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("old")
    (project / "large").write_bytes(content)
    (project / "out").symlink_to(outside)
    (outside / "secret").write_text("the host's")
    script = f"""
        uname -r; ls /sys/class/net; id -u; echo $GREETING $SECRET; cat out/secret; echo ready; read answer
        echo $answer >edited; rm -r removed gone; chmod 4755 script; mkdir -p new/er; cp large new/er/copy
        ln -s edited link; echo guest | tee contested swapped/file >/dev/null; echo hook >.git/hooks/pre-commit
        git config core.fsmonitor planted; git remote add origin https://{HOST}/repo
        mkdir {outside}; echo guest >out/planted; exit 7"""
    weir.environment["SECRET"] = "unasked"
    process = weir.start("sh", "-c", script, flags=[*VM, "--env", "GREETING=hi"])
    kernel, *seen = [process.stdout.readline().strip() for _ in range(5)]
    assert seen == ["lo", str(os.geteuid() or 1000), "hi", "ready"] and kernel != os.uname().release
    (project / "contested").write_text("host")
    shutil.rmtree(project / "swapped")
    (project / "swapped").symlink_to(outside)
    output = process.communicate("new\n", TIMEOUT)[1]

    assert process.returncode == 7, output
    assert [(project / name).read_text() for name in ("link", "contested")] == ["new\n", "host"]
    assert not any((project / name).exists() for name in ("removed", "gone", ".git/hooks/pre-commit"))
    config = (project / ".git/config").read_text()
    assert f"https://{HOST}/repo" in config and "planted" not in config and "fsmonitor" in output
    assert stat.S_IMODE((project / "script").stat().st_mode) == 0o755
    assert (project / "new/er/copy").read_bytes() == content
    assert os.listdir(outside) == ["secret"]
    assert output.count("it changed on the host meanwhile") == 2
    assert [file.read_text() for file in (weir.scratch / "state/conflicts").rglob("contested")] == ["guest\n"]


def test_run_captures_every_client_and_a_stalled_stream_blocks_no_other(weir, origin):
    stalled = threading.Event()

    def endless(exchange):
        exchange.start({"Content-Length": 1 << 40})
        exchange.connection.settimeout(2)
        try:
            while True:
                exchange.wfile.write(bytes(1 << 16))
        except TimeoutError:
            stalled.set()

    origin.routes["/endless"] = endless
    origin.routes["/after"] = lambda exchange: exchange.reply(str(stalled.wait(TIMEOUT)).encode())
    weir.policy(rest(origin.port, access="read-only"), binaries=["/bin/curl"])
    script = f"""
        curl -s {origin.url}/endless | sleep 1000 &
        curl -sS -w '\\n' {origin.url}/after
        curl -sS -w '\\n' --proxy $WEIR_PROXY {origin.url}/proxied
        curl -sS -w '%{{http_code}}\\n' -o /dev/null -d x {origin.url}/posted
        cp /bin/curl /tmp/other; /tmp/other -sS -w '%{{http_code}}\\n' -o /dev/null {origin.url}/other"""
    done = weir.run("sh", "-c", script, flags=VM)
    assert done.stdout.split() == ["True", "hello", "403", "403"], done.stderr
    assert {path for _, path in origin.seen} == {"/endless", "/after", "/proxied"}
    assert f"denied {HOST}:{origin.port} from /tmp/other" in done.stderr
    assert "/usr/bin/curl" in str(weir.audit())


def test_ports_are_forwarded_both_ways_and_a_profiles_credential_is_injected(weir, origin):
    profile = {
        "id": "own",
        "display_name": "Own",
        "credentials": [
            {"name": "token", "env_vars": ["TOKEN"], "auth_style": "bearer", "header_name": "authorization"}
        ],
        "endpoints": [rest(origin.port)],
        "binaries": ["/.weir/command"],
    }
    (weir.scratch / "own.yaml").write_text(json.dumps(profile))
    weir.environment["TOKEN"] = "the-real-secret"
    code = f"""
import os, socket, urllib.request
print(os.environ["TOKEN"])
request = urllib.request.Request("{origin.url}/plain", headers={{"Authorization": "Bearer " + os.environ["TOKEN"]}})
urllib.request.urlopen(request).read()
with socket.create_server(("127.0.0.1", 8000)) as server, socket.create_connection(("localhost", PORT)) as out:
    out.sendall(b"outward")
    server.accept()[0].sendall(b"inward")"""
    lent = []
    origin.routes["/plain"] = lambda exchange: (lent.append(exchange.headers["Authorization"]), exchange.reply(b""))
    with socket.create_server(("127.0.0.1", 0)) as service:
        service.settimeout(TIMEOUT)
        port = str(service.getsockname()[1])
        flags = [*VM, "--provider", weir.scratch / "own.yaml", "--publish", "0:8000", "--allow-host-port", port]
        process = weir.start("python3", "-c", code.replace("PORT", port), flags=flags)
        output = process.stderr.readline()
        assert "port 8000 is at" in output, output + process.stderr.read()
        assert service.accept()[0].recv(99) == b"outward"
        with socket.create_connection(("127.0.0.1", int(output.rpartition(":")[2])), TIMEOUT) as client:
            assert client.recv(99) == b"inward"
    placeholder, output = process.communicate(timeout=TIMEOUT)
    assert process.returncode == 0, output
    assert placeholder.strip() and "secret" not in placeholder and lent == ["Bearer the-real-secret"]


def test_qemu_is_confined_and_dies_with_weir(weir):
    process = weir.start("true", flags=VM)

    def is_qemu(pid):
        try:
            return os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("qemu")
        except (FileNotFoundError, ProcessLookupError):
            return False  # A short-lived child, such as mke2fs, has exited since it was listed.

    (qemu,) = wait_until(lambda: list(filter(is_qemu, children(process.pid))))
    for kind in ("net", "pid", "user"):
        assert os.readlink(f"/proc/{qemu}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
    process.kill()
    wait_until(lambda: not is_alive(qemu))
    # The command never began, so there is nothing to recover, and the next run deletes the disk.
    assert "recover" not in weir.run("true").stderr
    assert os.listdir(weir.scratch / "state/vm-runs") == []


def test_a_resume_sets_the_clock_and_a_snapshot_is_good_only_once(weir, origin):
    weir.policy(rest(origin.port))
    with Sandboxes(weir, "vm") as sandboxes:
        sandbox = sandboxes.create()
        # A program keeps the address and the roots that it has read.
        sandbox.value(f"import socket, ssl, time\naddress = socket.gethostbyname('{HOST}')")
        sandbox.value("context = ssl.create_default_context()")
        (qemu,) = children(sandbox.listed()["pid"])
        sandbox.run("suspend")
        assert not is_alive(qemu) and stat.S_IMODE((sandbox.directory / "snapshot").stat().st_mode) == 0o600
        shutil.copy(sandbox.directory / "snapshot", weir.scratch / "copy")
        time.sleep(3)
        before = time.time()
        sandbox.run("resume")
        assert before < float(sandbox.value("time.time()")) < time.time() + 1
        connect = f"socket.create_connection((address, {origin.port}))"
        assert sandbox.value(f"context.wrap_socket({connect}, server_hostname='{HOST}').version()") == "'TLSv1.3'"

        sandbox.write("newer", "than the snapshot")
        sandbox.crash()
        shutil.move(weir.scratch / "copy", sandbox.directory / "snapshot")
        output = sandbox.run("resume").stderr
        assert "disk has been used since" in output and "started cold" in output
        assert sandbox.read("newer") == b"than the snapshot"


def test_an_imported_tarball_boots(weir):
    """The imported root file system has only the host's shell and its libraries."""
    libraries = subprocess.run(["ldd", "/bin/sh"], capture_output=True, text=True, check=True).stdout.split()
    tarball = io.BytesIO()
    with tarfile.open(fileobj=tarball, mode="w", dereference=True) as archive:
        for path in ["/bin/sh", *(word for word in libraries if word.startswith("/"))]:
            archive.add(path)
    assert "is ready" in image(weir, "import", "tiny", "-", input=tarball.getvalue())
    assert [line.split()[0] for line in image(weir, "ls").splitlines()] == ["NAME", "default", "tiny"]
    script = "[ -e /usr/bin/python3 ] || echo tiny >from"
    weir.run("sh", "-c", script, flags=[*VM, "--image", "tiny"])
    assert (weir.project / "from").read_text() == "tiny\n"
    image(weir, "rm", "tiny")
    assert "no image named tiny" in weir.run("true", flags=[*VM, "--image", "tiny"], succeeds=False).stderr


def test_what_is_not_a_root_or_not_a_name_makes_no_image(weir):
    with tarfile.open(weir.scratch / "saved.tar.gz", "w:gz") as archive:
        archive.add(weir.scratch / "config.toml", "manifest.json")
    assert "docker export" in image(weir, "import", "saved", weir.scratch / "saved.tar.gz", status=1)
    assert "unpacking the tarball failed" in image(weir, "import", "junk", "-", input=b"junk" * 999, status=1)
    assert "not an image's name" in image(weir, "import", "../up", "-", input=b"", status=1)
    assert os.listdir(weir.scratch / "state/images") == ["default"]
