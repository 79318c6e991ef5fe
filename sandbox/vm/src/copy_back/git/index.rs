//! Computes a digest of a git index that ignores its cached file metadata, to tell a real change
//! from a refresh.
//!
//! `git status` rewrites the index to cache each file's times and inode. On the host, editors run
//! it all the time. In a guest, where every file is a copy, it always finds something to update.
//! The format is described in gitformat-index(5).

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Take};
use std::ops::Range;

use aws_lc_rs::digest::{Context, SHA256};

/// The lengths of an object id under SHA-1 and under SHA-256.
const OBJECT_ID_LENGTHS: [usize; 2] = [20, 32];
/// The length of the part of an entry that holds its times, device, inode, mode, owner and size.
const STAT_BYTES: usize = 40;
/// The position of the mode within that part. It is the only field there that is not a cache.
const MODE_FIELD: Range<usize> = 24..28;
/// The flag that says that an entry has a second word of flags.
const EXTENDED_FLAG: u16 = 0x4000;
const OLDEST_VERSION: u32 = 2;
/// The index version that compresses each name against the previous one, and does not pad entries.
const PREFIX_COMPRESSED_VERSION: u32 = 4;
const ENTRY_ALIGNMENT: u64 = 8;
const MAX_VARINT_BYTES: usize = 10;
const VARINT_CONTINUES: u8 = 0x80;

/// Returns a digest of what is staged, which is each entry's mode, object id, flags and name.
/// Returns `None` if the index is not understood.
pub(super) fn digest(index: &File) -> Option<Vec<u8>> {
    // The file does not say which hash function its repository uses.
    OBJECT_ID_LENGTHS
        .into_iter()
        .find_map(|id_bytes| digest_with_id_length(index, id_bytes).ok())
}

fn digest_with_id_length(mut index: &File, id_bytes: usize) -> io::Result<Vec<u8>> {
    // The file ends with a checksum that is as long as an object id.
    let content_bytes = index
        .metadata()?
        .len()
        .checked_sub(id_bytes as u64)
        .ok_or_else(invalid)?;
    index.rewind()?;
    let mut reader = BufReader::new(index).take(content_bytes);

    let signature = read_array(&mut reader)?;
    let version = read_u32(&mut reader)?;
    let entry_count = read_u32(&mut reader)?;
    if signature != *b"DIRC" || !(OLDEST_VERSION..=PREFIX_COMPRESSED_VERSION).contains(&version) {
        return Err(invalid());
    }

    let mut digest = Context::new(&SHA256);
    let mut stat_and_id = vec![0; STAT_BYTES + id_bytes];
    let mut name = Vec::new();
    for _ in 0..entry_count {
        let unread_at_start = reader.limit();
        reader.read_exact(&mut stat_and_id)?;
        let flags = read_array(&mut reader)?;
        let extended_flags = if u16::from_be_bytes(flags) & EXTENDED_FLAG == 0 {
            [0; 2]
        } else {
            read_array(&mut reader)?
        };
        read_name(&mut reader, version, &mut name)?;
        if version != PREFIX_COMPRESSED_VERSION {
            let entry_bytes = unread_at_start - reader.limit();
            let padding = entry_bytes.next_multiple_of(ENTRY_ALIGNMENT) - entry_bytes;
            skip(&mut reader, padding)?;
        }
        for field in [
            &stat_and_id[MODE_FIELD],
            &stat_and_id[STAT_BYTES..],
            &flags,
            &extended_flags,
            &name,
        ] {
            digest.update(field);
        }
    }

    skip_extensions(&mut reader)?;
    Ok(digest.finish().as_ref().into())
}

/// Replaces `name` with an entry's name as it is stored, up to and including its NUL.
fn read_name(reader: &mut impl BufRead, version: u32, name: &mut Vec<u8>) -> io::Result<()> {
    name.clear();
    if version == PREFIX_COMPRESSED_VERSION {
        // The name starts with a varint that counts the bytes to drop from the previous name. That
        // may be a zero byte, so it is read separately.
        while name.last().is_none_or(|byte| byte & VARINT_CONTINUES != 0)
            && name.len() < MAX_VARINT_BYTES
        {
            name.extend(read_array::<1>(reader)?);
        }
    }
    let length = reader.take(libc::PATH_MAX as u64).read_until(0, name)?;
    if length == 0 || name.last() != Some(&0) {
        return Err(invalid());
    }
    Ok(())
}

/// Skips the extensions after the entries, and fails on any that could change what the entries
/// mean.
fn skip_extensions(reader: &mut Take<impl Read>) -> io::Result<()> {
    while reader.limit() > 0 {
        let signature = read_array::<4>(reader)?;
        let size = u64::from(read_u32(reader)?);
        // An extension whose signature starts in upper case is optional, and `sdir` only marks a
        // sparse index. A split index, by contrast, keeps its entries in another file.
        let is_ignorable = signature[0].is_ascii_uppercase() || signature == *b"sdir";
        if !is_ignorable || skip(reader, size)? < size {
            return Err(invalid());
        }
    }
    Ok(())
}

/// Skips up to `count` bytes, and returns how many there were.
fn skip(reader: &mut impl Read, count: u64) -> io::Result<u64> {
    io::copy(&mut reader.take(count), &mut io::sink())
}

fn read_array<const N: usize>(reader: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    reader.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn read_u32(reader: &mut impl Read) -> io::Result<u32> {
    read_array(reader).map(u32::from_be_bytes)
}

fn invalid() -> io::Error {
    io::ErrorKind::InvalidData.into()
}
