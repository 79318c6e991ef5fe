//! The start of a `git-receive-pack` request, which says what will become of each ref. The pack follows it.

use weir_limits::Limits;
use weir_limits::rpc::PUSH_COMMANDS;

use crate::ContentError;
use crate::http::Fields;

const LENGTH_PREFIX_BYTES: usize = 4;
const FLUSH_PACKET: &[u8] = b"0000";
const SHALLOW_PREFIX: &[u8] = b"shallow ";
/// git's own bound on a packet, with its length.
const MAX_PACKET_BYTES: usize = 65520;
/// A ref is a file, and no path is longer.
const MAX_REF_NAME_BYTES: usize = 4096;
/// What fits a packet of the narrower side band, after the band's number.
const SIDE_BAND_DATA_BYTES: usize = 995;

/// Finds where the commands end, in a body that is still arriving. It looks at each packet's length once.
#[derive(Default)]
pub struct PushScanner {
    next_packet: usize,
    /// Where the packet before that starts.
    last_packet: usize,
}

/// The commands of one push.
#[derive(Debug, PartialEq, Eq)]
pub struct PushRequest<'a> {
    /// Whole packets, each of which has been checked.
    packets: &'a [u8],
}

/// What a push asks for one ref.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RefUpdate<'a> {
    /// The ref's full name, which has only one spelling.
    pub name: &'a str,
    /// Whether the ref is to be deleted, and not created or moved.
    pub is_delete: bool,
}

impl PushScanner {
    /// Whether `start`, which only ever grows, is enough for [`PushRequest::parse`].
    ///
    /// git probes with a body that has no commands. Nothing may follow those, so only the body's end settles them.
    pub fn is_complete(&mut self, prefix: &[u8], limits: &Limits) -> Result<bool, ContentError> {
        loop {
            limits.check(PUSH_COMMANDS, self.next_packet + LENGTH_PREFIX_BYTES)?;
            let Some(digits) = prefix.get(self.next_packet..self.next_packet + LENGTH_PREFIX_BYTES) else {
                return Ok(false);
            };
            match parse_length(digits).ok_or(ContentError::Expected("the length of a git packet"))? {
                0 if prefix.len() > self.next_packet + LENGTH_PREFIX_BYTES => return Ok(true),
                0 => {
                    return Ok(self.next_packet > 0
                        && !prefix[self.last_packet + LENGTH_PREFIX_BYTES..].starts_with(SHALLOW_PREFIX));
                }
                length => (self.last_packet, self.next_packet) = (self.next_packet, self.next_packet + length),
            }
        }
    }
}

impl<'a> PushRequest<'a> {
    /// Refuses a request whose origin would read other bytes than those that are judged.
    pub fn check_head(fields: &Fields) -> Result<(), ContentError> {
        match fields.list("content-encoding").all(|coding| coding.eq_ignore_ascii_case(b"identity")) {
            true => Ok(()),
            false => Err(ContentError::Expected("a push without Content-Encoding")),
        }
    }

    /// Reads a whole body, or a start of one that [`PushScanner`] has found complete.
    pub fn parse(prefix: &'a [u8], limits: &Limits) -> Result<Self, ContentError> {
        let mut scanner = PushScanner::default();
        if !scanner.is_complete(prefix, limits)?
            && prefix.get(scanner.next_packet..) != Some(FLUSH_PACKET)
            && !prefix.is_empty()
        {
            return Err(ContentError::Expected("a flush packet after the commands of a push"));
        }
        let push = Self { packets: &prefix[..scanner.next_packet] };
        for line in push.lines() {
            match line.strip_prefix(SHALLOW_PREFIX) {
                Some(id) if is_object_id(id) => {}
                _ if line == b"push-cert" => return Err(ContentError::Expected("a push that is not signed")),
                _ => drop(parse_command(line).ok_or(ContentError::Expected("two object ids and the name of a ref"))?),
            }
        }
        if push.commands().next().is_none() && prefix.len() > scanner.next_packet + LENGTH_PREFIX_BYTES {
            return Err(ContentError::Expected("nothing after a push without commands"));
        }
        Ok(push)
    }

    /// In the client's order.
    pub fn commands(&self) -> impl Iterator<Item = RefUpdate<'a>> + use<'a> {
        self.lines().filter_map(parse_command)
    }

    /// The response that makes git print `reason` beside each ref, in pieces. `None` if the client takes no report.
    pub fn rejection_report(&self, reason: impl Fn(RefUpdate<'a>) -> String) -> Option<impl Iterator<Item = Vec<u8>>> {
        let lists = self.packets().filter_map(|packet| packet.splitn(2, |byte| *byte == 0).nth(1));
        let (mut reports, mut in_band) = (false, false);
        for capability in lists.flat_map(|list| list.split(u8::is_ascii_whitespace)) {
            reports |= matches!(capability, b"report-status" | b"report-status-v2");
            in_band |= matches!(capability, b"side-band" | b"side-band-64k");
        }
        let lines = self.commands().map(move |command| format!("ng {} {}\n", command.name, reason(command)));
        let report =
            ["unpack ok\n".to_owned()].into_iter().chain(lines).map(|line| encode_packet(&[], line.as_bytes()));
        let framed = report.chain([FLUSH_PACKET.to_vec()]).map(move |piece| match in_band {
            true => piece.chunks(SIDE_BAND_DATA_BYTES).flat_map(|data| encode_packet(&[1], data)).collect(),
            false => piece,
        });
        reports.then(|| framed.chain(in_band.then(|| FLUSH_PACKET.to_vec())))
    }

    fn packets(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut rest = self.packets;
        std::iter::from_fn(move || {
            let whole;
            (whole, rest) = rest.split_at_checked(parse_length(rest.get(..LENGTH_PREFIX_BYTES)?)?)?;
            whole.get(LENGTH_PREFIX_BYTES..)
        })
    }

    /// Each packet without its line end, or the capabilities that any of them may carry.
    fn lines(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let chomped = self.packets().map(|packet| packet.strip_suffix(b"\n").unwrap_or(packet));
        chomped.filter_map(|line| line.split(|byte| *byte == 0).next())
    }
}

fn parse_length(digits: &[u8]) -> Option<usize> {
    let length = digits.iter().try_fold(0, |sum, digit| Some(sum * 16 + char::from(*digit).to_digit(16)? as usize))?;
    (length == 0 || (LENGTH_PREFIX_BYTES + 1..=MAX_PACKET_BYTES).contains(&length)).then_some(length)
}

fn encode_packet(band: &[u8], data: &[u8]) -> Vec<u8> {
    [format!("{:04x}", LENGTH_PREFIX_BYTES + band.len() + data.len()).as_bytes(), band, data].concat()
}

fn parse_command(line: &[u8]) -> Option<RefUpdate<'_>> {
    let mut words = str::from_utf8(line).ok()?.splitn(3, ' ');
    let (old, new, name) = (words.next()?, words.next()?, words.next()?);
    let valid = is_object_id(old.as_bytes())
        && is_object_id(new.as_bytes())
        && old.len() == new.len()
        && is_valid_ref_name(name);
    valid.then(|| RefUpdate { name, is_delete: new.bytes().all(|digit| digit == b'0') })
}

/// SHA-1 or SHA-256.
fn is_object_id(text: &[u8]) -> bool {
    matches!(text.len(), 40 | 64) && text.iter().all(u8::is_ascii_hexdigit)
}

/// The rules of `git check-ref-format`. A server that is laxer could read `a/../b` as `b`.
fn is_valid_ref_name(name: &str) -> bool {
    name.len() < MAX_REF_NAME_BYTES
        && name.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock"))
        && !name.contains(|c: char| c.is_control() || c.is_whitespace() || "~^:?*[\\".contains(c))
        && !name.contains("..")
        && !name.contains("@{")
        && !name.ends_with('.')
}

#[cfg(test)]
mod tests {
    use super::*;

    const OBJECT_ID: &str = "1111111111111111111111111111111111111111";
    const ZERO_ID: &str = "0000000000000000000000000000000000000000";

    fn body(lines: &[&str], rest: &str) -> Vec<u8> {
        let packets = lines.iter().flat_map(|line| encode_packet(&[], line.as_bytes()));
        packets.chain(*b"0000").chain(rest.bytes()).collect()
    }

    fn parse(body: &[u8]) -> Result<Vec<(&str, bool)>, ContentError> {
        Ok(PushRequest::parse(body, &Limits::default())?.commands().map(|each| (each.name, each.is_delete)).collect())
    }

    #[test]
    fn commands_are_read_as_git_writes_them() {
        let (first, second) = (
            format!("{ZERO_ID} {OBJECT_ID} refs/heads/é\0 report-status"),
            format!("{OBJECT_ID} {ZERO_ID} refs/tags/v\n"),
        );
        let whole = body(&[&format!("shallow {OBJECT_ID}\n"), &first, &second], "PACK");
        assert_eq!(parse(&whole), Ok(vec![("refs/heads/é", false), ("refs/tags/v", true)]));
        assert_eq!(parse(&body(&[&format!("{0} {0} refs/a", "a".repeat(64))], "")), Ok(vec![("refs/a", false)]));
        assert_eq!(parse(b"0000"), Ok(vec![]));
    }

    #[test]
    fn ambiguous_commands_are_rejected() {
        for name in ["refs/a/../b", "refs//a", "refs/a/", "refs/a b", "refs/a\nb", "refs/a\r", "refs/.a", "refs\\a", ""]
        {
            assert!(parse(&body(&[&format!("{ZERO_ID} {OBJECT_ID} {name}")], "")).is_err(), "{name:?}");
        }
        let good = format!("{ZERO_ID} {OBJECT_ID} refs/a");
        let after_nothing = [b"0000".to_vec(), body(&[&good], "")].concat();
        let cut = encode_packet(&[], good.as_bytes());
        for bad in [&body(&["push-cert\0", &good], "")[..], &after_nothing, &cut, b"0001", b"0004", b"+0050", b"fff1"] {
            assert!(parse(bad).is_err(), "{}", bad.escape_ascii());
        }
    }

    #[test]
    fn a_rejection_is_framed_as_the_client_asked() {
        let report = |capabilities: &str| {
            let whole = body(&[&format!("{ZERO_ID} {OBJECT_ID} refs/a\0{capabilities}")], "");
            let pieces = PushRequest::parse(&whole, &Limits::default())
                .unwrap()
                .rejection_report(|_| "no".into())?
                .flatten()
                .collect();
            String::from_utf8(pieces).ok()
        };
        assert_eq!(report("report-status").unwrap(), "000eunpack ok\n0011ng refs/a no\n0000");
        assert_eq!(
            report(" side-band-64k report-status-v2").unwrap(),
            "0013\x01000eunpack ok\n0016\x010011ng refs/a no\n0009\x0100000000"
        );
        assert_eq!(report("side-band-64k"), None);
    }
}
