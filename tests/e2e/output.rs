//! These tests check that redirected streams pass through `weir run` intact, and that a failed
//! write fails the command.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use rustix::process::Signal;

use crate::user::{EXIT_WEIR_FAILED, User, assert_fails, assert_success};

#[test]
fn piped_bytes_pass_unchanged() {
    let bytes: Vec<u8> = (0..=u8::MAX).cycle().take(1 << 20).collect();
    for user in User::all() {
        let mut weir = user
            .sandbox_command(&[], "exec cat")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut stdin = weir.stdin.take().unwrap();
        let sent = bytes.clone();
        let writer = std::thread::spawn(move || stdin.write_all(&sent).unwrap());
        assert!(weir.wait_with_output().unwrap().stdout == bytes);
        writer.join().unwrap();
    }
}

#[test]
fn a_log_file_keeps_its_order_and_earlier_contents() {
    for user in User::all() {
        // Removing the `http` section keeps weir's notice about its secret out of the log.
        let script = r#"echo old >$TOP/log; umask 022; echo 3 >$TOP/input
            git config --global --remove-section http
            $WEIR run -- sh -ec 'echo 1 >/dev/stdout; echo 2 >/dev/stderr; cat /dev/stdin' \
                <$TOP/input >>$TOP/log 2>&1
            cat $TOP/log"#;
        assert_eq!(
            assert_success(user.command("sh").args(["-ec", script])),
            "old\n1\n2\n3\n"
        );
    }
}

#[test]
fn output_truncated_by_a_full_disk_exits_125() {
    let user = User::current();
    fs::create_dir(user.path("small")).unwrap();
    // The first command has ended before the write fails, and the second is still writing.
    for command in ["head -c 5000 /dev/zero", "yes"] {
        let script = format!(
            "mount -t tmpfs -o size=4k none $TOP/small; \
             exec $WEIR run -- {command} >$TOP/small/file"
        );
        let cause = "cannot write the command's standard output, \
             so it is incomplete: No space left on device";
        assert_fails(
            user.command("unshare").args(["-Urm", "sh", "-ec", &script]),
            EXIT_WEIR_FAILED,
            cause,
        );
    }
}

#[test]
fn an_audit_log_truncated_by_a_full_disk_exits_125() {
    let user = User::current();
    let script = "mkdir $TOP/small; mount -t tmpfs -o size=4k none $TOP/small; \
         head -c 4096 /dev/zero >$TOP/small/ballast
        exec $WEIR run --audit-log $TOP/small/log -- curl -so /dev/null \
            http://denied.example.test/";
    assert_fails(
        user.command("unshare").args(["-Urm", "sh", "-ec", script]),
        EXIT_WEIR_FAILED,
        "a write to the audit log failed",
    );
}

#[test]
fn a_file_size_limit_fails_weirs_write_and_still_signals_the_command() {
    let user = User::current();
    let limited = |command: &str| {
        let mut prlimit = user.command("prlimit");
        prlimit.args([
            "--fsize=5000000",
            "--core=0",
            "sh",
            "-c",
            &format!("exec $WEIR run -- {command}"),
        ]);
        prlimit
    };
    // weir relays a redirected standard output, so this write is its own.
    assert_fails(
        &mut limited("yes >$TOP/file"),
        EXIT_WEIR_FAILED,
        "File too large",
    );
    // Here the command writes the file itself.
    assert_fails(
        &mut limited("sh -c 'exec yes >file'"),
        128 + Signal::XFSZ.as_raw(),
        "",
    );
    // With this limit, weir cannot even set up the sandbox.
    assert_fails(
        user.command("prlimit")
            .args(["--fsize=1000", "sh", "-c", "exec $WEIR run -- true"]),
        EXIT_WEIR_FAILED,
        "ulimit -f",
    );
}

#[test]
fn a_command_fails_if_its_output_cannot_be_written_but_not_on_a_closed_pipe() {
    let user = User::current();
    user.run_on_host(
        "echo 'version: 1' >policy.yaml
        $WEIR run --audit-log $TOP/audit.log -- curl -so /dev/null http://denied.example.test/",
    );
    // `policy explain` fails with 2 because its 1 means a denial, and `run` with 125 because other
    // statuses are the command's.
    for (arguments, status) in [
        ("--help", 1),
        ("--version", 1),
        ("limits", 1),
        ("schema policy", 1),
        ("completions bash", 1),
        ("doctor", 1),
        ("sandbox ls --json", 1),
        ("logs $TOP/audit.log", 1),
        ("policy check policy.yaml", 1),
        (
            "policy explain --policy policy.yaml GET https://example.test/",
            2,
        ),
        ("run --dry-run -- true", EXIT_WEIR_FAILED),
    ] {
        let full = &format!("exec $WEIR {arguments} >/dev/full");
        assert_fails(
            user.command("sh").args(["-c", full]),
            status,
            "weir: cannot write to standard output: No space left",
        );
    }

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_success(user.command(user.path("weir")).arg("limits").stdout(writer));
}
