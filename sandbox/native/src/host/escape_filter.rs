//! This module removes, from a sandbox's output, the escape sequences that make a terminal reveal
//! the clipboard or a file.
//!
//! All of those sequences are control strings: OSC, DCS or APC. The filter buffers the start of
//! each control string until `classify` can tell what it is. The string is then either released,
//! and the rest streams through, or dropped whole. So the terminal never sees a beginning that
//! later bytes could turn into a request, and a large clipboard write or image needs no buffer.

mod classify;
#[cfg(test)]
mod tests;

use weir_limits::sandbox::ESCAPE_BYTES;

use self::classify::{FilterAction, StringKind};

const BEL: u8 = 0x07;
const CAN: u8 = 0x18;
const SUB: u8 = 0x1a;
const ESC: u8 = 0x1b;
/// In UTF-8, this is the first byte of U+0080 to U+00BF, which include the one-character forms of
/// the introducers.
const C1_LEAD: u8 = 0xc2;
const C1_STRING_TERMINATOR: u8 = 0x9c;

/// A filter for one terminal's output. Whatever is still buffered when the output ends is never
/// written.
#[derive(Default)]
pub(super) struct EscapeFilter {
    state: ParserState,
    /// The bytes of the sequence that has not been classified yet.
    buffered: Vec<u8>,
    /// The buffered bytes that come after the introducer, without the control characters that
    /// terminals ignore there.
    header: Vec<u8>,
    /// The number of bytes that remain of the current UTF-8 character.
    continuation_bytes: u32,
    /// Whether a DCS is open. tmux and screen pass its content on to the outer terminal, so
    /// sequences in it count too.
    in_dcs: bool,
}

#[derive(Clone, Copy, Default)]
enum ParserState {
    #[default]
    Text,
    AfterC1Lead,
    AfterEscape,
    /// The last byte was the ESC that ended a string, whose terminator has already been written or
    /// dropped.
    AfterStringEnd,
    /// The start of a control string is being buffered.
    Header(StringKind),
    /// The rest of a control string is being dropped.
    Dropping,
}

impl EscapeFilter {
    /// Filters the next part of the output, and returns the bytes that the terminal may be given.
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
            ParserState::AfterEscape | ParserState::AfterStringEnd => {
                self.after_escape(byte, output)
            }
            ParserState::Header(kind) => self.in_header(kind, byte, output),
            ParserState::Dropping => match byte {
                // Inside a DCS, the terminator that follows may be that of the DCS.
                ESC if self.in_dcs => self.buffer(ESC, ParserState::AfterEscape),
                ESC => self.buffer(ESC, ParserState::AfterStringEnd),
                BEL | CAN | SUB | C1_STRING_TERMINATOR => self.state = ParserState::Text,
                // The rest is harmless without its introducer, so an unfinished string hides at
                // most one line.
                b'\n' => {
                    self.state = ParserState::Text;
                    output.push(byte);
                }
                _ => {}
            },
        }
    }

    fn in_text(&mut self, byte: u8, output: &mut Vec<u8>) {
        // In UTF-8, a continuation byte has one leading 1 bit, and a first byte has one for each
        // byte of its character.
        if self.continuation_bytes > 0 && byte.leading_ones() == 1 {
            self.continuation_bytes -= 1;
            output.push(byte);
            return;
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
        // tmux requires each ESC of a sequence that it passes on to be doubled.
        let is_doubled = self.buffered.ends_with(&[ESC, ESC]);
        match byte {
            ESC if is_doubled => {}
            ESC => self.buffer(byte, ParserState::AfterEscape),
            CAN | SUB => {
                self.discard(ParserState::Text);
                output.push(byte);
            }
            // Terminals execute or skip these control characters, and then continue the sequence.
            ..0x20 => output.push(byte),
            0x7f.. => {}
            b']' => self.buffer(byte, ParserState::Header(StringKind::Osc)),
            b'P' => self.buffer(byte, ParserState::Header(StringKind::Dcs)),
            b'_' => self.buffer(byte, ParserState::Header(StringKind::Apc)),
            // screen would pass on the first ESC alone, for later text to complete. BEL ends a
            // string just as well.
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
            // This is how screen passes a sequence on. The DCS is released or dropped together with
            // that sequence.
            ESC if kind == StringKind::Dcs && self.header.is_empty() => {
                self.in_dcs = true;
                self.buffer(byte, ParserState::AfterEscape);
            }
            ESC if !self.in_dcs && kind.classify_whole(&self.header) == FilterAction::Pass => {
                self.buffered.extend([ESC, b'\\']);
                self.release(output);
                self.buffer(ESC, ParserState::AfterStringEnd);
            }
            BEL if kind == StringKind::Osc
                && kind.classify_whole(&self.header) == FilterAction::Pass =>
            {
                self.buffered.push(byte);
                self.release(output);
            }
            // No real string has a non-ASCII byte this early, and terminals differ in how they
            // treat one.
            ESC | CAN | SUB | BEL | 0x80.. => {
                self.discard(ParserState::Dropping);
                self.step(byte, output);
            }
            ..0x20 | 0x7f => self.buffered.push(byte),
            _ => {
                self.buffered.push(byte);
                self.header.push(byte);
                match kind.classify_start(&self.header) {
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
