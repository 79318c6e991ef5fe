//! These tests run `weir logs` on audit logs that they write and rotate themselves.

use std::fs::{self, OpenOptions};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::json;

/// Returns one line of an audit log: an OCSF network event for a connection from `program` to
/// `host`.
fn event(host: &str, action: &str, program: &str) -> String {
    let event = json!({
        "class_uid": 4001, "activity_name": "Open", "time": 0, "severity_id": 1, "action": action,
        "dst_endpoint": {"domain": host, "port": 443}, "actor": {"process": {"name": program, "pid": 2}},
    });
    format!("{event}\n")
}

fn allowed_event(host: &str) -> String {
    event(host, "Allowed", "/bin/curl")
}

fn weir_logs(file: &Path, flags: &[&str]) -> Command {
    let mut weir = Command::new(env!("CARGO_BIN_EXE_weir"));
    weir.arg("logs").arg(file).args(flags);
    weir
}

/// Returns the host in one line of the output of `weir logs`.
fn host(line: &str) -> String {
    line.rsplit(' ')
        .next()
        .unwrap()
        .trim_end_matches(":443")
        .into()
}

fn hosts(output: &Output) -> Vec<String> {
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .map(host)
        .collect()
}

#[test]
fn filters_apply_across_rotated_files() {
    let scratch = tempfile::tempdir().unwrap();
    let log = scratch.path().join("log");
    fs::write(
        scratch.path().join("log.2"),
        event("a.test", "Denied", "/bin/curl"),
    )
    .unwrap();
    fs::write(
        scratch.path().join("log.1"),
        event("x.a.test", "Allowed", "/bin/git"),
    )
    .unwrap();
    // U+009B starts a control sequence on a terminal, so even `--json` must escape it.
    fs::write(&log, event("xa.test", "Denied", "/tmp/\u{9b}2Jcurl")).unwrap();
    // The file with the highest number is the oldest. `--host` ignores case and includes
    // subdomains, `--binary` matches a whole file name, and `-n` counts after the filters.
    for (flags, expected) in [
        (&[][..], &["a.test", "x.a.test", "xa.test"][..]),
        (&["--denied"], &["a.test", "xa.test"]),
        (&["--host", "A.test"], &["a.test", "x.a.test"]),
        (&["--binary", "curl"], &["a.test"]),
        (&["--host", "a.test", "-n", "1"], &["x.a.test"]),
    ] {
        assert_eq!(
            hosts(&weir_logs(&log, flags).output().unwrap()),
            expected,
            "{flags:?}"
        );
    }
    let stored =
        String::from_utf8(weir_logs(&log, &["--json", "-n1"]).output().unwrap().stdout).unwrap();
    assert_eq!(
        stored,
        event("xa.test", "Denied", "/tmp/\u{9b}2Jcurl").replace('\u{9b}', "\\u009b")
    );
}

#[test]
fn follow_continues_through_partial_lines_and_rotation_by_rename() {
    let scratch = tempfile::tempdir().unwrap();
    let log = scratch.path().join("log");
    let second_event = allowed_event("b");
    let (first_half, second_half) = second_event.split_at(second_event.len() / 2);
    fs::write(&log, allowed_event("a") + first_half).unwrap();
    let mut weir = weir_logs(&log, &["-f"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut printed = BufReader::new(weir.stdout.take().unwrap())
        .lines()
        .map(|line| host(&line.unwrap()));
    assert_eq!(printed.next().unwrap(), "a");

    OpenOptions::new()
        .append(true)
        .open(&log)
        .unwrap()
        .write_all(second_half.as_bytes())
        .unwrap();
    // The log rotates twice, so the file that weir has open becomes `log.2`.
    fs::rename(&log, scratch.path().join("log.2")).unwrap();
    fs::write(scratch.path().join("log.1"), allowed_event("c")).unwrap();
    fs::write(&log, allowed_event("d")).unwrap();
    assert_eq!(printed.take(3).collect::<Vec<_>>(), ["b", "c", "d"]);
    weir.kill().unwrap();
    weir.wait().unwrap();
}

#[test]
fn follow_continues_through_rotation_by_copy_and_truncate() {
    let scratch = tempfile::tempdir().unwrap();
    let log = scratch.path().join("log");
    // When `log.d` exists, the rotated files are in it, and a `log.1` beside the log may be a
    // sandbox's forgery.
    fs::create_dir(scratch.path().join("log.d")).unwrap();
    fs::write(scratch.path().join("log.1"), allowed_event("forged")).unwrap();
    // `log.changes` keeps the records of changes from deleted files, so it is read first.
    fs::write(
        scratch.path().join("log.d/log.changes"),
        allowed_event("saved"),
    )
    .unwrap();
    fs::write(&log, allowed_event("a")).unwrap();
    let mut weir = weir_logs(&log, &["-f"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut printed = BufReader::new(weir.stdout.take().unwrap())
        .lines()
        .map(|line| host(&line.unwrap()));
    assert_eq!(printed.by_ref().take(2).collect::<Vec<_>>(), ["saved", "a"]);

    // The copy repeats `a`, which must not be printed again.
    fs::write(
        scratch.path().join("log.d/log.1"),
        allowed_event("a") + &allowed_event("b"),
    )
    .unwrap();
    fs::write(&log, allowed_event("c")).unwrap();
    assert_eq!(printed.take(2).collect::<Vec<_>>(), ["b", "c"]);
    weir.kill().unwrap();
    assert!(
        String::from_utf8(weir.wait_with_output().unwrap().stderr)
            .unwrap()
            .contains("log.1 is left out")
    );
}

#[test]
fn an_endless_device_and_a_pipe_without_a_writer_are_rejected() {
    let scratch = tempfile::tempdir().unwrap();
    let pipe = scratch.path().join("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    for (path, cause) in [
        (Path::new("/dev/zero"), "it is a device"),
        (&pipe, "nothing writes to"),
    ] {
        let output = weir_logs(path, &[]).output().unwrap();
        assert!(
            !output.status.success() && String::from_utf8(output.stderr).unwrap().contains(cause),
            "{cause}"
        );
    }
}

#[test]
fn a_line_that_is_not_an_event_is_skipped_and_reported() {
    let scratch = tempfile::tempdir().unwrap();
    let log = scratch.path().join("log");
    // This pads an event with leading spaces to `length` bytes, not counting its newline.
    let padded = |host, length: usize| {
        let line = allowed_event(host);
        " ".repeat(length + 1 - line.len()) + &line
    };
    let max_line_bytes = 1 << 20;
    fs::write(
        &log,
        padded("a", max_line_bytes)
            + &padded("b", max_line_bytes + 1)
            + "{torn\n\n"
            + &padded("c", 999),
    )
    .unwrap();
    let output = weir_logs(&log, &[]).output().unwrap();
    assert_eq!(hosts(&output), ["a", "c"]);
    let warnings = String::from_utf8(output.stderr)
        .unwrap()
        .replace(&format!("weir: {}", log.display()), "");
    assert_eq!(
        warnings,
        ":2: skipped: the limit logs.line_bytes (1MiB) was reached\n\
         :3: skipped: it is not an OCSF event\n"
    );
}

#[test]
fn the_tail_is_bounded() {
    let run = |lines| {
        weir_logs(Path::new("/dev/null"), &["-n", lines])
            .output()
            .unwrap()
    };
    assert!(run("100000").status.success());
    assert!(
        String::from_utf8(run("100001").stderr)
            .unwrap()
            .contains("logs.tail_lines")
    );
}
