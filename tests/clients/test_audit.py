"""Tests that the audit log is valid OCSF, and that a sandbox can neither erase nor edit it."""

import json
import os
import signal
import socket
import subprocess
import threading

import ocsf
import pytest
from fleet import Gateway
from harness import TIMEOUT, rest, wait_until
from origin import HOST, OTHER_HOST

SMALL_FILES = '[limits]\n"audit.file_bytes" = "64KiB"'
METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "PROPFIND"]


def logs(weir, *flags, path=None):
    """Returns the lines that `weir logs` prints, and asserts that it prints no warning."""
    command = [weir.binary, "logs", path or weir.scratch / "audit.log", *flags]
    done = subprocess.run(command, env=weir.environment, capture_output=True, text=True, timeout=TIMEOUT, check=True)
    assert done.stderr == ""
    return done.stdout.splitlines()


def events(weir, path=None):
    return [json.loads(line) for line in logs(weir, "--json", path=path)]


def requests(weir, method, path=None):
    return [event for event in events(weir, path) if event.get("http_request", {}).get("http_method") == method]


def reads_and_one_delete(port):
    allowed = [("GET", "/read/**"), ("DELETE", "/wanted")]
    return rest(port, rules=[{"allow": {"method": method, "path": path}} for method, path in allowed])


def test_every_class_of_event_is_valid_ocsf(weir, origin):
    with socket.create_server(("127.0.0.1", 0)) as finder:
        closed = finder.getsockname()[1]
    audited = rest(origin.port, host=OTHER_HOST, access="read-only", enforcement="audit")
    scan = {"middleware": "weir/secrets", "endpoints": {"include": [HOST]}}
    unread = [{"host": OTHER_HOST, "port": closed, "tls": "skip"}]
    with socket.create_server(("127.0.0.1", 0)) as raw:
        unread.append({"host": OTHER_HOST, "port": raw.getsockname()[1]})
        weir.policy(rest(origin.port), audited, *unread, network_middlewares={"scan": scan})
        weir.configure(SMALL_FILES)
        proxy = weir.proxy()
        with socket.create_connection(("127.0.0.1", proxy.port), TIMEOUT) as client:
            client.sendall(f"CONNECT {OTHER_HOST}:{raw.getsockname()[1]} HTTP/1.1\r\n\r\n".encode())
            client.recv(4096)
            client.sendall(b"\0not HTTP")
            with raw.accept()[0] as far_end:
                assert far_end.recv(4096) == b"\0not HTTP"
    seen = {}

    def collect():
        seen.update({json.dumps(event): event for event in events(weir)})
        return list(seen.values())

    def slowly(exchange):
        wait_until(lambda: "In Progress" in (weir.scratch / "audit.log").read_text())
        exchange.reply(b"")

    origin.routes["/slow"] = slowly
    proxy.curl("-X", "DELETE", f"{origin.url}/slow")
    for method in METHODS:
        proxy.curl("-X", method, origin.url)
    proxy.curl("--head", origin.url)
    proxy.curl("-d", "ghp_" + "a1B2" * 9, origin.url)
    proxy.curl("-d", "x", f"https://{OTHER_HOST}:{origin.port}")
    proxy.curl("-H", "Host: elsewhere.test", origin.url)
    proxy.curl("--http1.1", "-H", "X: " + "x" * 17_000, origin.url)
    proxy.curl(f"https://{OTHER_HOST}:{closed}", "https://denied.test", "--globoff", f"https://[::1]:{closed}")
    for count, text in enumerate([(weir.scratch / "policy.yaml").read_text() + "\n", "version: ["], 1):
        (weir.scratch / "policy.yaml").write_text(text)
        proxy.process.send_signal(signal.SIGHUP)
        wait_until(lambda count=count: sum(event["class_uid"] == 5019 for event in collect()) >= count)
    proxy.curl("http://denied.test/[1-250]")
    proxy.curl("http://denied.test/same?[1-40]")
    proxy.stop()

    everything = collect()
    ocsf.validate(everything)
    types = {99, 200401, 400101, 400103, 400104, 400106, 400299, 501901, *range(400202, 400210)}
    assert {event["type_uid"] for event in everything} == types
    kinds = {(event.get("status"), event.get("disposition"), event["severity"]) for event in everything}
    assert {("In Progress", "Allowed", "Informational"), ("Success", "Detected", "Medium")} < kinds
    assert ("Failure", "Blocked", "High") in kinds and any("start_time" in event for event in everything)
    assert len({event["device"]["container"]["uid"] for event in everything}) == 1
    [unlisted] = {event["activity_name"] for event in everything if event["type_uid"] == 400299}
    assert unlisted == "PROPFIND" and any(f"-> PROPFIND {origin.url}/ " in line for line in logs(weir))


def test_a_flood_of_denials_and_reads_does_not_erase_a_delete(weir, origin):
    weir.policy(reads_and_one_delete(origin.port))
    weir.configure(SMALL_FILES)
    origin.routes["*"] = lambda exchange: exchange.start({}, 204)
    flood = f"curl -s '{origin.url}/read/[1-300]' 'http://denied.test/same?[1-200]'"
    weir.run("sh", "-c", f"curl -s -X DELETE {origin.url}/wanted; {flood} >/dev/null")
    everything = events(weir)
    assert [event["http_request"]["url"]["path"] for event in requests(weir, "DELETE")][-1:] == ["/wanted"]
    assert sum(event["unmapped"]["dropped"] for event in everything if event["class_uid"] == 0) > 100
    assert sum(event["count"] for event in everything if "count" in event) > 150


def test_a_quiet_run_follows_a_log_that_another_rotates_or_someone_deletes(weir, origin):
    weir.policy(reads_and_one_delete(origin.port))
    weir.configure(SMALL_FILES)
    quiet = weir.proxy()
    origin.routes["*"] = lambda exchange: exchange.start({}, 204)
    weir.run("curl", "-s", f"{origin.url}/read/[1-300]")
    assert any(event["class_uid"] == 0 for event in events(weir)), "the quiet one's file has been deleted"
    quiet.curl(f"{origin.url}/read/after-rotation")
    wait_until(lambda: "after-rotation" in (weir.scratch / "audit.log").read_text())
    (weir.scratch / "audit.log").unlink()
    quiet.curl(f"{origin.url}/read/after-deletion")
    quiet.stop()
    assert "after-deletion" in (weir.scratch / "audit.log").read_text()


def test_a_write_request_is_logged_even_if_weir_is_killed_before_the_response(weir, origin):
    released = threading.Event()
    origin.routes["/wanted"] = lambda _: released.wait(TIMEOUT)
    weir.policy(reads_and_one_delete(origin.port))
    process = weir.start("curl", "-s", "-X", "DELETE", f"{origin.url}/wanted")
    wait_until(lambda: origin.seen and requests(weir, "DELETE"))
    process.kill()
    process.wait()
    released.set()
    [line] = [line for line in logs(weir) if "DELETE" in line]
    assert f"-> DELETE {origin.url}/wanted " in line and "status:in_progress" in line


def test_a_full_disk_leaves_no_partial_line_and_loses_no_change(weir, origin):
    weir.policy(reads_and_one_delete(origin.port))
    disk = weir.scratch / "disk"
    disk.mkdir()
    (weir.scratch / "audit.log").symlink_to(disk / "log")
    small = f'mount -t tmpfs -o size=64k disk {disk} && head -c 49152 /dev/zero >{disk}/ballast && exec "$@"'
    proxy = weir.proxy(prefix=["unshare", "--map-root-user", "--mount", "sh", "-c", small, "sh"])
    inside = ["nsenter", f"--target={proxy.process.pid}", "--user", "--mount", "--preserve-credentials"]
    proxy.curl(f"{origin.url}/read/[1-50]")
    proxy.curl("-X", "DELETE", f"{origin.url}/wanted")
    wait_until(lambda: proxy.metric("weir_audit_dropped_total") > 0)
    subprocess.run([*inside, "rm", disk / "ballast"], check=True)

    def accounted():
        text = subprocess.check_output([*inside, "cat", disk / "log"], text=True)
        whole = [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]
        finished = [event for event in whole if event.get("status") != "In Progress"]
        counted = sum(event["unmapped"]["dropped"] if event["class_uid"] == 0 else 1 for event in finished)
        # There were two connections and 51 requests.
        return counted == 53 and any(event["activity_name"] == "Delete" for event in finished)

    wait_until(accounted)


def test_a_limit_on_file_size_makes_the_log_rotate(weir, origin):
    weir.policy(reads_and_one_delete(origin.port))
    proxy = weir.proxy(prefix=["prlimit", "--fsize=32768"])
    proxy.curl(f"{origin.url}/read/[1-50]")
    proxy.stop()
    assert len(requests(weir, "GET")) == 50 and (weir.scratch / "audit.log.1").exists()


def test_a_sandbox_can_change_no_file_of_a_log_in_its_project(weir, origin):
    weir.policy(reads_and_one_delete(origin.port))
    weir.configure(SMALL_FILES)
    origin.routes["*"] = lambda exchange: exchange.start({}, 204)
    script = f"""
        curl -s -X DELETE {origin.url}/wanted && curl -s '{origin.url}/read/[1-300]' || exit 1
        for name in log log.1 log.changes log.d/log.1 log.d/log.changes; do (echo forged >$name); done
        mv log moved; mv log.d moved.d; rm -rf log log.d; chmod 0 log log.d; exit 0
    """
    files = ["--config", weir.scratch / "config.toml", "--policy", weir.scratch / "policy.yaml", "--audit-log", "log"]
    command = [weir.binary, "run", *files, "--", "sh", "-c", script]
    subprocess.run(command, cwd=weir.project, env=weir.environment, capture_output=True, timeout=TIMEOUT, check=True)
    read = subprocess.run([weir.binary, "logs", "log"], cwd=weir.project, capture_output=True, text=True, check=True)
    assert "/wanted " in read.stdout and "/read/300 " in read.stdout and "/read/1 " not in read.stdout
    assert read.stderr.endswith("log.1 is left out, as a sandbox could have written it; name it to read it\n")
    assert read.stderr.count("\n") == 1


@pytest.mark.parametrize("endless", [False, True])
def test_a_pipe_or_an_endless_file_in_a_gateways_place_is_refused(weir, endless):
    def refusal(path, *words, gateway=None):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to("/dev/zero") if endless else os.mkfifo(path)
        environment = weir.environment | ({"WEIR_GATEWAY": str(gateway)} if gateway else {})
        command = [weir.binary, *words]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT, check=False)
        assert done.returncode != 0 and str(path) in done.stderr, done.stderr

    refusal(weir.scratch / "token.toml", "token", "ls", gateway=weir.scratch / "token.toml")
    refusal(weir.scratch / "a/store.db", "gateway", "--listen", "127.0.0.1:0", "--state-dir", weir.scratch / "a")
    refusal(weir.scratch / "state/host", "reap")
    member = ["proxy", "--name", "pod", "--listen", "127.0.0.1:0", "--state-dir", weir.scratch / "b"]
    refusal(weir.scratch / "b/gateway/pod@.json", *member, gateway=Gateway(weir).file)
