"""`weir mcp`, `weir delegate` and the reaper, with real sandboxes and the official MCP SDK. Only the model is scripted."""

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
from delegation import TOOL_SERVER, call, until
from product import PATIENCE

ROOT = Path(__file__).resolve().parents[2]
CORE = "delegate.core_tools = ['shop__*']"
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "h", "version": "1"}}


def echo(result):
    return result


def load_and_sum(receipt):
    code = json.loads(receipt)["next_step"].split("run_python: ")[1]
    return "run_python", {"code": f"{code}\nsum(row['total'] for row in rows)"}


def open_by_hand(desk):
    """A `weir mcp` whose turn has begun, for a test to signal."""
    process = desk.start("mcp", "--thread", "t")
    python = {"name": "sandbox__run_python", "arguments": {"code": "x = 7"}}
    for number, (method, params) in enumerate([("initialize", HELLO), ("tools/call", python)]):
        message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
        print(json.dumps(message), file=process.stdin, flush=True)
        assert "result" in json.loads(process.stdout.readline())
    return process


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_second_turn_in_another_process_reuses_the_file_and_a_variable(desk, model, mode):
    desk.configure(model.url, desk.stdio)
    progress = []

    async def heard(_count, _total, message):
        progress.append(message)

    async def turn(**arguments):
        async with desk.host(mode=mode) as client:
            assert "shop__orders" in (await client.list_tools()).tools[0].description
            return await call(client, "delegate", heard, **arguments), client.instructions

    model.script = [("shop__orders", {"count": 50_000, "region": None}), load_and_sum, echo]
    assert asyncio.run(turn(task="Sum the orders", tools=["shop__orders"]))[0] == "225000"
    receipt = json.loads(model.results()[0])
    assert (receipt["status"], receipt["rows"], receipt["rows_at"]) == ("too_large_to_return", 50_000, "results")
    assert receipt["columns"] == {"id": "int = 0", "total": "int = 0", "note": 'str|null = "gift"'}
    assert "waiting for the model" in progress
    until(lambda: desk.states() == ["suspended"])
    (sandbox,) = desk.sandboxes()

    def reuse(opening):
        path = re.search(r"file: (\S+) -> 50000 JSON rows", opening)[1]
        return "run_python", {"code": f"len(rows), json.load(open('{path}'))['results'] == rows"}

    model.script = [reuse, echo]
    answer, instructions = asyncio.run(turn(task="Count them"))
    assert answer == "(50000, True)"
    assert receipt["saved_to"] in instructions
    assert desk.log.read_text() == "orders\n"
    assert desk.sql("select sandbox from threads") == [(sandbox,)]
    assert max(len(json.dumps(prompt)) for prompt in model.prompts) < 6000


def test_the_direct_tools_need_no_model_and_no_operator_file(desk):
    async def turn():
        async with desk.host() as client:
            assert len((await client.list_tools()).tools) == 5
            assert "[delegate.model]" in await call(client, "delegate", task="anything")
            assert not desk.sandboxes()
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


def test_suspension_keeps_memory_because_the_interpreter_is_a_process(desk):
    desk.call("run_python", code="import subprocess; child = subprocess.Popen(['sleep', '600'])")
    until(lambda: desk.states() == ["suspended"])
    assert desk.call("run_python", code="child.poll() is None") == "True"


def test_the_sandbox_has_no_keys_and_no_network_but_by_its_own_policy(desk, model):
    port = model.server_port
    dial = f"""import http.client
connection = http.client.HTTPConnection('model.test', {port})
connection.request('GET', '/')
connection.getresponse().status"""
    pin = "network.hosts = { 'model.test' = '127.0.0.1' }\n"
    provider = "provider = [{ name = 'g', profile = 'github', credentials.GH_TOKEN.env = 'TEST_SHOP_KEY' }]\n"
    desk.configure(model.url, desk.stdio, pin + provider + CORE)
    model.script = [("shop__variables", {}), ("run_bash", {"cmd": "env"}), ("run_python", {"code": dial}), "done"]
    desk.run("delegate", "Look around")
    variables, environment, dialled = model.results()
    assert json.loads(variables) == ["TEST_SHOP_KEY"]
    assert "HOME=/home/user" in environment and "sk-" not in environment and "GH_TOKEN" not in environment
    assert "501" not in dialled and re.search("403|Error", dialled)

    entry = {"binaries": [{"path": "/**"}], "endpoints": [{"host": "model.test", "port": port}]}
    desk.file.with_name("own.yaml").write_text(json.dumps({"version": 1, "network_policies": {"own": entry}}))
    desk.configure(more=pin + "delegate.policy = 'own.yaml'")
    assert desk.call("run_python", code=dial) == "501"
    desk.configure(more=pin)
    assert "made with another `policy`" in desk.call("run_python", code=dial)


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


def test_delegate_prints_the_answer_alone_and_keeps_nothing_without_a_thread(desk, model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = subprocess.Popen([*TOOL_SERVER, desk.log, str(listener.fileno())], pass_fds=[listener.fileno()])
        try:
            desk.configure(model.url, f"url = 'http://127.0.0.1:{listener.getsockname()[1]}/mcp'")
            model.script = [("shop__refund", {}), ("shop__typed", {"count": 101}), ("shop__orders", {"count": 20_000})]
            model.script += [load_and_sum, lambda total: f"\x1b[2J{total}"]
            done = desk.run("delegate", "--tool", "shop__*", "Sum the orders")
        finally:
            server.kill()
            server.wait()
    assert done.stdout == "\ufffd[2J90000\n"
    assert "weir: waiting for shop__orders\n" in done.stderr
    assert "not permitted" in model.results()[0] and json.loads(model.results()[1])["rows"] == 101
    assert desk.log.read_text() == "orders\n"
    assert not desk.sandboxes() and not desk.sql("select * from threads")


def test_a_failure_names_its_cause_and_the_sandbox_and_ledger_survive(desk, model):
    desk.configure(model.url, desk.stdio, CORE + "\nlimits.model.retries = 0")
    model.script = [("shop__crash", {}), ("shop__orders", {"count": 101}), 503]
    said = desk.run("delegate", "--thread", "t", "Sum the orders", status=1).stderr
    ((path,),) = desk.sql("select subject from ledger where kind = 'receipt'")
    assert "the model answered with status 503" in said and path in said
    assert "shop__crash {} -> failed: the tool server `shop`" in said

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        desk.configure(f"http://127.0.0.1:{closed.getsockname()[1]}", more="limits.model.retries = 0")
        assert re.match("error: .*the model at .* cannot be reached: .*refused", desk.call("delegate", task="Again"))
    assert len(json.loads(desk.call("read_file", path=path))["results"]) == 101


def test_an_interrupted_turn_destroys_a_new_sandbox_and_keeps_a_resumed_one(desk, model):
    desk.configure(model.url)

    def interrupt():
        asked, released = threading.Event(), threading.Event()
        model.script = [lambda _: (asked.set(), released.wait(PATIENCE))[1] and "late"]
        process = desk.start("delegate", "--thread", "t", "Wait")
        assert asked.wait(PATIENCE)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130
        released.set()

    interrupt()
    assert (desk.sql("select sandbox from threads"), desk.states()) == ([("",)], [])
    desk.call("run_python", code="x = 7")
    interrupt()
    assert desk.states() == ["suspended"] and desk.call("run_python", code="x") == "7"


def test_a_step_in_another_process_attaches_and_leaves_the_sandbox_running(desk):
    assert "never opens one" in desk.call("run_python", "--attach", code="1")
    assert not desk.sandboxes()
    owner = open_by_hand(desk)
    assert [desk.call("run_python", *flags, code="x") for flags in (["--attach"], [])] == ["7", "7"]
    assert desk.states() == ["running"]
    owner.terminate()
    assert owner.wait(PATIENCE) == 0
    assert "never opens one" in desk.call("run_python", "--attach", code="1")
    assert desk.states() == ["suspended"]


def test_a_sandbox_whose_turn_was_killed_suspends_itself(desk):
    desk.configure(more="limits.delegate.session = '5s'")
    owner = open_by_hand(desk)
    owner.kill()
    owner.wait()
    until(lambda: desk.states() == ["suspended"])
    assert desk.call("run_python", code="x") == "7"


def test_a_skill_is_a_prompt_and_its_script_runs_in_the_sandbox_by_argv(desk):
    skill = desk.file.with_name("skills") / "greet"
    (skill / "scripts").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: greet\ndescription: Greets\n---\nGreet $ARGUMENTS.")
    (skill / "scripts/hello").write_text('#!/bin/sh\npwd; printf "[%s]" "$@"')
    desk.configure(more="delegate.skills = 'skills'")

    async def turns():
        async with desk.host("--no-sandbox") as client:
            assert [prompt.name for prompt in (await client.list_prompts()).prompts] == ["greet"]
            assert (await client.get_prompt("greet", {"arguments": "Ann"})).messages[0].content.text == "Greet Ann."
        assert not desk.sandboxes()
        async with desk.host() as client:
            text = (await client.get_prompt("greet")).messages[0].content.text
            directory = re.search(r"/home/user/weir_plugins/greet/0-\w+", text)[0]
            assert ".weir-digest" in await call(client, "list_files", path=directory)
            said = await call(client, "run_script", skill="greet", script="hello", args=["a b", "$HOME", "'; echo", ""])
            assert said == f"{directory}\n[a b][$HOME]['; echo][]"

    asyncio.run(turns())


def test_threads_are_listed_and_removed_by_owner(desk):
    desk.call("run_python", code="x = 1")
    assert "NameError" in desk.call("run_python", "--owner", "bo", code="x")
    until(lambda: desk.states() == ["suspended"] * 2)
    assert re.search(r"^t +bo +\d+[sm] +\w+ +suspended$", desk.run("thread", "ls").stdout, re.MULTILINE)
    desk.run("thread", "rm", "t")
    assert "no conversation" in desk.run("thread", "rm", "t", status=1).stderr
    (left,) = json.loads(desk.run("thread", "ls", "--json").stdout)
    assert left["owner"] == "bo" and list(desk.sandboxes()) == [left["sandbox"]]


@pytest.mark.parametrize("forget", ["update threads set updated_at = 0", "delete from threads"])
def test_a_reaper_killed_in_the_middle_of_a_removal_is_finished_by_the_next(desk, forget):
    desk.call("run_python", code="1")
    until(lambda: desk.states() == ["suspended"])
    desk.sql(forget)
    desk.configure(more="limits.delegate.session = '1s'")
    until(lambda: "would remove" in desk.run("reap", "--dry-run").stdout)
    assert "the reaper is off" in desk.run("reap").stderr
    desk.configure(more="limits.delegate.session = '1s'\nreaper.enabled = true")

    # A supervisor that is stopped holds the pass between the start of the removal and its end.
    (sandbox,) = desk.sandboxes().values()
    os.kill(sandbox["pid"], signal.SIGSTOP)
    first = desk.start("reap")
    until(lambda: desk.states() == ["broken"])
    first.kill()
    first.wait()
    os.kill(sandbox["pid"], signal.SIGCONT)
    if desk.sql("select * from threads"):
        assert "this conversation has been retired" in desk.call("run_python", code="1")

    assert desk.run("reap").stdout.startswith("removed the ")
    assert not desk.sandboxes() and not desk.sql("select * from threads")


def test_the_example_runs(desk, model):
    model.script = [("run_python", {"code": "sum(sales) / len(sales)"}), echo]
    command = [Path(desk.binary).with_name("examples") / "two_turns", desk.binary, model.url, "m"]
    said = subprocess.run(command, env=desk.environment, capture_output=True, text=True, timeout=PATIENCE, check=True)
    assert "sales by day" in said.stdout and said.stdout.endswith("total: 12\n4.0\n")


def test_routing_and_trimming_save_what_the_manual_says(desk):
    subprocess.run([ROOT / "bench/tokens", "--weir", desk.binary], timeout=5 * PATIENCE, check=True)


def test_mcp_serves_its_limits(desk, model):
    desk.configure(model.url, desk.stdio)
    with desk.start("mcp", "--thread", "t", "--admin", "127.0.0.1:0") as process:
        address = process.stderr.readline().split("admin on ")[1].strip()
        page = subprocess.check_output(["curl", "-fsS", "--noproxy", "*", f"http://{address}/metrics"], text=True)
        assert re.search(r'weir_limit_effective{limit="delegate\.\w+"} [1-9]', page)
        assert re.search(r'weir_limit_peak{limit="store\.\w+"} \d', page)


def test_a_reply_that_cannot_be_written_after_the_handshake_fails_the_command(desk):
    desk.configure()
    replies = desk.scratch / "replies"
    # The file starts with a long hole, so that the limit on file size stops no other file.
    hole = 1 << 30
    with replies.open("ab") as output:
        output.truncate(hole)
        command = [desk.binary, "mcp", "--thread", "t"]
        pipes = {"stdin": subprocess.PIPE, "stdout": output, "stderr": subprocess.PIPE}
        process = subprocess.Popen(command, env=desk.environment, text=True, **pipes)
    initialize = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": HELLO}
    print(json.dumps(initialize), file=process.stdin, flush=True)
    until(lambda: replies.stat().st_size > hole)
    limit = replies.stat().st_size + 10
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
    print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"}), file=process.stdin, flush=True)
    until(lambda: replies.stat().st_size == limit)
    _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 1
    assert "weir: cannot write to standard output: File too large" in errors
