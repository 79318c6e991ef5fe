"""Tests the behaviour that long-lived sandboxes must have on every backend."""

import fcntl
import json
import os
import pty
import random
import re
import select
import signal
import stat
import struct
import subprocess
import termios
from concurrent.futures import ThreadPoolExecutor

from harness import TIMEOUT, wait_until
from origin import HOST, OTHER_HOST
from sandboxes import SUSPENDED, TIMED_OUT, UNKNOWN, UNREACHABLE, Sandboxes, descendants, install_and_import, is_alive

OUTPUT_BYTES, FILE_BYTES, MIB = 64 << 10, 1 << 20, 1 << 20
FETCH = """
import urllib.error, urllib.request
def fetch(url, data=None):
    try:
        return urllib.request.urlopen(url, data).read().decode()
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return "refused"
"""


def test_python_keeps_its_state_and_gives_each_part_of_a_result(sandbox):
    first = sandbox.python(
        "import os, sys\nx = 6\nprint('out')\nprint('err', file=sys.stderr)\nos.system('echo child')\nx"
    )
    assert [first[part] for part in ("stdout", "stderr", "value", "traceback")] == ["out\nchild\n", "err\n", "6", None]
    assert sandbox.run("python", stdin="x * 7").stdout == b"42\n"
    assert sandbox.value("os.getcwd(), os.environ['HOME']") == "('/home/user', '/home/user')"
    failed = sandbox.run("python", stdin="def f():\n    return 1 / 0\nf()", status=1).stderr
    assert "return 1 / 0" in failed and "ZeroDivisionError" in failed and "<string>" not in failed
    for code, error in [
        ("x = (", "SyntaxError"),
        ("input()", "EOFError"),
        ("sys.exit(3)", "SystemExit"),
        ("\0", "null"),
    ]:
        assert error in sandbox.python(code)["traceback"]
    assert sandbox.value("") is None
    assert (
        sandbox.value("import pickle\nclass Own: pass\ntype(pickle.loads(pickle.dumps(Own()))).__name__, x")
        == "('Own', 6)"
    )


def test_bash_gives_its_streams_and_status_and_leaves_a_server_running(sandbox):
    result = sandbox.bash("pwd; cat; echo err >&2; sleep 1000 & echo $! >sleeper; exit 7")
    assert (result["stdout"], result["stderr"], result["status"]) == ("/home/user\n", "err\n", 7)
    sandbox.run("bash", stdin="kill $(<sleeper)")
    sandbox.run("bash", stdin="kill -9 $$", status=137)


def test_a_script_may_be_longer_than_a_command_line(sandbox):
    result = sandbox.bash(f"cat\nwc -c <<'END'\n{'x' * 200_000}\nEND\nexit 7")
    assert (result["stdout"], result["stderr"], result["status"]) == ("200001\n", "", 7)


def test_files_are_written_read_and_listed_byte_for_byte(sandbox):
    content = bytes(range(256)) + random.randbytes(300_000)
    sandbox.write("made/on the way/é\n.bin", content)
    sandbox.write("/home/user/made/empty", b"")
    assert sandbox.read("/home/user/made/on the way/é\n.bin") == content and sandbox.read("made/empty") == b""
    sandbox.run("bash", stdin="cd made; ln -s empty link; mkfifo pipe")
    listed = [(entry["name"], entry["kind"]) for entry in sandbox.files("made")["entries"]]
    assert listed == [("empty", "file"), ("link", "link"), ("on the way", "directory"), ("pipe", "other")]
    assert sandbox.files("made/on the way")["entries"] == [{"name": "é\n.bin", "kind": "file", "size": len(content)}]
    for verb, path, output in [
        ("read", "absent", "absent: No such file"),
        ("read", "made", "Is a directory"),
        ("read", "made/pipe", "not supported"),
        ("read", "/dev/zero", "not supported"),
        ("write", "made", "Is a directory"),
        ("files", "made/empty", "Not a directory"),
    ]:
        assert output in sandbox.run(verb, path, status=1).stderr


def test_a_link_that_points_out_reaches_nothing_of_the_host(sandbox, tmp_path):
    (tmp_path / "secret").write_text("the host's")
    sandbox.run("bash", stdin=f"ln -s {tmp_path} out; ln -s ../../../../../../..{tmp_path}/secret up")
    for verb, path in [("read", "out/secret"), ("read", "up"), ("read", tmp_path / "secret"), ("files", "out")]:
        assert sandbox.run(verb, path, status=1).stdout == b""
    for path in ("up", "out/new"):
        sandbox.run("write", path, stdin="the sandbox's", status=None)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("secret", "the host's")]


def test_output_is_truncated_at_its_limit(sandbox):
    for more in (0, 1):
        result = sandbox.python(f"print(end='x' * {OUTPUT_BYTES + more})")
        assert (result["stdout"], result["cut"]["stdout"]) == ("x" * OUTPUT_BYTES, more)
    flood = sandbox.python(f"import sys\nfor _ in range(32): sys.stderr.write('e' * {MIB})\n'v' * {MIB}")
    assert (len(flood["stderr"]), flood["cut"]["stderr"]) == (OUTPUT_BYTES, 32 * MIB - OUTPUT_BYTES)
    assert (len(flood["value"]), flood["cut"]["value"]) == (OUTPUT_BYTES, MIB + 2 - OUTPUT_BYTES)
    assert len(sandbox.python(f"raise ValueError('t' * {MIB})")["traceback"]) == OUTPUT_BYTES
    endless = sandbox.run("bash", "--timeout", "2s", stdin="yes", status=TIMED_OUT)
    assert len(endless.stdout) <= OUTPUT_BYTES and "timed out" in endless.stderr
    assert "backend.output_bytes" in sandbox.run("bash", stdin=f"head -c {MIB} /dev/zero").stderr
    assert sandbox.python("print('next')")["stdout"] == "next\n"


def test_a_file_is_bounded_for_each_operation(sandbox):
    content = random.randbytes(FILE_BYTES)
    sandbox.write("full", content)
    for arguments in (["write", "full"], ["python"]):
        assert "backend.file_bytes (1MiB)" in sandbox.run(*arguments, stdin=b"#" * (FILE_BYTES + 1), status=1).stderr
    sandbox.run("bash", stdin="cat full full >longer; echo >>longer")
    assert sandbox.read("longer") == content * 2 + b"\n"


def test_a_long_listing_says_how_much_it_left_out(sandbox):
    sandbox.value("import os\nos.mkdir('many')\nfor n in range(1001): open(f'many/{n:04}', 'w').close()")
    listing = sandbox.files("many")
    assert (len(listing["entries"]), listing["entries"][-1]["name"], listing["cut"]) == (1000, "0999", 1)


def test_a_timeout_interrupts_and_keeps_the_variables(sandbox):
    sandbox.value("import time\nkept = 1")
    done = sandbox.run("python", "--timeout", "1s", stdin="time.sleep(1000)", status=TIMED_OUT)
    assert "KeyboardInterrupt" in done.stderr and "interrupted; the variables are kept" in done.stderr
    after = sandbox.python("kept")
    assert (after["value"], after["restarted"]) == ("1", False)
    assert sandbox.bash("sleep 1000", "--timeout", "1s")["ending"] == "interrupted"


def test_code_that_ignores_the_interrupt_is_killed(sandbox):
    sandbox.value("import signal, time\nlost = 1")
    stubborn = "signal.signal(signal.SIGINT, signal.SIG_IGN)\nprint('so far')\ntime.sleep(1000)"
    with ThreadPoolExecutor() as pool:
        shell = pool.submit(sandbox.bash, "trap '' INT; sleep 1000", "--timeout", "3s")
        done = sandbox.run("python", "--timeout", "3s", stdin=stubborn, status=TIMED_OUT)
    assert done.stdout == b"so far\n" and "killed; the variables are gone" in done.stderr
    assert shell.result()["ending"] == "killed"
    after = sandbox.python("lost")
    assert after["restarted"] and "NameError" in after["traceback"]


def test_a_dead_interpreter_is_restarted_and_says_so(sandbox):
    assert "died; the variables are gone" in sandbox.run("python", stdin="import os\nos._exit(0)", status=1).stderr
    pid = sandbox.python("import os\nos.getpid()")
    assert pid["restarted"] and not sandbox.python("1")["restarted"]
    sandbox.run("bash", stdin=f"kill -9 {pid['value']}")
    between = sandbox.run("python", stdin="2")
    assert between.stdout == b"2\n" and "variables of earlier calls are gone" in between.stderr


def test_parallel_calls_overlap_and_keep_their_own_results(sandbox):
    sandbox.value("count = 0")
    # Each shell ends only once all have begun.
    meet = "mkdir -p met; touch met/{0}; until set -- met/*; [ $# = 6 ]; do sleep 0.1; done; echo {0}"
    with ThreadPoolExecutor(24) as pool:
        shells = [pool.submit(sandbox.bash, meet.format(n)) for n in range(6)]
        wait_until(lambda: all(sandbox.has(f"met/{n}") for n in range(6)))
        cells = [pool.submit(sandbox.python, f"print({n})\ncount += 1") for n in range(12)]
        writes = [pool.submit(sandbox.write, "contested", bytes([n]) * 100_000) for n in range(12)]
    assert [call.result()["stdout"] for call in shells + cells] == [f"{n}\n" for n in (*range(6), *range(12))]
    assert [write.result() for write in writes] == [None] * 12
    content = sandbox.read("contested")
    assert sandbox.value("count") == "12" and content == content[:1] * 100_000


def test_a_busy_interpreter_blocks_only_python_and_a_disconnect_frees_it(sandbox):
    busy = sandbox.start("python")
    busy.stdin.write(b"import time\nheld = 1\nopen('busy', 'w').close()\ntime.sleep(1000)")
    busy.stdin.close()
    wait_until(lambda: sandbox.has("busy"))
    assert sandbox.python("held = 2", "--timeout", "200ms")["ending"] == "not_started"
    busy.kill()
    busy.wait()
    assert sandbox.value("held") == "1"


def test_https_is_allowed_and_denied_by_the_policy(sandbox):
    url, seen = sandbox.origin.url, len(sandbox.origin.seen)
    assert sandbox.value(f"{FETCH}fetch('{url}/allowed')") == "'hello'"
    assert sandbox.value(f"fetch('{url}/denied', b'posted')") == "403"
    assert sandbox.value(f"fetch('{url.replace(HOST, OTHER_HOST)}/unlisted')") in ("403", "'refused'")
    assert sandbox.origin.seen[seen:] == [("GET", "/allowed")]
    log = sandbox.sandboxes.weir.scratch / "audit.log"
    wait_until(lambda: all(word in log.read_text() for word in ("/allowed", "/denied", OTHER_HOST, sandbox.id)))


def test_a_variable_a_file_and_trust_survive_repeated_suspension(sandbox):
    sandbox.value(f"{FETCH}turns = []")
    for turn in range(3):
        sandbox.value(f"turns.append({turn})")
        sandbox.write(f"turn{turn}", str(turn))
        sandbox.run("suspend")
        sandbox.run("suspend")
        assert sandbox.listed()["state"] == "suspended"
        assert "weir sandbox resume" in sandbox.run("python", stdin="turns.clear()", status=SUSPENDED).stderr
        assert sandbox.run("resume").stderr == sandbox.run("resume").stderr == ""
        assert sandbox.listed()["state"] == "running"
        assert sandbox.value(f"fetch('{sandbox.origin.url}')") == "'hello'"
    assert sandbox.value("turns") == "[0, 1, 2]"
    assert [sandbox.read(f"turn{turn}") for turn in range(3)] == [b"0", b"1", b"2"]


def test_suspending_interrupts_a_call_under_way_and_refuses_the_next(sandbox):
    with ThreadPoolExecutor() as pool:
        code = "import time\nbefore = 1\nprint('so far')\nopen('under way', 'w').close()\ntime.sleep(1000)"
        call = pool.submit(sandbox.run, "python", "--json", stdin=code, status=TIMED_OUT)
        script = pool.submit(
            sandbox.run, "bash", stdin="echo so far; : >'shell under way'; sleep 1000", status=TIMED_OUT
        )
        wait_until(lambda: sandbox.has("under way") and sandbox.has("shell under way"))
        sandbox.run("suspend")
    refused = sandbox.run("python", stdin="before = 2", status=SUSPENDED)
    sandbox.run("resume")
    result = json.loads(call.result().stdout)
    assert (result["ending"], result["suspended"], result["stdout"]) == ("interrupted", True, "so far\n")
    assert script.result().stdout == b"so far\n" and "suspended, and the script was" in script.result().stderr
    assert "is suspended" in refused.stderr and sandbox.value("before") == "1"


def test_a_timeout_above_the_limit_is_rejected_and_its_hint_works(sandbox, weir):
    output = sandbox.run("python", "--timeout", "10m", stdin="ran = True", status=1).stderr
    assert "10m" in output and "5m" in output and sandbox.value("'ran' in globals()") == "False"
    assert sandbox.python("1", "--timeout", "5m")["value"] == "1"
    weir.configure("[limits]\n" + re.search(r'`("backend.operation_timeout" = .*?)`', output)[1])
    with Sandboxes(weir, "native") as sandboxes:
        assert sandboxes.create().python("1", "--timeout", "10m")["value"] == "1"


def test_what_pip_installs_can_be_imported(sandbox):
    sandbox.value("import sys")
    install_and_import(sandbox)


def test_git_is_told_to_speak_http1(sandbox):
    names = "'GIT_CONFIG_COUNT', 'GIT_CONFIG_KEY_0', 'GIT_CONFIG_VALUE_0'"
    assert sandbox.value(f"import os; [os.environ[name] for name in ({names})]") == "['1', 'http.version', 'HTTP/1.1']"


def test_output_that_cannot_be_written_fails_the_command(sandbox):
    sandbox.write("some", "text")
    for arguments, status in [(["python"], 1), (["bash"], 125), (["read", "some"], 1), (["exec", "echo", "x"], 125)]:
        with open("/dev/full", "w") as full:
            process = sandbox.start(*arguments, stdout=full)
            output = process.communicate(b"echo x" if arguments == ["bash"] else b"1", TIMEOUT)[1]
        assert process.returncode == status and b"No space left" in output, arguments


def test_exec_relays_streams_status_and_signals(sandbox):
    content = random.randbytes(2 * MIB)
    done = sandbox.run("exec", "--", "sh", "-c", "cat; test -t 0 || echo piped >&2; exit 9", stdin=content, status=9)
    assert done.stdout == content and done.stderr == "piped\n"
    assert "absent" in sandbox.run("exec", "--", "absent", status=127).stderr
    sandbox.run("exec", "--", "/etc/passwd", status=126)
    waiting = sandbox.start("exec", "--", "sh", "-c", "trap 'exit 42' TERM; echo ready; while :; do sleep 0.1; done")
    assert waiting.stdout.readline() == b"ready\n"
    waiting.terminate()
    assert waiting.wait(TIMEOUT) == 42


def test_exec_has_a_terminal_when_there_is_one(sandbox):
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 31, 97, 0, 0))
    modes, shown = termios.tcgetattr(theirs), b""
    code = "import os, time\nprint(*os.get_terminal_size())\ntry:\n print(input() * 2)\n time.sleep(1000)\nfinally: os._exit(6)"
    process = sandbox.start("exec", "--", "python3", "-c", code, stdin=theirs, stdout=theirs, stderr=theirs)
    for expected, keys in [(b"97 31", b"ab\r"), (b"abab", b"\x03")]:
        while expected not in shown:
            assert select.select([ours], [], [], TIMEOUT)[0], shown
            shown += os.read(ours, 4096)
        os.write(ours, keys)
    assert process.wait(TIMEOUT) == 6 and termios.tcgetattr(theirs) == modes
    os.close(ours)
    os.close(theirs)


def test_only_its_owner_can_open_the_control_socket(sandbox):
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (sandbox.directory, sandbox.directory / "control")]
    assert modes == [0o700, 0o600]
    sandbox.run("exec", "--", "test", "-e", sandbox.directory, status=1)
    # A process in a sandbox would appear as the owner's uid in another user namespace.
    command = ["unshare", "--map-root-user", *sandbox.sandboxes.command("read", sandbox.id, "any")]
    done = subprocess.run(
        command, check=False, env=sandbox.sandboxes.weir.environment, capture_output=True, text=True, timeout=TIMEOUT
    )
    assert done.returncode == UNREACHABLE and "only its owner" in done.stderr


def test_an_unknown_id_is_not_an_unreachable_one_and_a_crash_starts_cold(sandboxes):
    for name in ("0123456789ab", "../sandboxes", ""):
        for verb in ("python", "suspend", "resume", "rm"):
            assert "no sandbox has the id" in sandboxes.run(verb, name, status=UNKNOWN).stderr
    sandbox = sandboxes.create("--tag", "thread=a b", "--env", "GREETING=hi")
    assert (sandbox.listed()["backend"], sandbox.listed()["tags"]) == (sandboxes.backend, {"thread": "a b"})
    sandbox.write("kept", "whole")
    assert not sandbox.python("variable = 1")["restarted"]
    sandbox.crash()
    assert sandbox.listed()["state"] == "stopped"

    config = sandboxes.weir.scratch / "config.toml"
    config.rename(config.with_suffix(".away"))
    assert "config.toml" in sandbox.run("resume", status=UNREACHABLE).stderr
    config.with_suffix(".away").rename(config)
    cold = sandbox.run("python", "--json", stdin="import os\nos.environ['GREETING'], 'variable' in dir()")
    result = json.loads(cold.stdout)
    assert "started cold" in cold.stderr and (result["value"], result["restarted"]) == ("('hi', False)", True)
    assert sandbox.read("kept") == b"whole"


def test_a_sandbox_that_cannot_be_made_leaves_nothing(sandboxes):
    (sandboxes.weir.project / "bad.yaml").write_text("version: 1\nnonsense: true\n")
    assert "bad.yaml:2" in sandboxes.run(*sandboxes.create_arguments("--policy", "bad.yaml"), status=1).stderr
    assert sandboxes.ls() == {}


def test_an_idle_sandbox_suspends_itself(sandboxes):
    sandbox = sandboxes.create("--suspend-after", "1s")
    wait_until(lambda: sandbox.listed()["state"] == "suspended")
    assert sandbox.run("resume").stderr == ""


def test_rm_kills_a_supervisor_that_does_not_answer(sandboxes, tmp_path):
    (tmp_path / "bystander").mkdir(0o755)
    (tmp_path / "bystander/file").touch()
    sandbox = sandboxes.create()
    sandbox.value(
        f"import os\nos.symlink('{tmp_path}/bystander', 'out')\nfor _ in range(2100): os.mkdir('d'); os.chdir('d')"
    )
    sandbox.run("bash", stdin="chmod 0 d/d d")
    pid = sandbox.listed()["pid"]
    processes = [pid, *descendants(pid)]
    os.kill(pid, signal.SIGSTOP)
    sandbox.run("rm")
    wait_until(lambda: not any(map(is_alive, processes)))
    assert list(sandboxes.directory.iterdir()) == [] and (tmp_path / "bystander/file").exists()
    sandbox.run("rm", status=UNKNOWN)


def test_memory_has_a_ceiling(sandboxes):
    sandbox = sandboxes.create(limits={"resources.memory": "384MiB"})
    assert sandbox.value(f"len(b'x' * {32 * MIB})") == str(32 * MIB)
    past = sandbox.python(f"len(b'x' * {385 * MIB})")
    assert past["ending"] == "died" or "MemoryError" in past["traceback"]
    assert sandbox.value("1") == "1"


def test_processors_have_a_ceiling(sandboxes):
    sandbox = sandboxes.create(limits={"resources.cpus": 1})
    quota = sandbox.directory / "cgroup/cpu.max"
    if sandboxes.backend == "native" and quota.exists():
        assert quota.read_text() == "100000 100000\n"
    else:
        assert sandbox.bash("nproc")["stdout"] == "1\n"


def test_processes_have_a_ceiling(sandboxes):
    sandbox = sandboxes.create(limits={"resources.processes": 32})
    code = "import subprocess\nmade = []\nfor _ in range(33): made.append(subprocess.Popen(['sleep', '1000']))"
    assert "BlockingIOError" in sandbox.python(code)["traceback"]
    assert 20 <= int(sandbox.value("len(made)")) < 32
    sandbox.write("still", "reachable")
    sandbox.value("for one in made: one.kill(); one.wait()")
    assert sandbox.bash("cat still")["stdout"] == "reachable"


def test_the_disk_has_a_ceiling(sandboxes):
    sandbox = sandboxes.create(limits={"resources.disk": "64MiB"})
    sandbox.run("bash", stdin=f"head -c {16 * MIB} /dev/zero >file")
    past = sandbox.run("bash", stdin=f"head -c {64 * MIB + 1} /dev/zero >file", status=1).stderr
    assert "File too large" in past or "No space left" in past
    sandbox.run("bash", stdin="rm file; echo again >file")


def test_a_sandbox_reports_its_limits_with_no_listener(sandboxes):
    sandbox = sandboxes.create(limits={"backend.output_bytes": "1KiB"})
    assert "backend.output_bytes" in sandbox.run("python", stdin="print('x' * 2000)").stderr
    command = [sandboxes.weir.binary, "top", sandbox.id, "--metrics"]
    page = subprocess.check_output(command, env=sandboxes.weir.environment, text=True)
    assert 'weir_limit_effective{limit="backend.output_bytes"} 1024\n' in page
    assert 'weir_limit_peak{limit="backend.operations"} 1\n' in page
