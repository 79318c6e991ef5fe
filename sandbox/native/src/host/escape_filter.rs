//! Dropping the escape sequences that make a terminal hand over the clipboard or a file.
//!
//! All of them are control strings: OSC, DCS or APC. The start of each such string is held back until it shows what
//! the string is. Then it is either released, and the rest follows as it comes, or dropped together with the rest.
//! So the terminal never sees a beginning that later bytes could turn into a request, and a large copy or image
//! needs no buffer.

use weir_limits::sandbox::ESCAPE_BYTES;

const BEL: u8 = 0x07;
const CAN: u8 = 0x18;
const SUB: u8 = 0x1a;
const ESC: u8 = 0x1b;
/// The first byte of U+0080 to U+00BF in UTF-8, among which are the one-character forms of the introducers.
const C1_LEAD: u8 = 0xc2;
const C1_STRING_TERMINATOR: u8 = 0x9c;

/// A filter for one terminal's output. What it still holds when the output ends is never written.
#[derive(Default)]
pub(super) struct EscapeFilter {
    state: ParserState,
    /// The bytes of the sequence that has not been judged yet.
    buffered: Vec<u8>,
    /// Those of them that come after the introducer, less the control characters that terminals ignore there.
    header: Vec<u8>,
    /// How many more bytes the current UTF-8 character has.
    continuation_bytes: u32,
    /// A DCS is open. tmux and screen pass its content on to the terminal around them, so sequences in it count too.
    in_dcs: bool,
}

#[derive(Clone, Copy, Default)]
enum ParserState {
    #[default]
    Text,
    AfterC1Lead,
    AfterEscape,
    /// After the ESC that ended a string whose terminator has been dealt with.
    AfterStringEnd,
    Header(StringKind),
    Dropping,
}

#[derive(Clone, Copy, PartialEq)]
enum StringKind {
    Osc,
    Dcs,
    Apc,
}

#[derive(PartialEq)]
enum FilterAction {
    Pass,
    Drop,
    NeedMore,
}

impl EscapeFilter {
    /// What the terminal may be given, now that `input` has followed all that came before.
    pub(super) fn filter(&mut self, input: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(input.len());
        for &byte in input {
            self.step(byte, &mut output);
        }
        output
    }

    fn step(&mut self, byte: u8, output: &mut Vec<u8>) {
        match self.state {
            ParserState::Text => self.in_text(byte, output),
            ParserState::AfterC1Lead => match StringKind::from_c1(byte) {
                Some(kind) => self.buffer(byte, ParserState::Header(kind)),
                None => {
                    self.release(output);
                    self.continuation_bytes = 1;
                    self.in_text(byte, output);
                }
            },
            ParserState::AfterStringEnd if byte == b'\\' => self.discard(ParserState::Text),
            ParserState::AfterEscape | ParserState::AfterStringEnd => self.after_escape(byte, output),
            ParserState::Header(kind) => self.in_header(kind, byte, output),
            ParserState::Dropping => match byte {
                // Inside a DCS, the terminator that follows may be that of the DCS.
                ESC if self.in_dcs => self.buffer(ESC, ParserState::AfterEscape),
                ESC => self.buffer(ESC, ParserState::AfterStringEnd),
                BEL | CAN | SUB | C1_STRING_TERMINATOR => self.state = ParserState::Text,
                // What is left is harmless without its introducer, so an unfinished string hides one line at most.
                b'\n' => {
                    self.state = ParserState::Text;
                    output.push(byte);
                }
                _ => {}
            },
        }
    }

    fn in_text(&mut self, byte: u8, output: &mut Vec<u8>) {
        if self.continuation_bytes > 0 && byte.leading_ones() == 1 {
            self.continuation_bytes -= 1;
            return output.push(byte);
        }
        self.continuation_bytes = 0;
        match (byte, StringKind::from_c1(byte)) {
            (ESC, _) => self.buffer(byte, ParserState::AfterEscape),
            (C1_LEAD, _) => self.buffer(byte, ParserState::AfterC1Lead),
            (_, Some(kind)) => self.buffer(byte, ParserState::Header(kind)),
            _ => {
                self.continuation_bytes = byte.leading_ones().saturating_sub(1);
                output.push(byte);
            }
        }
    }

    fn after_escape(&mut self, byte: u8, output: &mut Vec<u8>) {
        // tmux wants each ESC of a sequence that it passes on to be doubled.
        let is_doubled = self.buffered.ends_with(&[ESC, ESC]);
        match byte {
            ESC if is_doubled => {}
            ESC => self.buffer(byte, ParserState::AfterEscape),
            CAN | SUB => {
                self.discard(ParserState::Text);
                output.push(byte);
            }
            // Terminals obey or skip these, and then go on with the sequence.
            ..0x20 => output.push(byte),
            0x7f.. => {}
            b']' => self.buffer(byte, ParserState::Header(StringKind::Osc)),
            b'P' => self.buffer(byte, ParserState::Header(StringKind::Dcs)),
            b'_' => self.buffer(byte, ParserState::Header(StringKind::Apc)),
            // screen would pass on the first ESC alone, for later text to complete. BEL ends a string just as well.
            b'\\' if is_doubled => {
                self.discard(ParserState::Text);
                output.push(BEL);
            }
            _ => {
                self.in_dcs &= byte != b'\\';
                self.buffered.push(byte);
                self.release(output);
            }
        }
    }

    fn in_header(&mut self, kind: StringKind, byte: u8, output: &mut Vec<u8>) {
        if self.buffered.len() as u64 >= ESCAPE_BYTES.row().default {
            self.discard(ParserState::Dropping);
            return self.step(byte, output);
        }
        match byte {
            // screen's way to pass a sequence on. The DCS is released or dropped with that sequence.
            ESC if kind == StringKind::Dcs && self.header.is_empty() => {
                self.in_dcs = true;
                self.buffer(byte, ParserState::AfterEscape);
            }
            ESC if !self.in_dcs && kind.classify(&self.header, true) == FilterAction::Pass => {
                self.buffered.extend([ESC, b'\\']);
                self.release(output);
                self.buffer(ESC, ParserState::AfterStringEnd);
            }
            BEL if kind == StringKind::Osc && kind.classify(&self.header, true) == FilterAction::Pass => {
                self.buffered.push(byte);
                self.release(output);
            }
            // No real string has a byte beyond ASCII so early, and terminals differ in what they make of one.
            ESC | CAN | SUB | BEL | 0x80.. => {
                self.discard(ParserState::Dropping);
                self.step(byte, output);
            }
            ..0x20 | 0x7f => self.buffered.push(byte),
            _ => {
                self.buffered.push(byte);
                self.header.push(byte);
                match kind.classify(&self.header, false) {
                    FilterAction::Pass => {
                        self.in_dcs |= kind == StringKind::Dcs;
                        self.release(output);
                    }
                    FilterAction::Drop => self.discard(ParserState::Dropping),
                    FilterAction::NeedMore => {}
                }
            }
        }
    }

    fn buffer(&mut self, byte: u8, next: ParserState) {
        self.buffered.push(byte);
        self.state = next;
    }

    fn release(&mut self, output: &mut Vec<u8>) {
        output.extend(&self.buffered);
        self.discard(ParserState::Text);
    }

    fn discard(&mut self, next: ParserState) {
        self.buffered.clear();
        self.header.clear();
        self.state = next;
    }
}

impl StringKind {
    fn from_c1(byte: u8) -> Option<StringKind> {
        match byte {
            0x90 => Some(StringKind::Dcs),
            0x9d => Some(StringKind::Osc),
            0x9f => Some(StringKind::Apc),
            _ => None,
        }
    }

    /// Judges a string by its start. If it `has_ended`, that is all of it.
    fn classify(self, header: &[u8], has_ended: bool) -> FilterAction {
        match self {
            StringKind::Osc => classify_osc(header, has_ended),
            // kitty's remote control, and its requests to edit a file or to run ssh.
            StringKind::Dcs => drop_prefix(header, b"@kitty-", has_ended),
            // kitty's images may name a file for the terminal to read, in place of direct data.
            StringKind::Apc => match header.strip_prefix(b"G") {
                Some(keys) => classify_by_key(keys, b',', b"t=", has_ended, |medium| medium == b"d"),
                None => FilterAction::Pass,
            },
        }
    }
}

fn classify_osc(header: &[u8], has_ended: bool) -> FilterAction {
    // Some terminals read the number as leniently as `atoi` does.
    let padding = header.iter().take_while(|byte| matches!(byte, b' ' | b'+' | b'-')).count();
    let header = &header[padding..];
    let (digits, rest) = header.split_at(header.iter().take_while(|byte| byte.is_ascii_digit()).count());
    if rest.is_empty() {
        return if has_ended { FilterAction::Pass } else { FilterAction::NeedMore };
    }
    if digits.is_empty() {
        return FilterAction::Pass;
    }
    // A larger number could wrap round to one of those below.
    let number = str::from_utf8(digits).ok().and_then(|digits| digits.parse::<u16>().ok());
    let (Some(number), Some(arguments)) = (number, rest.strip_prefix(b";")) else { return FilterAction::Drop };
    match number {
        52 => classify_clipboard(arguments, has_ended),
        // iTerm2's request for a file, under its old number and its new one.
        50 | 1337 => drop_prefix(arguments, b"RequestUpload", has_ended),
        // kitty's file transfer.
        5113 => FilterAction::Drop,
        // kitty's own clipboard protocol.
        5522 => classify_by_key(arguments, b':', b"type=", has_ended, |kind| {
            matches!(kind, b"write" | b"wdata" | b"walias")
        }),
        _ => FilterAction::Pass,
    }
}

/// OSC 52 names its selections, and then has base64 to copy, `!` or nothing to clear, or `?` to read.
fn classify_clipboard(arguments: &[u8], has_ended: bool) -> FilterAction {
    let selections = arguments.iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
    match arguments[selections..] {
        [] | [b';'] if !has_ended => FilterAction::NeedMore,
        [b';'] => FilterAction::Pass,
        [b';', first, ..] if first.is_ascii_alphanumeric() || matches!(first, b'+' | b'/' | b'=' | b'!') => {
            FilterAction::Pass
        }
        _ => FilterAction::Drop,
    }
}

fn drop_prefix(header: &[u8], prefix: &[u8], has_ended: bool) -> FilterAction {
    if !header.iter().zip(prefix).all(|(ours, theirs)| ours.eq_ignore_ascii_case(theirs)) {
        FilterAction::Pass
    } else if header.len() >= prefix.len() {
        FilterAction::Drop
    } else if has_ended {
        FilterAction::Pass
    } else {
        FilterAction::NeedMore
    }
}

/// Judges a list of `key=value` pairs that ends at a semicolon, by every value that it gives `key`.
fn classify_by_key(
    header: &[u8],
    separator: u8,
    key: &[u8],
    has_ended: bool,
    is_harmless: fn(&[u8]) -> bool,
) -> FilterAction {
    let Some(pairs) = header.strip_suffix(b";").or(has_ended.then_some(header)) else { return FilterAction::NeedMore };
    let mut values = pairs.split(|byte| *byte == separator).filter_map(|pair| pair.strip_prefix(key));
    if pairs.iter().all(u8::is_ascii_graphic) && values.all(is_harmless) {
        FilterAction::Pass
    } else {
        FilterAction::Drop
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The output for `input`, which must be the same wherever reads divide it.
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
            "\x1b]0;title\x07\x1b]8;;https://example.test/?a\x1b\\link\x1b]8;;\x1b\\\x1b]11;?\x1b\\\x1b]112\x1b\\",
            "\x1b]1337;File=inline=1:aGk=\x07\x1b_Ga=T,t=d;aGk=\x1b\\\x1b_Ga=d\x1b\\\x1bPq#0~~\x1b\\\x1bP+q544e\x1b\\",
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
            b"\x1b", b"]", b"\x1b]", b"52;", b"c;", b"?", b"\x07", b"\\", b"P", b"\x18", b"\0", b"\xc2", b"\x9d",
            b"52;c;?",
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
}
