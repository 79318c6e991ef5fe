//! From what a sandbox replied to a result. The agent shares the sandbox with hostile code, so nothing is assumed.

use std::io;

use prost::Message;
use weir_proto::control::{self, Reply, Terms, entry, reply};

use crate::{
    BashResult, CapturedText, DirectoryEntry, DirectoryListing, Ending, EntryKind, FileContent, PythonResult,
    SandboxError,
};

/// The longest name that Linux allows.
const NAME_BYTES: usize = 255;
/// An entry of a listing, with its envelope.
pub(crate) const ENTRY_BYTES: u64 = NAME_BYTES as u64 + 32;

/// The reply to `run_python`.
pub fn parse_python(reply: Reply, terms: &Terms) -> Result<PythonResult, SandboxError> {
    let reply::Kind::Python(parse_python) = kind(reply)? else { return Err(SandboxError::Malformed) };
    let optional = |sent: Option<control::Text>| sent.map(|sent| text(Some(sent), terms)).transpose();
    Ok(PythonResult {
        stdout: text(parse_python.stdout, terms)?,
        stderr: text(parse_python.stderr, terms)?,
        value: optional(parse_python.value)?,
        traceback: optional(parse_python.traceback)?,
        ending: ending(parse_python.ending)?,
        restarted: parse_python.restarted,
        suspended: false,
    })
}

/// The reply to `run_bash`.
pub fn parse_bash(reply: Reply, terms: &Terms) -> Result<BashResult, SandboxError> {
    let reply::Kind::Bash(parse_bash) = kind(reply)? else { return Err(SandboxError::Malformed) };
    Ok(BashResult {
        stdout: text(parse_bash.stdout, terms)?,
        stderr: text(parse_bash.stderr, terms)?,
        status: parse_bash.status.try_into().map_err(|_| SandboxError::Malformed)?,
        ending: ending(parse_bash.ending)?,
        suspended: false,
    })
}

/// The reply to a `read_file` of at most `most` bytes.
pub fn parse_content(reply: Reply, most: u64) -> Result<FileContent, SandboxError> {
    match kind(reply)? {
        reply::Kind::Content(control::Content { bytes, size }) if bytes.len() as u64 <= most => {
            Ok(FileContent { bytes: bytes.into(), size })
        }
        _ => Err(SandboxError::Malformed),
    }
}

/// The reply to `write_file`.
pub fn parse_done(reply: Reply) -> Result<(), SandboxError> {
    matches!(kind(reply)?, reply::Kind::Done(_)).then_some(()).ok_or(SandboxError::Malformed)
}

/// The reply to `list_files`.
pub fn parse_listing(reply: Reply, terms: &Terms) -> Result<DirectoryListing, SandboxError> {
    let reply::Kind::Listing(mut listing) = kind(reply)? else { return Err(SandboxError::Malformed) };
    let mut entries = Vec::new();
    while !listing.entries.is_empty() {
        let sent =
            control::Entry::decode_length_delimited(&mut listing.entries).map_err(|_| SandboxError::Malformed)?;
        if entries.len() as u64 == terms.listing_entries || !is_name(&sent.name) {
            return Err(SandboxError::Malformed);
        }
        let kind = match sent.kind() {
            entry::Kind::File => EntryKind::File,
            entry::Kind::Directory => EntryKind::Directory,
            entry::Kind::Link => EntryKind::Link,
            entry::Kind::Other => EntryKind::Other,
        };
        entries.push(DirectoryEntry { name: String::from_utf8_lossy(&sent.name).into(), kind, size: sent.size });
    }
    Ok(DirectoryListing { cut: listing.total.saturating_sub(entries.len() as u64), entries })
}

/// A caller may join a name to a path of its own.
fn is_name(name: &[u8]) -> bool {
    name.len() <= NAME_BYTES && !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0)
}

fn kind(reply: Reply) -> Result<reply::Kind, SandboxError> {
    match reply.kind.ok_or(SandboxError::Malformed)? {
        reply::Kind::Failed(errno) => Err(SandboxError::Failed(io::Error::from_raw_os_error(errno))),
        kind => Ok(kind),
    }
}

fn text(sent: Option<control::Text>, terms: &Terms) -> Result<CapturedText, SandboxError> {
    let control::Text { head, bytes } = sent.unwrap_or_default();
    if head.len() as u64 > terms.output_bytes {
        return Err(SandboxError::Malformed);
    }
    let mut kept = head.len();
    if bytes > kept as u64 {
        // The cut may have fallen inside a character.
        kept -= head.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
    }
    Ok(CapturedText { text: String::from_utf8_lossy(&head[..kept]).into(), cut: bytes.saturating_sub(kept as u64) })
}

fn ending(sent: i32) -> Result<Ending, SandboxError> {
    Ok(match control::Ending::try_from(sent).map_err(|_| SandboxError::Malformed)? {
        control::Ending::Finished => Ending::Finished,
        control::Ending::Interrupted => Ending::Interrupted,
        control::Ending::Killed => Ending::Killed,
        control::Ending::Died => Ending::Died,
        control::Ending::NotStarted => Ending::NotStarted,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn terms() -> Terms {
        Terms { output_bytes: 4, listing_entries: 2, ..Terms::default() }
    }

    fn names(names: &[&str]) -> Result<DirectoryListing, SandboxError> {
        let entry = |name: &&str| control::Entry { name: name.to_string().into(), ..Default::default() };
        let entries: Vec<u8> = names.iter().flat_map(|name| entry(name).encode_length_delimited_to_vec()).collect();
        let kind = reply::Kind::Listing(control::Listing { entries: entries.into(), total: 5 });
        parse_listing(Reply { kind: Some(kind) }, &terms())
    }

    #[test]
    fn a_listing_over_its_limit_or_with_a_path_for_a_name_is_malformed() {
        assert_eq!(names(&["a", "b"]).unwrap().cut, 3);
        for forged in [&["a", "b", "c"][..], &["../a"], &[".."], &[""], &["a\0"], &[&"a".repeat(256)]] {
            assert!(matches!(names(forged), Err(SandboxError::Malformed)), "{forged:?}");
        }
    }

    #[test]
    fn text_is_truncated_between_characters_and_never_exceeds_its_limit() {
        let sent = |head: &'static [u8], bytes| text(Some(control::Text { head: head.into(), bytes }), &terms());
        assert_eq!(sent(b"abc\xc3", 9).unwrap(), CapturedText { text: "abc".into(), cut: 6 });
        assert_eq!(sent(b"abc\xc3", 0).unwrap(), "abc\u{fffd}".into());
        assert!(matches!(sent(b"abcde", 5), Err(SandboxError::Malformed)));
    }

    #[test]
    fn a_reply_to_another_operation_is_malformed() {
        let reply = || Reply { kind: Some(reply::Kind::Content(control::Content { bytes: "ab".into(), size: 2 })) };
        assert!(matches!(parse_python(reply(), &terms()), Err(SandboxError::Malformed)));
        assert!(matches!(parse_content(reply(), 1), Err(SandboxError::Malformed)));
        assert_eq!(parse_content(reply(), 2).unwrap().bytes, b"ab");
    }
}
