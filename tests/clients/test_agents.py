"""Tests the real Claude Code and Codex, with fake keys and a mock model. Only `scripts/test --full` runs these."""

import contextlib
import os
import secrets
import subprocess
import time

from company import in_private_network
from harness import TIMEOUT
from model import FINAL_MESSAGE, HOSTS, MockModel
from origin import Pki

CLAUDE = ["claude", "-p", "edit", "--allowedTools", "Read,Edit,Bash"]
CODEX = ["codex", "exec", "edit"]


@contextlib.contextmanager
def agent_project(weir, tools, *variables):
    """Sets up a repository with one file, the mock model, and a fake secret in each of `variables`."""
    pki = Pki(weir.scratch, HOSTS)
    pins = "".join(f'"{host}" = "127.0.0.1"\n' for host in HOSTS)
    (weir.scratch / "config.toml").write_text(f'[network]\nextra_ca = ["{pki.ca}"]\n[network.hosts]\n{pins}')
    (weir.project / "a.txt").write_text("hello\n")
    subprocess.run(["git", "init", "-q", weir.project], check=True)
    (weir.scratch / "home").mkdir()
    fake_secrets = [f"made-up-{secrets.token_hex(12)}" for _ in variables]
    weir.environment = dict(zip(variables, fake_secrets, strict=True)) | {
        "PATH": f"{tools / 'agents/node_modules/.bin'}:{os.environ['PATH']}",
        "HOME": str(weir.scratch / "home"),
        "WEIR_STATE_DIR": weir.environment["WEIR_STATE_DIR"],
        "LANG": "C.UTF-8",
    }
    with MockModel(pki, weir.project) as model:
        yield model, *fake_secrets


def assert_task_done(weir, model, secret, header, value):
    """Asserts that the agent edited the file and ran the command, and that only the model ever saw the secret."""
    assert [(weir.project / name).read_text() for name in ("a.txt", "b.txt")] == ["hello agent\n", "ran\n"]
    assert {headers[header] for headers, _ in model.calls} == {value}
    assert "openshell:resolve:env:" in (weir.project / "seen.txt").read_text()
    for path in (path for top in ("project", "state") for path in (weir.scratch / top).rglob("*") if path.is_file()):
        assert secret.encode() not in path.read_bytes(), path


def assert_summary_is_short(output):
    """Asserts that the summary reports the agent's other destinations as expected denials, in at most one line."""
    lines = [line for line in output.splitlines() if line.startswith("weir: denied")]
    assert len(lines) <= 1 and all("as expected" in line for line in lines), output


@in_private_network
def test_claude_code_with_an_api_key(weir, tools):
    with agent_project(weir, tools, "ANTHROPIC_API_KEY") as (model, key):
        # The project asks for Claude Code's own sandbox, in which Bash would fail.
        (weir.project / ".claude").mkdir()
        (weir.project / ".claude/settings.json").write_text('{"sandbox": {"enabled": true, "failIfUnavailable": true}}')
        output = weir.run(*CLAUDE, flags=["--provider", "claude-code"]).stderr
        assert_task_done(weir, model, key, "x-api-key", key)
        assert_summary_is_short(output)


@in_private_network
def test_claude_code_with_a_subscription(weir, tools):
    with agent_project(weir, tools, "CLAUDE_CODE_OAUTH_TOKEN") as (model, token):
        assert_summary_is_short(weir.run(*CLAUDE, flags=["--provider", "claude-code"]).stderr)
        assert_task_done(weir, model, token, "authorization", f"Bearer {token}")


@in_private_network
def test_codex_with_an_api_key(weir, tools):
    with agent_project(weir, tools, "OPENAI_API_KEY") as (model, key):
        # The project asks for Codex's own sandbox, in which every edit would fail.
        weir.run("sh", "-c", """mkdir ~/.codex; echo 'sandbox_mode = "workspace-write"' >~/.codex/config.toml""")
        assert_summary_is_short(weir.run(*CODEX, flags=["--provider", "codex"]).stderr)
        assert_task_done(weir, model, key, "authorization", f"Bearer {key}")


@in_private_network
def test_codex_with_a_subscription(weir, tools):
    with agent_project(weir, tools, "CHATGPT_ACCESS_TOKEN", "CHATGPT_ACCOUNT_ID") as (model, token, account):
        assert_summary_is_short(weir.run(*CODEX, flags=["--provider", "codex-chatgpt"]).stderr)
        assert_task_done(weir, model, token, "authorization", f"Bearer {token}")
        assert {headers["chatgpt-account-id"] for headers, _ in model.calls} == {account}


class Terminal:
    """A shell in a private tmux server."""

    def __init__(self, weir):
        self.weir = weir
        self.tmux("-f", "/dev/null", "new-session", "-d", "-x", "160", "-y", "50", "env PS1='ready> ' sh")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.tmux("kill-server")

    def tmux(self, *arguments):
        command = ["tmux", "-S", self.weir.scratch / "tmux", *arguments]
        options = {"cwd": self.weir.project, "env": self.weir.environment, "capture_output": True, "text": True}
        return subprocess.run(command, check=True, **options).stdout

    def wait_for(self, text):
        deadline = time.monotonic() + TIMEOUT
        while text not in (screen := self.tmux("capture-pane", "-pJ")):
            assert time.monotonic() < deadline, f"no {text!r} in:\n{screen}"
            time.sleep(0.2)
        return screen

    def enter(self, line):
        self.tmux("send-keys", "-l", line)
        self.wait_for(line)
        # Enter right after the text would be taken for part of a paste.
        time.sleep(1)
        self.tmux("send-keys", "Enter")

    def start(self, profile, command):
        weir = f"{self.weir.binary} run --config ../config.toml --provider {profile}"
        self.tmux("send-keys", "clear; echo $((6 * 7)) cleared", "Enter")
        self.wait_for("42 cleared")
        self.tmux("send-keys", f"{weir} -- {command}; echo status=$?", "Enter")

    def leave(self, command):
        """Exits the agent with `command`, and returns the screen once the shell is back."""
        self.enter(command)
        return self.wait_for("status=0")


@in_private_network
def test_claude_code_in_a_terminal_remembers_its_first_start(weir, tools):
    with agent_project(weir, tools, "ANTHROPIC_API_KEY") as (model, key), Terminal(weir) as terminal:
        # A new user's first attempt leaves state behind, which must not get in the way.
        assert "weir run --provider claude-code " in weir.run("claude", "mcp", "list").stderr
        terminal.start("claude-code", "claude --permission-mode default --allowedTools Read,Edit,Bash")
        assert "own sandbox is turned off" in terminal.wait_for("Trust this folder")
        time.sleep(1)
        terminal.tmux("send-keys", "Down", "Enter")
        terminal.wait_for("Claude Code v")
        terminal.enter("tidy the greeting")
        terminal.wait_for(FINAL_MESSAGE)
        assert_summary_is_short(terminal.leave("/exit"))
        assert_task_done(weir, model, key, "x-api-key", key)

        terminal.start("claude-code", "claude --continue")
        screen = terminal.wait_for(FINAL_MESSAGE)
        assert "tidy the greeting" in screen and "own sandbox" not in screen
        assert_summary_is_short(terminal.leave("/exit"))


@in_private_network
def test_codex_in_a_terminal_remembers_its_first_start(weir, tools):
    with agent_project(weir, tools, "OPENAI_API_KEY") as (model, key), Terminal(weir) as terminal:
        terminal.start("codex", "codex")
        terminal.wait_for("Trust this folder")
        time.sleep(1)
        terminal.tmux("send-keys", "Enter")
        terminal.wait_for("Ask Codex")
        terminal.enter("tidy the greeting")
        terminal.wait_for(FINAL_MESSAGE)
        assert_summary_is_short(terminal.leave("/quit"))
        assert_task_done(weir, model, key, "authorization", f"Bearer {key}")

        terminal.start("codex", "codex resume --last")
        assert "tidy the greeting" in terminal.wait_for(FINAL_MESSAGE)
        assert_summary_is_short(terminal.leave("/quit"))
