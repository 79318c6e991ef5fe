"""Tests the hints in denials by following each as written. The result must load, and must then allow the request."""

import re
import shlex

import pytest
import yaml
from harness import rest
from origin import HOST, Origin


def hint(finished):
    return re.search(r"to allow it: (.*)", finished.stderr)[1]


def quoted(text):
    """Returns the YAML fragment that a hint quotes."""
    return yaml.safe_load(re.search(r"`(.+?)`", text)[1])


def flag(text):
    """Returns the `--allow` flag that a hint suggests, with its argument."""
    return shlex.split(text[text.index("--allow") :])


def curl(origin, path="/", method="GET"):
    return ["curl", "-sfg", "--path-as-is", "-X", method, origin.url + path]


@pytest.mark.parametrize("method", ["POST", "DELETE"])
def test_a_method_that_a_preset_lacks(weir, origin, method):
    weir.policy(endpoint := rest(origin.port, access="read-only"))
    given = hint(weir.run(*curl(origin, method=method), succeeds=False))
    weir.run(*curl(origin, method=method), flags=flag(given))
    weir.policy(endpoint | quoted(given))
    weir.run(*curl(origin, method=method))


def test_a_fetch_by_git_is_allowed_without_allowing_a_push(weir, origin):
    fetch, push = (curl(origin, f"/team/repo.git/git-{service}-pack", "POST") for service in ("upload", "receive"))
    weir.policy(rest(origin.port, access="read-only"))
    weir.policy(rest(origin.port, **quoted(hint(weir.run(*fetch, succeeds=False)))))
    weir.run(*fetch)
    weir.run(*curl(origin, "/team/repo.git/info/refs"))
    weir.run(*push, succeeds=False)


@pytest.mark.parametrize("path", ["/plain", "/a,b*[1]", "/report%3Bv2,1.txt", "/x/../a%2Bb;y=1//c%5Cd"])
def test_a_path_that_no_rule_allows(weir, origin, path):
    rules = [{"allow": {"method": "GET", "path": "/other"}}]
    weir.policy(rest(origin.port, rules=rules))
    given = hint(weir.run(*curl(origin, path), succeeds=False))
    weir.policy(rest(origin.port, rules=rules + quoted(given)))
    assert weir.run(*curl(origin, path)).stderr == ""

    weir.policy(rest(origin.port, rules=rules))
    weir.run(*curl(origin, path), flags=["--learn", weir.scratch / "learnt.yaml"])
    (weir.scratch / "learnt.yaml").replace(weir.scratch / "policy.yaml")
    weir.run(*curl(origin, path))
    assert {target for _, target in origin.seen} == {path.removeprefix("/x/..")}


def test_a_program_that_is_not_listed(weir, origin):
    weir.policy(rest(origin.port), binaries=["/usr/bin/git"])
    given = hint(weir.run(*curl(origin), succeeds=False))
    weir.policy(rest(origin.port), binaries=[item["path"] for item in quoted(given)])
    weir.run(*curl(origin))


def test_a_host_that_the_proxy_does_not_list(weir, origin):
    weir.policy(rest(1))
    proxy = weir.proxy()
    given = yaml.safe_load(proxy.curl("--request-target", origin.url, "http://any.test").stdout)["message"]
    proxy.stop()
    assert "--allow" not in given
    weir.policy(network_policies=quoted(given))
    assert weir.proxy().curl(origin.url).stdout == "hello"


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_a_port_of_the_host_asked_for_through_the_proxy(weir, host):
    with Origin(None) as local:
        command = ["sh", "-c", f'curl -sf --noproxy "" -x "$WEIR_PROXY" http://{host}:{local.port}/']
        assert weir.run(*command, flags=flag(hint(weir.run(*command, succeeds=False)))).stdout == "hello"


def test_a_limit_is_raised_in_the_file_that_lowered_it(weir, origin):
    command, limit = [*curl(origin), "--http1.1", "-H", "X-Long: " + "x" * 2000], "http.request_head_bytes"
    weir.configure(f'[limits]\n"{limit}" = "2KiB"')
    weir.policy(rest(origin.port), limits={limit: "1KiB"})
    assert hint(weir.run(*command, succeeds=False)) == f"remove `{limit}` from `limits` in the policy"
    weir.policy(rest(origin.port))
    most = re.search(r"in the operator file, to at most (\w+)", hint(weir.run(*command, succeeds=False)))[1]
    weir.configure(f'[limits]\n"{limit}" = "{most}"')
    weir.run(*command)


def test_a_destination_that_no_policy_can_allow_has_no_hint(weir):
    output = weir.run("curl", "-sf", f"https://{HOST}:6443/", succeeds=False).stderr
    assert f"denied {HOST}:6443" in output and "to allow it" not in output
