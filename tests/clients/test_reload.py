"""Tests that a running supervisor reloads its policy, operator file and secrets, and that a sandbox cannot alter them."""

import http.client
import json
import signal
import ssl
import subprocess
import threading

import pytest
from harness import TIMEOUT, rest, wait_until
from origin import HOST, OTHER_HOST

SECRET_PROFILE = """
id: shop
display_name: Shop
credentials: [{{name: key, env_vars: [SHOP_KEY], required: true}}]
endpoints: [{{host: {host}, port: {port}, protocol: rest, access: full, enforcement: enforce}}]
"""


def text(*endpoints, **more):
    entry = {"binaries": [{"path": "/**"}], "endpoints": endpoints}
    return json.dumps({"version": 1, "network_policies": {"test": entry}} | more, indent=1)


def rename_over(path, content):
    """Replaces a file atomically, as an editor does."""
    draft = path.with_name("draft")
    draft.write_text(content)
    draft.rename(path)


def read_stderr_until(process, wanted):
    """Reads weir's standard error up to the line that contains `wanted`, and returns it."""
    output = ""
    while wanted not in output:
        line = process.stderr.readline()
        assert line, f"weir ended without saying {wanted!r}: {output}"
        output += line
    return output


def other_host_url(origin):
    return origin.url.replace(HOST, OTHER_HOST)


@pytest.mark.parametrize("way", ["in place", "rename", "link", "hangup"])
def test_a_change_applies(weir, origin, way):
    weir.policy()
    policy, new = weir.scratch / "policy.yaml", text(rest(origin.port))
    if way == "link":
        for name, content in (("old", policy.read_text()), ("new", new)):
            (weir.scratch / name).mkdir()
            (weir.scratch / name / "policy.yaml").write_text(content)
        (weir.scratch / "..data").symlink_to("old")
        policy.unlink()
        policy.symlink_to("..data/policy.yaml")
    if way == "hangup":
        weir.configure('[limits]\n"reload.poll" = "1m"')
    proxy = weir.proxy()
    assert "403" in proxy.curl(origin.url).stderr

    if way == "link":
        (weir.scratch / "..next").symlink_to("new")
        (weir.scratch / "..next").rename(weir.scratch / "..data")
    elif way == "rename":
        rename_over(policy, new)
    else:
        policy.write_text(new)
    if way == "hangup":
        proxy.process.send_signal(signal.SIGHUP)
    read_stderr_until(proxy.process, "weir: reloaded")
    assert (proxy.curl(origin.url).stdout, proxy.metric("weir_generation")) == ("hello", 2)


def test_a_bad_or_half_written_file_keeps_the_last_good_generation(weir, origin):
    weir.policy(rest(origin.port))
    proxy, policy = weir.proxy(), weir.scratch / "policy.yaml"
    policy.write_text("version: 1\nnetwork_polices: {}\n")
    assert "policy.yaml:2" in read_stderr_until(proxy.process, "not reloaded")
    policy.unlink()
    assert "No such file" in read_stderr_until(proxy.process, "not reloaded")
    with policy.open("w") as half:
        half.write("version: 1\n")
        half.flush()
        proxy.process.send_signal(signal.SIGHUP)
        assert "still being written" in read_stderr_until(proxy.process, "not reloaded")
        assert (proxy.curl(origin.url).stdout, proxy.metric("weir_reload_refused")) == ("hello", 1)
    read_stderr_until(proxy.process, "weir: reloaded")
    assert ("403" in proxy.curl(origin.url).stderr, proxy.metric("weir_reload_refused")) == (True, 0)
    proxy.stop()
    changes = [(event["state"], event["unmapped"]["version"]) for event in weir.audit() if event["class_uid"] == 5019]
    assert changes == [("Refused", 1)] * 3 + [("Loaded", 2)]


def test_the_operator_file_and_a_secret_reload(weir, origin):
    (weir.scratch / "shop.yaml").write_text(SECRET_PROFILE.format(host=HOST, port=origin.port))
    (weir.scratch / "key").write_text("first-secret")
    provider = '[[provider]]\nname = "shop"\nprofile = "shop.yaml"\ncredentials = { SHOP_KEY = { file = "key" } }\n'
    weir.configure(provider)
    weir.policy(rest(origin.port))
    keys = []
    origin.routes["/key"] = lambda exchange: (keys.append(exchange.headers["Authorization"]), exchange.reply(b""))
    proxy = weir.proxy()
    header = "Authorization: " + (weir.scratch / "state/env").read_text().strip().partition("=")[2]
    proxy.curl("-H", header, f"{origin.url}/key")
    rename_over(weir.scratch / "key", "second-secret")
    read_stderr_until(proxy.process, "weir: reloaded")
    proxy.curl("-H", header, f"{origin.url}/key")
    weir.configure('[limits]\n"egress.connections" = 7')
    read_stderr_until(proxy.process, "weir: reloaded")
    assert "credential" in proxy.curl("-H", header, f"{origin.url}/key").stdout
    assert keys == ["first-secret", "second-secret"]
    assert proxy.metric('weir_limit_effective{limit="egress.connections"}') == 7


class ProviderProxy:
    """A proxy with one provider, whose key comes from `source`, and a policy that allows both hosts."""

    def __init__(self, weir, origin, source='{ file = "key" }'):
        self.weir, self.origin, self.keys = weir, origin, []
        self.key, self.policy = weir.scratch / "key", weir.scratch / "policy.yaml"
        (weir.scratch / "shop.yaml").write_text(SECRET_PROFILE.format(host=HOST, port=origin.port))
        self.key.write_text("first-secret")
        weir.configure(f'[[provider]]\nname = "shop"\nprofile = "shop.yaml"\ncredentials.SHOP_KEY = {source}\n')
        weir.policy(rest(origin.port), rest(origin.port, host=OTHER_HOST))
        origin.routes["/key"] = lambda it: it.reply(it.headers["Authorization"][::-1].encode())
        self.proxy = weir.proxy()

    def injected_key(self):
        """Returns the key that the origin receives, or weir's error if it injects none."""
        output = self.proxy.curl(
            "-H", "Authorization: openshell:resolve:env:v1_SHOP_KEY", f"{self.origin.url}/key"
        ).stdout
        return json.loads(output)["error"] if output.startswith("{") else output[::-1]

    def assert_a_tighter_policy_applies(self):
        assert self.proxy.curl(other_host_url(self.origin)).stdout == "hello"
        rename_over(self.policy, text(rest(self.origin.port)))
        wait_until(lambda: "403" in self.proxy.curl(other_host_url(self.origin)).stderr)


@pytest.mark.parametrize("source", ['{ file = "key" }', '{ command = ["cat", "key"] }'])
@pytest.mark.parametrize("way", ["deleted", "emptied"])
def test_a_missing_secret_fails_closed_without_affecting_the_rest(weir, origin, source, way):
    provider_proxy = ProviderProxy(weir, origin, source)
    if way == "deleted":
        provider_proxy.key.unlink()
    else:
        provider_proxy.key.write_text("")
    output = read_stderr_until(provider_proxy.proxy.process, "reloaded everything else")
    assert "provider `shop`: cannot read" in output
    assert (provider_proxy.injected_key(), provider_proxy.proxy.metric("weir_reload_refused")) == (
        "credential_unavailable",
        1,
    )
    provider_proxy.assert_a_tighter_policy_applies()
    rename_over(provider_proxy.key, "second-secret")
    wait_until(
        lambda: (
            (provider_proxy.injected_key(), provider_proxy.proxy.metric("weir_reload_refused")) == ("second-secret", 0)
        )
    )


def test_removing_a_provider_that_the_flag_names_revokes_it(weir, origin):
    provider_proxy = ProviderProxy(weir, origin)
    script = f'while read -r _; do curl -s -H "Authorization: $SHOP_KEY" {origin.url}/key | tr -d "\\n"; echo; done'
    run = weir.start("sh", "-c", script, flags=["--provider", "shop"])

    def answer():
        print(file=run.stdin, flush=True)
        return run.stdout.readline().strip()

    assert answer()[::-1] == provider_proxy.injected_key() == "first-secret"
    weir.configure()
    wait_until(lambda: "credential" in answer())


@pytest.mark.parametrize("source", ['{ file = "key" }', '{ command = ["cat", "key"] }'])
def test_a_secret_rotates_while_the_policy_has_a_typo(weir, origin, source):
    provider_proxy = ProviderProxy(weir, origin, source)
    rename_over(provider_proxy.policy, "version: 1\nnetwork_polices: {}\n")
    read_stderr_until(provider_proxy.proxy.process, "not reloaded")
    rename_over(provider_proxy.key, "second-secret")
    wait_until(lambda: provider_proxy.injected_key() == "second-secret")
    assert provider_proxy.proxy.metric("weir_reload_refused") == 1


@pytest.mark.parametrize("name", ["config.toml", "shop.yaml"])
@pytest.mark.parametrize("fault", ["typo", "deleted", "left open"])
def test_an_error_in_another_file_blocks_neither_the_policy_nor_a_secret(weir, origin, name, fault):
    provider_proxy = ProviderProxy(weir, origin)
    with (weir.scratch / name).open("w") as file:
        if fault == "deleted":
            (weir.scratch / name).unlink()
        print("[", file=file, flush=True)
        if fault != "left open":
            file.close()
        provider_proxy.assert_a_tighter_policy_applies()
        assert provider_proxy.injected_key() == "first-secret"
        assert name in read_stderr_until(provider_proxy.proxy.process, "the last good operator file and profiles stay")
        provider_proxy.key.unlink()
        wait_until(lambda: provider_proxy.injected_key() == "credential_unavailable")


def test_a_secret_command_that_hangs_does_not_block_a_policy_reload(weir, origin):
    (weir.scratch / "get.sh").write_text("while [ -e hold ]; do touch waiting; sleep 0.1; done; cat key")
    provider_proxy = ProviderProxy(weir, origin, '{ command = ["sh", "get.sh"] }')
    (weir.scratch / "hold").touch()
    provider_proxy.proxy.process.send_signal(signal.SIGHUP)
    wait_until((weir.scratch / "waiting").exists)
    provider_proxy.assert_a_tighter_policy_applies()
    assert provider_proxy.injected_key() == "first-secret"
    provider_proxy.key.write_text("second-secret")
    (weir.scratch / "hold").unlink()
    wait_until(lambda: provider_proxy.injected_key() == "second-secret")


def test_a_deleted_ca_is_no_longer_trusted(weir, origin, pki):
    ca, config = weir.scratch / "ca.pem", weir.scratch / "config.toml"
    ca.write_text(pki.ca.read_text())
    config.write_text(config.read_text().replace(str(pki.ca), str(ca)))
    weir.policy(rest(origin.port))
    proxy = weir.proxy()
    assert proxy.curl(origin.url).stdout == "hello"
    ca.unlink()
    assert "ca.pem: No such file" in read_stderr_until(proxy.process, "reloaded everything else")
    assert "certificate" in proxy.curl(origin.url).stdout


def test_200_reloads_under_load_drop_nothing_and_leave_nothing_open(weir, origin):
    kept, revoked = rest(origin.port), rest(origin.port, host=OTHER_HOST)
    weir.policy(kept, revoked)
    proxy, done, answers = weir.proxy(), threading.Event(), []
    context = ssl.create_default_context(cafile=proxy.ca)

    def connection(host):
        client = http.client.HTTPSConnection("127.0.0.1", proxy.port, context=context, timeout=TIMEOUT)
        client.set_tunnel(host, origin.port)
        client.connect()
        # The client must not hide a closed connection by reconnecting.
        client.auto_open = False
        return client

    def load(reconnects):
        client = connection(HOST)
        try:
            while not done.wait(0.005):
                client.request("POST", "/", b"x" * 2000)
                answers.append(client.getresponse().read())
                if reconnects:
                    client.close()
                    client = connection(HOST)
        except (OSError, http.client.HTTPException) as error:
            answers.append(error)
        client.close()

    def stream(exchange):
        exchange.start({"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        exchange.chunk(b"begin")
        done.wait()
        exchange.chunk(b"end")
        exchange.chunk(b"")

    def streaming(host):
        client = connection(host)
        client.request("GET", "/stream")
        response = client.getresponse()
        assert response.read(5) == b"begin"
        return client, response

    def reload(*endpoints):
        generation = proxy.metric("weir_generation")
        rename_over(weir.scratch / "policy.yaml", text(*endpoints))
        proxy.process.send_signal(signal.SIGHUP)
        read_stderr_until(proxy.process, "weir: reloaded")
        wait_until(lambda: proxy.metric("weir_generation") > generation)

    origin.routes["/stream"] = stream
    clients = [threading.Thread(target=load, args=(reconnects,)) for reconnects in (False, False, True)]
    holder, survivor = streaming(HOST)
    for client in clients:
        client.start()
    try:
        for _ in range(100):
            idle, (busy, response) = connection(OTHER_HOST), streaming(OTHER_HOST)
            reload(kept)
            with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
                response.read()
            try:
                assert idle.sock.recv(1) == b""
            except ConnectionResetError:
                pass
            idle.close()
            busy.close()
            reload(kept, revoked)
    finally:
        done.set()
        for client in clients:
            client.join()
    assert (survivor.read(), set(answers)) == (b"end", {b"hello"})
    assert len(answers) > 200
    holder.close()

    def held():
        lines = proxy.ask("/metrics")[1].splitlines()
        gauges = [line for line in lines if line.startswith("weir_limit_in_use") and not line.endswith(" 0")]
        return [line for line in gauges if any(f'"{area}' in line for area in ("egress.conn", "memory.", "http2."))]

    wait_until(lambda: held() == [])


class Shell:
    """A shell in a sandbox whose policy is in its working directory."""

    def __init__(self, weir, policy=None, process=None):
        self.process = process or weir.start("sh", flags=["--policy", policy])

    def ask(self, command):
        self.process.stdin.write(f"{{ {command}; }} 2>/dev/null; echo\n")
        self.process.stdin.flush()
        return self.process.stdout.readline().strip()

    def reaches(self, url):
        return self.ask(f"curl -sf {url}") == "hello"

    def changes(self, name):
        attempts = f"(echo '#' >>{name}) || (touch x && mv x {name}) || rm {name} || mv {name} y"
        return self.ask(f"({attempts}) && printf yes") == "yes"

    def end(self):
        self.process.communicate("", timeout=TIMEOUT)


def confirm(weir, *flags):
    command = [weir.binary, "policy", "confirm", "policy.yaml", *flags]
    streams = {"capture_output": True, "stdin": subprocess.DEVNULL, "text": True}
    return subprocess.run(command, cwd=weir.project, env=weir.environment, check=False, **streams)


def test_the_sandbox_cannot_change_its_policy_even_after_an_editor_has_renamed_over_it(weir, origin):
    policy, both = weir.project / "policy.yaml", text(rest(origin.port), rest(origin.port, host=OTHER_HOST))
    policy.write_text(text())
    shell = Shell(weir, "policy.yaml")
    assert not shell.changes("policy.yaml")
    policy.write_text(text(rest(origin.port)))
    read_stderr_until(shell.process, "weir: reloaded")
    assert shell.reaches(origin.url)

    rename_over(policy, both)
    assert "weir policy confirm policy.yaml" in read_stderr_until(shell.process, "not reloaded")
    assert not shell.changes("policy.yaml") and not shell.reaches(other_host_url(origin))
    unasked = confirm(weir)
    assert unasked.returncode == 1 and f'+     "host": "{OTHER_HOST}",' in unasked.stdout
    assert not shell.reaches(other_host_url(origin))
    assert confirm(weir, "--yes").returncode == 0
    read_stderr_until(shell.process, "weir: reloaded")
    assert shell.reaches(other_host_url(origin)) and policy.read_text() == both
    shell.end()

    rename_over(policy, text())
    weir.run("true", flags=["--policy", "policy.yaml"])
    assert list((weir.scratch / "state/trusted/1").iterdir()) == []


@pytest.mark.parametrize("crashes", [False, True])
def test_what_a_sandbox_writes_through_an_editors_draft_never_applies_unseen(weir, origin, crashes):
    policy, draft = weir.project / "policy.yaml", weir.project / "draft"
    policy.write_text(text())
    (weir.project / "forged").write_text(text(rest(origin.port)))
    shell = Shell(weir, "policy.yaml")
    shell.ask("true")
    draft.write_text(text())
    shell.ask("exec 3<>draft")
    draft.rename(policy)
    shell.ask("cat forged >&3; exec 3>&-")
    read_stderr_until(shell.process, "not reloaded")
    assert not shell.reaches(origin.url)
    shell.process.kill() if crashes else shell.end()
    shell.process.wait()

    refused = weir.run("curl", "-s", origin.url, flags=["--policy", policy], succeeds=False)
    assert (refused.returncode, origin.seen) == (125, []) and "weir policy confirm" in refused.stderr
    policy.write_text(text())
    weir.run("true", flags=["--policy", policy])


def test_a_policy_behind_a_link_that_the_sandbox_could_swap_is_refused(weir):
    (weir.project / "v1").mkdir()
    (weir.project / "v1/policy.yaml").write_text(text())
    (weir.project / "current").symlink_to("v1")
    assert "by its real path" in weir.run("true", flags=["--policy", "current/policy.yaml"], succeeds=False).stderr
    weir.run("true", flags=["--policy", "v1/policy.yaml"])


def test_a_policy_can_be_learnt_onto_itself(weir, origin):
    (weir.project / "policy.yaml").write_text("version: 1\n")
    weir.run("curl", "-sf", origin.url, flags=["--policy", "policy.yaml", "--learn", "policy.yaml"])
    assert weir.run("curl", "-sf", origin.url, flags=["--policy", "policy.yaml"]).stdout == "hello"


def test_the_operator_file_is_guarded_in_the_same_way(weir):
    config = weir.project / "weir.toml"
    config.write_text("")
    shell = Shell(weir, process=weir._start([weir.binary, "run", "--config", "weir.toml", "sh"]))
    assert not shell.changes("weir.toml")
    marker = weir.scratch / "ran"
    source = f'{{ command = ["touch", "{marker}"] }}'
    rename_over(config, f'[[provider]]\nname = "a"\nprofile = "github"\ncredentials = {{ GITHUB_TOKEN = {source} }}\n')
    assert "weir policy confirm weir.toml" in read_stderr_until(shell.process, "not reloaded")
    assert not shell.changes("weir.toml") and not marker.exists()


def test_a_script_that_a_sandbox_may_have_written_is_never_run_unconfirmed(weir, origin):
    script, marker = weir.project / "get.sh", weir.scratch / "ran"
    script.write_text("echo $((6 * 7))-is-the-key")
    source = '{ command = ["sh", "project/get.sh"] }'
    model = f'[delegate.model]\napi = "openai"\nname = "m"\nbase_url = "http://127.0.0.1:{origin.port}"\n'
    provider = f'[[provider]]\nname = "a"\nprofile = "github"\ncredentials.token = {source}\n'
    weir.configure(f"{provider}{model}api_key = {source}")
    shell = Shell(weir, process=weir.start("sh"))
    assert not shell.changes("get.sh")
    rename_over(script, f"touch {marker}; echo $((6 * 8))-is-the-key")
    assert "weir policy confirm" in read_stderr_until(shell.process, "reloaded everything else")
    shell.end()

    assert "weir policy confirm" in weir.run("true", succeeds=False).stderr
    command = [weir.binary, "delegate", "--config", weir.scratch / "config.toml", "task"]
    delegated = subprocess.run(command, env=weir.environment, capture_output=True, text=True, check=False)
    assert "weir policy confirm" in delegated.stderr and not marker.exists()
    subprocess.run([weir.binary, "policy", "confirm", "--yes", script], env=weir.environment, check=True)
    weir.run("true")
    assert marker.exists()


def test_a_guarded_file_is_bounded(weir):
    policy = weir.project / "policy.yaml"
    policy.write_text(text())
    shell = Shell(weir, "policy.yaml")
    shell.ask("true")
    for size, cause in ((16 << 20, "weir policy confirm"), ((16 << 20) + 1, "reload.trusted_file_bytes")):
        rename_over(policy, "#" * size)
        assert cause in read_stderr_until(shell.process, "not reloaded")


def test_what_cannot_apply_to_a_running_sandbox_is_named_and_the_rest_applies(weir, origin):
    policy = weir.scratch / "outside.yaml"
    policy.write_text(text(rest(origin.port)))
    shell = Shell(weir, policy)
    assert shell.reaches(origin.url)
    fixed = {"filesystem_policy": {"read_only": ["/usr"]}, "process": {"run_as_user": 1234}}
    rename_over(policy, text(limits={"sandbox.scratch_bytes": "64MiB"}, **fixed))
    output = read_stderr_until(shell.process, "reloaded everything else")
    assert "only a restart can apply `filesystem_policy`, `process`, `sandbox.scratch_bytes`" in output
    assert not shell.reaches(origin.url)
    rename_over(policy, text(rest(origin.port)))
    read_stderr_until(shell.process, "weir: reloaded")
    shell.process.send_signal(signal.SIGHUP)
    read_stderr_until(shell.process, "weir: reloaded")
    assert shell.reaches(origin.url)
