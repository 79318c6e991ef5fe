//! Copying and comparing sparse files without reading or filling their holes.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::io::Errno;

const COMPARE_BLOCK_BYTES: usize = 64 * 1024;

/// Calls `visit`, in order, with each range that holds data within the file's first `size` bytes.
pub(super) fn for_each_extent(
    file: &File,
    size: u64,
    mut visit: impl FnMut(Range<u64>) -> io::Result<()>,
) -> io::Result<()> {
    let mut end = 0;
    while end < size {
        let start = match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(end)) {
            Ok(start) => start,
            // There is no more data.
            Err(Errno::NXIO) => break,
            // This file system does not report holes.
            Err(Errno::INVAL) => return visit(end..size),
            Err(errno) => return Err(errno.into()),
        };
        end = rustix::fs::seek(file, rustix::fs::SeekFrom::Hole(start))?.min(size);
        if start >= end {
            break;
        }
        visit(start..end)?;
    }
    Ok(())
}

/// Writes one range of `file` to `writer`, and fails if the file ends before the range does.
pub(super) fn copy_range(
    mut file: &File,
    range: Range<u64>,
    writer: &mut impl Write,
) -> io::Result<()> {
    file.seek(SeekFrom::Start(range.start))?;
    let length = range.end - range.start;
    if io::copy(&mut file.take(length), writer)? < length {
        return Err(io::Error::other("a file shrank while it was copied"));
    }
    Ok(())
}

/// Copies `source` into the empty file `destination`, with its holes and its modification time.
pub(crate) fn copy(source: &File, mut destination: &File) -> io::Result<()> {
    let metadata = source.metadata()?;
    for_each_extent(source, metadata.len(), |range| {
        destination.seek(SeekFrom::Start(range.start))?;
        copy_range(source, range, &mut destination)
    })?;
    destination.set_len(metadata.len())?;
    // The copy is still good on a file system that does not store times.
    let _ = metadata
        .modified()
        .and_then(|time| destination.set_modified(time));
    Ok(())
}

/// Returns whether two files have the same content.
pub(crate) fn are_equal(left: &File, right: &File) -> io::Result<bool> {
    let size = left.metadata()?.len();
    if size != right.metadata()?.len() {
        return Ok(false);
    }

    let mut is_equal = true;
    let mut left_block = vec![0; COMPARE_BLOCK_BYTES];
    let mut right_block = vec![0; COMPARE_BLOCK_BYTES];
    // Only a range that is a hole in both files can be skipped, so the extents of both are
    // compared.
    for file in [left, right] {
        for_each_extent(file, size, |range| {
            let mut offset = range.start;
            while is_equal && offset < range.end {
                let length = usize::try_from(range.end - offset)
                    .unwrap_or(usize::MAX)
                    .min(COMPARE_BLOCK_BYTES);
                left.read_exact_at(&mut left_block[..length], offset)?;
                right.read_exact_at(&mut right_block[..length], offset)?;
                is_equal = left_block[..length] == right_block[..length];
                offset += length as u64;
            }
            Ok(())
        })?;
    }
    Ok(is_equal)
}
