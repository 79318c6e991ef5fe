//! `read_file`, `write_file` and `list_files`.

use std::collections::BinaryHeap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use prost::Message;
use rustix::io::Errno;
use weir_proto::control::{Content, Empty, Entry, Listing, entry, reply};

/// The kernel gives up after as many.
const LINKS: usize = 40;

pub(super) fn read(path: &Path, offset: u64, most: u64) -> io::Result<reply::Kind> {
    // Opening a FIFO would otherwise wait for a writer.
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let found = regular(file.metadata()?)?;
    file.seek(SeekFrom::Start(offset))?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(found.len().saturating_sub(offset).min(most).try_into().unwrap_or(0))?;
    file.take(most).read_to_end(&mut bytes)?;
    // Files in /proc claim to be empty.
    let size = if bytes.is_empty() { found.len() } else { found.len().max(offset + bytes.len() as u64) };
    Ok(reply::Kind::Content(Content { bytes: bytes.into(), size }))
}

/// Writes beside the file and then renames, so that a crash leaves the old content or the new.
pub(super) fn write(path: &Path, content: &[u8]) -> io::Result<reply::Kind> {
    let path = follow(path)?;
    let old = fs::metadata(&path).ok().map(regular).transpose()?;
    if old.is_some() {
        rustix::fs::access(&path, rustix::fs::Access::WRITE_OK)?;
    }
    let directory = path.parent().ok_or(Errno::ISDIR)?;
    let missing = directory.ancestors().take_while(|above| !above.exists()).count();
    if missing > 0 {
        fs::create_dir_all(directory)?;
    }
    let draft = directory.join(format!(".weir-{:016x}", fastrand::u64(..)));
    let mut file = File::create_new(&draft)?;
    let mut replace = || {
        old.as_ref().map_or(Ok(()), |old| file.set_permissions(old.permissions()))?;
        file.write_all(content)?;
        file.sync_all()?;
        fs::rename(&draft, &path)
    };
    replace().inspect_err(|_| drop(fs::remove_file(&draft)))?;
    directory.ancestors().take(missing + 1).try_for_each(|changed| File::open(changed)?.sync_all())?;
    Ok(reply::Kind::Done(Empty {}))
}

/// Holds no more than `most` names, however many there are.
pub(super) fn list(path: &Path, most: u64) -> io::Result<reply::Kind> {
    let (mut first, mut total) = (BinaryHeap::new(), 0);
    for found in fs::read_dir(path)? {
        first.push(found?.file_name());
        total += 1;
        if total > most {
            first.pop();
        }
    }
    let mut entries = Vec::new();
    for name in first.into_sorted_vec() {
        let (kind, size) = match path.join(&name).symlink_metadata() {
            Ok(found) if found.is_file() => (entry::Kind::File, found.len()),
            Ok(found) if found.is_dir() => (entry::Kind::Directory, 0),
            Ok(found) if found.is_symlink() => (entry::Kind::Link, 0),
            _ => (entry::Kind::Other, 0),
        };
        Entry { name: name.into_vec().into(), kind: kind.into(), size }.encode_length_delimited(&mut entries)?;
    }
    Ok(reply::Kind::Listing(Listing { entries: entries.into(), total }))
}

fn regular(found: fs::Metadata) -> Result<fs::Metadata, Errno> {
    match found.file_type() {
        kind if kind.is_file() => Ok(found),
        kind if kind.is_dir() => Err(Errno::ISDIR),
        _ => Err(Errno::OPNOTSUPP),
    }
}

/// Where `open` would end up, as a rename would replace the link itself.
fn follow(path: &Path) -> Result<PathBuf, Errno> {
    let mut path = path.to_owned();
    for _ in 0..LINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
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
    fn a_listing_is_sorted_and_cut_at_its_limit() {
        let scratch = tempfile::tempdir().unwrap();
        ["c", "a", "b"].iter().for_each(|name| fs::write(scratch.path().join(name), name).unwrap());
        let listed = |most| {
            let reply = Reply { kind: Some(list(scratch.path(), most).unwrap()) };
            let listing = weir_backend::reply::listing(reply, &Terms { listing_entries: most, ..Terms::default() });
            listing.map(|listing| (listing.entries.into_iter().map(|entry| entry.name).collect(), listing.cut)).unwrap()
        };
        assert_eq!(listed(3), (String::from("abc"), 0));
        assert_eq!(listed(2), (String::from("ab"), 1));
    }

    #[test]
    fn a_write_goes_through_a_link_keeps_the_mode_and_leaves_no_draft() {
        let scratch = tempfile::tempdir().unwrap();
        let (link, file) = (scratch.path().join("link"), scratch.path().join("deep/er/file"));
        symlink("deep/er/file", &link).unwrap();
        write(&link, b"old").unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o750)).unwrap();
        write(&link, b"new").unwrap();
        assert_eq!(fs::read(&file).unwrap(), b"new");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o750);
        assert_eq!(fs::read_dir(file.parent().unwrap()).unwrap().count(), 1);
        assert_eq!(write(file.parent().unwrap(), b"").unwrap_err().kind(), io::ErrorKind::IsADirectory);
    }
}
