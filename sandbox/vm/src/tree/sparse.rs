//! Copying and comparing files without reading or filling their holes.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::io::Errno;

const BLOCK: usize = 64 * 1024;

/// Calls `each` with the ranges of the file's first `size` bytes that hold data, in order.
pub(super) fn for_each_extent(
    file: &File,
    size: u64,
    mut each: impl FnMut(Range<u64>) -> io::Result<()>,
) -> io::Result<()> {
    let mut end = 0;
    while end < size {
        let start = match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            // This file system does not say where its holes are.
            Err(Errno::INVAL) => return each(end..size),
            found => found?,
        };
        end = rustix::fs::seek(file, rustix::fs::SeekFrom::Hole(start))?.min(size);
        if start >= end {
            break;
        }
        each(start..end)?;
    }
    Ok(())
}

/// Writes one range of a file to `to`.
pub(super) fn copy_range(mut file: &File, range: Range<u64>, to: &mut impl Write) -> io::Result<()> {
    file.seek(SeekFrom::Start(range.start))?;
    let length = range.end - range.start;
    if io::copy(&mut file.take(length), to)? < length {
        return Err(io::Error::other("a file shrank while it was copied"));
    }
    Ok(())
}

/// Copies a file into an empty one, and keeps its time of modification.
pub(crate) fn copy(from: &File, mut to: &File) -> io::Result<()> {
    let metadata = from.metadata()?;
    for_each_extent(from, metadata.len(), |range| {
        to.seek(SeekFrom::Start(range.start))?;
        copy_range(from, range, &mut to)
    })?;
    to.set_len(metadata.len())?;
    // A file system that keeps no times still takes the bytes.
    let _ = metadata.modified().and_then(|time| to.set_modified(time));
    Ok(())
}

/// Whether two files have the same bytes.
pub(crate) fn are_equal(one: &File, other: &File) -> io::Result<bool> {
    let size = one.metadata()?.len();
    let mut is_equal = size == other.metadata()?.len();
    let (mut ours, mut theirs) = (vec![0; BLOCK], vec![0; BLOCK]);
    for file in [one, other] {
        for_each_extent(file, size, |range| {
            let mut offset = range.start;
            while is_equal && offset < range.end {
                let length = usize::try_from(range.end - offset).map_or(BLOCK, |left| left.min(BLOCK));
                one.read_exact_at(&mut ours[..length], offset)?;
                other.read_exact_at(&mut theirs[..length], offset)?;
                is_equal = ours[..length] == theirs[..length];
                offset += length as u64;
            }
            Ok(())
        })?;
    }
    Ok(is_equal)
}
