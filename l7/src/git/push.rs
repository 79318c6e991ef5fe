//! This module parses the start of a `git-receive-pack` request, so that the policy can decide on
//! each ref of a push.
//!
//! The request opens with a list of commands, one for each ref, in git's pkt-line format: each
//! packet starts with its length in four hex digits, and the flush packet `0000` ends the list. The
//! pack data that follows is not parsed.

#[cfg(test)]
mod tests;

use weir_limits::Limits;
use weir_limits::rpc::PUSH_COMMANDS;

use crate::content::ContentError::{self, Expected};
use crate::http::Fields;

const LENGTH_PREFIX_BYTES: usize = 4;
const FLUSH_PACKET: &[u8] = b"0000";
const SHALLOW_PREFIX: &[u8] = b"shallow ";
/// git's own limit on a packet, including its length prefix.
const MAX_PACKET_BYTES: usize = 65520;
/// git stores a ref as a file, and no path is longer than this.
const MAX_REF_NAME_BYTES: usize = 4096;
/// A packet of `side-band`, the smaller of the two variants, carries this much data after its band
/// number.
const SIDE_BAND_DATA_BYTES: usize = 995;
/// This side band carries protocol data, as opposed to progress or error messages.
const DATA_BAND: u8 = 1;
const SHA1_HEX_DIGITS: usize = 40;
const SHA256_HEX_DIGITS: usize = 64;

/// Finds where the commands end, in a body that is still arriving. It reads each packet's length
/// only once.
#[derive(Default)]
pub struct PushScanner {
    /// The offset of the first packet that has not been skipped yet.
    next_packet: usize,
    /// The offset of the packet before `next_packet`.
    last_packet: usize,
}

/// The validated commands of one push.
#[derive(Debug, PartialEq, Eq)]
pub struct PushRequest<'a> {
    /// The packets before the flush packet.
    packets: &'a [u8],
}

/// The change that a push requests for one ref.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RefUpdate<'a> {
    /// The full name of the ref. It has been validated, so no server can read it as another name.
    pub name: &'a str,
    /// Whether the ref is to be deleted, rather than created or moved.
    pub is_delete: bool,
}

impl PushScanner {
    /// Returns whether `prefix` is enough for [`PushRequest::parse`]. Each call must extend the
    /// previous `prefix`.
    ///
    /// git probes a server with a body that has no commands. Nothing may follow the flush packet of
    /// such a body, so it is not complete until more data shows it to be invalid, or the body ends.
    pub fn is_complete(&mut self, prefix: &[u8], limits: &Limits) -> Result<bool, ContentError> {
        loop {
            let length_end = self.next_packet + LENGTH_PREFIX_BYTES;
            limits.check(PUSH_COMMANDS, length_end)?;
            let Some(digits) = prefix.get(self.next_packet..length_end) else {
                return Ok(false);
            };
            let length = parse_length(digits).ok_or(Expected("the length of a git packet"))?;

            if length == 0 {
                let has_more_data = prefix.len() > length_end;
                return Ok(has_more_data || self.last_packet_is_command(prefix));
            }
            self.last_packet = self.next_packet;
            self.next_packet += length;
        }
    }

    /// Returns whether there was a packet before the flush, and it was a command and not a
    /// `shallow` line.
    fn last_packet_is_command(&self, prefix: &[u8]) -> bool {
        self.next_packet > 0
            && !prefix[self.last_packet + LENGTH_PREFIX_BYTES..].starts_with(SHALLOW_PREFIX)
    }
}

impl<'a> PushRequest<'a> {
    /// Rejects a compressed request, in which the upstream would read other bytes than those that
    /// are evaluated.
    pub fn check_head(fields: &Fields) -> Result<(), ContentError> {
        if fields.has_content_encoding() {
            return Err(Expected("a push without Content-Encoding"));
        }
        Ok(())
    }

    /// Parses a whole body, or a prefix of one that [`PushScanner`] has found complete.
    pub fn parse(prefix: &'a [u8], limits: &Limits) -> Result<Self, ContentError> {
        let mut scanner = PushScanner::default();
        let is_complete = scanner.is_complete(prefix, limits)?;
        let ends_with_flush = prefix.get(scanner.next_packet..) == Some(FLUSH_PACKET);
        if !is_complete && !ends_with_flush && !prefix.is_empty() {
            return Err(Expected("a flush packet after the commands of a push"));
        }

        let push = Self {
            packets: &prefix[..scanner.next_packet],
        };
        for line in push.lines() {
            if line == b"push-cert" {
                return Err(Expected("a push that is not signed"));
            }
            let is_shallow = line.strip_prefix(SHALLOW_PREFIX).is_some_and(is_object_id);
            if !is_shallow && parse_command(line).is_none() {
                return Err(Expected("two object ids and the name of a ref"));
            }
        }

        let has_more_data = prefix.len() > scanner.next_packet + LENGTH_PREFIX_BYTES;
        if has_more_data && push.commands().next().is_none() {
            return Err(Expected("nothing after a push without commands"));
        }
        Ok(push)
    }

    /// Returns the commands, in the client's order.
    pub fn commands(&self) -> impl Iterator<Item = RefUpdate<'a>> + use<'a> {
        self.lines().filter_map(parse_command)
    }

    /// Returns, in pieces, the response body that makes git print `reason` beside each ref.
    ///
    /// Returns `None` if the client did not ask for a status report.
    pub fn rejection_report(
        &self,
        reason: impl Fn(RefUpdate<'a>) -> String,
    ) -> Option<impl Iterator<Item = Vec<u8>>> {
        if !self.has_capability([b"report-status", b"report-status-v2"]) {
            return None;
        }
        let use_side_band = self.has_capability([b"side-band", b"side-band-64k"]);

        let ref_lines = self
            .commands()
            .map(move |command| format!("ng {} {}\n", command.name, reason(command)));
        // `ng` marks a ref that was not updated, and `unpack ok` keeps git from blaming the pack
        // data.
        let lines = std::iter::once("unpack ok\n".to_owned()).chain(ref_lines);
        let report = lines
            .map(|line| encode_packet(&[], line.as_bytes()))
            .chain([FLUSH_PACKET.to_vec()]);

        // With a side band, the report's packets are the data of outer packets, which end with a
        // flush of their own.
        let framed = report.map(move |packet| {
            if use_side_band {
                wrap_in_side_band(&packet)
            } else {
                packet
            }
        });
        let outer_flush = if use_side_band {
            Some(FLUSH_PACKET.to_vec())
        } else {
            None
        };
        Some(framed.chain(outer_flush))
    }

    /// Returns whether the client lists one of `names` among its capabilities, which follow a NUL
    /// in any packet.
    fn has_capability(&self, names: [&[u8]; 2]) -> bool {
        let lists = self
            .packets()
            .filter_map(|packet| packet.splitn(2, |byte| *byte == 0).nth(1));
        lists
            .flat_map(|list| list.split(u8::is_ascii_whitespace))
            .any(|capability| names.contains(&capability))
    }

    /// Yields the data of each packet, without its length prefix.
    fn packets(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut rest = self.packets;
        std::iter::from_fn(move || {
            let length = parse_length(rest.get(..LENGTH_PREFIX_BYTES)?)?;
            rest.split_off(..length)?.get(LENGTH_PREFIX_BYTES..)
        })
    }

    /// Yields the data of each packet, without its newline or its capabilities.
    fn lines(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let lines = self
            .packets()
            .map(|packet| packet.strip_suffix(b"\n").unwrap_or(packet));
        lines.filter_map(|line| line.split(|byte| *byte == 0).next())
    }
}

/// Parses a packet's length prefix. The length is zero for a flush packet, and otherwise includes
/// the prefix.
fn parse_length(digits: &[u8]) -> Option<usize> {
    let mut length = 0;
    for digit in digits {
        length = length * 16 + char::from(*digit).to_digit(16)? as usize;
    }
    let is_valid = length == 0 || (LENGTH_PREFIX_BYTES + 1..=MAX_PACKET_BYTES).contains(&length);
    is_valid.then_some(length)
}

/// Encodes one packet. `band` is the number of a side band, or is empty.
fn encode_packet(band: &[u8], data: &[u8]) -> Vec<u8> {
    let length = format!("{:04x}", LENGTH_PREFIX_BYTES + band.len() + data.len());
    [length.as_bytes(), band, data].concat()
}

fn wrap_in_side_band(data: &[u8]) -> Vec<u8> {
    data.chunks(SIDE_BAND_DATA_BYTES)
        .flat_map(|chunk| encode_packet(&[DATA_BAND], chunk))
        .collect()
}

/// Parses `OLD_ID NEW_ID REF`. A new id of all zeros deletes the ref.
fn parse_command(line: &[u8]) -> Option<RefUpdate<'_>> {
    let (old_id, rest) = str::from_utf8(line).ok()?.split_once(' ')?;
    let (new_id, name) = rest.split_once(' ')?;
    let has_valid_ids = is_object_id(old_id.as_bytes())
        && is_object_id(new_id.as_bytes())
        && old_id.len() == new_id.len();
    if !has_valid_ids || !is_valid_ref_name(name) {
        return None;
    }
    Some(RefUpdate {
        name,
        is_delete: new_id.bytes().all(|digit| digit == b'0'),
    })
}

fn is_object_id(text: &[u8]) -> bool {
    matches!(text.len(), SHA1_HEX_DIGITS | SHA256_HEX_DIGITS)
        && text.iter().all(u8::is_ascii_hexdigit)
}

/// Applies the rules of `git check-ref-format`, because a more lenient server could read `a/../b`
/// as `b`.
fn is_valid_ref_name(name: &str) -> bool {
    name.len() < MAX_REF_NAME_BYTES
        && name
            .split('/')
            .all(|part| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock"))
        && !name.contains(|c: char| c.is_control() || c.is_whitespace() || "~^:?*[\\".contains(c))
        && !name.contains("..")
        && !name.contains("@{")
        && !name.ends_with('.')
}
