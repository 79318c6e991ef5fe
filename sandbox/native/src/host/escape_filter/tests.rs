//! These tests feed the escape filter whole inputs, and the same inputs one byte at a time.

use super::*;

/// Returns the output for `input`, and checks that it is the same however reads divide the input.
fn filtered(input: &[u8]) -> String {
    let whole = EscapeFilter::default().filter(input);
    let mut filter = EscapeFilter::default();
    assert_eq!(input.chunks(1).flat_map(|byte| filter.filter(byte)).collect::<Vec<_>>(), whole);
    escaped(&whole)
}

fn escaped(bytes: &[u8]) -> String {
    bytes.escape_ascii().to_string()
}

#[test]
fn requests_for_the_clipboard_or_a_file_are_dropped_whole() {
    let requests: [&[u8]; 19] = [
        b"\x1b]52;c;?\x07",
        b"\x1b]52;;?\x1b\\",
        b"\x1b]52;?\x07",
        b"\x1b]0052;pc;?\x07",
        b"\x1b]+52;c;?\x07",
        b"\x1b]4294967348;c;?\x07",
        b"\x1b]5\x002;c;\r\x7f?\x07",
        b"\x1b\x1b\x1b]52;c;?\x07",
        b"\x1b\x7f]52;c;?\x07",
        b"\x9d52;c;?\x9c",
        b"\xc2\x9d52;c;?\xc2\x9c",
        b"\x1b]5522;type=read;dGV4dC9wbGFpbg==\x1b\\",
        b"\x1b]5522;type=write:type=read\x1b\\",
        b"\x1b]5113;ac=receive;id=1\x1b\\",
        b"\x1b]1337;RequestUpload=format=tgz\x07",
        b"\x1bP@kitty-cmd{\"cmd\":\"get-text\"}\x1b\\",
        b"\x1b_Ga=T,t=f;L2V0Yy9wYXNzd2Q=\x1b\\",
        b"\x1b]52;c;\x18",
        b"\x1bP\x1b]52;c;?\x07",
    ];
    for request in requests {
        assert_eq!(filtered(&[b"before", request, b"after"].concat()), "beforeafter", "{}", escaped(request));
    }
}

#[test]
fn clipboard_writes_and_other_sequences_pass_unchanged() {
    let large_copy = format!("\x1b]52;c;{}\x07", "QUJD".repeat(10_000));
    for output in [
        "\x1b]52;c;aGVsbG8=\x07\x1b]52;;aGVsbG8=\x1b\\\x1b]52;c;\x1b\\\x1b]52;c;!\x07",
        &large_copy,
        "\x1bPtmux;\x1b\x1b]52;c;aGVsbG8=\x07\x1b\\",
        "\x1bP\x1b]52;c;aGVs\x1b\\\x1bPbG8=\x07\x1b\\",
        "\x1b]5522;type=write\x1b\\\x1b]5522;type=wdata:mime=dGV4dA==;aGk=\x1b\\",
        "\x1b]0;title\x07\x1b]8;;https://example.test/?a\x1b\\link\x1b]8;;\x1b\\\
         \x1b]11;?\x1b\\\x1b]112\x1b\\",
        "\x1b]1337;File=inline=1:aGk=\x07\x1b_Ga=T,t=d;aGk=\x1b\\\x1b_Ga=d\x1b\\\
         \x1bPq#0~~\x1b\\\x1bP+q544e\x1b\\",
        "\x1b[1;31mred\x1b[0m\x1b[6n\x1b7\x1b(B\r\n",
        "”52;c;? Н52;c;? ©52;c;? 😝52;c;? ]52;c;? П",
    ] {
        assert_eq!(filtered(output.as_bytes()), escaped(output.as_bytes()));
    }
}

#[test]
fn requests_inside_multiplexer_passthrough_are_dropped() {
    let cases: [(&[u8], &[u8]); 4] = [
        (b"\x1bPtmux;\x1b\x1b]52;c;?\x07\x1b\\", b"\x1bPtmux;\x1b\\"),
        (b"\x1bP\x1b]52;c;\x1b\\\x1bP?\x07\x1b\\", b"\x1b\\"),
        (b"\x1bPtmux;\x1b\x1b\x1b\\]52;c;?\x07", b"\x1bPtmux;\x07]52;c;?\x07"),
        (b"\x1bP\x1b]52;c;?\x07@kitty-cmd", b"@kitty-cmd"),
    ];
    for (input, output) in cases {
        let filtered = filtered(input);
        assert!(filtered.starts_with(&escaped(output)) && !filtered.contains("\\x1b]"), "{filtered}");
    }
}

#[test]
fn no_mixture_of_pieces_leaves_a_clipboard_query() {
    let pieces: [&[u8]; 14] = [
        b"\x1b", b"]", b"\x1b]", b"52;", b"c;", b"?", b"\x07", b"\\", b"P", b"\x18", b"\0", b"\xc2", b"\x9d", b"52;c;?",
    ];
    let mut random = fastrand::Rng::with_seed(52);
    for _ in 0..20_000 {
        let input: Vec<u8> = (0..12).flat_map(|_| pieces[random.usize(..pieces.len())]).copied().collect();
        let output = filtered(&input).replace("\\x00", "");
        assert!(!output.contains("\\x1b]52;c;?") && !output.contains("\\x9d52;c;?"), "{}", escaped(&input));
    }
}

#[test]
fn control_string_that_is_unclassified_at_the_limit_is_dropped() {
    let limit = usize::try_from(ESCAPE_BYTES.row().default).unwrap();
    let title = |length: usize| format!("\x1b]{};title\x07", "0".repeat(length - "\x1b];".len()));
    assert_eq!(filtered(title(limit).as_bytes()), escaped(title(limit).as_bytes()));
    assert_eq!(filtered(title(limit + 1).as_bytes()), "");
}
