//! These tests check how the operator file, weir's TOML configuration, is read: its encodings and
//! spellings, its errors, and its size limit.

use std::process::Command;

const PLAIN: &str =
    "[limits]\n\"egress.connections\" = 64\n\"http.request_head_bytes\" = \"2KiB\"\n";

/// Runs `weir limits` with an operator file of these bytes. Returns its output, or its error
/// message if it fails.
fn limits_under(bytes: impl AsRef<[u8]>) -> Result<String, String> {
    let scratch = tempfile::tempdir().unwrap();
    std::fs::create_dir(scratch.path().join("weir")).unwrap();
    std::fs::write(scratch.path().join("weir/config.toml"), bytes).unwrap();
    let mut weir = Command::new(env!("CARGO_BIN_EXE_weir"));
    let output = weir
        .arg("limits")
        .env("XDG_CONFIG_HOME", scratch.path())
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(text(output.stdout))
    } else {
        Err(text(output.stderr))
    }
}

#[test]
fn other_spellings_read_the_same() {
    let expected = limits_under(PLAIN);
    assert_ne!(expected, limits_under(""));
    // This is UTF-16 with a byte order mark, as Windows PowerShell writes a file.
    let utf16: Vec<u8> = format!("\u{feff}{PLAIN}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(limits_under(utf16), expected);
    for text in [
        format!("\u{feff}{PLAIN}"),
        PLAIN.replace('\n', "\r\n"),
        PLAIN.replace("64", "\"64\"").replace("2KiB", "2 kib"),
        PLAIN
            .replace("\"egress.connections\"", "egress.connections")
            .replace("\"2KiB\"", "2_048"),
    ] {
        assert_eq!(limits_under(&text), expected, "{text:?}");
    }
}

#[test]
fn an_error_is_reported_with_its_line() {
    for (text, expected) in [
        (
            "[limits]\n'egress.conections' = 1",
            "did you mean `egress.connections`?",
        ),
        (
            "[limits]\n'http.request_head_bytes' = '17KiB'",
            "17KiB is above the platform's ceiling of 16KiB",
        ),
        ("[limits]\n'http.head_idle' = 5", "such as 30s"),
        ("[network]\nextra_cas = []", "unknown field `extra_cas`"),
        (
            "[network]\nextra_ca = ['absent.pem']",
            "weir/absent.pem: No such file",
        ),
        (
            "[network]\nextra_ca = ['config.toml']",
            "holds no PEM certificate",
        ),
        (
            "[network.hosts]\n'a.test' = '127.0.0.1:80'",
            "without a port",
        ),
        // A link-local address is always blocked, so no name may be pinned to one.
        (
            "[network.hosts]\n'a.test' = '169.254.0.1'",
            "always blocked",
        ),
        ("[identity]\nbinaries = 'no'", "\"on\" or \"off\""),
    ] {
        let error = limits_under(text).unwrap_err();
        assert!(
            error.contains("config.toml:2:") && error.contains(expected),
            "{text:?} gave: {error}"
        );
    }
}

#[test]
fn an_operator_file_is_bounded() {
    assert!(limits_under("#".repeat(1 << 20)).is_ok());
    assert!(
        limits_under("#".repeat((1 << 20) + 1))
            .unwrap_err()
            .contains("config.file_bytes (1MiB)")
    );
}
