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
    state: State,
    /// The bytes of the sequence that has not been judged yet.
    held: Vec<u8>,
    /// Those of them that come after the introducer, less the control characters that terminals ignore there.
    header: Vec<u8>,
    /// How many more bytes the current UTF-8 character has.
    continuation_bytes: u32,
    /// A DCS is open. tmux and screen pass its content on to the terminal around them, so sequences in it count too.
    in_dcs: bool,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Text,
    AfterC1Lead,
    AfterEscape,
    /// After the ESC that ended a string whose terminator has been dealt with.
    AfterStringEnd,
    Header(Kind),
    Dropping,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Osc,
    Dcs,
    Apc,
}

#[derive(PartialEq)]
enum Verdict {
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
            State::Text => self.text(byte, output),
            State::AfterC1Lead => match Kind::of_c1(byte) {
                Some(kind) => self.hold(byte, State::Header(kind)),
                None => {
                    self.release(output);
                    self.continuation_bytes = 1;
                    self.text(byte, output);
                }
            },
            State::AfterStringEnd if byte == b'\\' => self.discard(State::Text),
            State::AfterEscape | State::AfterStringEnd => self.after_escape(byte, output),
            State::Header(kind) => self.header(kind, byte, output),
            State::Dropping => match byte {
                // Inside a DCS, the terminator that follows may be that of the DCS.
                ESC if self.in_dcs => self.hold(ESC, State::AfterEscape),
                ESC => self.hold(ESC, State::AfterStringEnd),
                BEL | CAN | SUB | C1_STRING_TERMINATOR => self.state = State::Text,
                // What is left is harmless without its introducer, so an unfinished string hides one line at most.
                b'\n' => {
                    self.state = State::Text;
                    output.push(byte);
                }
                _ => {}
            },
        }
    }

    fn text(&mut self, byte: u8, output: &mut Vec<u8>) {
        if self.continuation_bytes > 0 && byte.leading_ones() == 1 {
            self.continuation_bytes -= 1;
            return output.push(byte);
        }
        self.continuation_bytes = 0;
        match (byte, Kind::of_c1(byte)) {
            (ESC, _) => self.hold(byte, State::AfterEscape),
            (C1_LEAD, _) => self.hold(byte, State::AfterC1Lead),
            (_, Some(kind)) => self.hold(byte, State::Header(kind)),
            _ => {
                self.continuation_bytes = byte.leading_ones().saturating_sub(1);
                output.push(byte);
            }
        }
    }

    fn after_escape(&mut self, byte: u8, output: &mut Vec<u8>) {
        // tmux wants each ESC of a sequence that it passes on to be doubled.
        let is_doubled = self.held.ends_with(&[ESC, ESC]);
        match byte {
            ESC if is_doubled => {}
            ESC => self.hold(byte, State::AfterEscape),
            CAN | SUB => {
                self.discard(State::Text);
                output.push(byte);
            }
            // Terminals obey or skip these, and then go on with the sequence.
            ..0x20 => output.push(byte),
            0x7f.. => {}
            b']' => self.hold(byte, State::Header(Kind::Osc)),
            b'P' => self.hold(byte, State::Header(Kind::Dcs)),
            b'_' => self.hold(byte, State::Header(Kind::Apc)),
            // screen would pass on the first ESC alone, for later text to complete. BEL ends a string just as well.
            b'\\' if is_doubled => {
                self.discard(State::Text);
                output.push(BEL);
            }
            _ => {
                self.in_dcs &= byte != b'\\';
                self.held.push(byte);
                self.release(output);
            }
        }
    }

    fn header(&mut self, kind: Kind, byte: u8, output: &mut Vec<u8>) {
        if self.held.len() as u64 >= ESCAPE_BYTES.row().default {
            self.discard(State::Dropping);
            return self.step(byte, output);
        }
        match byte {
            // screen's way to pass a sequence on. The DCS is released or dropped with that sequence.
            ESC if kind == Kind::Dcs && self.header.is_empty() => {
                self.in_dcs = true;
                self.hold(byte, State::AfterEscape);
            }
            ESC if !self.in_dcs && kind.judge(&self.header, true) == Verdict::Pass => {
                self.held.extend([ESC, b'\\']);
                self.release(output);
                self.hold(ESC, State::AfterStringEnd);
            }
            BEL if kind == Kind::Osc && kind.judge(&self.header, true) == Verdict::Pass => {
                self.held.push(byte);
                self.release(output);
            }
            // No real string has a byte beyond ASCII so early, and terminals differ in what they make of one.
            ESC | CAN | SUB | BEL | 0x80.. => {
                self.discard(State::Dropping);
                self.step(byte, output);
            }
            ..0x20 | 0x7f => self.held.push(byte),
            _ => {
                self.held.push(byte);
                self.header.push(byte);
                match kind.judge(&self.header, false) {
                    Verdict::Pass => {
                        self.in_dcs |= kind == Kind::Dcs;
                        self.release(output);
                    }
                    Verdict::Drop => self.discard(State::Dropping),
                    Verdict::NeedMore => {}
                }
            }
        }
    }

    fn hold(&mut self, byte: u8, next: State) {
        self.held.push(byte);
        self.state = next;
    }

    fn release(&mut self, output: &mut Vec<u8>) {
        output.extend(&self.held);
        self.discard(State::Text);
    }

    fn discard(&mut self, next: State) {
        self.held.clear();
        self.header.clear();
        self.state = next;
    }
}

impl Kind {
    fn of_c1(byte: u8) -> Option<Kind> {
        match byte {
            0x90 => Some(Kind::Dcs),
            0x9d => Some(Kind::Osc),
            0x9f => Some(Kind::Apc),
            _ => None,
        }
    }

    /// Judges a string by its start. If it `has_ended`, that is all of it.
    fn judge(self, header: &[u8], has_ended: bool) -> Verdict {
        match self {
            Kind::Osc => judge_osc(header, has_ended),
            // kitty's remote control, and its requests to edit a file or to run ssh.
            Kind::Dcs => drop_prefix(header, b"@kitty-", has_ended),
            // kitty's images may name a file for the terminal to read, in place of direct data.
            Kind::Apc => match header.strip_prefix(b"G") {
                Some(keys) => judge_key(keys, b',', b"t=", has_ended, |medium| medium == b"d"),
                None => Verdict::Pass,
            },
        }
    }
}

fn judge_osc(header: &[u8], has_ended: bool) -> Verdict {
    // Some terminals read the number as leniently as `atoi` does.
    let padding = header.iter().take_while(|byte| matches!(byte, b' ' | b'+' | b'-')).count();
    let header = &header[padding..];
    let (digits, rest) = header.split_at(header.iter().take_while(|byte| byte.is_ascii_digit()).count());
    if rest.is_empty() {
        return if has_ended { Verdict::Pass } else { Verdict::NeedMore };
    }
    if digits.is_empty() {
        return Verdict::Pass;
    }
    // A larger number could wrap round to one of those below.
    let number = str::from_utf8(digits).ok().and_then(|digits| digits.parse::<u16>().ok());
    let (Some(number), Some(arguments)) = (number, rest.strip_prefix(b";")) else { return Verdict::Drop };
    match number {
        52 => judge_clipboard(arguments, has_ended),
        // iTerm2's request for a file, under its old number and its new one.
        50 | 1337 => drop_prefix(arguments, b"RequestUpload", has_ended),
        // kitty's file transfer.
        5113 => Verdict::Drop,
        // kitty's own clipboard protocol.
        5522 => judge_key(arguments, b':', b"type=", has_ended, |kind| matches!(kind, b"write" | b"wdata" | b"walias")),
        _ => Verdict::Pass,
    }
}

/// OSC 52 names its selections, and then has base64 to copy, `!` or nothing to clear, or `?` to read.
fn judge_clipboard(arguments: &[u8], has_ended: bool) -> Verdict {
    let selections = arguments.iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
    match arguments[selections..] {
        [] | [b';'] if !has_ended => Verdict::NeedMore,
        [b';'] => Verdict::Pass,
        [b';', first, ..] if first.is_ascii_alphanumeric() || matches!(first, b'+' | b'/' | b'=' | b'!') => {
            Verdict::Pass
        }
        _ => Verdict::Drop,
    }
}

fn drop_prefix(header: &[u8], prefix: &[u8], has_ended: bool) -> Verdict {
    if !header.iter().zip(prefix).all(|(ours, theirs)| ours.eq_ignore_ascii_case(theirs)) {
        Verdict::Pass
    } else if header.len() >= prefix.len() {
        Verdict::Drop
    } else if has_ended {
        Verdict::Pass
    } else {
        Verdict::NeedMore
    }
}

/// Judges a list of `key=value` pairs that ends at a semicolon, by every value that it gives `key`.
fn judge_key(header: &[u8], separator: u8, key: &[u8], has_ended: bool, is_harmless: fn(&[u8]) -> bool) -> Verdict {
    let Some(pairs) = header.strip_suffix(b";").or(has_ended.then_some(header)) else { return Verdict::NeedMore };
    let mut values = pairs.split(|byte| *byte == separator).filter_map(|pair| pair.strip_prefix(key));
    if pairs.iter().all(u8::is_ascii_graphic) && values.all(is_harmless) { Verdict::Pass } else { Verdict::Drop }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The output for `input`, which must be the same wherever reads divide it.
    fn filtered(input: &[u8]) -> String {
        let whole = EscapeFilter::default().filter(input);
        let mut filter = EscapeFilter::default();
        assert_eq!(input.chunks(1).flat_map(|byte| filter.filter(byte)).collect::<Vec<_>>(), whole);
        shown(&whole)
    }

    fn shown(bytes: &[u8]) -> String {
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
            assert_eq!(filtered(&[b"before", request, b"after"].concat()), "beforeafter", "{}", shown(request));
        }
    }

    #[test]
    fn copying_and_all_else_passes_unchanged() {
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
            assert_eq!(filtered(output.as_bytes()), shown(output.as_bytes()));
        }
    }

    #[test]
    fn a_multiplexer_is_given_no_request_to_pass_on_whole_or_in_pieces() {
        let cases: [(&[u8], &[u8]); 4] = [
            (b"\x1bPtmux;\x1b\x1b]52;c;?\x07\x1b\\", b"\x1bPtmux;\x1b\\"),
            (b"\x1bP\x1b]52;c;\x1b\\\x1bP?\x07\x1b\\", b"\x1b\\"),
            (b"\x1bPtmux;\x1b\x1b\x1b\\]52;c;?\x07", b"\x1bPtmux;\x07]52;c;?\x07"),
            (b"\x1bP\x1b]52;c;?\x07@kitty-cmd", b"@kitty-cmd"),
        ];
        for (input, output) in cases {
            let filtered = filtered(input);
            assert!(filtered.starts_with(&shown(output)) && !filtered.contains("\\x1b]"), "{filtered}");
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
            assert!(!output.contains("\\x1b]52;c;?") && !output.contains("\\x9d52;c;?"), "{}", shown(&input));
        }
    }

    #[test]
    fn a_control_string_that_stays_undecided_past_the_bound_is_dropped() {
        let bound = usize::try_from(ESCAPE_BYTES.row().default).unwrap();
        let title = |held: usize| format!("\x1b]{};title\x07", "0".repeat(held - "\x1b];".len()));
        assert_eq!(filtered(title(bound).as_bytes()), shown(title(bound).as_bytes()));
        assert_eq!(filtered(title(bound + 1).as_bytes()), "");
    }
}
