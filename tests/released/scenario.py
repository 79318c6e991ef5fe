"""The setup in which the released weir wrote its state, and in which the current weir reads it.

Stored formats contain paths and URLs, so both use the same ones: files under /srv, and an origin on port 443.
"""

import ctypes
import json
import socket
import subprocess
from pathlib import Path
from urllib.parse import parse_qs

from delegation import Delegator
from harness import TIMEOUT, Proxy, Weir, rest
from origin import Origin, Pki

ROOT = Path("/srv")
CLONE_NEWNS = 0x20000


def enter(binary, scratch):
    """Mounts `scratch` on /srv for this process and its children, and returns a Weir, an Origin and a Delegator there."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", scratch, ROOT], check=True)
    for name in ("home", "pki"):
        (ROOT / name).mkdir()
    pki = Pki(ROOT / "pki")
    weir, delegator = Weir(binary, ROOT, pki), Delegator(binary, ROOT)
    for environment in (weir.environment, delegator.environment):
        environment.update(HOME=str(ROOT / "home"), PATH="/usr/bin:/bin", USER="user", FIRST="refresh-0")
    weir.policy(rest(443))
    return weir, Origin(pki, ("127.0.0.1", 443)), delegator


def issuer(weir, origin, valid):
    """Configures a provider `crm`, whose token endpoint accepts only the refresh token numbered `valid`, and only once."""

    def rotate(exchange):
        nonlocal valid
        if parse_qs(exchange.body().decode())["refresh_token"] != [f"refresh-{valid}"]:
            return exchange.reply(b"{}", "application/json", 400)
        valid += 1
        issued = {"access_token": f"access-{valid}", "refresh_token": f"refresh-{valid}", "expires_in": 1}
        exchange.reply(json.dumps(issued).encode(), "application/json")

    origin.routes["/token"] = rotate
    origin.routes["/whoami"] = lambda exchange: exchange.reply(exchange.headers["Authorization"][-1].encode())
    refresh = {"strategy": "oauth2_refresh_token", "token_url": f"{origin.url}/token"}
    credential = {"name": "key", "env_vars": ["ACCESS"], "refresh": refresh}
    profile = {"id": "crm", "display_name": "CRM", "binaries": ["/**"], "endpoints": [rest(443)]}
    (ROOT / "crm.yaml").write_text(json.dumps(profile | {"credentials": [credential]}))
    material = 'client_id = "weir"\nmaterial = { refresh_token = { env = "FIRST" } }'
    weir.configure(f'[[provider]]\nname = "crm"\nprofile = "crm.yaml"\n{material}')


def access_token_number(weir, origin):
    script = f'curl -s -H "Authorization: $ACCESS" {origin.url}/whoami'
    return weir.run("sh", "-c", script, flags=["--provider", "crm"]).stdout


def sidecar(gateway):
    """Starts a `weir proxy --capture` that joins the gateway's fleet, with its DNS on port 5353."""
    places = ["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0", "--state-dir", ROOT / "pod"]
    flags = ["--config", ROOT / "config.toml", "--capture", "127.0.0.1:5353", "--share-dir", ROOT / "shared"]
    return Proxy(gateway.spawn("proxy", "--name", "pod", *places, *flags), ROOT / "shared/ca.pem")


def address_of(name):
    """Returns the fake IP that the sidecar's DNS gives for `name`."""
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.settimeout(TIMEOUT)
        client.sendto(b"id\1\0\0\1" + bytes(6) + labels + b"\0\0\1\0\1", ("127.0.0.1", 5353))
        return socket.inet_ntoa(client.recv(512)[-4:])
