//! Telling a change to git's index from a refresh of it.
//!
//! `git status` rewrites the index to cache each file's times and inode. Editors run it all the time on the host, and
//! in a guest, where every file is a copy, it always finds something to cache.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};

use aws_lc_rs::digest::{Context, SHA256};

/// The bytes of an entry that hold its times, device, inode, mode, owner and size.
const STAT_BYTES: usize = 40;
const MODE: std::ops::Range<usize> = 24..28;
const EXTENDED_FLAG: u16 = 0x4000;

/// A digest of what is staged: each entry's mode, object, flags and name. `None` if the index is not understood.
pub(super) fn digest(file: &File) -> Option<Vec<u8>> {
    // The file does not say whether its repository uses SHA-1 or SHA-256.
    [20, 32].into_iter().find_map(|id_bytes| digest_with(file, id_bytes).ok())
}

fn digest_with(mut file: &File, id_bytes: usize) -> io::Result<Vec<u8>> {
    let invalid = || io::Error::from(io::ErrorKind::InvalidData);
    let length = file.metadata()?.len().checked_sub(id_bytes as u64).ok_or_else(invalid)?;
    file.rewind()?;
    let mut from = BufReader::new(file).take(length);
    let (signature, version, count) = (array(&mut from)?, number(&mut from)?, number(&mut from)?);
    if signature != *b"DIRC" || !(2..=4).contains(&version) {
        return Err(invalid());
    }

    let mut digest = Context::new(&SHA256);
    let (mut fixed, mut name) = (vec![0; STAT_BYTES + id_bytes], Vec::new());
    for _ in 0..count {
        let left = from.limit();
        from.read_exact(&mut fixed)?;
        let flags = array(&mut from)?;
        let more_flags = if u16::from_be_bytes(flags) & EXTENDED_FLAG == 0 { [0; 2] } else { array(&mut from)? };
        name.clear();
        if version == 4 {
            // A name is stored as a count of bytes to drop from the last one, which may be zero, and the rest.
            while name.last().is_none_or(|byte| byte & 0x80 != 0) && name.len() < 10 {
                name.extend(array::<1>(&mut from)?);
            }
        }
        if (&mut from).take(libc::PATH_MAX as u64).read_until(0, &mut name)? == 0 || name.last() != Some(&0) {
            return Err(invalid());
        }
        if version != 4 {
            let padding = (left - from.limit()).wrapping_neg() % 8;
            io::copy(&mut (&mut from).take(padding), &mut io::sink())?;
        }
        for part in [&fixed[MODE], &fixed[STAT_BYTES..], &flags, &more_flags, &name] {
            digest.update(part);
        }
    }

    while from.limit() > 0 {
        let (signature, size) = (array::<4>(&mut from)?, u64::from(number(&mut from)?));
        // An extension in upper case is optional. A split index keeps its entries in another file.
        let is_understood = signature[0].is_ascii_uppercase() || signature == *b"sdir";
        if !is_understood || io::copy(&mut (&mut from).take(size), &mut io::sink())? < size {
            return Err(invalid());
        }
    }
    Ok(digest.finish().as_ref().into())
}

fn array<const N: usize>(from: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).map(|()| bytes)
}

fn number(from: &mut impl Read) -> io::Result<u32> {
    array(from).map(u32::from_be_bytes)
}
