"""Tests that pip, npm, cargo and git can fetch from a mock registry, and can use what they fetched."""

import hashlib
import io
import json
import os
import subprocess
import tarfile
import zipfile

from harness import rest
from origin import HOST


def tarball(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def serve(origin, files):
    for path, (content_type, body) in files.items():
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        origin.routes[path] = lambda exchange, content=content, kind=content_type: exchange.reply(content, kind)


def serve_wheel(origin):
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("greeting.py", "print('from pip')")
        archive.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        archive.writestr(
            "greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr("greeting-1.0.dist-info/RECORD", "")
    name = "/greeting-1.0-py3-none-any.whl"
    serve(
        origin,
        {
            "/greeting/": ("text/html", f'<a href="{name}">1.0</a>'.encode()),
            name: ("application/zip", wheel.getvalue()),
        },
    )


def test_pip(weir, origin):
    serve_wheel(origin)
    weir.policy(rest(origin.port, access="read-only"))
    script = f"""python3 -m venv env
        env/bin/pip -q --disable-pip-version-check install --index-url {origin.url} greeting
        env/bin/python -m greeting"""
    assert weir.run("sh", "-ec", script).stdout == "from pip\n"


def test_npm_with_a_scoped_package(weir, origin):
    manifest = {"name": "@a/b", "version": "1.0.0"}
    package = tarball({"package/package.json": json.dumps(manifest), "package/index.js": "console.log('from npm')"})
    dist = {"tarball": f"{origin.url}/b.tgz", "shasum": hashlib.sha1(package).hexdigest()}
    listing = {"name": "@a/b", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest | {"dist": dist}}}
    serve(origin, {"/@a%2fb": ("application/json", listing), "/b.tgz": ("application/gzip", package)})
    npm = f"npm --registry {origin.url} --no-audit --no-update-notifier --prefer-online"

    script = f"{npm} install --silent --prefix . @a/b && node -r @a/b -e ''"
    assert weir.run("sh", "-ec", script, flags=["--allow", f"{HOST}:{origin.port}"]).stdout == "from npm\n"
    assert ("GET", "/@a%2fb") in origin.seen

    weir.policy(rest(origin.port, rules=[{"allow": {"method": "GET", "path": "/@a*"}}]))
    assert (
        "allow_encoded_slash" in weir.run(*npm.split(), "view", "@a/b", succeeds=False).stderr.split("weir: denied")[1]
    )


def test_cargo_through_rustup(weir, origin):
    crate = tarball(
        {
            "greeting-1.0.0/Cargo.toml": '[package]\nname = "greeting"\nversion = "1.0.0"\nedition = "2021"\n',
            "greeting-1.0.0/src/main.rs": 'fn main() { println!("from cargo") }',
        }
    )
    entry = {
        "name": "greeting",
        "vers": "1.0.0",
        "deps": [],
        "features": {},
        "cksum": hashlib.sha256(crate).hexdigest(),
    }
    serve(
        origin,
        {
            "/config.json": ("application/json", {"dl": f"{origin.url}/crates"}),
            "/gr/ee/greeting": ("text/plain", entry),
            "/crates/greeting/1.0.0/download": ("application/gzip", crate),
        },
    )
    weir.policy(rest(origin.port, access="read-only"))
    script = f"cargo -q install --debug --index sparse+{origin.url}/ greeting && greeting"
    assert weir.run("sh", "-ec", script).stdout == "from cargo\n"


def serve_git(origin, root):
    """Makes the origin serve the repositories under `root` through git's own smart HTTP backend."""

    def backend(exchange):
        path, _, query = exchange.path.partition("?")
        body = exchange.body()
        variables = {
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "test",
            "REQUEST_METHOD": exchange.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": exchange.headers["Content-Type"] or "",
            "CONTENT_LENGTH": str(len(body)),
            "HTTP_CONTENT_ENCODING": exchange.headers["Content-Encoding"] or "",
        }
        done = subprocess.run(
            ["git", "http-backend"], input=body, env=os.environ | variables, capture_output=True, check=True
        )
        head, _, content = done.stdout.partition(b"\r\n\r\n")
        exchange.reply(content, dict(line.split(": ") for line in head.decode().split("\r\n"))["Content-Type"])

    origin.routes["*"] = backend


def test_git_pushes_and_clones(weir, origin, tmp_path):
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", tmp_path / "served/repo"], check=True)
    serve_git(origin, tmp_path / "served")
    weir.policy(rest(origin.port, access="read-write"))
    script = f"""git init -q -b main first && cd first
        head -c 3000000 /dev/urandom >noise && git add noise
        git -c user.name=A -c user.email=a@weir.test commit -qm 'from git'
        git push -q {origin.url}/repo main
        git clone -q {origin.url}/repo ../second
        cmp noise ../second/noise && git -C ../second log --format=%s"""
    assert weir.run("sh", "-ec", script).stdout == "from git\n"
