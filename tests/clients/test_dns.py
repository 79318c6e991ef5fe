"""Tests DNS with real resolvers in the sandbox, and with dnsmasq as the host's name servers in a private network."""

import json
import os
import shlex
import socket
import subprocess
import sys

import ocsf
from company import INTERNET, in_private_network
from harness import TIMEOUT, rest, wait_until
from origin import HOST, Origin, Pki
from sandboxes import link_default_image

VPN, ROUTER, REFUSING, DEAD = (f"127.0.0.{last}" for last in (2, 3, 4, 5))
CLUSTER = "default.svc.cluster.local svc.cluster.local cluster.local"
RESOLVE = """
const dns = require("dns").promises;
(async () => {
    for (const question of process.argv.slice(1))
        console.log(JSON.stringify(await dns.resolve(...question.split(" ")).catch(error => error.code)));
})()"""


def query(name):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return b"id\1\0\0\1" + bytes(6) + labels + b"\0\0\1\0\1"


class Dnsmasq:
    """A name server with only the records in `settings`. It answers NXDOMAIN to other names, or REFUSED if `refuses`."""

    def __init__(self, weir, address, *settings, refuses=False):
        self.log = weir.scratch / f"{address}.log"
        flags = (
            f"""--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --bind-interfaces --local-ttl=300
            --listen-address={address} --log-queries""".split()
            + ([] if refuses else ["--local=/#/"])
        )
        environment = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin"}
        with self.log.open("w") as log:
            weir.started.append(subprocess.Popen(["dnsmasq", *flags, *settings], env=environment, stderr=log))
        wait_until(lambda: "started" in self.log.read_text())

    def questions(self):
        return [line for line in self.log.read_text().splitlines() if "query[" in line]


def private_resolver_files(weir, resolv_conf):
    """Makes weir run with a private /etc/resolv.conf and /etc/hosts, and returns the paths of those two files."""
    resolv, hosts, wrapper = (weir.scratch / name for name in ("resolv.conf", "hosts", "weir"))
    resolv.write_text(resolv_conf)
    hosts.write_text("127.0.0.1 localhost\n")
    script = f'mount --bind {resolv} /etc/resolv.conf && mount --bind {hosts} /etc/hosts && exec {weir.binary} "$@"'
    wrapper.write_text(f'#!/bin/sh\nexec unshare --mount sh -c {shlex.quote(script)} sh "$@"\n')
    wrapper.chmod(0o755)
    weir.binary = wrapper
    return resolv, hosts


def servers(*addresses):
    return "".join(f"nameserver {address}\n" for address in addresses)


@in_private_network
def test_servers_are_asked_in_order_and_both_files_are_followed(weir):
    names = [f"wiki{n}.corp.test" for n in range(5)]
    Dnsmasq(weir, VPN, *(f"--host-record={name},{INTERNET}" for name in names))
    router, refusing = Dnsmasq(weir, ROUTER), Dnsmasq(weir, REFUSING, refuses=True)
    resolv, hosts = private_resolver_files(weir, servers(VPN, ROUTER))
    weir.configure("limits.dns.lookup = '1m'")
    with Origin(None, (INTERNET, 0)) as origin:
        weir.policy(*(rest(origin.port, host=name) for name in names))
        proxy = weir.proxy()

        def fetch(name=names[0]):
            return proxy.curl(f"http://{name}:{origin.port}/").stdout

        assert [fetch(name) for name in names] == ["hello"] * 5 and not router.questions()

        # The first server's NXDOMAIN is final, and changing the file drops the cached answer.
        resolv.write_text(servers(ROUTER, VPN))
        wait_until(lambda: "does not resolve" in fetch())
        hosts.write_text(f"{INTERNET} {names[1]}\n")
        wait_until(lambda: fetch(names[1]) == "hello")
        resolv.write_text(servers(DEAD, REFUSING, VPN) + "options timeout:1\n")
        wait_until(lambda: fetch() == "hello")
        assert refusing.questions()


@in_private_network
def test_search_domains_work_whichever_form_the_policy_lists(weir):
    api, keycloak, db = "api.default.svc.cluster.local", "keycloak.auth.svc.cluster.local", "db.data.svc.cluster.local"
    Dnsmasq(weir, VPN, *(f"--host-record={name},{INTERNET}" for name in (api, keycloak, db)))
    private_resolver_files(weir, f"{servers(VPN)}search {CLUSTER}\noptions ndots:5\n")
    (weir.scratch / "pki").mkdir()
    pki = Pki(weir.scratch / "pki", [db])
    weir.environment["SSL_CERT_FILE"] = str(pki.ca)
    with Origin(None, (INTERNET, 80)) as plain, Origin(pki, (INTERNET, 443)) as secure:
        plain.routes["*"] = secure.routes["*"] = lambda exchange: exchange.reply(exchange.headers["Host"].encode())
        weir.policy(rest(80, host=api), rest(80, host="keycloak.auth.svc"), rest(443, host=db))
        fetch = "curl -sS -w '\\n' http://api/ http://keycloak.auth.svc/ https://db.data/"
        # The C library takes a pod's search list from these variables as it would from resolv.conf.
        in_a_pod = f"LOCALDOMAIN='{CLUSTER}' RES_OPTIONS=ndots"
        script = f"{fetch}; {in_a_pod}:1 {fetch}; {in_a_pod}:5 {fetch}"
        assert weir.run("sh", "-ec", script).stdout.split() == ["api", "keycloak.auth.svc", "db.data"] * 3

        other_site = weir.run("curl", "-sS", "-H", "Host: keycloak.auth", "http://api/").stdout
        assert json.loads(other_site)["error"] == "request_authority_mismatch"


@in_private_network
def test_srv_and_txt_are_answered_for_allowed_names_and_open_nothing(weir):
    srv = "_mongodb._tcp.cluster.db.test"
    long = ",".join(letter * 250 for letter in "abcdef")
    records = [f"--srv-host={srv},shard.db.test,27017", "--txt-record=cluster.db.test,replicaSet=rs0"]
    records += [f"--txt-record=long.wild.test,{long}", "--txt-record=secret.unlisted.test,seen"]
    server = Dnsmasq(weir, VPN, *records)
    private_resolver_files(weir, servers(VPN))
    flags = ["--allow", "cluster.db.test:27017", "--allow", "*.wild.test"]
    questions = [f"{srv} SRV", "cluster.db.test TXT", "long.wild.test TXT", "none.wild.test TXT"]
    done = weir.run("node", "-e", RESOLVE, *questions, "secret.unlisted.test TXT", flags=flags)

    found, options, text, missing, withheld = map(json.loads, done.stdout.splitlines())
    assert [(record["name"], record["port"]) for record in found] == [("shard.db.test", 27017)]
    assert (options, text, missing, withheld) == ([["replicaSet=rs0"]], [long.split(",")], "ENOTFOUND", "ENODATA")
    assert "denied the TXT query for secret.unlisted.test" in done.stderr
    assert not any("unlisted" in question for question in server.questions())
    ocsf.validate(weir.audit())
    logged = {(it["query"]["hostname"], it["query"]["type"], it["action"]) for it in weir.audit() if "query" in it}
    assert {(srv, "SRV", "Allowed"), ("secret.unlisted.test", "TXT", "Denied")} <= logged

    script = 'node -e "$0" "$1" >/dev/null; curl -sS http://shard.db.test:27017/'
    assert (
        json.loads(weir.run("sh", "-c", script, RESOLVE, questions[0], flags=flags).stdout)["error"] == "policy_denied"
    )
    followed = weir.run("node", "-e", RESOLVE, "secret.unlisted.test TXT", flags=["--allow", "secret.unlisted.test"])
    assert json.loads(followed.stdout) == [["seen"]]


def test_fake_ips_look_public_and_the_operator_can_change_their_range(weir, origin):
    script = f"""
import ipaddress, socket, urllib.request
for name in ("{HOST}", "unlisted.test"):
    address = ipaddress.ip_address(socket.gethostbyname(name))
    print(address, address.is_global)
print(urllib.request.urlopen("{origin.url}").read().decode())"""
    weir.policy(rest(origin.port))
    assert weir.run("python3", "-c", script).stdout.split() == ["28.0.0.1", "True", "28.128.0.1", "True", "hello"]

    config = weir.scratch / "config.toml"
    config.write_text(config.read_text().replace("[network]\n", '[network]\nfake_ip_range = "198.18.0.0/15"\n'))
    assert weir.run("python3", "-c", script).stdout.split() == ["198.18.0.1", "False", "198.19.0.1", "False", "hello"]
    config.write_text(config.read_text().replace("198.18.0.0/15", "127.0.0.0/8"))
    assert "may not overlap 127.0.0.0/8" in weir.run("true", succeeds=False).stderr


def test_a_name_under_localhost_reaches_the_sandboxs_own_server(weir):
    script = """
import http.server, threading, urllib.request
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(urllib.request.urlopen(f"http://app.localhost:{server.server_port}/").status)"""
    assert weir.run("python3", "-c", script).stdout == "200\n"


def test_thousands_of_names_under_a_wildcard_do_not_evict_other_names(weir, origin):
    script = f"""
import socket, urllib.request
addresses = {{socket.gethostbyname(f"h{{n}}.many.test") for n in range(8200)}}
print(len(addresses), urllib.request.urlopen("{origin.url}").read().decode())"""
    weir.policy(rest(origin.port))
    assert weir.run("python3", "-c", script, flags=["--allow", "*.many.test"]).stdout == "8200 hello\n"


def test_a_flood_of_queries_does_not_drop_another_sockets_queries(weir):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = taken.getsockname()
    weir.configure("limits.dns.flood_pause = '10s'")
    weir.policy(rest(443))
    proxy = weir.proxy(flags=["--capture", f"127.0.0.1:{address[1]}"])
    flood = f"""
import socket
udp = socket.socket(type=socket.SOCK_DGRAM)
while True:
    udp.sendto({query("flood.test")!r}, {address!r})"""
    weir.started.append(subprocess.Popen([sys.executable, "-c", flood]))
    wait_until(lambda: proxy.metric('weir_limit_hits_total{limit="dns.queued_queries"}'))
    for _ in range(100):
        with socket.socket(type=socket.SOCK_DGRAM) as udp:
            udp.settimeout(TIMEOUT)
            udp.sendto(query(HOST), address)
            assert socket.inet_ntoa(udp.recv(512)[-4:]) == "28.0.0.1"


def test_a_guests_queries_are_queued_and_its_flood_does_not_block_connections(weir, origin):
    link_default_image(weir)
    weir.policy(rest(origin.port))
    script = f"""
import socket, subprocess, threading
address = socket.gethostbyname("{HOST}")
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.connect(("127.0.0.53", 53))
for _ in range(100):
    udp.send({query(HOST)!r})
print(sum(udp.recv(512).endswith(socket.inet_aton(address)) for _ in range(100)), flush=True)

def flood():
    while True:
        udp.send({query("flood.test")!r})
threading.Thread(target=flood, daemon=True).start()
subprocess.run(["curl", "-sS", "--resolve", f"{HOST}:{origin.port}:{{address}}", "{origin.url}"])"""
    assert weir.run("python3", "-c", script, flags=["--backend", "vm"]).stdout.split() == ["100", "hello"]
