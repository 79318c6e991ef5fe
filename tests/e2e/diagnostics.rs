//! These tests check the diagnostics that `WEIR_LOG` turns on.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread;

use crate::user::{EXIT_WEIR_FAILED, User, assert_fails};

const SECRET: &str = "canary-0123456789";
/// Text that the client and the upstream both send, and that no diagnostic may quote.
const PEER_TEXT: &str = "peer-text-4711";

/// Serves one HTTP request, echoing its head in the response, and returns that head.
fn echo_one_request(listener: &TcpListener) -> String {
    let (mut stream, _) = listener.accept().unwrap();
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    let head = lines
        .take_while(|line| !line.is_empty())
        .collect::<Vec<_>>()
        .join("\n");
    write!(
        stream,
        "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{head}",
        head.len()
    )
    .unwrap();
    head
}

#[test]
fn trace_diagnostics_contain_no_secret_and_no_text_from_a_peer() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let upstream = thread::spawn(move || echo_one_request(&listener));

    let user = User::current();
    user.write(
        "config.toml",
        "[network.hosts]\n'api.example.test' = '127.0.0.1'\n",
    );
    let profile = format!(
        "id: api
display_name: API
credentials: [{{ name: key, env_vars: [API_KEY] }}]
binaries: [/**/curl]
endpoints:
  - {{ host: api.example.test, port: {port}, protocol: rest, enforcement: enforce, \
      access: full }}
"
    );
    user.write("profile.yaml", &profile);

    let url = format!("http://api.example.test:{port}/{PEER_TEXT}");
    let script = format!("curl -sSf -H \"Authorization: Bearer $API_KEY\" {url}");
    let mut weir = user.sandbox_command(
        &[
            "--config",
            "../../config.toml",
            "--provider",
            "../../profile.yaml",
        ],
        &script,
    );
    let output = weir
        .env("API_KEY", SECRET)
        .env("WEIR_LOG", "trace")
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stderr}");
    assert!(
        upstream.join().unwrap().contains(SECRET),
        "the secret was not injected"
    );

    assert!(
        stderr.contains("DEBUG weir_daemon::daemon: supervisor started"),
        "{stderr}"
    );
    assert!(
        !stderr.contains(SECRET) && !stderr.contains(PEER_TEXT),
        "{stderr}"
    );
}

#[test]
fn diagnostics_are_off_by_default() {
    let user = User::current();
    for value in [None, Some(""), Some("off")] {
        let output = user
            .sandbox_command(&[], "true")
            .envs(value.map(|value| ("WEIR_LOG", value)))
            .output()
            .unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && !stderr.contains("weir_daemon"),
            "{value:?}: {stderr}"
        );
    }
}

#[test]
fn an_invalid_value_stops_the_command() {
    let user = User::current();
    for (value, expected) in [
        ("verbose", "cannot use WEIR_LOG: \"verbose\" is not a level"),
        (
            "h2=trace",
            "cannot use WEIR_LOG: \"h2\" is not one of weir's crates",
        ),
    ] {
        assert_fails(
            user.sandbox_command(&[], "echo ran").env("WEIR_LOG", value),
            EXIT_WEIR_FAILED,
            expected,
        );
    }
}
