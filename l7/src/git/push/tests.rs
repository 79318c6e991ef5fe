//! These tests check how the commands of a push are parsed, and how a rejection is reported to git.

use super::*;

const OBJECT_ID: &str = "1111111111111111111111111111111111111111";
const ZERO_ID: &str = "0000000000000000000000000000000000000000";

/// Returns a body with one packet for each of `lines`, then a flush packet, and then `rest`.
fn body(lines: &[&str], rest: &str) -> Vec<u8> {
    let packets = lines
        .iter()
        .flat_map(|line| encode_packet(&[], line.as_bytes()));
    packets.chain(*b"0000").chain(rest.bytes()).collect()
}

/// Returns the name of each ref in `body`, and whether it is to be deleted.
fn parse(body: &[u8]) -> Result<Vec<(&str, bool)>, ContentError> {
    let push = PushRequest::parse(body, &Limits::default())?;
    Ok(push
        .commands()
        .map(|command| (command.name, command.is_delete))
        .collect())
}

#[test]
fn commands_are_parsed_as_git_writes_them() {
    // A command is the old object id, the new one and the ref, where zeros mean that the ref does
    // not exist. Capabilities follow a NUL, and a `shallow` line is not a command.
    let shallow = format!("shallow {OBJECT_ID}\n");
    let create = format!("{ZERO_ID} {OBJECT_ID} refs/heads/é\0 report-status");
    let delete = format!("{OBJECT_ID} {ZERO_ID} refs/tags/v\n");
    let push = body(&[&shallow, &create, &delete], "PACK");
    assert_eq!(
        parse(&push),
        Ok(vec![("refs/heads/é", false), ("refs/tags/v", true)])
    );

    let sha256_update = format!("{0} {0} refs/a", "a".repeat(64));
    assert_eq!(
        parse(&body(&[&sha256_update], "")),
        Ok(vec![("refs/a", false)])
    );
    // git probes a server with a push that has no commands.
    assert_eq!(parse(b"0000"), Ok(vec![]));
}

#[test]
fn ambiguous_commands_are_rejected() {
    // `git check-ref-format` rejects these names, and a lenient server could read one as another
    // ref.
    for name in [
        "refs/a/../b",
        "refs//a",
        "refs/a/",
        "refs/a b",
        "refs/a\nb",
        "refs/a\r",
        "refs/.a",
        "refs\\a",
        "",
    ] {
        assert!(
            parse(&body(&[&format!("{ZERO_ID} {OBJECT_ID} {name}")], "")).is_err(),
            "{name:?}"
        );
    }

    let command = format!("{ZERO_ID} {OBJECT_ID} refs/a");
    let signed = body(&["push-cert\0", &command], "");
    let after_flush = [b"0000".to_vec(), body(&[&command], "")].concat();
    let without_flush = encode_packet(&[], command.as_bytes());
    // The last four have a length prefix that is too short, announces no data, is not hex, or is
    // too long.
    for invalid in [
        &signed[..],
        &after_flush,
        &without_flush,
        b"0001",
        b"0004",
        b"+0050",
        b"fff1",
    ] {
        assert!(parse(invalid).is_err(), "{}", invalid.escape_ascii());
    }
}

#[test]
fn a_rejection_is_framed_as_the_client_asked() {
    let report = |capabilities: &str| {
        let body = body(
            &[&format!("{ZERO_ID} {OBJECT_ID} refs/a\0{capabilities}")],
            "",
        );
        let push = PushRequest::parse(&body, &Limits::default()).unwrap();
        let pieces = push.rejection_report(|_| "no".into())?;
        String::from_utf8(pieces.flatten().collect()).ok()
    };
    // Each packet starts with its length in four hex digits, and `ng` marks a ref that was not
    // updated.
    assert_eq!(
        report("report-status").unwrap(),
        "000eunpack ok\n0011ng refs/a no\n0000"
    );
    // With a side band, each packet above is wrapped in another: a length, the band number 1, and
    // the inner packet.
    assert_eq!(
        report(" side-band-64k report-status-v2").unwrap(),
        "0013\x01000eunpack ok\n0016\x010011ng refs/a no\n0009\x0100000000"
    );
    // A client that did not ask for a status report gets none.
    assert_eq!(report("side-band-64k"), None);
}
