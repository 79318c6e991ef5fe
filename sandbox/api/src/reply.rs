//! Validates the agent's replies, and converts them to the result types of [`crate::Sandbox`].
//!
//! The agent is weir's process inside a sandbox. It shares the sandbox with untrusted code, which
//! may have replaced it. So every reply is checked against the limits of its call, and one that
//! weir's agent would not send is [`SandboxError::Malformed`].

use std::io;

use prost::Message;
use weir_proto::control::{self, Reply, Terms as CallLimits, entry, reply};

use crate::error::SandboxError;
use crate::sandbox::{
    BashResult, CapturedText, DirectoryEntry, DirectoryListing, Ending, EntryKind, FileContent,
    PythonResult,
};

/// The length of the longest file name that Linux allows.
const MAX_NAME_BYTES: usize = 255;
/// The size of the largest encoded entry in a listing, which is a name and a few numeric fields.
pub(crate) const MAX_ENTRY_BYTES: u64 = MAX_NAME_BYTES as u64 + 32;

/// Parses the reply to `run_python`.
pub fn parse_python(reply: Reply, call_limits: &CallLimits) -> Result<PythonResult, SandboxError> {
    let reply::Kind::Python(python) = successful_reply(reply)? else {
        return Err(SandboxError::Malformed);
    };
    Ok(PythonResult {
        stdout: parse_text(python.stdout.unwrap_or_default(), call_limits)?,
        stderr: parse_text(python.stderr.unwrap_or_default(), call_limits)?,
        value: python
            .value
            .map(|text| parse_text(text, call_limits))
            .transpose()?,
        traceback: python
            .traceback
            .map(|text| parse_text(text, call_limits))
            .transpose()?,
        ending: parse_ending(python.ending)?,
        restarted: python.restarted,
        suspended: false,
    })
}

/// Parses the reply to `run_bash`.
pub fn parse_bash(reply: Reply, call_limits: &CallLimits) -> Result<BashResult, SandboxError> {
    let reply::Kind::Bash(bash) = successful_reply(reply)? else {
        return Err(SandboxError::Malformed);
    };
    Ok(BashResult {
        stdout: parse_text(bash.stdout.unwrap_or_default(), call_limits)?,
        stderr: parse_text(bash.stderr.unwrap_or_default(), call_limits)?,
        status: bash
            .status
            .try_into()
            .map_err(|_| SandboxError::Malformed)?,
        ending: parse_ending(bash.ending)?,
        suspended: false,
    })
}

/// Parses the reply to a `read_file` that asked for at most `max_bytes` bytes.
pub fn parse_content(reply: Reply, max_bytes: u64) -> Result<FileContent, SandboxError> {
    match successful_reply(reply)? {
        reply::Kind::Content(control::Content { bytes, size })
            if bytes.len() as u64 <= max_bytes =>
        {
            Ok(FileContent {
                bytes: bytes.into(),
                size,
            })
        }
        _ => Err(SandboxError::Malformed),
    }
}

/// Parses the reply to `write_file`, which carries no data.
pub fn parse_done(reply: Reply) -> Result<(), SandboxError> {
    match successful_reply(reply)? {
        reply::Kind::Done(_) => Ok(()),
        _ => Err(SandboxError::Malformed),
    }
}

/// Parses the reply to `list_files`.
pub fn parse_listing(
    reply: Reply,
    call_limits: &CallLimits,
) -> Result<DirectoryListing, SandboxError> {
    let reply::Kind::Listing(mut listing) = successful_reply(reply)? else {
        return Err(SandboxError::Malformed);
    };

    // The entries are decoded one at a time, so that their number is checked before they take up
    // memory.
    let mut entries = Vec::new();
    while !listing.entries.is_empty() {
        let entry = control::Entry::decode_length_delimited(&mut listing.entries)
            .map_err(|_| SandboxError::Malformed)?;
        if entries.len() as u64 == call_limits.listing_entries || !is_plain_file_name(&entry.name) {
            return Err(SandboxError::Malformed);
        }
        let kind = match entry.kind() {
            entry::Kind::File => EntryKind::File,
            entry::Kind::Directory => EntryKind::Directory,
            entry::Kind::Link => EntryKind::Link,
            entry::Kind::Other => EntryKind::Other,
        };
        entries.push(DirectoryEntry {
            name: String::from_utf8_lossy(&entry.name).into(),
            kind,
            size: entry.size,
        });
    }
    Ok(DirectoryListing {
        cut: listing.total.saturating_sub(entries.len() as u64),
        entries,
    })
}

/// Returns whether `name` is a single path component, which a client can safely join to a path of
/// its own.
fn is_plain_file_name(name: &[u8]) -> bool {
    name.len() <= MAX_NAME_BYTES
        && !matches!(name, b"" | b"." | b"..")
        && !name.contains(&b'/')
        && !name.contains(&0)
}

/// Returns the reply's content, or the error that the agent reported.
fn successful_reply(reply: Reply) -> Result<reply::Kind, SandboxError> {
    match reply.kind.ok_or(SandboxError::Malformed)? {
        reply::Kind::Failed(errno) => {
            Err(SandboxError::Failed(io::Error::from_raw_os_error(errno)))
        }
        kind => Ok(kind),
    }
}

fn parse_text(text: control::Text, call_limits: &CallLimits) -> Result<CapturedText, SandboxError> {
    let control::Text {
        head,
        bytes: total_bytes,
    } = text;
    if head.len() as u64 > call_limits.output_bytes {
        return Err(SandboxError::Malformed);
    }

    let mut kept_bytes = head.len();
    if total_bytes > kept_bytes as u64 {
        // The truncation may have split a character, whose first bytes are then dropped too.
        kept_bytes -= head
            .utf8_chunks()
            .last()
            .map_or(0, |chunk| chunk.invalid().len());
    }
    let text = String::from_utf8_lossy(&head[..kept_bytes]).into();
    Ok(CapturedText {
        text,
        cut: total_bytes.saturating_sub(kept_bytes as u64),
    })
}

fn parse_ending(encoded: i32) -> Result<Ending, SandboxError> {
    match control::Ending::try_from(encoded) {
        Ok(control::Ending::Finished) => Ok(Ending::Finished),
        Ok(control::Ending::Interrupted) => Ok(Ending::Interrupted),
        Ok(control::Ending::Killed) => Ok(Ending::Killed),
        Ok(control::Ending::Died) => Ok(Ending::Died),
        Ok(control::Ending::NotStarted) => Ok(Ending::NotStarted),
        Err(_) => Err(SandboxError::Malformed),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call_limits() -> CallLimits {
        CallLimits {
            output_bytes: 4,
            listing_entries: 2,
            ..CallLimits::default()
        }
    }

    /// Parses a listing that holds `names` and claims that the directory has five entries.
    fn parse_names(names: &[&str]) -> Result<DirectoryListing, SandboxError> {
        let entry = |name: &&str| control::Entry {
            name: name.to_string().into(),
            ..Default::default()
        };
        let entries: Vec<u8> = names
            .iter()
            .flat_map(|name| entry(name).encode_length_delimited_to_vec())
            .collect();
        let kind = reply::Kind::Listing(control::Listing {
            entries: entries.into(),
            total: 5,
        });
        parse_listing(Reply { kind: Some(kind) }, &call_limits())
    }

    #[test]
    fn a_listing_over_its_limit_or_with_a_path_for_a_name_is_malformed() {
        assert_eq!(parse_names(&["a", "b"]).unwrap().cut, 3);
        let too_many = ["a", "b", "c"];
        let too_long = "a".repeat(MAX_NAME_BYTES + 1);
        for forged in [
            &too_many[..],
            &["../a"],
            &[".."],
            &[""],
            &["a\0"],
            &[&too_long],
        ] {
            assert!(
                matches!(parse_names(forged), Err(SandboxError::Malformed)),
                "{forged:?}"
            );
        }
    }

    #[test]
    fn text_is_truncated_between_characters_and_never_exceeds_its_limit() {
        let parse = |head: &'static [u8], bytes| {
            parse_text(
                control::Text {
                    head: head.into(),
                    bytes,
                },
                &call_limits(),
            )
        };
        // 0xc3 is the first byte of a two-byte character. It is dropped if the text was truncated
        // there, and otherwise replaced.
        assert_eq!(
            parse(b"abc\xc3", 9).unwrap(),
            CapturedText {
                text: "abc".into(),
                cut: 6
            }
        );
        assert_eq!(parse(b"abc\xc3", 0).unwrap(), "abc\u{fffd}".into());
        assert!(matches!(parse(b"abcde", 5), Err(SandboxError::Malformed)));
    }

    #[test]
    fn a_reply_to_another_operation_is_malformed() {
        let reply = || Reply {
            kind: Some(reply::Kind::Content(control::Content {
                bytes: "ab".into(),
                size: 2,
            })),
        };
        assert!(matches!(
            parse_python(reply(), &call_limits()),
            Err(SandboxError::Malformed)
        ));
        assert!(matches!(
            parse_content(reply(), 1),
            Err(SandboxError::Malformed)
        ));
        assert_eq!(parse_content(reply(), 2).unwrap().bytes, b"ab");
    }
}
