//! These tests check that a sandbox cannot reach the host's network or sockets, and that its
//! connections are captured, which means redirected to weir's proxy.
//!
//! No run here has a policy, so a 403 shows that a request reached the proxy. In a Python script,
//! `fails(f)` asserts that `f` raises an `OSError`, and returns the errno's name.

use std::fs;
use std::io::ErrorKind;
use std::net::{TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::lchown;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

use crate::user::User;

#[test]
fn no_packet_reaches_the_host() {
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    let tcp_port = tcp.local_addr().unwrap().port();
    let udp_port = udp.local_addr().unwrap().port();
    let script = format!(
        r#"
print(fails(lambda: socket.create_connection(("127.0.0.1", {tcp_port}))))
for to in [("127.0.0.1", {udp_port}), ("192.0.2.1", 53), ("192.0.2.1", 443)]:
    s = socket.socket(type=socket.SOCK_DGRAM); s.settimeout(20); s.connect(to); s.send(b"x")
    print(fails(lambda: s.recv(1)))
print(socket.gethostbyname("unlisted.example.test").split(".")[0])
print(fails(lambda: socket.socket(socket.AF_VSOCK)),
      fails(lambda: socket.socket(socket.AF_PACKET, socket.SOCK_RAW)))
print(os.readlink("/proc/self/ns/net") == {:?})
"#,
        fs::read_link("/proc/self/ns/net").unwrap()
    );
    for user in User::all() {
        // The sandbox's DNS server answers every query with a fake IP address, whose first byte is
        // 28.
        let expected = format!(
            "{}28\nEAFNOSUPPORT EAFNOSUPPORT\nFalse\n",
            "ECONNREFUSED\n".repeat(4)
        );
        assert_eq!(user.run_python(&[], &script), expected);
    }

    tcp.set_nonblocking(true).unwrap();
    udp.set_nonblocking(true).unwrap();
    assert_eq!(tcp.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(
        udp.recv(&mut [0]).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
}

#[test]
fn every_port_is_captured_and_servers_inside_keep_theirs() {
    let script = r#"
server = socket.create_server(("0.0.0.0", 8080))
for host, port, timeout in [("a.example.test", 8080, None), ("a.example.test", 80, 20),
                            ("192.0.2.1", 4711, None)]:
    s = socket.create_connection((host, port), timeout)
    s.sendall(f"GET / HTTP/1.1\r\nHost: {host}:{port}\r\n\r\n".encode())
    print(s.makefile().readline().split()[1])
socket.create_connection(("localhost", 8080)).sendall(b"own")
print(server.accept()[0].recv(3).decode())
assert socket.getaddrinfo("a.example.test", 443, socket.AF_INET, flags=socket.AI_ADDRCONFIG)
"#;
    for user in User::all() {
        assert_eq!(
            user.run_python(&["--audit-log", "../../audit.log"], script),
            "403\n403\n403\nown\n"
        );
        let audit = fs::read_to_string(user.path("audit.log")).unwrap();
        assert!(
            audit
                .lines()
                .any(|line| line.contains("192.0.2.1") && line.contains("4711")),
            "{audit}"
        );
    }
}

#[test]
fn no_connect_fails_under_a_fast_timer() {
    // After EINTR, Python assumes that the connection is still being made, as POSIX says that it
    // is.
    let script = r#"
import signal
server = socket.create_server(("127.0.0.1", 0))
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, .001, .001)
failures = 0
for _ in range(5000):
    with socket.create_connection(server.getsockname()) as client:
        try: client.getpeername(); server.accept()[0].close()
        except OSError: failures += 1
signal.setitimer(signal.ITIMER_REAL, 0)
print(failures)
"#;
    for user in User::all() {
        assert_eq!(user.run_python(&[], script), "0\n");
    }
}

#[test]
fn a_captured_connection_keeps_its_peer_and_leaves_its_port_free() {
    let script = r#"
for address in ["192.0.2.1", "2001:db8::1", "::ffff:192.0.2.1"]:
    s = socket.create_connection((address, 4711))
    s.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
    print(*s.getpeername()[:2], s.makefile().readline().split()[1])
    socket.create_server(("0.0.0.0", 4711)).close()
"#;
    for user in User::all() {
        assert_eq!(
            user.run_python(&[], script),
            "192.0.2.1 4711 403\n2001:db8::1 4711 403\n::ffff:192.0.2.1 4711 403\n"
        );
    }
}

#[test]
fn the_admin_port_is_unreachable() {
    for user in User::all() {
        // The listener is dropped at once. It only finds a free port.
        let port = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port();
        let script = format!(
            r#"curl -s http://127.0.0.1:{port}/healthz || echo $?
            for host in 127.0.0.1 localhost; do
                curl -s -o /dev/null -w '%{{http_code}}\n' -x "$WEIR_PROXY" \
                    http://$host:{port}/healthz
            done"#
        );
        // curl exits with 7 when it cannot connect.
        assert_eq!(
            user.run_in_sandbox(&["--admin", &format!("127.0.0.1:{port}")], &script),
            "7\n403\n403\n"
        );
    }
}

#[test]
fn host_unix_sockets_are_unreachable_and_sockets_inside_work() {
    for user in User::all() {
        let name = format!("weir-test{}", user.root.display());
        let _named =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
        let paths = [
            "outside.sock",
            "home/repo/stream.sock",
            "home/repo/datagram.sock",
        ]
        .map(|path| user.path(path));
        let _streams = [&paths[0], &paths[1]].map(|path| UnixListener::bind(path).unwrap());
        let _datagram = UnixDatagram::bind(&paths[2]).unwrap();
        for path in &paths {
            lchown(path, Some(user.uid), Some(user.gid)).unwrap();
        }
        let script = format!(
            r#"
for path in ["\0{name}", os.environ["TOP"] + "/outside.sock", "stream.sock"]:
    fails(lambda: socket.socket(socket.AF_UNIX).connect(path))
fails(lambda: socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"x", "datagram.sock"))
for path in ["own.sock", "/tmp/own.sock", "\0own"]:
    server = socket.socket(socket.AF_UNIX); server.bind(path); server.listen()
    socket.socket(socket.AF_UNIX).connect(path)
"#
        );
        user.run_python(&[], &script);
        // A socket in a shared directory is hidden, unless a flag names the socket itself.
        user.run_python(
            &["--rw", "stream.sock"],
            "socket.socket(socket.AF_UNIX).connect('stream.sock')",
        );
    }
}
