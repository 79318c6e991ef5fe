"""Tests that a real VM's changes are copied back in full, or else stay on its disk for `weir recover`.

The unit tests in sandbox/vm/src/copy_back cover the same code far more widely, without booting a VM.
"""

import os
import random
import re
import signal
import subprocess

import pytest
from harness import TIMEOUT, wait_until
from sandboxes import children, link_default_image

VM = ["--backend", "vm"]
FULL = bool(os.environ.get("WEIR_TEST_FULL"))
GIT = "git -c user.name=someone -c user.email=someone@example.test"
DATA = [f"{number}\n" for number in range(1, 21)]


@pytest.fixture
def weir(weir):
    """Extends the `weir` fixture with a repository that has 20 files in `data`, and two branches besides `main`."""
    link_default_image(weir)
    shell(
        weir,
        f"""git init -qb main; mkdir data; for n in $(seq 20); do echo $n >data/$n; done; echo old >file
        git add .; {GIT} commit -qm first; git branch other
        git branch unpushed $({GIT} commit-tree -m unpushed -p main main^{{tree}})""",
    )
    return weir


def shell(weir, script):
    done = subprocess.run(["sh", "-ec", script], cwd=weir.project, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def data(directory):
    return [(directory / str(number)).read_text() for number in range(1, 21)]


def recover(weir, *arguments, prefix=(), status=0):
    command = [*prefix, weir.binary, "recover", *arguments]
    done = subprocess.run(command, env=weir.environment, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    assert status in (None, done.returncode), done.stderr
    return done


def hinted_id(output):
    found = re.search(r"`weir recover (\w+)`", output)
    assert found, output
    return found[1]


def start_and_wait(weir, script, flags=()):
    """Starts a run, and returns once `script` is done. The command then waits for a line."""
    process = weir.start("sh", "-ec", f"{script}\necho ready; read _", flags=[*VM, *flags])
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    return process


def test_a_repository_that_both_sides_changed_keeps_every_file_and_commit(weir):
    toolchain = weir.scratch / "toolchain"
    for name in ("bin/tool", "pyvenv.cfg", "share/asked/file"):
        (toolchain / name).parent.mkdir(parents=True, exist_ok=True)
        (toolchain / name).write_text("from the toolchain\n")
    (weir.scratch / "link").symlink_to(toolchain / "share/asked")
    # A sandbox could have left this, and weir runs that program on the host.
    planted = weir.project / ".venv/bin/mke2fs"
    planted.parent.mkdir(parents=True)
    planted.write_text("#!/bin/sh\nexit 1\n")
    planted.chmod(0o755)
    home = weir.project.parent
    (home / "ignore").write_text("passwords\n")
    (home / ".gitconfig").write_text("[core]\nexcludesFile = ~/ignore\n[alias]\nsave = commit -qm guest\n")
    weir.environment |= {"HOME": str(home), "XDG_CONFIG_HOME": str(home / ".config"), "GIT_AUTHOR_NAME": "passed"}
    shell(weir, "git remote add origin https://someone:the-secret@example.test/repo")
    weir.environment["PATH"] = f"{planted.parent}:{toolchain}/bin:{weir.environment['PATH']}"
    script = f"""mv data zdata; git add -A data zdata; {GIT} save; git gc -q; truncate -s 9G .img
        git init -q ../beside; git check-ignore -q passwords; if grep -r the-secret .git/config; then exit 1; fi
        cat {toolchain}/share/asked/file {weir.scratch}/link/file >seen"""
    process = start_and_wait(weir, script, ["--ro", weir.scratch / "link"])
    shell(weir, "git branch -qD other")
    output = process.communicate("\n", TIMEOUT)[1]

    assert process.returncode == 0, output
    assert data(weir.project / "zdata") == DATA and not (weir.project / "data").exists()
    hole = (weir.project / ".img").stat()
    assert (hole.st_size, hole.st_blocks) == (9 << 30, 0)
    assert (weir.project / "seen").read_text() == "from the toolchain\n" * 2
    assert "the-secret" in shell(weir, "git config remote.origin.url")
    assert shell(weir, "git fsck; git branch --format='%(subject)'") == "first\nunpushed\n"
    assert shell(weir, re.search("`(git for-each-ref .*?)`", output)[1] + " --format='%(authorname)'") == "passed\n"
    assert 'beside" was made' in output and "--rw" in output
    assert os.listdir(weir.scratch / "state/vm-runs") == []


@pytest.mark.parametrize("seed", range(4 if FULL else 1))
def test_a_killed_run_is_recovered_even_if_the_recovery_is_killed_too(weir, seed):
    process = start_and_wait(
        weir, f"mv data zdata; echo new | tee file >.envrc; git add -A; {GIT} commit -qm guest; git gc -q; sync"
    )
    (qemu,) = [pid for pid in children(process.pid) if "qemu" in os.readlink(f"/proc/{pid}/exe")]
    os.kill(qemu if seed % 2 else process.pid, signal.SIGKILL)
    assert process.wait(TIMEOUT) == (125 if seed % 2 else -signal.SIGKILL)
    assert data(weir.project / "data") == DATA
    run = hinted_id(weir.run("true").stderr)
    assert run in recover(weir).stdout

    step = random.Random(seed).randrange(3, 25)
    tracer = ["strace", "-o", "/dev/null", "-e", "trace=/^rename", "-e", f"inject=/^rename:signal=KILL:when={step}"]
    recover(weir, run, prefix=tracer, status=-signal.SIGKILL)
    assert data(weir.project / "data") == DATA
    shell(weir, "git fsck; echo host >other")

    output = recover(weir, run).stderr
    assert data(weir.project / "zdata") == DATA and "left" not in output and "weir: .envrc " in output
    assert (
        shell(weir, "git fsck; git status -s --ignored; git log --format=%s; cat file")
        == "?? other\nguest\nfirst\nnew\n"
    )
    assert [file.read_text() for file in (weir.scratch / "state/conflicts").rglob("file")] == ["old\n"]
    assert os.listdir(weir.scratch / "state/vm-runs") == []


def test_a_full_disk_under_the_guest_fails_the_run_and_changes_no_file(weir):
    runs = weir.scratch / "state/vm-runs"
    runs.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48M", "tmpfs", runs], check=True)
    try:
        script = "echo new >file; sync; head -c 64M /dev/zero | tr '\\0' x >data/1; sync"
        process = weir.start("sh", "-c", script, flags=VM)
        output = process.communicate(timeout=TIMEOUT)[1]
        assert process.returncode == 125 and "No space left on device" in output, output
        assert shell(weir, "git status -s --ignored") == ""
        if FULL:
            subprocess.run(["mount", "-o", "remount,size=256M", runs], check=True)
            recover(weir, hinted_id(output))
            assert (weir.project / "file").read_text() == "new\n"
            assert "1\n" in [file.read_text() for file in (weir.scratch / "state/conflicts").rglob("data/1")]
        else:
            recover(weir, "--discard", hinted_id(output))
        assert os.listdir(runs) == []
    finally:
        subprocess.run(["umount", "--lazy", runs], check=True)


@pytest.mark.parametrize("fault", ["limit", "interrupt", "output"] if FULL else ["limit"])
def test_a_copy_or_an_output_that_fails_reaches_the_exit_status(weir, fault):
    command = "git gc -q; mv data zdata; mkdir many; cd many; seq 300 | xargs touch"
    if fault == "output":
        with open("/dev/full", "w") as full:
            arguments = weir._command("run", *VM, "--", "sh", "-c", f"{command}; echo done")
            streams = {"stdin": subprocess.DEVNULL, "stdout": full, "stderr": subprocess.PIPE}
            done = subprocess.run(arguments, cwd=weir.project, env=weir.environment, check=False, **streams)
        assert done.returncode == 125 and b"No space left on device" in done.stderr
        assert data(weir.project / "zdata") == DATA
        return
    if fault == "limit":
        weir.configure('[limits]\n"vm.tree_entries" = 300')
    process = start_and_wait(weir, command + ("; head -c 200M /dev/zero >../large" if fault == "interrupt" else ""))
    process.stdin.write("\n")
    process.stdin.flush()
    if fault == "interrupt":
        wait_until(lambda: list(weir.project.glob(".weir-staging-*")))
        process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=TIMEOUT)[1]
    assert process.returncode == 125 and "Your files are as they were" in output, output
    assert shell(weir, "git fsck; git status -s --ignored") == ""
    if FULL:
        recover(weir, hinted_id(output))
        assert data(weir.project / "zdata") == DATA and len(os.listdir(weir.project / "many")) == 300


def test_an_id_that_names_no_run_is_an_error(weir):
    for name in ("0123456789ab", "../images"):
        assert "no VM run" in recover(weir, "--discard", name, status=1).stderr
