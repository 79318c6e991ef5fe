//! From what a sandbox replied to a result. The agent shares the sandbox with hostile code, so nothing is assumed.

use std::io;

use prost::Message;
use weir_proto::control::{self, Reply, Terms, entry, reply};

use crate::{Bash, Content, Ending, Entry, EntryKind, Error, Listing, Python, Text};

/// The longest name that Linux allows.
const NAME_BYTES: usize = 255;
/// An entry of a listing, with its envelope.
pub(crate) const ENTRY_BYTES: u64 = NAME_BYTES as u64 + 32;

/// The reply to `run_python`.
pub fn python(reply: Reply, terms: &Terms) -> Result<Python, Error> {
    let reply::Kind::Python(python) = kind(reply)? else { return Err(Error::Malformed) };
    let optional = |sent: Option<control::Text>| sent.map(|sent| text(Some(sent), terms)).transpose();
    Ok(Python {
        stdout: text(python.stdout, terms)?,
        stderr: text(python.stderr, terms)?,
        value: optional(python.value)?,
        traceback: optional(python.traceback)?,
        ending: ending(python.ending)?,
        restarted: python.restarted,
        suspended: false,
    })
}

/// The reply to `run_bash`.
pub fn bash(reply: Reply, terms: &Terms) -> Result<Bash, Error> {
    let reply::Kind::Bash(bash) = kind(reply)? else { return Err(Error::Malformed) };
    Ok(Bash {
        stdout: text(bash.stdout, terms)?,
        stderr: text(bash.stderr, terms)?,
        status: bash.status.try_into().map_err(|_| Error::Malformed)?,
        ending: ending(bash.ending)?,
        suspended: false,
    })
}

/// The reply to a `read_file` of at most `most` bytes.
pub fn content(reply: Reply, most: u64) -> Result<Content, Error> {
    match kind(reply)? {
        reply::Kind::Content(control::Content { bytes, size }) if bytes.len() as u64 <= most => {
            Ok(Content { bytes: bytes.into(), size })
        }
        _ => Err(Error::Malformed),
    }
}

/// The reply to `write_file`.
pub fn done(reply: Reply) -> Result<(), Error> {
    matches!(kind(reply)?, reply::Kind::Done(_)).then_some(()).ok_or(Error::Malformed)
}

/// The reply to `list_files`.
pub fn listing(reply: Reply, terms: &Terms) -> Result<Listing, Error> {
    let reply::Kind::Listing(mut listing) = kind(reply)? else { return Err(Error::Malformed) };
    let mut entries = Vec::new();
    while !listing.entries.is_empty() {
        let sent = control::Entry::decode_length_delimited(&mut listing.entries).map_err(|_| Error::Malformed)?;
        if entries.len() as u64 == terms.listing_entries || !is_name(&sent.name) {
            return Err(Error::Malformed);
        }
        let kind = match sent.kind() {
            entry::Kind::File => EntryKind::File,
            entry::Kind::Directory => EntryKind::Directory,
            entry::Kind::Link => EntryKind::Link,
            entry::Kind::Other => EntryKind::Other,
        };
        entries.push(Entry { name: String::from_utf8_lossy(&sent.name).into(), kind, size: sent.size });
    }
    Ok(Listing { cut: listing.total.saturating_sub(entries.len() as u64), entries })
}

/// A caller may join a name to a path of its own.
fn is_name(name: &[u8]) -> bool {
    name.len() <= NAME_BYTES && !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0)
}

fn kind(reply: Reply) -> Result<reply::Kind, Error> {
    match reply.kind.ok_or(Error::Malformed)? {
        reply::Kind::Failed(errno) => Err(Error::Failed(io::Error::from_raw_os_error(errno))),
        kind => Ok(kind),
    }
}

fn text(sent: Option<control::Text>, terms: &Terms) -> Result<Text, Error> {
    let control::Text { head, bytes } = sent.unwrap_or_default();
    if head.len() as u64 > terms.output_bytes {
        return Err(Error::Malformed);
    }
    let mut kept = head.len();
    if bytes > kept as u64 {
        // The cut may have fallen inside a character.
        kept -= head.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
    }
    Ok(Text { text: String::from_utf8_lossy(&head[..kept]).into(), cut: bytes.saturating_sub(kept as u64) })
}

fn ending(sent: i32) -> Result<Ending, Error> {
    Ok(match control::Ending::try_from(sent).map_err(|_| Error::Malformed)? {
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

    fn names(names: &[&str]) -> Result<Listing, Error> {
        let entry = |name: &&str| control::Entry { name: name.to_string().into(), ..Default::default() };
        let entries: Vec<u8> = names.iter().flat_map(|name| entry(name).encode_length_delimited_to_vec()).collect();
        let kind = reply::Kind::Listing(control::Listing { entries: entries.into(), total: 5 });
        listing(Reply { kind: Some(kind) }, &terms())
    }

    #[test]
    fn a_listing_past_its_bound_or_with_a_path_for_a_name_is_malformed() {
        assert_eq!(names(&["a", "b"]).unwrap().cut, 3);
        for forged in [&["a", "b", "c"][..], &["../a"], &[".."], &[""], &["a\0"], &[&"a".repeat(256)]] {
            assert!(matches!(names(forged), Err(Error::Malformed)), "{forged:?}");
        }
    }

    #[test]
    fn text_is_cut_between_characters_and_never_passes_its_bound() {
        let sent = |head: &'static [u8], bytes| text(Some(control::Text { head: head.into(), bytes }), &terms());
        assert_eq!(sent(b"abc\xc3", 9).unwrap(), Text { text: "abc".into(), cut: 6 });
        assert_eq!(sent(b"abc\xc3", 0).unwrap(), "abc\u{fffd}".into());
        assert!(matches!(sent(b"abcde", 5), Err(Error::Malformed)));
    }

    #[test]
    fn a_reply_to_another_operation_is_malformed() {
        let reply = || Reply { kind: Some(reply::Kind::Content(control::Content { bytes: "ab".into(), size: 2 })) };
        assert!(matches!(python(reply(), &terms()), Err(Error::Malformed)));
        assert!(matches!(content(reply(), 1), Err(Error::Malformed)));
        assert_eq!(content(reply(), 2).unwrap().bytes, b"ab");
    }
}
