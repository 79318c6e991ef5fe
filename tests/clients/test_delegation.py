"""Tests `weir mcp`, `weir delegate` and the reaper, with real sandboxes, the official MCP SDK and a mock model."""

import asyncio
import json
import os
import re
import resource
import signal
import socket
import subprocess
import threading
from pathlib import Path

import pytest
from delegation import TOOL_SERVER, call
from harness import TIMEOUT, wait_until

ROOT = Path(__file__).resolve().parents[2]
CORE = "delegate.core_tools = ['shop__*']"
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "h", "version": "1"}}


def echo(result):
    return result


def load_and_sum(receipt):
    code = json.loads(receipt)["next_step"].split("run_python: ")[1]
    return "run_python", {"code": f"{code}\nsum(row['total'] for row in rows)"}


def start_raw_mcp_turn(delegator):
    """Starts `weir mcp` without the SDK and begins a turn, so that a test can signal the process."""
    process = delegator.start("mcp", "--thread", "t")
    python = {"name": "sandbox__run_python", "arguments": {"code": "x = 7"}}
    for number, (method, params) in enumerate([("initialize", HELLO), ("tools/call", python)]):
        message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
        print(json.dumps(message), file=process.stdin, flush=True)
        assert "result" in json.loads(process.stdout.readline())
    return process


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_second_turn_in_another_process_reuses_the_file_and_a_variable(delegator, model, mode):
    delegator.configure(model.url, delegator.stdio)
    progress = []

    async def on_progress(_count, _total, message):
        progress.append(message)

    async def turn(**arguments):
        async with delegator.host(mode=mode) as client:
            assert "shop__orders" in (await client.list_tools()).tools[0].description
            return await call(client, "delegate", on_progress, **arguments), client.instructions

    model.script = [("shop__orders", {"count": 50_000, "region": None}), load_and_sum, echo]
    assert asyncio.run(turn(task="Sum the orders", tools=["shop__orders"]))[0] == "225000"
    receipt = json.loads(model.results()[0])
    assert (receipt["status"], receipt["rows"], receipt["rows_at"]) == ("too_large_to_return", 50_000, "results")
    assert receipt["columns"] == {"id": "int = 0", "total": "int = 0", "note": 'str|null = "gift"'}
    assert "waiting for the model" in progress
    wait_until(lambda: delegator.states() == ["suspended"])
    (sandbox,) = delegator.sandboxes()

    def reuse(opening):
        path = re.search(r"file: (\S+) -> 50000 JSON rows", opening)[1]
        return "run_python", {"code": f"len(rows), json.load(open('{path}'))['results'] == rows"}

    model.script = [reuse, echo]
    answer, instructions = asyncio.run(turn(task="Count them"))
    assert answer == "(50000, True)"
    assert receipt["saved_to"] in instructions
    assert delegator.log.read_text() == "orders\n"
    assert delegator.sql("select sandbox from threads") == [(sandbox,)]
    assert max(len(json.dumps(prompt)) for prompt in model.prompts) < 6000


def test_the_direct_tools_need_no_model_and_no_operator_file(delegator):
    async def turn():
        async with delegator.host() as client:
            assert len((await client.list_tools()).tools) == 5
            assert "[delegate.model]" in await call(client, "delegate", task="anything")
            assert not delegator.sandboxes()
            assert "[no files]" in await call(client, "list_files")
            await call(client, "write_file", path="in/a.txt", content="é" * 30_000)
            assert "a.txt (60000 bytes)" in await call(client, "list_files", path="in")
            assert await call(client, "read_file", path="in/a.txt") == "é" * 25_000 + "\n[cut: 10000 more bytes]"
            assert (await call(client, "read_file", path="absent")).startswith("error: /home/user/absent")
            assert "`code` is missing" in await call(client, "run_python")
            assert re.match("(?s)error: .*ZeroDivisionError", await call(client, "run_python", code="1 / 0"))
            assert "variables are gone" in await call(client, "run_python", code="import os; os._exit(1)")
            assert (await call(client, "run_python", code="6 * 7")).startswith("42")

    asyncio.run(turn())


def test_suspension_keeps_memory_because_the_interpreter_is_a_process(delegator):
    delegator.call("run_python", code="import subprocess; child = subprocess.Popen(['sleep', '600'])")
    wait_until(lambda: delegator.states() == ["suspended"])
    assert delegator.call("run_python", code="child.poll() is None") == "True"


def test_the_sandbox_has_no_keys_and_no_network_but_by_its_own_policy(delegator, model):
    port = model.server_port
    dial = f"""import http.client
connection = http.client.HTTPConnection('model.test', {port})
connection.request('GET', '/')
connection.getresponse().status"""
    pin = "network.hosts = { 'model.test' = '127.0.0.1' }\n"
    provider = "provider = [{ name = 'g', profile = 'github', credentials.GH_TOKEN.env = 'TEST_SHOP_KEY' }]\n"
    delegator.configure(model.url, delegator.stdio, pin + provider + CORE)
    model.script = [("shop__variables", {}), ("run_bash", {"cmd": "env"}), ("run_python", {"code": dial}), "done"]
    delegator.run("delegate", "Look around")
    variables, environment, dialled = model.results()
    assert json.loads(variables) == ["TEST_SHOP_KEY"]
    assert "HOME=/home/user" in environment and "sk-" not in environment and "GH_TOKEN" not in environment
    assert "501" not in dialled and re.search("403|Error", dialled)

    entry = {"binaries": [{"path": "/**"}], "endpoints": [{"host": "model.test", "port": port}]}
    delegator.file.with_name("own.yaml").write_text(json.dumps({"version": 1, "network_policies": {"own": entry}}))
    delegator.configure(more=pin + "delegate.policy = 'own.yaml'")
    assert delegator.call("run_python", code=dial) == "501"
    delegator.configure(more=pin)
    assert "made with another `policy`" in delegator.call("run_python", code=dial)


def test_no_sandbox_reads_a_delegations_key_or_changes_its_policy(weir):
    (weir.scratch / "keys").mkdir()
    for name in ("model.key", "tool.key"):
        (weir.scratch / "keys" / name).write_text("sk-hidden")
    (weir.project / "own.yaml").write_text("version: 1\n")
    weir.configure("""
        delegate.policy = "project/own.yaml"
        delegate.model = { api = "openai", name = "m", api_key.file = "keys/model.key" }
        delegate.tool_server = [{ name = "s", command = ["true"], env.T.file = "keys/tool.key" }]""")
    script = "echo ran; cat ../keys/*; echo >>own.yaml"
    assert weir.run("sh", "-c", script, flags=["--ro", "../keys"], succeeds=False).stdout == "ran\n"
    assert (weir.project / "own.yaml").read_text() == "version: 1\n"


def test_delegate_prints_only_the_answer_and_keeps_nothing_without_a_conversation(delegator, model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = subprocess.Popen([*TOOL_SERVER, delegator.log, str(listener.fileno())], pass_fds=[listener.fileno()])
        try:
            delegator.configure(model.url, f"url = 'http://127.0.0.1:{listener.getsockname()[1]}/mcp'")
            model.script = [("shop__refund", {}), ("shop__typed", {"count": 101}), ("shop__orders", {"count": 20_000})]
            model.script += [load_and_sum, lambda total: f"\x1b[2J{total}"]
            done = delegator.run("delegate", "--tool", "shop__*", "Sum the orders")
        finally:
            server.kill()
            server.wait()
    assert done.stdout == "\ufffd[2J90000\n"
    assert "weir: waiting for shop__orders\n" in done.stderr
    assert "not permitted" in model.results()[0] and json.loads(model.results()[1])["rows"] == 101
    assert delegator.log.read_text() == "orders\n"
    assert not delegator.sandboxes() and not delegator.sql("select * from threads")


def test_a_failure_names_its_cause_and_the_sandbox_and_ledger_survive(delegator, model):
    delegator.configure(model.url, delegator.stdio, CORE + "\nlimits.model.retries = 0")
    model.script = [("shop__crash", {}), ("shop__orders", {"count": 101}), 503]
    output = delegator.run("delegate", "--thread", "t", "Sum the orders", status=1).stderr
    ((path,),) = delegator.sql("select subject from ledger where kind = 'receipt'")
    assert "the model answered with status 503" in output and path in output
    assert "shop__crash {} -> failed: the tool server `shop`" in output

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        delegator.configure(f"http://127.0.0.1:{closed.getsockname()[1]}", more="limits.model.retries = 0")
        assert re.match(
            "error: .*the model at .* cannot be reached: .*refused", delegator.call("delegate", task="Again")
        )
    assert len(json.loads(delegator.call("read_file", path=path))["results"]) == 101


def test_an_interrupted_turn_destroys_a_new_sandbox_and_keeps_a_resumed_one(delegator, model):
    delegator.configure(model.url)

    def interrupt():
        asked, released = threading.Event(), threading.Event()
        model.script = [lambda _: (asked.set(), released.wait(TIMEOUT))[1] and "late"]
        process = delegator.start("delegate", "--thread", "t", "Wait")
        assert asked.wait(TIMEOUT)
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT) == 130
        released.set()

    interrupt()
    assert (delegator.sql("select sandbox from threads"), delegator.states()) == ([("",)], [])
    delegator.call("run_python", code="x = 7")
    interrupt()
    assert delegator.states() == ["suspended"] and delegator.call("run_python", code="x") == "7"


def test_a_step_in_another_process_attaches_and_leaves_the_sandbox_running(delegator):
    assert "never opens one" in delegator.call("run_python", "--attach", code="1")
    assert not delegator.sandboxes()
    owner = start_raw_mcp_turn(delegator)
    assert [delegator.call("run_python", *flags, code="x") for flags in (["--attach"], [])] == ["7", "7"]
    assert delegator.states() == ["running"]
    owner.terminate()
    assert owner.wait(TIMEOUT) == 0
    assert "never opens one" in delegator.call("run_python", "--attach", code="1")
    assert delegator.states() == ["suspended"]


def test_a_sandbox_whose_turn_was_killed_suspends_itself(delegator):
    delegator.configure(more="limits.delegate.session = '5s'")
    owner = start_raw_mcp_turn(delegator)
    owner.kill()
    owner.wait()
    wait_until(lambda: delegator.states() == ["suspended"])
    assert delegator.call("run_python", code="x") == "7"


def test_a_skill_is_a_prompt_and_its_script_runs_in_the_sandbox_by_argv(delegator):
    skill = delegator.file.with_name("skills") / "greet"
    (skill / "scripts").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: greet\ndescription: Greets\n---\nGreet $ARGUMENTS.")
    (skill / "scripts/hello").write_text('#!/bin/sh\npwd; printf "[%s]" "$@"')
    delegator.configure(more="delegate.skills = 'skills'")

    async def turns():
        async with delegator.host("--no-sandbox") as client:
            assert [prompt.name for prompt in (await client.list_prompts()).prompts] == ["greet"]
            assert (await client.get_prompt("greet", {"arguments": "Ann"})).messages[0].content.text == "Greet Ann."
        assert not delegator.sandboxes()
        async with delegator.host() as client:
            text = (await client.get_prompt("greet")).messages[0].content.text
            directory = re.search(r"/home/user/weir_plugins/greet/0-\w+", text)[0]
            assert ".weir-digest" in await call(client, "list_files", path=directory)
            output = await call(
                client, "run_script", skill="greet", script="hello", args=["a b", "$HOME", "'; echo", ""]
            )
            assert output == f"{directory}\n[a b][$HOME]['; echo][]"

    asyncio.run(turns())


def test_conversations_are_listed_and_removed_by_owner(delegator):
    delegator.call("run_python", code="x = 1")
    assert "NameError" in delegator.call("run_python", "--owner", "bo", code="x")
    wait_until(lambda: delegator.states() == ["suspended"] * 2)
    assert re.search(r"^t +bo +\d+[sm] +\w+ +suspended$", delegator.run("thread", "ls").stdout, re.MULTILINE)
    delegator.run("thread", "rm", "t")
    assert "no conversation" in delegator.run("thread", "rm", "t", status=1).stderr
    (left,) = json.loads(delegator.run("thread", "ls", "--json").stdout)
    assert left["owner"] == "bo" and list(delegator.sandboxes()) == [left["sandbox"]]


@pytest.mark.parametrize("forget", ["update threads set updated_at = 0", "delete from threads"])
def test_a_reaper_killed_in_the_middle_of_a_removal_is_finished_by_the_next(delegator, forget):
    delegator.call("run_python", code="1")
    wait_until(lambda: delegator.states() == ["suspended"])
    delegator.sql(forget)
    delegator.configure(more="limits.delegate.session = '1s'")
    wait_until(lambda: "would remove" in delegator.run("reap", "--dry-run").stdout)
    assert "the reaper is off" in delegator.run("reap").stderr
    delegator.configure(more="limits.delegate.session = '1s'\nreaper.enabled = true")

    # Stopping the supervisor pauses the reaper between the start of the removal and its end.
    (sandbox,) = delegator.sandboxes().values()
    os.kill(sandbox["pid"], signal.SIGSTOP)
    first = delegator.start("reap")
    wait_until(lambda: delegator.states() == ["broken"])
    first.kill()
    first.wait()
    os.kill(sandbox["pid"], signal.SIGCONT)
    if delegator.sql("select * from threads"):
        assert "this conversation has been retired" in delegator.call("run_python", code="1")

    assert delegator.run("reap").stdout.startswith("removed the ")
    assert not delegator.sandboxes() and not delegator.sql("select * from threads")


def test_the_example_runs(delegator, model):
    model.script = [("run_python", {"code": "sum(sales) / len(sales)"}), echo]
    command = [Path(delegator.binary).with_name("examples") / "two_turns", delegator.binary, model.url, "m"]
    done = subprocess.run(
        command, env=delegator.environment, capture_output=True, text=True, timeout=TIMEOUT, check=True
    )
    assert "sales by day" in done.stdout and done.stdout.endswith("total: 12\n4.0\n")


def test_routing_and_trimming_save_what_the_manual_says(delegator):
    subprocess.run([ROOT / "bench/tokens", "--weir", delegator.binary], timeout=5 * TIMEOUT, check=True)


def test_mcp_serves_its_limits(delegator, model):
    delegator.configure(model.url, delegator.stdio)
    with delegator.start("mcp", "--thread", "t", "--admin", "127.0.0.1:0") as process:
        address = process.stderr.readline().split("admin on ")[1].strip()
        page = subprocess.check_output(["curl", "-fsS", "--noproxy", "*", f"http://{address}/metrics"], text=True)
        assert re.search(r'weir_limit_effective{limit="delegate\.\w+"} [1-9]', page)
        assert re.search(r'weir_limit_peak{limit="store\.\w+"} \d', page)


def test_a_reply_that_cannot_be_written_after_the_handshake_fails_the_command(delegator):
    delegator.configure()
    replies = delegator.scratch / "replies"
    # The file starts with a long hole, so that the limit on file size stops no other file.
    hole = 1 << 30
    with replies.open("ab") as output:
        output.truncate(hole)
        command = [delegator.binary, "mcp", "--thread", "t"]
        pipes = {"stdin": subprocess.PIPE, "stdout": output, "stderr": subprocess.PIPE}
        process = subprocess.Popen(command, env=delegator.environment, text=True, **pipes)
    initialize = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": HELLO}
    print(json.dumps(initialize), file=process.stdin, flush=True)
    wait_until(lambda: replies.stat().st_size > hole)
    limit = replies.stat().st_size + 10
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
    print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"}), file=process.stdin, flush=True)
    wait_until(lambda: replies.stat().st_size == limit)
    _, errors = process.communicate(timeout=TIMEOUT)
    assert process.returncode == 1
    assert "weir: cannot write to standard output: File too large" in errors
