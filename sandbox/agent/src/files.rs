//! This module implements the `read_file`, `write_file` and `list_files` calls, which the host
//! makes to the agent process inside a long-lived sandbox. Its functions block, so the agent runs
//! them on a worker thread.

use std::collections::BinaryHeap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use prost::Message;
use rustix::io::Errno;
use weir_proto::control::{Content, Empty, Entry, Listing, entry, reply};

/// The kernel stops after following this many symbolic links.
const MAX_SYMLINKS: usize = 40;

/// Reads up to `max_bytes` of a regular file, starting at `offset`.
pub(super) fn read(path: &Path, offset: u64, max_bytes: u64) -> io::Result<reply::Kind> {
    // Opening a FIFO would otherwise wait for a writer.
    let mut file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)?;
    let metadata = require_regular_file(file.metadata()?)?;
    file.seek(SeekFrom::Start(offset))?;

    let mut bytes = Vec::new();
    bytes.try_reserve_exact(
        metadata
            .len()
            .saturating_sub(offset)
            .min(max_bytes)
            .try_into()
            .unwrap_or(0),
    )?;
    file.take(max_bytes).read_to_end(&mut bytes)?;

    // Files in /proc claim to be empty.
    let size = if bytes.is_empty() {
        metadata.len()
    } else {
        metadata.len().max(offset + bytes.len() as u64)
    };
    Ok(reply::Kind::Content(Content {
        bytes: bytes.into(),
        size,
    }))
}

/// Replaces a file atomically, creating its parent directories if needed.
///
/// The content goes to a temporary file that is then renamed, so a crash leaves either the old
/// content or the new.
pub(super) fn write(path: &Path, content: &[u8]) -> io::Result<reply::Kind> {
    let path = follow_symlinks(path)?;
    let mut permissions = None;
    if let Ok(metadata) = fs::metadata(&path) {
        permissions = Some(require_regular_file(metadata)?.permissions());
        // A rename ignores the file's own permissions, so this rejects a read-only file as a plain
        // write would.
        rustix::fs::access(&path, rustix::fs::Access::WRITE_OK)?;
    }

    let directory = path.parent().ok_or(Errno::ISDIR)?;
    let missing = directory
        .ancestors()
        .take_while(|ancestor| !ancestor.exists())
        .count();
    if missing > 0 {
        fs::create_dir_all(directory)?;
    }

    let temporary = directory.join(format!(".weir-{:016x}", fastrand::u64(..)));
    let mut file = File::create_new(&temporary)?;
    let replace = || {
        if let Some(permissions) = permissions {
            file.set_permissions(permissions)?;
        }
        file.write_all(content)?;
        file.sync_all()?;
        fs::rename(&temporary, &path)
    };
    if let Err(error) = replace() {
        let _ = fs::remove_file(&temporary);
        return Err(error);
    }

    // The rename and any new directories survive a crash only once their parents are synced.
    directory
        .ancestors()
        .take(missing + 1)
        .try_for_each(|changed| File::open(changed)?.sync_all())?;
    Ok(reply::Kind::Done(Empty {}))
}

/// Lists the first `max_entries` entries of a directory, by name. Its memory does not grow with the
/// directory's size.
pub(super) fn list(path: &Path, max_entries: u64) -> io::Result<reply::Kind> {
    // This max-heap drops its largest name whenever it is over the limit.
    let mut first = BinaryHeap::new();
    let mut total = 0;
    for entry in fs::read_dir(path)? {
        first.push(entry?.file_name());
        total += 1;
        if total > max_entries {
            first.pop();
        }
    }

    let mut entries = Vec::new();
    for name in first.into_sorted_vec() {
        let (kind, size) = match path.join(&name).symlink_metadata() {
            Ok(metadata) if metadata.is_file() => (entry::Kind::File, metadata.len()),
            Ok(metadata) if metadata.is_dir() => (entry::Kind::Directory, 0),
            Ok(metadata) if metadata.is_symlink() => (entry::Kind::Link, 0),
            _ => (entry::Kind::Other, 0),
        };
        Entry {
            name: name.into_vec().into(),
            kind: kind.into(),
            size,
        }
        .encode_length_delimited(&mut entries)?;
    }
    Ok(reply::Kind::Listing(Listing {
        entries: entries.into(),
        total,
    }))
}

fn require_regular_file(metadata: fs::Metadata) -> Result<fs::Metadata, Errno> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(metadata),
        kind if kind.is_dir() => Err(Errno::ISDIR),
        _ => Err(Errno::OPNOTSUPP),
    }
}

/// Returns the path that `open` would reach. A rename onto `path` itself would replace the link
/// instead of its target.
fn follow_symlinks(path: &Path) -> Result<PathBuf, Errno> {
    let mut path = path.to_owned();
    for _ in 0..MAX_SYMLINKS {
        let Ok(target) = fs::read_link(&path) else {
            return Ok(path);
        };
        path.pop();
        path.push(target);
    }
    Err(Errno::LOOP)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use weir_proto::control::{Reply, Terms};

    use super::*;

    #[test]
    fn listing_is_sorted_and_truncated_at_the_limit() {
        let scratch = tempfile::tempdir().unwrap();
        ["c", "a", "b"]
            .iter()
            .for_each(|name| fs::write(scratch.path().join(name), name).unwrap());
        let listed = |max_entries| {
            let reply = Reply {
                kind: Some(list(scratch.path(), max_entries).unwrap()),
            };
            let listing = weir_backend::reply::parse_listing(
                reply,
                &Terms {
                    listing_entries: max_entries,
                    ..Terms::default()
                },
            );
            listing
                .map(|listing| {
                    (
                        listing
                            .entries
                            .into_iter()
                            .map(|entry| entry.name)
                            .collect(),
                        listing.cut,
                    )
                })
                .unwrap()
        };
        // Each result has the names that were listed, and the number that were left out.
        assert_eq!(listed(3), (String::from("abc"), 0));
        assert_eq!(listed(2), (String::from("ab"), 1));
    }

    #[test]
    fn write_follows_symlinks_keeps_the_mode_and_leaves_no_temporary_file() {
        let scratch = tempfile::tempdir().unwrap();
        let link = scratch.path().join("link");
        let file = scratch.path().join("deep/er/file");
        symlink("deep/er/file", &link).unwrap();
        write(&link, b"old").unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o750)).unwrap();
        write(&link, b"new").unwrap();

        assert_eq!(fs::read(&file).unwrap(), b"new");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o750);
        assert_eq!(fs::read_dir(file.parent().unwrap()).unwrap().count(), 1);
        assert_eq!(
            write(file.parent().unwrap(), b"").unwrap_err().kind(),
            io::ErrorKind::IsADirectory
        );
    }
}
