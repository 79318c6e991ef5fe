"""Tests how weir identifies the program behind a connection, and how binary rules match it."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

from harness import TIMEOUT, rest
from origin import HOST

CURL, BASH, CAT = (Path(shutil.which(name)).resolve() for name in ("curl", "bash", "cat"))


def test_a_rule_for_a_link_matches_its_target_from_the_first_connection(weir, origin):
    (weir.project / "one").symlink_to(CURL)
    (weir.project / "two").symlink_to("one")
    weir.policy(rest(origin.port), binaries=[weir.project / "two"])
    assert weir.run("./two", "-sS", origin.url).stdout == "hello"
    caller = weir.audit()[-1]["actor"]["process"]
    assert (caller["name"], caller["file"]["hashes"][0]["value"]) == (
        str(CURL),
        hashlib.sha256(CURL.read_bytes()).hexdigest(),
    )


def test_rights_come_from_the_executable_or_an_ancestor_and_never_from_argv(weir, origin):
    shutil.copy("/bin/bash", weir.project / "agent")
    weir.policy(rest(origin.port), binaries=[weir.project / "agent"])
    assert weir.run("./agent", "-c", f"sh -c 'curl -sS {origin.url}; true'; true").stdout == "hello"
    posing = weir.run("bash", "-c", f"exec -a {weir.project}/agent curl -sS {origin.url}")
    assert json.loads(posing.stdout)["reason"] == "binary_not_listed"
    assert f'add `- path: "{CURL}"`' in posing.stderr


def test_a_program_that_changes_loses_its_rights(weir, origin):
    shutil.copy(CURL, weir.project / "tool")
    weir.policy(rest(origin.port), binaries=[weir.project / "tool"])
    done = weir.run("sh", "-c", f"./tool -sS {origin.url}; echo >>tool; ./tool -sS {origin.url}")
    assert done.stdout.startswith("hello{") and "has changed on disk" in done.stderr
    assert len(origin.seen) == 1


def test_hashing_a_huge_program_does_not_block_other_callers(weir, origin):
    huge = shutil.copy(CURL, weir.project / "huge")
    with open(huge, "r+b") as file:
        file.truncate(1 << 40)
    weir.configure('limits."identity.lookup" = "1m"')
    weir.policy(rest(origin.port), binaries=[CURL, huge])
    script = f"""for n in 1 2 3 4 5 6 7 8; do
            ./huge -sSv {origin.url}/huge 2>log$n &
            until grep -qs 'Client hello' log$n; do sleep 0.05; done
        done
        curl -sS {origin.url}/small"""
    assert weir.run("sh", "-c", script).stdout == "hello"
    assert origin.seen == [("GET", "/small")]
    assert all(record["action"] == "Allowed" for record in weir.audit()), "the huge one was still being hashed"


def test_the_proxy_identifies_callers_on_its_own_host(weir, origin):
    other = shutil.copy(CURL, weir.project / "other")
    weir.policy(rest(origin.port), binaries=[CURL])
    proxy = weir.proxy()
    assert proxy.curl(origin.url).stdout == "hello"
    assert "403" in proxy.curl(origin.url, program=other).stderr
    proxy.stop()

    weir.configure('identity.binaries = "Off"')
    assert weir.proxy().curl(origin.url, program=other).stdout == "hello"


def test_a_process_with_many_descriptors_is_found_and_so_is_a_socket_that_it_shares(weir, origin):
    weir.policy(rest(origin.port), binaries=[BASH, CAT])
    connect = f"exec 3<>/dev/tcp/127.0.0.1/{weir.proxy().port}"
    crowd = "for n in {10..700}; do eval exec $n'</dev/null'; done"
    ask = f"printf 'CONNECT {HOST}:{origin.port} HTTP/1.1\\r\\n\\r\\n' >&3; read -r _ status _ <&3; echo $status"
    # `cat` has the socket and few other descriptors. The shell, which has many, keeps the socket too.
    share = f"{connect}; coproc cat; echo >&${{COPROC[1]}}; read -r <&${{COPROC[0]}}; {crowd}"
    renumbered = share.replace("coproc cat;", "coproc { exec cat 4<&3 3<&-; };")
    for script, status in [(f"{crowd}; {connect}", "200"), (share, "403"), (renumbered, "403")]:
        assert subprocess.check_output([BASH, "-c", f"{script}; {ask}"], text=True, timeout=TIMEOUT).strip() == status
