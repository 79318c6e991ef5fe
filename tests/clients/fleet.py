"""Wrappers for `weir gateway`, for the commands that use it, and for a PostgreSQL server to back it."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import tomllib
import uuid
from pathlib import Path

import pytest
from harness import TIMEOUT

ROOT = Path(__file__).resolve().parents[2]


class Postgres:
    """A private PostgreSQL server, which a test may restart."""

    def __enter__(self):
        self.directory = tempfile.mkdtemp(prefix="weir-postgres-")
        started = subprocess.run(
            [ROOT / "scripts/postgres", "start", self.directory], check=False, stdout=subprocess.PIPE, text=True
        )
        if started.returncode == 3 and os.environ.get("WEIR_TEST_WITHOUT_POSTGRES"):
            pytest.skip("PostgreSQL is not installed")
        started.check_returncode()
        self.url = started.stdout.strip()
        return self

    def __exit__(self, *_):
        self.control("stop")
        shutil.rmtree(self.directory)

    def control(self, action):
        subprocess.run([ROOT / "scripts/postgres", action, self.directory], check=True)

    def database(self):
        """Creates an empty database, and returns its URL."""
        name = f"t{uuid.uuid4().hex}"
        sql(self.url, f"CREATE DATABASE {name}")
        return f"{self.url.rpartition('/')[0]}/{name}"


def sql(url, statement):
    return subprocess.run(["psql", "-qAtX", url, "-c", statement], check=True, stdout=subprocess.PIPE, text=True).stdout


class Gateway:
    """A running `weir gateway`. Calling this object runs a weir command as the gateway's admin."""

    def __init__(self, weir, store=None, name="gateway", flags=()):
        self.weir, self.port, self.file = weir, 0, weir.scratch / name / "admin.toml"
        self.flags = ["--state-dir", self.file.parent, *(["--store", store] if store else []), *flags]
        self.start()

    def start(self):
        """Starts the gateway and waits until it listens. A restart uses the same port."""
        command = [self.weir.binary, "gateway", "--listen", f"127.0.0.1:{self.port}", *self.flags]
        self.process, output = subprocess.Popen(command, stderr=subprocess.PIPE, text=True), ""
        self.weir.started.append(self.process)
        while not (listening := re.search(r"listening on 127.0.0.1:(\d+)", output)):
            line = self.process.stderr.readline()
            assert line, f"weir gateway did not start: {output}"
            output += line
        self.port, self.output = int(listening[1]), output

    def kill(self):
        self.process.kill()
        self.process.wait()

    def spawn(self, *words, file=None):
        environment = self.weir.environment | {"WEIR_GATEWAY": str(file or self.file)}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [str(word) for word in (self.weir.binary, *words)]
        self.weir.started.append(subprocess.Popen(command, cwd=self.weir.project, env=environment, text=True, **pipes))
        return self.weir.started[-1]

    def __call__(self, *words, file=None, succeeds=True):
        """Runs a command, and returns its standard output, or its standard error if it is expected to fail."""
        process = self.spawn(*words, file=file)
        stdout, stderr = process.communicate(timeout=TIMEOUT)
        self.weir.started.remove(process)
        assert (process.returncode == 0) == succeeds, f"status {process.returncode}\n{stdout}\n{stderr}"
        return stdout if succeeds else stderr

    def json(self, *words, file=None):
        return json.loads(self(*words, "--json", file=file))

    def sandbox(self, name):
        return next(row for row in self.json("sandbox", "ls") if row["id"] == name)

    def grpc(self, stubs):
        """Returns a grpcio client for gateway.proto, and the metadata that carries the admin's token."""
        import grpc

        access = tomllib.loads(self.file.read_text())
        options = [("grpc.ssl_target_name_override", access["server_name"]), ("grpc.enable_http_proxy", 0)]
        channel = grpc.secure_channel(access["address"], grpc.ssl_channel_credentials(access["ca"].encode()), options)
        return stubs.GatewayStub(channel), [("authorization", f"Bearer {access['token']}")]
