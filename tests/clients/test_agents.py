"""Claude Code and Codex themselves, with made-up keys and a scripted model. `scripts/test --full` runs these."""

import contextlib
import os
import secrets
import subprocess
import time

from company import in_own_network
from model import HOSTS, LAST_WORDS, Model
from origin import Pki
from product import PATIENCE

CLAUDE = ["claude", "-p", "edit", "--allowedTools", "Read,Edit,Bash"]
CODEX = ["codex", "exec", "edit"]


@contextlib.contextmanager
def prepared(weir, tools, *variables):
    """A repository with one file, the model, and a secret in each of the caller's `variables`."""
    pki = Pki(weir.scratch, HOSTS)
    pins = "".join(f'"{host}" = "127.0.0.1"\n' for host in HOSTS)
    (weir.scratch / "config.toml").write_text(f'[network]\nextra_ca = ["{pki.ca}"]\n[network.hosts]\n{pins}')
    (weir.project / "a.txt").write_text("hello\n")
    subprocess.run(["git", "init", "-q", weir.project], check=True)
    (weir.scratch / "home").mkdir()
    made_up = [f"made-up-{secrets.token_hex(12)}" for _ in variables]
    weir.environment = dict(zip(variables, made_up, strict=True)) | {
        "PATH": f"{tools / 'agents/node_modules/.bin'}:{os.environ['PATH']}",
        "HOME": str(weir.scratch / "home"),
        "WEIR_STATE_DIR": weir.environment["WEIR_STATE_DIR"],
        "LANG": "C.UTF-8",
    }
    with Model(pki, weir.project) as model:
        yield model, *made_up


def check_the_work(weir, model, secret, header, value):
    assert [(weir.project / name).read_text() for name in ("a.txt", "b.txt")] == ["hello agent\n", "ran\n"]
    assert {headers[header] for headers, _ in model.calls} == {value}
    assert "openshell:resolve:env:" in (weir.project / "seen.txt").read_text()
    for path in (path for top in ("project", "state") for path in (weir.scratch / top).rglob("*") if path.is_file()):
        assert secret.encode() not in path.read_bytes(), path


def check_the_summary(said):
    """Whatever else the agent tried to reach is one line."""
    lines = [line for line in said.splitlines() if line.startswith("weir: denied")]
    assert len(lines) <= 1 and all("as expected" in line for line in lines), said


@in_own_network
def test_claude_code_with_an_api_key(weir, tools):
    with prepared(weir, tools, "ANTHROPIC_API_KEY") as (model, key):
        # The project asks for Claude Code's own sandbox, in which Bash would fail.
        (weir.project / ".claude").mkdir()
        (weir.project / ".claude/settings.json").write_text('{"sandbox": {"enabled": true, "failIfUnavailable": true}}')
        said = weir.run(*CLAUDE, flags=["--provider", "claude-code"]).stderr
        check_the_work(weir, model, key, "x-api-key", key)
        check_the_summary(said)


@in_own_network
def test_claude_code_with_a_subscription(weir, tools):
    with prepared(weir, tools, "CLAUDE_CODE_OAUTH_TOKEN") as (model, token):
        check_the_summary(weir.run(*CLAUDE, flags=["--provider", "claude-code"]).stderr)
        check_the_work(weir, model, token, "authorization", f"Bearer {token}")


@in_own_network
def test_codex_with_an_api_key(weir, tools):
    with prepared(weir, tools, "OPENAI_API_KEY") as (model, key):
        # Codex's own sandbox, in which every edit would fail.
        weir.run("sh", "-c", """mkdir ~/.codex; echo 'sandbox_mode = "workspace-write"' >~/.codex/config.toml""")
        check_the_summary(weir.run(*CODEX, flags=["--provider", "codex"]).stderr)
        check_the_work(weir, model, key, "authorization", f"Bearer {key}")


@in_own_network
def test_codex_with_a_subscription(weir, tools):
    with prepared(weir, tools, "CHATGPT_ACCESS_TOKEN", "CHATGPT_ACCOUNT_ID") as (model, token, account):
        check_the_summary(weir.run(*CODEX, flags=["--provider", "codex-chatgpt"]).stderr)
        check_the_work(weir, model, token, "authorization", f"Bearer {token}")
        assert {headers["chatgpt-account-id"] for headers, _ in model.calls} == {account}


class Terminal:
    """A shell in a tmux server of the test's own."""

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
        deadline = time.monotonic() + PATIENCE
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
        """What is on the screen once the shell is back."""
        self.enter(command)
        return self.wait_for("status=0")


@in_own_network
def test_claude_code_in_a_terminal_remembers_its_first_start(weir, tools):
    with prepared(weir, tools, "ANTHROPIC_API_KEY") as (model, key), Terminal(weir) as terminal:
        # A newcomer's first try leaves state behind, which must not get in the way.
        assert "weir run --provider claude-code " in weir.run("claude", "mcp", "list").stderr
        terminal.start("claude-code", "claude --permission-mode default --allowedTools Read,Edit,Bash")
        assert "own sandbox is turned off" in terminal.wait_for("Trust this folder")
        time.sleep(1)
        terminal.tmux("send-keys", "Down", "Enter")
        terminal.wait_for("Claude Code v")
        terminal.enter("tidy the greeting")
        terminal.wait_for(LAST_WORDS)
        check_the_summary(terminal.leave("/exit"))
        check_the_work(weir, model, key, "x-api-key", key)

        terminal.start("claude-code", "claude --continue")
        screen = terminal.wait_for(LAST_WORDS)
        assert "tidy the greeting" in screen and "own sandbox" not in screen
        check_the_summary(terminal.leave("/exit"))


@in_own_network
def test_codex_in_a_terminal_remembers_its_first_start(weir, tools):
    with prepared(weir, tools, "OPENAI_API_KEY") as (model, key), Terminal(weir) as terminal:
        terminal.start("codex", "codex")
        terminal.wait_for("Trust this folder")
        time.sleep(1)
        terminal.tmux("send-keys", "Enter")
        terminal.wait_for("Ask Codex")
        terminal.enter("tidy the greeting")
        terminal.wait_for(LAST_WORDS)
        check_the_summary(terminal.leave("/quit"))
        check_the_work(weir, model, key, "authorization", f"Bearer {key}")

        terminal.start("codex", "codex resume --last")
        assert "tidy the greeting" in terminal.wait_for(LAST_WORDS)
        check_the_summary(terminal.leave("/quit"))
