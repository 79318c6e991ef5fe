"""Tests the README and the manual: their code blocks load, their links resolve, and the quick start works as shown."""

import json
import os
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from harness import TIMEOUT

ROOT = Path(__file__).resolve().parents[2]
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/*.md")),
    *ROOT.glob("fuzz/*.md"),
    *ROOT.glob("tests/*/*.md"),
]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)

# A fragment of YAML is completed with these before it is loaded.
ENDPOINT = {"host": "api.example.com", "port": 443, "protocol": "graphql", "enforcement": "enforce"}
PROFILE = {
    "id": "example",
    "display_name": "Example",
    "credentials": [{"name": "key", "env_vars": ["HELPER_KEY"]}],
    "endpoints": [ENDPOINT | {"protocol": "rest", "access": "read-only"}],
}


def blocks(language, pages=PAGES):
    for page in pages:
        text = page.read_text()
        for found in FENCE.finditer(text):
            if found[1] == language:
                yield pytest.param(found[2], id=f"{page.name}:{text.count(chr(10), 0, found.start()) + 1}")


@pytest.fixture
def run_weir(binary, tmp_path):
    """Provides a function that runs weir with no default operator file."""
    directories = {"WEIR_STATE_DIR": str(tmp_path / "state"), "XDG_CONFIG_HOME": str(tmp_path / "none")}
    project = tmp_path / "project"
    project.mkdir()

    def run(*arguments, **variables):
        environment = os.environ | directories | variables
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": TIMEOUT}
        return subprocess.run([binary, *arguments], cwd=project, env=environment, check=False, **options)

    return run


def complete_file(block):
    """Completes a YAML block into a whole file, and returns the kind of file and its contents."""

    def policy(endpoints):
        entry = {"binaries": [{"path": "/**"}], "endpoints": endpoints}
        return "policy", {"version": 1, "network_policies": {"example": entry}}

    match block:
        case [*endpoints]:
            return policy(endpoints)
        case {"version": _}:
            return "policy", block
        case {"network_policies": _} | {"network_middlewares": _} | {"limits": _}:
            return "policy", {"version": 1} | block
        case {"rules": _}:
            return policy([ENDPOINT | {"protocol": "websocket"} | block])
        case {"persisted_queries": _}:
            return policy([ENDPOINT | {"access": "read-only"} | block])
        case {"config": _}:
            stage = {"middleware": "weir/secrets", "endpoints": {"include": ["**"]}} | block
            return "policy", {"version": 1, "network_middlewares": {"example": stage}}
        case {"credentials": _} | {"agent": _}:
            return "profile", PROFILE | block
    pytest.fail("this is no part of a policy or a profile that the test knows")


@pytest.mark.parametrize("text", list(blocks("yaml")))
def test_a_yaml_block_loads(text, run_weir, tmp_path):
    block = yaml.safe_load(text)
    kind, document = complete_file(block)
    file = tmp_path / "block.yaml"
    file.write_text(text if document == block else yaml.safe_dump(document))
    if kind == "policy":
        done = run_weir("policy", "check", file)
    else:
        secrets = {name: "a-made-up-secret" for one in document["credentials"] for name in one["env_vars"]}
        done = run_weir("run", "--dry-run", "--provider", file, "--", "true", **secrets)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("text", list(blocks("toml")))
def test_an_operator_file_loads(text, run_weir, tmp_path, pki):
    """The files, variables and commands that a block names are replaced by fakes."""
    assert tomllib.loads(text)
    (tmp_path / "config.toml").write_text(text)
    (tmp_path / "corp-root.pem").write_text(Path(pki.ca).read_text())
    (tmp_path / "proxy-login").write_text("user:a-made-up-secret")
    (tmp_path / "crm.refresh").write_text("a-made-up-secret")
    [crm] = [yaml.safe_load(block.values[0]) for block in blocks("yaml") if "CRM_TOKEN" in block.values[0]]
    (tmp_path / "crm.yaml").write_text(yaml.safe_dump(PROFILE | crm))
    (tmp_path / "bin").mkdir()
    for command in ("gh", "jq"):
        (tmp_path / "bin" / command).write_text("#!/bin/sh\necho a-made-up-secret")
        (tmp_path / "bin" / command).chmod(0o755)
    variables = dict.fromkeys(re.findall(r'env = "(\w+)"', text), "a-made-up-secret")
    variables["PATH"] = f"{tmp_path}/bin:/usr/bin:/bin"
    done = run_weir("run", "--dry-run", "--config", tmp_path / "config.toml", "--", "true", **variables)
    assert done.returncode == 0, done.stdout + done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]


def test_links_resolve():
    found, broken = [(page, link) for page in PAGES for link in links(page)], []
    for page, link in found:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert len(found) > 100 and broken == []


def test_the_readme_lists_every_page():
    listed = {link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md")} - listed == set()


def test_cargo_run_has_a_default_binary():
    """The fuzzer is also a binary, so the workspace must name its default."""
    metadata = subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"], cwd=ROOT)
    assert [crate["default_run"] for crate in json.loads(metadata)["packages"] if crate["default_run"]] == ["weir"]


def test_the_quick_start_runs(run_weir):
    """A command that would open a real host gets --dry-run. One that opens none must print what the README shows."""
    [first, *_] = [block.values[0] for block in blocks("sh", [ROOT / "README.md"])]
    cargo = shlex.split(first.splitlines()[0], comments=True)
    assert cargo[:2] == ["cargo", "run"]
    done = run_weir(*cargo[cargo.index("--") + 1 :])
    assert done.returncode == 0 and "got through" in done.stdout, done.stdout + done.stderr

    session = "".join(block.values[0] for block in blocks("console", [ROOT / "README.md"]))
    commands = re.findall(r"^\$ weir run (.*)\n((?:[^$].*\n)*)", session, re.MULTILINE)
    assert commands
    secrets = dict.fromkeys(("GH_TOKEN", "ANTHROPIC_API_KEY", "OPENAI_API_KEY"), "a-made-up-secret")
    for line, shown in commands:
        words = [ROOT / word if word.startswith("examples/") else word for word in shlex.split(line, comments=True)]
        if words[0] == "--":
            done = run_weir("run", *words, PATH="/usr/bin:/bin")
            assert done.stdout + done.stderr == shown
        else:
            done = run_weir("run", "--dry-run", *words, **secrets)
            assert done.returncode == 0 and "Hosts:\n  none" not in done.stdout, f"{line}\n{done.stderr}"
