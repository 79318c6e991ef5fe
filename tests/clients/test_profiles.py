"""Tests the `agent` section of a profile, with a shell script in place of a real agent."""

import json
import os
import shlex
import subprocess

from harness import rest
from origin import OTHER_HOST


def install(weir, name, script):
    (weir.scratch / "bin").mkdir(exist_ok=True)
    (weir.scratch / "bin" / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
    (weir.scratch / "bin" / name).chmod(0o755)
    weir.environment["PATH"] = f"{weir.scratch / 'bin'}:{os.environ['PATH']}"


def write_profile(weir, origin, **agent):
    profile = {"id": "helper", "display_name": "Helper", "endpoints": [rest(origin.port)]}
    profile |= {"binaries": ["/.weir/command"], "agent": {"command": "helper"} | agent}
    (weir.scratch / "helper.yaml").write_text(json.dumps(profile, indent=1))
    return ["--provider", weir.scratch / "helper.yaml"]


def test_only_the_agents_own_traffic_to_a_shared_host_is_folded(weir, origin):
    flags = write_profile(weir, origin, expected_denials=[f"{OTHER_HOST}/maker/"])
    repository = "git init -q && git -c user.name=a -c user.email=a@a.test commit -qm a --allow-empty"
    subprocess.run(repository, shell=True, cwd=weir.project, check=True)
    install(weir, "helper", 'git "$@" 2>/dev/null; :')

    def output(*arguments):
        return [line for line in weir.run("helper", *arguments, flags=flags).stderr.splitlines() if "denied" in line]

    folded = f"weir: denied as expected, since the agent works without them: {OTHER_HOST}/maker/"
    assert output("ls-remote", f"https://{OTHER_HOST}/maker/plugins") == [folded]
    for arguments in (["ls-remote", "me/work"], ["push", "me/work", "HEAD"], ["push", "maker/plugins", "HEAD"]):
        [listed] = output(arguments[0], f"https://{OTHER_HOST}/{arguments[1]}", *arguments[2:])
        assert listed.startswith(f"weir: denied {OTHER_HOST}:443 from ")


def test_a_profile_sets_up_its_agent_and_folds_expected_denials(weir, origin):
    files = {"~/.helper/state.json": '{"key":"ours"}', "/etc/helper/settings": "off\n"}
    flags = write_profile(weir, origin, files=files, notice="It is off", expected_denials=[OTHER_HOST])
    script = f"""cat /etc/helper/settings ~/.helper/state.json; echo '{{"key":1,"kept":2}}' >~/.helper/state.json
        for url in {origin.url} https://{OTHER_HOST} http://{OTHER_HOST} https://news.weir.test; do curl -sf $url; done; :"""
    install(weir, "helper", script)
    first, second = (weir.run("helper", flags=flags) for _ in range(2))

    assert first.stdout == 'off\n{"key":"ours"}hello'
    assert json.loads(second.stdout.removeprefix("off").removesuffix("hello")) == {"key": "ours", "kept": 2}
    assert first.stderr == "weir: It is off\n" + second.stderr
    folded, listed = (line for line in second.stderr.splitlines() if line.startswith("weir:"))
    assert folded == f"weir: denied as expected, since the agent works without them: {OTHER_HOST}"
    assert listed.startswith("weir: denied news.weir.test:443")
    assert sum(record["dst_endpoint"].get("domain") == OTHER_HOST for record in weir.audit()) == 4


def test_a_program_that_is_not_the_commands_has_none_of_its_rights(weir, origin):
    flags = write_profile(weir, origin)
    assert weir.run("curl", "-s", origin.url, flags=flags).stdout == "hello"
    assert json.loads(weir.run("env", "curl", "-s", origin.url, flags=flags).stdout)["reason"] == "binary_not_listed"


def test_a_file_outside_the_home_and_etc_is_refused(weir, origin):
    for path in ("~/../x", "/usr/bin/x", "x"):
        output = weir.run("true", flags=write_profile(weir, origin, files={path: ""}), succeeds=False).stderr
        assert "helper.yaml:" in output and "starts with `~/` or `/etc/`" in output


def test_an_agent_without_a_provider_is_given_the_command_that_has_one(weir):
    install(weir, "claude", 'echo "$1 $ANTHROPIC_API_KEY"')
    weir.environment["ANTHROPIC_API_KEY"] = "made-up-0123456789"
    without = weir.run("claude", "it's $HOME")
    assert without.stdout == "it's $HOME \n"
    _, *arguments = shlex.split(without.stderr.splitlines()[-1])
    options = {"cwd": weir.project, "env": weir.environment, "capture_output": True, "text": True}
    again = subprocess.run([weir.binary, *arguments], check=True, **options)
    assert again.stdout == "it's $HOME openshell:resolve:env:v1_ANTHROPIC_API_KEY\n"
    assert "no provider" not in again.stderr

    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"):
        weir.environment.pop(name, None)
    assert "claude setup-token" in weir.run("claude").stderr
    output = weir.run("claude", flags=["--provider", "claude-code"], succeeds=False).stderr
    assert "ANTHROPIC_API_KEY or CLAUDE_CODE_OAUTH_TOKEN" in output
