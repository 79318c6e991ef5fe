//! The start of a `git-receive-pack` request, which says what will become of each ref. The pack follows it.

use weir_limits::Limits;
use weir_limits::rpc::PUSH_COMMANDS;

use crate::ContentError;
use crate::http::Fields;

const LENGTH: usize = 4;
const FLUSH: &[u8] = b"0000";
const SHALLOW: &[u8] = b"shallow ";
/// git's own bound on a packet, with its length.
const LONGEST_PACKET: usize = 65520;
/// A ref is a file, and no path is longer.
const LONGEST_NAME: usize = 4096;
/// What fits a packet of the narrower side band, after the band's number.
const BAND_DATA: usize = 995;

/// Finds where the commands end, in a body that is still arriving. It looks at each packet's length once.
#[derive(Default)]
pub struct PushScanner {
    next: usize,
    /// Where the packet before that starts.
    latest: usize,
}

/// The commands of one push.
#[derive(Debug, PartialEq, Eq)]
pub struct Push<'a> {
    /// Whole packets, each of which has been checked.
    packets: &'a [u8],
}

/// What a push asks for one ref.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Command<'a> {
    /// The ref's full name, which has only one spelling.
    pub name: &'a str,
    /// Whether the ref is to be deleted, and not created or moved.
    pub deletes: bool,
}

impl PushScanner {
    /// Whether `start`, which only ever grows, is enough for [`Push::parse`].
    ///
    /// git probes with a body that has no commands. Nothing may follow those, so only the body's end settles them.
    pub fn is_complete(&mut self, start: &[u8], limits: &Limits) -> Result<bool, ContentError> {
        loop {
            limits.check(PUSH_COMMANDS, self.next + LENGTH)?;
            let Some(digits) = start.get(self.next..self.next + LENGTH) else { return Ok(false) };
            match length(digits).ok_or(ContentError::Expected("the length of a git packet"))? {
                0 if start.len() > self.next + LENGTH => return Ok(true),
                0 => return Ok(self.next > 0 && !start[self.latest + LENGTH..].starts_with(SHALLOW)),
                length => (self.latest, self.next) = (self.next, self.next + length),
            }
        }
    }
}

impl<'a> Push<'a> {
    /// Refuses a request whose origin would read other bytes than those that are judged.
    pub fn check_head(fields: &Fields) -> Result<(), ContentError> {
        match fields.list("content-encoding").all(|coding| coding.eq_ignore_ascii_case(b"identity")) {
            true => Ok(()),
            false => Err(ContentError::Expected("a push without Content-Encoding")),
        }
    }

    /// Reads a whole body, or a start of one that [`PushScanner`] has found complete.
    pub fn parse(start: &'a [u8], limits: &Limits) -> Result<Self, ContentError> {
        let mut scanner = PushScanner::default();
        if !scanner.is_complete(start, limits)? && start.get(scanner.next..) != Some(FLUSH) && !start.is_empty() {
            return Err(ContentError::Expected("a flush packet after the commands of a push"));
        }
        let push = Self { packets: &start[..scanner.next] };
        for line in push.lines() {
            match line.strip_prefix(SHALLOW) {
                Some(id) if is_object_id(id) => {}
                _ if line == b"push-cert" => return Err(ContentError::Expected("a push that is not signed")),
                _ => drop(command(line).ok_or(ContentError::Expected("two object ids and the name of a ref"))?),
            }
        }
        if push.commands().next().is_none() && start.len() > scanner.next + LENGTH {
            return Err(ContentError::Expected("nothing after a push without commands"));
        }
        Ok(push)
    }

    /// In the client's order.
    pub fn commands(&self) -> impl Iterator<Item = Command<'a>> + use<'a> {
        self.lines().filter_map(command)
    }

    /// The response that makes git print `reason` beside each ref, in pieces. `None` if the client takes no report.
    pub fn rejection(&self, reason: impl Fn(Command<'a>) -> String) -> Option<impl Iterator<Item = Vec<u8>>> {
        let lists = self.packets().filter_map(|packet| packet.splitn(2, |byte| *byte == 0).nth(1));
        let (mut reports, mut in_band) = (false, false);
        for capability in lists.flat_map(|list| list.split(u8::is_ascii_whitespace)) {
            reports |= matches!(capability, b"report-status" | b"report-status-v2");
            in_band |= matches!(capability, b"side-band" | b"side-band-64k");
        }
        let lines = self.commands().map(move |command| format!("ng {} {}\n", command.name, reason(command)));
        let report = ["unpack ok\n".to_owned()].into_iter().chain(lines).map(|line| packet(&[], line.as_bytes()));
        let framed = report.chain([FLUSH.to_vec()]).map(move |piece| match in_band {
            true => piece.chunks(BAND_DATA).flat_map(|data| packet(&[1], data)).collect(),
            false => piece,
        });
        reports.then(|| framed.chain(in_band.then(|| FLUSH.to_vec())))
    }

    fn packets(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut rest = self.packets;
        std::iter::from_fn(move || {
            let whole;
            (whole, rest) = rest.split_at_checked(length(rest.get(..LENGTH)?)?)?;
            whole.get(LENGTH..)
        })
    }

    /// Each packet without its line end, or the capabilities that any of them may carry.
    fn lines(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let chomped = self.packets().map(|packet| packet.strip_suffix(b"\n").unwrap_or(packet));
        chomped.filter_map(|line| line.split(|byte| *byte == 0).next())
    }
}

fn length(digits: &[u8]) -> Option<usize> {
    let length = digits.iter().try_fold(0, |sum, digit| Some(sum * 16 + char::from(*digit).to_digit(16)? as usize))?;
    (length == 0 || (LENGTH + 1..=LONGEST_PACKET).contains(&length)).then_some(length)
}

fn packet(band: &[u8], data: &[u8]) -> Vec<u8> {
    [format!("{:04x}", LENGTH + band.len() + data.len()).as_bytes(), band, data].concat()
}

fn command(line: &[u8]) -> Option<Command<'_>> {
    let mut words = str::from_utf8(line).ok()?.splitn(3, ' ');
    let (old, new, name) = (words.next()?, words.next()?, words.next()?);
    let valid = is_object_id(old.as_bytes()) && is_object_id(new.as_bytes()) && old.len() == new.len() && is_ref(name);
    valid.then(|| Command { name, deletes: new.bytes().all(|digit| digit == b'0') })
}

/// SHA-1 or SHA-256.
fn is_object_id(text: &[u8]) -> bool {
    matches!(text.len(), 40 | 64) && text.iter().all(u8::is_ascii_hexdigit)
}

/// The rules of `git check-ref-format`. A server that is laxer could read `a/../b` as `b`.
fn is_ref(name: &str) -> bool {
    name.len() < LONGEST_NAME
        && name.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock"))
        && !name.contains(|c: char| c.is_control() || c.is_whitespace() || "~^:?*[\\".contains(c))
        && !name.contains("..")
        && !name.contains("@{")
        && !name.ends_with('.')
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: &str = "1111111111111111111111111111111111111111";
    const NONE: &str = "0000000000000000000000000000000000000000";

    fn body(lines: &[&str], rest: &str) -> Vec<u8> {
        let packets = lines.iter().flat_map(|line| packet(&[], line.as_bytes()));
        packets.chain(*b"0000").chain(rest.bytes()).collect()
    }

    fn read(body: &[u8]) -> Result<Vec<(&str, bool)>, ContentError> {
        Ok(Push::parse(body, &Limits::default())?.commands().map(|each| (each.name, each.deletes)).collect())
    }

    #[test]
    fn commands_are_read_as_git_writes_them() {
        let (first, second) = (format!("{NONE} {A} refs/heads/é\0 report-status"), format!("{A} {NONE} refs/tags/v\n"));
        let whole = body(&[&format!("shallow {A}\n"), &first, &second], "PACK");
        assert_eq!(read(&whole), Ok(vec![("refs/heads/é", false), ("refs/tags/v", true)]));
        assert_eq!(read(&body(&[&format!("{0} {0} refs/a", "a".repeat(64))], "")), Ok(vec![("refs/a", false)]));
        assert_eq!(read(b"0000"), Ok(vec![]));
    }

    #[test]
    fn what_a_server_could_read_otherwise_is_refused() {
        for name in ["refs/a/../b", "refs//a", "refs/a/", "refs/a b", "refs/a\nb", "refs/a\r", "refs/.a", "refs\\a", ""]
        {
            assert!(read(&body(&[&format!("{NONE} {A} {name}")], "")).is_err(), "{name:?}");
        }
        let good = format!("{NONE} {A} refs/a");
        let after_nothing = [b"0000".to_vec(), body(&[&good], "")].concat();
        let cut = packet(&[], good.as_bytes());
        for bad in [&body(&["push-cert\0", &good], "")[..], &after_nothing, &cut, b"0001", b"0004", b"+0050", b"fff1"] {
            assert!(read(bad).is_err(), "{}", bad.escape_ascii());
        }
    }

    #[test]
    fn a_rejection_is_framed_as_the_client_asked() {
        let report = |capabilities: &str| {
            let whole = body(&[&format!("{NONE} {A} refs/a\0{capabilities}")], "");
            let pieces =
                Push::parse(&whole, &Limits::default()).unwrap().rejection(|_| "no".into())?.flatten().collect();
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
