"""Tests `git.push` rules, with real pushes to git's own HTTP backend."""

import subprocess
from pathlib import Path

import pytest
from company import in_private_network
from harness import rest
from origin import Origin, Pki
from test_packages import serve_git

START = """git init -q -b main . && git remote add origin {url}/repo
    git config user.name A && git config user.email a@weir.test
    head -c {size} /dev/urandom >noise && git add noise && git commit -qm first"""


@pytest.fixture
def refs(origin, tmp_path):
    """Serves a bare repository, and provides a function that lists its refs."""
    served = tmp_path / "served/repo"
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", served], check=True)
    serve_git(origin, served.parent)
    listing = ["git", "-C", served, "for-each-ref", "--format=%(refname)"]
    return lambda: subprocess.run(listing, check=True, capture_output=True, text=True).stdout.split()


# Above 1 MiB, git sends a probe and then a chunked body.
@pytest.mark.parametrize("size", [10, 5_000_000])
def test_git_says_which_ref_was_rejected_and_why(weir, origin, refs, size):
    weir.policy(rest(origin.port, git={"push": ["refs/heads/agent/**"]}))
    weir.run("sh", "-ec", START.format(url=origin.url, size=size))

    output = weir.run("git", "push", "origin", "main", "main:agent/a", succeeds=False).stderr
    assert "! [remote rejected] main -> main (weir: the policy's `git.push` does not list the ref)" in output
    assert "! [remote rejected] main -> agent/a (weir: another ref of this push is refused)" in output
    assert "weir: denied POST" in output and "fatal" not in output and not refs()
    assert [record["action"] for record in weir.audit()].count("Denied") == 1

    weir.run("git", "push", "-u", "origin", "main:agent/a")
    assert refs() == ["refs/heads/agent/a"]
    assert "refs/heads/agent/a" in (weir.project / ".git/config").read_text()


def test_a_deletion_must_be_asked_for(weir, origin, refs):
    weir.policy(rest(origin.port, git={"push": ["refs/heads/agent/**"], "delete": ["refs/heads/agent/tmp-*"]}))
    weir.run("sh", "-ec", START.format(url=origin.url, size=1) + "; git push origin main:agent/a main:agent/tmp-1")
    output = weir.run("git", "push", "origin", ":agent/a", succeeds=False).stderr
    assert "! [remote rejected] agent/a (weir: the policy's `git.delete` does not list the ref" in output
    weir.run("git", "push", "origin", ":agent/tmp-1")
    assert refs() == ["refs/heads/agent/a"]


def test_a_shallow_clone_pushes(weir, origin, refs):
    weir.policy(rest(origin.port, git={"push": ["refs/heads/main", "refs/heads/agent/**"]}))
    script = f"""{START.format(url=origin.url, size=1)}; git commit -qm second --allow-empty; git push origin main
        git clone --depth 1 {origin.url}/repo /tmp/shallow; cd /tmp/shallow; git push; git push origin main:agent/b"""
    weir.run("sh", "-ec", script)
    assert refs() == ["refs/heads/agent/b", "refs/heads/main"]


@in_private_network
def test_the_example_restricts_a_github_ssh_remote_to_its_branches(weir):
    pki, served = Pki(weir.scratch, ["github.com", "api.github.com"]), weir.scratch / "served"
    pins = '"github.com" = "127.0.0.1"\n"api.github.com" = "127.0.0.1"'
    (weir.scratch / "config.toml").write_text(f'[network]\nextra_ca = ["{pki.ca}"]\n[network.hosts]\n{pins}')
    subprocess.run(["git", "init", "-q", "--bare", served / "o/repo"], check=True)
    weir.environment["GH_TOKEN"] = "made-up-0123456789"
    flags = ["--policy", Path(__file__).parents[2] / "examples/push-to-a-branch.yaml", "--provider", "github"]
    with Origin(pki, ("127.0.0.1", 443)) as github:
        serve_git(github, served)
        github.routes["/repos/o/repo/pulls"] = lambda exchange: exchange.reply(b"")
        script = f"""{START.format(url="git@github.com:o", size=1)}
            git push -q origin main:agent/a; git push -q ssh://git@github.com/o/repo main:agent/b
            git push -q origin main || git ls-remote origin | cut -f2
            for call in 'POST pulls' 'POST git/refs' 'PATCH git/refs/heads/main' 'PUT pulls/1/merge' 'POST merges'; do
                curl -s -o /dev/null -w '%{{http_code}} ' -X ${{call% *}} https://api.github.com/repos/o/repo/${{call#* }}
            done"""
        printed = weir.run("sh", "-ec", script, flags=flags).stdout
    assert printed == "refs/heads/agent/a\nrefs/heads/agent/b\n200 403 403 403 403 "
