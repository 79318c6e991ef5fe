"""Tests how a denial becomes a rule, through --learn, --ask, policy.local and weir top, on a real terminal."""

import json
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from harness import TIMEOUT, wait_until
from origin import HOST, OTHER_HOST
from test_mcp import serving
from test_packages import serve, serve_git

CURL = "curl -s -o /dev/null -w '%{http_code}\\n'"
MCP_CLIENT = """
import asyncio, sys
from mcp import Client
from mcp.shared.exceptions import MCPError

async def main(url, tool):
    async with Client(url) as client:
        await client.list_tools()
        try:
            print((await client.call_tool(tool, {"text": "hush"})).content[0].text)
        except MCPError as error:
            print(error)

asyncio.run(main(*sys.argv[1:]))
"""
AGENT = """
import json, sys, urllib.error, urllib.request

def fetch(url, body=None):
    try:
        with urllib.request.urlopen(url, body and json.dumps(body).encode()) as reply:
            return reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.read().decode()

url = sys.argv[1]
denial = json.loads(fetch(url, {"title": "x"}))
steps = {step["action"]: step["url"] for step in denial["next_steps"]}
assert "read-only" in json.loads(fetch(steps["inspect_policy"]))["policy_yaml"]
[line] = json.loads(fetch(steps["inspect_recent_denials"]))["denials"]
assert " DENIED " in line and "hush" not in line, line
rules = [{"allow": {"method": denial["method"], "path": denial["path"]}}]
rule = {"endpoints": [{"host": denial["host"], "port": denial["port"], "rules": rules}]}
proposal = {"intent_summary": "file a bug", "operations": [{"addRule": {"ruleName": "bugs", "rule": rule}}]}
for _ in range(2):
    [chunk] = json.loads(fetch(steps["submit_proposal"], proposal))["accepted_chunk_ids"]
    print(chunk, flush=True)
    state = json.loads(fetch(f"{steps['submit_proposal']}/{chunk}/wait?timeout=300"))
    print(state["status"], state["rejection_reason"], fetch(url, {"title": "x"}) == "hello", flush=True)
"""


def run_as_operator(weir, *words, succeeds=True):
    """Runs another weir command, as the operator would from a second terminal."""
    done = subprocess.run(
        [weir.binary, *words], env=weir.environment, capture_output=True, text=True, timeout=TIMEOUT, check=False
    )
    assert (done.returncode == 0) == succeeds, done.stderr
    return done.stdout if succeeds else done.stderr


def first_question(weir):
    """Waits for the first question that `--ask` raises, and returns it."""
    return wait_until(lambda: json.loads(run_as_operator(weir, "answer", "--json")))[0]


@pytest.fixture
def policy(weir, origin):
    """Provides a policy file with a comment, in the directory that the sandbox can write."""
    path = weir.project / "policy.yaml"
    endpoint = f"{{ host: {HOST}, port: {origin.port}, protocol: rest, enforcement: enforce, access: read-only }}"
    entry = f"  api:\n    binaries: [{{ path: '/**' }}]\n    endpoints:\n      - {endpoint} # only reading\n"
    path.write_text(f"version: 1\nnetwork_policies:\n{entry}")
    return path


class Terminal:
    """A private tmux server that runs one weir command."""

    def __init__(self, weir, socket, words, size):
        self.tmux = ["tmux", "-S", socket, "-f", "/dev/null"]
        script = f"{shlex.join(map(str, [weir.binary, *words]))}; echo ended $?; read -r _"
        new = ["new-session", "-d", "-x", str(size[0]), "-y", str(size[1]), "sh", "-c", script]
        subprocess.run([*self.tmux, *new], cwd=weir.project, env=weir.environment, check=True)

    def run_tmux(self, *words):
        return subprocess.run([*self.tmux, *words], capture_output=True, text=True, check=True).stdout

    def wait_for_screen(self, pattern):
        """Waits until `pattern` matches the screen or its history, and returns the match. White space is collapsed."""
        screen = ""

        def probe():
            nonlocal screen
            screen = self.run_tmux("capture-pane", "-p", "-J", "-S", "-")
            return re.search(pattern, " ".join(screen.split()))

        try:
            return wait_until(probe)
        finally:
            print(screen)

    def type(self, *keys):
        self.run_tmux("send-keys", *keys)


@pytest.fixture
def terminal(weir, tmp_path_factory):
    opened = []

    def start(*words, size=(100, 40)):
        opened.append(Terminal(weir, tmp_path_factory.mktemp("t") / "s", words, size))
        return opened[-1]

    yield start
    for each in opened:
        each.run_tmux("kill-server")


def test_a_learnt_policy_allows_the_run_and_no_more(weir, origin, pki, tmp_path):
    name = "greeting-1.0-py3-none-any.whl"
    with zipfile.ZipFile(tmp_path / name, "w") as wheel:
        wheel.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    link = f'<a href="/files/{name}?signature=hush">1.0</a>'.encode()
    files = {"/simple/greeting/": ("text/html", link), f"/files/{name}": ("zip", (tmp_path / name).read_bytes())}
    serve(origin, files)
    served = tmp_path / "served/repo"
    subprocess.run(["git", "init", "-q", served], check=True)
    commit = ["-c", "user.name=A", "-c", "user.email=a@weir.test", "commit", "-q", "--allow-empty", "-m", "first"]
    subprocess.run(["git", "-C", served, *commit], check=True)
    serve_git(origin, served.parent)
    (weir.project / "client.py").write_text(MCP_CLIENT)
    python, flags = sys.executable, ["--ro", sys.prefix, "--ro", sys.base_prefix]

    with serving(pki, "events") as (port, ran):
        client = f"{python} client.py https://{HOST}:{port}/mcp"
        work = f"""cd "$(mktemp -d)" && cp "$OLDPWD/client.py" .
            {python} -m pip -q --isolated download --disable-pip-version-check --no-cache-dir -i {origin.url}/simple greeting
            git clone -q {origin.url}/repo
            {client} search"""
        learning = weir.run("sh", "-ec", work, flags=[*flags, "--learn", "learnt.yaml"])
        assert "--learn lets through" in learning.stderr and "weir: denied" not in learning.stderr
        learnt = (weir.project / "learnt.yaml").read_text()
        print(learning.stderr, learnt)
        assert "hush" not in learnt and len(learnt.splitlines()) < 45
        run_as_operator(weir, "policy", "check", "--strict", weir.project / "learnt.yaml")

        flags += ["--policy", "learnt.yaml"]
        again = weir.run("sh", "-ec", work, flags=flags)
        assert again.stdout == learning.stdout == "found hush\n" and "weir: denied" not in again.stderr

        seen, page = len(origin.seen), f"{origin.port}/simple/greeting/"
        fetch = "import sys, httpx2; print(httpx2.request(*sys.argv[1:]).status_code)"
        others = f"""{python} -c '{fetch}' DELETE https://{HOST}:{page}
            {python} -c '{fetch}' GET https://{OTHER_HOST}:{page}
            {client} send_email"""
        refused = weir.run("sh", "-ec", others, flags=flags).stdout
        assert re.fullmatch(r"403\n403\nweir denied .* allows this tool .*\n", refused)
        assert (len(origin.seen), ran) == (seen, ["search", "search"])


def test_learning_extends_the_policy_and_follows_no_link(weir, origin, policy, tmp_path):
    precious = tmp_path / "precious"
    precious.write_text("mine")
    script = f"ln -s {precious} out.yaml; {CURL} -X PUT {origin.url}/items/12345"
    assert weir.run("sh", "-c", script, flags=["--policy", policy, "--learn", "out.yaml"]).stdout == "200\n"
    learnt = (weir.project / "out.yaml").read_text()
    assert learnt.startswith(policy.read_text()) and '{ method: PUT, path: "/items/*" }' in learnt
    assert precious.read_text() == "mine"
    assert "cannot write a policy" in weir.run("true", flags=["--learn", "none/out.yaml"], succeeds=False).stderr


def test_an_agent_proposes_a_rule_and_a_person_decides(weir, origin, policy):
    before = policy.read_text()
    agent = weir.start("python3", "-c", AGENT, f"{origin.url}/issues?key=hush", flags=["--policy", policy])
    first = agent.stdout.readline().strip()
    assert first and first in run_as_operator(weir, "proposals", "ls"), agent.stderr.read()
    run_as_operator(weir, "proposals", "reject", first, "--reason", "say more")
    assert agent.stdout.readline() == "rejected say more False\n"

    second = agent.stdout.readline().strip()
    shown = run_as_operator(weir, "proposals", "show", second)
    assert "send POST /issues" in shown and "new reach to an internal address" in shown
    state = Path(weir.environment["WEIR_STATE_DIR"])
    inside = [weir.binary, "proposals", "approve", second, "--state-dir", state]
    assert "no running supervisor" in weir.run(*inside, flags=["--ro", weir.binary], succeeds=False).stderr
    assert policy.read_text() == before and not origin.seen

    run_as_operator(weir, "proposals", "approve", second)
    assert agent.communicate(timeout=TIMEOUT)[0] == "approved  True\n"
    assert policy.read_text().startswith(before) and not list((state / "supervisors").iterdir())
    retry = f"import urllib.request as r; r.urlopen('{origin.url}/issues', b'x')"
    weir.run("python3", "-c", retry, flags=["--policy", policy])


def test_a_proxy_and_a_long_lived_sandbox_serve_the_operator_too(weir, origin):
    weir.policy({"host": OTHER_HOST, "port": 1})
    rule = {"endpoints": [{"host": HOST, "port": origin.port, "access": "read-only"}]}
    proposal = json.dumps({"operations": [{"addRule": {"ruleName": "api", "rule": rule}}]})
    proxy = weir.proxy()
    sandbox = run_as_operator(weir, "sandbox", "create", "--config", weir.scratch / "config.toml").strip()
    try:
        assert sandbox in run_as_operator(weir, "top", succeeds=False)
        inside = lambda *words: run_as_operator(weir, "sandbox", "exec", sandbox, "--", "curl", "-s", *words)
        for curl in (lambda *words: proxy.curl(*words).stdout, inside):
            [chunk] = json.loads(curl("-d", proposal, "http://policy.local/v1/proposals"))["accepted_chunk_ids"]
            run_as_operator(weir, "proposals", "approve", chunk)
            assert curl(origin.url) == "hello"
        assert re.search(rf"{HOST}:{origin.port} +1 ", run_as_operator(weir, "top", sandbox))
    finally:
        run_as_operator(weir, "sandbox", "rm", sandbox)


def test_questions_are_answered_from_another_terminal(weir, origin, policy):
    put = f"curl -s -X PUT {origin.url}/items"
    script = f"{put}/1; {put}/2; {put}/3; {put}/4"
    run = weir.start("sh", "-c", script, flags=["--policy", policy, "--ask"])
    for answer in (["once"], ["no", "ask", "Ann"], ["always"]):
        run_as_operator(weir, "answer", first_question(weir)["id"], *answer)
    stdout, stderr = run.communicate(timeout=TIMEOUT)
    assert origin.seen == [("PUT", f"/items/{number}") for number in (1, 3, 4)]
    assert "Their reason: ask Ann" in stdout and stderr.count("weir: holding PUT") == 3
    assert "# only reading" in policy.read_text() and '"/items/*"' in policy.read_text()


@pytest.mark.parametrize("size", [(40, 20), (160, 50)])
def test_ask_on_the_sandboxs_own_terminal(weir, origin, terminal, size):
    # The script leaves the terminal concealed and inside a title sequence, keeps sending it queries, and saves its
    # input.
    script = f"""stty raw -echo; cat </dev/tty >keys &
        (while printf '\\033[6n\\033[c'; do sleep 0.02; done) &
        printf '\\033[8m\\033]0;'
        curl -s {origin.url}/first >first; curl -s {origin.url}/%5b2J >second"""
    screen = terminal("run", "--config", weir.scratch / "config.toml", "--ask", "--", "sh", "-c", script, size=size)
    mark = screen.wait_for_screen(r"mark (\[[A-Z]+\])")[1]
    stale = screen.wait_for_screen(rf"weir asks {re.escape(mark)}: allow GET {HOST}:\d+/first\?.* Type (o\d+)")[1]
    screen.type("once", "Enter")
    code = screen.wait_for_screen(r"none of the three Type (o\d+)")[1]
    assert not origin.seen
    screen.type(code, "Enter")
    screen.type(screen.wait_for_screen(r"2J\?.* or (n\d+)")[1] + " too odd", "Enter")
    screen.wait_for_screen("ended 0")
    assert (weir.project / "first").read_text() == "hello" and "too odd" in (weir.project / "second").read_text()
    assert not re.search(f"once|odd|{stale}|{code}", (weir.project / "keys").read_text())


@pytest.mark.parametrize("size", [(40, 20), (160, 50)])
def test_top_shows_only_text_and_answers(weir, origin, terminal, size):
    title = "\\033]0;owned\\007"
    raw = f"printf 'GET http://a{title}.test/{title} HTTP/1.1\\r\\n\\r\\n' | curl -s telnet://${{WEIR_PROXY#*//}}"
    script = f"""name=$(printf '{title}'); cp "$(command -v curl)" "/tmp/$name"; {raw} >&2
        "/tmp/$name" -s '{origin.url}/%1b%5d0;owned%07' >&2; "/tmp/$name" -s {origin.url}/a; read -r _"""
    run = weir.start("sh", "-c", script, flags=["--ask"])
    first_question(weir)
    screen = terminal("top", size=size)
    screen.wait_for_screen(r"QUESTIONS \(1\).*DESTINATIONS.*DENIALS.*BUDGETS.*\[#")
    screen.type("o")
    screen.type("Tab")
    screen.wait_for_screen(r"from /tmp/\\u\{1b\}\]0;owned\\u\{7\}")
    assert not origin.seen
    screen.type("o")
    screen.wait_for_screen(rf"{HOST}:{origin.port} 1 1")
    assert "owned" not in screen.run_tmux("display-message", "-p", "#{pane_title}")
    assert run.communicate("\n", timeout=TIMEOUT)[0] == "hello"
    screen.wait_for_screen("has ended ended 0")
