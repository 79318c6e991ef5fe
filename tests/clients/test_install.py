"""Each way to install weir, used by an ordinary user who cannot see the checkout."""

import asyncio
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from delegation import call
from harness import TIMEOUT
from mcp import Client, StdioServerParameters

ROOT = Path(__file__).resolve().parents[2]
ORDINARY = 4321
PROFILE = ROOT / "deploy/apparmor/weir"
ADMIN = {"PATH": "/usr/bin:/bin:/usr/sbin:/sbin"}


def output(*command, **more):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **{"timeout": TIMEOUT} | more)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def place():
    """pytest's own directories are closed to other users."""
    with tempfile.TemporaryDirectory() as path:
        os.chmod(path, 0o755)
        yield Path(path)


@pytest.fixture(scope="module")
def packages(binary, tmp_path_factory):
    environment = os.environ | {"WEIR": binary, "COMPRESSION": "1"}
    made = output(ROOT / "scripts/package", tmp_path_factory.mktemp("packages"), env=environment)
    return dict(zip(("tarball", "deb"), made.splitlines(), strict=True))


def use(prefix, place):
    """Runs `demo`, `run` and `mcp`, with an empty directory mounted over the checkout."""
    home, project = place / "home", place / "home/project"
    project.mkdir(parents=True)
    if os.geteuid() == 0:
        output("chown", "-R", f"{ORDINARY}:{ORDINARY}", home)
        enter, drop = [], [f"--reuid={ORDINARY}", f"--regid={ORDINARY}", "--clear-groups"]
    else:
        enter, drop = ["--map-current-user", "--keep-caps"], ["--inh-caps=-all", "--ambient-caps=-all"]
    hide = ["sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', str(ROOT)]
    weir = ["unshare", "--mount", *enter, *hide, "setpriv", *drop, "weir"]
    around = {"cwd": project, "env": {"PATH": f"{prefix}/bin:/usr/local/bin:/usr/bin:/bin", "HOME": str(home)}}

    async def turn():
        server = StdioServerParameters(command=weir[0], args=[*weir[1:], "mcp", "--thread", "t"], **around)
        async with asyncio.timeout(TIMEOUT), Client(server) as client:
            return await call(client, "run_python", code="print(6 * 7)")

    assert "The first request got through" in output(*weir, "demo", **around)
    output(*weir, "run", "--", "sh", "-c", "echo made >file", **around)
    assert (project / "file").read_text() == "made\n"
    assert (project / "file").stat().st_uid == (os.geteuid() or ORDINARY)
    try:
        answer = asyncio.run(turn())
    finally:
        output(*weir, "thread", "rm", "t", **around)
    assert "42" in answer and not answer.startswith("error"), answer


def test_the_tarball_works_and_has_its_man_pages_and_completions(packages, place):
    output("tar", "-xf", packages["tarball"], "--strip-components=1", "-C", place)
    use(place, place)

    def man(page):
        return output("man", "-M", place / "share/man", page)

    assert "weir-run(1)" in man("weir") and "--allow" in man("weir-run")
    assert "weir sandbox exec $id -- bash" in man("weir-sandbox-exec")
    complete = '. "$0"; COMP_WORDS=(weir run --prov); COMP_CWORD=2; _weir weir --prov run; echo "${COMPREPLY[@]}"'
    assert output("bash", "-c", complete, place / "share/bash-completion/completions/weir") == "--provider\n"
    manual = place / "share/doc/weir"
    for page in [manual / "README.md", *manual.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([^):#]+)[)#]", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
    notices = (manual / "THIRD-PARTY").read_text()
    assert re.search(r"^tokio v\S+: MIT", notices, re.MULTILINE) and "Tokio Contributors" in notices
    assert "weir-policy" not in notices and "clap_derive" not in notices


def dpkg(root, *arguments):
    """dpkg on an empty root, with the package's scripts."""
    (root / "var/lib/dpkg").mkdir(parents=True, exist_ok=True)
    force = "--force-depends,script-chrootless,not-root"
    output("dpkg", f"--root={root}", f"--log={root}/log", force, *arguments, env=ADMIN)


def test_the_deb_works_and_links_its_profile_only_where_apparmor_can_read_it(packages, place):
    link = place / "etc/apparmor.d/weir"
    (link.parent / "abi").mkdir(parents=True)
    dpkg(place, "--install", packages["deb"])
    assert not link.is_symlink()
    assert "libc6 (>= " in output("dpkg-deb", "--field", packages["deb"], "Depends")
    use(place / "usr", place)

    (link.parent / "abi/4.0").touch()
    dpkg(place, "--install", packages["deb"])
    assert (place / link.readlink().relative_to("/")).read_text() == PROFILE.read_text()
    dpkg(place, "--remove", "weir")
    assert not link.is_symlink() and not (place / "usr/bin/weir").exists()


def test_the_apparmor_profile_parses():
    text = PROFILE.read_text()
    if not Path("/etc/apparmor.d/abi/4.0").exists():  # AppArmor 3 can check all but the rule that came with 4
        text = text.replace("abi/4.0", "abi/3.0").replace("userns,", "")
    parser = shutil.which("apparmor_parser", path=ADMIN["PATH"])
    output(parser, "--skip-kernel-load", "--skip-cache", input=text)
    assert output(parser, "--names", input=text) == "weir\n"


if os.environ.get("WEIR_TEST_FULL"):

    def test_cargo_installs_from_git_and_from_a_checkout(place):
        """Both take the last commit. They share one build, which is unoptimised to save most of an hour."""
        source, target = place / "source", place / "target"
        output("git", "clone", "-q", ROOT, source)
        ways = {"git": ["--git", source.as_uri(), "weir"], "path": ["--path", source]}
        for name, way in ways.items():
            install = ["cargo", "install", "--debug", "--locked", "--root", place / name, "--target-dir", target, *way]
            output(*install, cwd=place, env=os.environ | {"AWS_LC_SYS_NO_JITTER_ENTROPY": "1"}, timeout=3600)
        shutil.rmtree(source)
        for name in ways:
            use(place / name, place / name)

    def test_the_dist_binary_runs_the_demo_beside_another_c_library(place, binary):
        """The root file system has glibc 2.17 and a curl that was built for it, and nothing of this machine's."""
        old = Path(os.environ["WEIR_TEST_TOOLS"]) / "old-libc"
        root = place / "root"
        shutil.copytree(next(old.glob("*-conda-linux-gnu/sysroot/lib64")), root / "lib64", symlinks=True)
        shutil.copytree(old / "lib", root / "usr/lib", symlinks=True, ignore_dangling_symlinks=True)
        for directory in ("dev", "etc", "home", "proc", "tmp", "usr/bin", "old"):
            (root / directory).mkdir()
        shutil.copy(old / "bin/curl", root / "usr/bin")
        shutil.copy(output(ROOT / "scripts/build-dist", timeout=3600).strip(), root / "usr/bin/weir")
        shutil.copy(binary, root / "usr/bin/dynamic-weir")

        # A process that has only called chroot may not make a user namespace, so the root is really replaced.
        enter = """mount --bind "$0" "$0" && mount --rbind /dev "$0/dev" && mount --rbind /proc "$0/proc" &&
            cd "$0" && pivot_root . old && exec "$@" """
        inside = ["unshare", "--mount", "--map-root-user", "sh", "-c", enter, root]
        environment = ADMIN | {"HOME": "/home", "LD_LIBRARY_PATH": "/usr/lib"}
        assert "The first request got through" in output(*inside, "/usr/bin/weir", "demo", env=environment)
        dynamic = subprocess.run([*inside, "/usr/bin/dynamic-weir"], env=environment, capture_output=True, check=False)
        assert b"GLIBC_" in dynamic.stderr, "this root can't run a binary that needs this machine's C library"
