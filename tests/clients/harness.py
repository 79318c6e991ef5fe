"""The test harness: it runs the weir binary with a scratch project, an operator file and an audit log."""

import json
import os
import re
import subprocess
import time
import urllib.request

from origin import HOST, OTHER_HOST

# The seconds that a test waits for anything before it fails.
TIMEOUT = 120
BASE_URL = re.compile(r"_BASE_URL$|_API_BASE$|^GITHUB_API_URL$|^AWS_ENDPOINT_URL")


def wait_until(condition):
    """Polls `condition` until it returns a true value, and returns that value."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out waiting for a condition"
        time.sleep(0.005)
    return value


def rest(port, **more):
    """Returns a policy endpoint that enforces REST rules for HOST, with full access unless `rules` is given."""
    allowed = {} if "rules" in more else {"access": "full"}
    return {"host": HOST, "port": port, "protocol": "rest", "enforcement": "enforce"} | allowed | more


class Weir:
    """Runs the weir binary for one test. `started` lists the processes that the fixture must stop."""

    def __init__(self, binary, scratch, pki):
        self.binary, self.scratch = binary, scratch
        self.project = scratch / "project"
        self.project.mkdir()
        # A base URL in the tester's environment would move a built-in profile to that server.
        inherited = {name: value for name, value in os.environ.items() if not BASE_URL.search(name)}
        self.environment = inherited | {"WEIR_STATE_DIR": str(scratch / "state")}
        self.started = []
        self._pki = pki
        self._policy = []
        self.configure()

    def configure(self, more=""):
        """Writes an operator file that pins both test hosts to loopback and trusts their CA."""
        pins = "".join(f'"{host}" = "127.0.0.1"\n' for host in (HOST, OTHER_HOST))
        text = f'{more}\n[network]\nextra_ca = ["{self._pki.ca}"]\n[network.hosts]\n{pins}'
        (self.scratch / "config.toml").write_text(text)

    def policy(self, *endpoints, binaries=("/**",), **more):
        """Writes a policy with a single entry, named `test`."""
        entry = {"binaries": [{"path": str(path)} for path in binaries], "endpoints": endpoints}
        document = {"version": 1, "network_policies": {"test": entry}} | more
        (self.scratch / "policy.yaml").write_text(json.dumps(document, indent=1))
        self._policy = ["--policy", self.scratch / "policy.yaml"]

    def _command(self, name, *arguments):
        files = ["--config", self.scratch / "config.toml", "--audit-log", self.scratch / "audit.log", *self._policy]
        return [str(word) for word in (self.binary, name, *files, *arguments)]

    def _start(self, command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.started.append(subprocess.Popen(command, cwd=self.project, env=self.environment, text=True, **pipes))
        return self.started[-1]

    def start(self, *command, flags=()):
        """Starts `weir run` with its three standard streams piped, and returns the process."""
        return self._start(self._command("run", *flags, "--", *command))

    def run(self, *command, flags=(), succeeds=True):
        """Runs `weir run` to completion, and asserts that it succeeds or fails as expected."""
        process = self.start(*command, flags=flags)
        stdout, stderr = process.communicate(timeout=TIMEOUT)
        assert (process.returncode == 0) == succeeds, f"status {process.returncode}\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def proxy(self, prefix=(), flags=()):
        """Starts `weir proxy`, and returns once it listens."""
        arguments = ["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0", *flags]
        return Proxy(self._start([*prefix, *self._command("proxy", *arguments)]), self.scratch / "state/ca.pem")

    def audit(self):
        """Returns the audit records so far, without the In Progress records that only slow requests have.

        The list is complete once weir has exited.
        """
        records = map(json.loads, (self.scratch / "audit.log").read_text().splitlines())
        return [record for record in records if record.get("status") != "In Progress"]


class Proxy:
    """A running `weir proxy`, with the ports that it reported at start-up."""

    def __init__(self, process, ca):
        self.process, self.ca = process, ca
        output = ""
        while "listening on" not in output:
            line = process.stderr.readline()
            assert line, f"weir proxy did not start: {output}"
            output += line
        self.admin, self.port = (
            int(re.search(rf"{name} on 127.0.0.1:(\d+)", output)[1]) for name in ("admin", "listening")
        )

    def curl(self, *arguments, program="curl"):
        command = [
            program,
            "-sS",
            "--noproxy",
            "",
            "--proxy",
            f"127.0.0.1:{self.port}",
            "--cacert",
            self.ca,
            *arguments,
        ]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=False)

    def ask(self, path):
        """Fetches a page from the admin listener, and returns its status and text."""
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://127.0.0.1:{self.admin}{path}"
            ) as page:
                return page.status, page.read().decode()
        except urllib.error.HTTPError as error:
            return error.status, error.read().decode()

    def metric(self, series):
        return int(re.search(rf"^{re.escape(series)} (\d+)$", self.ask("/metrics")[1], re.MULTILINE)[1])

    def stop(self):
        self.process.terminate()
        assert self.process.wait(TIMEOUT) == 0
