//! These tests check the filter that keeps a sandbox's output from asking the terminal for the
//! clipboard or a file. Each input is fed whole, and also one byte at a time.
//!
//! `\x1b]` begins an OSC string, `\x1bP` a DCS and `\x1b_` an APC. `\x07` (BEL) or `\x1b\\` ends
//! one. OSC 52 reads the clipboard if its data is `?`, and otherwise writes it.

use super::*;

/// Returns the output for `input`, and checks that it is the same however reads divide the input.
fn filtered(input: &[u8]) -> String {
    let whole = EscapeFilter::default().filter(input);
    let mut filter = EscapeFilter::default();
    assert_eq!(
        input
            .chunks(1)
            .flat_map(|byte| filter.filter(byte))
            .collect::<Vec<_>>(),
        whole
    );
    escaped(&whole)
}

fn escaped(bytes: &[u8]) -> String {
    bytes.escape_ascii().to_string()
}

#[test]
fn requests_for_the_clipboard_or_a_file_are_dropped_whole() {
    let requests: [&[u8]; 19] = [
        // These are plain reads of the clipboard.
        b"\x1b]52;c;?\x07",
        b"\x1b]52;;?\x1b\\",
        b"\x1b]52;?\x07",
        // A lenient terminal reads these numbers as 52. The last is 2^32 + 52.
        b"\x1b]0052;pc;?\x07",
        b"\x1b]+52;c;?\x07",
        b"\x1b]4294967348;c;?\x07",
        // Terminals skip these control characters.
        b"\x1b]5\x002;c;\r\x7f?\x07",
        b"\x1b\x1b\x1b]52;c;?\x07",
        b"\x1b\x7f]52;c;?\x07",
        // These use the one-character introducer, raw and in UTF-8.
        b"\x9d52;c;?\x9c",
        b"\xc2\x9d52;c;?\xc2\x9c",
        // These are kitty's and iTerm2's own requests.
        b"\x1b]5522;type=read;dGV4dC9wbGFpbg==\x1b\\",
        b"\x1b]5522;type=write:type=read\x1b\\",
        b"\x1b]5113;ac=receive;id=1\x1b\\",
        b"\x1b]1337;RequestUpload=format=tgz\x07",
        b"\x1bP@kitty-cmd{\"cmd\":\"get-text\"}\x1b\\",
        b"\x1b_Ga=T,t=f;L2V0Yy9wYXNzd2Q=\x1b\\",
        // The first is cancelled before its data, and the second is wrapped in a DCS for screen.
        b"\x1b]52;c;\x18",
        b"\x1bP\x1b]52;c;?\x07",
    ];
    for request in requests {
        assert_eq!(
            filtered(&[b"before", request, b"after"].concat()),
            "beforeafter",
            "{}",
            escaped(request)
        );
    }
}

#[test]
fn clipboard_writes_and_other_sequences_pass_unchanged() {
    let large_copy = format!("\x1b]52;c;{}\x07", "QUJD".repeat(10_000));
    for output in [
        // These write or clear the clipboard: directly, through tmux, through screen, and with
        // kitty's protocol.
        "\x1b]52;c;aGVsbG8=\x07\x1b]52;;aGVsbG8=\x1b\\\x1b]52;c;\x1b\\\x1b]52;c;!\x07",
        &large_copy,
        "\x1bPtmux;\x1b\x1b]52;c;aGVsbG8=\x07\x1b\\",
        "\x1bP\x1b]52;c;aGVs\x1b\\\x1bPbG8=\x07\x1b\\",
        "\x1b]5522;type=write\x1b\\\x1b]5522;type=wdata:mime=dGV4dA==;aGk=\x1b\\",
        // These are a title, a hyperlink, colours, inline images, and sequences that are not
        // strings.
        "\x1b]0;title\x07\x1b]8;;https://example.test/?a\x1b\\link\x1b]8;;\x1b\\\
         \x1b]11;?\x1b\\\x1b]112\x1b\\",
        "\x1b]1337;File=inline=1:aGk=\x07\x1b_Ga=T,t=d;aGk=\x1b\\\x1b_Ga=d\x1b\\\
         \x1bPq#0~~\x1b\\\x1bP+q544e\x1b\\",
        "\x1b[1;31mred\x1b[0m\x1b[6n\x1b7\x1b(B\r\n",
        // The UTF-8 of these characters contains an introducer's byte, or begins as an introducer
        // does.
        "”52;c;? Н52;c;? ©52;c;? 😝52;c;? ]52;c;? П",
    ] {
        assert_eq!(filtered(output.as_bytes()), escaped(output.as_bytes()));
    }
}

#[test]
fn requests_inside_multiplexer_passthrough_are_dropped() {
    // Each case has an input that is wrapped in a DCS for tmux or screen, and the start of the
    // expected output.
    let cases: [(&[u8], &[u8]); 4] = [
        (b"\x1bPtmux;\x1b\x1b]52;c;?\x07\x1b\\", b"\x1bPtmux;\x1b\\"),
        // This request is split over two DCS strings, whose contents screen joins.
        (b"\x1bP\x1b]52;c;\x1b\\\x1bP?\x07\x1b\\", b"\x1b\\"),
        // screen would pass on the first of two ESCs, for the `]` to complete. So the filter ends
        // the string with BEL instead.
        (
            b"\x1bPtmux;\x1b\x1b\x1b\\]52;c;?\x07",
            b"\x1bPtmux;\x07]52;c;?\x07",
        ),
        // The DCS's introducer is dropped with the request, so what follows is plain text.
        (b"\x1bP\x1b]52;c;?\x07@kitty-cmd", b"@kitty-cmd"),
    ];
    for (input, output) in cases {
        let filtered = filtered(input);
        assert!(
            filtered.starts_with(&escaped(output)) && !filtered.contains("\\x1b]"),
            "{filtered}"
        );
    }
}

#[test]
fn no_mixture_of_pieces_leaves_a_clipboard_query() {
    const INPUTS: usize = 20_000;
    const PIECES_PER_INPUT: usize = 12;
    let pieces: [&[u8]; 14] = [
        b"\x1b", b"]", b"\x1b]", b"52;", b"c;", b"?", b"\x07", b"\\", b"P", b"\x18", b"\0",
        b"\xc2", b"\x9d", b"52;c;?",
    ];
    let mut random = fastrand::Rng::with_seed(52);
    for _ in 0..INPUTS {
        let input: Vec<u8> = (0..PIECES_PER_INPUT)
            .flat_map(|_| pieces[random.usize(..pieces.len())])
            .copied()
            .collect();
        // Terminals skip NUL inside a sequence, so a query that is split by one still counts.
        let output = filtered(&input).replace("\\x00", "");
        assert!(
            !output.contains("\\x1b]52;c;?") && !output.contains("\\x9d52;c;?"),
            "{}",
            escaped(&input)
        );
    }
}

#[test]
fn control_string_that_is_unclassified_at_the_limit_is_dropped() {
    let limit = usize::try_from(ESCAPE_BYTES.row().default).unwrap();
    // An OSC cannot be classified until the `;` after its number, which leading zeros put off.
    let title = |length: usize| format!("\x1b]{};title\x07", "0".repeat(length - "\x1b];".len()));
    assert_eq!(
        filtered(title(limit).as_bytes()),
        escaped(title(limit).as_bytes())
    );
    assert_eq!(filtered(title(limit + 1).as_bytes()), "");
}
