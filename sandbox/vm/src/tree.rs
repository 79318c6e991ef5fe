//! Copying a directory tree between the host and a guest, and finding what has changed in it.
//!
//! `listing` records each entry's `metadata`. `stream` encodes the difference between two listings,
//! with the files' data. The guest uses `unpack` to create its copy, and a `baseline` to find its
//! own changes later.
//!
//! The sender of a stream may be hostile, and so may anything else that writes to the tree
//! meanwhile. So the host opens every path without following a symbolic link in any part of it
//! (`paths`).

mod baseline;
mod listing;
mod metadata;
pub(crate) mod path_map;
mod paths;
pub(crate) mod sparse;
mod stream;
mod unpack;

pub(crate) use self::baseline::Baseline;
pub(crate) use self::listing::{TreeListing, scan};
pub(crate) use self::metadata::{EntryMetadata, FileKind, PERMISSION_BITS, STAT_BLOCK_BYTES};
pub(crate) use self::paths::{join_relative, open_no_symlinks, open_regular_file, with_path};
pub(crate) use self::stream::{Change, TreeEntry, TreeReader, send_single_file, send_whole};
pub(crate) use self::unpack::unpack;
